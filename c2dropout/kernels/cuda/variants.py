"""The forms that the kernels are compiled in, and the layouts of their arguments."""

import itertools
import struct
from typing import Literal, NamedTuple, get_args

import torch

Mask = Literal["kRead", "kDraw", "kDrawAndSave"]

VECTOR_BYTES = 16
THREADS = 128

_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float", torch.float64: "double"}
_ROUNDS = {2: 2, 4: 1, 8: 1}  # By element size: on an H200, more rounds or larger blocks were slower.
_JOB = struct.Struct("=11Qdf4x")
_CELL = struct.Struct("=11Qq3Q")


class Kernel(NamedTuple):
    name: str
    """As profilers show it."""
    source: str
    argument: struct.Struct
    block_elements: int


def _kernel(name: str, header: str, call: str, argument: tuple[str, struct.Struct], per_thread: int) -> Kernel:
    name, (kind, layout) = f"c2dropout_{name}".lower(), argument
    source = (
        f'#include "{header}"\n'
        f"static_assert(sizeof({kind}) == {layout.size});\n"
        f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}(const {kind} job) {{ {call}(job); }}\n'
    )
    return Kernel(name, source, layout, THREADS * per_thread)


class Variant(NamedTuple):
    """Of dropout.cuh."""

    dtype: torch.dtype
    mask: Mask
    aligned: bool
    """Whether both tensors start at a multiple of VECTOR_BYTES."""
    general: bool
    """Whether the job starts inside a Philox block, has steps, or has its key on the device."""

    def kernel(self) -> Kernel:
        element, rounds = _TYPES[self.dtype], _ROUNDS[self.dtype.itemsize]
        width = VECTOR_BYTES // self.dtype.itemsize if self.aligned else 1
        call = f"dropout<{element}, {width}, {rounds}, Mask::{self.mask}, {str(self.general).lower()}>"
        return _kernel(f"{element}_{self.mask[1:]}", "dropout.cuh", call, ("Job", _JOB), 8 * rounds)


class CellVariant(NamedTuple):
    """Of lstm.cuh."""

    dtype: torch.dtype
    forward: bool

    def kernel(self) -> Kernel:
        element = _TYPES[self.dtype]
        name = f"{element}_lstm_{'forward' if self.forward else 'backward'}"
        return _kernel(name, "lstm.cuh", f"lstm_cell<{element}, {str(self.forward).lower()}>", ("Cell", _CELL), 1)


def every_kernel() -> list[Kernel]:
    both = (True, False)
    dropouts = itertools.starmap(Variant, itertools.product(_TYPES, get_args(Mask), both, both))
    cells = itertools.starmap(CellVariant, itertools.product(_TYPES, both))
    return [*(v.kernel() for v in dropouts if not (v.mask == "kRead" and v.general)), *(v.kernel() for v in cells)]
