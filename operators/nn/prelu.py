"""PRelu: a leaky ReLU that learns its slope, one for each channel or one for all."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike, check_floating
from c2dropout.operators.tensor.orders import Order


def _aligned(slopes: Tensor, x: Tensor, axis: int) -> Tensor:
    """The slopes, in a shape that broadcasts along the channels of `x`."""
    check_floating(x)
    if slopes.dtype is not x.dtype:
        raise TypeError(f"the input and the slopes must have one type, got {x.dtype} and {slopes.dtype}")
    shape = [1] * x.dim()
    if slopes.numel() != 1:
        if x.dim() < 2 or slopes.numel() != x.shape[axis]:
            raise ValueError(
                f"there must be one slope, or one for each channel of {list(x.shape)}, got {slopes.numel()}"
            )
        shape[axis] = slopes.numel()
    return slopes.reshape(shape)


@register_operator("PRelu", inputs=2, outputs=1, arguments=["order"], in_place=[(0, 0)])
def prelu(op: Operator) -> Run:
    """Y = PRelu(X, slopes)"""
    (y,), axis = op.outputs, Order.of(op).channel_axis
    return lambda x, slopes: torch.where(x > 0, x, _aligned(slopes, x, axis) * x, out=y.like(x))


@register_operator("PReluGradient", inputs=4, outputs=2, arguments=["order"])
def prelu_gradient(op: Operator) -> Run:
    """dX, dslopes = PReluGradient(Y, dY, X, slopes)"""
    (dx, dslopes), axis = op.outputs, Order.of(op).channel_axis

    def run(y: Tensor, dy: Tensor, x: Tensor, slopes: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        aligned, positive = _aligned(slopes, x, axis), x > 0
        torch.where(positive, dy, aligned * dy, out=dx.like(x))
        dslopes.copy(torch.where(positive, 0, x * dy).sum_to_size(aligned.shape).reshape(slopes.shape))

    return run


@register_gradient("PRelu")
def prelu_rule(g: Gradient) -> None:
    inputs = [g.outputs[0], g.output_grad(), g.input_value(0), g.inputs[1]]
    g.emit("PReluGradient", inputs, [g.input_grad(0), g.input_grad(1)])
