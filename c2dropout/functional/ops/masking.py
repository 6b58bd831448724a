"""Where a fused form's mask comes from, and how its backward pass finds that mask again."""

import weakref
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout._warnings import warn_once
from c2dropout.functional import keys
from c2dropout.functional.ops import dropout, registration
from c2dropout.kernels import _native
from c2dropout.kernels.mask.key import AnyKey, Key
from c2dropout.kernels.mask.rules import Rule, check_ratio, rule_for
from c2dropout.kernels.mask.shards import Shard, has_elements

SCHEMA = "float p, Tensor? ratio, SymInt[] key, Tensor? token, Generator? generator=None, SymInt[] shard=[]"
"""The last arguments of a forward operator. `ratio` replaces `p`. `key` and `shard` are as for `dropout_forward`."""

_checked_ratios: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def arguments(p: float | Tensor, key: AnyKey | None, generator: Any, x: Tensor, shard: Shard) -> tuple[Any, ...]:
    """Those of SCHEMA."""
    number, ratio = (0.0, p) if isinstance(p, Tensor) else (p, None)
    if key is not None:
        return number, ratio, *keys.as_arguments(key), generator, list(shard)
    keys.check_generator(generator, x)
    token = registration.fresh_token(x.device) if ratio is not None or number > 0 else None
    return number, ratio, [], token, generator, list(shard)


def read_ratio(ratio: float | Tensor, name: str = "p") -> float:
    if not isinstance(ratio, Tensor):
        return check_ratio(ratio, name)
    if ratio.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(ratio.shape)}")
    _native.check_storage(ratio, name)
    return check_ratio(ratio.item(), name)


def number_or_tensor(x: Tensor, p: float | Tensor) -> tuple[float | None, Tensor | None]:
    """A ratio on the GPU of `x` is left for the kernel to read, so it takes a key even if it is 0."""
    if not isinstance(p, Tensor):
        return p, None
    captures = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if p.is_cuda and p.device == x.device:
        if not captures:
            _check_once(p)
        return None, p
    if captures:
        raise RuntimeError(f"p is on {p.device}, so a CUDA graph would never see it change; keep it on {x.device}")
    return read_ratio(p), None


def _check_once(ratio: Tensor) -> None:
    """Reading its value waits for the GPU, so that is done once after each change."""
    # It is known by its storage, since a compiled backward pass gets another tensor for the same memory.
    storage, version = ratio.untyped_storage(), _torch.version_of(ratio)
    state = ratio.storage_offset(), ratio.dtype, ratio.numel(), version
    if version is None or _checked_ratios.get(storage) != state:
        read_ratio(ratio)
        _checked_ratios[storage] = state


def draw(
    x: Tensor,
    p: float,
    ratio: Tensor | None,
    words: list[int],
    token: Tensor | None,
    generator: torch.Generator | None = None,
    shard: Shard = (),
) -> tuple[Rule, Tensor | None, AnyKey | None, Shard]:
    """The rule, the kernel's ratio, the key and the shard, from the arguments of SCHEMA."""
    number, ratio = number_or_tensor(x, p if ratio is None else ratio)
    rule, draws = rule_for(number or 0.0), number != 0 and has_elements(x.shape, shard)
    return rule, ratio, keys.from_arguments(x, words, token, generator) if draws else None, tuple(shard)


def recall(grad: Tensor, saved: Tensor, p: float, ratio: Tensor | None) -> tuple[Any, ...]:
    """The rule, the kernel's ratio, the key and the bits, from what a forward operator has saved."""
    number, ratio = number_or_tensor(grad, p if ratio is None else ratio)
    if saved.dtype is torch.uint8:
        return rule_for(number or 0.0), ratio, None, saved
    return rule_for(number or 0.0), ratio, None if number == 0 else keys.from_tensor(saved), None


def as_tensor(saved: Tensor | AnyKey | None, device: torch.device) -> Tensor:
    return saved if isinstance(saved, Tensor) else keys.to_tensor(saved or Key(0), device)


def backward_is_differentiated() -> bool:
    """Whether a backward pass must be made of differentiable operators, and so in several passes."""
    answer = torch.is_grad_enabled() or _torch.is_transforming() or _torch.has_forward_mode()
    if answer and not torch.compiler.is_dynamo_compiling():
        warn_once("the gradient of a fused dropout is being differentiated or transformed, so it is not fused")
    return answer


def apply_saved(grad: Tensor, saved: Tensor, p: float, ratio: Tensor | None, shard: Shard) -> Tensor:
    """grad * factor, differentiably."""
    masked: Tensor = dropout.BACKWARD(grad, saved, read_ratio(p if ratio is None else ratio), [], False, shard)
    return masked
