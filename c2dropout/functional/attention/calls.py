"""Checks the operands of an attention call, and finds the shape of its scores."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.functional import arguments
from c2dropout.functional.adapters import dtensor
from c2dropout.kernels.mask.packing import smaller
from c2dropout.kernels.mask.shards import Shard
from c2dropout.kernels.operands import DTYPES, describe

NAME = "scaled_dot_product_attention"
_BIASES = "torch.nn.attention.bias"  # It imports the compiler, and nobody has a CausalBias until they have imported it.


class Call(NamedTuple):
    """The operands broadcast, except that a key or a value may have one head for each group of the query's."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    diagonal: int | None
    """If the call is causal, query i of the whole sequence sees the keys up to i + diagonal."""
    shape: tuple[int, ...]
    """Of the scores, and so of the dropout mask."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.query, self.key, self.value, self.mask

    @property
    def heads(self) -> int:
        return self.shape[-3] if len(self.shape) > 2 else 1

    def is_grouped(self, operand: Tensor) -> bool:
        return operand.dim() > 2 and operand.shape[-3] != 1 and self.heads not in (1, operand.shape[-3])


def is_causal_bias(mask: object) -> bool:
    usual = mask is None or type(mask) is Tensor
    return not usual and _BIASES in sys.modules and isinstance(mask, torch.nn.attention.bias.CausalBias)  # type: ignore[attr-defined]


def foreign_kind(query: Any, key: Any, value: Any, mask: Any) -> str | None:
    """Describes an operand that only torch's own function can take, if there is one."""
    if not (mask is None or type(mask) is Tensor or is_causal_bias(mask)):
        # Like CausalBias, such a class may stand for values that its memory does not hold.
        handler = getattr(getattr(type(mask), "__torch_function__", None), "__func__", None)
        if handler not in (None, Tensor.__torch_function__.__func__):  # type: ignore[attr-defined]
            return f"a {type(mask).__name__}"
    for each in (query, key, value, None if is_causal_bias(mask) else mask):
        if not isinstance(each, Tensor) or dtensor.is_dtensor(each):
            continue
        if (kind := arguments.unsupported(each, (each.dtype,))) is not None:
            return kind
    return None


def autocast_type(device_type: str) -> torch.dtype | None:
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def cast_type(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """The type in which torch's attention takes an operand. That goes for the mask too."""
    return autocast if autocast is not None and dtype.is_floating_point and dtype is not torch.float64 else dtype


def checked_call(query: Any, key: Any, value: Any, mask: Any, is_causal: Any, scale: Any, enable_gqa: Any) -> Call:
    """Also applies autocast."""
    for role, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if type(flag) is not bool:
            raise TypeError(f"{NAME}: {role} must be a bool, got {flag!r}")
    diagonal = 0 if is_causal else None
    if is_causal_bias(mask):
        if is_causal:
            raise ValueError(f"{NAME}: a CausalBias takes the place of is_causal=True, but both were given")
        is_lower_right = mask.variant.name == "LOWER_RIGHT"
        mask, diagonal = None, mask.seq_len_kv - mask.seq_len_q if is_lower_right else 0
    query, key, value, mask = _checked_tensors(query, key, value, mask)
    shape = _shape_of_scores(query, key, value, enable_gqa)
    if mask is not None and not broadcasts_to(mask.shape, shape):
        raise ValueError(f"{NAME}: attn_mask must broadcast to the scores' shape {list(shape)}, got {list(mask.shape)}")
    return Call(query, key, value, mask, _checked_scale(scale), diagonal, shape)


def checked_shard(call: Call, mask: Any, shard: Any) -> Shard:
    """`mask` is the caller's, which may be a CausalBias."""
    flat = () if shard is None else arguments.shard_for_shape(NAME, call.shape, shard)
    queries, keys = (flat if flat else call.shape)[len(call.shape) - 2 : len(call.shape)]
    if flat and keys != call.shape[-1]:
        raise ValueError(f"{NAME}: a softmax needs all {keys} keys, but shard= cuts {call.shape[-1]} from them")
    if is_causal_bias(mask) and call.diagonal and (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"{NAME}: the CausalBias is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
    return flat


def _checked_scale(scale: Any) -> float | None:
    if isinstance(scale, Tensor) and scale.dim() == 0 and not scale.requires_grad:
        arguments.check_storage(NAME, scale=scale)
        scale = scale.item()
    if scale is not None and not isinstance(scale, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{NAME}: scale must be a number, and can have no gradient, got {type(scale).__name__}")
    return None if scale is None else float(scale)


def _checked_tensors(query: Any, key: Any, value: Any, mask: Any) -> list[Any]:
    roles = {"query": query, "key": key, "value": value, "attn_mask": mask}
    for role, each in roles.items():
        if not isinstance(each, Tensor) and (each is not None or role != "attn_mask"):
            raise TypeError(f"{NAME}: {role} must be a torch.Tensor, got {type(each).__name__}")
        # Torch lets a single number on the CPU join tensors on any device.
        if each is not None and each.device != query.device and (each.dim() or not each.is_cpu):
            raise ValueError(f"{NAME}: {role} is on {each.device}, but the query is on {query.device}")
    arguments.check_storage(NAME, **roles)
    if mask is not None and mask.device != query.device:
        mask = mask.to(query.device)
    if (autocast := autocast_type(query.device.type)) is not None:
        query, key, value = (each.to(cast_type(each.dtype, autocast)) for each in (query, key, value))
        if mask is not None and (dtype := cast_type(mask.dtype, autocast)) is not mask.dtype:
            mask = without_repeats(mask).to(dtype).expand(mask.shape)
    if query.dtype not in DTYPES or key.dtype is not query.dtype or value.dtype is not query.dtype:
        raise TypeError(
            f"{NAME}: the query, key and value must all be float16, bfloat16, float32 or float64 alike, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"{NAME}: attn_mask must be bool, float32 or {query.dtype} like the query, got {describe(mask)}"
        )
    return [query, key, value, mask]


def without_repeats(mask: Tensor) -> Tensor:
    """With size 1 along its expanded axes, which a copy would write out. Each element of a gradient is its own."""
    if mask.requires_grad or dtensor.is_dtensor(mask):
        return mask
    for axis, step in enumerate(mask.stride()):
        if type(step) is int and step == 0:  # An expanded axis has that stride in compiled code too.
            mask = mask.narrow(axis, 0, smaller(mask.shape[axis], 1))
    return mask


def padded(shape: Sequence[int], rank: int, filler: int = 1) -> tuple[int, ...]:
    return (filler,) * (rank - len(shape)) + tuple(shape)


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Equality comes first, here and below: a compiler knows that even of a size that depends on data."""
    fits = len(shape) <= len(whole)
    return fits and all(size == full or size == 1 for size, full in zip(padded(shape, len(whole)), whole, strict=True))


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """Their common shape, if they have one."""
    rank = max(len(first), len(second))
    return tuple([a if a == b or a != 1 else b for a, b in zip(padded(first, rank), padded(second, rank), strict=True)])


def _shape_of_scores(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    def refusal(problem: str) -> ValueError:
        shapes = f"a query {list(query.shape)}, a key {list(key.shape)} and a value {list(value.shape)}"
        return ValueError(f"{NAME}: {problem}, got {shapes}")

    if min(query.dim(), key.dim(), value.dim()) < (3 if enable_gqa else 2):
        raise refusal(f"each operand must be (..., {'heads, ' if enable_gqa else ''}length, head size)")
    if query.shape[-1] != key.shape[-1]:
        raise refusal("the query and the key must have one head size")
    if key.shape[-2] != value.shape[-2]:
        raise refusal("the key and the value must have one length")
    of_keys, of_values = tuple(key.shape[:-2]), tuple(value.shape[:-2])
    if enable_gqa:
        heads = query.shape[-3]
        if any(own != heads and (own == 0 or heads % own != 0) for own in (of_keys[-1], of_values[-1])):
            raise refusal("the numbers of heads in the key and the value must divide that in the query")
        of_keys, of_values = (*of_keys[:-1], heads), (*of_values[:-1], heads)
    leading = broadcast(query.shape[:-2], of_keys)
    if not (broadcasts_to(of_keys, leading) and broadcasts_to(of_values, broadcast(leading, of_values))):
        hint = "" if enable_gqa else " (grouped queries need enable_gqa=True)"
        raise refusal(f"the batches and the heads must broadcast{hint}")
    return *leading, query.shape[-2], key.shape[-2]
