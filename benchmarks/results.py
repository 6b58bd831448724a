"""Runs one suite on one kind of device, and writes its data file."""

import csv
import importlib
import platform
import re
from pathlib import Path

import torch

from benchmarks.timing import OURS, Options
from c2dropout.kernels.backends import cpu

FOLDER = Path(__file__).parent / "results"
CPU_ONLY = ("training", "scaling", "large_nets", "memory")
SUITES = (
    "functional",
    "sizes",
    "fused",
    "attention",
    "shards",
    "operators",
    "tax",
    "models",
    "convnets",
    "nets",
    "recurrent",
    "endurance",
    *CPU_ONLY,
)
"""Modules here, each with a `run(options)` that yields comparisons."""
COLUMNS = ("work", "peer", "ratio", "ours", "theirs", "unit", "machine")
"""The ratio is theirs divided by ours. It is empty if ours is zero."""


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        cudnn = torch.backends.cudnn.version()
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, cuDNN {cudnn}"
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    processor = named[1] if named else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, {cpu.backend().name}, torch {torch.__version__}"


def measure(suite: str, kind: str, caffe2_python: str | None, folder: Path) -> None:
    """Replaces the file only once the suite has finished, so an interrupted run loses nothing."""
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    machine, rows = describe_machine(device), []
    for work, by_entrant, unit in importlib.import_module(f"benchmarks.{suite}").run(Options(device, caffe2_python)):
        ours = (peers := dict(by_entrant)).pop(OURS)
        for peer, theirs in peers.items():
            print(f"{work}: {ours:,.1f} {unit}; {peer}: {theirs:,.1f} {unit}", flush=True)
            rows.append([work, peer, f"{theirs / ours:.4g}" if ours else "", f"{ours:.7g}", f"{theirs:.7g}", unit])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{suite}-{kind}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *([*row, machine] for row in rows)])
