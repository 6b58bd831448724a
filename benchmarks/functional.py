"""Large calls of functional.dropout against torch's. Both allocate their results.

On the CPU, the kernel is bound by arithmetic at 2^20 elements, some 40% of it Philox's ten rounds. At 2^24, about half
of our time is the system clearing new pages.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.forms import UNFUSED, Function, steps
from benchmarks.timing import OURS, Comparison, Options, P, dtype_name, race
from c2dropout import functional

PLAIN, BY_CHANNEL = ({OURS: UNFUSED[name][0], "torch": UNFUSED[name][1]} for name in ("dropout", "dropout2d"))
SHARED: dict[str, Function] = {
    OURS: lambda x: functional.dropout(x, P, axes=(0,)),
    "torch": lambda x: x * x.new_empty(1, *x.shape[1:]).bernoulli_(1 - P).div_(1 - P),  # As its dropout2d does.
}


def _layouts(device: torch.device) -> Iterator[tuple[str, dict[str, Function], Tensor]]:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    yield "2^27 bfloat16", {**PLAIN, "torch.compile": torch.compile(PLAIN["torch"])}, random(2**27)
    yield "transposed, 32768 x 4096, bfloat16", PLAIN, random(4096, 32768).t()
    for n, c, side in [(256, 512, 32), (512, 1024, 14)]:
        name, last = f"{n} x {c} x {side} x {side}, bfloat16", random(n, side, side, c).permute(0, 3, 1, 2)
        yield f"channels_last, {name}", PLAIN, last
        yield f"dropout2d, {name}", BY_CHANNEL, last.contiguous()
    yield f"dropout2d, channels_last, {name}", BY_CHANNEL, last
    yield "axes=(0,), 128 x 256 x 4096, bfloat16", SHARED, random(128, 256, 4096)


def _saved_kibibytes(drop: Function, x: Tensor) -> float:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        drop(x.detach().requires_grad_())
    return sum(each.nbytes for each in saved) / 1024


def run(options: Options) -> Iterator[Comparison]:
    on_gpu = options.device.type == "cuda"
    for power in (27,) if on_gpu else (20, 24):
        for dtype in (torch.bfloat16, torch.float32, *([torch.float16, torch.float64] if on_gpu else [])):
            x, name = torch.randn(2**power, dtype=dtype, device=options.device), f"2^{power} {dtype_name(dtype)}"
            copy = {"copy": functools.partial(torch.empty_like(x).copy_, x)} if on_gpu else {}
            times = race({**steps(PLAIN, x, backward=False), **copy}, gpu_clock=on_gpu, rounds=41 if power < 24 else 15)
            yield Comparison(f"{name}, forward", times)
            sizes = {who: _saved_kibibytes(drop, x) for who, drop in PLAIN.items()}
            yield Comparison(f"{name}, saved for backward", sizes, "KiB")
    for name, entrants, x in _layouts(options.device) if on_gpu else ():
        yield Comparison(f"{name}, forward and backward", race(steps(entrants, x), gpu_clock=True))
