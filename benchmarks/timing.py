"""How things are timed, and what a result is."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

import c2dropout

OURS = "c2dropout"
P = 0.1
Work = Callable[[], object]


class Comparison(NamedTuple):
    """One piece of work, done by us and by each peer."""

    work: str
    results: dict[str, float]
    """By who did it. Less is better."""
    unit: str = "us"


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


@contextlib.contextmanager
def accelerated(model: torch.nn.Module | None = None) -> Iterator[None]:
    handle = c2dropout.accelerate(model)
    try:
        yield
    finally:
        handle.remove()


def peak_gibibytes(work: Work) -> float:
    """The most memory that it has on the GPU at once."""
    with setting_of(work):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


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
    entrants: Mapping[str, Work], *, gpu_clock: bool = False, rounds: int = 15, turn: float = 0.02, calls: int = 0
) -> dict[str, float]:
    """Median microseconds per call. Entrants take turns, each of `calls` calls or else of about `turn` seconds."""
    measure = _on_gpu if gpu_clock else on_host
    counts = {}
    for name, work in entrants.items():
        with setting_of(work):
            measure(work, 3)
            counts[name] = calls or max(1, round((3e3 if gpu_clock else turn * 1e6) / measure(work, 2)))
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, work in entrants.items():
            if not gpu_clock and not torch.cuda.is_initialized():
                time.sleep(0.01)  # Lets the last entrant's OpenMP threads stop spinning.
            with setting_of(work):
                if not gpu_clock and counts[name] > 1:
                    on_host(work, 1)  # Brings its data back into cache, and wakes its threads.
                samples[name].append(measure(work, counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
