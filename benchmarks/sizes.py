"""Every form, in every type, from 2^10 to 2^28 elements: forward and backward, by the clock, against eager torch."""

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import fused
from benchmarks.fused import Operands, P, T
from benchmarks.timing import OURS, Comparison, Options, Work, dtype_name, on_host, race
from c2dropout import functional
from c2dropout.kernels.operands import DTYPES

POWERS = range(10, 29, 3)
_TURNS_ON_CPU = {25: 3, 28: 1}  # Torch takes seconds for each.
Forward = Callable[[Operands], Tensor]


def _rows(flat: Tensor) -> Tensor:
    return flat.view(-1, min(4096, flat.numel() // 4))


def _images(flat: Tensor) -> Tensor:
    return flat.view(-1, min(256, flat.numel() // 128), 8, 8)


def _channels_last(flat: Tensor) -> Tensor:
    return flat.view(-1, 8, 8, _images(flat).shape[1]).permute(0, 3, 1, 2)


def _forms() -> Iterator[tuple[str, Callable[[Tensor], Tensor], Forward, Forward]]:
    """Each one's name and layout, and our way and torch's."""
    for name, layout, function in [
        ("dropout", _rows, "dropout"),
        ("channels_last", _channels_last, "dropout"),
        ("dropout2d", _images, "dropout2d"),
        ("alpha_dropout", _rows, "alpha_dropout"),
    ]:
        ours, theirs = (functools.partial(_alone, getattr(module, function)) for module in (functional, T))
        yield name, layout, ours, theirs
    for name, form in fused.FORMS.items():
        yield name, _rows, form.fused, functools.partial(_apart, form)


def _alone(drop: Callable[[Tensor, float, bool], Tensor], operands: Operands) -> Tensor:
    return drop(operands.x, P, True)


def _apart(form: fused.Form, operands: Operands) -> Tensor:
    return form.apart(operands, T.dropout)


def _both_ways(forward: Forward, operands: Operands, dy: Tensor) -> object:
    return torch.autograd.grad(forward(operands), operands, dy, allow_unused=True)


def _times(entrants: dict[str, Work], turns: int | None) -> dict[str, float]:
    if turns is None:
        return race(entrants, rounds=7, turn=0.003)
    samples = [{name: on_host(work, 1) for name, work in entrants.items()} for _ in range(turns)]
    return {name: statistics.median(each[name] for each in samples) for name in entrants}


def run(options: Options) -> Iterator[Comparison]:
    for dtype in DTYPES:
        random = functools.partial(torch.randn, dtype=dtype, device=options.device)
        # The residual serves as the gradient too, so that float64 fits in 16 GiB.
        first, second = (random(2**20).repeat(2 ** (POWERS[-1] - 20)) for _ in range(2))
        for name, layout, *forwards in _forms():
            for power in POWERS:
                x, dy = layout(first[: 2**power]), layout(second[: 2**power])
                parts = x, dy, random(x.shape[-1]), random(x.shape[-1])
                operands = Operands(*(each.detach().requires_grad_() for each in parts))
                ours, theirs = (functools.partial(_both_ways, each, operands, dy) for each in forwards)
                times = _times({OURS: ours, "torch": theirs}, _TURNS_ON_CPU.get(power) if x.is_cpu else None)
                yield Comparison(name, times, cell=(dtype_name(dtype), power))
