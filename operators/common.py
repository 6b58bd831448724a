"""The ways of registering, checks and views that several operators need."""

import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c2dropout.core import Arguments, Gradient, Operator, Output, register_gradient, register_operator, registry
from c2dropout.core.devices import HOST
from c2dropout.core.runtime.blobs import unpacked
from c2dropout.core.runtime.cuda_graph import RangeCheck, check_range
from c2dropout.core.runtime.prepared import Steps, step

_F = TypeVar("_F", bound=registry.Factory)
EVERY_INPUT = range(sys.maxsize)
FLOAT16_COMPUTE = {"float16_compute": "Must be 0: products are added up in float32 or wider"}


def unknown_shapes(args: Arguments, *inputs: Tensor) -> Sequence[Tensor]:
    return ()


register_io = functools.partial(register_operator, opaque=EVERY_INPUT, shapes=unknown_shapes, side_effects=True)
"""For an operator that reaches outside the net, and takes blobs of any kind."""


def gradient_rule(forward: str, kind: str, signature: str) -> None:
    """Makes one operator of type `kind` the gradient of `forward`.

    `signature` lists what it reads and writes, as in "dY, X0 -> dX0". X stands for the forward inputs, Y for the
    outputs, and dX and dY for their gradients. "X0" is the first input, "X1:" the others, and "X" all of them.
    """

    def blobs(g: Gradient, words: str) -> Iterator[str]:
        naming: dict[str, Callable[[int], str]]
        naming = {"X": g.inputs.__getitem__, "Y": g.outputs.__getitem__, "dX": g.input_grad, "dY": g.output_grad}
        for role, first, colon in re.findall(r"(d?[XY])(\d?)(:?)", words):
            rest = range(int(first or 0), len(g.inputs if "X" in role else g.outputs))
            yield from map(naming[role], rest if colon or not first else [int(first)])

    reads, writes = signature.split("->")
    register_gradient(forward)(lambda g: g.emit(kind, list(blobs(g, reads)), list(blobs(g, writes))))


def gradient_of(forward: str, signature: str | None = None, **schema: Any) -> Callable[[_F], _F]:
    """Registers `<forward>Gradient`, with `forward`'s arguments. A `signature` adds the rule that emits it."""
    if signature is not None:
        gradient_rule(forward, f"{forward}Gradient", signature)
    return register_operator(f"{forward}Gradient", arguments=registry.entry(forward).schema.arguments, **schema)


def host_array(value: object, name: str) -> NDArray[Any]:
    """A NumPy copy of an opaque input. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(value := unpacked(value), Tensor):
        return value.to("cpu", torch.float32 if value.dtype is torch.bfloat16 else value.dtype, copy=True).numpy()
    if not isinstance(value, np.ndarray | bytes):
        raise TypeError(f'input "{name}" must hold numbers or strings, got {type(value).__name__}')
    return np.array(value, dtype=object)


def canonical_axis(axis: int, rank: int, name: str = "axis") -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"{name} {axis} is out of range for {rank} dimensions")
    return axis % rank


def as_matrix(tensor: Tensor, axis: int, name: str = "axis") -> Tensor:
    """The tensor with the axes before `axis` joined into rows, and the rest into columns."""
    if axis == 1 and tensor.dim() == 2:
        return tensor
    axis = canonical_axis(axis, tensor.dim(), name)
    return tensor.reshape(math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:]))


def as_scalar(tensor: Tensor, name: str) -> Tensor:
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
    return tensor.reshape(()) if tensor.dim() else tensor


def check_shape(tensor: Tensor, shape: Sequence[int], name: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_alike(tensors: Sequence[Tensor], name: str = "the inputs") -> None:
    first = tensors[0]
    for other in tensors[1:]:
        if other.shape != first.shape or other.dtype is not first.dtype:
            found = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (first, other)]
            raise ValueError(f"{name} must have one shape and type, got {found[0]} and {found[1]}")


def check_same_type(a: Tensor, b: Tensor, name: str = "the inputs") -> None:
    if a.dtype is not b.dtype:
        raise TypeError(f"{name} must have one type, got {a.dtype} and {b.dtype}")


def check_floating(tensor: Tensor, name: str = "the input") -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating-point, got {tensor.dtype}")


def check_bias_type(bias: Tensor, x: Tensor) -> None:
    if bias.dtype is not x.dtype:
        hint = "; ConstantFill gives that for an integer value, so write 0.0 for 0" * (bias.dtype is torch.int64)
        raise TypeError(f"the input is {x.dtype}, but the bias is {bias.dtype}{hint}")


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider, since a sum of ordinary values overflows float16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def refuse_float16_compute(op: Operator) -> None:
    if op.args.bool("float16_compute", False):
        raise ValueError("float16_compute is not supported: products are added up in float32 or wider; leave it out")


def check_integers(tensor: Tensor, name: str) -> None:
    # Shape inference takes every blob for float32 unless it is told otherwise.
    if tensor.dtype is not torch.int32 and tensor.dtype is not torch.int64 and not tensor.is_meta:
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def checking_indices(indices: Tensor, limit: int, name: str, lowest: int = 0) -> Steps:
    """The step that raises unless the indices lie in [lowest, limit).

    On a GPU it waits for them. Left to ATen, a bad index would end the process's use of the device.
    """
    check_integers(indices, name)
    if indices.numel() and not indices.is_meta:
        yield step(check_range, RangeCheck(indices if indices.dim() == 1 else indices.reshape(-1), lowest, limit, name))


def checked_indices(indices: Tensor, limit: int, name: str, lowest: int = 0) -> Tensor:
    """The indices as flat int64, after `checking_indices`."""
    for check in checking_indices(indices, limit, name, lowest):
        check()
    return indices.reshape(-1).long()


def read_integers(op: Operator, tensor: Tensor, name: str) -> list[int]:
    """The values of a small tensor that describes a shape."""
    check_integers(tensor, name)
    return list(op.read(tensor.reshape(-1)))


def stating_sizes(output: Output, sizes: Sequence[int], dtype: torch.dtype) -> Steps:
    """The steps that write these numbers, on the CPU."""
    return output._copying(torch.tensor(sizes, dtype=dtype, device=HOST), HOST)
