"""Attention with dropout as operators, and its gradient on either route."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from c2dropout.functional import eager, keys
from c2dropout.functional.arguments import SAVES, check_storage
from c2dropout.functional.attention import separate
from c2dropout.functional.attention.calls import NAME, Call
from c2dropout.functional.ops import dropout, masking, registration
from c2dropout.kernels import attention, plans
from c2dropout.kernels.mask.packing import FEWEST_SAVED_BYTES, smaller
from c2dropout.kernels.mask.rules import rule_for
from c2dropout.kernels.mask.shards import Shard
from c2dropout.kernels.plans import Operand, Plan


def options_for(scale: float | None, diagonal: int | None, shard: Shard, query: Operand) -> attention.Options:
    return attention.Options(attention.scale_for(scale, query), diagonal is not None, shard, diagonal or 0)


def bits_to_keep(save: str, query: Any, key: Any, value: Any, diagonal: int | None, shard: Shard = ()) -> Any:
    """The bytes for each head, or 0, for tensors or operands.

    It compares no sizes, so one compiled graph serves the lengths on both sides of the limit.
    """
    size = attention.bits_shape(query, key, diagonal, shard)[2]
    if save != "auto":
        return size if save == "bits" else 0
    inputs = sum(math.prod(each.shape[1:]) for each in (query, key, value)) * query.dtype.itemsize
    return size * smaller(inputs // (query.shape[1] * size), 1)


class AttentionGradient(NamedTuple):
    """As eager.Gradient, for the query, the key, the value and the attention mask."""

    scale: float | None
    diagonal: int | None
    shard: Shard
    reaches_mask: bool

    def plan(
        self,
        plan: Plan,
        gradient: Operand,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand | None,
        output: Operand,
        statistics: Operand,
        packed_mask: Operand | None,
    ) -> Any:
        if plan.key_type is Tensor:
            return None  # The forward pass took the watched route.
        options = options_for(self.scale, self.diagonal, self.shard, query)
        given = gradient, query, key, value, mask, output, statistics, packed_mask
        return attention.plan_backward(options, self.reaches_mask, plan, *given)

    def watched(self, p: float, dropout_key: Any, grad: Tensor, *saved: Any) -> Any:
        (query, key, value, mask), (scale, diagonal, shard, reaches_mask) = saved[:4], self
        grad = grad if grad.layout is torch.strided else grad.to_dense()
        dropout_key = masking.as_tensor(dropout_key, query.device)
        if not masking.backward_is_differentiated():
            *found, of_mask = BACKWARD(grad, *saved, dropout_key, scale, diagonal, reaches_mask, p, shard)
            return *found, of_mask if reaches_mask else None
        check_storage(f"the backward pass of {NAME}", gradient=grad, query=query, key=key, value=value, attn_mask=mask)
        call = Call(query, key, value, mask, scale, diagonal, attention.mask_shape(query, key))
        # From the key, since only the back end that wrote the bits knows their order, and which of them it left out.
        drop = functools.partial(masking.apply_saved, saved=dropout_key, p=p, ratio=None, shard=shard)
        *found, of_scores = separate.gradients(call, shard, drop, grad)
        return *found, of_scores.sum_to_size(mask.shape) if reaches_mask else None


def _plan_forward(
    scale: float | None,
    diagonal: int | None,
    save: str,
    shard: Shard,
    plan: Plan,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
) -> Any:
    if save not in SAVES:
        raise ValueError(f'save must be "auto", "bits" or "key", got {save!r}')
    options = options_for(scale, diagonal, shard, query)
    attention.check(options, plan, query, key, value, mask)
    keeps_bits, saved_key = bits_to_keep(save, query, key, value, diagonal, shard) > 0, plan.new([2], torch.int64)
    output, statistics, bits = attention.plan_forward(options, keeps_bits, plan, query, key, value, mask, saved_key)
    return output, statistics, bits or plan.new([*query.shape[:2], FEWEST_SAVED_BYTES], torch.uint8), saved_key


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    diagonal: int | None,
    save: str,
    p: float,
    words: list[int],
    token: Tensor | None,
    generator: torch.Generator | None = None,
    shard: Shard = (),
) -> Any:
    rule, dropout_key = rule_for(p), keys.from_arguments(query, words, token, generator)
    return plans.run(_plan_forward, (scale, diagonal, save, tuple(shard)), (query, key, value, mask), rule, dropout_key)


def _fake_like(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It is slow to import.

    return like.new_empty_strided(shape, attention.dense_strides(shape, like.stride(), guard_or_false))


def _fake_forward(
    query: Tensor, key: Tensor, value: Tensor, _: Any, __: Any, diagonal: Any, save: str, *rest: Any
) -> Any:
    shard = rest[4] if len(rest) > 4 else ()
    size = torch.sym_max(bits_to_keep(save, query, key, value, diagonal, shard), FEWEST_SAVED_BYTES)
    return (
        _fake_like(query, (*query.shape[:3], value.shape[3])),
        query.new_empty(attention.statistics_shape(query), dtype=torch.float32),
        query.new_empty((*query.shape[:2], size), dtype=torch.uint8),
        dropout.fake_saved(query, (), False),
    )


def _if_written(bits: Tensor | None) -> Tensor | None:
    """None for the placeholder. Bits whose size is still symbolic are left for the backward operator to look at."""
    size = bits.shape[2] if bits is not None and bits.dim() == 3 else None
    return None if type(size) is int and size == FEWEST_SAVED_BYTES else bits


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output: Tensor,
    statistics: Tensor,
    bits: Tensor | None,
    saved_key: Tensor,
    scale: float | None,
    diagonal: int | None,
    reaches_mask: bool,
    p: float,
    shard: Shard = (),
) -> Any:
    gradient, bits = AttentionGradient(scale, diagonal, tuple(shard), reaches_mask), _if_written(bits)
    tensors = grad, query, key, value, mask, output, statistics, bits
    dropout_key = keys.from_tensor(saved_key) if bits is None else None
    *found, of_mask = plans.run(AttentionGradient.plan, (gradient,), tensors, rule_for(p), dropout_key)
    return *found, grad.new_empty(0) if of_mask is None else of_mask


def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    of_mask = mask.new_empty(mask.shape) if rest[6] else grad.new_empty(0)
    return *(_fake_like(each, each.shape) for each in (query, key, value)), of_mask


def _attach(results: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    (output, statistics, bits, saved_key), (scale, diagonal, _, p) = results, rest[:4]
    shard, reaches_mask = tuple(rest[7]) if len(rest) > 7 else (), mask is not None and mask.requires_grad
    recipe = AttentionGradient(scale, diagonal, shard, reaches_mask), rule_for(p), saved_key, True
    saved = query, key, value, mask, output, statistics, _if_written(bits)
    return eager.attach(query, key, value, mask, (output, saved, recipe)), statistics, bits, saved_key


# The operands are as in kernels/attention.py, and `diagonal` is as in a Call. `key`, `token` and `shard` are as for
# `dropout_forward`. The results are the output, the statistics, the bits or else a placeholder, and the key.
# Results follow the operands' strides, so the compiler must not change those.
FORWARD = registration.define(
    "attention_forward(Tensor queries, Tensor keys, Tensor values, Tensor? attn_mask, float? scale, SymInt? diagonal, "
    "str save, float p, SymInt[] key, Tensor? token, Generator? generator=None, SymInt[] shard=[]) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    run=_forward,
    fake=_fake_forward,
    attach=_attach,
    tags=[torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides],
)
# The gradients of the query, the key, the value and, if `mask_grad`, the attention mask.
BACKWARD = registration.define(
    "attention_backward(Tensor grad, Tensor queries, Tensor keys, Tensor values, Tensor? attn_mask, Tensor output, "
    "Tensor statistics, Tensor? bits, Tensor key, float? scale, SymInt? diagonal, bool mask_grad, float p, "
    "SymInt[] shard=[]) -> (Tensor, Tensor, Tensor, Tensor)",
    run=_backward,
    fake=_fake_backward,
    attach=registration.without_derivatives,
    tags=[torch.Tag.needs_exact_strides],
)


def _count_flops(per_query_size: int, per_value_size: int, query: Any, key: Any, value: Any) -> Any:
    """For so many matrix products over each head size. As in torch's count, a causal mask saves nothing."""
    return 2 * math.prod(query[:3]) * key[2] * (per_query_size * query[3] + per_value_size * value[3])


register_flop_formula(FORWARD.overloadpacket)(lambda *shapes, **_: _count_flops(1, 1, *shapes[:3]))
register_flop_formula(BACKWARD.overloadpacket)(lambda *shapes, **_: _count_flops(3, 2, *shapes[1:4]))
