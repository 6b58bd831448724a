"""dropout_add_norm as operators, and its gradient on either route."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.functional import eager
from c2dropout.functional.arguments import check_storage
from c2dropout.functional.ops import dropout, masking, registration
from c2dropout.functional.ops.fused import FusedGradient
from c2dropout.kernels import norm, plans
from c2dropout.kernels.mask.rules import rule_for
from c2dropout.kernels.mask.shards import Shard, runs_for
from c2dropout.kernels.operands import real_type, result_type
from c2dropout.kernels.plans import Operand, Plan


def normalise(total: Tensor, weight: Tensor, bias: Tensor | None, kind: str, eps: float) -> Tensor:
    """What the kernels do to the sum, from torch's own operators."""
    values, axes = total.to(real_type(total.dtype)), list(range(-weight.dim(), 0))
    for _ in range(2 if kind == "layer" else 0):  # The second time takes away what the first one missed.
        values = values - values.mean(axes, keepdim=True)
    values = values * (values.square().mean(axes, keepdim=True) + eps).rsqrt() * weight
    return (values if bias is None else values + bias).to(total.dtype)


class NormGradient(NamedTuple):
    """As eager.Gradient, for the input, the residual, the weight, the bias and the ratio."""

    kind: str
    eps: float
    shard: Shard
    dtype: torch.dtype
    parameter_type: torch.dtype
    needs: tuple[bool, ...]

    def _needed(self, found: Any) -> Any:
        return *(each if needed else None for each, needed in zip(found, self.needs, strict=True)), None

    def _without_norm(self) -> FusedGradient:
        """For when only the sum was used. A gradient of zeros would become NaN in a row that holds an infinity."""
        return FusedGradient(None, self.shard, self.dtype, self.needs[0], None, self.needs[1])

    def plan(
        self, plan: Plan, gradient: Any, of_the_sum: Any, sum: Operand, statistics: Any, weight: Any, p: Any
    ) -> Any:
        if plan.key_type is Tensor:
            return None  # The forward pass took the watched route.
        if gradient is None:
            found = of_the_sum and self._without_norm().plan(plan, of_the_sum, ratio=p)
            return found and (found[0], found[2], None, None, None)
        options = self.kind, runs_for(sum.shape, self.shard), self.dtype, self.parameter_type
        return self._needed(norm.plan_backward(*options, plan, gradient, of_the_sum, sum, statistics, weight, p))

    def watched(
        self, p: float, key: Any, grad: Any, total_grad: Any, total: Tensor, statistics: Any, weight: Any, ratio: Any
    ) -> Any:
        grad, total_grad = (
            each if each is None or each.layout is torch.strided else each.to_dense() for each in (grad, total_grad)
        )
        if grad is None:
            found = [None] * 3 if total_grad is None else self._without_norm().watched(p, key, total_grad, ratio=ratio)
            return found[0], found[2], None, None, None
        key = masking.as_tensor(key, total.device)
        if not masking.backward_is_differentiated():
            given = grad, total_grad, total, statistics, key, weight, self.kind, p, ratio, self.dtype, self.shard
            dx, dresidual, parameters = BACKWARD(*given)
            return self._needed((dx, dresidual, *parameters.view(2, *weight.shape).unbind()))
        name = "the backward pass of dropout_add_norm"
        check_storage(name, gradient=grad, sum_gradient=total_grad, sum=total, weight=weight)
        function = functools.partial(normalise, bias=None, kind=self.kind, eps=self.eps)
        dresidual, dweight = torch.func.vjp(function, total, weight)[1](grad)
        dresidual = dresidual if total_grad is None else dresidual + total_grad
        dx = masking.apply_saved(dresidual, key, p, ratio, self.shard)
        return self._needed((dx, dresidual, dweight, grad.sum_to_size(weight.shape)))


def gradient_for(kind: str, eps: float, shard: Shard, x: Any, residual: Any, weight: Any, bias: Any) -> NormGradient:
    """For tensors or operands."""
    needs = tuple(each is not None and each.requires_grad for each in (x, residual, weight, bias))
    parameter_type = weight.dtype if bias is None else torch.promote_types(weight.dtype, bias.dtype)
    return NormGradient(kind, eps, shard, x.dtype, parameter_type, needs)


def _plan_forward(
    kind: str, eps: float, shard: Shard, plan: Plan, input: Operand, residual: Any, weight: Any, bias: Any, p: Any
) -> Any:
    key = plan.new([2], torch.int64, zeroed=not input.size)
    return *norm.plan_forward(kind, eps, runs_for(input.shape, shard), plan, input, residual, weight, bias, p, key), key


def _forward(x: Tensor, residual: Any, weight: Tensor, bias: Any, kind: str, eps: float, *source: Any) -> Any:
    rule, ratio, key, shard = masking.draw(x, *source)
    return plans.run(_plan_forward, (kind, eps, shard), (x, residual, weight, bias, ratio), rule, key)


def _fake_forward(x: Tensor, residual: Tensor | None, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    total = x.new_empty(x.shape, dtype=result_type(x, residual))
    statistics = x.new_empty(norm.statistics_shape(total, weight), dtype=real_type(total.dtype))
    return torch.empty_like(total), total, statistics, dropout.fake_saved(x, (), False)


def _backward(
    grad: Tensor,
    total_grad: Tensor | None,
    total: Tensor,
    statistics: Tensor,
    saved: Tensor,
    weight: Tensor,
    kind: str,
    p: float,
    ratio: Tensor | None,
    dtype: torch.dtype,
    shard: Shard = (),
) -> Any:
    if saved.dtype is not torch.int64:
        raise TypeError(f"the key must be two int64s, got {saved.dtype}")
    rule, ratio, key, _ = masking.recall(grad, saved, p, ratio)
    options, tensors = (kind, runs_for(grad.shape, shard), dtype, None), (grad, total_grad, total, statistics, weight)
    return plans.run(norm.plan_backward, options, (*tensors, ratio), rule, key)[:3]


def _fake_backward(_: Tensor, __: Any, total: Tensor, statistics: Tensor, ___: Any, weight: Tensor, *rest: Any) -> Any:
    parameters = statistics.new_empty(2, weight.numel())
    return total.new_empty(total.shape, dtype=rest[3]), total.new_empty(total.shape), parameters


def _attach(
    results: Any, x: Tensor, residual: Any, weight: Tensor, bias: Any, kind: str, eps: float, *source: Any
) -> Any:
    (y, total, statistics, key), (p, ratio), shard = results, source[:2], tuple(source[5]) if len(source) > 5 else ()
    recipe = gradient_for(kind, eps, shard, x, residual, weight, bias), rule_for(p), key, True
    made = (y, total), (total, statistics, weight, ratio), recipe
    return *eager.attach(x, residual, weight, bias, ratio, made), statistics, key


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
