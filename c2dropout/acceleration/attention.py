"""The override for torch's attention. Outside `keyed()`, it takes only the calls with dropout that our kernels fuse."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration import dropout, report, tensors
from c2dropout.functional import eager
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.functional.attention import calls, fused
from c2dropout.functional.attention.function import attend
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops.attention import bits_to_keep
from c2dropout.functional.source import Source
from c2dropout.kernels.attention import DTYPES
from c2dropout.kernels.plans import Plan

OPERATOR = "scaled_dot_product_attention"
_SLOWER = "torch's kernel is faster at this size on this GPU"


class _Layout(NamedTuple):
    """Stands for a tensor where bytes are counted."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def overrides() -> Iterator[tuple[str, str, Callable[..., Tensor]]]:
    """As for dropout, but no device's key gets a kernel: tracers would then stop decomposing the operator."""
    for key, applies in [("AutogradCPU", None), ("AutogradCUDA", None), ("Python", is_dtensor)]:
        yield OPERATOR, key, _override(torch.library.get_kernel(f"aten::{OPERATOR}", key).call_boxed, applies)
    original = torch.library.get_kernel(f"aten::{OPERATOR}", key := _torch.BEFORE_TRANSFORMS).call_boxed
    yield OPERATOR, key, tensors.before_transforms(OPERATOR, _override(original, lambda _: blocks.is_open()))
    yield OPERATOR, "BackendSelect", _override(_torch.device_kernel(OPERATOR), None)  # For inference mode.


def _override(original: Callable[..., Any], applies: Callable[[Tensor], bool] | None) -> Callable[..., Tensor]:
    @_torch.never_compiled_alone
    def kernel(
        dispatch_keys: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        given = query, key, value, attn_mask
        if 0 < dropout_p < 1 and (applies is None or applies(query)):
            options = scale, 0 if is_causal else None, enable_gqa
            if (output := eager.run(_plan, options, given, dropout_p, None, None)) is not None:
                return fused.for_caller(output)
            output = None if tensors.is_for_tracer(query) else take(given, dropout_p, is_causal, scale, enable_gqa)
            if output is not None:
                return output
        return original(dispatch_keys, *given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return kernel


def is_faster(query: Any, key: Any, value: Any, mask: Any, diagonal: int | None) -> bool:
    """For tensors or operands. On a GPU, torch's best kernels are for four axes, half precision and no mask.

    They take fewer products than ours. We make up for that only on Hopper, and only while we keep the bits.
    """
    is_torchs_best = (
        mask is None and query.dtype.itemsize == 2 and {len(each.shape) for each in (query, key, value)} == {4}
    )
    if query.device.type != "cuda" or not is_torchs_best or 0 in (*query.shape, *key.shape):
        return True
    is_hopper = torch.cuda.get_device_capability(query.device) == (9, 0)
    return is_hopper and bits_to_keep("auto", query, key, value, diagonal) > 0


def _plan(scale: float | None, diagonal: int | None, enable_gqa: bool, plan: Plan, *given: Any) -> Any:
    """For the usual call. It accepts nothing that `take` would not. Torch has applied autocast by now."""
    if any(each and each.negated for each in given) or not is_faster(given[0], given[1], given[2], given[3], diagonal):
        return None
    if (results := fused.plan_eagerly(scale, diagonal, enable_gqa, None, "auto", (), plan, *given)) is not None:
        is_recorded = any(each and each.requires_grad for each in given)
        report.count_runs(plan, OPERATOR, _bytes_not_saved(given[:3], diagonal) if is_recorded else 0)
    return results


def take(given: tuple[Any, ...], p: float, is_causal: bool, scale: float | None, enable_gqa: bool) -> Tensor | None:
    """Our result for a call that drops, or None if it is left to torch."""
    is_keyed, is_spread, reason = blocks.is_open(), is_dtensor(given[0]), None
    for each in given:
        if isinstance(each, Tensor):
            if is_dtensor(each) != is_spread:
                return None  # Torch has its own words for it.
            reason = reason or tensors.obstacle(each, is_keyed, (each.dtype,))
    if reason is None:
        try:
            call = calls.checked_call(given[0], given[1], given[2], given[3], is_causal, scale, enable_gqa)
        except (TypeError, ValueError):
            return None  # Likewise.
        reason = _obstacle(call, is_keyed, is_spread)
    if reason is not None:
        dropout.leave(OPERATOR, reason, is_keyed)
        return None
    output = attend(call, Source(calls.NAME, p, None, None, "auto", ()))
    report.count(OPERATOR, None, _bytes_not_saved(call.tensors[:3], call.diagonal) if output.requires_grad else 0)
    return output


def _obstacle(call: calls.Call, is_keyed: bool, is_spread: bool) -> str | None:
    if is_spread and not _has_usual_splits(call):
        return "its keys or its head size are split over ranks"
    if is_keyed:
        return None
    if fused.is_empty(call):
        return "it is empty"
    # DTensors are taken even where we are slower, since torch's own masks depend on how they are split.
    return fused.obstacle(call, ()) or (None if is_spread or is_faster(*call.tensors, call.diagonal) else _SLOWER)


def _bytes_not_saved(operands: Sequence[Any], diagonal: int | None) -> int:
    """On a GPU torch keeps no mask, so our bits count against us. On the CPU it keeps three matrices of float32."""
    dtype, device = operands[0].dtype, operands[0].device
    query, key, value = (
        _Layout((math.prod(each.shape[:-3]), *calls.padded(each.shape, 3)[-3:]), dtype, device) for each in operands
    )
    if 0 in query.shape or 0 in key.shape or dtype not in DTYPES:
        return 0
    theirs = 0 if device.type == "cuda" else 12 * query.shape[2] * key.shape[2]
    return query.shape[0] * query.shape[1] * (theirs - bits_to_keep("auto", query, key, value, diagonal))  # type: ignore[no-any-return]


def _has_usual_splits(call: calls.Call) -> bool:
    """Keys that are cut along their length are left to torch: its context parallelism may have reordered them."""

    def cuts_none_of(last_axes: int, operand: Any) -> bool:
        return all(
            each.dim % operand.dim() < operand.dim() - last_axes
            if type(each) is torch.distributed.tensor.Shard
            else each.is_replicate() or each.is_partial()
            for each in operand.placements
        )

    return len(call.shape) <= 4 and all(map(cuts_none_of, (1, 2, 2), call.tensors))
