"""Attention with dropout, forward and backward, against the kernel that torch chooses, with its dropout and without.

A shape is batch x heads x length x head size. The inputs are transposed views, as projections give them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as theirs

from benchmarks.timing import OURS, Comparison, Options, P, Within, Work, accelerated, dtype_name, peak_gibibytes, race
from c2dropout.functional import scaled_dot_product_attention as ours

HALF, SINGLE = torch.bfloat16, torch.float32


class Case(NamedTuple):
    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    causal: bool = False
    mask: str = ""
    """Empty, "padded", or "learned bias", which is shared by the batch as T5's is."""
    key_heads: int = 0

    def __str__(self) -> str:
        notes = ["causal" * self.causal, self.mask, f"{self.key_heads} key heads" * bool(self.key_heads)]
        return ", ".join([" x ".join(map(str, self.shape)), dtype_name(self.dtype), *filter(None, notes)])


CASES = {
    "cuda": [
        Case((64, 12, 512, 64), HALF),
        Case((32, 12, 1024, 64), HALF, True),
        Case((4, 16, 4096, 128), HALF, True),
        Case((4, 16, 4096, 128), HALF),
        Case((64, 12, 512, 64), HALF, mask="padded"),
        Case((32, 12, 512, 64), HALF, mask="learned bias"),
        Case((128, 12, 197, 64), HALF),
        Case((2048, 6, 49, 32), HALF, mask="learned bias"),
        Case((8, 32, 2048, 80), torch.float16, True),
        Case((2, 32, 2048, 128), HALF, True, key_heads=8),
        Case((1, 16, 8192, 128), HALF, True),
        Case((2, 16, 8192, 64), HALF),
        Case((2, 16, 8192, 64), HALF, mask="padded"),
        Case((1, 4, 32768, 64), HALF, True),
        Case((16, 12, 512, 64), SINGLE),
        Case((4, 12, 1024, 128), SINGLE, True),
    ],
    "cpu": [
        Case((8, 8, 256, 32), SINGLE),
        Case((2, 12, 512, 64), SINGLE),
        Case((1, 12, 1024, 64), SINGLE, True),
        Case((1, 8, 2048, 64), SINGLE, True),
        Case((32, 4, 35, 50), SINGLE),
        Case((4, 12, 256, 64), SINGLE, mask="padded"),
        Case((4, 8, 256, 64), SINGLE, mask="learned bias"),
        Case((2, 12, 512, 64), HALF),
    ],
}
SMALL = [Case((1, 4, 16, 64), HALF), Case((32, 12, 128, 64), HALF), Case((32, 12, 128, 64), HALF, mask="padded")]
"""On a GPU, the host's time decides these. They have 12 calls in a row, since starting a backward pass takes longer."""


def step(case: Case, device: torch.device, layers: int = 1) -> Callable[..., tuple[Tensor, ...]]:
    """It takes the function and the ratio, and gives the gradients."""
    batch, heads, length, size = case.shape
    *leaves, gradient = (
        torch.randn(batch, length, count, size, dtype=case.dtype, device=device).transpose(1, 2)
        for count in (heads, case.key_heads or heads, case.key_heads or heads, heads)
    )
    mask = None
    if case.mask == "padded":
        lengths = torch.randint(length // 2, length + 1, (batch, 1, 1, 1), device=device)
        mask = (torch.arange(length, device=device) < lengths).repeat(1, 1, length, 1)
    elif case.mask:
        leaves.append(mask := torch.randn(1, heads, length, length, dtype=case.dtype, device=device))
    for each in leaves:
        each.requires_grad_()

    def run(function: Callable[..., Tensor], p: float) -> tuple[Tensor, ...]:
        output = leaves[0]
        for _ in range(layers):
            output = function(output, *leaves[1:3], mask, p, case.causal, enable_gqa=bool(case.key_heads))
        return torch.autograd.grad(output, leaves, gradient)

    return run


def _entrants(case: Case, device: torch.device, layers: int = 1) -> dict[str, Work]:
    run = step(case, device, layers)
    return {
        OURS: functools.partial(run, ours, P),
        "torch": functools.partial(run, theirs, P),
        "torch, no dropout": functools.partial(run, theirs, 0.0),
    }


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    for case in CASES[options.device.type]:
        entrants = _entrants(case, options.device)
        yield Comparison(str(case), race(entrants, gpu_clock=on_gpu))
        if on_gpu:
            yield Comparison(
                f"{case}, peak", {who: 1024 * peak_gibibytes(work) for who, work in entrants.items()}, "MiB"
            )
    for case in SMALL if on_gpu else ():
        entrants = _entrants(case, options.device, 12)
        entrants["ours, by accelerate()"] = Within(accelerated, entrants["torch"])
        yield Comparison(f"{case}, 12 calls by the clock", race(entrants))
