"""Attention with dropout, and its gradient, without the matrix of scores.

The operands are (batch, heads, length, head size), with any strides. The keys and values may have fewer heads than the
queries. The attention mask has four axes too, and any of them may have size 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from c2dropout.kernels import operands
from c2dropout.kernels.backends import backend_for, backend_of
from c2dropout.kernels.backends.jobs import AttentionBackend, AttentionGradients, AttentionJob, MaskPlace
from c2dropout.kernels.mask.packing import bytes_of_bits
from c2dropout.kernels.mask.shards import Shard, check_shard
from c2dropout.kernels.plans import Operand, Plan

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_HEAD = 128
LONGEST = 2**30
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-100, 2.0**100
_MOST_SCORES = 2**53  # Expanded operands could ask for results whose bytes overflow an int64.

_Shaped = Operand | Tensor


class Options(NamedTuple):
    scale: float
    causal: bool
    shard: Shard = ()
    """Of the dropout mask. It never cuts the keys."""
    diagonal: int = 0
    """If causal, query i of the whole sequence sees the keys up to i + diagonal."""


def runs_on(device: torch.device) -> bool:
    """It is true of a device that can only be traced for, too."""
    is_absent = device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available())
    return is_absent or backend_for(device).has_attention


def scale_for(scale: float | None, query: _Shaped) -> float:
    if scale is not None:
        return scale
    return 1 / math.sqrt(query.shape[-1]) if query.shape and query.shape[-1] else 1.0


def mask_shape(query: _Shaped, key: _Shaped) -> tuple[int, ...]:
    return *query.shape[:3], key.shape[2]


def bits_shape(query: _Shaped, key: _Shaped, diagonal: int | None = None, shard: Shard = ()) -> tuple[int, ...]:
    """In bytes. Each back end has its own order within a head. `diagonal` is None unless the call is causal."""
    is_triangle = diagonal is not None and query.device.type == "cuda" and diagonal + (shard[-2] if shard else 0) == 0
    return *query.shape[:2], bytes_of_bits(query.shape[2], key.shape[2], is_triangle)


def statistics_shape(query: _Shaped) -> tuple[int, ...]:
    return *query.shape[:3], 2


def dense_strides(
    shape: tuple[int, ...], like: tuple[int, ...], holds: Callable[[Any], bool] = bool
) -> tuple[int, ...]:
    """The last axis is fastest, and the others are in the order of the strides `like`.

    So the result for a projection's transposed view is contiguous once it is transposed back. `holds` decides a
    comparison, and for symbolic sizes that depend on data it may say no where it cannot tell.
    """

    def is_slower(first: int, second: int) -> bool:
        larger, smaller = like[first], like[second]
        if holds(larger == smaller) or holds(larger < smaller):
            return False
        return holds(larger > smaller) or holds(smaller == 0) or holds(larger % smaller == 0)

    def compare(first: int, second: int) -> int:
        return is_slower(second, first) - is_slower(first, second)

    # The stride of an axis of size 1 decides nothing: a compiler and the kernels may see different ones.
    is_expanded = any(holds(like[axis] == 0) and not holds(shape[axis] == 1) for axis in range(3))
    order = [0, 1, 2] if is_expanded else sorted(range(3), key=functools.cmp_to_key(compare))
    return *(math.prod([shape[later] for later in order[order.index(axis) + 1 :]]) * shape[3] for axis in range(3)), 1


def _new(plan: Plan, shape: tuple[int, ...], like: Operand) -> Operand:
    return plan.new_strided(shape, dense_strides(shape, like.strides), like.dtype)


def check(
    options: Options, plan: Plan, query: Operand, key: Operand, value: Operand, mask: Operand | None = None
) -> None:
    operands.check_key(plan)
    for each in (query, key, value):
        if each.dtype not in DTYPES or (each.dtype, each.device) != (query.dtype, query.device):
            raise TypeError(
                "the query, key and value must be on one device, and all float16, bfloat16 or float32, but "
                f"{each.name} is {operands.describe(each)}"
            )
        if len(each.shape) != 4 or not each.size or each.shape[2] > LONGEST or each.shape[3] > LARGEST_HEAD:
            raise ValueError(
                f"{each.name} must be (batch, heads, length up to 2**30, size up to {LARGEST_HEAD}) and not empty, "
                f"got {list(each.shape)}"
            )
    if key.shape[:3] != value.shape[:3] or key.shape[::3] != query.shape[::3] or query.shape[1] % key.shape[1]:
        raise ValueError(
            f"a query of shape {list(query.shape)} cannot attend to keys {list(key.shape)} and values "
            f"{list(value.shape)}"
        )
    whole = mask_shape(query, key)
    if math.prod(whole) >= _MOST_SCORES:
        raise ValueError(f"there must be fewer than 2**53 scores, got {list(whole)}")
    if mask is not None:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype) or mask.device != query.device:
            raise TypeError(f"the mask must be bool, float32 or like the query, got {operands.describe(mask)}")
        if len(mask.shape) != 4 or any(size not in (1, full) for size, full in zip(mask.shape, whole, strict=True)):
            raise ValueError(f"the mask must broadcast to {list(whole)}, got {list(mask.shape)}")
    if not SMALLEST_SCALE < options.scale < LARGEST_SCALE:
        raise ValueError(f"the scale must be between 2**-100 and 2**100, got {options.scale}")
    if options.diagonal < 0:
        raise ValueError(f"the diagonal must not be negative, got {options.diagonal}")
    if options.shard:
        check_shard(whole, options.shard)
        if options.shard[3] != whole[3]:
            raise ValueError(f"a shard must have all {options.shard[3]} keys, got {whole[3]}")


def takes(options: Options, plan: Plan, *given: Operand) -> bool:
    """Whether `plan_forward` would accept this query, key, value and mask."""
    try:
        check(options, plan, *given)
    except (TypeError, ValueError):
        return False
    return backend_of(plan).has_attention


def _backend_of(plan: Plan) -> AttentionBackend:
    if not (backend := backend_of(plan)).has_attention:
        raise RuntimeError(
            f"there are no attention kernels for {plan.device}. Call functional.scaled_dot_product_attention, or trace "
            "it again on this device, and it will use separate operators"
        )
    return cast(AttentionBackend, backend)


def _place(shape: tuple[int, ...], options: Options) -> MaskPlace:
    _, heads, queries, keys, batch_start, head_start, query_start, _ = options.shard or (*shape, 0, 0, 0, 0)
    start = ((batch_start * heads + head_start) * queries + query_start) * keys
    return MaskPlace(start, heads * queries * keys, queries * keys, min(query_start + options.diagonal, keys))


def _plain(plan: Plan, *given: Operand | None) -> list[Any]:
    return [operands.copied(plan, each, each.dtype) if each and each.negated else each for each in given]


def plan_forward(
    options: Options,
    keeps_bits: bool,
    plan: Plan,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    saved_key: Operand | None = None,
) -> tuple[Operand, Operand, Operand | None]:
    """The output, and for the backward pass the statistics and perhaps the bits. The plan must have a key."""
    check(options, plan, query, key, value, mask)
    if not plan.draws:
        raise TypeError("attention with dropout needs a key")
    operands.check_contiguous(plan, torch.int64, (2,), saved_key)
    output = _new(plan, (*query.shape[:3], value.shape[3]), query)
    statistics = plan.new(statistics_shape(query), torch.float32)
    bits = (
        plan.new(bits_shape(query, key, options.diagonal if options.causal else None, options.shard), torch.uint8)
        if keeps_bits
        else None
    )
    inputs, place = _plain(plan, query, key, value, mask), _place(mask_shape(query, key), options)
    job = AttentionJob._make([*inputs, output, statistics, bits, options.scale, options.causal, place, saved_key])
    _backend_of(plan).attention(plan, job)
    return output, statistics, bits


def plan_backward(
    options: Options,
    needs_mask_gradient: bool,
    plan: Plan,
    gradient: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    output: Operand,
    statistics: Operand,
    packed_mask: Operand | None,
) -> tuple[Operand, Operand, Operand, Operand | None]:
    """The gradients of the query, the key, the value and the mask. Without the bits, the plan must have the key."""
    check(options, plan, query, key, value, mask)
    operands.check_floats(plan, gradient, output, shape=(*query.shape[:3], value.shape[3]))
    if gradient.dtype is not query.dtype or output.dtype is not query.dtype:
        raise TypeError(f"the output and its gradient must be {query.dtype}, got {output.dtype} and {gradient.dtype}")
    operands.check_contiguous(plan, torch.float32, statistics_shape(query), statistics)
    operands.check_contiguous(
        plan,
        torch.uint8,
        bits_shape(query, key, options.diagonal if options.causal else None, options.shard),
        packed_mask,
    )
    if statistics.misalignment % 8 or (packed_mask and packed_mask.misalignment % 16):
        raise ValueError("the statistics must start at a multiple of 8 bytes, and the packed mask at one of 16")
    if packed_mask is not None:
        plan.forget_key()
    elif not plan.draws:
        raise TypeError("without a key, the packed mask must be a torch.Tensor, got None")
    mask_gradient = None
    if needs_mask_gradient:
        if mask is None or mask.dtype is torch.bool:
            raise TypeError("only a floating-point mask has a gradient")
        # A softmax does not change when the same is added to all its scores.
        mask_gradient = plan.new(mask.shape, mask.dtype, zeroed=mask.shape[3] == 1)
    targets = [_new(plan, each.shape, each) for each in (query, key, value)]
    *inputs, gradient = _plain(plan, query, key, value, mask, output, gradient)
    place = _place(mask_shape(query, key), options)
    job = AttentionJob._make([*inputs, statistics, packed_mask, options.scale, options.causal, place, None])
    wanted = mask_gradient if mask and mask.shape[3] > 1 else None
    _backend_of(plan).attention_backward(plan, job, AttentionGradients._make([gradient, *targets, wanted]))
    return targets[0], targets[1], targets[2], mask_gradient
