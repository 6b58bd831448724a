"""Fails a test in which an operator keeps its steps, but has done work outside them that later runs would miss."""

import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from c2dropout import core
from c2dropout.core.runtime.prepared import Prepared

_READING = {
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
}
_MAKING = {"empty", "tensor"}


def _storages(*values):
    return {each.untyped_storage()._cdata for each in tree_leaves(values) if isinstance(each, torch.Tensor)}


class Calls(TorchFunctionMode):
    """Lists the calls into torch: those that read or write values, and the others."""

    def __init__(self):
        super().__init__()
        self.working, self.idle = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        writes = writes or {"out", "grad_input"} & set(kwargs or ())
        computes = name not in _MAKING and not _storages(result) <= _storages(args)
        (self.working if writes or computes or name in _READING else self.idle).append(name)
        return result


def audit(monkeypatch):
    steps_for, keep, read, last = Prepared.steps_for, Prepared.keep, core.Operator.read, threading.local()

    def watched(self, inputs):
        with Calls() as last.calls:
            return steps_for(self, inputs)

    def declared(self, tensor):
        working = getattr(last, "calls", Calls()).working
        count, values = len(working), read(self, tensor)
        del working[count:]
        return values

    def checked(self, *arguments):
        assert not last.calls.working, f"{last.calls.working} would run only once"
        keep(self, *arguments)

    monkeypatch.setattr(Prepared, "steps_for", watched)
    monkeypatch.setattr(Prepared, "keep", checked)
    monkeypatch.setattr(core.Operator, "read", declared)
