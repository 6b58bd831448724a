"""A linear layer with a low-rank adapter, as one node of autograd that keeps no dropped copy of its input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from c2dropout import _torch
from c2dropout.functional import eager, keys
from c2dropout.functional.fused import fused_dropout
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import dropout as ops
from c2dropout.functional.ops import registration
from c2dropout.functional.routing import drop_again
from c2dropout.kernels.mask.shards import Shard


class _Options(NamedTuple):
    p: float
    mask: Any
    """A key, or in compiled code the bits, which it can apply in a neighbour's pass."""
    shard: Shard
    scale: float

    def masked(self, x: Tensor) -> Tensor:
        if isinstance(self.mask, Tensor):
            return ops.BACKWARD(x, self.mask, self.p, [], False)  # type: ignore[no-any-return]
        return drop_again(x, self.p, self.mask, self.shard)


def adapted(base: Any, x: Tensor, down: Tensor, up: Tensor, p: float, scale: float) -> Tensor:
    """base(x) + scale * dropout(x) @ down.T @ up.T, with the mask that a plain dropout would get.

    The products are in the type of `down` and `up`, and the result is in that of base(x).
    """
    dtype = down.dtype
    kept = x.to(dtype) if dtype.itemsize < x.dtype.itemsize else x  # Backward keeps whichever is the narrower.
    if not is_dynamo_compiling() and kept.is_inference() and torch.is_grad_enabled():
        kept = kept.clone()  # Autograd cannot keep it.
    weight, bias = _frozen(base, kept.dtype) if kept.dtype is dtype else (None, None)
    # If nobody can tell, the base's products are ours. Each then takes in a sum that would need a pass of its own.
    is_ours = weight is not None and not (_torch.has_hooks(base) or eager.is_watched())
    result = None if is_ours else base(x)
    key, shard = blocks.take(x.shape) if blocks.is_open() else (None, ())
    source = _as(dtype, kept.detach())
    if is_dynamo_compiling():
        words, token = ([], registration.fresh_token(x.device)) if key is None else keys.as_arguments(key)
        dropped, bits = ops.FORWARD(source, p, [], False, True, words, token, None, list(shard))
        return _Adapted.apply(kept, down, up, result, None, None, dropped, p, bits, (), scale)  # type: ignore[no-any-return, no-untyped-call]
    mask = key or keys.next_key(x, None)
    return _apply(kept, down, up, result, weight, bias, drop_again(source, p, mask, shard), p, mask, shard, scale)  # type: ignore[no-any-return]


def _frozen(base: Any, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The weight and the bias of a plain linear layer that needs no conversion and no gradient, or else nothing."""
    if type(base) is not torch.nn.Linear or is_dynamo_compiling():
        return None, None
    weight, bias = base.weight, base.bias
    for each in (weight,) if bias is None else (weight, bias):
        if type(each) is not torch.nn.Parameter or each.requires_grad or each.dtype is not dtype:
            return None, None
    return weight, bias


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Adapted(torch.autograd.Function):
    """Takes the base's result, or else its weight and its bias. It saves the same tensors either way."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        result: Any,
        weight: Any,
        bias: Any,
        dropped: Tensor,
        *options: Any,
    ) -> Tensor:
        hidden = linear(_rows(dropped), down)
        ctx.save_for_backward(x, down, up, hidden, weight)
        ctx.options, ctx.has_base = options, result is None
        if result is not None:
            return _as(result.dtype, torch.add(result, linear(hidden, up).view(result.shape), alpha=options[-1]))
        total = linear(x, weight, bias).contiguous()
        _rows(total).addmm_(hidden, up.t(), alpha=options[-1])
        return total.detach()  # Autograd forbids writing to a Function's result that is a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, down, up, hidden, weight), options = (
            ctx.saved_tensors if is_dynamo_compiling() else _saved(ctx),
            _Options(*ctx.options),
        )
        needs_x, needs_down, needs_up = ctx.needs_input_grad[:3]
        is_differentiated = torch.is_grad_enabled()
        rows, of_x, of_down, of_up = _rows(_as(down.dtype, grad)), None, None, None
        of_hidden = rows.mm(up) * options.scale
        if needs_down or is_differentiated:
            dropped = _rows(options.masked(_as(down.dtype, x)))
            hidden = linear(dropped, down) if is_differentiated else hidden
            of_down = of_hidden.t().mm(dropped) if needs_down else None
            del dropped
        if needs_up:
            of_up = rows.t().mm(hidden) * options.scale
        if needs_x:
            of_x = of_hidden.mm(down).view(x.shape)
            of_x = _plus(rows.mm(weight).view(x.shape), of_x, options) if ctx.has_base else options.masked(of_x)
        return of_x, of_down, of_up, None if ctx.has_base else grad, *[None] * 7


def _saved(ctx: Any) -> Any:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise RuntimeError(
            "accelerate(model) keeps the input of a LoRA layer for backward, and that or a weight has been modified by "
            "an inplace operation. Write `x = x + layer(x)` for `x += layer(x)`, or call accelerate() without the model"
        ) from error


def _plus(residual: Tensor, x: Tensor, options: _Options) -> Tensor:
    if torch.is_grad_enabled() or eager.is_watched():
        return options.masked(x) + residual
    p, key, shard, _ = options
    place = (shard[: x.dim()], shard[x.dim() :]) if shard else None
    return fused_dropout(x, p, residual=residual, key=key, shard=place)


_apply = _torch.bare_apply(_Adapted)
