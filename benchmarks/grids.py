"""Tables and charts of one piece of work in many types and sizes."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.timing import OURS, Comparison

Gains = dict[str, dict[str, dict[int, float]]]
"""The peer's time divided by ours: by work, type and power of two."""


def _gains(comparisons: Sequence[Comparison]) -> Gains:
    found: Gains = defaultdict(lambda: defaultdict(dict))
    for each in comparisons:
        assert each.cell is not None
        (dtype, power), (peer,) = each.cell, each.results.keys() - {OURS}
        found[each.work][dtype][power] = each.results[peer] / each.results[OURS]
    return found


def _cell(gain: float) -> str:
    text = f"{gain:.2f}" if gain < 10 else f"{gain:.0f}"
    return f"**{text}**" if float(text) < 1 else text


def rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """Losses are bold."""
    powers = sorted({each.cell[1] for each in comparisons if each.cell})
    made = [["Form", "Type", *(f"2^{power}" for power in powers)], ["---", "---", *["--:"] * len(powers)]]
    for work, by_type in _gains(comparisons).items():
        for position, (dtype, gains) in enumerate(by_type.items()):
            made.append(["" if position else work, dtype, *(_cell(gains[power]) for power in powers)])
    return made


def chart(comparisons: Sequence[Comparison], title: str) -> Figure:
    gains = _gains(comparisons)
    figure = Figure(figsize=(8, 6), layout="constrained")
    figure.suptitle(f"{title}: times as fast as torch, by log2 of the size", fontsize=9)
    panels = figure.subplots(-(-len(gains) // 3), 3, sharex=True, sharey=True, squeeze=False).flat
    for axes, (work, by_type) in zip(panels, gains.items(), strict=False):
        for dtype, by_power in by_type.items():
            axes.plot(list(by_power), list(by_power.values()), marker=".", label=dtype)
        axes.axhline(1, color="#8d99ae", linewidth=1)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_title(work, loc="left", fontsize=9)
        axes.tick_params(labelsize=8)
    panels[0].legend(fontsize=7, frameon=False)
    return figure
