"""The forms that the kernels are compiled in, and the layouts of their arguments."""

import struct
from typing import Literal, NamedTuple, Protocol

import torch

Mask = Literal["kRead", "kDraw", "kDrawAndSave", "kAll"]

VECTOR_BYTES = 16
THREADS = 128
JOB = "=11Q3d3f4x"
"""The `Job` of job.cuh."""

_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float", torch.float64: "double"}
_ROUNDS = {2: 2, 4: 1, 8: 1}  # By element size: on an H200, more rounds or larger blocks were slower.


class Kernel(NamedTuple):
    name: str
    """As profilers show it."""
    preamble: str
    call: str
    kind: str
    """The type of the argument."""
    argument: struct.Struct
    block_elements: int
    threads: int

    @property
    def source(self) -> str:
        entry = f'extern "C" __global__ void __launch_bounds__({self.threads}) {self.name}(const {self.kind} job)'
        check = f"static_assert(sizeof({self.kind}) == {self.argument.size});"
        return f"{self.preamble}\n{check}\n{entry} {{ {self.call}(job); }}\n"


class Variant(Protocol):
    """A hashable description of a kernel. Those of two kinds must never be equal."""

    def kernel(self) -> Kernel: ...


def _spelling(parameter: object) -> str:
    if isinstance(parameter, torch.dtype):
        return _TYPES[parameter]
    return str(parameter).lower() if isinstance(parameter, bool) else str(parameter)


def template(name: str, *parameters: object) -> str:
    return f"{name}<{', '.join(map(_spelling, parameters))}>"


def make_kernel(
    name: tuple[object, ...],
    header: str,
    call: str,
    argument: tuple[str, str],
    per_thread: int,
    threads: int = THREADS,
) -> Kernel:
    """`argument` is a type, and its format for `struct`. Each thread covers `per_thread` of a launch's size."""
    joined, (kind, packing) = "_".join(["c2dropout", *map(_spelling, name)]).lower(), argument
    return Kernel(joined, f'#include "{header}"', call, kind, struct.Struct(packing), threads * per_thread, threads)


def divisor(number: int) -> tuple[int, int]:
    """What `quotient` in stream.cuh needs. It divides by multiplying, as Granlund and Montgomery do."""
    shift = (number - 1).bit_length()
    return (2**32 * (2**shift - number)) // number + 1, shift


class FlatVariant(NamedTuple):
    """Of dropout.cuh."""

    dtype: torch.dtype
    mask: Mask
    aligned: bool
    """Whether both tensors start at a multiple of VECTOR_BYTES."""
    general: bool
    """Whether the job has steps, or has its key on the device."""
    shifted: bool

    def kernel(self) -> Kernel:
        rounds, width = _ROUNDS[self.dtype.itemsize], VECTOR_BYTES // self.dtype.itemsize if self.aligned else 1
        call = template("dropout", self.dtype, width, rounds, f"Mask::{self.mask}", self.general, self.shifted)
        return make_kernel((self.dtype, self.mask[1:]), "dropout.cuh", call, ("Job", JOB), 8 * rounds)


class MaskVariant(NamedTuple):
    """Of the kernel in dropout.cuh that only draws."""

    general: bool

    def kernel(self) -> Kernel:
        return make_kernel(("mask",), "dropout.cuh", template("draw_mask", 4, self.general), ("Job", JOB), 32)


class CellVariant(NamedTuple):
    """Of lstm.cuh."""

    dtype: torch.dtype
    forward: bool

    def kernel(self) -> Kernel:
        name = self.dtype, "lstm", "forward" if self.forward else "backward"
        return make_kernel(name, "lstm.cuh", template("lstm_cell", *self), ("Cell", "=11Qq3Q"), 1)


class ImageVariant(NamedTuple):
    """Of images.cuh."""

    function: str
    dtype: torch.dtype
    huge: bool
    """Whether it needs 64-bit indices."""

    def kernel(self) -> Kernel:
        argument = ("Pool", "=6Q15q") if self.function == "max_pool_gradient" else ("Response", "=10Q3d")
        call = template(self.function, self.dtype, "u64" if self.huge else "u32")
        return make_kernel((self.dtype, self.function), "images.cuh", call, argument, 1, threads=256)
