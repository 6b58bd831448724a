"""dropout(x) + residual, a layer or RMS norm of that, and their gradient, each in one pass. No mask is ever read."""

import math
import numbers

import torch
from torch import Tensor

from c2dropout.kernels import operands
from c2dropout.kernels.backends import backend_of
from c2dropout.kernels.backends.jobs import NormJob
from c2dropout.kernels.mask.shards import WHOLE, Runs
from c2dropout.kernels.operands import converted, narrow_type, real_type
from c2dropout.kernels.plans import Operand, Plan

_Shaped = Operand | Tensor


def check_options(norm: object, eps: object, name: str) -> None:
    if not isinstance(norm, str) or norm not in ("layer", "rms"):
        raise ValueError(f'{name}: norm must be "layer" or "rms", got {norm!r}')
    if not (type(eps) is float or isinstance(eps, numbers.Real)) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"{name}: eps must be a number that is at least 0, got {eps!r}")


def check_shapes(x: _Shaped, residual: _Shaped | None, weight: _Shaped, bias: _Shaped | None) -> None:
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"the residual must have the input's shape, {list(x.shape)}, got {list(residual.shape)}")
    if not 0 < len(weight.shape) <= len(x.shape) or weight.shape != x.shape[-len(weight.shape) :]:
        raise ValueError(
            f"the weight must have the shape of the last axes of {list(x.shape)}, got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape:
        raise ValueError(f"the bias must have the weight's shape, {list(weight.shape)}, got {list(bias.shape)}")


def statistics_shape(total: _Shaped, weight: _Shaped) -> tuple[int, ...]:
    return *total.shape[: len(total.shape) - len(weight.shape)], 3


def plan_forward(
    norm: str,
    eps: float,
    runs: Runs,
    plan: Plan,
    input: Operand,
    residual: Operand | None,
    weight: Operand,
    bias: Operand | None,
    ratio: Operand | None = None,
    saved_key: Operand | None = None,
) -> tuple[Operand, Operand, Operand]:
    """The normalised sum, the sum, and the statistics that the backward pass needs."""
    check_options(norm, eps, "dropout_add_norm")
    operands.check_key(plan)
    operands.check_floats(plan, input, residual, weight, bias)
    operands.check_contiguous(plan, torch.int64, (2,), saved_key)
    check_shapes(input, residual, weight, bias)
    dtype, runs = operands.result_type(input, residual), runs if plan.draws else WHOLE
    source = converted(plan, input, narrow_type(input.dtype, dtype), warns=True)
    extra, ratio = residual and converted(plan, residual, dtype, warns=True), operands.ratio_for_kernel(plan, ratio)
    target, total = plan.new(input.shape, dtype), plan.new(input.shape, dtype)
    statistics = plan.new(statistics_shape(total, weight), real_type(dtype))
    if input.size:
        job = NormJob(
            source, target, extra, total, statistics, weight, norm == "layer", ratio, runs, bias, eps, saved_key
        )
        backend_of(plan).norm(plan, job)
    return target, total, statistics


def plan_backward(
    norm: str,
    runs: Runs,
    dtype: torch.dtype,
    parameter_type: torch.dtype | None,
    plan: Plan,
    gradient: Operand,
    gradient_of_the_sum: Operand | None,
    sum: Operand,
    statistics: Operand,
    weight: Operand,
    ratio: Operand | None = None,
) -> tuple[Operand, Operand, Operand, Operand | None]:
    """The gradients of an input of type `dtype`, of the residual, of the weight and of the bias.

    With no `parameter_type`, the last two are the unrounded rows of one tensor, and the fourth result is None.
    """
    check_options(norm, 0.0, "dropout_add_norm")
    operands.check_key(plan)
    operands.check_dtype(dtype)
    operands.check_floats(plan, gradient, gradient_of_the_sum, sum, shape=sum.shape)
    operands.check_floats(plan, weight)
    check_shapes(sum, None, weight, None)
    operands.check_floats(plan, statistics, shape=statistics_shape(sum, weight))
    wide, runs = sum.dtype, runs if plan.draws else WHOLE
    source, total = (converted(plan, each, wide, warns=True) for each in (gradient, sum))
    extra = gradient_of_the_sum and converted(plan, gradient_of_the_sum, wide, warns=True)
    statistics, ratio = converted(plan, statistics, real_type(wide), warns=True), operands.ratio_for_kernel(plan, ratio)
    target, residual_grad = plan.new(sum.shape, narrow_type(dtype, wide)), plan.new(sum.shape, wide)
    shape = weight.shape if parameter_type else (2, weight.size)
    sums = operands.new_sums(plan, shape, parameter_type or statistics.dtype, sum)
    bias_sums = operands.new_sums(plan, shape, parameter_type, sum) if parameter_type else None
    if sum.size:
        job = NormJob(source, target, extra, total, statistics, weight, norm == "layer", ratio, runs)
        backend_of(plan).norm(plan, job._replace(residual_grad=residual_grad, sums=sums, bias_sums=bias_sums))
    return converted(plan, target, dtype), residual_grad, sums, bias_sums
