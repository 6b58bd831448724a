"""ReLU, dropout and a linear layer in a row: the layer gives up its dropped copy, and makes it again in backward.

The ReLU keeps the dropout's input anyway. An override of the linear layer would add to the time of every one, so the
layer is found afterwards, in the graph behind the input of the next dropout.
"""

import threading
import weakref
from typing import Any

from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration import report
from c2dropout.functional.routing import drop_again

_PRODUCTS = {"AddmmBackward0": (1, "mat1"), "MmBackward0": (0, "self")}
"""Which of a node's edges leads to the layer's input, and the name under which it has saved that."""
_FARTHEST = 3


class _Thread(threading.local):
    latest: "weakref.ref[Any] | None" = None
    """The node of the last dropout, if a ReLU came before it."""


_thread = _Thread()


def notice(x: Tensor, y: Tensor) -> None:
    """Is told of the input and the result of each plain dropout that we take in eager code."""
    if _thread.latest is not None and (node := _thread.latest()) is not None:
        _forget_result_of(node, x.grad_fn)
    follows_relu = type(x.grad_fn).__name__ == "ReluBackward0" and type(x) is Tensor and x.is_contiguous()
    _thread.latest = weakref.ref(y.grad_fn) if follows_relu and hasattr(y.grad_fn, "recipe") else None


def _forget_result_of(dropout: Any, node: Any) -> None:
    for _ in range(_FARTHEST):
        if node is None or type(node).__name__ in _PRODUCTS or not node.next_functions:
            break
        node = node.next_functions[0][0]
    if type(node).__name__ not in _PRODUCTS:
        return
    edge, name = _PRODUCTS[type(node).__name__]
    source = node.next_functions[edge][0]
    if dropout is not (source.next_functions[0][0] if type(source).__name__ == "ViewBackward0" else source):
        return
    dropped, x = _torch.saved_in(node, name), _torch.saved_in(dropout.next_functions[0][0], "result")
    if dropped is None or x is None or _torch.version_of(dropped) != 0:
        return
    (gradient, rule, key, _), shape, version = dropout.recipe, dropped.shape, _torch.version_of(x)

    @_torch.never_compiled_alone
    def again(x: Tensor) -> Tensor:
        if _torch.version_of(x) != version:
            raise RuntimeError(
                "the result of a ReLU is needed for a gradient, but was modified by an inplace operation"
            )
        return drop_again(x, rule.ratio, key, gradient.shard).view(shape)

    _torch.replace_saved(node, name, x, again)
    report.count_bytes(dropped.nbytes)
