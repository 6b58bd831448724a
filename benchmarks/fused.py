"""The fused forms against eager torch, torch.compile, and torch's operators around our unfused dropout.

On the CPU, the unfused times depend on whether glibc returns an entrant's results to the system between calls, so that
the next must fault them in again. Raising MALLOC_TRIM_THRESHOLD_ and MALLOC_MMAP_THRESHOLD_ prevents that.
"""

import functools
from collections.abc import Iterator

import torch

from benchmarks.forms import FUSED, steps
from benchmarks.timing import OURS, Comparison, Options, race
from c2dropout import functional


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    x = torch.randn(32768, 4096, dtype=torch.bfloat16, device=options.device) if on_gpu else torch.randn(1024, 4096)
    for name, (ours, theirs) in FUSED.items():
        torch.compiler.reset()
        entrants = {OURS: ours, "torch": theirs, "torch.compile": torch.compile(theirs)}
        if on_gpu:
            yield Comparison(f"{name}, with backward", race(steps(entrants, x), gpu_clock=True))
        else:
            entrants["ours, unfused"] = functools.partial(theirs, F=functional)
        yield Comparison(f"{name}, forward", race(steps(entrants, x, backward=False), gpu_clock=on_gpu))
