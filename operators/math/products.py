"""Matrix products, and the fully connected layer."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.kernels.layers.products import column_sums, product
from c2dropout.operators.common import (
    FLOAT16_COMPUTE,
    as_matrix,
    check_bias_type,
    check_same_type,
    gradient_of,
    refuse_float16_compute,
)

_TRANSPOSES = {"trans_a": "Transposes the first input", "trans_b": "Transposes the second input"}
_MATMUL_ARGUMENTS = {
    **_TRANSPOSES,
    "axis_a": "The first input's columns are its axes from this one on (1)",
    "axis_b": "The same for the second input (1)",
}
_BATCH_ARGUMENTS = {**_TRANSPOSES, "broadcast": "The axes before the last two broadcast as in NumPy"}


def _factors(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> tuple[Tensor, Tensor]:
    """A and B, transposed where that is asked for, once they are known to fit. A vector is left as it is."""
    check_same_type(a, b)
    left = a.mT if transpose_a and a.dim() > 1 else a
    right = b.mT if transpose_b and b.dim() > 1 else b
    if not left.dim() or not right.dim() or left.shape[-1] != right.shape[-min(right.dim(), 2)]:
        found = f"{list(a.shape)}{' transposed' * transpose_a} by {list(b.shape)}{' transposed' * transpose_b}"
        raise ValueError(f"cannot multiply {found}")
    return left, right


@register_operator("MatMul", inputs=(2, 3), outputs=1, arguments=_MATMUL_ARGUMENTS)
def matmul(op: Operator) -> Run:
    """Y = MatMul(A, B[, model]). Y takes the shape of `model`."""
    (y,) = op.outputs
    transposes = op.args.bool("trans_a", False), op.args.bool("trans_b", False)
    axis_a, axis_b = op.args.int("axis_a", 1), op.args.int("axis_b", 1)

    @prepared
    def run(a: Tensor, b: Tensor, model: Tensor | None = None) -> Steps:
        left, right = _factors(as_matrix(a, axis_a, "axis_a"), as_matrix(b, axis_b, "axis_b"), *transposes)
        shape = torch.Size((left.shape[0], right.shape[1]))
        if model is not None and model.numel() != shape.numel():
            raise ValueError(f"cannot reshape the product, {list(shape)}, to {list(model.shape)}")
        yield product(left, right, y.empty(shape if model is None else model.shape, a.dtype).view(shape))

    return run


@register_operator("BatchMatMul", inputs=2, outputs=1, arguments=_BATCH_ARGUMENTS)
def batch_matmul(op: Operator) -> Run:
    """Multiplies the matrices in the last two axes."""
    (y,) = op.outputs
    transposes = op.args.bool("trans_a", False), op.args.bool("trans_b", False)
    broadcast = op.args.bool("broadcast", False)
    is_gradient = op.definition.is_gradient_op

    @prepared
    def run(a: Tensor, b: Tensor) -> Steps:
        if is_gradient and min(a.dim(), b.dim()) < 2:
            raise ValueError("a product with a vector has no gradient; use ExpandDims to make a matrix of it")
        left, right = _factors(a, b, *transposes)
        if not broadcast and min(a.dim(), b.dim()) > 1 and a.shape[:-2] != b.shape[:-2]:
            raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} have different batch axes; set broadcast=1")
        batches = left.shape[:-2], right.shape[:-2]
        batch = batches[0] if batches[0] == batches[1] else torch.broadcast_shapes(*batches)
        shape = (*batch, *left.shape[-2:-1], *(right.shape[-1:] if right.dim() > 1 else ()))
        out = y.empty(shape or (1,), a.dtype).view(shape)
        if min(a.dim(), b.dim()) > 1:
            yield step(torch.matmul, left, right, out=out)
        else:  # With a vector, torch resizes its `out`.
            yield lambda: out.copy_(torch.matmul(left, right))

    return run


@register_gradient("MatMul", "BatchMatMul")
def product_rule(g: Gradient) -> None:
    kind = g.forward.type
    if kind == "BatchMatMul" and g.args.bool("broadcast", False):
        raise ValueError("has no gradient with broadcast=1; use Tile to give the inputs the same batch axes")
    if len(g.inputs) > 2:
        raise ValueError("has no gradient with a third input; use ResizeLike for that")
    transpose_a, transpose_b = g.args.bool("trans_a", False), g.args.bool("trans_b", False)
    # Each factor is a blob, whether to transpose it, and the axis where its columns start.
    grad = (g.output_grad(), False, 1)
    a_turned = (g.input_value(0), not transpose_a, g.args.int("axis_a", 1))
    b_turned = (g.input_value(1), not transpose_b, g.args.int("axis_b", 1))
    for position, factors, turn in ((0, [grad, b_turned], transpose_a), (1, [a_turned, grad], transpose_b)):
        # A transposed input gets the transposed product: the factors swap places, and each is transposed.
        blobs, transposes, axes = zip(*(reversed(factors) if turn else factors), strict=True)
        arguments = {"trans_a": transposes[0] != turn, "trans_b": transposes[1] != turn}
        if kind == "MatMul":
            blobs += (g.inputs[position],)
            arguments.update(axis_a=axes[0], axis_b=axes[1])
        g.emit(kind, blobs, [g.input_grad(position)], **arguments)


_FC_ARGUMENTS = {
    **FLOAT16_COMPUTE,
    "axis": "The input's features are its axes from this one on (1)",
    "axis_w": "The same for the weights (1)",
}


def _fc_axes(op: Operator) -> tuple[int, int]:
    refuse_float16_compute(op)
    return op.args.int("axis", 1), op.args.int("axis_w", 1)


def _fc_weights(op: Operator, w: Tensor, axis_w: int) -> Tensor:
    """A view with one row for each output feature."""
    weights = as_matrix(w, axis_w, "axis_w")
    return weights.t() if op.definition.type.startswith("FCTransposed") else weights


def _fc_matrices(op: Operator, x: Tensor, w: Tensor, axis: int, axis_w: int) -> tuple[Tensor, Tensor]:
    rows, weights = as_matrix(x, axis), _fc_weights(op, w, axis_w)
    if rows.shape[1] != weights.shape[1]:
        raise ValueError(
            f"the input {list(x.shape)} has {rows.shape[1]} features, "
            f"but the weights {list(w.shape)} expect {weights.shape[1]}"
        )
    if x.dtype is not w.dtype:
        raise TypeError(f"the input is {x.dtype}, but the weights are {w.dtype}")
    return rows, weights


@register_operator("FCTransposed", inputs=3, outputs=1, arguments=_FC_ARGUMENTS)
@register_operator("FC", inputs=3, outputs=1, arguments=_FC_ARGUMENTS)
def fc(op: Operator) -> Run:
    """Y = FC(X, W, b) = X W' + b. FCTransposed has W in place of W'."""
    (y,) = op.outputs
    axis, axis_w = _fc_axes(op)

    @prepared
    def run(x: Tensor, w: Tensor, b: Tensor) -> Steps:
        rows, weights = _fc_matrices(op, x, w, axis, axis_w)
        width = weights.shape[0]
        if b.numel() != width:
            raise ValueError(f"the bias must have {width} elements, got shape {list(b.shape)}")
        check_bias_type(b, x)
        out = y.empty((*x.shape[:axis], width), x.dtype)
        bias = b if b.dim() == 1 else b.reshape(width)
        yield product(rows, weights.t(), out.view(rows.shape[0], width), bias)

    return run


@gradient_of("FCTransposed", "X0, X1, dY -> dX1, dX2, dX0", inputs=3, outputs=(2, 3))
@gradient_of("FC", "X0, X1, dY -> dX1, dX2, dX0", inputs=3, outputs=(2, 3))
@register_operator("_FCInputGradient", inputs=3, outputs=1, arguments=_FC_ARGUMENTS)
def fc_gradient(op: Operator) -> Run:
    """Writes dW, db[, dX]. _FCInputGradient writes dX alone, which a data-parallel net works out while dW travels."""
    axis, axis_w = _fc_axes(op)

    @prepared
    def run(x: Tensor, w: Tensor, dy: Tensor) -> Steps:
        rows, weights = _fc_matrices(op, x, w, axis, axis_w)
        dy = dy.reshape(rows.shape[0], weights.shape[0])
        if len(op.outputs) > 1:
            dw = _fc_weights(op, op.outputs[0].like(w), axis_w)
            yield product(dy.t(), rows, dw) if dw.is_contiguous() else product(rows.t(), dy, dw.t())
            yield column_sums(dy, op.outputs[1].empty(weights.shape[:1], w.dtype))
        if len(op.outputs) != 2:
            yield product(dy, weights, op.outputs[-1].like(x).view(rows.shape))

    return run
