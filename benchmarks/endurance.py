"""Memory after 100,000 steps with changing shapes and ratios, against memory after the first 10,000."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.original import device_option
from benchmarks.timing import OURS, Comparison, Options
from c2dropout import core, functional, workspace

STEPS, EARLY = 100_000, 10_000
SIDE = 96
_STATUS = Path("/proc/self/statm")
Step = Callable[[], object]


class Steps:
    """Each of `functions` and `nets` takes one step of its kind, with a new shape and ratio."""

    def __init__(self, device: torch.device) -> None:
        self._random = random.Random(0)
        self._values = torch.ones(SIDE * SIDE, device=device)
        self._option = device_option(device)
        forms: dict[str, Callable[[Tensor, float], Tensor]] = {
            "plain": functional.dropout,
            "transposed": lambda x, p: functional.dropout(x.t(), p, save="bits"),
            "axes": lambda x, p: functional.dropout(x, p, axes=(0,)),
            "shard": lambda x, p: functional.dropout(x, p, shard=((SIDE, 2 * SIDE), (0, SIDE))),
            "fused": lambda x, p: functional.fused_dropout(x, p, activation="relu", residual=x),
            "norm": lambda x, p: functional.dropout_add_norm(x, x, x.new_ones(x.shape[1]), p=p)[0],
        }
        self.functions: dict[str, Step] = {name: self._calling(form) for name, form in forms.items()}
        self.nets: dict[str, Step] = {engine: self._running(engine) for engine in ("DEFAULT", "CUDNN")}

    def _cases(self, chance: float) -> Iterator[tuple[Tensor, float, bool]]:
        """Inputs and ratios without end, each with a flag that has this chance of being set."""
        while True:
            rows, columns = (self._random.randint(2, SIDE) for _ in range(2))
            x = self._values[: rows * columns].view(rows, columns)
            yield x, self._random.random(), self._random.random() < chance

    def _calling(self, form: Callable[[Tensor, float], Tensor]) -> Step:
        cases = self._cases(0.25)

        def step() -> None:
            x, ratio, differentiates = next(cases)
            y = form(x.detach().requires_grad_(), ratio)
            if differentiates:  # The other graphs are dropped unused, which must free them too.
                y.backward(y.detach())

        return step

    def _running(self, engine: str) -> Step:
        cases = self._cases(0.01)

        def step() -> None:
            x, ratio, renews = next(cases)
            workspace.feed_tensor("x", x)
            workspace.FeedBlob("ratio", np.array([ratio], np.float32))
            if renews or engine not in workspace.Nets():
                self.create(engine)
            workspace.RunNet(engine)
            workspace.fetch_tensor("x_grad")

        return step

    def create(self, engine: str) -> None:
        """Replaces the net that is named after this engine."""
        with core.DeviceScope(self._option):
            net = core.Net("step")
            net.Dropout(["x", "ratio"], ["y", "mask"], is_test=0, engine=engine)
            net.AddGradientOperators({"y": "y"})
        net.Proto().name = engine
        workspace.CreateNet(net, overwrite=True, input_blobs=["x", "ratio"])


def _memory(device: torch.device) -> dict[tuple[str, str], float]:
    """By what is measured, and its unit. The collector is not called, since a training loop would not call it."""
    found = {("Python's memory", "blocks"): float(sys.getallocatedblocks())}
    if _STATUS.exists():
        found["resident memory", "MiB"] = int(_STATUS.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    if device.type == "cuda":
        found["reserved GPU memory", "MiB"] = torch.cuda.memory_reserved(device) / 2**20
    return found


def run(options: Options) -> Iterator[Comparison]:
    new, peer = Steps(options.device), f"after {EARLY:,} steps"
    for name, steps in {"functions": new.functions, "nets": new.nets}.items():
        kinds = list(steps.values())
        if options.device.type == "cuda":
            torch.cuda.empty_cache()  # Or a leak could hide in what earlier work left reserved.
        readings = []
        for count in (EARLY, STEPS - EARLY):
            for number in range(count):
                kinds[number % len(kinds)]()
            readings.append(_memory(options.device))
        for (what, unit), early in readings[0].items():
            results = {OURS: readings[1][what, unit], peer: early}
            yield Comparison(f"{STEPS:,} steps of {name}, {what}", results, unit)
