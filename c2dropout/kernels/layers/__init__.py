"""The kernels of a net's layers that have no dropout in them."""

import torch
from torch import Tensor

from c2dropout.kernels.backends import backend_for
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.backends.cuda import CudaBackend


def native_backend(tensor: Tensor) -> CpuBackend | CudaBackend | None:
    """The back end with kernels for values like these, which on the CPU means float32. None leaves them to ATen."""
    if not tensor.numel() or tensor.is_meta or (tensor.is_cpu and tensor.dtype is not torch.float32):
        return None
    backend = backend_for(tensor.device)
    return backend if isinstance(backend, CpuBackend | CudaBackend) else None
