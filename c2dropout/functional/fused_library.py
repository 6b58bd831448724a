"""fused_dropout as operators. As in library.py, a schema may only gain arguments that have defaults."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.functional import library, masking, registration
from c2dropout.functional.adoption import Adopter
from c2dropout.kernels import activations, checks, fused, replay, torch_private
from c2dropout.kernels.jobs import GATED, real_type
from c2dropout.kernels.shards import Shard


@replay.repeatable
def _forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, save_bits: bool, *source: Any
) -> tuple[Tensor, Tensor]:
    bits, key = (kernels.bits_for(x), None) if save_bits else (None, masking.room_for_key(x))
    y = fused.forward(x, masking.draw(x, *source), bias, activation, residual, saved_bits=bits, saved_key=key)
    return y, key if bits is None else library.padded(bits)  # type: ignore[return-value]


def _fake_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, _: str | None, save_bits: bool, *__: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=fused.result_type(x, bias, residual)), library.fake_saved(x, (), save_bits)


@replay.repeatable
def _backward(
    grad: Tensor,
    saved: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    p: float,
    ratio: Tensor | None,
    dtype: torch.dtype,
    width: int | None,
    shard: Shard = (),
) -> tuple[Tensor, Tensor]:
    dx, sums = fused.backward(grad, masking.recall(grad, saved, p, ratio, shard), dtype, width, activation, x, bias)
    return dx, grad.new_empty(0, dtype=real_type(grad.dtype)) if sums is None else sums


def _fake_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    dtype, width = arguments[6:8]
    return grad.new_empty(grad.shape, dtype=dtype), grad.new_empty(
        0 if width is None else width, dtype=real_type(grad.dtype)
    )


class C2FusedDropout(Adopter):
    @staticmethod
    @torch_private.never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(grad, ctx.needs_input_grad, *ctx.options, *ctx.saved_tensors)


torch_private.call_in_backward(C2FusedDropout, C2FusedDropout.backward)


def _adopt(
    y: Tensor,
    saved: masking.Saved,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    source: Sequence[Any],
) -> Any:
    p, ratio, shard = masking.recipe(source)
    key, bits = (None, saved) if isinstance(saved, Tensor) and saved.dtype is torch.uint8 else (saved, None)
    needs_input = activation in GATED and (x.requires_grad or (bias is not None and bias.requires_grad))
    tensors = (bits, ratio, x, bias) if needs_input else () if bits is None and ratio is None else (bits, ratio)
    options = key, activation, p, x.dtype, None if bias is None else bias.shape, shard
    return replay.step(C2FusedDropout.apply, x, bias, residual, (y, tensors, options))


@replay.repeatable
def _gradients(
    grad: Tensor,
    needs: tuple[bool, ...],
    key: masking.Saved,
    activation: str | None,
    p: float,
    dtype: torch.dtype,
    bias_shape: Any,
    shard: Shard,
    bits: Tensor | None = None,
    ratio: Tensor | None = None,
    x: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    needs_x, needs_bias, needs_residual, _ = needs
    if activation == "relu" and (needs_x or needs_bias) and bits is None:
        raise RuntimeError("fused_forward was called with ReLU but without save_bits, so it has no gradient")
    grad, dx, dbias = grad if grad.layout is torch.strided else grad.to_dense(), None, None
    saved = key if bits is None else bits
    if (needs_x or needs_bias) and masking.backward_is_watched():
        checks.check_storage("the backward pass of fused_dropout", gradient=grad, input=x, bias=bias)
        dx = masking.apply_saved(grad, saved, p, ratio, shard)
        if x is not None and activation is not None:
            dx = activations.times_slope(activation, (x if bias is None else x + bias).to(dx.dtype), dx)
        dbias = dx.sum_to_size(bias_shape) if needs_bias else None
    elif needs_x or needs_bias:
        width = bias_shape.numel() if needs_bias else None
        if masking.are_direct(grad, x, bias, ratio):
            mask = masking.recall(grad, saved, p, ratio, shard)
            dx, sums = fused.backward(grad, mask, dtype, width, activation, x, bias)
        else:
            saved = masking.as_tensor(saved, grad.device)
            dx, sums = BACKWARD(grad, saved, x, bias, activation, p, ratio, dtype, width, shard)
        if needs_bias and sums is not None:
            dbias = sums if len(bias_shape) == 1 else sums.view(bias_shape)
    return dx, dbias, grad if needs_residual else None, None


def _attach(
    results: tuple[Tensor, Tensor],
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    _: bool,
    *source: Any,
) -> tuple[Tensor, Tensor]:
    return _adopt(*results, x, bias, residual, activation, source), results[1]


@replay.repeatable
def run_directly(
    out: Tensor | None,
    records: bool,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    save_bits: bool,
    *source: Any,
) -> Tensor:
    """FORWARD without the dispatcher, and so also in place. `records` is for autograd."""
    mask, bits = masking.draw(x, *source), kernels.bits_for(x) if save_bits else None
    y = fused.forward(x, mask, bias, activation, residual, out=out, saved_bits=bits)
    if not records:
        return y
    saved = mask.key if bits is None else library.padded(bits)
    return _adopt(y, saved, x, bias, residual, activation, source)  # type: ignore[no-any-return]


# The second result is the packed mask, less the elements that ReLU zeroes, or else the key.
FORWARD = registration.define(
    "fused_forward(Tensor input, Tensor? bias, Tensor? residual, str? activation, bool save_bits, "
    f"{masking.SCHEMA}) -> (Tensor, Tensor)",
    run=_forward,
    fake=_fake_forward,
    attach=_attach,
    tags=[torch.Tag.nondeterministic_seeded],
)
# The gradients of an input of type `dtype` and, if `width` is given, of a bias of that size, flat and unrounded.
BACKWARD = registration.define(
    "fused_backward(Tensor grad, Tensor saved, Tensor? input, Tensor? bias, str? activation, float p, Tensor? ratio, "
    "ScalarType dtype, SymInt? width, SymInt[] shard=[]) -> (Tensor, Tensor)",
    run=_backward,
    fake=_fake_backward,
    attach=registration.without_derivatives,
)
