"""The variants of the attention kernels, and the choice of tiles that fit a GPU."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from c2dropout.kernels.backends.cuda.variants import Kernel, make_kernel, spelling, template

Pass = Literal["forward", "query_gradient", "key_gradient", "bias_gradient"]
_PTX_TYPES = {torch.float16: "f16.f16", torch.bfloat16: "bf16.bf16", torch.float32: "tf32.tf32"}
_RESERVED_BYTES = 1024  # CUDA takes so much shared memory for each block.


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    residents: int
    """How many blocks must fit into a multiprocessor."""


class AttentionVariant(NamedTuple):
    """Of forward.cuh and backward.cuh. problem.cuh says what the options mean."""

    name: Pass
    dtype: torch.dtype
    key_size: int
    value_size: int
    bias: torch.dtype | None
    causal: bool
    draws: bool
    indirect: bool
    ragged: bool
    bias_gradient: bool
    sums_heads: bool
    warpgroups: bool
    tiling: Tiling = Tiling(0, 0, 0, 0)

    @property
    def shared_bytes(self) -> int:
        """The kernel asserts that it agrees."""
        rows, columns, stages = self.tiling[:3]
        pair = _row_bytes(self.key_size, self.dtype) + _row_bytes(self.value_size, self.dtype)
        if self.name == "key_gradient":
            fixed, stage = rows * pair, columns * (pair + _row_bytes(rows, self.bias) + 12)
        elif self.name == "bias_gradient":
            fixed, stage = rows * _row_bytes(columns, self.bias), (rows + columns) * pair
        else:
            fixed = rows * (_row_bytes(self.key_size, self.dtype) if self.name == "forward" else pair)
            stage = columns * pair + rows * _row_bytes(columns, self.bias)
        return fixed + stages * (stage + (0 if self.draws else rows * columns // 8) + 16)

    def fitted(self, most_shared_bytes: int, length: int) -> "AttentionVariant":
        """With the best tiling for so many rows, on a GPU that gives one block at most so much shared memory."""
        variants = (self._replace(tiling=each) for each in _tilings(self) if each.rows <= 64 or length > 64)
        room = most_shared_bytes + _RESERVED_BYTES
        return next(each for each in variants if (each.shared_bytes + _RESERVED_BYTES) * each.tiling.residents <= room)

    def kernel(self) -> Kernel:
        bias = {None: "NoBias", torch.bool: "Allowed"}.get(self.bias, self.bias)
        options = self._asdict() | self.tiling._asdict() | dict(element=self.dtype, bias=bias)
        del options["name"], options["dtype"], options["tiling"], options["residents"]
        macros = [(f"C2D_{name.upper()}", spelling(value)) for name, value in options.items()]
        header, function = "forward.cuh" if self.name == "forward" else "backward.cuh", f"attention_{self.name}"
        call = template(function, self.shared_bytes)
        return make_kernel((self.dtype, function), header, call, "AttentionJob", 1, 2 * self.tiling.rows)._replace(
            block_elements=1,
            macros=(*macros, ("C2D_PTX_TYPES", f'"{_PTX_TYPES[self.dtype]}"')),
            residents=self.tiling.residents,
            shared_bytes=self.shared_bytes,
        )


def _row_bytes(width: int, dtype: torch.dtype | None) -> int:
    """Of a Tile in tiles.cuh."""
    return 0 if dtype is None else -(-(width + -width % 16) * dtype.itemsize // 128) * 128


def _tilings(variant: AttentionVariant) -> Iterator[Tiling]:
    """Best first, as measured on an H200. The last fits the 99 KiB that every GPU from sm_80 has.

    More warps hide more waiting, so the best is usually the one with most warps that spills few registers.
    """
    narrow, is_half = max(variant.key_size, variant.value_size) <= 64, variant.dtype is not torch.float32
    if narrow and is_half:
        if variant.name == "forward" or (variant.name == "query_gradient" and variant.warpgroups):
            yield from (Tiling(128, 64, 3, 2), Tiling(128, 64, 2, 2), Tiling(64, 64, 2, 4))
        if variant.name != "key_gradient":
            yield Tiling(64, 64, 2, 3)
        elif variant.warpgroups:
            yield Tiling(64, 64, 3, 2 if variant.bias else 3)
    if is_half and variant.name == "forward" and variant.warpgroups and not (variant.bias or variant.ragged):
        yield Tiling(128, 64, 2, 2)
    columns = 64 if is_half or (narrow and variant.name != "key_gradient") else 32
    if narrow:
        yield Tiling(64, columns, 2, 2)
    yield from (Tiling(128, columns, 3, 1), Tiling(128, columns, 2, 1), Tiling(64, columns, 2, 1))
    yield from (Tiling(64, 32, 2, 1), Tiling(64, 32, 1, 1), Tiling(32, 32, 1, 1))
