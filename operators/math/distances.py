"""Norms, and measures of how alike the rows of two tensors are."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from c2dropout.operators.common import canonical_axis, widened
from c2dropout.operators.formulas import Function, check_floats_alike, elementwise, formula

_LEAST_NORM = 1e-12
_AXIS = {"axis": (-1, "The axis along which the norm becomes 1 (the last)")}


def _register_pairwise(name: str, measure: Function) -> None:
    """`measure` gets two matrices, and gives a number for each row."""

    def by_rows(a: Tensor, b: Tensor) -> Any:
        check_floats_alike(a, b)
        return measure(*(x.reshape(x.shape[0] if x.dim() else 1, math.prod(x.shape[1:])) for x in (a, b)))

    formula(name, by_rows, "X, dY", inputs=2)


def _unit(x: Tensor, axis: int, power: int = 2, least: float = _LEAST_NORM) -> Tensor:
    return normalize(widened(x), power, canonical_axis(axis, x.dim()), least).to(x.dtype)


def _lp_norm(x: Tensor, p: int, average: bool) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    terms = widened(x).abs() ** p
    return (terms.mean() if average else terms.sum()).to(x.dtype).reshape(1)


_register_pairwise("DotProduct", lambda a, b: (a * b).sum(1))
_register_pairwise("L1Distance", lambda a, b: (a - b).abs().sum(1))
_register_pairwise("CosineSimilarity", lambda a, b: (_unit(a, 1, least=1e-6) * _unit(b, 1, least=1e-6)).sum(1))
elementwise("Normalize", _unit, "X, dY", arguments=_AXIS)
elementwise("NormalizeL1", lambda x, axis: _unit(x, axis, 1), arguments=_AXIS)
formula(
    "LpNorm",
    _lp_norm,
    "X, dY",
    arguments={
        "p": (2, "Adds up the magnitudes to this power, 1 or 2, and takes no root (2)"),
        "average": (False, "Divides by the number of elements"),
    },
)
