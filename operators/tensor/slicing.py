"""Operators that take tensors apart and put them together: Slice, Tile, Concat and Split."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from c2dropout.core import Arguments, Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.operators.common import (
    as_scalar,
    canonical_axis,
    check_same_type,
    check_shape,
    gradient_of,
    read_integers,
    stating_sizes,
)
from c2dropout.operators.tensor.orders import ORDER

_SLICE_ARGUMENTS = {
    "starts": "The first index on each axis",
    "ends": "The index after the last on each axis. -1 is the axis's length, and -2 is one less",
}
_TILE_ARGUMENTS = {"tiles": "How many copies to join", "axis": "The axis to join them along"}


def _slicer(op: Operator, bound_inputs: int) -> Callable[..., Tensor]:
    """A function from X, and the starts and ends if they are inputs, to a view of that part of X."""
    if bound_inputs == 1 or (bound_inputs and any(name in op.args for name in _SLICE_ARGUMENTS)):
        raise ValueError("starts and ends must both be inputs or both be arguments")
    fixed_bounds = [] if bound_inputs else [op.args.ints(name) for name in _SLICE_ARGUMENTS]

    def part_of(x: Tensor, *bounds: Tensor) -> Tensor:
        starts, ends = fixed_bounds or map(read_integers, (op, op), bounds, _SLICE_ARGUMENTS)
        if not len(starts) == len(ends) <= x.dim():
            raise ValueError(f"starts and ends must have one length, at most {x.dim()}, got {starts} and {ends}")
        for axis, (start, end, size) in enumerate(zip(starts, ends, x.shape, strict=False)):
            first, stop = (size + 1 + bound if bound < 0 else min(bound, size) for bound in (start, end))
            if not 0 <= first <= stop:
                raise ValueError(f"cannot slice axis {axis}, of length {size}, from {start} to {end}")
            x = x.narrow(axis, first, stop - first)
        return x

    return part_of


@register_operator("Slice", inputs=(1, 3), outputs=1, arguments=_SLICE_ARGUMENTS, any_device=[0, 1, 2])
def take_slice(op: Operator) -> Run:
    """Y = Slice(X[, starts, ends]). Y is on X's device, so that a part of a shape stays on the CPU."""
    (y,) = op.outputs
    part_of = _slicer(op, op.input_count - 1)
    return prepared(lambda x, *bounds: y._copying(part_of(x, *bounds), x.device))


@gradient_of("Slice", "X, dY -> dX0", inputs=(2, 4), outputs=1, any_device=[1, 2])
def slice_gradient(op: Operator) -> Run:
    (dx,) = op.outputs
    part_of = _slicer(op, op.input_count - 2)

    @prepared
    def run(x: Tensor, *rest: Tensor) -> Steps:
        *bounds, dy = rest
        part = part_of(out := dx.like(x), *bounds)
        check_shape(dy, part.shape, "the gradient")
        return out.zero_, step(part.copy_, dy)

    return run


def _tiling(op: Operator) -> Callable[..., tuple[int, int]]:
    """A function from the inputs to the number of tiles and the axis. An input takes the place of its argument."""
    fixed = [op.args.int(name) for name in list(_TILE_ARGUMENTS)[op.input_count - 1 :]]

    def settings(x: Tensor, *inputs: Tensor) -> tuple[int, int]:
        named = zip(inputs, _TILE_ARGUMENTS, strict=False)
        tiles, axis = *(read_integers(op, as_scalar(value, name), name)[0] for value, name in named), *fixed
        if tiles < 1:
            raise ValueError(f"tiles must be at least 1, got {tiles}")
        return tiles, canonical_axis(axis, x.dim())

    return settings


@register_operator("Tile", inputs=(1, 3), outputs=1, arguments=_TILE_ARGUMENTS, any_device=[1, 2])
def tile(op: Operator) -> Run:
    """Y = Tile(X[, tiles[, axis]]): that many copies of X, joined along the axis."""
    (y,) = op.outputs
    settings = _tiling(op)

    @prepared
    def run(x: Tensor, *inputs: Tensor) -> Steps:
        tiles, axis = settings(x, *inputs)
        out = y.empty((*x.shape[:axis], tiles * x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
        yield step(out.unflatten(axis, (tiles, x.shape[axis])).copy_, x.unsqueeze(axis))

    return run


@gradient_of("Tile", "dY, X1: -> dX0", inputs=(1, 3), outputs=1, any_device=[1, 2])
def tile_gradient(op: Operator) -> Run:
    (dx,) = op.outputs
    settings = _tiling(op)

    @prepared
    def run(dy: Tensor, *inputs: Tensor) -> Steps:
        tiles, axis = settings(dy, *inputs)
        length, rest = divmod(dy.shape[axis], tiles)
        if rest:
            raise ValueError(f"an axis of length {dy.shape[axis]} does not hold {tiles} equal tiles")
        out = dx.empty((*dy.shape[:axis], length, *dy.shape[axis + 1 :]), dy.dtype)
        yield step(torch.sum, dy.unflatten(axis, (tiles, length)), axis, dtype=dy.dtype, out=out)

    return run


_CHANNEL_AXES = {"NCHW": 1, "NHWC": 3}
_AXIS_ARGUMENTS = {
    **ORDER,
    "axis": "The axis to join or split along (the channels', by `order`)",
    "add_axis": "The parts lack that axis: Concat stacks them, and Split removes it",
}
_SPLIT_ARGUMENTS = {**_AXIS_ARGUMENTS, "split": "Each output's size along the axis (equal sizes)"}


def _axis(args: Arguments) -> tuple[int, bool]:
    """The axis, which without an `axis` argument is the channels', and whether it is a new one."""
    if "axis" in args:
        return args.int("axis"), args.bool("add_axis", False)
    order = args.string("order", "NCHW")
    if order not in _CHANNEL_AXES:
        raise ValueError(f"order must be NCHW or NHWC, got {order!r}")
    if args.bool("add_axis", False):
        raise ValueError("add_axis needs an axis")
    return _CHANNEL_AXES[order], False


@register_operator("DepthConcat", inputs=(1, None), outputs=(1, 2), arguments=_AXIS_ARGUMENTS)
@register_operator("Concat", inputs=(1, None), outputs=(1, 2), arguments=_AXIS_ARGUMENTS)
def concat(op: Operator) -> Run:
    """Y, sizes = Concat(X0, ...). The sizes along the axis stay on the CPU."""
    y, *sizes_output = op.outputs
    given_axis, add_axis = _axis(op.args)

    @prepared
    def run(*parts: Tensor) -> Steps:
        axis = canonical_axis(given_axis, parts[0].dim() + add_axis)
        if add_axis:
            parts = tuple(part.unsqueeze(axis) for part in parts)
        first = parts[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            if part.dim() != first.dim() or part.shape[:axis] != before or part.shape[axis + 1 :] != after:
                raise ValueError(f"shapes {list(first.shape)} and {list(part.shape)} differ outside axis {axis}")
            check_same_type(first, part)
        sizes = [part.shape[axis] for part in parts]
        yield step(torch.cat, parts, axis, out=y.empty((*before, sum(sizes), *after), first.dtype))
        if sizes_output:
            yield from stating_sizes(sizes_output[0], sizes, torch.int32)

    return run


@register_operator("DepthSplit", inputs=(1, 2), outputs=(1, None), arguments=_SPLIT_ARGUMENTS, any_device=[1])
@register_operator("Split", inputs=(1, 2), outputs=(1, None), arguments=_SPLIT_ARGUMENTS, any_device=[1])
def split(op: Operator) -> Run:
    """Y0, ... = Split(X[, sizes]): by the sizes given as an input or as `split`, or else evenly."""
    given_axis, add_axis = _axis(op.args)
    count = len(op.outputs)
    fixed_sizes = op.args.ints("split", None)
    if fixed_sizes and op.input_count == 2:
        raise ValueError("give the sizes as an input or as the split argument, not both")

    @prepared
    def run(x: Tensor, sizes_input: Tensor | None = None) -> Steps:
        axis = canonical_axis(given_axis, x.dim())
        length = x.shape[axis]
        sizes: Sequence[int] = fixed_sizes or [length // count] * count
        if sizes_input is not None:
            sizes = read_integers(op, sizes_input, "the sizes")
        if len(sizes) != count or sum(sizes) != length or min(sizes) < 0 or (add_axis and set(sizes) != {1}):
            raise ValueError(f"cannot split an axis of length {length} into {count} outputs of sizes {list(sizes)}")
        for output, part in zip(op.outputs, x.split_with_sizes(list(sizes), axis), strict=True):
            yield from output._copying(part.squeeze(axis) if add_axis else part)

    return run


@register_gradient("Concat", "DepthConcat")
def concat_rule(g: Gradient) -> None:
    if len(g.outputs) < 2:
        raise ValueError("its gradient needs a second output, for the sizes of the inputs")
    g.emit("Split", [g.output_grad(), g.outputs[1]], [g.input_grad(position) for position in range(len(g.inputs))])


@register_gradient("Split", "DepthSplit")
def split_rule(g: Gradient) -> None:
    grads = [g.output_grad(position) for position in range(len(g.outputs))]
    g.emit("Concat", grads, [g.input_grad(), f"_{g.input_grad()}_dims"])
