"""Every form by size, against eager torch: forward and backward by the clock, so the host's time counts.

A GPU takes bfloat16, and the CPU float32. channels_last and dropout2d take as many elements, as images of 8 x 8.
The small sizes get 25 turns of 40 calls. The others get 7 short turns, so read their trend and not a single figure.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.forms import FUSED, NORM, UNFUSED, Function, steps
from benchmarks.timing import OURS, Comparison, Options, race

TURNS, CALLS = 25, 40
SMALL = {"cuda": {"64 x 512": (64, 512), "4096 x 768": (4096, 768)}, "cpu": {"2^13": (4, 2048), "2^15": (8, 4096)}}
OTHER = {"cuda": {"2^25": (8192, 4096), "2^28": (65536, 4096)}, "cpu": {"2^10": (4, 256), "2^22": (1024, 4096)}}


def _new_shapes(x: Tensor) -> dict[str, float]:
    """Plain dropout of vectors about as large as x. No length comes twice, so we must plan every call."""
    spread = TURNS * CALLS  # Twice this many lengths cover the untimed calls too.
    values = x.new_empty(x.numel() + spread).normal_()
    lengths = sorted(range(x.numel() - spread, x.numel() + spread), key=lambda length: abs(length - x.numel()))

    def step(drop: Function, inputs: Iterator[Tensor]) -> object:
        return torch.autograd.grad(drop(vector := next(inputs)), vector, vector)

    vectors = [values[:length].requires_grad_() for length in lengths]
    ours, theirs = (functools.partial(step, drop, iter(vectors)) for drop in UNFUSED["dropout"])
    return race({OURS: ours, "torch": theirs}, rounds=TURNS, calls=CALLS)


def run(options: Options) -> Iterator[Comparison]:
    kind = options.device.type
    for size, shape in (SMALL[kind] | OTHER[kind]).items():
        x = torch.randn(shape, dtype=torch.float32 if kind == "cpu" else torch.bfloat16, device=options.device)
        images, small = x.view(-1, min(256, x.numel() // 128), 8, 8), size in SMALL[kind]
        cases = {name: (pair, images if name == "dropout2d" else x) for name, pair in (UNFUSED | FUSED).items()}
        cases["channels_last"] = UNFUSED["dropout"], images.contiguous(memory_format=torch.channels_last)
        for width in (8, 32) if small and kind == "cpu" else ():
            cases[f"{NORM}, rows of {width}"] = FUSED[NORM], x.view(-1, width)
        for name, ((ours, theirs), operand) in cases.items():
            entrants = steps({OURS: ours, "torch": theirs}, operand)
            times = race(entrants, rounds=TURNS, calls=CALLS) if small else race(entrants, rounds=7, turn=0.003)
            yield Comparison(f"{name}, {size}", times)
        if small:
            yield Comparison(f"dropout, a new shape at every call, {size}", _new_shapes(x))
