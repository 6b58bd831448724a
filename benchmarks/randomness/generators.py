"""What the battery can test: the product's kernels, and generators with a deliberate fault."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from c2dropout import Key, kernels
from c2dropout.kernels.mask import stream
from c2dropout.kernels.mask.shards import WHOLE, Runs

Generator = Callable[[Key, int, float, Tensor], None]
"""Given a key, the index of a first element and a ratio, it fills a tensor of bytes with a packed mask."""


@functools.lru_cache(maxsize=1)
def _zeros(size: int, device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=torch.bfloat16, device=device)


def ours(key: Key, start: int, p: float, mask: Tensor) -> None:
    """The mask that the forward kernel saves."""
    x = _zeros(8 * mask.numel(), mask.device)
    kernels.draw(x, p, key, bits=mask, out=x, runs=Runs(start) if start else WHOLE)


@functools.cache
def _compiled_philox(rounds: int) -> Callable[..., None]:
    options = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", f"-DROUNDS={rounds}"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("philox.cc"), f"{folder}/philox.so"
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", library], check=True)
        function = ctypes.CDLL(library).draw
    function.argtypes, function.restype = [*[ctypes.c_uint64] * 5, ctypes.c_void_p], None
    return function


def philox(rounds: int) -> Generator:
    """The mask stream with another number of rounds. It runs on the CPU, from the start of a block."""

    def draw(key: Key, start: int, p: float, mask: Tensor) -> None:
        made = torch.empty(len(mask), dtype=torch.uint8)
        _compiled_philox(rounds)(key.seed, key.offset // 4, start // 8, stream.threshold(p), len(made), made.data_ptr())
        mask.copy_(made)

    return draw


def _short_draws(width: int) -> Generator:
    """To clear a draw's low bits is to round the ratio up."""
    return lambda key, start, p, mask: ours(key, start, math.ceil(p * 2**width) / 2**width, mask)


def _moved(place: Callable[[Key, int], tuple[Key, int]]) -> Generator:
    return lambda key, start, p, mask: ours(*place(key, start), p, mask)


def _balanced(key: Key, start: int, p: float, mask: Tensor) -> None:
    ours(key, start, p, mask)
    if p == 0.5:
        first, second = mask.chunk(2)
        torch.bitwise_not(first.flip(0), out=second)


WEAKENED: dict[str, Generator] = {
    **{f"Philox with {rounds} rounds": philox(rounds) for rounds in range(3, 8)},
    "Draws of 16 bits": _short_draws(16),
    "Draws of 24 bits": _short_draws(24),
    "The element's index wraps at 32 bits": _moved(lambda key, start: (key, start % 2**32)),
    "The block's index wraps at 32 bits": _moved(lambda key, start: (key, start % 2**35)),
    "The offset is ignored": _moved(lambda key, start: (Key(key.seed), start)),
    "The offset is added to the block's index": _moved(lambda key, start: (Key(key.seed), start + 2 * key.offset)),
    "The seed's high half is ignored": _moved(lambda key, start: (Key(key.seed % 2**32, key.offset), start)),
    "Exactly half of a mask is kept at p = 0.5": _balanced,
}
