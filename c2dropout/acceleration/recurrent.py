"""Overrides for torch's recurrent layers, whose dropout is inside cuDNN's kernel. They act only inside `keyed()`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration import dropout, tensors
from c2dropout.functional.keys import blocks

OPERATORS = [f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]


def overrides() -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """At the keys that attention has, for the same reason."""
    for name in OPERATORS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            yield name, key, _override(name, torch.library.get_kernel(f"aten::{name}", key).call_boxed)
        yield name, "BackendSelect", _override(name, _torch.device_kernel(name))


def _override(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    function, is_packed = _torch.builtin(name.partition(".")[0]), name.endswith(".data")

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Tensor, *rest: Any) -> Any:
        states, weights, has_biases, layers, p, train, is_bidirectional, *order = rest[is_packed:]
        if not (train and layers > 1 and 0 < p < 1 and blocks.is_open()) or tensors.is_for_tracer(x):
            return original(dispatch_keys, x, *rest)
        rows, count, finals = 2 if is_bidirectional else 1, len(weights) // layers, []
        for layer in range(layers):
            own = slice(layer * rows, (layer + 1) * rows)
            state = states[own] if isinstance(states, Tensor) else [each[own] for each in states]
            options = weights[layer * count : (layer + 1) * count], has_biases, 1, 0.0, train, is_bidirectional, *order
            x = _dropped(x, p, order == [False]) if layer else x
            with warnings.catch_warnings():  # One layer's weights are no block of their own, so cuDNN copies them.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
                x, *final = function(x, *rest[:is_packed], state, *options)
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))

    return kernel


def _dropped(x: Tensor, p: float, is_time_first: bool) -> Tensor:
    """With the samples first, so that a part of a batch gets its part of the mask."""
    if is_time_first:
        return _dropped(x.transpose(0, 1), p, False).transpose(0, 1)
    y = dropout.take("dropout", dropout.FORMS["dropout"], x, p, False)
    return _torch.aten.native_dropout.default(x, p, True)[0] if y is None else y
