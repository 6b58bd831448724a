"""dropout(activation(x + bias)) + residual and its gradient, each in one pass. This checks the call."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from c2dropout.kernels import checks, dropout, operands, replay
from c2dropout.kernels.backend import Backend
from c2dropout.kernels.jobs import ACTIVATIONS, GATED, FusedJob, Masking, real_type
from c2dropout.kernels.rules import rule_for


def check_activation(activation: object, name: str = "activation") -> None:
    if not (activation is None or isinstance(activation, str)) or activation not in ACTIVATIONS:
        raise ValueError(f'{name} must be "relu", "gelu", "gelu_tanh", "silu" or None, got {activation!r}')


def result_type(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """As in torch, a 0-d operand does not widen a larger one."""
    dtype = x.dtype
    for each in others:
        if each is not None and each.dtype is not dtype and (each.dim() or not x.dim()):
            dtype = torch.promote_types(dtype, each.dtype)
    return dtype


def fits_last_axes(bias: Tensor, x: Tensor) -> bool:
    """Whether `bias` has the shape of the last axes of `x`, apart from leading sizes of 1."""
    if bias.dim() > x.dim():
        return False
    sizes = list(bias.shape)
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    return sizes == list(x.shape[x.dim() - len(sizes) :])


def _bias_for(bias: Tensor | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    if bias is None:
        return None
    operands.check_beside(bias, x, "the bias")
    if not fits_last_axes(bias, x):
        raise ValueError(f"the bias must have the shape of the last axes of {list(x.shape)}, got {list(bias.shape)}")
    return bias.resolve_neg().to(dtype).contiguous()


def forward(
    x: Tensor,
    masking: Masking,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    out: Tensor | None = None,
    saved_bits: Tensor | None = None,
    saved_key: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """The result has the operands' promoted type. `out` may be `x` or `residual`."""
    checks.check_input(x)
    check_activation(activation)
    backend = backend or dropout.backend_for(x.device)
    if residual is not None:
        operands.check_alike(residual, x, "the residual")
    dtype = result_type(x, bias, residual)
    bias = _bias_for(bias, x, dtype)
    source = operands.dense(x, operands.narrow_type(x.dtype, dtype), "the input")
    second = None if residual is None else operands.dense(residual, dtype, "the residual")
    target = operands.target_for(out, source, dtype, second)
    if bias is not None and checks.overlap(bias, target):
        bias = bias.clone()
    masking = operands.checked_masking(masking, source, target, backend, saved_bits, saved_key)
    if x.numel():
        width = 1 if bias is None else bias.numel()
        backend.run_fused(
            FusedJob(False, source, target, masking, activation, bias, second, width, False, saved_bits, saved_key)
        )
    if out is None:
        return target
    replay.step(increment_version, out)
    return out if target is out else out.detach().copy_(target)


def backward(
    dy: Tensor,
    masking: Masking,
    dtype: torch.dtype,
    width: int | None = None,
    activation: str | None = None,
    x: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of an input of type `dtype`, and if `width` is given, that of a bias of so many elements, unrounded.

    Only the gated activations need `x` and `bias`. For ReLU, `masking` must have the bits that `forward` saved.
    """
    checks.check_input(dy, "the gradient")
    check_activation(activation)
    backend = backend or dropout.backend_for(dy.device)
    if dtype not in checks.DTYPES or torch.promote_types(dtype, dy.dtype) is not dy.dtype:
        raise TypeError(f"the gradient has type {dy.dtype}, which an input of type {dtype} cannot have given")
    if width is not None and (
        type(width) is not int or width < 0 or dy.numel() % max(width, 1) or width == 0 < dy.numel()
    ):
        raise ValueError(f"a bias of {width!r} elements does not fit a gradient of shape {list(dy.shape)}")
    narrow = operands.narrow_type(dtype, dy.dtype)
    if activation not in GATED:
        activation, x, bias = None, None, None
    elif x is None:
        raise ValueError(f"the gradient of {activation} needs the input")
    else:
        operands.check_alike(x, dy, "the input")
        x, bias = operands.dense(x, narrow, "the input"), _bias_for(bias, dy, dy.dtype)
        if bias is not None and width not in (None, bias.numel()):
            raise ValueError(f"the bias has {bias.numel()} elements, not {width}")

    ratio, key, bits, runs = masking
    masks = (key is not None or bits is not None) and not isinstance(ratio, Tensor)
    if masks and x is None and width is None and dtype is dy.dtype:  # That kernel takes any layout.
        out = dy.new_empty(dy.shape) if out is None and not dy.is_contiguous() else out
        return dropout.run(dy, rule_for(ratio), key, bits, out, (), runs, backend), None

    source = operands.dense(dy, dy.dtype, "the gradient")
    target = operands.target_for(out, source, narrow, x)
    masking = operands.checked_masking(masking, source, target, backend)
    sums = None if width is None else dy.new_zeros(width, dtype=real_type(dy.dtype)) if not dy.numel() else None
    if dy.numel():
        columns = width or (1 if bias is None else bias.numel())
        parts = backend.run_fused(FusedJob(True, source, target, masking, activation, bias, x, columns, bool(width)))
        sums = None if parts is None else parts.view(-1, columns).sum(0)
    if out is None:
        return target.to(dtype), sums
    replay.step(increment_version, out)
    return out if target is out else out.detach().copy_(target), sums
