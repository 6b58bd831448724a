"""Operators that pick elements by their values, or by a condition."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from c2dropout.core import Operator, Run, register_operator, stops_gradient
from c2dropout.operators.common import (
    as_scalar,
    canonical_axis,
    check_alike,
    check_shape,
    checked_indices,
    gradient_of,
    gradient_rule,
    read_integers,
)
from c2dropout.operators.formulas import formula

_TOP_ARGUMENTS = {"k": "How many to take, unless that is an input", "axis": "The axis to search (the last)"}


@register_operator("TopK", inputs=(1, 2), outputs=(2, 3), arguments=_TOP_ARGUMENTS, any_device=[1])
def top_k(op: Operator) -> Run:
    """values, indices[, flat indices] = TopK(X[, k]). Of equal values the earlier comes first.

    Where the axis has fewer than k elements, the further values are 0 and their indices -1.
    """
    given_axis, fixed_k = op.args.int("axis", -1), op.args.int("k") if op.input_count == 1 else 0

    def run(x: Tensor, count: Tensor | None = None) -> None:
        k = fixed_k if count is None else read_integers(op, as_scalar(count, "k"), "k")[0]
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        axis = canonical_axis(given_axis, x.dim())
        # torch.topk puts equal values in any order.
        results = [each[..., :k] for each in x.movedim(axis, -1).sort(stable=True, descending=True)]
        if len(op.outputs) == 3:
            places = torch.arange(x.numel(), device=x.device).view(x.shape)
            results.append(places.movedim(axis, -1).gather(-1, results[1]))
        for position, (output, result) in enumerate(zip(op.outputs, results, strict=True)):
            padded = pad(result, (0, k), value=-1 if position else 0)[..., :k].movedim(-1, axis)
            output.copy(padded.flatten() if position == 2 else padded)

    return run


@gradient_of("TopK", "dY0, Y1, X0 -> dX0", inputs=3, outputs=1)
def top_k_gradient(op: Operator) -> Run:
    given_axis = op.args.int("axis", -1)

    def run(dy: Tensor, indices: Tensor, x: Tensor) -> None:
        axis = canonical_axis(given_axis, x.dim())
        check_shape(dy, indices.shape, "the gradient")
        places = checked_indices(indices, x.shape[axis], "indices", lowest=-1).view(dy.shape)
        grads = op.outputs[0].like(x).zero_()
        if x.numel():
            grads.scatter_add_(axis, places.clamp_min(0), dy.masked_fill(places < 0, 0))

    return run


def _where(condition: Tensor, a: Tensor, b: Tensor, broadcast_on_rows: bool = True) -> Tensor:
    check_alike((a, b), "the two choices")
    check_shape(condition, a.shape[:1] if broadcast_on_rows else a.shape, "the condition")
    return torch.where(condition.bool().reshape((*condition.shape, *[1] * (a.dim() - condition.dim()))), a, b)


formula("Where", _where, inputs=3, arguments={"broadcast_on_rows": (False, "There is one condition for each row")})
formula("Conditional", _where, inputs=3)
formula(
    "IsMemberOf",
    lambda x, value: torch.isin(x, torch.tensor(value, dtype=torch.int64, device=x.device)),
    arguments={"value": (tuple, "The integers to look for")},
)
stops_gradient("Conditional", "IsMemberOf")


def _masked_rows(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    check_shape(mask, x.shape[:1], "the mask")
    (rows,) = mask.nonzero(as_tuple=True)
    return x[rows], rows


def _unmasked_rows(mask: Tensor, dy: Tensor) -> Tensor:
    (rows,) = mask.nonzero(as_tuple=True)
    return dy.new_zeros((len(mask), *dy.shape[1:])).index_copy_(0, rows, dy)


formula("BooleanMask", _masked_rows, inputs=2, outputs=(1, 2))
formula("BooleanMaskGradient", _unmasked_rows, inputs=2)
gradient_rule("BooleanMask", "BooleanMaskGradient", "X1, dY0 -> dX0")
