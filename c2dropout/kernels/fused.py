"""dropout(activation(x + bias)) + residual and its gradient, each in one pass.

The mask is drawn with the call's key, or else read from `packed_mask`, or else keeps everything.
"""

import math

import torch
from torch import Tensor

from c2dropout.kernels import dropout, operands
from c2dropout.kernels.backends import backend_of
from c2dropout.kernels.backends.jobs import ACTIVATIONS, GATED, FusedJob
from c2dropout.kernels.mask.shards import WHOLE, Runs
from c2dropout.kernels.operands import converted, narrow_type
from c2dropout.kernels.plans import Operand, Plan


def check_activation(activation: object, name: str = "activation") -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        listed = ", ".join(f'"{each}"' for each in ACTIVATIONS[1:])
        raise ValueError(f"{name} must be {listed} or None, got {activation!r}")


def fits_last_axes(bias: Operand | Tensor, x: Operand | Tensor) -> bool:
    """Whether `bias` has the shape of the last axes of `x`, apart from leading sizes of 1."""
    sizes = list(bias.shape)
    if len(sizes) > len(x.shape):
        return False
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    return sizes == list(x.shape[len(x.shape) - len(sizes) :])


def _bias_for(plan: Plan, bias: Operand | None, x: Operand, dtype: torch.dtype, target: Operand) -> Operand | None:
    if bias is None:
        return None
    operands.check_floats(plan, bias)
    if not fits_last_axes(bias, x):
        raise ValueError(f"the bias must have the shape of the last axes of {list(x.shape)}, got {list(bias.shape)}")
    return (operands.copied if bias.slot in target.overlaps else converted)(plan, bias, dtype)


def _target_for(plan: Plan, output: Operand | None, like: Operand, *read: Operand | None) -> Operand:
    """`output` if a kernel can write it, and otherwise a new tensor, which `_deliver` then copies."""
    if output is not None:
        operands.check_output(output, like, *(read if output.contiguous else ()))
        plan.overwrites(output)
    return output if output is not None and output.contiguous else plan.new(like.shape, like.dtype)


def _deliver(plan: Plan, target: Operand, output: Operand | None) -> Operand:
    if output is not None and output is not target:
        plan.call(operands.copy, target, output)
    return output or target


def plan_forward(
    activation: str | None,
    runs: Runs,
    plan: Plan,
    input: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    output: Operand | None = None,
    saved_bits: Operand | None = None,
    packed_mask: Operand | None = None,
    ratio: Operand | None = None,
    saved_key: Operand | None = None,
) -> tuple[Operand]:
    """The result has the operands' promoted type. `output` may be the input or the residual."""
    check_activation(activation)
    operands.check_key(plan)
    operands.check_floats(plan, input, residual, shape=input.shape)
    for each in (packed_mask, saved_bits):
        operands.check_bits(plan, each, input.size)
    operands.check_contiguous(plan, torch.int64, (2,), saved_key)
    dtype = operands.result_type(input, bias, residual)
    source = converted(plan, input, narrow_type(input.dtype, dtype), warns=True)
    second = residual and converted(plan, residual, dtype, warns=True)
    target = _target_for(plan, output, input._replace(dtype=dtype), source, second)
    bias, ratio = _bias_for(plan, bias, input, dtype, target), operands.ratio_for_kernel(plan, ratio)
    if input.size:
        bits, runs = (None, runs) if plan.draws else (packed_mask, WHOLE)
        job = FusedJob(False, source, target, activation, bias, second, ratio, bits, runs, saved_bits, saved_key)
        backend_of(plan).fused(plan, job)
    return (_deliver(plan, target, output),)


def plan_backward(
    activation: str | None,
    runs: Runs,
    dtype: torch.dtype,
    sums_like: tuple[tuple[int, ...], torch.dtype] | None,
    plan: Plan,
    gradient: Operand,
    packed_mask: Operand | None = None,
    input: Operand | None = None,
    bias: Operand | None = None,
    output: Operand | None = None,
    ratio: Operand | None = None,
) -> tuple[Operand, Operand | None]:
    """The gradient of an input of type `dtype`, and that of a bias if `sums_like` gives its shape and type.

    Only the gated activations need the input and the bias. ReLU needs the bits that the forward pass saved.
    """
    check_activation(activation)
    operands.check_key(plan)
    operands.check_floats(plan, gradient, input, shape=gradient.shape)
    if dtype not in operands.DTYPES or torch.promote_types(dtype, gradient.dtype) is not gradient.dtype:
        raise TypeError(f"the gradient has type {gradient.dtype}, which an input of type {dtype} cannot have given")
    if activation not in GATED:
        input, bias = None, None
    elif input is None:
        raise ValueError(f"the gradient of {activation} needs the input")
    if sums_like is not None:
        width = math.prod(sums_like[0])
        if width < 0 or (gradient.size % width if width else gradient.size) or (bias and bias.size != width):
            raise ValueError(f"a bias of {width} elements does not fit a gradient of shape {list(gradient.shape)}")

    bits, runs = (None, runs) if plan.draws else (packed_mask, WHOLE)
    if (plan.draws or bits) and not (ratio or activation or sums_like) and dtype is gradient.dtype:
        output = output or plan.new(gradient.shape, dtype)
        return dropout.plan_dropout(False, (), runs, plan, gradient, bits, output)[0], None  # It takes any layout.

    operands.check_bits(plan, bits, gradient.size)
    narrow = narrow_type(dtype, gradient.dtype)
    source = converted(plan, gradient, gradient.dtype, warns=True)
    second = input and converted(plan, input, narrow, warns=True)
    target = _target_for(plan, output, gradient._replace(dtype=narrow), source, second)
    bias, ratio = _bias_for(plan, bias, gradient, gradient.dtype, target), operands.ratio_for_kernel(plan, ratio)
    sums = sums_like and operands.new_sums(plan, *sums_like, gradient)
    if gradient.size:
        job = FusedJob(True, source, target, activation, bias, second, ratio, bits, runs, sums=sums)
        backend_of(plan).fused(plan, job)
    return converted(plan, target, dtype) if output is None else _deliver(plan, target, output), sums
