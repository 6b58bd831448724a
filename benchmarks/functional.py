"""functional.dropout against torch's, at p = 0.1. Both allocate their results."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.timing import OURS, Comparison, Options, Work, dtype_name, race
from c2dropout import functional
from c2dropout.kernels.operands import DTYPES

P = 0.1
Drop = Callable[[Tensor], Tensor]


def _ours(x: Tensor) -> Tensor:
    return functional.dropout(x, P)


def _torchs(x: Tensor) -> Tensor:
    return torch.nn.functional.dropout(x, P)


def _both_ways(drops: dict[str, Drop], x: Tensor) -> dict[str, Work]:
    x, dy = x.detach().requires_grad_(), torch.randn_like(x)

    def step(drop: Drop) -> object:
        return torch.autograd.grad(drop(x), x, dy)

    return {name: functools.partial(step, drop) for name, drop in drops.items()}


def _sharing(axes: tuple[int, ...]) -> dict[str, Drop]:
    """Torch has no `axes`. Its way, as in its own dropout2d, is to draw small factors and broadcast them."""

    def theirs(x: Tensor) -> Tensor:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x * x.new_empty(shape).bernoulli_(1 - P).div_(1 - P)

    return {OURS: functools.partial(functional.dropout, p=P, axes=axes), "torch": theirs}


def _layouts(dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, dict[str, Drop], Tensor]]:
    random = functools.partial(torch.randn, dtype=dtype, device=device)
    plain: dict[str, Drop] = {OURS: _ours, "torch": _torchs}
    by_channel: dict[str, Drop] = {
        OURS: functools.partial(functional.dropout2d, p=P),
        "torch": functools.partial(torch.nn.functional.dropout2d, p=P),
    }
    yield "transposed, 32768 x 4096", plain, random(4096, 32768).t()
    for n, c, side in [(256, 512, 32), (512, 1024, 14)]:
        name, last = f"{n} x {c} x {side} x {side}", random(n, side, side, c).permute(0, 3, 1, 2)
        yield f"channels_last, {name}", plain, last
        yield f"dropout2d, {name}", by_channel, last.contiguous()
    yield f"dropout2d, channels_last, {name}", by_channel, last
    yield "axes=(0,), 128 x 256 x 4096", _sharing((0,)), random(128, 256, 4096)


def _saved_bytes(drop: Drop, x: Tensor) -> float:
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        drop(x.detach().requires_grad_())
    return sum(sizes)


def _forward(x: Tensor) -> dict[str, Work]:
    return {OURS: functools.partial(_ours, x.requires_grad_()), "torch": functools.partial(_torchs, x)}


def _on_gpu(device: torch.device) -> Iterator[Comparison]:
    for dtype in DTYPES:
        x = torch.randn(2**27, dtype=dtype, device=device)
        copy = functools.partial(torch.empty_like(x).copy_, x.detach())
        times = race({**_forward(x), "copy": copy}, gpu_clock=True)
        yield Comparison(f"2^27 {dtype_name(dtype)}, forward", times, at_most={"copy": 1.03})
    x = torch.randn(2**27, dtype=torch.bfloat16, device=device)
    drops: dict[str, Drop] = {OURS: _ours, "torch": _torchs, "torch.compile": torch.compile(_torchs)}
    times = race(_both_ways(drops, x), gpu_clock=True)
    yield Comparison("2^27 bfloat16, forward and backward", times, at_least={"torch": 1.35, "torch.compile": 2})
    del drops["torch.compile"]
    sizes = {name: _saved_bytes(drop, x) / 2**20 for name, drop in drops.items()}
    yield Comparison("2^27 bfloat16, saved for backward", sizes, at_most={"torch": 1 / 8}, unit="MiB")
    x = torch.randn(64, 512, device=device)
    for name, entrants in [("forward", _forward(x)), ("forward and backward", _both_ways(drops, x))]:
        times = race(entrants, rounds=101, turn=0.005)
        yield Comparison(f"64 x 512 float32, {name}, host time", times, at_most={"torch": 1})
    for dtype in (torch.bfloat16, torch.float32):
        for name, pair, x in _layouts(dtype, device):
            times = race(_both_ways(pair, x), gpu_clock=True)
            yield Comparison(f"{name}, {dtype_name(dtype)}, forward and backward", times, at_least={"torch": 1})


def _on_cpu() -> Iterator[Comparison]:
    for dtype in (torch.float32, torch.bfloat16):
        for power, target in [(10, 1), (20, 30), (24, 15)]:
            times = race(_forward(torch.randn(2**power, dtype=dtype)), rounds=41 if power <= 20 else 15)
            yield Comparison(f"2^{power} {dtype_name(dtype)}, forward", times, at_least={"torch": target})
    x = torch.randn(2**20)
    sizes = {OURS: _saved_bytes(_ours, x) / 1024, "torch": _saved_bytes(_torchs, x) / 1024}
    yield Comparison("2^20 float32, saved for backward", sizes, at_least={"torch": 32}, unit="KiB")


def run(options: Options) -> Iterator[Comparison]:
    return _on_gpu(options.device) if options.device.type == "cuda" else _on_cpu()
