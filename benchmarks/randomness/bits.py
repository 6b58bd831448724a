"""Counting in packed masks. They are rows of int64 words, and element i of a row is bit i % 64 of word i // 64."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_CACHED_WORDS = 2**16


def batches(rows: Tensor) -> Iterator[Tensor]:
    """On the CPU, so few rows at a time that intermediate results stay in the cache."""
    yield from rows.split(max(1, _CACHED_WORDS // rows.shape[1])) if rows.is_cpu else [rows]


def ones(rows: Tensor) -> Tensor:
    """The number of set bits in each row."""
    if rows.is_cpu and hasattr(np, "bitwise_count"):
        return torch.from_numpy(np.bitwise_count(rows.numpy().view(np.uint64)).sum(1, dtype=np.int64))
    return ones_by_arithmetic(rows)


def ones_by_arithmetic(rows: Tensor) -> Tensor:
    """Torch has no population count, so this adds neighbouring fields until each byte holds its own."""
    fields = rows - (rows >> 1 & 0x5555555555555555)
    fields = (fields & 0x3333333333333333) + (fields >> 2 & 0x3333333333333333)
    fields = (fields + (fields >> 4)) & 0x0F0F0F0F0F0F0F0F
    return (fields * 0x0101010101010101 >> 56).sum(1)


def window(rows: Tensor, first: int, words: int) -> Tensor:
    """So many words of each row, from element `first` on."""
    word, bit = divmod(first, 64)
    low = rows[:, word : word + words]
    if not bit:
        return low
    return (low >> bit).bitwise_and_(2 ** (64 - bit) - 1).bitwise_or_(rows[:, word + 1 : word + 1 + words] << 64 - bit)


def alternating(period: int, words: int, device: torch.device) -> Tensor:
    """One row of `period` set bits, then as many clear ones, and so on."""
    pattern = np.packbits(np.arange(64 * words) // period % 2 == 0, bitorder="little")
    return torch.from_numpy(pattern.view(np.int64)).to(device).unsqueeze(0)
