"""fused_dropout as operators. As in library.py, a schema may only gain arguments that have defaults."""

from typing import Any

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.functional import library, masking, registration
from c2dropout.kernels import activations, fused, replay, torch_private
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
    saved: masking.Saved,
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


@torch_private.called_directly
class C2FusedDropout(torch_private.BareFunction):
    """Gives gradients to a result that is there already."""

    @staticmethod
    @torch_private.never_compiled_alone
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, made: tuple[Any, ...]) -> Any:
        y, saved, ctx.activation, ctx.p, ratio, ctx.shard = made
        ctx.dtype, ctx.bias_shape = x.dtype, None if bias is None else bias.shape
        needs_input = ctx.activation in GATED and any(ctx.needs_input_grad[:2])
        masking.save(ctx, saved, ratio, *((x, bias) if needs_input else (None, None)))
        if y is x:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    @torch_private.never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, ratio, x, bias = masking.restore(ctx)
        needs_x, needs_bias, needs_residual, _ = ctx.needs_input_grad
        if ctx.activation == "relu" and (needs_x or needs_bias) and ctx.key is saved:
            raise RuntimeError("fused_forward was called with ReLU but without save_bits, so it has no gradient")
        grad, dx, dbias = grad if grad.layout is torch.strided else grad.to_dense(), None, None
        if needs_x or needs_bias:
            options = ctx.activation, ctx.p, ratio, ctx.dtype, ctx.bias_shape if needs_bias else None, ctx.shard
            dx, dbias = _gradients(grad, saved, x, bias, *options)
        return dx, dbias, grad if needs_residual else None, None


@replay.repeatable
def _gradients(
    grad: Tensor,
    saved: masking.Saved,
    x: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    p: float,
    ratio: Tensor | None,
    dtype: torch.dtype,
    bias_shape: torch.Size | None,
    shard: Shard,
) -> tuple[Tensor, Tensor | None]:
    """The input's, and the bias's if that has a shape."""
    if masking.backward_is_watched():
        dx = masking.apply_saved(grad, saved, p, ratio, shard)
        if x is not None:
            dx = activations.times_slope(activation, (x if bias is None else x + bias).to(dx.dtype), dx)
        return dx, None if bias_shape is None else dx.sum_to_size(bias_shape)
    rest = x, bias, activation, p, ratio, dtype, None if bias_shape is None else bias_shape.numel(), shard
    if masking.are_direct(grad, x, bias, ratio):
        dx, sums = _backward(grad, saved, *rest)
    else:
        dx, sums = BACKWARD(grad, masking.as_tensor(saved, grad.device), *rest)
    return dx, None if bias_shape is None else sums if len(bias_shape) == 1 else sums.view(bias_shape)


def _attach(
    results: tuple[Tensor, Tensor],
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    _: bool,
    *source: Any,
) -> tuple[Tensor, Tensor]:
    masking.check_draw_happens_once(*source)
    return C2FusedDropout.apply(x, bias, residual, (*results, activation, *masking.recipe(source))), results[1]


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
    return replay.step(C2FusedDropout.apply, x, bias, residual, (y, saved, activation, *masking.recipe(source)))  # type: ignore[no-any-return]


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
