import contextlib

import pytest
import torch

import c2dropout
from c2dropout import Key, acceleration

KEY = Key(11).fold_in(2)


@contextlib.contextmanager
def accelerated(model=None, at_any_size=False):
    with pytest.MonkeyPatch.context() as patch:
        for name, form in acceleration.dropout.FORMS.items() if at_any_size else ():
            patch.setitem(acceleration.dropout.FORMS, name, form._replace(smallest_on_cpu=1, smallest_on_cuda=1))
        handle = c2dropout.accelerate(model)
        try:
            yield handle
        finally:
            handle.remove()


def count_ours(y):
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sum("C2Dropout" in node.name() for node in seen)


def large(device):
    """A number of elements that accelerate() takes."""
    return 2**22 if device == "cuda" else 2**12


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    assert found
    return found


@contextlib.contextmanager
def saved_storages():
    """The bytes of each storage that is saved for backward, by address."""

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    sizes = {}
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes
