"""Operators that measure a tensor's shape, or change it by rearranging or repeating the elements."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator, stops_gradient
from c2dropout.core.runtime.prepared import Steps, prepared
from c2dropout.operators.common import canonical_axis, gradient_rule, read_integers, stating_sizes
from c2dropout.operators.formulas import formula

_NEW_SHAPE = {"shape": "The new shape, unless it is an input. 0 keeps an axis's size, and -1 takes what is left"}
_DIMS = {"dims": "The axes of size 1 to add or remove, by their positions in the tensor that has them"}


def _resolve(wanted: Sequence[int], x: Tensor) -> list[int]:
    """The shape with each 0 replaced by X's size on that axis, unless X is empty, and -1 by what is left over."""
    if any(size < -1 for size in wanted) or wanted.count(-1) > 1:
        raise ValueError(f"the shape may have one -1 and no other negative size, got {list(wanted)}")
    count = x.numel()
    sizes = [x.shape[axis] if size == 0 and count and axis < x.dim() else size for axis, size in enumerate(wanted)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = count // max(-math.prod(sizes), 1)
    if math.prod(sizes) != count:
        raise ValueError(f"cannot reshape {list(x.shape)} to {list(wanted)}")
    return sizes


@register_operator("Reshape", inputs=(1, 2), outputs=(1, 2), arguments=_NEW_SHAPE, in_place=[(0, 0)], any_device=[1])
def reshape(op: Operator) -> Run:
    """Y, old_shape = Reshape(X[, shape]). The old shape stays on the CPU."""
    y, *old_shape_output = op.outputs
    if ("shape" in op.args) == (op.input_count == 2):
        raise ValueError("needs the shape either as an input or as the shape argument")
    fixed_shape = op.args.ints("shape", ())

    @prepared
    def run(x: Tensor, shape: Tensor | None = None) -> Steps:
        yield from y._reshaping(x, _resolve(fixed_shape if shape is None else read_integers(op, shape, "the shape"), x))
        if old_shape_output:
            yield from stating_sizes(old_shape_output[0], x.shape, torch.int64 if shape is None else shape.dtype)

    return run


@register_gradient("Reshape")
def reshape_rule(g: Gradient) -> None:
    if len(g.outputs) < 2:
        raise ValueError("its gradient needs a second output, for the old shape")
    g.emit("Reshape", [g.output_grad(), g.outputs[1]], [g.input_grad(), f"_{g.input_grad()}_dims"], inherit=False)


@register_operator("Flatten", inputs=1, outputs=1, arguments={"axis": "The axes before it become rows (1)"})
def flatten(op: Operator) -> Run:
    (y,) = op.outputs
    axis = op.args.int("axis", 1)

    @prepared
    def run(x: Tensor) -> Steps:
        if not 0 <= axis <= x.dim():
            raise ValueError(f"axis must be between 0 and {x.dim()}, got {axis}")
        return y._reshaping(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))

    return run


@register_operator("FlattenToVec", inputs=1, outputs=1)
def flatten_to_vector(op: Operator) -> Run:
    (y,) = op.outputs
    return prepared(lambda x: y._reshaping(x, [x.numel()]))


@register_operator("ResizeLike", inputs=2, outputs=1, any_device=[1])
def resize_like(op: Operator) -> Run:
    (y,) = op.outputs

    @prepared
    def run(x: Tensor, model: Tensor) -> Steps:
        if x.numel() != model.numel():
            raise ValueError(f"cannot reshape {list(x.shape)} to {list(model.shape)}")
        return y._reshaping(x, model.shape)

    return run


for _name in ("Flatten", "FlattenToVec", "ResizeLike"):
    gradient_rule(_name, "ResizeLike", "dY, X0 -> dX0")


def _dims(op: Operator) -> list[int]:
    dims = op.args.ints("dims")
    if not dims or min(dims) < 0:
        raise ValueError(f"dims must list at least one axis, and no negative one, got {dims}")
    return sorted(set(dims))


@register_operator("ExpandDims", inputs=1, outputs=1, arguments=_DIMS, in_place=True)
def expand_dims(op: Operator) -> Run:
    (y,) = op.outputs
    dims = _dims(op)

    @prepared
    def run(x: Tensor) -> Steps:
        canonical_axis(dims[-1], x.dim() + len(dims))
        sizes = list(x.shape)
        for axis in dims:
            sizes.insert(axis, 1)
        return y._reshaping(x, sizes)

    return run


@register_operator("Squeeze", inputs=1, outputs=1, arguments=_DIMS, in_place=True)
def squeeze(op: Operator) -> Run:
    (y,) = op.outputs
    dims = _dims(op)

    @prepared
    def run(x: Tensor) -> Steps:
        if dims[-1] >= x.dim() or any(x.shape[axis] != 1 for axis in dims):
            raise ValueError(f"axes {dims} must have size 1, got shape {list(x.shape)}")
        return y._reshaping(x, [size for axis, size in enumerate(x.shape) if axis not in dims])

    return run


gradient_rule("ExpandDims", "Squeeze", "dY -> dX")
gradient_rule("Squeeze", "ExpandDims", "dY -> dX")


@register_operator("Transpose", inputs=1, outputs=1, arguments={"axes": "The new order of the axes (reversed)"})
def transpose(op: Operator) -> Run:
    (y,) = op.outputs
    axes = op.args.ints("axes", ())
    if sorted(axes) != list(range(len(axes))):
        raise ValueError(f"axes must list each of 0 to {len(axes) - 1} once, got {axes}")

    @prepared
    def run(x: Tensor) -> Steps:
        if axes and len(axes) != x.dim():
            raise ValueError(f"axes {axes} do not fit shape {list(x.shape)}")
        return y._copying(x.permute(axes or list(reversed(range(x.dim())))))

    return run


@register_gradient("Transpose")
def transpose_rule(g: Gradient) -> None:
    axes = g.args.ints("axes", ())
    inverse = sorted(range(len(axes)), key=axes.__getitem__)
    g.emit("Transpose", [g.output_grad()], [g.input_grad()], axes=inverse or None)


@register_operator("Shape", inputs=1, outputs=1, arguments={"axes": "The axes to measure (all)"}, any_device=[0])
def shape_of(op: Operator) -> Run:
    """The sizes of all axes, or of those in `axes`, as int64 on the CPU."""
    (y,) = op.outputs
    axes = op.args.ints("axes", ())

    @prepared
    def run(x: Tensor) -> Steps:
        sizes = [x.shape[canonical_axis(axis, x.dim())] for axis in axes or range(x.dim())]
        return stating_sizes(y, sizes, torch.int64)

    return run


def _expand(x: Tensor, shape: list[int]) -> Tensor:
    """As in NumPy's broadcasting, a size of 1 on either side gives way to the other. So does -1."""
    return x.expand(torch.broadcast_shapes(x.shape, [1 if size == -1 else size for size in shape]))


formula("Expand", _expand, inputs=2, sizes=[1])
formula("ExpandGradient", lambda dy, x: dy.sum_to_size(x.shape), inputs=2)
gradient_rule("Expand", "ExpandGradient", "dY, X0 -> dX0")
formula(
    "PrependDim",
    lambda x, dim_size: x.unflatten(0, (dim_size, -1)),
    arguments={"dim_size": (int, "The first axis is split in two, and this is the size of the outer one")},
)
formula("MergeDim", lambda x: x.flatten(0, 1))
gradient_rule("PrependDim", "MergeDim", "dY -> dX")
formula("Size", lambda x: x.new_full((), x.numel(), dtype=torch.int64))
formula("IsEmpty", lambda x: x.new_full((), not x.numel(), dtype=torch.bool))
formula("HasElements", lambda *xs: xs[0].new_full((), any(map(torch.numel, xs)), dtype=torch.bool), inputs=(1, None))
stops_gradient("Shape", "Size", "IsEmpty", "HasElements")
