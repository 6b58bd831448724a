"""Where a fused operator's mask comes from, and how its backward pass finds that mask again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.functional import direct, keys, library, registration
from c2dropout.kernels import operands, replay, torch_private
from c2dropout.kernels.cuda import AnyKey
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.jobs import Masking
from c2dropout.kernels.key import to_words
from c2dropout.kernels.shards import Shard, has_elements, runs_for

Saved = Tensor | AnyKey | None
"""An operator saves packed bits or a key in a tensor. A direct call keeps its key as it is, or None if it has none."""
SCHEMA = "float p, Tensor? ratio, SymInt[] key, Tensor? token, Generator? generator=None, SymInt[] shard=[]"
"""The last arguments of a forward operator. `ratio` replaces `p`. `key` and `shard` are as for `dropout_forward`."""


def arguments(
    p: float | Tensor,
    key: AnyKey | None,
    generator: torch.Generator | None,
    x: Tensor,
    shard: Shard,
    is_direct: bool,
) -> tuple[float, Tensor | None, list[int], Tensor | None, torch.Generator | None, list[int]]:
    """Those of SCHEMA. A direct call bypasses the dispatcher."""
    number, ratio = (0.0, p) if isinstance(p, Tensor) else (p, None)
    words: list[int] = []
    token = None
    if isinstance(key, kernels.Key) and is_direct:
        words = replay.step(to_words, key)
    elif key is not None:
        words, token = keys.as_arguments(key)
    elif not is_direct and (ratio is not None or number > 0):
        token = registration.fresh_token(x.device)
    return number, ratio, words, token, generator, list(shard)


def _ratio_for(x: Tensor, p: float, ratio: Tensor | None) -> float | Tensor:
    """A tensor only if it is on the GPU with `x`. Then nobody waits to see whether it is 0, and a mask is drawn."""
    if ratio is not None and ratio.is_cuda and ratio.device == x.device:
        return ratio
    if ratio is not None and x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"p is on {ratio.device}, so a CUDA graph would never see it change; keep it on {x.device}")
    return operands.read_ratio(p if ratio is None else ratio)


def draw(
    x: Tensor,
    p: float,
    ratio: Tensor | None,
    words: list[int],
    token: Tensor | None,
    generator: torch.Generator | None = None,
    shard: Shard = (),
) -> Masking:
    chance = _ratio_for(x, p, ratio)
    if not has_elements(x.shape, shard) or (not isinstance(chance, Tensor) and chance == 0):
        return Masking()
    return Masking(chance, keys.from_arguments(x, words, token, generator), None, runs_for(x.shape, shard))


class Recipe(NamedTuple):
    """What the backward pass needs of the arguments in SCHEMA."""

    p: float
    ratio: Tensor | None
    shard: Shard


def recipe(source: Sequence[Any]) -> Recipe:
    """The dispatcher leaves out the last arguments if they have their default values."""
    return Recipe(source[0], source[1], source[5] if len(source) > 5 else ())


def room_for_key(x: Tensor) -> Tensor:
    """Only a kernel that runs fills it in."""
    return x.new_empty(2, dtype=torch.int64) if x.numel() else x.new_zeros(2, dtype=torch.int64)


def as_tensor(saved: Saved, device: torch.device) -> Tensor:
    return saved if isinstance(saved, Tensor) else keys.to_tensor(saved or kernels.Key(0), device)


def recall(grad: Tensor, saved: Saved, p: float, ratio: Tensor | None, shard: Shard) -> Masking:
    chance = _ratio_for(grad, p, ratio)
    if isinstance(saved, Tensor) and saved.dtype is torch.uint8:
        return Masking(chance, None, library.unpadded(saved, grad.numel()))
    if not isinstance(chance, Tensor) and chance == 0:
        return Masking()
    key = keys.from_tensor(saved) if isinstance(saved, Tensor) else saved
    return Masking(chance, key, None, runs_for(grad.shape, shard))


def are_direct(*tensors: Tensor | None) -> bool:
    """Whether an operator on these may bypass the dispatcher."""
    if torch.compiler.is_dynamo_compiling() or not torch_private.is_unobserved():
        return False
    return all(each is None or direct.is_plain(each) for each in tensors)


def backward_is_watched() -> bool:
    """Whether a backward pass must be made of differentiable operators, and so in several passes."""
    watched = torch.is_grad_enabled() or torch_private.is_transforming() or torch_private.has_forward_mode()
    if watched and not torch.compiler.is_dynamo_compiling():
        warn_once("the gradient of a fused dropout is being differentiated or transformed, so it is not fused")
    return watched


def apply_saved(grad: Tensor, saved: Saved, p: float, ratio: Tensor | None, shard: Shard) -> Tensor:
    """grad * factor, differentiably."""
    p = operands.read_ratio(p if ratio is None else ratio)
    masked: Tensor = library.BACKWARD(grad, as_tensor(saved, grad.device), p, [], False, shard)
    return masked
