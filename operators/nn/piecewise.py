"""LeakyRelu, Elu and Clip. Their gradients are worked out from the output, so they may run in place."""

import math

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike, check_floating
from c2dropout.operators.nn.activations import from_output


def _recoverable_alpha(op: Operator, default: float) -> float:
    if (alpha := op.args.float("alpha", default)) < 0:
        raise ValueError(f"the output does not show the input's sign when alpha is negative, got {alpha}")
    return alpha


@register_operator("LeakyRelu", inputs=1, outputs=1, arguments=["alpha"], in_place=True)
def leaky_relu(op: Operator) -> Run:
    (y,), alpha = op.outputs, op.args.float("alpha", 0.01)
    return lambda x: aten.leaky_relu.out(x, alpha, out=y.like(x))


@register_operator("LeakyReluGradient", inputs=2, outputs=1, arguments=["alpha"], in_place=[(1, 0)])
def leaky_relu_gradient(op: Operator) -> Run:
    (dx,), alpha = op.outputs, _recoverable_alpha(op, 0.01)

    def run(y: Tensor, dy: Tensor) -> None:
        check_alike((y, dy), "the output and its gradient")
        # Caffe2's slope at 0 is 1, and ATen's is alpha. With an alpha of 0, all negative inputs give 0 too.
        torch.where(y >= 0 if alpha else y > 0, dy, dy * alpha, out=dx.like(y))

    return run


@register_operator("Elu", inputs=1, outputs=1, arguments=["alpha"], in_place=True)
def elu(op: Operator) -> Run:
    (y,), alpha = op.outputs, op.args.float("alpha", 1.0)

    def run(x: Tensor) -> None:
        check_floating(x)
        aten.elu.out(x, alpha, out=y.like(x))

    return run


@register_operator("EluGradient", inputs=2, outputs=1, arguments=["alpha"], in_place=[(1, 0)])
def elu_gradient(op: Operator) -> Run:
    (dx,), alpha = op.outputs, _recoverable_alpha(op, 1.0)

    def run(y: Tensor, dy: Tensor) -> None:
        check_alike((y, dy), "the output and its gradient")
        torch.where(y >= 0 if alpha else y > 0, dy, dy * (y + alpha), out=dx.like(y))

    return run


def _bounds(op: Operator) -> tuple[float, float]:
    low, high = op.args.float("min", -math.inf), op.args.float("max", math.inf)
    if not low <= high:
        raise ValueError(f"min must not exceed max, got {low} and {high}")
    return low, high


@register_operator("Clip", inputs=1, outputs=1, arguments=["min", "max"], in_place=True)
def clip(op: Operator) -> Run:
    (y,), (low, high) = op.outputs, _bounds(op)
    return lambda x: torch.clamp(x, low, high, out=y.like(x))


@register_operator("ClipGradient", inputs=2, outputs=1, arguments=["min", "max"], in_place=[(1, 0)])
def clip_gradient(op: Operator) -> Run:
    (dx,), (low, high) = op.outputs, _bounds(op)

    def run(y: Tensor, dy: Tensor) -> None:
        check_alike((y, dy), "the output and its gradient")
        # In a 16-bit type the output holds the bounds as rounded, and these comparisons round them alike.
        torch.mul(dy, (y > low) & (y < high), out=dx.like(y))

    return run


register_gradient("LeakyRelu", "Elu", "Clip")(from_output)
