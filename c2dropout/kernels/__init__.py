"""Dropout on tensors. Internal: it knows neither autograd nor protobuf, and its names may change."""

import importlib.util

if importlib.util.find_spec(f"{__name__}._native") is None:
    raise ImportError(
        f"c2dropout's compiled kernels for this Python are not in {__path__[0]}. If that is a clone, run Python from "
        "another folder so that it finds the installed package, or build in place with `pip install -e .`"
    )

from c2dropout.kernels.dropout import apply, backend_for, bits_for, draw, run
from c2dropout.kernels.key import Key
from c2dropout.kernels.packing import empty_bits, pack, unpack
from c2dropout.kernels.rules import rule_for
from c2dropout.kernels.steps import draw_steps

__all__ = [
    "Key", "apply", "backend_for", "bits_for", "draw", "draw_steps", "empty_bits", "pack", "rule_for", "run", "unpack",
]  # fmt: skip
