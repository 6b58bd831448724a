"""How things are timed, and what a result is."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

OURS = "c2dropout"
Work = Callable[[], object]


@dataclass
class Comparison:
    """One piece of work, done by us and by each peer."""

    work: str
    results: dict[str, float]
    """By who did it. Less is better."""
    at_most: dict[str, float] = field(default_factory=dict)
    """Targets for our result divided by a peer's."""
    at_least: dict[str, float] = field(default_factory=dict)
    """Targets for a peer's result divided by ours."""
    unit: str = "us"
    cell: tuple[str, int] | None = None
    """The type and the power of two, if the work is one of a grid with a single peer."""


@dataclass
class Options:
    device: torch.device
    caffe2_python: str | None
    """An interpreter that has the original Caffe2."""


@dataclass
class Within:
    """Work that needs a setting, which is made once for each turn and is not timed."""

    setting: Callable[[], contextlib.AbstractContextManager[object]]
    work: Work

    def __call__(self) -> object:
        return self.work()


def setting_of(work: Work) -> contextlib.AbstractContextManager[object]:
    return work.setting() if isinstance(work, Within) else contextlib.nullcontext()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def on_host(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _on_gpu(work: Work, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(30_000_000)  # Some 15 ms, in which the host queues every call. So its own speed does not count.
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls


def race(
    entrants: Mapping[str, Work], *, gpu_clock: bool = False, rounds: int = 15, turn: float = 0.02
) -> dict[str, float]:
    """Median microseconds per call.

    Entrants take turns of about `turn` seconds, so that a change in the machine's speed touches them all.
    """
    measure = _on_gpu if gpu_clock else on_host
    calls = {}
    for name, work in entrants.items():
        with setting_of(work):
            measure(work, 3)
            calls[name] = max(1, round((3e3 if gpu_clock else turn * 1e6) / measure(work, 2)))
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, work in entrants.items():
            if not gpu_clock and not torch.cuda.is_initialized():
                time.sleep(0.01)  # Lets the last entrant's OpenMP threads stop spinning.
            with setting_of(work):
                if not gpu_clock and calls[name] > 1:
                    on_host(work, 1)  # Brings its data back into cache, and wakes its threads.
                samples[name].append(measure(work, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
