"""Sums, means, extremes and norms: over any axes, or over a tensor's first or last ones."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import (
    canonical_axis,
    check_floating,
    check_shape,
    checked_indices,
    gradient_of,
    read_integers,
    widened,
)
from c2dropout.operators.formulas import formula

Reduce = Callable[[Tensor, list[int]], Tensor]
InputGradient = Callable[[Tensor, Tensor, Tensor], Tensor]
"""dX from dY, X and Y, where dY and Y have all of X's axes. The result need only broadcast to X's shape."""
_KEEPDIMS = {"keepdims": "Keeps each reduced axis, with a size of 1 (1)"}
_AXIS_ARGUMENTS = {**_KEEPDIMS, "axes": "The axes to reduce (all)"}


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


def _register_over_axes(
    name: str, reduce: Reduce, grads: InputGradient, *, integers: bool, of_nothing: str | None = None
) -> None:
    """`of_nothing` is the end of the type's range that no elements reduce to, if that is not 0."""

    @register_operator(name, inputs=1, outputs=1, arguments=_AXIS_ARGUMENTS)
    def reduction(op: Operator) -> Run:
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

    @gradient_of(name, "dY, X, Y -> dX", inputs=3, outputs=1)
    def reduction_gradient(op: Operator) -> Run:
        (dx,) = op.outputs
        form = _Axes(op)

        def run(dy: Tensor, x: Tensor, y: Tensor) -> None:
            axes = form.of(x)
            check_shape(y, form.result_shape(x, axes), "the result")
            check_shape(dy, y.shape, "the gradient")
            shape = form.result_shape(x, axes, keep=True)
            dx.like(x).copy_(grads(dy.reshape(shape), x, y.reshape(shape)))

        return run


def _mean_grads(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return dy / max(math.prod(size for size, left in zip(x.shape, y.shape, strict=True) if left == 1), 1)


def _extreme_grads(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # Caffe2 gives each of several equal extremes the whole gradient, where torch would share it out.
    return torch.where(x == y, dy, 0)


def _length_grads(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # A norm of 0 has no derivative. Caffe2 takes it to be 1.
    return torch.where(y == 0, dy, x / y * dy)


_register_over_axes("ReduceSum", lambda x, axes: x.sum(axes), lambda dy, x, y: dy, integers=True)
_register_over_axes("ReduceMean", lambda x, axes: x.mean(axes), _mean_grads, integers=False)
_register_over_axes("ReduceMax", torch.amax, _extreme_grads, integers=True, of_nothing="min")
_register_over_axes("ReduceMin", torch.amin, _extreme_grads, integers=True, of_nothing="max")
_register_over_axes("ReduceL1", lambda x, axes: x.abs().sum(axes), lambda dy, x, y: x.sign() * dy, integers=False)
_register_over_axes("ReduceL2", lambda x, axes: torch.linalg.vector_norm(x, 2, axes), _length_grads, integers=False)


def _position(search: Callable[..., Tensor], kind: str, x: Tensor, axis: int, keepdims: bool) -> Tensor:
    if not x.shape[canonical_axis(axis, x.dim())]:
        raise ValueError(f"axis {axis} of shape {list(x.shape)} is empty, and so has no {kind} value")
    return search(x, axis, keepdims)


def _register_matrix_maxima(name: str, axis: int) -> None:
    def maxima(x: Tensor) -> Tensor:
        if x.dim() != 3:
            raise ValueError(f"the input must have shape [batch, rows, columns], got {list(x.shape)}")
        return x.amax(axis)

    formula(name, maxima, "X, Y, dY", lambda x, y, dy: _extreme_grads(dy.unsqueeze(axis), x, y.unsqueeze(axis)))


_SEARCH = {"keepdims": (True, _KEEPDIMS["keepdims"]), "axis": (-1, "The axis to search (the last)")}
formula("ArgMax", functools.partial(_position, torch.argmax, "greatest"), arguments=_SEARCH)
formula("ArgMin", functools.partial(_position, torch.argmin, "least"), arguments=_SEARCH)
_register_matrix_maxima("RowwiseMax", 2)
_register_matrix_maxima("ColwiseMax", 1)


_END_ARGUMENTS = {
    "num_reduce_dim": "How many of the first or last axes to reduce (1)",
    "num_reduce_dims": "Must equal `num_reduce_dim`. Caffe2 documents this name, but reads only that one",
}


class _EndAxes:
    """Sees X as a matrix with one row for each result."""

    def __init__(self, op: Operator, front: bool, has_lengths: bool) -> None:
        self._front = front
        self._count = op.args.int("num_reduce_dim", 1)
        if (other := op.args.int("num_reduce_dims", self._count)) != self._count:
            raise ValueError(f"num_reduce_dims={other} has no effect; write num_reduce_dim")
        if has_lengths and self._count != 1:
            raise ValueError(f"with lengths, num_reduce_dim must be 1, got {self._count}")

    def rows(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        """The matrix, which is a view if X is contiguous, and the shape of the results."""
        if not 0 <= self._count <= x.dim():
            raise ValueError(f"num_reduce_dim must be between 0 and {x.dim()}, got {self._count}")
        cut = self._count if self._front else x.dim() - self._count
        matrix = x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))
        return (matrix.T, x.shape[cut:]) if self._front else (matrix, x.shape[:cut])


def _extents(rows: Tensor, lengths: Tensor | None) -> tuple[Tensor | None, Tensor | int]:
    """Which elements lie past their row's length, and a column of what each row's sum is divided by for a mean."""
    count, width = rows.shape
    if lengths is None:
        return None, max(width, 1)
    if lengths.numel() != count:
        raise ValueError(f"there must be one length for each of {count} results, got shape {list(lengths.shape)}")
    ends = checked_indices(lengths, width + 1, "the lengths").unsqueeze(1)
    return torch.arange(width, dtype=torch.int64, device=rows.device) >= ends, ends.clamp_min(1)


def _row_maxima(rows: Tensor, padding: Tensor | None, out: Tensor) -> None:
    if not rows.numel():
        out.zero_()
    elif padding is None:
        torch.amax(rows, 1, keepdim=True, out=out)
    else:
        # A row's first element counts unless none does, so it can stand in for the padding.
        torch.amax(torch.where(padding, rows[:, :1], rows), 1, keepdim=True, out=out)
        out.masked_fill_(padding[:, :1], 0)


def _register_over_end(end: str, kind: str) -> None:
    name, is_mean, is_max = f"Reduce{end}{kind}", kind == "Mean", kind == "Max"

    @register_operator(name, inputs=(1, 2), outputs=1, arguments=_END_ARGUMENTS)
    def reduction(op: Operator) -> Run:
        """Y = <name>(X[, lengths]), where each result takes in only as many elements as its length, or is 0."""
        (y,) = op.outputs
        form = _EndAxes(op, end == "Front", op.input_count == 2)

        def run(x: Tensor, lengths: Tensor | None = None) -> None:
            if is_mean and not x.is_floating_point():
                raise TypeError(f"a mean needs a floating-point input, got {x.dtype}; put a Cast before it")
            rows, shape = form.rows(x)
            padding, divisors = _extents(rows, lengths)
            out = y.empty(shape, x.dtype).view(rows.shape[0], 1)
            if is_max:
                _row_maxima(rows, padding, out)
                return
            terms = rows if padding is None else rows.masked_fill(padding, 0)
            if is_mean:
                torch.div(widened(terms).sum(1, keepdim=True), divisors, out=out)
            else:
                torch.sum(terms, 1, keepdim=True, out=out)

        return run

    signature = "dY, X0, Y, X1: -> dX0" if is_max else "dY, X -> dX0"

    @gradient_of(name, signature, inputs=(2 + is_max, 3 + is_max), outputs=1, any_device=[] if is_max else [1])
    def reduction_gradient(op: Operator) -> Run:
        """Each of several equal maxima gets the whole gradient. In place of X, older nets give its shape."""
        (dx,), has_lengths = op.outputs, op.input_count == 3 + is_max
        form = _EndAxes(op, end == "Front", has_lengths)

        def run(dy: Tensor, x: Tensor, *rest: Tensor) -> None:
            is_shape = x.dtype is torch.int64 and x.dim() == 1 and dy.is_floating_point()
            rows, shape = form.rows(dx.empty(read_integers(op, x, "the shape"), dy.dtype) if is_shape else dx.like(x))
            check_shape(dy, shape, "the gradient")
            padding, divisors = _extents(rows, rest[-1] if has_lengths else None)
            grads = dy.reshape(len(rows), 1)
            if is_max:
                check_shape(rest[0], shape, "the result")
                grads = torch.where(form.rows(x)[0] == rest[0].reshape(len(rows), 1), grads, 0)
            rows.copy_(grads / divisors if is_mean else grads)
            if padding is not None:
                rows.masked_fill_(padding, 0)

        return run


for _end, _kind in itertools.product(("Front", "Back"), ("Sum", "Mean", "Max")):
    _register_over_end(_end, _kind)
