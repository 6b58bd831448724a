"""Operators on a batch of sequences that are padded to one length."""

import math

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared
from c2dropout.operators.common import canonical_axis, check_integers, check_shape, checked_indices, gradient_rule

# How a masked element's column compares with its row's number, or in the first mode with its row's length.
_COMPARISONS = {
    "sequence": torch.ge,
    "upper": torch.gt,
    "upperdiag": torch.ge,
    "lower": torch.lt,
    "lowerdiag": torch.le,
}
_ROW_INPUTS = {"sequence": "lengths", "window": "window centres"}
_MASK_ARGUMENTS = {
    "mode": "What to mask: `sequence` (past a row's length), `window`, `upper`, `upperdiag`, `lower` or `lowerdiag`",
    "axis": "The input is a matrix whose columns start at this axis (1)",
    "batch": "There is one such matrix for each index of the axes up to this one",
    "repeat_from_axis": "The mask repeats along the axes from this one on",
    "radius": "`window`: columns further than this from a row's centre are masked (10)",
    "fill_val": "The value of masked elements (minus infinity)",
    "grad": "Fills with 0, as the gradient does",
}


@register_operator("ReversePackedSegs", inputs=2, outputs=1)
def reverse_sequences(op: Operator) -> Run:
    """Y = ReversePackedSegs(X, lengths): each sequence backwards in time, with its padding left at the end."""
    (y,) = op.outputs

    def run(x: Tensor, lengths: Tensor) -> None:
        if x.dim() != 3:
            raise ValueError(f"the data must have shape [time, batch, width], got {list(x.shape)}")
        check_shape(lengths, x.shape[1:2], "the lengths")
        ends = checked_indices(lengths, x.shape[0] + 1, "the lengths")
        steps = torch.arange(x.shape[0], dtype=torch.int64, device=x.device).unsqueeze(1)
        sources = torch.where(steps < ends, ends - 1 - steps, steps)
        torch.gather(x, 0, sources.unsqueeze(2).expand(x.shape), out=y.like(x))

    return run


gradient_rule("ReversePackedSegs", "ReversePackedSegs", "dY, X1 -> dX0")


def _grid(x: Tensor, batch: int | None, axis: int, repeat_from: int | None) -> list[int]:
    """The sizes of X's four groups of axes: the batch, rows, columns, and those that the mask is repeated along."""
    rank = x.dim()
    first_row = 0 if batch is None else canonical_axis(batch, rank, "batch") + 1
    first_column = canonical_axis(axis, rank)
    first_repeat = rank if repeat_from is None else canonical_axis(repeat_from, rank, "repeat_from_axis")
    if first_row > first_column:
        raise ValueError(f"batch must come before axis, got {batch} and {axis}")
    if first_repeat < first_column:
        raise ValueError(f"repeat_from_axis must not come before axis, got {repeat_from} and {axis}")
    starts = (0, first_row, first_column, first_repeat)
    return [math.prod(x.shape[start:stop]) for start, stop in zip(starts, (*starts[1:], rank), strict=True)]


@register_operator("SequenceMask", inputs=(1, 2), outputs=1, arguments=_MASK_ARGUMENTS, in_place=[(0, 0)])
def sequence_mask(op: Operator) -> Run:
    """Y = SequenceMask(X[, lengths or window centres]): X with `fill_val` in the masked places."""
    (y,) = op.outputs
    mode = op.args.string("mode")
    if mode != "window" and mode not in _COMPARISONS:
        raise ValueError(f"mode must be one of {', '.join(_COMPARISONS)} or window, got {mode!r}")
    row_input = _ROW_INPUTS.get(mode)
    if op.input_count != (2 if row_input else 1):
        raise ValueError(f"mode {mode} takes {f'the {row_input} as a' if row_input else 'no'} second input")
    layout = op.args.int("batch", None), op.args.int("axis", 1), op.args.int("repeat_from_axis", None)
    radius = op.args.int("radius", 10)
    fill = 0.0 if op.args.bool("grad", False) else op.args.float("fill_val", -math.inf)

    def masked(marks: Tensor | None, rows: int, columns: int) -> Tensor:
        marks = torch.arange(rows, device=op.device) if marks is None else marks
        marks, positions = marks.reshape(rows, 1, 1), torch.arange(columns, device=op.device).unsqueeze(1)
        return (positions - marks).abs_() > radius if mode == "window" else _COMPARISONS[mode](positions, marks)

    @prepared
    def run(x: Tensor, marks: Tensor | None = None) -> Steps:
        _, rows, columns, _ = grid = _grid(x, *layout)
        if marks is not None:
            check_integers(marks, f"the {row_input}")
            if marks.numel() != rows:
                raise ValueError(f"{rows} rows need as many {row_input}, got shape {list(marks.shape)}")
        out, source = y.like(x).view(grid), x.reshape(grid)
        yield lambda: out.copy_(source).masked_fill_(masked(marks, rows, columns), fill)

    return run


@register_gradient("SequenceMask")
def sequence_mask_rule(g: Gradient) -> None:
    g.emit("SequenceMask", [g.output_grad(), *g.inputs[1:]], [g.input_grad()], grad=True)
