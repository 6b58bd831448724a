"""Two-sided p-values, and the rule that turns many of them into one verdict."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FALSE_ALARMS = 1e-3
"""The most that the chance can be of a perfect generator failing any test of a run."""
LEAST_VARIANCE = 1000
"""A count with this variance is near enough to normal, far into its tails, to be a term of a chi-square."""
_FEWEST_TERMS = 16


class Result(NamedTuple):
    test: str
    p_value: float


def threshold(tests: int) -> float:
    """Bonferroni's, which holds however the tests depend on each other."""
    return FALSE_ALARMS / tests


def binomial(count: int, trials: int, chance: float) -> float:
    """Twice the exact tail on the count's side of the mean."""
    if count < trials * chance:
        count, chance = trials - count, 1 - chance
    choices = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
    first = choices + count * math.log(chance) + (trials - count) * math.log1p(-chance)
    # Each term is a multiple of the one before, and those beyond six deviations add less than a part in 10^8.
    counts = np.arange(count, min(trials, count + 40 + int(6 * math.sqrt(trials * chance * (1 - chance)))))
    later = np.cumprod((trials - counts) / (counts + 1) * (chance / (1 - chance)))
    return min(1.0, 2 * math.exp(first) * (1 + float(later.sum())))


def chi_square(scores: Sequence[float] | Tensor) -> float:
    """For independent standard normal scores. It is small if they are too large, or too near zero to be chance."""
    squares = torch.as_tensor(scores, dtype=torch.float64).square()
    halves = squares.new_tensor(len(squares) / 2), squares.sum() / 2
    return min(1.0, 2 * min(float(torch.special.gammainc(*halves)), float(torch.special.gammaincc(*halves))))


def normal(score: float) -> float:
    return math.erfc(abs(score) / math.sqrt(2))


def spread(test: str, counts: Tensor, mean: float, variance: float) -> Iterator[Result]:
    """Whether independent counts scatter as they should. Small ones are pooled, and too few give no result."""
    pooled = math.ceil(LEAST_VARIANCE / variance)
    if (terms := len(counts) // pooled) >= _FEWEST_TERMS:
        sums = counts[: terms * pooled].view(terms, pooled).sum(1).double()
        yield Result(f"{test}: spread", chi_square((sums - pooled * mean) / math.sqrt(pooled * variance)))


def binomials(test: str, counts: Tensor, trials: int, chance: float) -> Iterator[Result]:
    """For independent counts of so many trials each. Their spread shows faults whose signs cancel in the total."""
    counts = counts.cpu()
    yield Result(f"{test}: total", binomial(int(counts.sum()), len(counts) * trials, chance))
    yield from spread(test, counts, trials * chance, trials * chance * (1 - chance))
