"""The tests. Each takes rows of packed masks, and the chance that an element of them is dropped."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.randomness import bits, significance
from benchmarks.randomness.significance import Result

_LONGEST_RUN = 32


def rate(test: str, rows: Tensor, chance: float) -> Iterator[Result]:
    """Here `chance` is that of a set bit."""
    counts = torch.cat([bits.ones(batch) for batch in bits.batches(rows)])
    yield from significance.binomials(test, counts, 64 * rows.shape[1], chance)


def run_count(test: str, rows: Tensor, p: float) -> Iterator[Result]:
    """A run ends wherever neighbours differ. Two such pairs that share an element are correlated."""
    words, differ = rows.shape[1] - 1, 2 * p * (1 - p)
    pairs = 64 * words
    mean, variance = pairs * differ, pairs * differ * (1 - differ) + 2 * (pairs - 1) * (differ / 2 - differ**2)
    ends = torch.cat([bits.ones(each[:, :words] ^ bits.window(each, 1, words)) for each in bits.batches(rows)]).cpu()
    score = (int(ends.sum()) - len(ends) * mean) / math.sqrt(len(ends) * variance)
    yield Result(f"{test}: total", significance.normal(score))
    yield from significance.spread(test, ends, mean, variance)


def runs_reaching(rows: Tensor, longest: int) -> list[int]:
    """How many runs of set bits have at least 1, 2, ... `longest` elements, of those after a clear bit.

    That bit is never in a row's last word, so no run is cut short by the end of the row.
    """
    words, reached = rows.shape[1] - 1, rows.new_zeros(longest)
    for batch in bits.batches(rows):
        running = ~batch[:, :words]
        for length in range(1, longest + 1):
            running &= bits.window(batch, length, words)
            reached[length - 1] += bits.ones(running).sum()
    return reached.tolist()


def run_lengths(test: str, rows: Tensor, chance: float) -> Iterator[Result]:
    """Lengths are geometric if a run of set bits goes on with the same `chance`, however long it is already.

    Each element decides for one run at one length, so the scores of the lengths are uncorrelated.
    """
    variance = chance * (1 - chance)
    runs = 64 * rows.numel() * variance
    tested = sum(runs * chance**before * variance >= significance.LEAST_VARIANCE for before in range(_LONGEST_RUN))
    reached = runs_reaching(rows, tested + 1)
    scores = [
        (longer - chance * count) / math.sqrt(count * variance) if count else math.inf
        for count, longer in itertools.pairwise(reached)
    ]
    yield Result(test, significance.chi_square(scores))


def _disagreements(test: str, counts: Tensor, pairs: int, p: float) -> Iterator[Result]:
    return significance.binomials(test, counts, pairs, 2 * p * (1 - p))


def within_rows(test: str, rows: Tensor, p: float, stride: int) -> Iterator[Result]:
    """Elements `stride` apart. The pairs fall into two sets in which none share an element, so counts are binomial."""
    words = rows.shape[1] - stride // 64 - 1
    even, all_counts, even_counts = bits.alternating(stride, words, rows.device), [], []
    for batch in bits.batches(rows):
        differ = batch[:, :words] ^ bits.window(batch, stride, words)
        all_counts.append(bits.ones(differ))
        even_counts.append(bits.ones(differ.bitwise_and_(even)))
    counts, pairs = torch.cat(even_counts), int(bits.ones(even))
    yield from _disagreements(f"{test}, even pairs", counts, pairs, p)
    yield from _disagreements(f"{test}, odd pairs", torch.cat(all_counts) - counts, 64 * words - pairs, p)


def between_rows(test: str, rows: Tensor, p: float, lag: int, shift: int = 0) -> Iterator[Result]:
    """Element i + `shift` of each row and element i of the row `lag` later, in two sets as for `within_rows`."""
    words = rows.shape[1] - math.ceil(shift / 64)
    both = zip(bits.batches(rows[:-lag]), bits.batches(rows[lag:]), strict=True)
    counts = torch.cat([bits.ones(bits.window(early, shift, words) ^ late[:, :words]) for early, late in both]).cpu()
    even = torch.arange(len(counts)) // lag % 2 == 0
    for name, chosen in (("even", even), ("odd", ~even)):
        if chosen.any():
            yield from _disagreements(f"{test}, {name} pairs", counts[chosen], 64 * words, p)
