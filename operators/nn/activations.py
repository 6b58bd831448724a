"""Activations. Those whose gradient is worked out from the output may run in place."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, Output, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.kernels.layers.elementwise import applying
from c2dropout.operators.common import as_matrix, check_alike, check_floating, check_same_type, gradient_of
from c2dropout.operators.tensor.orders import ORDER, Order

_LEAK = {"alpha": "The slope below 0 (0.01)"}
_SOFTMAX_ARGUMENTS = {"axis": "Normalises over all the axes from this one on, together (1)"}


def _register(
    name: str,
    forward: Callable[..., object] | None = None,
    backward: Callable[..., object] | None = None,
    arguments: Collection[str] = (),
    read_settings: Callable[[Operator], tuple[float, ...]] = lambda op: (),
) -> None:
    """`forward(x, *settings, out=y)` and `backward(dy, y, *settings, grad_input=dx)` stand in for a kernel."""

    @register_operator(name, inputs=1, outputs=1, arguments=arguments, in_place=True)
    def activation(op: Operator) -> Run:
        (y,), settings = op.outputs, read_settings(op)
        if forward is None:
            return prepared(lambda x: [applying(name, x, out=y.like(x))])
        return prepared(lambda x: [step(forward, x, *settings, out=y.like(x))])

    @gradient_of(name, "Y, dY -> dX", inputs=2, outputs=1, in_place=[(1, 0)])
    def activation_gradient(op: Operator) -> Run:
        (dx,), settings = op.outputs, read_settings(op)

        @prepared
        def run(y: Tensor, dy: Tensor) -> Steps:
            check_alike((y, dy), "the output and its gradient")
            if backward is None:
                yield applying(f"{name}Gradient", dy, y, out=dx.like(y))
            else:
                yield step(backward, dy, y, *settings, grad_input=dx.like(y))

        return run


def _alpha(op: Operator, default: float) -> tuple[float]:
    if (alpha := op.args.float("alpha", default)) < 0 and op.definition.type.endswith("Gradient"):
        raise ValueError(f"the output does not show the input's sign when alpha is negative, got {alpha}")
    return (alpha,)


def _bounds(op: Operator) -> tuple[float, float]:
    low, high = op.args.float("min", -math.inf), op.args.float("max", math.inf)
    if not low <= high:
        raise ValueError(f"min must not exceed max, got {low} and {high}")
    return low, high


def _leaky_relu_backward(dy: Tensor, y: Tensor, alpha: float, grad_input: Tensor) -> None:
    # Caffe2's slope at 0 is 1, and ATen's is alpha. With an alpha of 0, all negative inputs give 0 too.
    torch.where(y >= 0 if alpha else y > 0, dy, dy * alpha, out=grad_input)


def _elu(x: Tensor, alpha: float, out: Tensor) -> None:
    check_floating(x)
    aten.elu.out(x, alpha, out=out)


def _elu_backward(dy: Tensor, y: Tensor, alpha: float, grad_input: Tensor) -> None:
    torch.where(y >= 0 if alpha else y > 0, dy, dy * (y + alpha), out=grad_input)


def _clip_backward(dy: Tensor, y: Tensor, low: float, high: float, grad_input: Tensor) -> None:
    # In a 16-bit type the output holds the bounds as rounded, and these comparisons round them alike.
    torch.mul(dy, (y > low) & (y < high), out=grad_input)


_register("Relu")
_register("Tanh")
_register("Sigmoid")
_register("LeakyRelu", aten.leaky_relu.out, _leaky_relu_backward, _LEAK, lambda op: _alpha(op, 0.01))
_register("Elu", _elu, _elu_backward, {"alpha": "Below 0, Y = alpha * (exp(X) - 1) (1)"}, lambda op: _alpha(op, 1.0))
_register("Clip", torch.clamp, _clip_backward, {"min": "The lower bound", "max": "The upper bound"}, _bounds)


@register_operator("Gelu", inputs=1, outputs=1, arguments={"fast_gelu": "Uses the approximation by tanh"})
def gelu(op: Operator) -> Run:
    (y,) = op.outputs
    approximate = "tanh" if op.args.bool("fast_gelu", False) else "none"
    return prepared(lambda x: [step(aten.gelu.out, x, approximate=approximate, out=y.like(x))])


@register_operator("Swish", inputs=1, outputs=1)
def swish(op: Operator) -> Run:
    (y,) = op.outputs
    return prepared(lambda x: [step(aten.silu.out, x, out=y.like(x))])


def _from_input(dx: Output, backward: Callable[..., object], x: Tensor, dy: Tensor) -> Steps:
    check_alike((x, dy), "the input and the gradient")
    yield step(backward, dy, x, grad_input=dx.like(x))


@gradient_of("Gelu", "dY, X -> dX", inputs=2, outputs=1, in_place=[(0, 0)])
def gelu_gradient(op: Operator) -> Run:
    backward = step(aten.gelu_backward.grad_input, approximate="tanh" if op.args.bool("fast_gelu", False) else "none")
    return prepared(lambda dy, x: _from_input(op.outputs[0], backward, x, dy))


@gradient_of("Swish", "X, Y, dY -> dX", inputs=3, outputs=1, in_place=[(2, 0)])
def swish_gradient(op: Operator) -> Run:
    return prepared(lambda x, y, dy: _from_input(op.outputs[0], aten.silu_backward.grad_input, x, dy))


@register_operator("Softmax", inputs=1, outputs=1, arguments=_SOFTMAX_ARGUMENTS, in_place=True)
def softmax(op: Operator) -> Run:
    (y,) = op.outputs
    axis = op.args.int("axis", 1)

    @prepared
    def run(x: Tensor) -> Steps:
        rows, out = as_matrix(x, axis), y.like(x)
        if out is x:
            yield lambda: rows.copy_(torch.softmax(rows, 1))
        else:
            yield step(torch.softmax, rows, 1, out=out.view(rows.shape))

    return run


@gradient_of("Softmax", "Y, dY -> dX", inputs=2, outputs=1, in_place=[(1, 0)])
def softmax_gradient(op: Operator) -> Run:
    (dx,) = op.outputs
    axis = op.args.int("axis", 1)

    @prepared
    def run(y: Tensor, dy: Tensor) -> Steps:
        check_alike((y, dy), "the output and its gradient")
        rows, grads = as_matrix(y, axis), as_matrix(dy, axis)
        out = dx.like(y).view(rows.shape)
        yield lambda: torch.sub(grads, (rows * grads).sum(1, keepdim=True), out=out).mul_(rows)

    return run


def _aligned_slopes(slopes: Tensor, x: Tensor, axis: int) -> Tensor:
    """The slopes, in a shape that broadcasts along the channels of `x`."""
    check_floating(x)
    check_same_type(x, slopes, "the input and the slopes")
    shape = [1] * x.dim()
    if slopes.numel() != 1:
        if x.dim() < 2 or slopes.numel() != x.shape[axis]:
            raise ValueError(
                f"there must be one slope, or one for each channel of {list(x.shape)}, got {slopes.numel()}"
            )
        shape[axis] = slopes.numel()
    return slopes.reshape(shape)


@register_operator("PRelu", inputs=2, outputs=1, arguments=ORDER, in_place=[(0, 0)])
def prelu(op: Operator) -> Run:
    """Y = PRelu(X, slopes): a leaky ReLU that learns its slope, one for each channel or one for all."""
    (y,), axis = op.outputs, Order.of(op).channel_axis
    return lambda x, slopes: torch.where(x > 0, x, _aligned_slopes(slopes, x, axis) * x, out=y.like(x))


@gradient_of("PRelu", inputs=4, outputs=2)
def prelu_gradient(op: Operator) -> Run:
    """dX, dslopes = PReluGradient(Y, dY, X, slopes)"""
    (dx, dslopes), axis = op.outputs, Order.of(op).channel_axis

    def run(y: Tensor, dy: Tensor, x: Tensor, slopes: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        aligned, positive = _aligned_slopes(slopes, x, axis), x > 0
        torch.where(positive, dy, aligned * dy, out=dx.like(x))
        dslopes.copy(torch.where(positive, 0, x * dy).sum_to_size(aligned.shape).reshape(slopes.shape))

    return run


@register_gradient("PRelu")
def prelu_rule(g: Gradient) -> None:
    inputs = [g.outputs[0], g.output_grad(), g.input_value(0), g.inputs[1]]
    g.emit("PReluGradient", inputs, [g.input_grad(0), g.input_grad(1)])
