"""Overrides that act only inside `keyed()`, and so are installed only once a block has been opened.

They are for recurrent layers, whose dropout is inside cuDNN's kernel, and for `native_dropout`, which TorchScript's
optimizer and decomposed programs call.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration import dropout, tensors
from c2dropout.functional.keys import blocks
from c2dropout.kernels.mask.stream import scale
from c2dropout.kernels.operands import real_type

NATIVE = "native_dropout"
OPERATORS = [
    NATIVE,
    *(f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")),
]


def overrides() -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """At the keys that attention has, for the same reason."""
    for name in OPERATORS:
        override = _native if name == NATIVE else functools.partial(_recurrent, name)
        for key in ("AutogradCPU", "AutogradCUDA"):
            yield name, key, override(torch.library.get_kernel(f"aten::{name}", key).call_boxed)
        yield name, "BackendSelect", override(_torch.device_kernel(name))


def _native(original: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Tensor, p: float, train: bool | None) -> Any:
        applies = train is not False and 0 < p < 1 and blocks.is_open() and not tensors.is_for_tracer(x)
        return (take_native(x, p) if applies else None) or original(dispatch_keys, x, p, train)

    return kernel


def take_native(x: Tensor, p: float) -> tuple[Tensor, Tensor] | None:
    """The result and the mask, or None if the call is left to torch."""
    if (factors := dropout.take("dropout", dropout.FORMS["dropout"], torch.ones_like(x), p, False)) is None:
        return None
    kept = factors != 0
    return (x.to(real_type(x.dtype)) * kept * scale(p)).to(x.dtype), kept


def _recurrent(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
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
            # Copies, or cuDNN may take the next layer's weights for the biases that this one lacks.
            copies = [each.clone() for each in weights[layer * count : (layer + 1) * count]]
            options = copies, has_biases, 1, 0.0, train, is_bidirectional, *order
            x = _dropped(x, p, order == [False]) if layer else x
            with warnings.catch_warnings():  # cuDNN would like them in one block.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
                x, *final = function(x, *rest[:is_packed], state, *options)
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))

    return kernel


def _dropped(x: Tensor, p: float, is_time_first: bool) -> Tensor:
    """With the samples first, so that a part of a batch gets its part of the mask."""
    if is_time_first:
        return _dropped(x.transpose(0, 1), p, False).transpose(0, 1)
    return torch.nn.functional.dropout(x, p)
