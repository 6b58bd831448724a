"""Packed masks: element i is bit i % 8 of byte i // 8, and 1 means kept."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FEWEST_SAVED_BYTES = 2
"""Tracers treat sizes 0 and 1 apart, so saving a smaller mask for autograd would split a dynamic batch size at 8."""


def packed_size(count: int) -> int:
    return (count + 7) // 8


def padded_size(count: int) -> int:
    """The size in whole 32-bit words, which is what cuDNN reads and writes."""
    return (count + 31) // 32 * 4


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
