"""Tests the masks for bias and correlation, and exits with 1 if they fail. docs/statistics.md has the method."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import pages
from benchmarks.randomness import generators, tables
from benchmarks.randomness.battery import FULL_SIZE, SMALLEST_SIZE, Battery, Results, failures
from benchmarks.results import describe_machine


def try_weakened(largest: int, device: torch.device, seed: int) -> dict[str, tuple[int, Results]]:
    """Each generator gets samples 16 times as large until it is rejected, or has passed at the largest size."""
    batteries = {size: Battery(size, device, seed) for size in reversed(range(largest, SMALLEST_SIZE - 1, -4))}
    outcomes = {}
    for name, generator in generators.WEAKENED.items():
        for size, battery in batteries.items():
            print(f"{name}, 2^{size} draws", file=sys.stderr, flush=True)
            outcomes[name] = size, (results := battery.run(generator))
            if failures(results):
                break
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.randomness", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, default=FULL_SIZE, metavar="N", help="2^N draws in a sample; default: 32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weakened", action="store_true", help="show instead which faulty generators it rejects")
    parser.add_argument("--page", type=Path, help="put the table into this page too")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if given.size < SMALLEST_SIZE:
        parser.error(f"--size must be at least {SMALLEST_SIZE}")
    if not 0 <= given.seed < 2**31:
        parser.error("--seed must be between 0 and 2**31 - 1, as a net's is")

    device = torch.device("cuda", 0) if given.device == "cuda" else torch.device("cpu")
    if given.weakened:
        section, text, failed = "weakened", tables.of_weakened(try_weakened(given.size, device, given.seed)), {}
    else:
        results = Battery(given.size, device, given.seed).run(generators.ours)
        section, failed = given.device, failures(results)
        text = f"{describe_machine(device)}, seed {given.seed}.\n{tables.of_families(results, given.size)}"
    print(text)
    if given.page:
        pages.publish(section, text, given.page)
    for family, tests in failed.items():
        for test, p_value in tests:
            print(f"FAILED {family}: {test} has a p-value of {p_value:.2g}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
