"""fused_dropout as operators, and its gradient on either route."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.functional import eager
from c2dropout.functional.arguments import check_storage
from c2dropout.functional.ops import dropout, masking, registration
from c2dropout.kernels import activations, fused, operands, plans
from c2dropout.kernels.backends.jobs import GATED
from c2dropout.kernels.mask.rules import rule_for
from c2dropout.kernels.mask.shards import Shard, runs_for
from c2dropout.kernels.operands import real_type
from c2dropout.kernels.plans import Operand, Plan


class FusedGradient(NamedTuple):
    """As eager.Gradient, for the input, the bias, the residual and the ratio."""

    activation: str | None
    shard: Shard
    dtype: torch.dtype
    reaches_input: bool
    """Whether the input or the bias needs a gradient."""
    bias_like: Any
    """The bias's shape and type, if it needs a gradient."""
    reaches_residual: bool

    def plan(
        self,
        plan: Plan,
        gradient: Operand,
        packed_mask: Operand | None = None,
        ratio: Operand | None = None,
        input: Operand | None = None,
        bias: Operand | None = None,
    ) -> Any:
        if plan.key_type is Tensor or (ratio and (ratio.device != plan.device or plan.device.type != "cuda")):
            return None  # The forward pass took the watched route.
        if packed_mask is not None:
            plan.forget_key()
        options = self.activation, runs_for(gradient.shape, self.shard), self.dtype, self.bias_like
        given: Any = gradient, packed_mask, input, bias, None, ratio
        found = fused.plan_backward(*options, plan, *given) if self.reaches_input else (None, None)
        return *found, gradient if self.reaches_residual else None, None

    def watched(
        self, p: float, key: Any, grad: Tensor, bits: Any = None, ratio: Any = None, x: Any = None, bias: Any = None
    ) -> Any:
        grad, dx, dbias = grad if grad.layout is torch.strided else grad.to_dense(), None, None
        if self.reaches_input and self.activation == "relu" and bits is None:
            raise RuntimeError("fused_forward was called with ReLU but without save_bits, so it has no gradient")
        saved = masking.as_tensor(key, grad.device) if bits is None and self.reaches_input else bits
        if self.reaches_input and masking.backward_is_differentiated():
            check_storage("the backward pass of fused_dropout", gradient=grad, input=x, bias=bias)
            masked = functools.partial(masking.apply_saved, saved=saved, p=p, ratio=ratio, shard=self.shard)
            dx = masked(grad.where(masked(torch.ones_like(grad)) != 0, 0) if self.activation == "relu" else grad)
            if x is not None and self.activation is not None:
                dx = activations.times_slope(self.activation, (x if bias is None else x + bias).to(dx.dtype), dx)
            dbias = self.bias_like and dx.sum_to_size(self.bias_like[0])
        elif self.reaches_input:
            width = self.bias_like and torch.Size(self.bias_like[0]).numel()
            dx, sums = BACKWARD(grad, saved, x, bias, self.activation, p, ratio, self.dtype, width, self.shard)
            dbias = self.bias_like and sums.view(self.bias_like[0])
        return dx, dbias, grad if self.reaches_residual else None, None


def gradient_for(activation: str | None, shard: Shard, x: Any, bias: Any, residual: Any, ratio: Any, bits: Any) -> Any:
    """The FusedGradient for these tensors or operands, and then those of them to save."""
    bias_like = (bias.shape, bias.dtype) if bias is not None and bias.requires_grad else None
    reaches_input, reaches_residual = (
        x.requires_grad or bool(bias_like),
        residual is not None and residual.requires_grad,
    )
    gradient = FusedGradient(activation, shard, x.dtype, reaches_input, bias_like, reaches_residual)
    return gradient, bits, ratio, *((x, bias) if reaches_input and activation in GATED else ())


def _plan_forward(
    activation: str | None, save_bits: bool, shard: Shard, plan: Plan, input: Operand, bias: Any, residual: Any, p: Any
) -> Any:
    bits = operands.new_bits(plan, input.size) if save_bits else None
    key = None if save_bits else plan.new([2], torch.int64, zeroed=not input.size)
    runs = runs_for(input.shape, shard)
    return *fused.plan_forward(activation, runs, plan, input, bias, residual, None, bits, None, p, key), bits or key


def _forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, save_bits: bool, *source: Any
) -> Any:
    rule, ratio, key, shard = masking.draw(x, *source)
    return plans.run(_plan_forward, (activation, save_bits, shard), (x, bias, residual, ratio), rule, key)


def _fake_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, _: str | None, save_bits: bool, *__: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=operands.result_type(x, bias, residual)), dropout.fake_saved(x, (), save_bits)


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
    (rule, ratio, key, bits), real = masking.recall(grad, saved, p, ratio), real_type(grad.dtype)
    options = activation, runs_for(grad.shape, shard), dtype, None if width is None else ((width,), real)
    dx, sums = plans.run(fused.plan_backward, options, (grad, bits, x, bias, None, ratio), rule, key)
    return dx, grad.new_empty(0, dtype=real) if sums is None else sums


def _fake_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    dtype, width = arguments[6:8]
    sums = grad.new_empty(0 if width is None else width, dtype=real_type(grad.dtype))
    return grad.new_empty(grad.shape, dtype=dtype), sums


def _attach(results: Any, x: Tensor, bias: Any, residual: Any, activation: str | None, _: bool, *source: Any) -> Any:
    (y, kept), (p, ratio), shard = results, source[:2], tuple(source[5]) if len(source) > 5 else ()
    key, bits = (None, kept) if kept.dtype is torch.uint8 else (kept, None)
    gradient, *saved = gradient_for(activation, shard, x, bias, residual, ratio, bits)
    return eager.attach(x, bias, residual, ratio, (y, tuple(saved), (gradient, rule_for(p), key, True))), kept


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
