"""Every private name of torch that this package uses. Each has a test."""

from collections.abc import Callable

import torch
from torch import Tensor


def current_raw_stream(device_index: int) -> int:
    """The handle of torch's current CUDA stream. The public way builds a Stream, which costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def packed_linear(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor] | None:
    """x -> x @ weight.T for `rows` float32 rows, with the weights laid out for MKL once. None if MKL cannot serve."""
    fits = weight.is_cpu and weight.dtype is torch.float32 and weight.dim() == 2 and weight.numel() and rows > 0
    if not (fits and torch.backends.mkl.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")):
        return None
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
    return lambda x: torch.ops.mkl._mkl_linear.default(x, packed, weight, None, rows)
