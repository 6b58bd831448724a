"""What a ratio means to a kernel: which elements are kept, and what becomes of them."""

import functools
import math
import numbers
from typing import Literal, NamedTuple

from c2dropout.kernels.mask import stream

Form = Literal["plain", "alpha", "alpha_slope"]
"""Ordinary dropout, which is its own derivative; alpha dropout; and the derivative of that."""

SELU_FLOOR = 1.7580993408473766  # Minus the value that SELU tends to, which is where alpha dropout sends an element.


class Rule(NamedTuple):
    """y = x * (kept ? scale : 0), and then + (kept ? kept_shift : dropped_shift) if `shifted`."""

    ratio: float
    threshold: int
    scale: float
    shifted: bool = False
    kept_shift: float = -0.0  # Adding this changes no number, not even a zero's sign.
    dropped_shift: float = -0.0


def check_ratio(p: float, name: str = "p") -> float:
    if type(p) is not float and not isinstance(p, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")
    return float(p)


@functools.lru_cache(maxsize=256, typed=True)
def rule_for(p: float, form: Form = "plain") -> Rule:
    p = check_ratio(p)
    threshold = stream.threshold(p)
    if form not in ("plain", "alpha", "alpha_slope"):
        raise ValueError(f'the form must be "plain", "alpha" or "alpha_slope", got {form!r}')
    if form == "plain" or p == 1:
        return Rule(p, threshold, stream.scale(p))
    # The affine map that brings a standard normal input back to mean 0 and variance 1.
    scale = 1 / math.sqrt((1 - p) * (1 + p * SELU_FLOOR**2))
    if form == "alpha_slope":
        return Rule(p, threshold, scale)
    return Rule(p, threshold, scale, True, SELU_FLOOR * scale * p, SELU_FLOOR * scale * (p - 1))
