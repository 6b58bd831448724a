"""What every call of a CPU kernel needs."""

from collections.abc import Callable
from typing import Any

import torch

from c2dropout.kernels import replay
from c2dropout.kernels.key import Key, seed_and_counter
from c2dropout.kernels.shards import Runs


def call(kernel: Callable[..., None], isa: int, *arguments: Any) -> None:
    replay.step(kernel, isa, replay.step(torch.get_num_threads), *arguments)


def draws_for(key: Key | None, runs: Runs) -> tuple[bool, int, int, Runs]:
    return (False, 0, 0, runs) if key is None else (True, *replay.step(seed_and_counter, key), runs)
