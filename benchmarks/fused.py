"""The fused forms against the same work in eager torch, under torch.compile, and with our unfused dropout."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import OURS, Comparison, Options, Work, race
from c2dropout import functional

P = 0.1
T = torch.nn.functional


class Operands(NamedTuple):
    x: Tensor
    residual: Tensor
    bias: Tensor
    weight: Tensor


class Form(NamedTuple):
    fused: Callable[[Operands], Tensor]
    apart: Callable[[Operands, Callable[[Tensor, float], Tensor]], Tensor]
    """Takes the dropout to use."""
    forward_target: float | None
    both_ways_target: float


FORMS = {
    "dropout + add": Form(
        lambda o: functional.fused_dropout(o.x, P, residual=o.residual),
        lambda o, drop: drop(o.x, P) + o.residual,
        None,
        1.6,
    ),
    "bias + dropout + add": Form(
        lambda o: functional.fused_dropout(o.x, P, bias=o.bias, residual=o.residual),
        lambda o, drop: drop(o.x + o.bias, P) + o.residual,
        2.4,
        2,
    ),
    "ReLU + dropout": Form(
        lambda o: functional.fused_dropout(o.x, P, activation="relu"), lambda o, drop: drop(o.x.relu(), P), 2.4, 2.3
    ),
    "bias + GELU + dropout": Form(
        lambda o: functional.fused_dropout(o.x, P, bias=o.bias, activation="gelu"),
        lambda o, drop: drop(T.gelu(o.x + o.bias), P),
        2.5,
        2,
    ),
    "dropout + add + LayerNorm": Form(
        lambda o: functional.dropout_add_norm(o.x, o.residual, o.weight, o.bias, P)[0],
        lambda o, drop: T.layer_norm(drop(o.x, P) + o.residual, o.weight.shape, o.weight, o.bias),
        2,
        1.7,
    ),
}
PEERS = ("torch", "torch.compile")


def operands_of(rows: int, dtype: torch.dtype, device: torch.device) -> Operands:
    shapes = [(rows, 4096), (rows, 4096), (4096,), (4096,)]
    return Operands(*(torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes))


def _forwards(form: Form, operands: Operands) -> dict[str, Callable[[], Tensor]]:
    torch.compiler.reset()
    return {
        OURS: functools.partial(form.fused, operands),
        "torch": functools.partial(form.apart, operands, T.dropout),
        "torch.compile": functools.partial(torch.compile(form.apart), operands, T.dropout),
    }


def with_backward(forward: Callable[[], Tensor], operands: Operands) -> Work:
    dy = torch.randn_like(operands.x)
    return lambda: torch.autograd.grad(forward(), operands, dy, allow_unused=True)


def _on_gpu(device: torch.device) -> Iterator[Comparison]:
    operands = operands_of(32768, torch.bfloat16, device)
    for name, form in FORMS.items():
        forwards = _forwards(form, operands)
        if form.forward_target is None:
            times = race({**forwards, "torch.add": lambda: operands.x + operands.residual}, gpu_clock=True)
            yield Comparison(f"{name}, forward", times, at_most={"torch.add": 1.08})
        else:
            times = race(forwards, gpu_clock=True)
            yield Comparison(f"{name}, forward", times, at_least=dict.fromkeys(PEERS, form.forward_target))
        times = race({who: with_backward(each, operands) for who, each in forwards.items()}, gpu_clock=True)
        yield Comparison(f"{name}, with backward", times, at_least=dict.fromkeys(PEERS, form.both_ways_target))


def _on_cpu(device: torch.device) -> Iterator[Comparison]:
    operands = operands_of(1024, torch.float32, device)
    for name, form in FORMS.items():
        unfused = functools.partial(form.apart, operands, functional.dropout)
        times = race({**_forwards(form, operands), "ours, unfused": unfused}, rounds=21)
        yield Comparison(f"{name}, forward", times, at_least={**dict.fromkeys(PEERS, 10), "ours, unfused": 1.3})


def run(options: Options) -> Iterator[Comparison]:
    return (_on_gpu if options.device.type == "cuda" else _on_cpu)(options.device)
