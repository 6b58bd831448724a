"""A shard of a larger tensor against a plain tensor of the shard's size, at p = 0.1."""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator

import torch

from benchmarks.timing import OURS, Comparison, Options, Within, Work, dtype_name, race
from c2dropout import functional

P = 0.1
PLAIN = "a plain tensor"
RANKS = 4


def _shards(size: int) -> Iterator[tuple[str, tuple[int, int], int]]:
    """Each one's name and shape, and the axis that is cut."""
    yield "rows", (size // 4096, 4096), 0
    for width in (4096, 512, 4099, 515, 64):
        yield f"runs of {width}", (size // width, width), 1


@contextlib.contextmanager
def _stirred_heap() -> Iterator[None]:
    """Where glibc puts an entrant's results can triple its time, and would otherwise stay the same in every turn."""
    held = [torch.empty(random.randrange(1, 64)) for _ in range(random.randrange(32))]
    yield
    del held


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    for power, dtype in itertools.product([27] if on_gpu else [20, 24], [torch.float32, torch.bfloat16]):
        for name, shape, axis in _shards(2**power):
            whole = [size * RANKS if each == axis else size for each, size in enumerate(shape)]
            start = [size if each == axis else 0 for each, size in enumerate(shape)]
            x = torch.randn(shape, dtype=dtype, device=options.device, requires_grad=True)
            plain = functools.partial(functional.dropout, x, P)
            pair: dict[str, Work] = {OURS: functools.partial(plain, shard=(whole, start)), PLAIN: plain}
            stirred = {who: Within(_stirred_heap, work) for who, work in pair.items()}
            times = race(pair, gpu_clock=True) if on_gpu else race(stirred, rounds=101, turn=0.003)
            target = {PLAIN: 1.15} if shape[1] >= 512 else {}
            yield Comparison(f"2^{power} {dtype_name(dtype)}, {name}", times, at_most=target)
