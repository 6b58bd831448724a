"""Sends the dropout of unchanged models through our kernels: in eager code, in compiled code, and in LoRA layers."""

import threading
import warnings
from types import ModuleType

import torch

from c2dropout import _torch
from c2dropout.acceleration import activation, attention, blocks_only, compiled, dropout, lora, report
from c2dropout.acceleration.report import Report
from c2dropout.acceleration.setting import remember, setting
from c2dropout.functional.keys import blocks, checkpoints

_lock = threading.Lock()
_handles: set["Acceleration"] = set()
_installed: dict[ModuleType, torch.library.Library] = {}
"""By the module whose overrides it holds."""


def _install(*homes: ModuleType) -> None:
    _tell_tracers()  # If that cannot be done, nothing has changed yet.
    for home in (each for each in homes if each not in _installed):
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():  # Torch has kernels of its own at some of the keys, which ours call.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, key, kernel in list(home.overrides()):
                library.impl(name, kernel, key, with_keyset=True)
        _installed[home] = library
    _tell_tracers()


def _tell_tracers() -> None:
    for name in (*dropout.OPERATORS, attention.OPERATOR, *blocks_only.OPERATORS):
        _torch.forget_kernels(name)


def _install_for_blocks() -> None:
    with _lock:
        if _handles:
            _install(blocks_only)


blocks.at_first_use.append(_install_for_blocks)


class Acceleration:
    """What `accelerate` returns. Dropping it changes nothing."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._layers = lora.Layers(model)
        self._undoers = [] if model is None else activation.serve(model)
        self._first = report.totals()
        self._last: report.Totals | None = None

    def remove(self) -> None:
        """Undoes the call that returned this. Torch's own dropout is back once every call has been undone."""
        with _lock:
            if self not in _handles:
                return
            _handles.remove(self)
            self._last = report.totals()
            self._layers.release()
            for undo in self._undoers:
                undo()
            if not _handles:
                setting.is_on = False
                _installed.clear()  # A library takes its kernels with it.
                _torch.operators_of_functional().pop("dropout", None)
                _tell_tracers()

    def report(self) -> Report:
        """Prints what has become of the process's dropout between `accelerate` and now, or `remove`.

        Returns:
            The same as a dict. "taken" has the number of calls by operation, and "left" has those left to torch, by
            operation and then by reason. "layers_left" has the reason for each LoRA layer that runs as it is.
            "bytes_not_saved" is what torch would have saved for backward in all those calls, less what we did.
        """
        found = report.between(self._first, report.totals() if self._last is None else self._last, self._layers.left())
        print(report.as_text(found))
        return found


def accelerate(model: torch.nn.Module | None = None) -> Acceleration:
    """Makes torch's dropout, in every form and in the whole process, run on our kernels where they are faster.

    That includes compiled code and the calls inside nn.LSTM, and attention with dropout is replaced as a whole.
    Exporters still record torch's operators. Call it, and `remove`, between steps and while no other thread runs
    dropout. A checkpoint that is recomputed after the change raises, which is why this is not a context manager.

    Args:
        model: Its LoRA layers from PEFT then keep no dropped copy of their input for backward, and in its
            feed-forward blocks an activation shares a pass with the dropout after it.

    Returns:
        A handle, whose `report` says what was taken, and whose `remove` undoes the call.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    with _lock:
        operators, shortcut = _torch.operators_of_functional(), dropout.shortcut()
        compiled.install()
        _torch.stop_caching_frames()
        checkpoints.carry(remember)
        _install(dropout, attention, *([blocks_only] if blocks.has_been_used() else []))
        operators["dropout"] = shortcut
        setting.is_on = True
        _handles.add(handle := Acceleration(model))
    return handle
