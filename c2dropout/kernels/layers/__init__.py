"""The kernels of a net's layers that have no dropout in them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels.backends import backend_for
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.variants import Variant
from c2dropout.kernels.plans import Plan


def launch(
    plan: Plan, kernel: str, variant: Variant, size: int, fields: Mapping[str, Any], cost: int | None = None
) -> None:
    """Adds the CPU's `kernel` or the GPU's `variant`, whichever the plan's back end has."""
    if isinstance(plan.backend, CpuBackend):
        plan.backend.launch(plan, kernel, fields, cost)
    else:
        plan.backend.launcher.launch(plan, variant, size, fields)


def scratch(like: Tensor, *shape: int) -> Tensor:
    """New memory of that tensor's type, which later runs may write whether or not they are in inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel could take each one's memory as it is."""
    return all(each is None or (each.is_contiguous() and not each.is_neg()) for each in tensors)


def native_backend(tensor: Tensor) -> CpuBackend | CudaBackend | None:
    """The back end with kernels for values like these, which on the CPU means float32. None leaves them to ATen."""
    if not tensor.numel() or tensor.is_meta or (tensor.is_cpu and tensor.dtype is not torch.float32):
        return None
    backend = backend_for(tensor.device)
    return backend if isinstance(backend, CpuBackend | CudaBackend) else None
