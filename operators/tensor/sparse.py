"""Gather, whose gradient is sparse, and the operators that work on such gradients."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout.core import Gradient, GradientSlice, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared
from c2dropout.operators.common import (
    as_scalar,
    canonical_axis,
    check_integers,
    check_same_type,
    checked_indices,
    gradient_rule,
    widened,
)
from c2dropout.operators.math.sums import weighted_terms

_GATHER_ARGUMENTS = {
    "axis": "The axis that the indices choose along (0)",
    "dense_gradient": "On axis 0, gives a dense gradient and not a `GradientSlice`",
    "match_outer": "The indices start with the axes before `axis`, and so differ for each place on those",
    "wrap_indices": "Negative indices count from the end (1)",
}
_BATCH_ARGUMENTS = {
    "axis": "The axis that the indices choose along (1)",
    "match_outer": _GATHER_ARGUMENTS["match_outer"],
}
_ROW_COUNT = {"output_first_dim": "The output's rows (the third input's, or the greatest index plus 1)"}


def row_indices(indices: Tensor, table: Tensor, axis: int = 0, wrap: bool = True) -> Tensor:
    """Checked, flat indices along an axis of `table`. With `wrap`, negative ones count from the end."""
    length = table.shape[canonical_axis(axis, table.dim())]
    flat = checked_indices(indices, length, "indices", lowest=-length if wrap else 0)
    if flat.is_meta:  # A converted net has no check, so an index that is out of range must stay so.
        return torch.where(flat < 0, flat + length, flat)
    return flat.remainder(length) if length else flat


def as_slices(values: Tensor, rows: Tensor, table: Tensor) -> Tensor:
    """`values` as one slice of `table` for each of `rows`."""
    shape = torch.Size((rows.shape[0], *table.shape[1:]))
    if values.numel() != math.prod(shape):
        raise ValueError(f"{len(rows)} rows of {list(table.shape)} need shape {list(shape)}, got {list(values.shape)}")
    return values.reshape(shape)


class _Choice:
    """What indices choose from a table: `rows()` along `axis` of its view in `table_shape`."""

    def __init__(self, table: Tensor, indices: Tensor, axis: int, match_outer: bool, wrap: bool = True) -> None:
        axis = canonical_axis(axis, table.dim())
        check_integers(indices, "indices")
        before, length, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
        self.rows: Callable[[], Tensor] = functools.partial(row_indices, indices, table, axis, wrap)
        self.axis, self.table_shape, self.shape = axis, tuple(table.shape), (*before, *indices.shape, *after)
        self.flat_shape = (*before, indices.numel(), *after)
        if match_outer:
            if indices.shape[:axis] != before:
                raise ValueError(f"the indices' shape must start with {list(before)}, got {list(indices.shape)}")
            inner, count, each = self.rows, math.prod(before), math.prod(indices.shape[axis:])
            self.rows = lambda: inner() + length * torch.arange(count, device=table.device).repeat_interleave(each)
            self.axis, self.table_shape, self.shape = 0, (count * length, *after), (*indices.shape, *after)
            self.flat_shape = (indices.numel(), *after)


@register_operator("BatchGather", inputs=2, outputs=1, arguments=_BATCH_ARGUMENTS)
@register_operator("Gather", inputs=2, outputs=1, arguments=_GATHER_ARGUMENTS)
def gather(op: Operator) -> Run:
    """BatchGather is Gather along axis 1."""
    (y,), axis = op.outputs, op.args.int("axis", int(op.definition.type == "BatchGather"))
    match_outer, wrap = op.args.bool("match_outer", False), op.args.bool("wrap_indices", True)

    @prepared
    def run(table: Tensor, indices: Tensor) -> Steps:
        choice = _Choice(table, indices, axis, match_outer, wrap)
        source, out = table.reshape(choice.table_shape), y.empty(choice.shape, table.dtype).view(choice.flat_shape)
        yield lambda: torch.index_select(source, choice.axis, choice.rows(), out=out)

    return run


@register_operator("BatchGatherGradient", inputs=3, outputs=1, arguments=["axis", "match_outer"])
def gather_gradient(op: Operator) -> Run:
    (dx,), axis, match_outer = op.outputs, op.args.int("axis", 1), op.args.bool("match_outer", False)

    def run(table: Tensor, indices: Tensor, dy: Tensor) -> None:
        choice = _Choice(table, indices, axis, match_outer)
        rows, slices = choice.rows(), dy.reshape(choice.flat_shape)
        dx.like(table).zero_().view(choice.table_shape).index_add_(choice.axis, rows, slices)

    return run


@register_gradient("Gather", "BatchGather")
def gather_rule(g: Gradient) -> None:
    table, indices = g.inputs
    if g.forward.type == "BatchGather" or g.args.int("axis", 0):
        g.emit("BatchGatherGradient", [table, indices, g.output_grad()], [g.input_grad()])
    elif g.args.bool("dense_gradient", False):
        g.emit("SparseToDense", [indices, g.output_grad(), table], [g.input_grad()])
    else:
        g.pass_on(0, GradientSlice(indices, g.output_grad()))


def row_count(indices: Tensor) -> int:
    check_integers(indices, "indices")
    return int(indices.max()) + 1 if indices.numel() else 0


@register_operator("SparseToDense", inputs=(2, 3), outputs=1, arguments=_ROW_COUNT, any_device=[2])
def sparse_to_dense(op: Operator) -> Run:
    """Y = SparseToDense(indices, values[, model]): adds slices into zeros with as many rows as `model` has."""
    (y,) = op.outputs
    fixed_count = op.args.int("output_first_dim", 0)

    def run(indices: Tensor, values: Tensor, model: Tensor | None = None) -> None:
        count = fixed_count or (row_count(indices) if model is None else model.shape[0])
        if model is not None and model.shape[0] != count:
            raise ValueError(f"output_first_dim={count} contradicts the {model.shape[0]} rows of the third input")
        table = torch.empty((count, *values.shape[indices.dim() :]), device="meta")
        rows = row_indices(indices, table)
        slices = as_slices(values, rows, table)
        y.empty(table.shape, values.dtype).zero_().index_add_(0, rows, slices)

    return run


@register_operator("Unique", inputs=1, outputs=(1, 2))
def unique(op: Operator) -> Run:
    """The distinct values in order, and the position among them of each element."""

    def run(indices: Tensor) -> None:
        check_integers(indices, "the input")
        distinct, positions = torch.unique(indices, return_inverse=True)
        for output, result in zip(op.outputs, (distinct, positions.to(torch.int32)), strict=False):
            output.set(result)

    return run


gradient_rule("SparseToDense", "Gather", "dY, X0 -> dX1")


@register_operator("ScatterAssign", inputs=3, outputs=1, in_place=[(0, 0)])
def scatter_assign(op: Operator) -> Run:
    """X = ScatterAssign(X, indices, slices). A row that is listed twice gets its last slice."""

    def run(table: Tensor, indices: Tensor, values: Tensor) -> None:
        check_same_type(table, values, "the table and the slices")
        rows = row_indices(indices, table)
        # index_copy_ may keep any one of a row's slices, so they are all made the last.
        ordered, order = rows.sort(stable=True)
        slices = as_slices(values, rows, table)[order[torch.searchsorted(ordered, rows, right=True) - 1]]
        op.outputs[0].copy(table).index_copy_(0, rows, slices)

    return run


@register_operator("ScatterWeightedSum", inputs=(5, None), outputs=1, in_place=[(0, 0)])
def scatter_weighted_sum(op: Operator) -> Run:
    """X0 = ScatterWeightedSum(X0, w0, indices, X1, w1, ...): scales those rows by w0, once each time that they are
    listed, and then adds the weighted slices."""
    (y,) = op.outputs

    def run(table: Tensor, own_weight: Tensor, indices: Tensor, *inputs: Tensor) -> None:
        rows, own_weight = row_indices(indices, table), as_scalar(own_weight, "a weight")
        terms = [as_slices(values, rows, table) * weight for values, weight in weighted_terms(inputs)]
        out = y.copy(table)
        if not own_weight.is_cpu or own_weight.item() != 1:
            spread = rows.view(-1, *[1] * (table.dim() - 1)).expand(terms[0].shape)
            out.scatter_reduce_(0, spread, own_weight.to(table.dtype).expand(spread.shape), "prod")
        for term in terms:
            out.index_add_(0, rows, term)

    return run


@register_operator("_SparseSumSqr", inputs=2, outputs=1)
def sparse_sum_sqr(op: Operator) -> Run:
    """The squared norm of a sparse gradient, from its values and indices. The slices of a row that repeats add up."""

    def run(values: Tensor, indices: Tensor) -> None:
        rows = indices.to(values.device).flatten().contiguous()
        slices = widened(values).reshape(len(rows), values.numel() // max(len(rows), 1))
        # Unlike Unique, this does not wait for the GPU.
        places = torch.searchsorted(rows.sort().values, rows)
        op.outputs[0].set(torch.zeros_like(slices).index_add_(0, places, slices).square().sum().to(values.dtype))

    return run
