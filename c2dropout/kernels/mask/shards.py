"""Where the mask of a part of a tensor lies in the mask of the whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from c2dropout.kernels.mask import stream
from c2dropout.kernels.mask.layout import Axes, mask_shape

Shard = Sequence[int]
"""The sizes of the whole tensor and then the position of the part, as operators take them. Empty for a whole tensor."""


class Runs(NamedTuple):
    """Element i of a mask has the stream's index start + i, plus i // period * length for each gap."""

    start: int = 0
    gaps: tuple[tuple[int, int], ...] = ()
    """Periods and lengths. The first period is the length of the runs, and divides the others."""


WHOLE = Runs()


def check_shard(shape: Sequence[int], shard: Shard, name: str = "shard") -> None:
    rank = len(shape)
    if len(shard) != 2 * rank:
        raise ValueError(f"{name} needs {rank} sizes and {rank} starts for this input, got {list(shard)}")
    whole, start = list(shard[:rank]), list(shard[rank:])
    for axis in range(rank):
        if start[axis] < 0 or start[axis] + shape[axis] > whole[axis]:
            raise ValueError(f"{name}: an input of shape {list(shape)} at {start} does not lie within {whole}")
    if math.prod([size or 1 for size in whole]) >= stream.INDEX_LIMIT:
        raise ValueError(f"{name}: the whole tensor must have fewer than 2**63 elements, got shape {whole}")


def has_elements(shape: Sequence[int], shard: Shard) -> bool:
    """Whether the whole tensor has any. If so an empty part takes a key too, to stay in step with the others."""
    return 0 not in (shard[: len(shape)] if shard else shape)


def runs_for(shape: Sequence[int], shard: Shard, axes: Axes = ()) -> Runs:
    if not shard:
        return WHOLE
    check_shard(shape, shard)
    part, whole = mask_shape(shape, axes), mask_shape(shard[: len(shape)], axes)
    size = math.prod(part)
    if not size:
        return WHOLE
    start, period, stride, gaps = 0, 1, 1, dict[int, int]()
    for axis in reversed(range(len(shape))):
        start += 0 if axis in axes else shard[len(shape) + axis] * stride
        period *= part[axis]
        if period < size and part[axis] < whole[axis]:
            gaps[period] = gaps.get(period, 0) + (whole[axis] - part[axis]) * stride
        stride *= whole[axis]
    return Runs(start, tuple(gaps.items()))
