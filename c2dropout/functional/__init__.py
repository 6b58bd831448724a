"""Dropout for PyTorch, as functions. Any other name is torch.nn.functional's, so this module can stand in for it."""

from typing import Any

import torch.nn.functional

from c2dropout.functional.forms import (
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
    keep_mask,
)
from c2dropout.functional.fused import dropout_add_norm, fused_dropout

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add_norm",
    "feature_alpha_dropout",
    "fused_dropout",
    "keep_mask",
]

for _name in __all__:  # A pickle names a function's module, and only this one is public.
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(torch.nn.functional, name):
        raise AttributeError(f"neither {__name__} nor torch.nn.functional has an attribute {name!r}")
    return getattr(torch.nn.functional, name)
