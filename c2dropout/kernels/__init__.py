"""Dropout on tensors, knowing neither autograd nor protobuf. It is internal, so its names may change.

dropout.py, fused.py and norm.py check a call and plan it, plans.py keeps and runs the plans, and `backends` chooses
the kernels.
"""

import importlib.util

if importlib.util.find_spec(f"{__name__}._native") is None:
    raise ImportError(
        f"c2dropout's compiled kernels for this Python are not in {__path__[0]}. If that is a clone, run Python from "
        "another folder so that it finds the installed package, or build in place with `pip install -e .`"
    )

from c2dropout.kernels.backends import backend_for
from c2dropout.kernels.dropout import apply, bind, draw, draw_steps, run
from c2dropout.kernels.mask.key import Key
from c2dropout.kernels.mask.packing import empty_bits, pack, unpack
from c2dropout.kernels.mask.rules import rule_for

__all__ = [
    "Key",
    "apply",
    "backend_for",
    "bind",
    "draw",
    "draw_steps",
    "empty_bits",
    "pack",
    "rule_for",
    "run",
    "unpack",
]
