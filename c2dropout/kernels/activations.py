"""The activations of the fused forms, from torch's own operators."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from c2dropout._torch import aten


def _silu_gradient(grad: Tensor, v: Tensor) -> Tensor:
    gate = v.sigmoid()
    return grad * gate * (1 + v * (1 - gate))


_GATED: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "gelu": (functional.gelu, lambda grad, v: aten.gelu_backward(grad, v, approximate="none")),
    "gelu_tanh": (
        lambda v: functional.gelu(v, approximate="tanh"),
        lambda grad, v: aten.gelu_backward(grad, v, approximate="tanh"),
    ),
    "silu": (functional.silu, _silu_gradient),
}
"""Each one's function, and its gradient, which must be differentiable too."""


def activate(activation: str | None, v: Tensor) -> Tensor:
    return v if activation is None else torch.relu(v) if activation == "relu" else _GATED[activation][0](v)


def times_slope(activation: str, v: Tensor, grad: Tensor) -> Tensor:
    return _GATED[activation][1](grad, v)
