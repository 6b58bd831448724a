"""The CPU back end: chooses an instruction set, and calls the compiled kernels."""

import functools
import os

import torch  # First, so that the kernels share its OpenMP runtime.
from torch import Tensor

from c2dropout.kernels import stream
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.cpu import _native
from c2dropout.kernels.fallback import warn_once

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_HUGE_PAGE_MINIMUM = 4 << 20


def instruction_sets() -> list[str]:
    """The instruction sets that this build can use on this processor, slowest first."""
    return _native.instruction_sets()


def advise_huge_pages(fresh: Tensor) -> None:
    """Makes the first write to a large, new tensor cheaper: page faults would cost more than the dropout."""
    if fresh.nbytes >= _HUGE_PAGE_MINIMUM:
        _native.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)


class CpuBackend:
    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._index = instruction_sets().index(instruction_set)

    def draw(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: stream.Key, start: int) -> None:
        self._run(x, y, bits, p, key, start)

    def apply(self, x: Tensor, y: Tensor, bits: Tensor, p: float) -> None:
        self._run(x, y, bits, p, None, 0)

    def lstm_cell(self, fields: list[int]) -> None:
        """One float32 step, from the fields of `Cell` in job.h."""
        _native.run_cell(self._index, torch.get_num_threads(), fields)

    def _run(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: stream.Key | None, start: int) -> None:
        _native.run(
            self._index,
            torch.get_num_threads(),
            _DTYPE_CODES[x.dtype],
            x.data_ptr(),
            y.data_ptr(),
            x.numel(),
            stream.scale(p),
            key is not None,
            0 if bits is None else bits.data_ptr(),
            stream.threshold(p),
            0 if key is None else key.seed,
            0 if key is None else key.offset // 4,
            start,
        )


@functools.cache
def backend() -> CpuBackend:
    """The back end for the instruction set in C2DROPOUT_ISA, or else the fastest."""
    available = instruction_sets()
    name = os.environ.get("C2DROPOUT_ISA", "").lower() or available[-1]
    if name not in available:
        raise ValueError(f"C2DROPOUT_ISA must be one of {', '.join(available)} on this processor, got {name!r}")
    if not _native.has_threads():
        warn_once("c2dropout was built without OpenMP, so its CPU kernels use one thread")
    return CpuBackend(name)
