"""Operators on groups of a tensor's rows. Each row has a segment id, or each run of rows has a length."""

import functools

import torch
from torch import Tensor

from c2dropout.core import stops_gradient
from c2dropout.operators.common import check_floating, checked_indices, gradient_rule, widened
from c2dropout.operators.formulas import formula
from c2dropout.operators.tensor.sparse import as_slices, row_count

_SEGMENT_COUNT = {"num_segments": (-1, "The output's rows (the greatest segment id plus 1)")}


def _sizes(ids: Tensor, table: Tensor) -> Tensor:
    """What each row of `table` is divided by for a mean."""
    counts = ids.new_zeros(len(table)).index_add_(0, ids, torch.ones_like(ids))
    return counts.clamp_min_(1).view(len(table), *[1] * (table.dim() - 1))


def _reduce(mean: bool, values: Tensor, segments: Tensor, num_segments: int) -> Tensor:
    count = row_count(segments) if num_segments < 0 else num_segments
    ids = checked_indices(segments, count, "segment ids")
    if mean:
        check_floating(values)
    terms = widened(values) if values.is_floating_point() else values
    total = terms.new_zeros((count, *values.shape[segments.dim() :]))
    total.index_add_(0, ids, as_slices(terms, ids, total))
    return (total / _sizes(ids, total) if mean else total).to(values.dtype)


def _spread(mean: bool, dy: Tensor, segments: Tensor) -> Tensor:
    ids = checked_indices(segments, len(dy), "segment ids")
    return (dy / _sizes(ids, dy) if mean else dy)[ids.view(segments.shape)]


def _checked(lengths: Tensor) -> Tensor:
    return checked_indices(lengths, 2**31, "the lengths")


def _ids(lengths: Tensor, count: int | None = None) -> Tensor:
    """Each row's segment. `count` is the number of rows, if that is known."""
    if count is not None and not lengths.is_meta and (total := int(lengths.sum())) != count:
        raise ValueError(f"the lengths must add up to the {count} rows of the data, got {total}")
    return torch.repeat_interleave(_checked(lengths), output_size=count)


def _starts(lengths: Tensor) -> Tensor:
    return _checked(lengths).cumsum(0) - lengths.flatten()


def _register(kind: str, mean: bool) -> None:
    for name in (f"UnsortedSegment{kind}", f"SortedSegment{kind}"):
        formula(name, functools.partial(_reduce, mean), inputs=2, arguments=_SEGMENT_COUNT)
        formula(f"{name}Gradient", functools.partial(_spread, mean), inputs=2)
        gradient_rule(name, f"{name}Gradient", "dY, X1 -> dX0")
    name, gradient = f"Lengths{kind}", f"LengthsIndicesInGradient{kind}Gradient"
    formula(name, lambda x, lengths: _reduce(mean, x, _ids(lengths, x.shape[0]), lengths.numel()), inputs=2)
    formula(gradient, lambda dy, lengths, x: _spread(mean, dy, _ids(lengths, len(x))), inputs=3)
    gradient_rule(name, gradient, "dY, X1, X0 -> dX0")


def _positions(lengths: Tensor) -> Tensor:
    """Each row's place within its segment."""
    ids = _ids(lengths)
    return torch.arange(len(ids), device=ids.device) - _starts(lengths)[ids]


_register("Sum", mean=False)
_register("Mean", mean=True)
formula("LengthsToSegmentIds", lambda lengths: _ids(lengths).int())
formula("LengthsToRanges", lambda lengths: torch.stack((_starts(lengths), lengths.flatten()), 1).int())
formula("LengthsRangeFill", lambda lengths: _positions(lengths).int())
stops_gradient("LengthsToSegmentIds", "LengthsToRanges", "LengthsRangeFill")
