"""Which calls the attention kernels take, and how a call gets to them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional import arguments, eager
from c2dropout.functional.arguments import Save
from c2dropout.functional.attention.calls import Call, broadcasts_to, cast_type, padded, without_repeats
from c2dropout.functional.ops import attention as ops
from c2dropout.functional.source import Source
from c2dropout.kernels import attention
from c2dropout.kernels.mask.shards import Shard
from c2dropout.kernels.plans import Operand, Plan


def plan_eagerly(
    scale: float | None,
    diagonal: int | None,
    enable_gqa: bool,
    autocast: torch.dtype | None,
    save: Save,
    shard: Shard,
    plan: Plan,
    query: Operand,
    key: Any,
    value: Any,
    mask: Any,
) -> Any:
    """Declines whatever must first be converted or reshaped, or is in error."""
    given = [each for each in (query, key, value, mask) if each]
    if not (key and value and plan.draws and save in arguments.SAVES and all(len(each.shape) == 4 for each in given)):
        return None
    if any(cast_type(each.dtype, autocast) is not each.dtype for each in given):
        return None
    options = ops.options_for(scale, diagonal, shard, query)
    if not (enable_gqa or key.shape[1] in (1, query.shape[1])) or not attention.takes(options, plan, *given):
        return None
    keeps_bits = (
        any(each.requires_grad for each in given) and ops.bits_to_keep(save, query, key, value, diagonal, shard) > 0
    )
    output, statistics, bits = attention.plan_forward(options, keeps_bits, plan, query, key, value, mask)
    gradient = ops.AttentionGradient(scale, diagonal, shard, bool(mask and mask.requires_grad))
    plan.keep_for_backward(gradient, query, key, value, mask, output, statistics, bits)
    return (output,)


def is_empty(call: Call) -> bool:
    """A size that depends on data counts as positive in compiled code, and the operator raises if it is not."""
    answers = [each.numel() == 0 for each in (call.query, call.key, call.value)]
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # It is slow to import.

        answers = [guard_or_false(each) for each in answers]
    return any(answers)


def has_larger_value(call: Call) -> bool:
    """Whether one matrix of scores serves several of the value's."""
    shape = call.value.shape
    return not broadcasts_to((*shape[:-3], 1) if call.is_grouped(call.value) else shape[:-2], call.shape[:-2])


def obstacle(call: Call, shard: Shard) -> str | None:
    """Why the kernels cannot take a call that is not empty, if they cannot."""
    query, value, leading = call.query, call.value, call.shape[:-2]
    if _torch.is_transforming() or _torch.has_forward_mode():
        return "it is under torch.func or forward-mode AD"
    if query.dtype not in attention.DTYPES:
        return f"there is no kernel for {query.dtype}"
    if query.shape[-1] > attention.LARGEST_HEAD or value.shape[-1] > attention.LARGEST_HEAD:
        return f"there is no kernel for a head size above {attention.LARGEST_HEAD}"
    # Compiled code leaves this check to the operator, since it would bound the lengths that the code accepts.
    if not is_compiling() and max(call.shape[-2:]) > attention.LONGEST:
        return "there is no kernel for a length above 2**30"
    if call.scale is not None and not attention.SMALLEST_SCALE < call.scale < attention.LARGEST_SCALE:
        return "there is no kernel for a scale that is not between 2**-100 and 2**100"
    if call.diagonal is not None and call.diagonal < 0:
        return "there is no kernel for a lower right CausalBias with more queries than keys"
    if has_larger_value(call):
        return "the value has a larger batch or more heads than the scores"
    if shard and len(leading) > 2 and tuple(shard[1 : len(leading) - 1]) != leading[1:-1]:
        return "there is no kernel for a shard that cuts any but the first of several batch axes"
    if not _has_kernels(query.device):
        return f"there is no kernel for {query.device}"
    return None


def _has_kernels(device: torch.device) -> bool:
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import constant

        return bool(constant(attention.runs_on, device))
    return attention.runs_on(device)


def attend(call: Call, source: Source) -> Tensor:
    """For a call with no `obstacle`."""
    tensors, shard = _in_four_axes(call), _shard_in_four_axes(source.shard)
    output: Tensor | None = None
    if not is_dynamo_compiling():
        options = call.scale, call.diagonal, True, None, source.save, shard
        output = eager.run(plan_eagerly, options, tensors, source.p, source.key, source.generator)
    if output is None:
        save = source.save if eager.records(*tensors) else "key"
        p, _, words, token, generator, _ = source.operator_arguments(call.query)
        output = ops.FORWARD(*tensors, call.scale, call.diagonal, save, p, words, token, generator, list(shard))[0]
    return for_caller(output if len(call.shape) == 4 else output.view(*call.shape[:-1], output.shape[-1]))


def copies_output(like: Tensor) -> bool:
    """Whether torch has no fused kernel with dropout for such a query or output.

    Its result is then contiguous and is not saved for backward, so programs may take any view of it or overwrite it.
    """
    return like.is_cpu or like.dim() != 4


def for_caller(output: Tensor) -> Tensor:
    """Makes the kernels' output as safe to use as torch's."""
    return output.clone(memory_format=torch.contiguous_format) if copies_output(output) else output


def _in_four_axes(call: Call) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The axes before the heads become one. That copies an operand only if there are several of them."""
    batch = padded(call.shape, 4)[:-3]

    def reshaped(operand: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
        shape = (*batch, heads, *padded(operand.shape, 2)[-2:])
        if operand.dim() != len(shape) or operand.shape != shape:
            operand = operand.expand(shape)
        return operand if len(batch) == 1 else operand.flatten(0, -4)

    def heads_of(operand: Tensor) -> int:
        return padded(operand.shape, 3)[-3]

    key, value, mask = call.key, call.value, call.mask
    if heads_of(key) != heads_of(value):
        key, value = (
            each.repeat_interleave(call.heads // heads_of(each), -3) if call.is_grouped(each) else each
            for each in (key, value)
        )
    shared = heads_of(value) if heads_of(key) == 1 else heads_of(key)
    if mask is not None:
        mask = without_repeats(mask) if len(batch) > 1 else mask
        is_common = all(size == 1 for size in mask.shape[:-3])
        mask = reshaped(mask, padded((), len(batch)) if is_common else batch, heads_of(mask))
    return reshaped(call.query, batch, call.heads), reshaped(key, batch, shared), reshaped(value, batch, shared), mask


def _shard_in_four_axes(shard: Shard) -> Shard:
    if not shard:
        return ()
    whole, start = padded(shard[: len(shard) // 2], 4), padded(shard[len(shard) // 2 :], 4, 0)
    inner = math.prod(whole[1:-3])
    return whole[0] * inner, *whole[-3:], start[0] * inner, *start[-3:]
