"""Packed masks: element i is bit i % 8 of byte i // 8, and 1 means kept."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FEWEST_SAVED_BYTES = 2
"""Tracers treat sizes 0 and 1 apart, so saving a smaller mask for autograd would split a dynamic batch size at 8."""


def packed_size(count: int) -> int:
    return (count + 7) // 8


def padded_size(count: int) -> int:
    """The size in whole 32-bit words, which is what cuDNN reads and writes."""
    return (count + 31) // 32 * 4


def bytes_of_bits(queries: int, keys: int, is_triangle: bool) -> int:
    """Of one head's mask in attention, in squares of 32 by 32. A triangle has none above the diagonal."""
    rows, columns = (queries + 31) // 32, (keys + 31) // 32
    if not is_triangle:
        return 128 * rows * columns
    seen: int = smaller(rows, columns)
    return 64 * seen * (2 * rows - seen + 1)


def smaller(first: Any, second: Any) -> Any:
    """Of two sizes, without comparing symbolic ones. The compiler of torch 2.11 cannot trace `sym_min` of two ints."""
    return min(first, second) if torch.compiler.is_dynamo_compiling() else torch.sym_min(first, second)


def empty_bits(count: int, device: torch.device) -> Tensor:
    """Room for a mask, with storage of the padded size."""
    padded = torch.empty(padded_size(count), dtype=torch.uint8, device=device)
    return padded if padded_size(count) == packed_size(count) else padded[: packed_size(count)]


def pack(mask: Tensor) -> Tensor:
    """The bits of a bool tensor, in row-major order."""
    bits = empty_bits(mask.numel(), mask.device)
    padded = torch.nn.functional.pad(mask.reshape(-1).to(torch.uint8), (0, -mask.numel() % 8))
    return torch.sum(padded.view(-1, 8) << _positions(mask.device), 1, dtype=torch.uint8, out=bits)


def unpack(bits: Tensor, shape: Sequence[int]) -> Tensor:
    spread = (bits.unsqueeze(1) >> _positions(bits.device)).bitwise_and_(1)
    return spread.view(torch.bool).view(-1)[: math.prod(shape)].view(tuple(shape))


def _positions(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
