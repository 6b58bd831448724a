"""Overrides for torch's forms of dropout."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration.tensors import takes
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.functional.routing import route
from c2dropout.kernels.operands import DTYPES


class _Form(NamedTuple):
    by_channel: bool
    alpha: bool
    smallest_on_cpu: int
    """With fewer elements torch is faster, since reaching our kernels from the dispatcher takes host time."""
    smallest_on_cuda: int


FORMS = {
    "dropout": _Form(False, False, 1 << 12, 1 << 22),
    "alpha_dropout": _Form(False, True, 1 << 12, 1 << 22),
    "feature_dropout": _Form(True, False, 1 << 21, 1 << 24),
    "feature_alpha_dropout": _Form(True, True, 1 << 21, 1 << 23),
}
OPERATORS = [stem + ending for stem in FORMS for ending in ("", "_")]


def overrides() -> Iterator[tuple[str, str, Callable[..., Tensor]]]:
    """Operators, dispatch keys and kernels."""
    for name in OPERATORS:
        # Inference mode skips the autograd key. That key is an alias, so that torch.compile's own decomposition,
        # which is registered for it in Python, still comes first in traced code.
        for key in ("CPU", "CUDA", "Autograd"):
            yield name, key, _override(name)
        # There a DTensor would take the call apart before it reached a device's key.
        yield name, "Python", _override(name, only_dtensors=True)


def _override(name: str, only_dtensors: bool = False) -> Callable[..., Tensor]:
    by_channel, alpha, smallest_on_cpu, smallest_on_cuda = FORMS[name.rstrip("_")]
    # The CPU's is a composite kernel, which serves every device.
    original = torch.library.get_kernel(f"aten::{name}", "Python" if only_dtensors else "CPU")

    def ours(x: Tensor, p: float) -> Tensor:
        axes = tuple(range(2, x.dim())) if by_channel else ()
        return route(name, x, p, True, name.endswith("_"), axes, alpha, None, None, "auto")

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Any, p: float, train: bool) -> Tensor:
        local = type(x) is Tensor or type(x) is torch.nn.Parameter or _torch.is_in_flight(x)
        drops = train and 0 < p < 1 and x.dtype in DTYPES
        if drops and local and not only_dtensors and x.numel() >= (smallest_on_cuda if x.is_cuda else smallest_on_cpu):
            if takes(x) and (not by_channel or x.dim() >= 2):
                return ours(x, p)
        elif drops and is_dtensor(x) and takes(x.to_local()) and (not by_channel or x.dim() >= 2):
            return ours(x, p)  # At any size: torch's own masks depend on how the tensor is split.
        return original.call_boxed(dispatch_keys, x, p, train)  # type: ignore[no-any-return]

    return kernel
