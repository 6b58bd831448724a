"""The variants of the attention kernels, and the choice of tiles that fit a GPU."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from c2dropout.kernels.backends.cuda.variants import Kernel, make_kernel, spelling, template

Pass = Literal["forward", "query_gradient", "key_gradient", "bias_gradient"]
_PTX_TYPES = {torch.float16: "f16.f16", torch.bfloat16: "bf16.bf16", torch.float32: "tf32.tf32"}


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    ahead: int
    """How many tiles before its use a stage is loaded. It is less than `stages`."""
    residents: int
    """How many blocks must fit into a multiprocessor's registers."""
    extra: tuple[tuple[str, int], ...] = ()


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
    warpgroups: bool
    tiling: Tiling = Tiling(0, 0, 0, 0, 0)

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
        return fixed + stages * (stage + 16)

    def fitted(self, most_shared_bytes: int) -> "AttentionVariant":
        """With the best tiling that a block has room for."""
        variants = (self._replace(tiling=tiling) for tiling in _tilings(self))
        return next(each for each in variants if each.shared_bytes <= most_shared_bytes)

    def kernel(self) -> Kernel:
        bias = {None: "NoBias", torch.bool: "Allowed"}.get(self.bias, self.bias)
        options = self._asdict() | self.tiling._asdict() | dict(element=self.dtype, bias=bias)
        options |= dict(sync=0, fence=1, early=0) | dict(options.pop("extra"))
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
    """Best first. The last fits the 99 KiB that every GPU from sm_80 has."""
    columns = 32 if variant.dtype is torch.float32 else 64
    for rows, stages in itertools.product((128, 64), (3, 2)):
        yield Tiling(rows, columns, stages, 1, 1)
    yield Tiling(64, 32, 1, 0, 1)
    yield Tiling(32, 32, 1, 0, 1)
