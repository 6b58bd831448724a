"""Sums, means, extremes and norms over any axes, and the position of a maximum."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import canonical_axis, check_floating, check_shape

Reduce = Callable[[Tensor, list[int]], Tensor]
LstmGradients = Callable[[Tensor, Tensor, Tensor], Tensor]
"""dX from dY, X and Y, where dY and Y have all of X's axes. The result need only broadcast to X's shape."""


class _Axes:
    def __init__(self, op: Operator) -> None:
        self._given = op.args.ints("axes", ())
        self._keep = op.args.bool("keepdims", True)

    def of(self, x: Tensor) -> list[int]:
        axes = [canonical_axis(axis, x.dim()) for axis in self._given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axes must name each axis once, got {list(self._given)} for {x.dim()} dimensions")
        return axes or list(range(x.dim()))

    def result_shape(self, x: Tensor, axes: Sequence[int], keep: bool = False) -> list[int]:
        sizes = enumerate(x.shape)
        return [1 if axis in axes else size for axis, size in sizes if keep or self._keep or axis not in axes]


def _rule(g: Gradient) -> None:
    g.emit(f"{g.forward.type}Gradient", [g.output_grad(), g.inputs[0], g.outputs[0]], [g.input_grad()])


def _register(
    name: str, reduce: Reduce, slopes: LstmGradients, *, integers: bool, of_nothing: str | None = None
) -> None:
    """`of_nothing` is the end of the type's range that no elements reduce to, if that is not 0."""

    @register_operator(name, inputs=1, outputs=1, arguments=["axes", "keepdims"])
    def reduction(op: Operator) -> Run:
        """Y = <name>(X), over `axes` or else all. They remain with a size of 1, unless `keepdims` is 0."""
        (y,) = op.outputs
        form = _Axes(op)

        def run(x: Tensor) -> None:
            if not integers:
                check_floating(x)
            axes = form.of(x)
            out = y.empty(form.result_shape(x, axes), x.dtype)
            if x.numel():
                out.copy_(reduce(x, axes).view(out.shape))
            elif of_nothing is None:
                out.zero_()
            else:
                out.fill_(getattr(torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype), of_nothing))

        return run

    @register_operator(f"{name}Gradient", inputs=3, outputs=1, arguments=["axes", "keepdims"])
    def reduction_gradient(op: Operator) -> Run:
        """dX = <name>Gradient(dY, X, Y)"""
        (dx,) = op.outputs
        form = _Axes(op)

        def run(dy: Tensor, x: Tensor, y: Tensor) -> None:
            axes = form.of(x)
            check_shape(y, form.result_shape(x, axes), "the result")
            check_shape(dy, y.shape, "the gradient")
            shape = form.result_shape(x, axes, keep=True)
            dx.like(x).copy_(slopes(dy.reshape(shape), x, y.reshape(shape)))

        return run

    register_gradient(name)(_rule)


def _mean_slopes(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return dy / max(math.prod(size for size, left in zip(x.shape, y.shape, strict=True) if left == 1), 1)


def _extreme_slopes(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # Caffe2 gives each of several equal extremes the whole gradient, where torch would share it out.
    return torch.where(x == y, dy, 0)


def _length(x: Tensor, axes: list[int]) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, 2, axes)
    return length


def _length_slopes(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # A norm of 0 has no derivative. Caffe2 takes it to be 1.
    return torch.where(y == 0, dy, x / y * dy)


_register("ReduceSum", lambda x, axes: x.sum(axes), lambda dy, x, y: dy, integers=True)
_register("ReduceMean", lambda x, axes: x.mean(axes), _mean_slopes, integers=False)
_register("ReduceMax", torch.amax, _extreme_slopes, integers=True, of_nothing="min")
_register("ReduceMin", torch.amin, _extreme_slopes, integers=True, of_nothing="max")
_register("ReduceL1", lambda x, axes: x.abs().sum(axes), lambda dy, x, y: x.sign() * dy, integers=False)
_register("ReduceL2", _length, _length_slopes, integers=False)


@register_operator("ArgMax", inputs=1, outputs=1, arguments=["axis", "keepdims"])
def arg_max(op: Operator) -> Run:
    """The int64 position of the first greatest value along `axis`, which is the last unless given."""
    axis, keep = op.args.int("axis", -1), op.args.bool("keepdims", True)

    def run(x: Tensor) -> None:
        if not x.shape[canonical_axis(axis, x.dim())]:
            raise ValueError(f"axis {axis} of shape {list(x.shape)} is empty, and so has no greatest value")
        op.outputs[0].set(x.argmax(axis, keep))

    return run
