"""Dropout in one pass with a residual and a norm."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional import eager
from c2dropout.functional.adapters import dtensor, recorded, scripted
from c2dropout.functional.arguments import ShardPlace, hand_over, is_proxy, is_traced_by_jit
from c2dropout.functional.ops import norm as ops
from c2dropout.functional.ops import registration
from c2dropout.functional.source import Source, checked_source
from c2dropout.kernels import Key, operands
from c2dropout.kernels.mask.shards import Shard, runs_for
from c2dropout.kernels.norm import check_options, check_shapes, plan_forward
from c2dropout.kernels.plans import Operand, Plan

_Pair = tuple[Tensor, Tensor]


@scripted.twin(scripted.dropout_add_norm)
def dropout_add_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float | Tensor = 0.5,
    training: bool = True,
    *,
    norm: str = "layer",
    eps: float | None = None,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    shard: ShardPlace | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of dropout(input) + residual, as one pass forward and one backward.

    The arguments that are not listed here are those of `dropout`. Backward keeps the sum, and of the mask only its key.

    Args:
        residual: Has the input's shape, or is None.
        weight, bias: The norm's scale and shift. They have the shape of the last axes, which are those normalised.
        norm: "layer" or "rms".
        eps: Is added to the variance. By default it is that of torch.nn.LayerNorm or RMSNorm.

    Returns:
        The normalised sum and the sum. Both have the type of the sum, whatever that of the parameters.

    Raises:
        ValueError: The shapes or devices do not fit, or `shard` cuts the normalised axes.
    """
    if training is True and shard is None and (eps is None or type(eps) is float) and not is_dynamo_compiling():
        results: _Pair | None = eager.run(
            _plan, (norm, eps, ()), (input, residual, weight, bias, None), p, key, generator
        )
        if results is not None:
            return results
    if not isinstance(input, Tensor) or is_proxy(residual) or is_proxy(weight):
        options = dict(norm=norm, eps=eps, always=always, generator=generator, key=key, shard=shard)
        return hand_over(dropout_add_norm, input, residual, weight, bias, p, training, **options)  # type: ignore[no-any-return]
    p, source = checked_source("dropout_add_norm", input, p, training, always, generator, key, "auto", shard)
    if eps is None:
        eps = scripted.default_eps(norm, input, residual if isinstance(residual, Tensor) else None)
    check_options(norm, eps, "dropout_add_norm")
    eps = float(eps)
    if (results := source.eagerly(_plan, (norm, eps), input, residual, weight, bias)) is not None:
        return results  # type: ignore[no-any-return]
    source.check_tensors(input, residual=residual, weight=weight, bias=bias)
    if not is_traced_by_jit():  # It would warn of each size that is compared.
        check_shapes(input, residual, weight, bias)
    if source.is_recorded(input):
        dropped = recorded.dropout(input, p, training, always, False, (), False)
        return _add_and_norm(dropped, residual, weight, bias, norm, eps)
    return _normed(input, residual, weight, bias, norm, eps, source)


def _check_rows(x: Any, weight: Any, shard: Shard) -> None:
    whole = list(shard[: len(x.shape)])
    if shard and whole[-len(weight.shape) :] != list(weight.shape):
        raise ValueError(f"dropout_add_norm: a norm needs whole rows, but shard= cuts them from {whole}")


def _plan(
    norm: str,
    eps: float | None,
    shard: Shard,
    plan: Plan,
    input: Operand,
    residual: Any,
    weight: Any,
    bias: Any,
    p: Any,
) -> Any:
    if weight is None or not operands.are_floats(plan, input, residual, weight, bias):
        return None
    eps = scripted.default_eps(norm, input, residual) if eps is None else eps  # type: ignore[arg-type]
    y, total, statistics = plan_forward(norm, eps, runs_for(input.shape, shard), plan, input, residual, weight, bias, p)
    _check_rows(input, weight, shard)
    plan.keep_for_backward(
        ops.gradient_for(norm, eps, shard, input, residual, weight, bias), total, statistics, weight, p
    )
    return y, total


def _add_and_norm(
    dropped: Tensor, residual: Any, weight: Tensor, bias: Any, norm: str, eps: float
) -> tuple[Tensor, Tensor]:
    total = dropped.clone() if residual is None else dropped + residual
    return ops.normalise(total, weight, bias, norm, eps), total


@_torch.never_compiled_alone
def _normed(x: Tensor, residual: Any, weight: Tensor, bias: Any, norm: str, eps: float, source: Source) -> _Pair:
    if any(map(dtensor.is_dtensor, (x, residual, weight, bias))):
        if dtensor.is_elsewhere(x):
            return source.dropout(x), x
        split, source = source.split(x, weight.dim())
        roles = {"input": x, "residual": residual, "weight": weight, "bias": bias}
        wholes = [split.matched(source.name, role, each) for role, each in roles.items()]
        parts: Any = [split.local(each) for each in wholes]
        y, total = source.eagerly(_plan, (norm, eps), *parts) or _normed(
            parts[0], parts[1], parts[2], parts[3], norm, eps, source
        )
        total = split.joined(total)
        return split.joined(dtensor.watched(y, total, wholes[2])), total
    _check_rows(x, weight, source.shard)
    if source.must_be_unfused(x, residual, weight, bias):
        return _add_and_norm(source.dropout(x), residual, weight, bias, norm, eps)
    if source.is_keyed(x):  # A norm over every axis needs the whole tensor.
        source = source.with_next_key(x.shape, has_samples=weight.dim() < x.dim())
        if (results := source.eagerly(_plan, (norm, eps), x, residual, weight, bias)) is not None:
            return results  # type: ignore[no-any-return]
    results = ops.FORWARD(x, residual, weight, bias, norm, eps, *source.operator_arguments(x))
    return results[0], results[1]


def _for_torchscript(*given: Any) -> tuple[Tensor, Tensor]:
    """The dispatcher leaves out the last arguments if they have their default values."""
    options: dict[str, Any] = {"eps": 1e-5} | dict(zip(("norm", "eps"), given[6:], strict=False))
    return dropout_add_norm(*given[:6], **options)


for _overload, _p, _bias in [("", "float p=0.5", "Tensor? bias=None"), (".tensor_p", "Tensor p", "Tensor? bias")]:
    registration.define_composite(
        f"dropout_add_norm{_overload}(Tensor input, Tensor? residual, Tensor weight, {_bias}, {_p}, "
        'bool training=True, str norm="layer", float eps=1e-05) -> (Tensor, Tensor)',
        _for_torchscript,
    )
