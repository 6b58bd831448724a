"""The CPU back end: chooses an instruction set, and calls the compiled kernels."""

import array
import functools
import itertools
import os

import torch
from torch import Tensor

from c2dropout.kernels import _native, packing, replay
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.cpu import fused
from c2dropout.kernels.cpu.calls import call, draws_for
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.jobs import FusedJob, NormJob, address_of
from c2dropout.kernels.key import Key
from c2dropout.kernels.layout import Layout
from c2dropout.kernels.rules import Rule
from c2dropout.kernels.shards import Runs

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def instruction_sets() -> list[str]:
    """The instruction sets that this build can use on this processor, slowest first."""
    return _native.instruction_sets()


def advise_huge_pages(fresh: Tensor) -> None:
    """Makes the first write to a large, new tensor cheaper: page faults would cost more than the dropout."""
    if fresh.is_cpu:
        replay.step(_native.advise_huge_pages, fresh.data_ptr(), fresh.nbytes)


class CpuBackend:
    def __init__(self, instruction_set: str, stream_from: int = _native.FEWEST_BYTES_TO_STREAM) -> None:
        """An existing output of `stream_from` bytes or more is written past the caches."""
        self.name = instruction_set
        self._index = instruction_sets().index(instruction_set)
        self.shortcut = _native.CpuShortcut(self._index, stream_from)

    def run(self, x: Tensor, y: Tensor, rule: Rule, key: Key | None, bits: Tensor | None, runs: Runs) -> None:
        self._run(_DTYPE_CODES[x.dtype], x.data_ptr(), y.data_ptr(), x.numel(), rule, key, bits, runs)

    def run_strided(
        self, x: Tensor, y: Tensor, layout: Layout, rule: Rule, key: Key | None, bits: Tensor | None, runs: Runs
    ) -> None:
        """Draws the whole mask first. It is a small part of the memory traffic, and drawing is the larger cost."""
        if bits is None:
            bits = x.new_empty(packing.packed_size(layout.mask_size), dtype=torch.uint8)
        if key is not None:
            self._run(0, 0, 0, layout.mask_size, rule, key, bits, runs)
        tensors = _DTYPE_CODES[x.dtype], x.data_ptr(), y.data_ptr(), x.numel()
        mask = bits.data_ptr(), bits.numel()
        call(_native.run_strided, self._index, *tensors, rule, *mask, _packed_axes(layout))

    def run_fused(self, job: FusedJob) -> Tensor | None:
        return fused.run_fused(self._index, job)

    def run_norm(self, job: NormJob) -> Tensor | None:
        return fused.run_norm(self._index, job)

    def lstm_cell(self, fields: list[int]) -> None:
        """One float32 step, from the fields of `Cell` in job.h."""
        call(_native.run_cell, self._index, fields)

    def _run(
        self, dtype: int, x: int, y: int, size: int, rule: Rule, key: Key | None, bits: Tensor | None, runs: Runs
    ) -> None:
        call(_native.run, self._index, dtype, x, y, size, rule, address_of(bits), draws_for(key, runs))


@functools.lru_cache(maxsize=1024)
def _packed_axes(layout: Layout) -> bytes:
    """The axes of a `StridedJob` in job.h."""
    axes = [layout.along, layout.across, *layout.pieces(_native.PIECE_WIDTH, _native.PIECE_HEIGHT)]
    return array.array("q", itertools.chain(*axes)).tobytes()


@functools.cache
def backend() -> CpuBackend:
    """The back end for the instruction set in C2DROPOUT_ISA, or else the fastest."""
    available = instruction_sets()
    name = os.environ.get("C2DROPOUT_ISA", "").lower() or available[-1]
    if name not in available:
        raise ValueError(f"C2DROPOUT_ISA must be one of {', '.join(available)} on this processor, got {name!r}")
    if not _native.has_threads():
        warn_once("this build of torch has no OpenMP runtime, so c2dropout's CPU kernels use one thread")
    return CpuBackend(name)
