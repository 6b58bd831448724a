"""Sends the dropout of unchanged models through our kernels, by overriding torch's operators."""

import threading

import torch

from c2dropout import _torch
from c2dropout.acceleration import attention, dropout


def _install() -> torch.library.Library:
    _tell_tracers()  # If that cannot be done, nothing has changed yet.
    library = torch.library.Library("aten", "IMPL")
    for name, key, kernel in [*dropout.overrides(), *attention.overrides()]:
        library.impl(name, kernel, key, with_keyset=True)
    _tell_tracers()
    return library


def _tell_tracers() -> None:
    for name in (*dropout.OPERATORS, attention.OPERATOR):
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

    That includes the calls inside nn.LSTM, and attention with dropout is replaced as a whole. Tracers record torch's
    operators, and torch.func and tensors that we have no kernel for stay with torch.

    Call it, and `remove`, between steps and while no other thread runs dropout: a checkpoint that is recomputed after
    the change gets another mask. For that reason it is not a context manager. It returns a handle, whose `remove`
    undoes it.
    """
    with _lock:
        if not _installed:
            _installed.append(_install())
        _handles.add(handle := Acceleration())
    return handle
