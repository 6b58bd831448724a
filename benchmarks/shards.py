"""A shard of a larger tensor against a plain tensor of the shard's size, at p = 0.1."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.timing import OURS, Comparison, Options, dtype_name, race
from c2dropout import functional

P = 0.1
PLAIN = "a plain tensor"
RANKS = 4


def _shards(size: int) -> Iterator[tuple[str, tuple[int, int], int]]:
    """Each one's name and shape, and the axis that is cut."""
    yield "rows", (size // 4096, 4096), 0
    for width in (4096, 512, 4099, 515, 64):
        yield f"runs of {width}", (size // width, width), 1


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    power = 27 if on_gpu else 20
    for dtype in (torch.float32, torch.bfloat16):
        for name, shape, axis in _shards(2**power):
            whole = [size * RANKS if each == axis else size for each, size in enumerate(shape)]
            start = [size if each == axis else 0 for each, size in enumerate(shape)]
            x = torch.randn(shape, dtype=dtype, device=options.device, requires_grad=True)
            plain = functools.partial(functional.dropout, x, P)
            times = race({OURS: functools.partial(plain, shard=(whole, start)), PLAIN: plain}, gpu_clock=on_gpu)
            target = {PLAIN: 1.15} if shape[1] >= 512 else {}
            yield Comparison(f"2^{power} {dtype_name(dtype)}, {name}", times, at_most=target)
