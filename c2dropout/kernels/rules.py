"""What a ratio means to a kernel: which elements are kept, and what becomes of them."""

import functools
import math
from typing import Literal, NamedTuple

from c2dropout.kernels import checks, stream

Form = Literal["plain", "alpha", "alpha_slope"]
"""Ordinary dropout, which is its own derivative; alpha dropout; and the derivative of that."""

_SELU_FLOOR = 1.7580993408473766  # Minus the value that SELU tends to, which is where alpha dropout sends an element.


class Rule(NamedTuple):
    """y = x * (kept ? scale : 0), and then + (kept ? kept_shift : dropped_shift) if `shifted`."""

    threshold: int
    scale: float
    shifted: bool = False
    kept_shift: float = 0.0
    dropped_shift: float = 0.0


@functools.lru_cache(maxsize=256, typed=True)
def rule_for(p: float, form: Form = "plain") -> Rule:
    p = checks.check_ratio(p)
    threshold = stream.threshold(p)
    if form not in ("plain", "alpha", "alpha_slope"):
        raise ValueError(f'the form must be "plain", "alpha" or "alpha_slope", got {form!r}')
    if form == "plain" or p == 1:
        return Rule(threshold, stream.scale(p))
    # The affine map that brings a standard normal input back to mean 0 and variance 1.
    scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
    if form == "alpha_slope":
        return Rule(threshold, scale)
    return Rule(threshold, scale, True, _SELU_FLOOR * scale * p, _SELU_FLOOR * scale * (p - 1))
