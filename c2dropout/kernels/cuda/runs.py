"""Turns any kernel that draws a mask into one that draws a shard's. See runs.cuh."""

import functools
import struct
from typing import NamedTuple

from c2dropout.kernels.cuda.variants import FlatVariant, Kernel, Variant, divisor
from c2dropout.kernels.shards import Runs

_SMALL = 2**30  # Leaves room for the elements that a kernel counts past the end.
_LONG = 512
_SPARE = 32


class Form(NamedTuple):
    leaps: int
    huge: bool
    ragged: bool
    long: bool


class ShardVariant(NamedTuple):
    whole: Variant
    form: Form

    def kernel(self) -> Kernel:
        kernel, (leaps, huge, ragged, long) = self.whole.kernel(), self.form
        spare = _SPARE if long and type(self.whole) is FlatVariant else 0
        macros = {"LEAPS": leaps, "INDEX": "u64" if huge else "u32", "RAGGED": int(ragged), "SPARE": spare}
        return kernel._replace(
            block_elements=kernel.block_elements - spare * kernel.threads // 32,
            name=f"{kernel.name}_shard",
            preamble="".join(f"#define C2D_{name} {value}\n" for name, value in macros.items()) + kernel.preamble,
            argument=struct.Struct(f"={'2Q2I' * leaps}{kernel.argument.format[1:]}"),
        )


@functools.lru_cache(maxsize=1024)
def form_for(runs: Runs, size: int) -> tuple[Form, list[int]] | None:
    """With the numbers that go in front of a job's. None if the kernel for a whole tensor serves."""
    ragged = any(number % 8 for number in sum(runs.leaps, (runs.start,)))
    if not ragged and not runs.leaps:
        return None
    unit, leaps = 1 if ragged else 8, runs.leaps or ((size + _LONG, 0),)
    huge, numbers = size // unit >= _SMALL, []
    for period, gap in leaps:
        numbers += [period // unit, gap // unit, *((0, 0) if huge else divisor(period // unit))]
    return Form(len(leaps), huge, ragged, ragged and leaps[0][0] >= _LONG), numbers
