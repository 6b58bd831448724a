"""Counts the calls that the overrides see."""

import collections
import functools
from typing import TypedDict

from torch.compiler import is_dynamo_compiling

from c2dropout.kernels.plans import Plan

Totals = dict[tuple[str, str | None], int]

_BYTES = "", None
_totals: Totals = collections.defaultdict(int)
"""The calls, by operation and by the reason for leaving them to torch. Under `_BYTES` are the bytes not saved."""


class Report(TypedDict):
    """What `Acceleration.report` returns."""

    taken: dict[str, int]
    """The number of calls, by operation."""
    left: dict[str, dict[str, int]]
    """The same for the calls that were left to torch, and then by reason."""
    layers_left: dict[str, str]
    """By name, the model's LoRA layers that run as they are, each with the reason."""
    bytes_not_saved: int
    """What torch would have saved for the backward passes of the calls taken, less what we did."""


def count(operation: str, reason: str | None, bytes_not_saved: int = 0) -> None:
    """`reason` is None for a call that is taken."""
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import before_graph

        before_graph(count, operation, reason, bytes_not_saved)
        return
    _totals[operation, reason] += 1
    _totals[_BYTES] += bytes_not_saved


def count_runs(plan: Plan, operation: str, bytes_not_saved: int) -> None:
    """Counts each run of a plan as a call that is taken. So the bytes are worked out only once."""
    plan.call(functools.partial(count, operation, None, bytes_not_saved))


def totals() -> Totals:
    return _totals.copy()


def between(first: Totals, last: Totals, layers_left: dict[str, str]) -> Report:
    changes = {each: total - first.get(each, 0) for each, total in last.items() if total != first.get(each, 0)}
    found = Report(taken={}, left={}, layers_left=layers_left, bytes_not_saved=changes.pop(_BYTES, 0))
    for (operation, reason), calls in changes.items():
        if reason is not None:
            found["left"].setdefault(operation, {})[reason] = calls
        else:
            found["taken"][operation] = calls
    return found


def as_text(report: Report) -> str:
    layers = collections.defaultdict(list)
    for name, reason in report["layers_left"].items():
        layers[reason].append(name)
    sections = {
        "Calls taken": [f"{calls:>8}  {operation}" for operation, calls in report["taken"].items()],
        "Calls left to torch": [
            f"{calls:>8}  {operation}: {reason}"
            for operation, reasons in report["left"].items()
            for reason, calls in reasons.items()
        ],
    }
    if layers:
        sections["LoRA layers left as they are"] = [
            f"{len(names):>8}  such as {names[0] or 'the model'}: {reason}" for reason, names in layers.items()
        ]
    lines = [line for title, rows in sections.items() for line in (f"{title}:{'' if rows else ' none'}", *rows)]
    return "\n".join([*lines, f"Bytes not saved for backward: {report['bytes_not_saved']:,}"])
