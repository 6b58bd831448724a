"""FC: Y = X W' + b, with X flattened at `axis` and W at `axis_w`."""

import torch
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import FLOAT16_COMPUTE, as_matrix, check_bias_type, gradient_of, refuse_float16_compute

_ARGUMENTS = {
    **FLOAT16_COMPUTE,
    "axis": "The input's features are its axes from this one on (1)",
    "axis_w": "The same for the weights (1)",
}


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


@gradient_of("FC", "X0, X1, dY -> dX1, dX2, dX0", inputs=3, outputs=(2, 3))
@register_operator("_FCInputGradient", inputs=3, outputs=1, arguments=_ARGUMENTS)
def fc_gradient(op: Operator) -> Run:
    """Writes dW, db[, dX]. _FCInputGradient writes dX alone, which a data-parallel net works out while dW travels."""
    axis, axis_w = _axes(op)

    def run(x: Tensor, w: Tensor, dy: Tensor) -> None:
        rows, weights = _matrices(x, w, axis, axis_w)
        dy = dy.reshape(rows.shape[0], weights.shape[0])
        if len(op.outputs) > 1:
            torch.mm(dy.t(), rows, out=op.outputs[0].like(w).view(weights.shape))
            torch.sum(dy, 0, out=op.outputs[1].empty(weights.shape[:1], w.dtype))
        if len(op.outputs) != 2:
            torch.mm(dy, weights, out=op.outputs[-1].like(x).view(rows.shape))

    return run
