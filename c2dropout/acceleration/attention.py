"""The override for torch's attention. It takes only the calls with dropout that our kernels fuse."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.acceleration.tensors import takes
from c2dropout.functional import eager
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.functional.attention import calls, fused
from c2dropout.functional.attention.function import attend
from c2dropout.functional.ops.attention import bits_to_keep
from c2dropout.functional.source import Source
from c2dropout.kernels.plans import Plan

OPERATOR = "scaled_dot_product_attention"


def overrides() -> Iterator[tuple[str, str, Callable[..., Tensor]]]:
    """As for dropout, but no device's key gets a kernel: tracers would then stop decomposing the operator."""
    for key in ("AutogradCPU", "AutogradCUDA", "Python"):
        yield OPERATOR, key, _override(torch.library.get_kernel(f"aten::{OPERATOR}", key).call_boxed, key == "Python")
    yield OPERATOR, "BackendSelect", _override(_torch.device_kernel(OPERATOR), False)  # For inference mode.


def _override(original: Callable[..., Any], only_dtensors: bool) -> Callable[..., Tensor]:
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
        tensors = query, key, value, attn_mask
        if 0 < dropout_p < 1 and (not only_dtensors or is_dtensor(query)):
            options = scale, 0 if is_causal else None, enable_gqa
            if (output := eager.run(_plan, options, tensors, dropout_p, None, None)) is not None:
                return fused.for_caller(output)
            if (call := _call_to_take(tensors, is_causal, scale, enable_gqa)) is not None:
                return attend(call, Source(calls.NAME, dropout_p, None, None, "auto", ()))
        return original(dispatch_keys, *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return kernel


def is_faster(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """For tensors or operands. On a GPU, torch's best kernels are for four axes, half precision and no mask.

    They take fewer products than ours. We make up for that only on Hopper, and only while we keep the bits.
    """
    is_torchs_best = (
        mask is None and query.dtype.itemsize == 2 and {len(each.shape) for each in (query, key, value)} == {4}
    )
    if query.device.type != "cuda" or not is_torchs_best or 0 in (*query.shape, *key.shape):
        return True
    return torch.cuda.get_device_capability(query.device) == (9, 0) and bits_to_keep("auto", query, key, value) > 0


def _plan(scale: float | None, diagonal: int | None, enable_gqa: bool, plan: Plan, *given: Any) -> Any:
    """For the usual call. It accepts nothing that `_call_to_take` would not. Torch has applied autocast by now."""
    if any(each and each.negated for each in given) or not is_faster(*given):
        return None
    return fused.plan_eagerly(scale, diagonal, enable_gqa, None, "auto", (), plan, *given)


def _call_to_take(
    tensors: tuple[Any, ...], is_causal: bool, scale: float | None, enable_gqa: bool
) -> calls.Call | None:
    given, is_spread = [each for each in tensors if each is not None], is_dtensor(tensors[0])
    if not all(is_dtensor(each) == is_spread and takes(each.to_local() if is_spread else each) for each in given):
        return None
    # DTensors are taken even where we are slower, since torch's own masks depend on how they are split.
    if not (is_spread or is_faster(*tensors)):
        return None
    try:
        call = calls.checked_call(tensors[0], tensors[1], tensors[2], tensors[3], is_causal, scale, enable_gqa)
    except (TypeError, ValueError):
        return None  # Torch has its own words for it.
    is_possible = (not is_spread or _has_usual_splits(call)) and not fused.is_empty(call)
    return call if is_possible and fused.obstacle(call, ()) is None else None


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
