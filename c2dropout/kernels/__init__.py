"""Dropout on tensors. Internal: it knows neither autograd nor protobuf, and its names may change."""

from c2dropout.kernels.dropout import apply, backend_for, bits_for, draw, run
from c2dropout.kernels.key import Key
from c2dropout.kernels.packing import empty_bits, pack, unpack
from c2dropout.kernels.rules import rule_for
from c2dropout.kernels.steps import draw_steps

__all__ = [
    "Key", "apply", "backend_for", "bits_for", "draw", "draw_steps", "empty_bits", "pack", "rule_for", "run", "unpack",
]  # fmt: skip
