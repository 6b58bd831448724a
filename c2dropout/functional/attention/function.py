"""The public function, and the choice of its route."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional import arguments, eager
from c2dropout.functional.adapters import dtensor, recorded, scripted
from c2dropout.functional.arguments import Save, ShardPlace, hand_over, is_proxy
from c2dropout.functional.attention import calls, fused, separate
from c2dropout.functional.attention.calls import NAME, Call
from c2dropout.functional.ops import registration
from c2dropout.functional.source import Source
from c2dropout.kernels.mask.key import Key, from_words, to_words
from c2dropout.kernels.mask.rules import check_ratio
from c2dropout.kernels.mask.shards import Shard

_original = torch.nn.functional.scaled_dot_product_attention  # A program may put ours in its place.


@scripted.twin(scripted.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dropout_key: Key | None = None,
    generator: torch.Generator | None = None,
    save: Save = "auto",
    shard: ShardPlace | None = None,
) -> Tensor:
    """dropout(softmax(scale * query @ key.mT + attn_mask)) @ value, without ever building the matrix of scores.

    The dropout mask is `keep_mask((batch, heads, queries, keys), dropout_p, dropout_key)`. Operands of other ranks
    broadcast as in a matrix product, and the mask then has the shape of their scores.

    Args:
        query: (batch, heads, queries, head size), with any strides. It may be a DTensor, if all the operands are.
        key: (batch, heads, keys, head size).
        value: (batch, heads, keys, size of a value).
        attn_mask: Broadcasts to the scores. It is true where a query sees a key, or else is added to the scores and
            may need a gradient. It may also be a CausalBias.
        dropout_p: The chance that a weight is dropped. At 0 this is torch's own function, so pass 0 in eval mode.
        is_causal: Query i sees only the keys up to i. It applies together with `attn_mask`.
        scale: By default 1 / sqrt(head size).
        enable_gqa: Lets the key and the value have fewer heads, each serving a run of the query's.
        dropout_key: Names the dropout mask, so that nothing is drawn from a generator.
        generator: Gives that key, in place of the default generator for the query's device.
        save: What backward keeps of the dropout mask: "bits" is one bit for each score, "key" is nothing, so that it
            draws the mask again, and "auto" is the bits while they are no larger than the query, key and value.
        shard: (global_shape, start) of the dropout mask, if the call has only a part of the batch, the heads or the
            queries. `is_causal` then goes by the queries' global positions.

    Returns:
        (batch, heads, queries, size of a value), in the query's type. A query that sees no key gives zeros.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range, the shapes do not fit, or `shard`
            cuts the keys.
    """
    if type(query) is Tensor and type(dropout_p) is float and shard is None and not is_dynamo_compiling():
        if dropout_p == 0 and dropout_key is None and generator is None and save == "auto":
            return _torchs(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa)
        if type(is_causal) is bool and type(enable_gqa) is bool and (scale is None or type(scale) is float):
            kind = "cuda" if query.is_cuda else "cpu"
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            options = scale, 0 if is_causal else None, enable_gqa, autocast, save, ()
            output: Tensor | None = eager.run(
                fused.plan_eagerly, options, (query, key, value, attn_mask), dropout_p, dropout_key, generator
            )
            if output is not None:
                return fused.for_caller(output)
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if any(map(is_proxy, (*given, dropout_key))):
        own = dict(dropout_key=dropout_key, generator=generator, save=save, shard=shard)
        return hand_over(scaled_dot_product_attention, *given, **own)  # type: ignore[no-any-return]
    return _route(given, dropout_key, generator, save, shard)


def _torchs(query: Any, key: Any, value: Any, mask: Any, p: Any, is_causal: Any, scale: Any, enable_gqa: Any) -> Tensor:
    return _original(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _warn(message: str) -> None:
    arguments.warn(f"{NAME}: {message}")


@_torch.never_compiled_alone
def _route(given: tuple[Any, ...], dropout_key: Any, generator: Any, save: Save, shard: Any) -> Tensor:
    """`given` has torch's eight arguments."""
    query, key, value, mask, p, is_causal, scale, enable_gqa = given
    if dropout_key is not None and not isinstance(dropout_key, Key):
        raise TypeError(f"{NAME}: dropout_key must be a c2dropout.Key, got {type(dropout_key).__name__}")
    arguments.check_options(NAME, True, generator, dropout_key, save)
    names_mask = dropout_key is not None or generator is not None or shard is not None
    is_spread = all(dtensor.is_dtensor(each) or each is None or calls.is_causal_bias(each) for each in given[:4])
    if not names_mask and not is_spread and recorded.is_recording():
        return _torchs(*given)
    p = check_ratio(p.item() if arguments.is_ratio_tensor(p, NAME) else p, f"{NAME}: dropout_p")
    if p == 0 and shard is None and not is_spread:
        return _torchs(*given)
    if (kind := calls.foreign_kind(query, key, value, mask)) is not None:
        if names_mask:
            raise TypeError(f"{NAME}: dropout_key, generator and shard need dense tensors, got {kind}")
        _warn(f"c2dropout has no kernel for {kind}, so torch's own attention runs")
        return _torchs(*given)
    if p > 0 and arguments.is_traced_by_jit() and not calls.is_causal_bias(mask):
        # As one operator, since the tracer would warn of each size that is compared, and then keep the outcome.
        place = () if shard is None else arguments.shard_for_shape(NAME, (0,) * max(query.dim(), key.dim()), shard)
        words = [] if dropout_key is None else to_words(dropout_key)
        own = words, generator, save, list(place)
        return torch.ops.c2dropout.scaled_dot_product_attention(*given[:4], p, *given[5:], *own)  # type: ignore[no-any-return]
    call = calls.checked_call(query, key, value, mask, is_causal, scale, enable_gqa)
    source = Source(NAME, p, generator, dropout_key, save, calls.checked_shard(call, mask, shard))
    return attend(call, source)


def attend(call: Call, source: Source) -> Tensor:
    if any(map(dtensor.is_dtensor, call.tensors)):
        return _attend_in_shards(call, source)
    if source.p == 0:
        return _attend_without_dropout(call, source.shard)
    if source.is_keyed(call.query) and not _torch.is_transforming():  # There the separate dropout takes its own key.
        source = source.with_next_key(call.shape, has_samples=len(call.shape) > 2)
    if not fused.is_empty(call):
        if (reason := fused.obstacle(call, source.shard)) is None:
            return fused.attend(call, source)
        _warn(f"{reason}, so separate operators build the whole matrix of scores")
    return separate.attend(call, source.shard, source.dropout)


def _attend_without_dropout(call: Call, shard: Shard) -> Tensor:
    """Torch's function knows only the diagonal that starts at the first query, and may refuse a mask beside it."""
    if fused.is_empty(call):  # Torch's may leave an operand out of the graph, and other ranks wait for its gradient.
        return separate.attend(call, shard, lambda weights: weights)
    mask, is_causal = call.mask, call.diagonal is not None
    if is_causal and (mask is not None or call.diagonal or (shard and shard[-2])):
        seen, is_causal = separate.causal_mask(call, shard), False
        mask = seen if mask is None else torch.where(seen, mask, False if mask.dtype is torch.bool else -math.inf)
    elif mask is not None and mask.dim() < 2:
        mask = mask.expand(call.shape[-2:])
    is_grouped = call.is_grouped(call.key) or call.is_grouped(call.value)
    return _torchs(call.query, call.key, call.value, mask, 0.0, is_causal, call.scale, is_grouped)


def _attend_in_shards(call: Call, source: Source) -> Tensor:
    """The query's placements decide. Each rank gets all the keys and values that its queries attend to."""
    query, leading = call.query, call.shape[:-2]
    if not dtensor.is_dtensor(query):
        raise dtensor.mixed(NAME, "query")
    if query.shape[:-2] != leading:
        query = query.expand(*leading, *query.shape[-2:])
    if fused.has_larger_value(call):
        raise ValueError(f"{NAME}: a DTensor value must not have a larger batch or more heads than the scores")
    result_shape = torch.Size((*call.shape[:-1], call.value.shape[-1]))
    if dtensor.is_elsewhere(query):
        nowhere = dtensor.split_of(NAME, source.dropout(query), source.shard, 1)._replace(shape=result_shape)
        return nowhere.joined(query.to_local())  # type: ignore[attr-defined, no-any-return]
    split, source = source.split(query, 1)
    scores = split._replace(shape=torch.Size(call.shape))
    shard = scores.shard()
    splits = split, _split_of_keys(call, split, call.key), _split_of_keys(call, split, call.value), scores
    roles = zip(splits, ("query", "key", "value", "attn_mask"), (query, *call.tensors[1:]), strict=True)
    wholes = [own.matched(NAME, role, each) for own, role, each in roles]
    parts = [own.local(each) for own, each in zip(splits, wholes, strict=True)]
    for index in (1, 2):
        if call.is_grouped(wholes[index]) and splits[index].shape[-3] != wholes[index].shape[-3]:
            heads = torch.arange(parts[0].shape[-3], device=parts[0].device) + shard[-3]
            parts[index] = parts[index].index_select(-3, heads // (call.heads // wholes[index].shape[-3]))
    shape = *parts[0].shape[:-1], call.shape[-1]
    local = Call(parts[0], parts[1], parts[2], parts[3], call.scale, call.diagonal, shape)
    part, is_copy = attend(local, source._replace(shard=shard)), source.p > 0 and fused.copies_output(query)
    output = split._replace(shape=result_shape).joined(part, None if is_copy else query)
    return dtensor.watched(output, None if is_copy else output, *wholes)


def _split_of_keys(call: Call, split: dtensor.Split, operand: Tensor) -> dtensor.Split:
    """Like the query's, but the length is never cut, and grouped heads are only if each rank has whole groups."""
    leading = list(call.shape[:-2])
    if call.is_grouped(operand):
        ranks = math.prod([split.mesh.size(each) for each, axis in enumerate(split.axes) if axis == len(leading) - 1])
        leading[-1] = operand.shape[-3] if operand.shape[-3] % ranks == 0 else -1
    return split._replace(shape=torch.Size((*leading, -1, -1)))


def _for_torchscript(*given: Any) -> Tensor:
    """The dispatcher leaves out the last arguments if they have their default values."""
    defaults: tuple[Any, ...] = None, None, None, None, 0.0, False, None, False, [], None, "auto", []
    *theirs, words, generator, save, shard = *given, *defaults[len(given) :]
    place = (shard[: len(shard) // 2], shard[len(shard) // 2 :]) if shard else None
    key = from_words(words) if words else None
    return scaled_dot_product_attention(*theirs, dropout_key=key, generator=generator, save=save, shard=place)


registration.define_composite(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False, SymInt[] dropout_key=[], "
    'Generator? generator=None, str save="auto", SymInt[] shard=[]) -> Tensor',
    _for_torchscript,
)
