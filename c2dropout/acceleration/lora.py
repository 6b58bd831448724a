"""PEFT's LoRA layers, with a `forward` that keeps no dropped copy. Nothing here imports PEFT.

The method is replaced in the layer's class, and acts only on marked layers. So copies and pickles hold nothing of ours.
"""

import collections
import functools
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.acceleration import linear, report, tensors
from c2dropout.acceleration.dropout import thread
from c2dropout.acceleration.setting import setting
from c2dropout.functional.adapters import dtensor, recorded
from c2dropout.functional.attention.calls import autocast_type, cast_type
from c2dropout.functional.keys import blocks

OLDEST_PEFT, NEWEST_PEFT = (0, 13), (0, 22)
_PACKAGE = "peft.tuners.lora."
_CLASSES = {"layer.Linear", "bnb.Linear4bit", "bnb.Linear8bitLt", "hqq.HqqLoraLinear", "gptq.GPTQLoraLinear"}
_CLASSES |= {"awq.AwqLoraLinear", "aqlm.AqlmLoraLinear", "eetq.EetqLoraLinear"}
"""In those versions, each of these computes base_layer(x) + lora_B(lora_A(lora_dropout(x))) * scaling."""
_NAME, _MARK = "lora_dropout", "_is_accelerated"
_HOOKED = "a part of its adapter has a hook"

_handles_of: collections.Counter[Any] = collections.Counter()
"""How many handles serve each class, and each layer by a weak reference."""
_originals: dict[type, Callable[..., Tensor]] = {}


class Layers:
    """The LoRA layers of one model, which are served from now until `release`."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        found = {name: each for name, each in (model.named_modules() if model is not None else ()) if _is_lora(each)}
        self._unknown = {name: reason for name, each in found.items() if (reason := _why_unknown(each))}
        self._served = {name: weakref.ref(each) for name, each in found.items() if name not in self._unknown}
        self._classes = {_owner_of_forward(found[name]) for name in self._served}
        _handles_of.update([*self._classes, *self._served.values()])
        for owner in self._classes - _originals.keys():
            _originals[owner] = owner.forward
            owner.forward = _forward_in_place_of(owner.forward)
        for name in self._served:
            vars(found[name])[_MARK] = True
        _update_setting()

    def release(self) -> None:
        for each in [*self._classes, *self._served.values()]:
            _handles_of[each] -= 1
            if _handles_of[each]:
                continue
            del _handles_of[each]
            if isinstance(each, type):
                each.forward = _originals.pop(each)  # type: ignore[attr-defined]
            elif (layer := each()) is not None:
                vars(layer).pop(_MARK, None)
        _update_setting()

    def left(self) -> dict[str, str]:
        """By name, why layers would now run as they are."""
        alive = {name: layer for name, each in self._served.items() if (layer := each()) is not None}
        return self._unknown | {name: reason for name, layer in alive.items() if (reason := _obstacle(layer))}


def _update_setting() -> None:
    setting.lora_layers = frozenset(each for each in _handles_of if not isinstance(each, type))
    setting.has_lora = bool(setting.lora_layers)


def _is_lora(module: torch.nn.Module) -> bool:
    return any(each.__module__.startswith(_PACKAGE) and each.__name__ == "LoraLayer" for each in type(module).__mro__)


def _owner_of_forward(layer: torch.nn.Module) -> Any:
    return next(each for each in type(layer).__mro__ if "forward" in vars(each))


def _why_unknown(layer: torch.nn.Module) -> str | None:
    version, owner = str(getattr(sys.modules.get("peft"), "__version__", "")), _owner_of_forward(layer)
    if not OLDEST_PEFT <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_PEFT:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_PEFT, NEWEST_PEFT))
        return f"PEFT is at version {version}, and we know {known}"
    if f"{owner.__module__}.{owner.__name__}".removeprefix(_PACKAGE) not in _CLASSES:
        return f"it is a {type(layer).__name__}"
    has_own = "forward" in vars(layer) or not _originals.get(owner, owner.forward).__module__.startswith(_PACKAGE)
    return "something else has replaced its forward" if has_own else None


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _obstacle(layer: Any) -> str | None:
    """Adapters can be added, switched and hooked at any time, so this is asked at every call."""
    if len(names := _adapters(layer)) != 1:
        return "it has several active adapters" if names else None
    name = names[0]
    if layer.use_dora.get(name):
        return "it uses DoRA"
    if name in getattr(layer, "lora_variant", ()):
        return "it uses a variant of LoRA"
    first, second, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if type(dropout) is torch.nn.Identity:
        return None
    is_usual = type(first) is torch.nn.Linear and type(second) is torch.nn.Linear and type(dropout) is torch.nn.Dropout
    if not is_usual or first.bias is not None or dropout.inplace or isinstance(layer.scaling[name], Tensor):
        return "its adapter is not made of the usual parts"
    if _torch.has_hooks(first) or _torch.has_hooks(second) or _torch.has_hooks(dropout):
        return _HOOKED
    return None


def _obstacle_in_call(x: Tensor, weight: Tensor) -> str | None:
    if _torch.is_transforming() or _torch.has_forward_mode():
        return "it is under torch.func or forward-mode AD"
    if dtensor.is_dtensor(x) or dtensor.is_dtensor(weight):
        return "it has DTensors"
    is_keyed = blocks.is_open()
    return tensors.obstacle(x, is_keyed) or tensors.obstacle(weight, is_keyed) or (None if x.numel() else "it is empty")


def _forward_in_place_of(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def forward(self: Any, x: Any, *arguments: Any, **options: Any) -> Tensor:
        if not (setting.has_lora and _MARK in self.__dict__):
            return original(self, x, *arguments, **options)
        if (y := _take(self, x, bool(arguments or options))) is not None:
            return y
        if is_dynamo_compiling() or _obstacle(self) != _HOOKED:
            return original(self, x, *arguments, **options)
        # The hook may be gone when a checkpoint is recomputed, and the mask must then be the same.
        before, thread.takes_any_size = thread.takes_any_size, True
        try:
            return original(self, x, *arguments, **options)
        finally:
            thread.takes_any_size = before

    return forward


def _take(layer: Any, x: Any, has_options: bool) -> Tensor | None:
    """Our result, or None if the call drops nothing or is left to PEFT."""
    if layer.disable_adapters or layer.merged or not (names := _adapters(layer)) or not isinstance(x, Tensor):
        return None
    first, second, dropout = layer.lora_A[names[0]], layer.lora_B[names[0]], layer.lora_dropout[names[0]]
    p = getattr(dropout, "p", 0.0)
    if not (dropout.training and isinstance(p, float) and 0 < p < 1):
        return None
    if recorded.is_recording() or (not is_dynamo_compiling() and tensors.is_for_tracer(x)):
        return None
    reason = (
        "it was given more than its input" if has_options else _obstacle(layer) or _obstacle_in_call(x, first.weight)
    )
    if reason is not None:
        report.count(_NAME, reason)
        return None
    base, scale, autocast = layer.base_layer, layer.scaling[names[0]], autocast_type(x.device.type)
    down, up = (each.to(cast_type(each.dtype, autocast)) for each in (first.weight, second.weight))
    report.count(_NAME, None, _bytes_not_saved(x, first.weight, down))
    hidden, x = linear.dropout_linear(x, down, p)
    y = linear.add_product(base(x), hidden, up, scale, _gives_new_tensor(base))
    return y if second.bias is None else y.add(second.bias, alpha=scale).to(y.dtype)


def _gives_new_tensor(base: torch.nn.Module) -> bool:
    """Whether nobody else can have its result."""
    is_linear = type(base).forward is torch.nn.Linear.forward or type(base).__module__ == "transformers.pytorch_utils"
    return is_linear and not _torch.has_hooks(base)


def _bytes_not_saved(x: Tensor, weight: Tensor, cast: Tensor) -> int:
    """Torch's mask. We keep the input where PEFT keeps the dropped copy, and cannot tell who else keeps it anyway."""
    if not torch.is_grad_enabled():
        return 0
    mask = (1 if x.is_cuda else weight.element_size()) if x.requires_grad else 0
    return x.numel() * (mask + max(cast.element_size() - x.element_size(), 0) * weight.requires_grad)
