"""Sends the dropout of unchanged models through our kernels, by overriding torch's operators."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout import _torch, kernels
from c2dropout.functional import eager
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.functional.routing import route
from c2dropout.kernels import _native
from c2dropout.kernels.backends.portable import PortableBackend
from c2dropout.kernels.operands import DTYPES


class _Form(NamedTuple):
    by_channel: bool
    alpha: bool
    smallest_on_cpu: int
    """With fewer elements torch is faster, since reaching our kernels from the dispatcher takes host time."""
    smallest_on_cuda: int


_FORMS = {
    "dropout": _Form(False, False, 1 << 12, 1 << 22),
    "alpha_dropout": _Form(False, True, 1 << 12, 1 << 22),
    "feature_dropout": _Form(True, False, 1 << 21, 1 << 24),
    "feature_alpha_dropout": _Form(True, True, 1 << 21, 1 << 23),
}
_OPERATORS = [stem + ending for stem in _FORMS for ending in ("", "_")]


def _takes(x: Tensor) -> bool:
    # A dispatch mode that only watches still gets our masks: a checkpoint may be recomputed outside it.
    if eager.is_watched() and (_torch.is_transforming() or _torch.is_recorded()):
        return False
    fits = x.dtype in DTYPES and ((_native.is_plain(x) and not x.is_neg()) or _torch.is_in_flight(x))
    return fits and (x.is_cpu or (x.is_cuda and not isinstance(kernels.backend_for(x.device), PortableBackend)))


def _override(name: str, only_dtensors: bool = False) -> Callable[..., Tensor]:
    by_channel, alpha, smallest_on_cpu, smallest_on_cuda = _FORMS[name.rstrip("_")]
    # The CPU's is a composite kernel, which serves every device.
    original = torch.library.get_kernel(f"aten::{name}", "Python" if only_dtensors else "CPU")

    def ours(x: Tensor, p: float) -> Tensor:
        axes = tuple(range(2, x.dim())) if by_channel else ()
        return route(name, x, p, True, name.endswith("_"), axes, alpha, None, None, "auto")

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Any, p: float, train: bool) -> Tensor:
        local = type(x) is Tensor or type(x) is torch.nn.Parameter or _torch.is_in_flight(x)
        drops = train and 0 < p < 1
        if drops and local and not only_dtensors and x.numel() >= (smallest_on_cuda if x.is_cuda else smallest_on_cpu):
            if _takes(x) and (not by_channel or x.dim() >= 2):
                return ours(x, p)
        elif drops and is_dtensor(x) and _takes(x.to_local()) and (not by_channel or x.dim() >= 2):
            return ours(x, p)  # At any size: torch's own masks depend on how the tensor is split.
        return original.call_boxed(dispatch_keys, x, p, train)  # type: ignore[no-any-return]

    return kernel


def _install() -> torch.library.Library:
    _tell_tracers()  # If that cannot be done, nothing has changed yet.
    library = torch.library.Library("aten", "IMPL")
    for name in _OPERATORS:
        kernel = _override(name)
        # Inference mode skips the autograd key. That key is an alias, so that torch.compile's own decomposition,
        # which is registered for it in Python, still comes first in traced code.
        for key in ("CPU", "CUDA", "Autograd"):
            library.impl(name, kernel, key, with_keyset=True)
        # There a DTensor would take the call apart before it reached a device's key.
        library.impl(name, _override(name, only_dtensors=True), "Python", with_keyset=True)
    _tell_tracers()
    return library


def _tell_tracers() -> None:
    for name in _OPERATORS:
        _torch.forget_kernels(name)


_lock = threading.Lock()
_handles: set["Acceleration"] = set()
_installed: list[torch.library.Library] = []


class Acceleration:
    """What `accelerate` returns. Dropping it changes nothing."""

    def remove(self) -> None:
        """Undoes the call that returned this. Torch's own dropout is back once every call has been undone."""
        with _lock:
            _handles.discard(self)
            if not _handles and _installed:
                _installed.clear()  # A library takes its kernels with it.
                _tell_tracers()


def accelerate() -> Acceleration:
    """Makes torch's dropout, in every form and in the whole process, run on our kernels where they are faster.

    That includes the calls inside attention and nn.LSTM. Tracers record torch's operators, and torch.func and
    tensors that we have no kernel for stay with torch.

    Call it, and `remove`, between steps and while no other thread runs dropout: a checkpoint that is recomputed after
    the change gets another mask. For that reason it is not a context manager. It returns a handle, whose `remove`
    undoes it.
    """
    with _lock:
        if not _installed:
            _installed.append(_install())
        _handles.add(handle := Acceleration())
    return handle
