"""The forms that dropout.cuh is compiled in, and the layout of their argument."""

import itertools
import struct
from typing import Literal, NamedTuple, get_args

import torch

Mask = Literal["kRead", "kDraw", "kDrawAndSave"]

JOB = struct.Struct("=8Qdf4x")
"""`Job` in dropout.cuh."""
VECTOR_BYTES = 16
THREADS = 128

_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float", torch.float64: "double"}
_ROUNDS = {2: 2, 4: 1, 8: 1}  # By element size: two 16-byte loads in flight per thread reach copy speed.


class Variant(NamedTuple):
    dtype: torch.dtype
    mask: Mask
    aligned: bool
    """Whether both tensors start at a multiple of VECTOR_BYTES."""
    shifted: bool
    """Whether the first element lies inside a Philox block."""

    @property
    def name(self) -> str:
        """The kernel's name, as profilers show it."""
        return f"c2dropout_{_TYPES[self.dtype]}_{self.mask[1:]}".lower()

    @property
    def block_elements(self) -> int:
        return THREADS * 8 * _ROUNDS[self.dtype.itemsize]

    def source(self) -> str:
        width = VECTOR_BYTES // self.dtype.itemsize if self.aligned else 1
        rounds = _ROUNDS[self.dtype.itemsize]
        arguments = f"{_TYPES[self.dtype]}, {width}, {rounds}, Mask::{self.mask}, {str(self.shifted).lower()}"
        return (
            '#include "dropout.cuh"\n'
            f"static_assert(sizeof(Job) == {JOB.size});\n"
            f'extern "C" __global__ void __launch_bounds__({THREADS}) {self.name}(const Job job) {{\n'
            f"  dropout<{arguments}>(job);\n"
            "}\n"
        )


def every_variant() -> list[Variant]:
    combinations = itertools.product(_TYPES, get_args(Mask), (True, False), (False, True))
    return [v for v in itertools.starmap(Variant, combinations) if not (v.mask == "kRead" and v.shifted)]
