"""Operators that have no public function, and the dispatcher's caches."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from c2dropout._torch.missing import private

aten: Any = torch.ops.aten
"""For gradients, and for forms that write into a given tensor. Torch keeps these stable, for saved models."""


@private(
    "torch.ops.mkl._mkl_linear", "torch.ops.mkl._mkl_reorder_linear_weight", feature="LSTMs", otherwise=lambda *_: None
)
def packed_linear(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor] | None:
    """x -> x @ weight.T for `rows` float32 rows, with the weights laid out for MKL once. None if MKL cannot serve."""
    fits = weight.is_cpu and weight.dtype is torch.float32 and weight.dim() == 2 and weight.numel() and rows > 0
    if not (fits and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return None
    linear, packed = torch.ops.mkl._mkl_linear.default, torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
    return lambda x: linear(x, packed, weight, None, rows)


def onednn_is_on() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


@private("torch.ops.mkldnn._linear_pointwise", feature="wide LSTMs", otherwise=torch.nn.functional.linear)
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for float32 matrices on the CPU, through oneDNN. Torch's own products go through MKL."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], ""))


@private("torch._ops.OpOverload._dispatch_cache", feature="accelerate()")
def forget_kernels(name: str) -> None:
    """Must follow any change to an ATen operator's kernels. Tracers remember which they chose, and crash if it goes."""
    getattr(aten, name).default._dispatch_cache.clear()
