"""dropout_add_norm as operators. As in library.py, a schema may only gain arguments that have defaults."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout.functional import library, masking, registration
from c2dropout.functional.adoption import Adopter
from c2dropout.kernels import checks, norm, replay, torch_private
from c2dropout.kernels.fused import result_type
from c2dropout.kernels.jobs import real_type
from c2dropout.kernels.shards import Shard


def normalise(total: Tensor, weight: Tensor, bias: Tensor | None, kind: str, eps: float) -> Tensor:
    """What the kernels do to the sum, from torch's own operators."""
    values, axes = total.to(real_type(total.dtype)), list(range(-weight.dim(), 0))
    for _ in range(2 if kind == "layer" else 0):  # The second time takes away what the first one missed.
        values = values - values.mean(axes, keepdim=True)
    values = values * (values.square().mean(axes, keepdim=True) + eps).rsqrt() * weight
    return (values if bias is None else values + bias).to(total.dtype)


@replay.repeatable
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, kind: str, eps: float, *source: Any
) -> tuple[Tensor, ...]:
    key = masking.room_for_key(x)
    return *norm.forward(x, masking.draw(x, *source), residual, weight, bias, kind, eps, saved_key=key), key


def _fake_forward(x: Tensor, residual: Tensor | None, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    total = x.new_empty(x.shape, dtype=result_type(x, residual))
    return torch.empty_like(total), total, norm.statistics_for(total, weight), library.fake_saved(x, (), False)


@replay.repeatable
def _backward(
    grad: Tensor,
    total_grad: Tensor | None,
    total: Tensor,
    statistics: Tensor,
    key: masking.Saved,
    weight: Tensor,
    kind: str,
    p: float,
    ratio: Tensor | None,
    dtype: torch.dtype,
    shard: Shard = (),
) -> tuple[Tensor, ...]:
    if isinstance(key, Tensor) and key.dtype is not torch.int64:
        raise TypeError(f"the key must be two int64s, got {key.dtype}")
    mask = masking.recall(grad, key, p, ratio, shard)
    return norm.backward(grad, mask, total_grad, total, statistics, weight, kind, dtype)


def _fake_backward(
    _: Tensor, __: Any, total: Tensor, statistics: Tensor, ___: Tensor, weight: Tensor, *rest: Any
) -> Any:
    return (
        total.new_empty(total.shape, dtype=rest[3]),
        total.new_empty(total.shape),
        statistics.new_empty(2, weight.numel()),
    )


class C2DropoutAddNorm(Adopter):
    @staticmethod
    @torch_private.never_compiled_alone
    def backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(grad, total_grad, ctx.needs_input_grad, *ctx.options, *ctx.saved_tensors)


torch_private.call_in_backward(C2DropoutAddNorm, C2DropoutAddNorm.backward)


def _adopt(results: Sequence[Any], inputs: Sequence[Any], kind: str, eps: float, source: Sequence[Any]) -> Any:
    """`results` and `inputs` are FORWARD's, though the key need not be a tensor."""
    (y, total, statistics, key), (p, ratio, shard) = results, masking.recipe(source)
    made = (y, total), (total, statistics, inputs[2], ratio), (key, kind, eps, p, inputs[0].dtype, shard)
    return replay.step(C2DropoutAddNorm.apply, *inputs, made)


@replay.repeatable
def _gradients(
    grad: Tensor | None,
    total_grad: Tensor | None,
    needs: tuple[bool, ...],
    key: masking.Saved,
    kind: str,
    eps: float,
    p: float,
    dtype: torch.dtype,
    shard: Shard,
    total: Tensor,
    statistics: Tensor,
    weight: Tensor,
    ratio: Tensor | None,
) -> tuple[Tensor | None, ...]:
    grad, total_grad = (
        each if each is None or each.layout is torch.strided else each.to_dense() for each in (grad, total_grad)
    )
    grad = total.new_zeros(total.shape) if grad is None else grad
    if masking.backward_is_watched():
        given = dict(gradient=grad, sum_gradient=total_grad, sum=total, weight=weight)
        checks.check_storage("the backward pass of dropout_add_norm", **given)
        pull_back = torch.func.vjp(functools.partial(normalise, bias=None, kind=kind, eps=eps), total, weight)[1]
        dresidual, dweight = pull_back(grad)
        dresidual = dresidual if total_grad is None else dresidual + total_grad
        dx, dbias = masking.apply_saved(dresidual, key, p, ratio, shard), grad.sum_to_size(weight.shape)
    else:
        is_direct = masking.are_direct(grad, total_grad, total, statistics, weight, ratio)
        run: Any = _backward if is_direct else BACKWARD
        key = key if is_direct else masking.as_tensor(key, grad.device)
        dx, dresidual, parameters = run(grad, total_grad, total, statistics, key, weight, kind, p, ratio, dtype, shard)
        dweight, dbias = (parameters if weight.dim() == 1 else parameters.view(2, *weight.shape)).unbind()
    found = dx, dresidual, dweight, dbias, None
    return tuple(each if needed else None for each, needed in zip(found, needs, strict=True))


def _attach(results: tuple[Tensor, ...], *arguments: Any) -> tuple[Tensor, ...]:
    return *_adopt(results, arguments[:4], arguments[4], arguments[5], arguments[6:]), *results[2:]


def run_directly(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, kind: str, eps: float, *source: Any
) -> Any:
    """The first two results of FORWARD, without the dispatcher."""
    mask = masking.draw(x, *source)
    results = norm.forward(x, mask, residual, weight, bias, kind, eps)
    return _adopt((*results, mask.key), (x, residual, weight, bias), kind, eps, source)


# The results are the normalised sum, the sum, three statistics for each row, and the key.
FORWARD = registration.define(
    "norm_forward(Tensor input, Tensor? residual, Tensor weight, Tensor? bias, str norm, float eps, "
    f"{masking.SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    run=_forward,
    fake=_fake_forward,
    attach=_attach,
    tags=[torch.Tag.nondeterministic_seeded],
)
# The gradients of an input of type `dtype`, of the residual, and of the weight and the bias as two unrounded rows.
BACKWARD = registration.define(
    "norm_backward(Tensor grad, Tensor? sum_grad, Tensor sum, Tensor statistics, Tensor key, Tensor weight, str norm, "
    "float p, Tensor? ratio, ScalarType dtype, SymInt[] shard=[]) -> (Tensor, Tensor, Tensor)",
    run=_backward,
    fake=_fake_backward,
    attach=registration.without_derivatives,
)
