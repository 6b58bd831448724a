"""What dropout, its engine and a longer sequence cost two stacked DropoutCell LSTMs. nets.py has their peers.

They have a width of 650, 35 steps, a batch of 20 and a ratio of 0.5, and run forward and backward.
Peak memory includes the parameters and inputs. On a GPU, dropout's cost is the launching of its four kernels.
"""

import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import profiler

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, race
from c2dropout import workspace

_step = functools.partial(original.ours, "lstm")


def _peak_mebibytes(device: torch.device, **options: Any) -> float:
    """The most that torch has allocated at once, from building the net to the end of its second run."""
    workspace.ResetWorkspace()
    gc.collect()
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profile:
        step = _step(device, **options)
        step()
        step()
    events = profile.profiler.kineto_results.events()
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type:
            level += event.nbytes()
            peak = max(peak, level)
    return peak / 2**20


def run(options: Options) -> Iterator[Comparison]:
    device, on_gpu = options.device, options.device.type == "cuda"
    timed = functools.partial(race, rounds=151 if on_gpu else 15, turn=0)
    for mode, settings in {"": {}, **({", cuda_graph": {"cuda_graph": True}} if on_gpu else {})}.items():
        ours = _step(device, **settings)
        if on_gpu:
            times = timed({OURS: _step(device, use_cudnn=True, **settings), "use_cudnn=False": ours})
            yield Comparison(f"use_cudnn=True{mode}", times)
        times = timed({OURS: ours, "no dropout": _step(device, ratio=0.0, **settings)}, rounds=301 if on_gpu else 31)
        yield Comparison(f"The cost of dropout{mode}", times)
    yield Comparison("350 steps", race({OURS: _step(device, steps=350), "35 steps": _step(device)}, rounds=3))
    peaks = {OURS: _peak_mebibytes(device, steps=350), "35 steps": _peak_mebibytes(device)}
    yield Comparison("350 steps, peak memory", peaks, unit="MiB")
    peaks = {OURS: _peak_mebibytes(device, steps=350, forward_only=True), "training": peaks[OURS]}
    yield Comparison("350 steps, forward_only, peak memory", peaks, unit="MiB")
