"""Slice, which takes a part of a tensor, and Tile, which repeats the whole."""

from collections.abc import Callable

from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_scalar, canonical_axis, check_shape, read_integers

_SLICE_ARGUMENTS = ("starts", "ends")
_TILE_ARGUMENTS = ("tiles", "axis")


def _slicer(op: Operator, bound_inputs: int) -> Callable[..., Tensor]:
    """A function from X, and the starts and ends if they are inputs, to a view of that part of X."""
    if bound_inputs == 1 or (bound_inputs and any(name in op.args for name in _SLICE_ARGUMENTS)):
        raise ValueError("starts and ends must both be inputs or both be arguments")
    fixed_bounds = [] if bound_inputs else [op.args.ints(name) for name in _SLICE_ARGUMENTS]

    def part_of(x: Tensor, *bounds: Tensor) -> Tensor:
        starts, ends = fixed_bounds or map(read_integers, bounds, _SLICE_ARGUMENTS)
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
    """Y = Slice(X[, starts, ends]), where a bound of -1 is the axis's length, and -2 is one less.

    Y is on X's device, so that a part of a shape stays on the CPU.
    """
    (y,) = op.outputs
    part_of = _slicer(op, op.input_count - 1)
    return lambda x, *bounds: y.copy(part_of(x, *bounds), x.device)


@register_operator("SliceGradient", inputs=(2, 4), outputs=1, arguments=_SLICE_ARGUMENTS, any_device=[1, 2])
def slice_gradient(op: Operator) -> Run:
    """dX = SliceGradient(X[, starts, ends], dY)"""
    (dx,) = op.outputs
    part_of = _slicer(op, op.input_count - 2)

    def run(x: Tensor, *rest: Tensor) -> None:
        *bounds, dy = rest
        part = part_of(dx.like(x).zero_(), *bounds)
        check_shape(dy, part.shape, "the gradient")
        part.copy_(dy)

    return run


@register_gradient("Slice")
def slice_rule(g: Gradient) -> None:
    g.emit("SliceGradient", [*g.inputs, g.output_grad()], [g.input_grad()])


def _tiling(op: Operator) -> Callable[..., tuple[int, int]]:
    """A function from the inputs to the number of tiles and the axis. An input takes the place of its argument."""
    fixed = [op.args.int(name) for name in _TILE_ARGUMENTS[op.input_count - 1 :]]

    def settings(x: Tensor, *inputs: Tensor) -> tuple[int, int]:
        named = zip(inputs, _TILE_ARGUMENTS, strict=False)
        tiles, axis = *(read_integers(as_scalar(value, name), name)[0] for value, name in named), *fixed
        if tiles < 1:
            raise ValueError(f"tiles must be at least 1, got {tiles}")
        return tiles, canonical_axis(axis, x.dim())

    return settings


@register_operator("Tile", inputs=(1, 3), outputs=1, arguments=_TILE_ARGUMENTS, any_device=[1, 2])
def tile(op: Operator) -> Run:
    """Y = Tile(X[, tiles[, axis]]): that many copies of X, joined along the axis."""
    (y,) = op.outputs
    settings = _tiling(op)

    def run(x: Tensor, *inputs: Tensor) -> None:
        tiles, axis = settings(x, *inputs)
        out = y.empty((*x.shape[:axis], tiles * x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
        out.unflatten(axis, (tiles, x.shape[axis])).copy_(x.unsqueeze(axis))

    return run


@register_operator("TileGradient", inputs=(1, 3), outputs=1, arguments=_TILE_ARGUMENTS, any_device=[1, 2])
def tile_gradient(op: Operator) -> Run:
    (dx,) = op.outputs
    settings = _tiling(op)

    def run(dy: Tensor, *inputs: Tensor) -> None:
        tiles, axis = settings(dy, *inputs)
        length, rest = divmod(dy.shape[axis], tiles)
        if rest:
            raise ValueError(f"an axis of length {dy.shape[axis]} does not hold {tiles} equal tiles")
        dx.set(dy.unflatten(axis, (tiles, length)).sum(axis, dtype=dy.dtype))

    return run


@register_gradient("Tile")
def tile_rule(g: Gradient) -> None:
    g.emit("TileGradient", [g.output_grad(), *g.inputs[1:]], [g.input_grad()])
