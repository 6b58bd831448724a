"""Norms, and measures of how alike the rows of two tensors are."""

import math

import torch
from torch import Tensor

from c2dropout.operators.formulas import Function, check_floats_alike, formula

_TINY = 1e-12
"""Caffe2's least norm, or least squared norm, which keeps a row of zeros from giving NaN."""


def _register_pairwise(name: str, measure: Function, slopes: Function) -> None:
    """Both functions get two matrices. `slopes` gives the derivatives of each row's measure by either."""

    def rows(a: Tensor, b: Tensor) -> list[Tensor]:
        check_floats_alike(a, b)
        return [x.reshape(x.shape[0] if x.dim() else 1, math.prod(x.shape[1:])) for x in (a, b)]

    def gradient(a: Tensor, b: Tensor, dy: Tensor) -> list[Tensor]:
        return [(slope * dy.reshape(len(slope), 1)).reshape(a.shape) for slope in slopes(*rows(a, b))]

    formula(name, lambda a, b: measure(*rows(a, b)), "X, dY", gradient, inputs=2)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, 2, 1, keepdim=True).clamp_min(math.sqrt(_TINY))


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    return (a / _length(a) * (b / _length(b))).sum(1)


def _cosine_slopes(a: Tensor, b: Tensor) -> list[Tensor]:
    cosine = _cosine(a, b).unsqueeze(1)
    return [(other / _length(other) - cosine * x / _length(x)) / _length(x) for x, other in ((a, b), (b, a))]


_register_pairwise("DotProduct", lambda a, b: (a * b).sum(1), lambda a, b: (b, a))
_register_pairwise("L1Distance", lambda a, b: (a - b).abs().sum(1), lambda a, b: ((a - b).sign(), (b - a).sign()))
_register_pairwise("CosineSimilarity", _cosine, _cosine_slopes)
