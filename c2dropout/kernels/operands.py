"""Checks that planners share, and the copies that bring an operand into a form which the kernels take."""

import functools

import torch
from torch import Tensor

from c2dropout._warnings import warn_once
from c2dropout.kernels.mask.key import DeviceKey, Key
from c2dropout.kernels.mask.packing import FEWEST_SAVED_BYTES, packed_size
from c2dropout.kernels.plans import Operand, Plan

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on this one is done in."""
    return dtype if dtype is torch.float64 else torch.float32


def describe(operand: Operand | Tensor) -> str:
    return f"{str(operand.dtype).removeprefix('torch.')} {list(operand.shape)} on {operand.device}"


def check_dtype(dtype: torch.dtype, name: str = "the input") -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def are_floats(plan: Plan, *operands: Operand | None) -> bool:
    return all(each.dtype in DTYPES and each.device == plan.device for each in operands if each)


def check_floats(plan: Plan, *operands: Operand | None, shape: tuple[int, ...] | None = None) -> None:
    """Each must have one of our types, be on the plan's device, and have `shape` if that is given."""
    for each in filter(None, operands):
        check_dtype(each.dtype, each.name)
        if each.device != plan.device:
            raise ValueError(f"{each.name} is on {each.device}, but the other operands are on {plan.device}")
        if shape is not None and each.shape != shape:
            raise ValueError(f"{each.name} must have shape {list(shape)}, got {list(each.shape)}")


def check_contiguous(plan: Plan, dtype: torch.dtype, shape: tuple[int, ...], *operands: Operand | None) -> None:
    for each in filter(None, operands):
        if (each.dtype, each.shape, each.device, each.contiguous, each.negated) != (dtype, shape, plan.device, 1, 0):
            wanted = describe(each._replace(dtype=dtype, shape=shape, device=plan.device))
            raise ValueError(f"{each.name} must be contiguous {wanted}, got {describe(each)}")


def check_key(plan: Plan) -> None:
    if plan.draws and plan.key_type is not Key and (plan.key_type is not DeviceKey or plan.device.type == "cpu"):
        raise TypeError(f"key must be a Key, got {plan.key_type.__name__}")


def is_expanded(operand: Operand) -> bool:
    """Whether an axis visits one place in memory several times."""
    return not operand.contiguous and any(
        n > 1 and not step for n, step in zip(operand.shape, operand.strides, strict=True)
    )


def check_output(output: Operand, like: Operand, *read: Operand | None) -> None:
    """A kernel may write over what it reads only element by element."""
    if (output.dtype, output.shape, output.device) != (like.dtype, like.shape, like.device):
        raise ValueError(f"{output.name} must be {describe(like)}, got {describe(output)}")
    if output.negated or is_expanded(output):
        raise ValueError(f"{output.name} must not be a negated view, or an expanded one whose elements share memory")
    for each in read:
        if each and each.slot in output.overlaps:
            steps = zip(each.shape, each.strides, output.strides, strict=True)
            alike = each.dtype is output.dtype and all(size == 1 or first == second for size, first, second in steps)
            if not (alike and output.overlaps[each.slot]):
                raise ValueError(f"{output.name} must be {each.name} itself, or share no memory with it")


def check_bits(plan: Plan, bits: Operand | None, count: int) -> None:
    """They must hold a packed mask of `count` elements."""
    if bits is not None:
        size = packed_size(count)
        check_contiguous(plan, torch.uint8, bits.shape if size < bits.size == FEWEST_SAVED_BYTES else (size,), bits)
        if bits.overlaps:
            raise ValueError(f"{bits.name} must share no memory with the other operands")


def new_bits(plan: Plan, count: int) -> Operand:
    """Room for a packed mask that autograd will save."""
    size = packed_size(count)
    return plan.new([max(size, FEWEST_SAVED_BYTES)], torch.uint8, zeroed=size < FEWEST_SAVED_BYTES)


def copy(source: Tensor, target: Tensor) -> None:
    target.detach().copy_(source.detach().resolve_neg())  # Between some types, copy_ would lose the sign.


def copied(plan: Plan, operand: Operand, dtype: torch.dtype) -> Operand:
    plan.call(copy, operand, made := plan.new(operand.shape, dtype))
    return made


def converted(plan: Plan, operand: Operand, dtype: torch.dtype, *, warns: bool = False) -> Operand:
    """The operand if it is contiguous and of this type, and otherwise a copy that is."""
    if operand.dtype is dtype and operand.contiguous and not operand.negated:
        return operand
    if warns and any(operand.strides):  # The gradient of a plain sum is one number, repeated. Nobody could avoid that.
        reason = "is not contiguous" if operand.dtype is dtype else f"is {operand.dtype} where {dtype} is needed"
        message = f"fused dropout copies {operand.name}, which {reason}. That takes an extra pass over it"
        plan.call(functools.partial(warn_once, message))
    return copied(plan, operand, dtype)


def narrow_type(dtype: torch.dtype, wide: torch.dtype) -> torch.dtype:
    """The type in which a kernel takes an input of type `dtype`. The only mixtures are those that autocast makes."""
    return dtype if wide is torch.float32 else wide


def result_type(x: Operand | Tensor, *others: Operand | Tensor | None) -> torch.dtype:
    """As in torch, a 0-d operand does not widen a larger one."""
    dtype = x.dtype
    for each in others:
        if each is not None and each.dtype is not dtype and (len(each.shape) or not len(x.shape)):
            dtype = torch.promote_types(dtype, each.dtype)
    return dtype


def ratio_for_kernel(plan: Plan, ratio: Operand | None) -> Operand | None:
    """A ratio that a GPU reads as it runs. Whoever passes one has checked its value."""
    check_floats(plan, ratio)
    if ratio is not None and (ratio.size != 1 or plan.device.type != "cuda"):
        raise ValueError(f"a p that the kernel reads must be one number on a GPU, got {describe(ratio)}")
    return ratio and converted(plan, ratio, torch.float32 if ratio.dtype is torch.float32 else torch.float64)


def new_sums(plan: Plan, shape: tuple[int, ...], dtype: torch.dtype, gradient: Operand) -> Operand:
    """Room for a parameter's gradient, in its type if the kernels can round to that, and otherwise unrounded."""
    unrounded = real_type(gradient.dtype)
    return plan.new(shape, dtype if real_type(dtype) is unrounded else unrounded, zeroed=not gradient.size)
