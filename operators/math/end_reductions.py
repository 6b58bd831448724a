"""Sums, means and maxima over a tensor's first or last axes."""

import math

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_shape, checked_indices, widened

# Caffe2 documents the second name, but reads only the first.
_ARGUMENTS = ("num_reduce_dim", "num_reduce_dims")


class _Reduction:
    """What a reduction and its gradient have in common. Both see X as a matrix with one row for each result."""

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


def _reduction_rule(g: Gradient) -> None:
    g.emit(f"{g.forward.type}Gradient", [g.output_grad(), *g.inputs], [g.input_grad()])


def _register(name: str, front: bool, mean: bool) -> None:
    @register_operator(name, inputs=(1, 2), outputs=1, arguments=_ARGUMENTS)
    def reduction(op: Operator) -> Run:
        """Y = <name>(X[, lengths]), where each result takes in only as many elements as its length, or is 0."""
        (y,) = op.outputs
        form = _Reduction(op, front, op.input_count == 2)

        def run(x: Tensor, lengths: Tensor | None = None) -> None:
            if mean and not x.is_floating_point():
                raise TypeError(f"a mean needs a floating-point input, got {x.dtype}; put a Cast before it")
            rows, shape = form.rows(x)
            padding, divisors = _extents(rows, lengths)
            out = y.empty(shape, x.dtype).view(len(rows), 1)
            terms = rows if padding is None else rows.masked_fill(padding, 0)
            if mean:
                torch.div(widened(terms).sum(1, keepdim=True), divisors, out=out)
            else:
                torch.sum(terms, 1, keepdim=True, out=out)

        return run

    @register_operator(f"{name}Gradient", inputs=(2, 3), outputs=1, arguments=_ARGUMENTS)
    def reduction_gradient(op: Operator) -> Run:
        (dx,) = op.outputs
        form = _Reduction(op, front, op.input_count == 3)

        def run(dy: Tensor, x: Tensor, lengths: Tensor | None = None) -> None:
            rows, shape = form.rows(dx.like(x))
            check_shape(dy, shape, "the gradient")
            padding, divisors = _extents(rows, lengths)
            column = dy.reshape(len(rows), 1)
            rows.copy_(column / divisors if mean else column)
            if padding is not None:
                rows.masked_fill_(padding, 0)

        return run

    register_gradient(name)(_reduction_rule)


_register("ReduceFrontSum", front=True, mean=False)
_register("ReduceBackSum", front=False, mean=False)
_register("ReduceFrontMean", front=True, mean=True)
_register("ReduceBackMean", front=False, mean=True)


def _maximum_rule(g: Gradient) -> None:
    x, *lengths = g.inputs
    g.emit(f"{g.forward.type}Gradient", [g.output_grad(), x, g.outputs[0], *lengths], [g.input_grad()])


def _register_maximum(name: str, front: bool) -> None:
    @register_operator(name, inputs=(1, 2), outputs=1, arguments=_ARGUMENTS)
    def maximum(op: Operator) -> Run:
        """Y = <name>(X[, lengths]), where each result takes in only as many elements as its length, or is 0."""
        (y,) = op.outputs
        form = _Reduction(op, front, op.input_count == 2)

        def run(x: Tensor, lengths: Tensor | None = None) -> None:
            rows, shape = form.rows(x)
            padding, _ = _extents(rows, lengths)
            out = y.empty(shape, x.dtype).view(len(rows), 1)
            if not rows.numel():
                out.zero_()
            elif padding is None:
                torch.amax(rows, 1, keepdim=True, out=out)
            else:
                # A row's first element counts unless none does, so it can stand in for the padding.
                torch.amax(torch.where(padding, rows[:, :1], rows), 1, keepdim=True, out=out)
                out.masked_fill_(padding[:, :1], 0)

        return run

    @register_operator(f"{name}Gradient", inputs=(3, 4), outputs=1, arguments=_ARGUMENTS)
    def maximum_gradient(op: Operator) -> Run:
        """dX = <name>Gradient(dY, X, Y[, lengths]). Each of several equal maxima gets the whole gradient."""
        (dx,) = op.outputs
        form = _Reduction(op, front, op.input_count == 4)

        def run(dy: Tensor, x: Tensor, y: Tensor, lengths: Tensor | None = None) -> None:
            rows, shape = form.rows(x)
            check_shape(y, shape, "the result")
            check_shape(dy, shape, "the gradient")
            padding, _ = _extents(rows, lengths)
            chosen = rows == y.reshape(len(rows), 1)
            if padding is not None:
                chosen &= ~padding
            form.rows(dx.like(x))[0].copy_(torch.where(chosen, dy.reshape(len(rows), 1), 0))

        return run

    register_gradient(name)(_maximum_rule)


_register_maximum("ReduceFrontMax", front=True)
_register_maximum("ReduceBackMax", front=False)
