"""Dropout on tensors. Internal: it knows neither autograd nor protobuf, and its names may change."""

from c2dropout.kernels.dropout import apply, backend_for, draw, draw_steps
from c2dropout.kernels.packing import empty_bits, pack, unpack
from c2dropout.kernels.stream import Key

__all__ = ["Key", "apply", "backend_for", "draw", "draw_steps", "empty_bits", "pack", "unpack"]
