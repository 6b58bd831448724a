"""What TorchScript compiles in the place of each function, since it has no keyword-only arguments and no Key."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def twin(scriptable: Callable[..., Any]) -> Callable[[_Function], _Function]:
    def mark(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: scriptable  # type: ignore[attr-defined]
        return function

    return mark


def _run(input: Tensor, p: float, training: bool, inplace: bool, axes: list[int], alpha: bool) -> Tensor:
    if not (p >= 0 and p <= 1):
        raise ValueError(f"p must be between 0 and 1, got {p}")
    if not training or p == 0:
        return input
    new_key: list[int] = []
    y: Tensor = torch.ops.c2dropout.dropout_forward(input, p, axes, alpha, True, new_key, input.new_empty([0]))[0]
    return input.copy_(y) if inplace else y


def _by_channel(input: Tensor, p: float, training: bool, inplace: bool, leading: int, alpha: bool) -> Tensor:
    if training and p != 0 and input.dim() < leading:
        raise RuntimeError(f"the input must have an axis of channels, got shape {input.shape}")
    return _run(input, p, training, inplace, list(range(leading, input.dim())), alpha)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    axes: list[int] | None = None,
    always: bool = False,
) -> Tensor:
    shared: list[int] = []
    if axes is not None:
        shared = axes
    return _run(input, p, training or always, inplace, shared, False)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, always: bool = False
) -> Tensor:
    if input.dim() not in [2, 3]:
        raise RuntimeError(f"dropout1d: the input must be (N, C, L) or (C, L), got shape {input.shape}")
    return _run(input, p, training or always, inplace, [-1], False)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, always: bool = False
) -> Tensor:
    return _by_channel(input, p, training or always, inplace, 2, False)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, always: bool = False
) -> Tensor:
    return _by_channel(input, p, training or always, inplace, 2 if input.dim() == 5 else 1, False)


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False, always: bool = False
) -> Tensor:
    return _run(input, p, training or always, inplace, list(range(0)), True)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False, always: bool = False
) -> Tensor:
    return _by_channel(input, p, training or always, inplace, 2, True)


def fused_dropout(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    always: bool = False,
) -> Tensor:
    records = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
    if inplace and records and activation is not None and activation != "relu":
        raise ValueError(f"fused_dropout: the gradient of {activation} needs the input, so it cannot work in place")
    if isinstance(p, Tensor):  # Each branch compiles to another overload.
        y: Tensor = torch.ops.c2dropout.fused_dropout(input, p, training or always, bias, activation, residual)
    else:
        y = torch.ops.c2dropout.fused_dropout(input, p, training or always, bias, activation, residual)
    return input.copy_(y) if inplace else y


def default_eps(norm: str, input: Tensor, residual: Tensor | None) -> float:
    """That of torch.nn.LayerNorm or RMSNorm. The second is the machine epsilon of the type that it computes in."""
    if norm != "rms":
        return 1e-5
    is_double = input.dtype == torch.float64 or (residual is not None and residual.dtype == torch.float64)
    return 2.0**-52 if is_double else 2.0**-23


def dropout_add_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float | Tensor = 0.5,
    training: bool = True,
    norm: str = "layer",
    eps: float | None = None,
    always: bool = False,
) -> tuple[Tensor, Tensor]:
    if eps is None:
        eps = default_eps(norm, input, residual)
    if isinstance(p, Tensor):
        y, total = torch.ops.c2dropout.dropout_add_norm(input, residual, weight, bias, p, training or always, norm, eps)
    else:
        y, total = torch.ops.c2dropout.dropout_add_norm(input, residual, weight, bias, p, training or always, norm, eps)
    return y, total


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p == 0:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    output: Tensor = torch.ops.c2dropout.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    return output
