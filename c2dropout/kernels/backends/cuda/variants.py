"""The forms that the kernels are compiled in."""

from typing import Literal, NamedTuple, Protocol

import torch

from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.jobs import CELLS, FUNCTIONS, CellKind
from c2dropout.kernels.plans import Struct

Mask = Literal["kRead", "kDraw", "kDrawAndSave", "kAll"]

VECTOR_BYTES = 16
THREADS = 128  # With two loads in flight each, this was fastest on an H200. Cache hints were slower.

_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float", torch.float64: "double"}
_ROUNDS = {2: 2, 4: 1, 8: 1}  # By element size: on an H200, more rounds or larger blocks were slower.


class Kernel(NamedTuple):
    name: str
    """As profilers show it."""
    header: str
    call: str
    job: str
    """The type of the argument."""
    block_elements: int
    threads: int
    macros: tuple[tuple[str, str], ...] = ()
    residents: int = 0
    """If not 0, so many blocks share out all of a multiprocessor's registers."""
    shared_bytes: int = 0
    """Beyond what it declares with a size."""

    @property
    def layout(self) -> Struct:
        return structs.layout_of("cuda", self.job, self.macros)

    @property
    def source(self) -> str:
        lines = [f"#define {name} {value}" for name, value in self.macros]
        lines += [f'#include "{self.header}"', f"static_assert(sizeof({self.job}) == {self.layout.size});"]
        bounds = f"{self.threads}, {self.residents}" if self.residents else self.threads
        entry = f'extern "C" __global__ void __launch_bounds__({bounds}) {self.name}(const {self.job} job)'
        return "\n".join([*lines, f"{entry} {{ {self.call}(job); }}\n"])


class Variant(Protocol):
    """A hashable description of a kernel. Those of two kinds must never be equal."""

    def kernel(self) -> Kernel: ...


def spelling(parameter: object) -> str:
    if isinstance(parameter, torch.dtype):
        return _TYPES[parameter]
    return str(parameter).lower() if isinstance(parameter, bool) else str(parameter)


def template(name: str, *parameters: object) -> str:
    return f"{name}<{', '.join(map(spelling, parameters))}>"


def make_kernel(
    name: tuple[object, ...], header: str, call: str, job: str, per_thread: int, threads: int = THREADS
) -> Kernel:
    """Each thread covers `per_thread` of a launch's size."""
    return Kernel(
        "_".join(["c2dropout", *map(spelling, name)]).lower(), header, call, job, threads * per_thread, threads
    )


def divisor(number: int, huge: bool) -> dict[str, int]:
    """What `quotient` in stream.cuh needs to divide by multiplying, as Granlund and Montgomery do, in 32 bits."""
    shift = (number - 1).bit_length()
    return {} if huge else dict(magic=(2**32 * (2**shift - number)) // number + 1, shift=shift)


class FlatVariant(NamedTuple):
    """Of dropout.cuh."""

    dtype: torch.dtype
    mask: Mask
    aligned: bool
    """Whether both tensors start at a multiple of VECTOR_BYTES."""
    indirect: bool
    """Whether the job has steps, or has its key on the device."""
    shifted: bool

    def kernel(self) -> Kernel:
        rounds, width = _ROUNDS[self.dtype.itemsize], VECTOR_BYTES // self.dtype.itemsize if self.aligned else 1
        call = template("dropout", self.dtype, width, rounds, f"Mask::{self.mask}", self.indirect, self.shifted)
        return make_kernel((self.dtype, self.mask[1:]), "dropout.cuh", call, "Job", 8 * rounds)


class MaskVariant(NamedTuple):
    """Of the kernel in dropout.cuh that only draws."""

    indirect: bool

    def kernel(self) -> Kernel:
        return make_kernel(("mask",), "dropout.cuh", template("draw_mask", 4, self.indirect), "Job", 32)


class SumVariant(NamedTuple):
    """Of sums.cuh. A block takes eight columns, which are one sector of memory."""

    dtype: torch.dtype

    def kernel(self) -> Kernel:
        call = template("column_sums", self.dtype, 8, 256)
        return make_kernel((self.dtype, "sums"), "sums.cuh", call, "SumJob", 1, 256)._replace(block_elements=8)


class CellVariant(NamedTuple):
    """Of layers.cuh."""

    dtype: torch.dtype
    kind: CellKind
    backward: bool

    def kernel(self) -> Kernel:
        name = self.dtype, self.kind, "backward" if self.backward else "forward"
        call = template("recurrent_cell", self.dtype, CELLS.index(self.kind), self.backward)
        return make_kernel(name, "layers.cuh", call, template("Cell", self.dtype), 1)


class MomentumVariant(NamedTuple):
    """Of layers.cuh."""

    name: Literal["momentum"]
    dtype: torch.dtype

    def kernel(self) -> Kernel:
        call, job = template("momentum", self.dtype), template("Momentum", self.dtype)
        return make_kernel(self, "layers.cuh", call, job, 1, threads=256)


class ElementwiseVariant(NamedTuple):
    """Of layers.cuh."""

    name: str
    """One of FUNCTIONS."""

    def kernel(self) -> Kernel:
        call = template("elementwise", FUNCTIONS.index(self.name), 4)
        return make_kernel(self, "layers.cuh", call, "ElementwiseJob", 4, threads=256)


class LossVariant(NamedTuple):
    """Of layers.cuh. A launch's size is 1."""

    name: Literal["softmax_loss"] = "softmax_loss"

    def kernel(self) -> Kernel:
        return make_kernel(self, "layers.cuh", self.name, "SoftmaxLossJob", 1, threads=1024)


class ProductVariant(NamedTuple):
    """Of product.cuh. A launch's size is its number of blocks."""

    tiles: int
    shares: int
    rounds: int

    def kernel(self) -> Kernel:
        call, threads = template("product", *self), 32 * self.tiles * self.shares
        return make_kernel(("product", *self), "product.cuh", call, "Product", 1, threads)._replace(
            block_elements=1, residents=1
        )


class ImageVariant(NamedTuple):
    """Of images.cuh."""

    function: str
    dtype: torch.dtype
    huge: bool
    """Whether it needs 64-bit indices."""

    def kernel(self) -> Kernel:
        job = "Pool" if self.function == "max_pool_gradient" else "Response"
        call = template(self.function, self.dtype, "u64" if self.huge else "u32")
        return make_kernel((self.dtype, self.function), "images.cuh", call, job, 1, threads=256)
