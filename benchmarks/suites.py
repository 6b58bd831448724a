"""Runs one suite on one kind of device."""

import dataclasses
import importlib
from typing import Any

import torch

from benchmarks import report
from benchmarks.timing import Options
from c2dropout.kernels.backends import cpu

SUITES = (
    "functional", "sizes", "fused", "shards", "models", "operators", "training", "scaling", "convnets", "recurrent",
    "large_nets", "endurance",
)  # fmt: skip
"""Modules here, each with a `run(options)` that yields comparisons."""


def measure(suite: str, kind: str, caffe2_python: str | None) -> dict[str, Any]:
    """Prints its table, and returns its section of the page as plain data, if it has one for this device."""
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    comparisons = list(importlib.import_module(f"benchmarks.{suite}").run(Options(device, caffe2_python)))
    if not comparisons:
        return {}
    machine = report.describe_machine(device)
    print(f"\n{suite} on {machine}\n{report.table(comparisons)}", flush=True)
    section = f"{suite}-{cpu.backend().name if kind == 'cpu' else kind}"
    return {section: {"machine": machine, "rows": [*map(dataclasses.asdict, comparisons)]}}
