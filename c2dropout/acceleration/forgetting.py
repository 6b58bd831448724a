"""ReLU, dropout and a linear layer in a row: the layer gives up its dropped copy, and makes it again in backward.

The ReLU keeps the dropout's input anyway. An override of the linear layer would add to the time of every one, so the
layer is found afterwards, in the graph behind the input of the next dropout.

A write through `.data` between the two leaves no trace, and would make the gradient wrong. So this is only for layers
that torch's or Hugging Face's own code calls.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration import report
from c2dropout.functional.routing import drop_again

_PRODUCTS = {"AddmmBackward0": (1, "mat1"), "MmBackward0": (0, "self")}
"""Which of a node's edges leads to the layer's input, and the name under which it has saved that."""
_FARTHEST = 3
_LIBRARIES = "torch.nn.modules", "transformers.models"
_CHANGED = "the result of a ReLU is needed for a gradient, but has been modified by an inplace operation"

Parents = weakref.WeakValueDictionary[int, torch.nn.Module]
served: dict[object, Parents] = {}
"""For each handle with a model, the result of `parents_in`."""


class _Thread(threading.local):
    latest: "weakref.ref[Any] | None" = None
    """The node of the last dropout, if a ReLU came before it."""


_thread = _Thread()


def parents_in(model: torch.nn.Module) -> Parents:
    """By the identity of a linear layer's weight, the module that calls the layer."""
    found = Parents()
    for parent in (each for each in model.modules() if _home_of_forward(each).startswith(_LIBRARIES)):
        children = list(parent.children())
        for before, child in zip([None, *children], children, strict=False):
            is_next = not isinstance(parent, torch.nn.Sequential) or type(before) is torch.nn.Dropout
            if type(child) is torch.nn.Linear and is_next:
                found[id(child.weight)] = parent
    return found


def _home_of_forward(module: torch.nn.Module) -> str:
    """A scripted module's class has no such function."""
    return str(getattr(getattr(type(module), "forward", None), "__module__", ""))


def notice(x: Tensor, y: Tensor) -> None:
    """Is told of the input and the result of each plain dropout that we take in eager code."""
    if not served:
        return
    source = x.grad_fn
    if _thread.latest is not None and (node := _thread.latest()) is not None:
        _forget_result_of(node, _product_behind(source))
    follows_relu = type(source).__name__ == "ReluBackward0" and type(x) is Tensor and x.is_contiguous()
    _thread.latest = weakref.ref(y.grad_fn) if follows_relu and hasattr(y.grad_fn, "recipe") else None


def _product_behind(node: Any) -> Any:
    for _ in range(_FARTHEST):
        if node is None or type(node).__name__ in _PRODUCTS or not (edges := node.next_functions):
            break
        node = edges[0][0]
    return node


def _is_served(product: Any) -> bool:
    node = _product_behind(product.next_functions[-1][0])  # Past the weight's transpose, and autocast's conversion.
    weight = getattr(node, "variable", None)
    for parents in served.values():
        if (parent := parents.get(id(weight))) is not None:
            children = list(parent.children())
            layers = [each for each in children if type(each) is torch.nn.Linear]
            is_there = any(getattr(each, "weight", None) is weight for each in layers)
            return is_there and "forward" not in vars(parent) and not any(map(_torch.has_hooks, children))
    return False


def _forget_result_of(dropout: Any, product: Any) -> None:
    if type(product).__name__ not in _PRODUCTS:
        return
    edge, name = _PRODUCTS[type(product).__name__]
    source = product.next_functions[edge][0]
    source = source.next_functions[0][0] if type(source).__name__ == "ViewBackward0" else source
    if source is not dropout or not _is_served(product):
        return
    dropped, x = _torch.saved_in(product, name), _torch.saved_in(dropout.next_functions[0][0], "result")
    if dropped is None or x is None or _torch.version_of(dropped) != 0:
        return
    again = functools.partial(_again, dropout.recipe, dropped.shape, _torch.version_of(x))
    _torch.replace_saved(product, name, x, again)
    report.count_bytes(dropped.nbytes)


@_torch.never_compiled_alone
def _again(recipe: Any, shape: torch.Size, version: int | None, x: Tensor) -> Tensor:
    if _torch.version_of(x) != version:
        raise RuntimeError(_CHANGED)
    gradient, rule, key, _ = recipe
    return drop_again(x, rule.ratio, key, gradient.shard).view(shape)
