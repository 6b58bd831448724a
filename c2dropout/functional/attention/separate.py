"""Attention from separate operators, which build the whole matrix of scores and can be differentiated at will."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout.functional.attention.calls import Call, autocast_type
from c2dropout.kernels.attention import scale_for
from c2dropout.kernels.mask.shards import Shard
from c2dropout.kernels.operands import real_type

_Dropout = Callable[[Tensor], Tensor]


def causal_mask(call: Call, shard: Shard) -> Tensor:
    """True where a query sees a key."""
    queries, keys = (torch.arange(size, device=call.query.device) for size in call.shape[-2:])
    return keys <= queries[:, None] + ((call.diagonal or 0) + (shard[-2] if shard else 0))


def attend(call: Call, shard: Shard, dropout: _Dropout) -> Tensor:
    with _without_autocast(call):
        weights = _weights(call, shard, _widened(call, call.query), _widened(call, call.key))
        return (dropout(weights) @ _widened(call, call.value)).to(call.query.dtype)


def gradients(call: Call, shard: Shard, dropout: _Dropout, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of the query, the key, the value and the scores, for operands in the kernels' form."""
    with _without_autocast(call):
        query, key, value, grad = (_widened(call, each) for each in (call.query, call.key, call.value, grad))
        weights, of_weights = _weights(call, shard, query, key), dropout(grad @ value.mT)
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        scale, groups = scale_for(call.scale, query), (call.key.shape[1], call.heads // call.key.shape[1])
        of_key, of_value = (
            each.reshape(each.shape[0], *groups, *each.shape[2:]).sum(2)
            for each in (of_scores.mT @ query * scale, dropout(weights).mT @ grad)
        )
        return of_scores @ key * scale, of_key, of_value, of_scores


def _without_autocast(call: Call) -> Any:
    kind = call.query.device.type
    return contextlib.nullcontext() if autocast_type(kind) is None else torch.autocast(kind, enabled=False)


def _widened(call: Call, operand: Tensor) -> Tensor:
    """In the type of the arithmetic, and with a head for each of the query's if they are grouped."""
    operand = operand.to(real_type(operand.dtype))
    return operand.repeat_interleave(call.heads // operand.shape[-3], -3) if call.is_grouped(operand) else operand


def _weights(call: Call, shard: Shard, query: Tensor, key: Tensor) -> Tensor:
    scores = query * scale_for(call.scale, query) @ key.mT
    if call.mask is not None:
        scores = torch.where(call.mask, scores, -math.inf) if call.mask.dtype is torch.bool else scores + call.mask
    if call.diagonal is not None:
        scores = torch.where(causal_mask(call, shard), scores, -math.inf)
    # The softmax of a row that sees no key is NaN, and would make the gradients so even if it were replaced afterwards.
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
