"""Two stacked DropoutCell LSTMs: width 650, 35 steps, batch 20, ratio 0.5, forward and backward."""

import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import profiler

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race
from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2


def _step(device: torch.device, **options: Any) -> Work:
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA if device.type == "cuda" else caffe2_pb2.CPU)):
        return functools.partial(workspace.RunNet, original.models().lstm(**options))


def _torch_step(device: torch.device, allow_tf32: bool = True) -> Work:
    lstm = torch.nn.LSTM(650, 650, 2, dropout=0.5, device=device)  # type: ignore[no-untyped-call,unused-ignore]
    x = torch.randn(35, 20, 650, device=device, requires_grad=True)

    def step() -> None:
        lstm.zero_grad()
        x.grad = None
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            y = torch.nn.functional.dropout(lstm(x)[0], 0.5)
            y.backward(torch.ones_like(y))

    return step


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


def _on_gpu(device: torch.device) -> Iterator[Comparison]:
    peers = {"torch": _torch_step(device), "torch, no TF32": _torch_step(device, allow_tf32=False)}
    for mode, cuda_graph in (("", False), (", cuda_graph", True)):
        step = functools.partial(_step, device, cuda_graph=cuda_graph)
        ours = step()
        yield Comparison(f"LSTM step{mode}", race({OURS: ours, **peers}, rounds=101, turn=0), at_most={"torch": 1.5})
        times = race({OURS: step(use_cudnn=True), "use_cudnn=False": ours}, rounds=301, turn=0)
        yield Comparison(f"use_cudnn=True{mode}", times, at_most={"use_cudnn=False": 1.05})
        times = race({OURS: ours, "no dropout": step(ratio=0.0)}, rounds=301, turn=0)
        yield Comparison(f"The cost of dropout{mode}", times, at_most={"no dropout": 1.03})


def _on_cpu(options: Options) -> Iterator[Comparison]:
    ours = _step(options.device)
    with original.entrants("lstm", options) as caffe2:
        times = race({OURS: ours, "torch": _torch_step(options.device), **caffe2})
    yield Comparison("LSTM step", times, at_least={"Caffe2": 2.5})
    times = race({OURS: ours, "no dropout": _step(options.device, ratio=0.0)}, rounds=61)
    yield Comparison("The cost of dropout", times, at_most={"no dropout": 1.03})


def run(options: Options) -> Iterator[Comparison]:
    device = options.device
    workspace.ResetWorkspace()
    yield from _on_gpu(device) if device.type == "cuda" else _on_cpu(options)
    times = race({OURS: _step(device, steps=350), "35 steps": _step(device)})
    yield Comparison("350 steps", times, at_most={"35 steps": 11})
    peaks = {OURS: _peak_mebibytes(device, steps=350), "35 steps": _peak_mebibytes(device)}
    yield Comparison("350 steps, peak memory", peaks, at_most={"35 steps": 11}, unit="MiB")
    peaks = {OURS: _peak_mebibytes(device, steps=350, forward_only=True), "training": peaks[OURS]}
    yield Comparison("350 steps, forward_only, peak memory", peaks, unit="MiB")
