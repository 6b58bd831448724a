"""PEFT's LoRA layers, with a `forward` that keeps no dropped copy. Nothing here imports PEFT."""

import functools
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.acceleration import hooks, linear, methods, report, tensors
from c2dropout.acceleration.dropout import FORMS, is_too_small, thread
from c2dropout.acceleration.setting import setting
from c2dropout.functional import eager
from c2dropout.functional.adapters import dtensor, recorded
from c2dropout.functional.attention.calls import autocast_type, cast_type
from c2dropout.functional.keys import blocks

OLDEST_PEFT, NEWEST_PEFT = (0, 13), (0, 22)
_PACKAGE = "peft.tuners.lora."
_CLASSES = {"layer.Linear", "bnb.Linear4bit", "bnb.Linear8bitLt", "hqq.HqqLoraLinear", "gptq.GPTQLoraLinear"}
_CLASSES |= {"awq.AwqLoraLinear", "aqlm.AqlmLoraLinear", "eetq.EetqLoraLinear"}
"""In those versions, each of these computes base_layer(x) + lora_B(lora_A(lora_dropout(x))) * scaling."""
_NAME = "lora_dropout"
_HOOKED = "a part of its adapter has a hook or has been patched"


class Layers:
    """The LoRA layers of one model, which are served from now until `release`."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        found = {name: each for name, each in (model.named_modules() if model is not None else ()) if _is_lora(each)}
        self._unknown = {name: reason for name, each in found.items() if (reason := _why_unknown(each))}
        self._served = {name: weakref.ref(each) for name, each in found.items() if name not in self._unknown}
        self._undo = _forwards.serve(found[name] for name in self._served)
        _update_setting()

    def release(self) -> None:
        self._undo()
        _update_setting()

    def left(self) -> dict[str, str]:
        """By name, why layers would now run as they are."""
        adapters = {name: _adapter_of(layer) for name, each in self._served.items() if (layer := each()) is not None}
        return self._unknown | {name: each.obstacle for name, each in adapters.items() if each and each.obstacle}


def _update_setting() -> None:
    setting.lora_layers = _forwards.served
    setting.has_lora = bool(setting.lora_layers)


def _is_lora(module: torch.nn.Module) -> bool:
    return any(each.__module__.startswith(_PACKAGE) and each.__name__ == "LoraLayer" for each in type(module).__mro__)


def _why_unknown(layer: torch.nn.Module) -> str | None:
    version, owner = str(getattr(sys.modules.get("peft"), "__version__", "")), methods.owner_of("forward", layer)
    if not OLDEST_PEFT <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_PEFT:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_PEFT, NEWEST_PEFT))
        return f"PEFT is at version {version}, and we know {known}"
    if f"{owner.__module__}.{owner.__name__}".removeprefix(_PACKAGE) not in _CLASSES:
        return f"it is a {type(layer).__name__}"
    has_own = "forward" in vars(layer) or not owner.forward.__module__.startswith(_PACKAGE)
    return "something else has replaced its forward" if has_own else None


class _Adapter(NamedTuple):
    first: Any
    second: Any
    dropout: Any
    scale: Any
    obstacle: str | None


def _adapter_of(layer: Any) -> _Adapter | None:
    """The first active one. Adapters can be added, switched and hooked at any time, so this is asked at every call."""
    firsts = layer.lora_A
    if not (names := [name for name in layer.active_adapters if name in firsts]):
        return None
    name, reason = names[0], None
    first, second, dropout, scale = firsts[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name]
    is_usual = type(first) is torch.nn.Linear and type(second) is torch.nn.Linear and type(dropout) is torch.nn.Dropout
    if len(names) > 1:
        reason = "it has several active adapters"
    elif layer.use_dora.get(name):
        reason = "it uses DoRA"
    elif name in getattr(layer, "lora_variant", ()):
        reason = "it uses a variant of LoRA"
    elif type(dropout) is torch.nn.Identity:
        return None
    elif not is_usual or first.bias is not None or dropout.inplace or isinstance(scale, Tensor):
        reason = "its adapter is not made of the usual parts"
    elif _torch.has_hooks(first) or _torch.has_hooks(second) or hooks.is_customised(dropout):
        reason = _HOOKED
    return _Adapter(first, second, dropout, scale, reason)


def _obstacle_in_call(x: Tensor, weight: Tensor) -> str | None:
    if (is_dynamo_compiling() or eager.is_watched()) and (_torch.is_transforming() or _torch.has_forward_mode()):
        return "it is under torch.func or forward-mode AD"
    if type(weight) is not torch.nn.Parameter and type(weight) is not Tensor:
        return f"its adapter's weight is a {type(weight).__name__}"
    if dtensor.is_dtensor(x):
        return "its input is a DTensor"
    return tensors.obstacle(x, blocks.is_open()) or (None if x.numel() else "its input is empty")


def _forward_in_place_of(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def forward(self: Any, x: Any, *arguments: Any, **options: Any) -> Tensor:
        is_served = setting.has_lora and methods.is_served(self) and not (self.disable_adapters or self.merged)
        if not is_served or (adapter := _adapter_of(self)) is None or not _drops(adapter.dropout, x):
            return original(self, x, *arguments, **options)
        weight = getattr(adapter.first, "weight", None)
        reason = "it was given more than its input" if arguments or options else adapter.obstacle
        if (reason := reason or _obstacle_in_call(x, weight)) is None:  # type: ignore[arg-type]
            return _run(self.base_layer, adapter, x, weight)  # type: ignore[arg-type]
        report.count(_NAME, reason)
        if reason != _HOOKED or not is_too_small(FORMS["dropout"], x):
            return original(self, x, *arguments, **options)
        # The hook may be gone when a checkpoint is recomputed, and the mask must then be the same.
        before, thread.takes_any_size = thread.takes_any_size, True
        try:
            return original(self, x, *arguments, **options)
        finally:
            thread.takes_any_size = before

    return forward


_forwards = methods.Replacement("forward", _forward_in_place_of)


def _drops(dropout: Any, x: Any) -> bool:
    """Whether the call drops anything, other than in a program that is being recorded."""
    p = getattr(dropout, "p", 0.0)
    if not (dropout.training and isinstance(p, float) and 0 < p < 1 and isinstance(x, Tensor)):
        return False
    if is_dynamo_compiling():
        return not recorded.is_recording()
    return not (tensors.is_for_tracer(x) or (eager.is_watched() and recorded.is_recording()))


def _run(base: Any, adapter: _Adapter, x: Tensor, weight: Tensor) -> Tensor:
    down, up, bias = weight, adapter.second.weight, adapter.second.bias
    dtype = cast_type(weight.dtype, autocast_type("cuda" if x.is_cuda else "cpu"))
    if down.dtype is not dtype or up.dtype is not dtype:
        down, up = down.to(dtype), up.to(dtype)
    report.count(_NAME, None, _bytes_not_saved(x, weight, down))
    y = linear.adapted(base, x, down, up, adapter.dropout.p, adapter.scale)
    return y if bias is None else y.add(bias, alpha=adapter.scale).to(y.dtype)


def _bytes_not_saved(x: Tensor, weight: Tensor, cast: Tensor) -> int:
    """Torch's mask. We keep the input where PEFT keeps the dropped copy, and cannot tell who else keeps it anyway."""
    if not torch.is_grad_enabled():
        return 0
    mask = (1 if x.is_cuda else weight.element_size()) if x.requires_grad else 0
    return x.numel() * (mask + max(cast.element_size() - x.element_size(), 0) * weight.requires_grad)
