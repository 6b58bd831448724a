"""The families of tests: which masks each draws, and what it compares."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.randomness import keys, measures, significance
from benchmarks.randomness.generators import Generator
from benchmarks.randomness.significance import Result
from c2dropout import Key
from c2dropout.kernels import _native
from c2dropout.kernels.mask import stream

FULL_SIZE = 32
SMALLEST_SIZE = 20
"""Sizes are powers of two."""

_RATES = {
    "1e-6": 1e-6,
    "2^-17": 2**-17,
    "3 * 2^-17": 3 * 2**-17,
    **{str(p): p for p in (0.001, 0.1, 0.5, 0.9, 0.999)},
    "1 - 2^-17": 1 - 2**-17,
    "1 - 1e-6": 1 - 1e-6,
}
# A ratio, and the power of two that is added to it. The high half of a draw cannot tell the two apart.
_NEAR_RATES = (0.1, -18), (0.5, -26)
# At 0.5 only the top bit of a draw counts.
_RATIOS = 0.5, 0.1
_STRIDES = 1, 2, 3, 4, 7, 8, 16, 32, 64, 256, 768, 1000, 1024, 4096, 50257, 2**16, 2**20, 2**24, 2**28, 2**31
_LAGS = 1, 2, 16
# A mask would be a shifted copy of the one before if a key only moved the stream along.
_SHIFTS = 8, 16, 64

Place = tuple[Key, int]
"""A key, and the index of a first element."""
Results = dict[str, list[Result]]


class Battery:
    """Each sample is 2**size draws, in rows of a mask each: at full size, 4,096 rows of 2**20."""

    def __init__(self, size: int, device: torch.device, seed: int = 0) -> None:
        self._rows, self._device, self._seed = 2 ** (size * 3 // 8), device, seed
        self._width = 2**size // self._rows

    def run(self, generator: Generator) -> Results:
        def sample(places: Sequence[Place], p: float) -> Tensor:
            masks = torch.empty(self._rows, self._width // 8, dtype=torch.uint8, device=self._device)
            _native.advise_huge_pages(masks)
            for (key, start), mask in zip(places, masks, strict=True):
                generator(key, start, p, mask)
            return masks.view(torch.int64)

        results = {
            "Keep rate": [*self._rates(sample)],
            "Nearly equal ratios": [*self._near_rates(sample)],
            "Runs": [],
            "Strides": [],
        }
        for p in _RATIOS:
            rows = sample(self._one_mask(self._width), p)
            results["Runs"] += self._runs(rows, p)
            results["Strides"] += self._strides(rows, p)
            rows = sample(self._one_mask(2**32), p)
            for power in (32, 33, 35):
                results["Strides"] += measures.between_rows(f"p = {p}, stride 2^{power}", rows, p, 2 ** (power - 32))
            for family, sequence in self._sequences.items():
                rows = sample([(key, 0) for key in sequence], p)
                results.setdefault(family, []).extend(self._neighbours(rows, p))
        return results

    def _one_mask(self, step: int, offset: int = 0) -> list[Place]:
        return [(Key(self._seed, offset), row * step) for row in range(self._rows)]

    @functools.cached_property
    def _sequences(self) -> dict[str, list[Key]]:
        seed, count = self._seed, self._rows
        return {
            "Successive offsets": [Key(seed, n * stream.OFFSET_STEP) for n in range(count)],
            "Calls on a torch generator": keys.of_calls(count, seed, self._device),
            "Neighbouring seeds": [Key(seed + n) for n in range(count)],
            "Seeds 2^32 apart": [Key(seed + n * 2**32) for n in range(count)],
            "`fold_in`": [Key(seed).fold_in(n) for n in range(count)],
            "Layers": keys.of_layers(count, seed),
            "Time steps": keys.of_time_steps(count, seed),
        }

    def _rates(self, sample: Callable[[Sequence[Place], float], Tensor]) -> Iterator[Result]:
        for number, (name, p) in enumerate(_RATES.items(), 1):
            places = self._one_mask(self._width, number * stream.OFFSET_STEP)
            yield from measures.rate(f"p = {name}", sample(places, p), 1 - p)

    def _near_rates(self, sample: Callable[[Sequence[Place], float], Tensor]) -> Iterator[Result]:
        """With one key, the masks of two ratios differ where the draw lies between them."""
        places = self._one_mask(self._width)
        for p, power in _NEAR_RATES:
            differ = sample(places, p).bitwise_xor_(sample(places, p + 2**power))
            yield from measures.rate(f"p = {p} and 2^{power} more", differ, 2**power)

    def _runs(self, rows: Tensor, p: float) -> Iterator[Result]:
        yield from measures.run_count(f"p = {p}, number of runs", rows, p)
        yield from measures.run_lengths(f"p = {p}, lengths of kept runs", rows, 1 - p)
        yield from measures.run_lengths(f"p = {p}, lengths of dropped runs", ~rows, p)

    def _strides(self, rows: Tensor, p: float) -> Iterator[Result]:
        for stride in _STRIDES:
            test, (lag, rest) = f"p = {p}, stride {stride}", divmod(stride, self._width)
            if 4 * stride <= self._width:
                yield from measures.within_rows(test, rows, p, stride)
            elif not rest and lag < self._rows:
                yield from measures.between_rows(test, rows, p, lag)

    def _neighbours(self, rows: Tensor, p: float) -> Iterator[Result]:
        for lag in _LAGS:
            yield from measures.between_rows(f"p = {p}, {lag} apart", rows, p, lag)
        for shift in _SHIFTS:
            yield from measures.between_rows(f"p = {p}, shifted by {shift}", rows, p, 1, shift)


def count_tests(results: Results) -> int:
    return sum(map(len, results.values()))


def failures(results: Results) -> Results:
    """The tests that reject the generator, in the families that have any. A p-value that is NaN fails."""
    least = significance.threshold(count_tests(results))
    failed = {family: [each for each in tests if not each.p_value >= least] for family, tests in results.items()}
    return {family: tests for family, tests in failed.items() if tests}
