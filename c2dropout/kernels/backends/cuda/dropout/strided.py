"""Fits a layout to the kernels of strided.cuh."""

import math
from typing import Any, Literal, NamedTuple

import torch

from c2dropout.kernels.backends.cuda.variants import VECTOR_BYTES, Kernel, Mask, divisor, make_kernel, template
from c2dropout.kernels.mask.layout import Layout

Walk = Literal["along", "shared", "across", "ragged"]
"""The mask runs along a vector, is the same all along it, or runs across vectors in whole bytes or otherwise."""

_HIGHEST_PIECE = 64
_NARROWEST_TILE = 16  # With shorter rows, neighbouring threads' tiles lie too far apart in memory.
_WORTH_TWO_LAUNCHES = 1 << 22
_SMALL = 2**31 - 2**16  # Leaves room for the rows and pieces that a kernel counts past the end.


class Geometry(NamedTuple):
    """What the compiled kernel knows of a layout."""

    walk: Walk
    width: int
    gathered: bool
    """Whether the input is read an element at a time, even though the output is written in vectors."""
    rank: int
    huge: bool
    """Whether it needs 64-bit indices."""


class StridedVariant(NamedTuple):
    dtype: torch.dtype
    geometry: Geometry
    mask: Mask
    indirect: bool
    shifted: bool

    def kernel(self) -> Kernel:
        walk, width, gathered, rank, huge = self.geometry
        common = self.dtype, width, gathered, f"Mask::{self.mask}", self.indirect, self.shifted
        if walk in ("across", "ragged"):
            pieces, call = 1, template("dropout_across", *common, walk == "across")
        else:
            pieces = min(8, 2 * VECTOR_BYTES // (width * self.dtype.itemsize))
            call = template("dropout_along", *common, pieces, walk == "shared")
        job = template("StridedJob", "u64" if huge else "u32", rank)
        return make_kernel((self.dtype, self.mask[1:], walk), "strided.cuh", call, job, pieces)


class Tiling(NamedTuple):
    geometry: Geometry
    fields: dict[str, Any]
    """Those of `StridedJob` after `job`."""
    draws: bool
    """Whether to draw the mask in the same kernel. Otherwise it is cheaper to pack it first, and read it."""


def tiling_for(layout: Layout, itemsize: int, x_address: int, y_address: int) -> Tiling:
    """The addresses are modulo a multiple of VECTOR_BYTES."""
    along, across = layout.along, layout.across
    others = [across, *layout.outer]
    width = math.gcd(math.gcd(VECTOR_BYTES, y_address) // itemsize, along.size, *(axis.y for axis in others))
    walk: Walk = "shared" if along.mask == 0 else "along" if along.mask == 1 else "across"
    height = 8
    if along.y != 1:
        width = 1
    if walk == "across" and along.size < _NARROWEST_TILE and width * itemsize < VECTOR_BYTES:
        walk, width, height = "shared", 1, 1
    elif walk == "across" and across.size % 8:
        walk, height = "ragged", 8 * math.ceil(across.size / math.ceil(across.size / _HIGHEST_PIECE) / 8)
    x_offsets = math.gcd(x_address // itemsize, *(axis.x for axis in others))
    gathered = width > 1 and (along.x != 1 or x_offsets % width != 0)

    steps = layout.pieces(width, height)
    reach = [sum(axis.size * axis[field] for axis in steps) for field in (1, 2, 3)]
    pieces = math.prod(axis.size for axis in steps)
    huge = max(pieces, *reach) >= _SMALL
    first, second, *rest = (axis._asdict() | divisor(axis.size, huge) for axis in (along, across, *steps))
    fields = dict(pieces=pieces, height=height, along=first, across=second, steps=rest)

    # A kernel that draws makes one Philox call for each vector, or for each column of a tile.
    elements = math.prod(axis.size for axis in (along, *others))
    wasteful = walk in ("along", "shared") and (width * itemsize < VECTOR_BYTES or layout.mask_size * 8 <= elements)
    draws = not wasteful or elements < _WORTH_TWO_LAUNCHES
    return Tiling(Geometry(walk, width, gathered, len(steps), huge), fields, draws)
