"""The activations of the fused forms, from torch's own operators."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from c2dropout._torch import aten

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda v: v,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
    "silu": functional.silu,
}


def activate(activation: str | None, v: Tensor) -> Tensor:
    return _FUNCTIONS[activation](v)


def times_slope(activation: str, v: Tensor, grad: Tensor) -> Tensor:
    """For a gated activation. It is differentiable."""
    if activation == "silu":
        gate = v.sigmoid()
        return grad * gate * (1 + v * (1 - gate))
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return aten.gelu_backward(grad, v, approximate=approximate)  # type: ignore[no-any-return]
