"""The two products of a low-rank adapter. The first has dropout before it, and keeps no dropped copy of its input."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout.functional import eager, keys
from c2dropout.functional.fused import fused_dropout
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import dropout as ops
from c2dropout.functional.ops import registration
from c2dropout.functional.routing import route
from c2dropout.kernels.mask.shards import Shard


def dropout_linear(x: Tensor, weight: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """dropout(x) @ weight.T in the weight's type, with the mask that a plain dropout would get, and `x` once more.

    A gradient that reaches `x` by way of the second result is added in the pass that masks this one's.
    """
    key, shard = blocks.take(x.shape) if blocks.is_open() else (None, ())
    # Backward keeps whichever type is the narrower.
    kept = x.to(weight.dtype) if weight.dtype.itemsize < x.dtype.itemsize else x
    source = kept.detach().to(weight.dtype)
    if is_dynamo_compiling():  # As ever, that keeps bits, which it can apply in a neighbour's pass.
        words, token = ([], registration.fresh_token(x.device)) if key is None else keys.as_arguments(key)
        dropped, bits = ops.FORWARD(source, p, [], False, True, words, token, None, list(shard))
        return _Product.apply(kept, weight, dropped, p, bits, (), False), x  # type: ignore[no-untyped-call]
    mask = key or keys.next_key(x, None)
    passes_on = x.requires_grad and x.dtype is weight.dtype
    results = _Product.apply(kept, weight, _masked(source, p, mask, shard), p, mask, shard, passes_on)  # type: ignore[no-untyped-call]
    return results if passes_on else (results, x)


def _masked(x: Tensor, p: float, mask: Any, shard: Shard) -> Tensor:
    """The mask is a key, or else bits."""
    if isinstance(mask, Tensor):
        return ops.BACKWARD(x, mask, p, [], False)  # type: ignore[no-any-return]
    return route("dropout", x, p, True, False, (), False, None, mask, "key", shard)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, dropped: Tensor, p: float, mask: Any, shard: Shard, passes_on: bool
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.p, ctx.mask, ctx.shard = p, mask, shard
        y = torch.nn.functional.linear(dropped, weight)
        return (y, x.detach()) if passes_on else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, passed_on: Tensor | None = None) -> Any:
        (x, weight), p, mask, shard, of_x, of_weight = ctx.saved_tensors, ctx.p, ctx.mask, ctx.shard, None, None
        if ctx.needs_input_grad[1]:
            of_weight = _rows(grad).T @ _rows(_masked(x.to(weight.dtype), p, mask, shard))
        if ctx.needs_input_grad[0] and passed_on is not None and not torch.is_grad_enabled():
            place = (shard[: x.dim()], shard[x.dim() :]) if shard else None
            of_x = fused_dropout(grad @ weight, p, residual=passed_on.contiguous(), key=mask, shard=place)
        elif ctx.needs_input_grad[0]:
            of_x = _masked(grad @ weight, p, mask, shard)
            of_x = of_x if passed_on is None else of_x + passed_on
        return of_x, of_weight, None, None, None, None, None


def add_product(result: Tensor, x: Tensor, weight: Tensor, scale: float, is_own: bool) -> Tensor:
    """result + scale * x @ weight.T, in the result's type. If nobody else has `result`, it may be written over."""
    if is_dynamo_compiling():
        return _added(result, x, weight, scale)
    overwrites = is_own and not eager.is_watched() and result.is_contiguous()
    return _AddProduct.apply(result, x, weight, scale, overwrites and result.dtype is x.dtype)  # type: ignore[no-any-return, no-untyped-call]


def _added(result: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return torch.add(result, torch.nn.functional.linear(x, weight), alpha=scale).to(result.dtype)


class _AddProduct(torch.autograd.Function):
    """`addmm_` would do, but the result is a view, so autograd would copy its gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, weight: Tensor, scale: float, overwrites: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        if not overwrites:
            return _added(result, x, weight, scale)
        _rows(total := result.detach()).addmm_(_rows(x), weight.T, alpha=scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), (_, needs_x, needs_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        own = grad.to(x.dtype)
        of_x = own @ weight * ctx.scale if needs_x else None
        return grad, of_x, _rows(own).T @ _rows(x) * ctx.scale if needs_weight else None, None, None
