"""FC: Y = X W' + b, with X flattened at `axis` and W at `axis_w`."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Output, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_matrix, check_bias_type, refuse_float16_compute

_ARGUMENTS = ("axis", "axis_w", "float16_compute")


def _axes(op: Operator) -> tuple[int, int]:
    refuse_float16_compute(op)
    return op.args.int("axis", 1), op.args.int("axis_w", 1)


def _matrices(x: Tensor, w: Tensor, axis: int, axis_w: int) -> tuple[Tensor, Tensor]:
    rows, weights = as_matrix(x, axis), as_matrix(w, axis_w, "axis_w")
    if rows.shape[1] != weights.shape[1]:
        raise ValueError(
            f"the input {list(x.shape)} has {rows.shape[1]} features, "
            f"but the weights {list(w.shape)} expect {weights.shape[1]}"
        )
    if x.dtype is not w.dtype:
        raise TypeError(f"the input is {x.dtype}, but the weights are {w.dtype}")
    return rows, weights


@register_operator("FC", inputs=3, outputs=1, arguments=_ARGUMENTS)
def fc(op: Operator) -> Run:
    (y,) = op.outputs
    axis, axis_w = _axes(op)

    def run(x: Tensor, w: Tensor, b: Tensor) -> None:
        rows, weights = _matrices(x, w, axis, axis_w)
        width = weights.shape[0]
        if b.numel() != width:
            raise ValueError(f"the bias must have {width} elements, got shape {list(b.shape)}")
        check_bias_type(b, x)
        out = y.empty((*x.shape[:axis], width), x.dtype)
        torch.addmm(b if b.dim() == 1 else b.reshape(width), rows, weights.t(), out=out.view(rows.shape[0], width))

    return run


def _gradient(op: Operator, of_parameters: list[Output], of_input: list[Output]) -> Run:
    """Writes dW and db, or dX, or all three. The list of those that are not wanted is empty."""
    axis, axis_w = _axes(op)

    def run(x: Tensor, w: Tensor, dy: Tensor) -> None:
        rows, weights = _matrices(x, w, axis, axis_w)
        dy = dy.reshape(rows.shape[0], weights.shape[0])
        if of_parameters:
            dw, db = of_parameters
            torch.mm(dy.t(), rows, out=dw.like(w).view(weights.shape))
            torch.sum(dy, 0, out=db.empty(weights.shape[:1], w.dtype))
        if of_input:
            torch.mm(dy, weights, out=of_input[0].like(x).view(rows.shape))

    return run


@register_operator("FCGradient", inputs=3, outputs=(2, 3), arguments=_ARGUMENTS)
def fc_gradient(op: Operator) -> Run:
    """dW, db[, dX] = FCGradient(X, W, dY)"""
    return _gradient(op, op.outputs[:2], op.outputs[2:])


@register_operator("_FCInputGradient", inputs=3, outputs=1, arguments=_ARGUMENTS)
def fc_input_gradient(op: Operator) -> Run:
    """FCGradient's dX alone, which a data-parallel net works out while dW travels."""
    return _gradient(op, [], op.outputs)


@register_gradient("FC")
def fc_rule(g: Gradient) -> None:
    g.emit("FCGradient", [*g.inputs[:2], g.output_grad()], [g.input_grad(1), g.input_grad(2), g.input_grad(0)])
