"""The kernels of a net's layers that have no dropout in them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels.backends import backend_for
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.variants import Variant
from c2dropout.kernels.memory import allocate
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
    return allocate(shape, like.dtype, like.device)


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel could take each one's memory as it is."""
    for each in tensors:  # noqa: SIM110, since a generator takes twice as long.
        if each is not None and (not each.is_contiguous() or each.is_neg()):
            return False
    return True


def native_backend(tensor: Tensor) -> CpuBackend | CudaBackend | None:
    """The back end with kernels for values like these, which on the CPU means float32. None leaves them to ATen."""
    if not tensor.numel() or tensor.is_meta or (tensor.is_cpu and tensor.dtype is not torch.float32):
        return None
    backend = backend_for(tensor.device)
    return backend if isinstance(backend, CpuBackend | CudaBackend) else None
