"""Relu, Tanh, Sigmoid and Softmax. Each gradient is worked out from the output, so each may run in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_matrix, check_alike

_aten = torch.ops.aten


def _from_output(g: Gradient) -> None:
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

    register_gradient(name)(_from_output)


_register(
    "Relu",
    lambda x, out: torch.clamp_min(x, 0, out=out),
    lambda dy, y, grad_input: _aten.threshold_backward.grad_input(dy, y, 0, grad_input=grad_input),
)
_register("Tanh", torch.tanh, _aten.tanh_backward.grad_input)
_register("Sigmoid", torch.sigmoid, _aten.sigmoid_backward.grad_input)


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


register_gradient("Softmax")(_from_output)
