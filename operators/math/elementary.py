"""Exp, Sqrt and Abs. The first two have gradients in terms of their outputs, so they may run in place."""

from collections.abc import Callable

import torch

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike, check_floating


def _register(name: str, function: Callable[..., object], in_place: bool) -> None:
    @register_operator(name, inputs=1, outputs=1, in_place=in_place)
    def elementwise(op: Operator) -> Run:
        def run(x: torch.Tensor) -> None:
            check_floating(x)
            function(x, out=op.outputs[0].like(x))

        return run


_register("Exp", torch.exp, in_place=True)
_register("Sqrt", torch.sqrt, in_place=True)
_register("Abs", torch.abs, in_place=False)


@register_operator("AbsGradient", inputs=2, outputs=1, in_place=[(1, 0)])
def abs_gradient(op: Operator) -> Run:
    def run(x: torch.Tensor, dy: torch.Tensor) -> None:
        check_alike((x, dy), "the input and the gradient")
        torch.mul(dy, x.sign(), out=op.outputs[0].like(x))

    return run


@register_gradient("Exp")
def exp_rule(g: Gradient) -> None:
    g.emit("Mul", [g.outputs[0], g.output_grad()], [g.input_grad()], inherit=False)


@register_gradient("Sqrt")
def sqrt_rule(g: Gradient) -> None:
    dy, dx = g.output_grad(), g.input_grad()
    g.emit("Scale", [dy], [dx], inherit=False, scale=0.5)
    g.emit("Div", [dx, g.outputs[0]], [dx], inherit=False)


@register_gradient("Abs")
def abs_rule(g: Gradient) -> None:
    g.emit("AbsGradient", [g.inputs[0], g.output_grad()], [g.input_grad()])
