"""The battery's results as the tables of docs/statistics.md."""

from collections.abc import Mapping, Sequence

from benchmarks import pages
from benchmarks.randomness import significance
from benchmarks.randomness.battery import Results, count_tests, failures


def of_families(results: Results, size: int) -> str:
    failed, tests = failures(results), count_tests(results)
    rows: list[Sequence[object]] = [["Family", "Tests", "Failed", "Least p-value", "Its test"]]
    rows.append(["---", "--:", "--:", "--:", "---"])
    for family, found in results.items():
        worst = min(found, key=lambda each: each.p_value)
        rows.append([family, len(found), len(failed.get(family, ())), f"{worst.p_value:.2g}", worst.test])
    summary = f"{tests} tests on samples of 2^{size} draws. A test fails below {significance.threshold(tests):.2g}."
    return f"{summary}\n\n{pages.table(rows)}"


def of_weakened(outcomes: Mapping[str, tuple[int, Results]]) -> str:
    """Each generator comes with the last size that it was tried at."""
    rows = [["Fault", "Draws in a sample", "Families that reject it, and their failed tests"], ["---", "--:", "---"]]
    for name, (size, results) in outcomes.items():
        caught = [f"{family} ({len(tests)})" for family, tests in failures(results).items()]
        rows.append([name, f"2^{size}", ", ".join(caught) or "**None**"])
    return pages.table(rows)
