"""Activations. Those whose gradient is worked out from the output may run in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, Output, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.kernels.activations import times_slope
from c2dropout.operators.common import as_matrix, check_alike


def from_output(g: Gradient) -> None:
    """The rule of an operator whose gradient is worked out from its output."""
    g.emit(f"{g.forward.type}Gradient", [g.outputs[0], g.output_grad()], [g.input_grad()])


def _register(name: str, forward: Callable[..., object], backward: Callable[..., object]) -> None:
    """`forward(x, out=y)` and `backward(dy, y, grad_input=dx)` do the work."""

    @register_operator(name, inputs=1, outputs=1, in_place=True)
    def activation(op: Operator) -> Run:
        (y,) = op.outputs
        return lambda x: forward(x, out=y.like(x))

    @register_operator(f"{name}Gradient", inputs=2, outputs=1, in_place=[(1, 0)])
    def activation_gradient(op: Operator) -> Run:
        (dx,) = op.outputs

        def run(y: Tensor, dy: Tensor) -> None:
            check_alike((y, dy), "the output and its gradient")
            backward(dy, y, grad_input=dx.like(y))

        return run

    register_gradient(name)(from_output)


_register(
    "Relu",
    lambda x, out: torch.clamp_min(x, 0, out=out),
    lambda dy, y, grad_input: aten.threshold_backward.grad_input(dy, y, 0, grad_input=grad_input),
)
_register("Tanh", torch.tanh, aten.tanh_backward.grad_input)
_register("Sigmoid", torch.sigmoid, aten.sigmoid_backward.grad_input)


@register_operator("Gelu", inputs=1, outputs=1, arguments=["fast_gelu"])
def gelu(op: Operator) -> Run:
    """With `fast_gelu`, it is the approximation by tanh."""
    (y,) = op.outputs
    approximate = "tanh" if op.args.bool("fast_gelu", False) else "none"
    return lambda x: aten.gelu.out(x, approximate=approximate, out=y.like(x))


@register_operator("Swish", inputs=1, outputs=1)
def swish(op: Operator) -> Run:
    (y,) = op.outputs
    return lambda x: aten.silu.out(x, out=y.like(x))


def _from_input(dx: Output, activation: str, x: Tensor, dy: Tensor) -> None:
    check_alike((x, dy), "the input and the gradient")
    dx.set(times_slope(activation, x, dy))


@register_operator("GeluGradient", inputs=2, outputs=1, arguments=["fast_gelu"], in_place=[(0, 0)])
def gelu_gradient(op: Operator) -> Run:
    activation = "gelu_tanh" if op.args.bool("fast_gelu", False) else "gelu"
    return lambda dy, x: _from_input(op.outputs[0], activation, x, dy)


@register_operator("SwishGradient", inputs=3, outputs=1, in_place=[(2, 0)])
def swish_gradient(op: Operator) -> Run:
    return lambda x, y, dy: _from_input(op.outputs[0], "silu", x, dy)


@register_gradient("Gelu")
def gelu_rule(g: Gradient) -> None:
    g.emit("GeluGradient", [g.output_grad(), g.inputs[0]], [g.input_grad()])


@register_gradient("Swish")
def swish_rule(g: Gradient) -> None:
    g.emit("SwishGradient", [g.inputs[0], g.outputs[0], g.output_grad()], [g.input_grad()])


@register_operator("Softmax", inputs=1, outputs=1, arguments=["axis"], in_place=True)
def softmax(op: Operator) -> Run:
    """Normalises over all the axes from `axis` on, together."""
    (y,) = op.outputs
    axis = op.args.int("axis", 1)

    def run(x: Tensor) -> None:
        rows = as_matrix(x, axis)
        out = y.like(x)
        if out is x:
            out.view(rows.shape).copy_(torch.softmax(rows, 1))
        else:
            torch.softmax(rows, 1, out=out.view(rows.shape))

    return run


@register_operator("SoftmaxGradient", inputs=2, outputs=1, arguments=["axis"], in_place=[(1, 0)])
def softmax_gradient(op: Operator) -> Run:
    (dx,) = op.outputs
    axis = op.args.int("axis", 1)

    def run(y: Tensor, dy: Tensor) -> None:
        check_alike((y, dy), "the output and its gradient")
        rows, slopes = as_matrix(y, axis), as_matrix(dy, axis)
        out = torch.sub(slopes, (rows * slopes).sum(1, keepdim=True), out=dx.like(y).view(rows.shape))
        out.mul_(rows)

    return run


register_gradient("Softmax")(from_output)
