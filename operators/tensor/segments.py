"""Operators on groups of a tensor's rows. Each row has a segment id, or each run of rows has a length."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from c2dropout.core import Gradient, register_gradient, stops_gradient
from c2dropout.operators.common import check_floating, checked_indices, gradient_rule, widened
from c2dropout.operators.formulas import formula
from c2dropout.operators.tensor.sparse import as_slices, row_count

_SEGMENT_COUNT = {"num_segments": (-1, "The output's rows (the greatest segment id plus 1)")}


def _sizes(ids: Tensor, table: Tensor) -> Tensor:
    """What each row of `table` is divided by for a mean."""
    counts = ids.new_zeros(table.shape[0]).index_add_(0, ids, torch.ones_like(ids))
    return counts.clamp_min_(1).view(table.shape[0], *[1] * (table.dim() - 1))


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
formula("SegmentIdsToLengths", lambda ids: _reduce(False, torch.ones_like(ids), ids, -1).int())
formula(
    "LengthsToOffsets",
    lambda lengths, include_last_offset: _starts(pad(lengths.flatten(), (0, int(include_last_offset)))).int(),
    arguments={"include_last_offset": (False, "Adds the total length at the end")},
)
stops_gradient("LengthsToSegmentIds", "LengthsToRanges", "LengthsRangeFill", "LengthsToOffsets", "SegmentIdsToLengths")


def _margins(x: Tensor, lengths: Tensor | None, padding_width: int, end_padding_width: int) -> tuple[Tensor, int, int]:
    """The lengths, which by default make X one segment, and the padding before and after each segment."""
    if padding_width < 0:
        raise ValueError(f"padding_width must not be negative, got {padding_width}")
    lengths = x.new_full((1,), x.shape[0], dtype=torch.int32) if lengths is None else lengths
    return lengths, padding_width, padding_width if end_padding_width < 0 else end_padding_width


def _add_padding(x: Tensor, lengths: Tensor | None = None, *fills: Tensor, **widths: int) -> tuple[Tensor, Tensor]:
    """AddPadding(X[, lengths[, start row[, end row]]]). The start row is zeros by default, and the end row is it."""
    lengths, before, after = _margins(x, lengths, **widths)
    ids, count = _ids(lengths, x.shape[0]), lengths.numel()
    rows = [fill.reshape(x.shape[1:]) for fill in fills or [x.new_zeros(x.shape[1:])]]
    # A stable sort by segment puts each one's start rows, its own rows and its end rows in that order.
    starts, ends = (torch.arange(count, device=x.device).repeat(width) for width in (before, after))
    joined = torch.cat((rows[0].expand(len(starts), *x.shape[1:]), x, rows[-1].expand(len(ends), *x.shape[1:])))
    return joined[torch.cat((starts, ids, ends)).argsort(stable=True)], lengths + (before + after)


def _remove_padding(x: Tensor, lengths: Tensor | None = None, **widths: int) -> tuple[Tensor, Tensor]:
    lengths, before, after = _margins(x, lengths, **widths)
    ends = checked_indices(lengths, 2**31, "the lengths", lowest=before + after)[_ids(lengths, x.shape[0])] - after
    positions = _positions(lengths)
    return x[(positions >= before) & (positions < ends)], lengths - (before + after)


_MARGINS = {
    "padding_width": (1, "The rows of padding before each segment (1)"),
    "end_padding_width": (-1, "Those after it (as many)"),
}
formula("AddPadding", _add_padding, inputs=(1, 4), outputs=(1, 2), arguments=_MARGINS)
formula("RemovePadding", _remove_padding, inputs=(1, 2), outputs=(1, 2), arguments=_MARGINS)


@register_gradient("AddPadding", "RemovePadding")
def padding_rule(g: Gradient) -> None:
    if len(g.inputs) > 2 or len(g.outputs) < len(g.inputs):
        raise ValueError("its gradient needs a second output, for the new lengths, and padding of zeros")
    opposite = "RemovePadding" if g.forward.type == "AddPadding" else "AddPadding"
    g.emit(opposite, [g.output_grad(), *g.outputs[1 : len(g.inputs)]], [g.input_grad()])
