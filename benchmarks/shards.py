"""The second of four equal shards, cut across rows or columns, against a plain tensor of its size: the forward pass.

Runs of 4099 and 515 elements start inside Philox blocks. On the CPU their masks must be shifted into place, and runs of
515 draw 12% more blocks than they use. Figures at 2^20 are noisy, even for rows, whose kernel is the plain tensor's.
"""

import contextlib
import functools
import random
from collections.abc import Iterator

import torch

from benchmarks.timing import OURS, Comparison, Options, P, Within, Work, dtype_name, race
from c2dropout import functional

PLAIN, RANKS = "a plain tensor", 4


@contextlib.contextmanager
def _stirred_heap() -> Iterator[None]:
    """Where glibc puts an entrant's results can triple its time, and would otherwise stay the same in every turn."""
    held = [torch.empty(random.randrange(1, 64)) for _ in range(random.randrange(32))]
    yield
    del held


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    for power, dtype in [(27, torch.bfloat16)] if on_gpu else [(20, torch.float32), (24, torch.float32)]:
        for axis, width in [(0, 4096), (1, 4096), (1, 512), (1, 4099), (1, 515), (1, 64)]:
            name, shape = f"runs of {width}" if axis else "rows", (2**power // width, width)
            whole = [size * RANKS if each == axis else size for each, size in enumerate(shape)]
            start = [size if each == axis else 0 for each, size in enumerate(shape)]
            x = torch.randn(shape, dtype=dtype, device=options.device, requires_grad=True)
            plain = functools.partial(functional.dropout, x, P)
            pair: dict[str, Work] = {OURS: functools.partial(plain, shard=(whole, start)), PLAIN: plain}
            stirred = {who: Within(_stirred_heap, work) for who, work in pair.items()}
            times = race(pair, gpu_clock=True) if on_gpu else race(stirred, rounds=51, turn=0.003)
            yield Comparison(f"2^{power} {dtype_name(dtype)}, {name}", times)
