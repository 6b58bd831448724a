"""Whether one of torch's modules must really be called, since a program has added to it or changed its code."""

from types import BuiltinFunctionType
from typing import Any

from torch import nn
from torch.nn import functional as F

from c2dropout import _torch

_FUNCTIONS: dict[Any, str] = {nn.Dropout: "dropout", nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu"}


def if_torchs(owner: Any, name: str) -> Any:
    """That function, or None if a program has replaced it. A wrapper may copy a name, but not the globals."""
    function = getattr(owner, name)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    is_in_torch = home.partition(".")[0] == "torch" and home == function.__module__
    is_unwrapped = is_in_torch or isinstance(function, BuiltinFunctionType)
    return function if is_unwrapped and function.__name__ == name else None


_TORCHS = {kind: (if_torchs(kind, "forward"), if_torchs(F, name)) for kind, name in _FUNCTIONS.items()}


def is_customised(module: nn.Module) -> bool:
    """For a plain dropout or activation."""
    method, function = _TORCHS[kind := type(module)]
    return kind.forward is not method or getattr(F, _FUNCTIONS[kind]) is not function or _torch.has_hooks(module)
