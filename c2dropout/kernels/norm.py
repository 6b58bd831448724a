"""dropout(x) + residual, a layer or RMS norm of that, and their gradient, each in one pass. This checks the call."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels import checks, dropout, operands
from c2dropout.kernels.backend import Backend
from c2dropout.kernels.fused import result_type
from c2dropout.kernels.jobs import Masking, NormJob, real_type


class Gradients(NamedTuple):
    x: Tensor
    residual: Tensor
    parameters: Tensor
    """The weight's and the bias's, flat and unrounded, as two rows."""


def check_options(norm: object, eps: object, name: str) -> None:
    if not isinstance(norm, str) or norm not in ("layer", "rms"):
        raise ValueError(f'{name}: norm must be "layer" or "rms", got {norm!r}')
    if not isinstance(eps, numbers.Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"{name}: eps must be a number that is at least 0, got {eps!r}")


def check_shapes(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None) -> None:
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"the residual must have the input's shape, {list(x.shape)}, got {list(residual.shape)}")
    if not 0 < weight.dim() <= x.dim() or weight.shape != x.shape[x.dim() - weight.dim() :]:
        raise ValueError(
            f"the weight must have the shape of the last axes of {list(x.shape)}, got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape:
        raise ValueError(f"the bias must have the weight's shape, {list(weight.shape)}, got {list(bias.shape)}")


def statistics_for(total: Tensor, weight: Tensor) -> Tensor:
    return total.new_empty((*total.shape[: total.dim() - weight.dim()], 3), dtype=real_type(total.dtype))


def _parameter(tensor: Tensor, x: Tensor, name: str) -> Tensor:
    operands.check_beside(tensor, x, name)
    return tensor.resolve_neg().contiguous()


def forward(
    x: Tensor,
    masking: Masking,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    norm: str,
    eps: float,
    *,
    saved_key: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised sum, the sum, and the statistics that `backward` needs. The mask is drawn, never read."""
    checks.check_input(x)
    check_options(norm, eps, "dropout_add_norm")
    check_shapes(x, residual, weight, bias)
    backend, dtype = backend or dropout.backend_for(x.device), result_type(x, residual)
    weight, bias = _parameter(weight, x, "the weight"), None if bias is None else _parameter(bias, x, "the bias")
    if residual is not None:
        operands.check_alike(residual, x, "the residual")
        residual = operands.dense(residual, dtype, "the residual")
    source = operands.dense(x, operands.narrow_type(x.dtype, dtype), "the input")
    target, total = operands.fresh(x, dtype), operands.fresh(x, dtype)
    statistics = statistics_for(total, weight)
    masking = operands.checked_masking(masking._replace(bits=None), source, target, backend, None, saved_key)
    if x.numel():
        centred = norm == "layer"
        backend.run_norm(
            NormJob(source, target, masking, residual, total, statistics, weight, centred, bias, eps, saved_key)
        )
    return target, total, statistics


def backward(
    dy: Tensor,
    masking: Masking,
    total_grad: Tensor | None,
    total: Tensor,
    statistics: Tensor,
    weight: Tensor,
    norm: str,
    dtype: torch.dtype,
    *,
    backend: Backend | None = None,
) -> Gradients:
    """`dy` is the gradient of the normalised sum, and `dtype` the type of the input."""
    checks.check_input(total, "the sum")
    check_options(norm, 0, "dropout_add_norm")
    check_shapes(total, None, weight, None)
    backend, wide = backend or dropout.backend_for(total.device), total.dtype
    if dtype not in checks.DTYPES:
        raise TypeError(f"the input must be float16, bfloat16, float32 or float64, got {dtype}")
    operands.check_alike(dy, total, "the gradient")
    if total_grad is not None:
        operands.check_alike(total_grad, total, "the sum's gradient")
        total_grad = operands.dense(total_grad, wide, "the sum's gradient")
    operands.check_beside(statistics, total, "the statistics")
    if statistics.shape != (*total.shape[: total.dim() - weight.dim()], 3):
        raise ValueError(f"statistics of shape {list(statistics.shape)} are not those of this sum")
    statistics = operands.dense(statistics, real_type(wide), "the statistics")
    weight, total = _parameter(weight, total, "the weight"), operands.dense(total, wide, "the sum")
    source = operands.dense(dy, wide, "the gradient")
    dx, residual_grad = operands.fresh(total, operands.narrow_type(dtype, wide)), operands.fresh(total, wide)
    masking = operands.checked_masking(masking._replace(bits=None), source, dx, backend)
    job = NormJob(
        source, dx, masking, total_grad, total, statistics, weight, norm == "layer", residual_grad=residual_grad
    )
    parts = backend.run_norm(job) if total.numel() else None
    return Gradients(
        dx.to(dtype), residual_grad, statistics.new_zeros(2, weight.numel()) if parts is None else parts.sum(0)
    )
