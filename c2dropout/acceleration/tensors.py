"""Which tensors an override may take from torch.

The answer never depends on whether gradients are on, on who is watching, on whether the code is compiled, or on what
`sdpa_kernel` has chosen. Each of those can differ between a checkpoint's forward pass and its recomputation, which must
get the same mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch, kernels
from c2dropout.functional import arguments, eager
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.kernels.backends.portable import PortableBackend
from c2dropout.kernels.operands import DTYPES


def is_for_tracer(x: Tensor) -> bool:
    """Whether a tracer has reached an override, and is to see torch's operator. Compiled code has its own way in."""
    return _torch.is_fake(x) or (eager.is_watched() and _torch.is_recorded())


def before_transforms(name: str, override: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An operator's kernel for torch.func. A recomputation under it must do and save what its forward pass did."""

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, *given: Any, **options: Any) -> Any:
        is_plain = all(torch.func.debug_unwrap(each) is each for each in given if isinstance(each, Tensor))
        if not (is_plain and _torch.is_in_backward() and torch.is_grad_enabled()):
            return override(dispatch_keys, *given, **options)
        with _torch.outside_transforms():
            return getattr(_torch.aten, name)(*given, **options)

    return kernel


def obstacle(x: Tensor, is_keyed: bool, dtypes: tuple[torch.dtype, ...] = DTYPES) -> str | None:
    """Why `x` stays with torch, if it does. In a `keyed()` block that is only where we cannot give it our mask."""
    if is_dtensor(x):
        kind = None if x.dtype in dtypes else f"a {x.dtype} tensor"
    elif (kind := arguments.unsupported(x, dtypes)) is None and not is_keyed:
        is_plain = type(x) is Tensor or type(x) is torch.nn.Parameter or _torch.is_in_flight(x)
        kind = None if is_plain else f"a {type(x).__name__}"
    if kind is None and not (x.is_cpu or (x.is_cuda and (is_keyed or has_kernels(x.device)))):
        kind = f"a tensor on {x.device.type}"
    return kind and f"there is no kernel for {kind}"


def has_kernels(device: torch.device) -> bool:
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import constant

        return bool(constant(has_kernels, device))
    return device.type in ("cpu", "cuda") and not isinstance(kernels.backend_for(device), PortableBackend)
