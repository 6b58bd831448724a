"""Operators that stop a run if a tensor has a bad value."""

import torch
from torch import Tensor

from c2dropout.operators.common import gradient_rule
from c2dropout.operators.formulas import formula


def _require(holds: Tensor, complaint: str) -> tuple[()]:
    if not holds.all():
        raise ValueError(f"element {(~holds).nonzero()[0].tolist()} {complaint}")
    return ()


def _finite(x: Tensor, *others: Tensor) -> Tensor:
    _require(torch.isfinite(x), "is NaN or infinite")
    return x


formula("NanCheck", _finite, inputs=(1, None), shapes=lambda args, x, *others: [x], side_effects=True)
gradient_rule("NanCheck", "NanCheck", "dY -> dX0")
formula("EnforceFinite", _finite, outputs=0, shapes=lambda args, x: [], side_effects=True)
formula(
    "Assert",
    lambda x, error_msg: _require(x.bool(), f"is false{error_msg and ': '}{error_msg}"),
    arguments={"error_msg": ("", "Text to add to the error")},
    outputs=0,
    shapes=lambda args, x: [],
    side_effects=True,
)
