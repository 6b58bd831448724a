"""What torch.compile traces in the place of torch's functions. It never reaches the overrides of their operators.

Each replacement returns None to leave the call as it is. The graph then differs between the two settings, so the caches
on disk tell them apart, and the code that runs it is guarded on `setting.is_on`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from c2dropout import _torch
from c2dropout.acceleration import attention, blocks_only, dropout
from c2dropout.acceleration.setting import setting
from c2dropout.functional.keys import blocks


def _drops(p: Any, training: Any) -> bool:
    is_number = isinstance(p, (float, int))
    if training is not True or (is_number and not 0 < p < 1):
        return False
    is_on = setting.has_lora or setting.is_on  # The first is for the guard: the compiler has none on a class's methods.
    if is_on and not is_number:
        _torch.break_graph("c2dropout needs a Python number for the dropout ratio in compiled code. Pass float(p)")
    return is_on


def _for_operator(name: str, inplace: bool) -> Callable[..., Tensor | None]:
    def replacement(_: Any, input: Any, p: Any, train: Any) -> Tensor | None:
        if not (isinstance(input, Tensor) and _drops(p, train)):
            return None
        return dropout.take(name, dropout.FORMS[name], input, p, inplace)

    return replacement


def _for_function(name: str, by_default: bool, rank: int | None = None) -> Callable[..., Tensor | None]:
    """An input of any other than `rank` has no axis of samples."""

    def replacement(_: Any, input: Any, p: Any = 0.5, training: Any = by_default, inplace: Any = False) -> Any:
        if not (isinstance(input, Tensor) and _drops(p, training)) or (rank == 3 and input.dim() not in (2, 3)):
            return None
        if rank is None or input.dim() == rank:
            return dropout.take(name, dropout.FORMS[name], input, p, inplace)
        y = dropout.take(name, dropout.FORMS[name], input.unsqueeze(0), p, inplace)
        return None if y is None else y.squeeze(0)

    return replacement


def _native(_: Any, input: Any, p: Any, train: Any) -> tuple[Tensor, Tensor] | None:
    applies = isinstance(input, Tensor) and _drops(p, train is not False) and blocks.is_open()
    return blocks_only.take_native(input, p) if applies else None


def _attention(
    _: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Tensor | None:
    if not _drops(dropout_p, True):
        return None
    return attention.take((query, key, value, attn_mask), dropout_p, is_causal, scale, enable_gqa)


def _body_of(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


def _multi_head_attention(original: Any, *arguments: Any, **options: Any) -> Any:
    p = arguments[10] if len(arguments) > 10 else options.get("dropout_p")
    training = arguments[13] if len(arguments) > 13 else options.get("training", True)
    return _body_of(original, *arguments, **options) if _drops(p, training) else None


@functools.cache
def install() -> None:
    """It lasts for good, since code that is compiled while acceleration is off needs the guard too."""
    replacements: dict[Any, Callable[..., Any]] = {
        F.dropout: _for_function("dropout", True),
        F.dropout1d: _for_function("feature_dropout", True, 3),
        F.dropout2d: _for_function("feature_dropout", True),
        F.dropout3d: _for_function("feature_dropout", True, 5),
        F.alpha_dropout: _for_function("alpha_dropout", False),
        F.feature_alpha_dropout: _for_function("feature_alpha_dropout", False),
        F.multi_head_attention_forward: _multi_head_attention,
    }
    operators = {name: _for_operator(name.rstrip("_"), name[-1] == "_") for name in dropout.OPERATORS}
    for name, replacement in (operators | {attention.OPERATOR: _attention, blocks_only.NATIVE: _native}).items():
        packet = getattr(_torch.aten, name)
        replacements |= dict.fromkeys([_torch.builtin(name), packet, packet.default], replacement)
    _torch.trace_inside(_body_of)
    for original, replacement in replacements.items():
        _torch.trace_first(original, replacement)
    _torch.forget_compiled_frames()
