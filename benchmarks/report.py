"""Turns comparisons into the tables and charts of docs/performance.md."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import grids, pages
from benchmarks.timing import OURS, Comparison
from c2dropout.kernels.backends import cpu


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return (
            f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        )
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    processor = named[1] if named else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, {cpu.backend().name}, torch {torch.__version__}"


def _amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _verdict(each: Comparison, peer: str) -> tuple[str, str]:
    """Our ratio to a peer, and the target with whether it is met."""
    ours, theirs = each.results[OURS], each.results[peer]
    if peer in each.at_most:
        bound = each.at_most[peer]
        return f"{ours / theirs:.3f}x of it", f"at most {bound:g}x: {'met' if ours <= bound * theirs else '**missed**'}"
    ratio = f"{theirs / ours:.2f}x better" if ours <= theirs else f"{ours / theirs:.2f}x of it"
    if peer in each.at_least:
        bound = each.at_least[peer]
        return ratio, f"{bound:g}x better: {'met' if theirs >= bound * ours else '**missed**'}"
    return ratio, ""


def _rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    rows = [["Work", OURS, "Peer", "Peer's result", "Ratio", "Target"], ["---", "--:", "---", "--:", "--:", "---"]]
    for each in comparisons:
        own = [each.work, _amount(each.results[OURS], each.unit)]
        for peer, result in each.results.items():
            if peer != OURS:
                rows.append([*own, peer, _amount(result, each.unit), *_verdict(each, peer)])
                own = ["", ""]
    return rows


def table(comparisons: Sequence[Comparison]) -> str:
    return pages.table((grids.rows if comparisons[0].cell else _rows)(comparisons))


def _chart(comparisons: Sequence[Comparison], title: str) -> Figure:
    heights = [len(each.results) + 1 for each in comparisons]
    figure = Figure(figsize=(8, 0.6 + 0.24 * sum(heights)), layout="constrained")
    figure.suptitle(f"{title} (shorter is better)", fontsize=9)
    for axes, each in zip(
        figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0], comparisons, strict=True
    ):
        colours = ["#d1495b" if who == OURS else "#8d99ae" for who in each.results]
        bars = axes.barh(list(each.results), list(each.results.values()), color=colours)
        axes.bar_label(bars, [_amount(value, each.unit) for value in each.results.values()], padding=3, fontsize=8)
        axes.set_title(each.work, loc="left", fontsize=9, pad=2)
        axes.set(xticks=[], xlim=(0, 1.18 * max(each.results.values())), frame_on=False)
        axes.tick_params(length=0, labelsize=8)
        axes.invert_yaxis()
    return figure


def publish(section: str, machine: str, comparisons: Sequence[Comparison], page: Path) -> None:
    image = f"charts/{section}.png"
    (page.parent / image).parent.mkdir(parents=True, exist_ok=True)
    (grids.chart if comparisons[0].cell else _chart)(comparisons, machine).savefig(page.parent / image, dpi=90)
    pages.publish(section, f"{machine}.\n\n{table(comparisons)}\n\n![The same figures as a chart]({image})", page)
