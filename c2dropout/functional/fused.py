"""Dropout in one pass with a bias, an activation and a residual."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional import arguments, eager
from c2dropout.functional.adapters import dtensor, recorded, scripted
from c2dropout.functional.arguments import Save, ShardPlace, hand_over, is_proxy
from c2dropout.functional.forms import dropout
from c2dropout.functional.ops import fused as ops
from c2dropout.functional.ops import registration
from c2dropout.functional.source import Source, checked_source
from c2dropout.kernels import Key, activations, fused, operands
from c2dropout.kernels.backends.jobs import ACTIVATIONS, GATED
from c2dropout.kernels.mask.shards import Shard, runs_for
from c2dropout.kernels.plans import Operand, Plan


@scripted.twin(scripted.fused_dropout)
def fused_dropout(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
    shard: ShardPlace | None = None,
) -> Tensor:
    """dropout(activation(input + bias)) + residual, as one pass forward and one backward. Each part is optional.

    The mask is the one that `dropout` would use, and the arguments that are not listed here are as there.

    Args:
        bias: Has the shape of the input's last axes. Any other that broadcasts takes a pass of its own, and warns.
        activation: "relu", "gelu", "gelu_tanh" or "silu". Backward keeps one bit for each element with ReLU, whatever
            `save` says, and the input with the others.
        residual: Has the input's shape, or else is treated like such a bias.

    Returns:
        A tensor of the operands' promoted type.

    Raises:
        ValueError: `inplace` would overwrite an input that the activation's gradient needs.
    """
    has_parts = activation is not None or bias is not None or residual is not None
    if has_parts and training is True and shard is None and not inplace and not is_dynamo_compiling():
        y: Tensor | None = eager.run(
            _plan, (activation, False, save, ()), (input, bias, residual, None), p, key, generator
        )
        if y is not None:
            return y
    if not isinstance(input, Tensor) or is_proxy(bias) or is_proxy(residual):
        options = dict(bias=bias, activation=activation, residual=residual, generator=generator, key=key, save=save)
        return hand_over(fused_dropout, input, p, training, inplace, **options, shard=shard, always=always)  # type: ignore[no-any-return]
    p, source = checked_source("fused_dropout", input, p, training, always, generator, key, save, shard)
    fused.check_activation(activation, "fused_dropout: activation")
    if not has_parts and not isinstance(p, Tensor):
        return dropout(input, p, training, inplace, always=always, generator=generator, key=key, save=save, shard=shard)
    if inplace and activation in GATED and eager.records(input, bias):
        raise ValueError(f"fused_dropout: the gradient of {activation} needs the input, so it cannot work in place")

    overwrites = bool(inplace) and not is_dynamo_compiling() and eager.can_overwrite(input, bias, residual)
    y = source.eagerly(_plan, (activation, overwrites, save), input, bias, residual)
    if y is None:
        source.check_tensors(input, bias=bias, residual=residual)
        if source.is_recorded(input):
            y = activations.activate(activation, input if bias is None else input + bias)
            y = recorded.dropout(y, p, training, always, False, (), False)
            y = y if residual is None else y + residual
        else:
            y = _fused(input, bias, activation, residual, source)
    if not inplace or y is input:
        return y
    if y.dtype is not input.dtype:
        raise TypeError(f"fused_dropout: the result has type {y.dtype}, so it cannot overwrite a {input.dtype} input")
    return input.copy_(y)


def _plan(
    activation: str | None,
    inplace: bool,
    save: Save,
    shard: Shard,
    plan: Plan,
    input: Operand,
    bias: Any,
    residual: Any,
    p: Any,
) -> Any:
    fits = (not bias or fused.fits_last_axes(bias, input)) and (not residual or residual.shape == input.shape)
    if not (fits and input.contiguous and operands.are_floats(plan, input, bias, residual)):
        return None
    if activation not in ACTIVATIONS or save not in arguments.SAVES:
        return None
    reaches_input = input.requires_grad or (bias and bias.requires_grad)
    keeps_bits = reaches_input and (activation == "relu" or (plan.draws and arguments.saves_bits(save, input)))
    bits = operands.new_bits(plan, input.size) if keeps_bits else None
    output = (
        input if inplace and not input.negated and operands.result_type(input, bias, residual) is input.dtype else None
    )
    plan.keep_for_backward(*ops.gradient_for(activation, shard, input, bias, residual, p, bits))
    return fused.plan_forward(
        activation, runs_for(input.shape, shard), plan, input, bias, residual, output, bits, None, p
    )


@_torch.never_compiled_alone
def _fused(x: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None, source: Source) -> Tensor:
    """Takes apart whatever the kernels cannot do in one pass."""
    y: Tensor | None = source.eagerly(_plan, (activation, False, source.save), x, bias, residual)
    if y is not None:
        return y
    is_spread = any(map(dtensor.is_dtensor, (x, bias, residual)))
    enlarges = (
        (is_spread or len(source.shard) > 0)
        and bias is not None
        and torch.broadcast_shapes(bias.shape, x.shape) != x.shape
    )
    unfused = not is_spread and source.must_be_unfused(x, bias, residual)
    if enlarges and bias is not None and not is_spread:
        raise ValueError(
            f"fused_dropout: with shard=, the bias must not be larger than the input, got {list(bias.shape)}"
        )
    if not (is_spread or unfused or x.is_contiguous() or isinstance(source.p, Tensor)):
        source.warn("the input is not contiguous")  # A copy would be slower, and would change the layout.
        unfused = True
    if unfused:
        y = source.dropout(activations.activate(activation, x if bias is None else x + bias))
        return y if residual is None else y + residual
    if bias is not None and (enlarges if is_spread else not fused.fits_last_axes(bias, x)):
        source.warn("the bias does not have the shape of the input's last axes")
        return _fused(x + bias, None, activation, residual, source)
    if residual is not None and residual.shape != x.shape:
        source.warn("the residual does not have the input's shape")
        return _fused(x, bias, activation, None, source) + residual
    if is_spread:
        return _fused_in_shards(x, bias, activation, residual, source)
    if source.is_keyed(x):
        return _fused(x, bias, activation, residual, source.with_next_key(x.shape))

    drops = isinstance(source.p, Tensor) or source.p > 0
    save_bits = activation == "relu" or (drops and arguments.operator_saves_bits(source.save, x))
    return ops.FORWARD(x, bias, residual, activation, save_bits, *source.operator_arguments(x))[0]  # type: ignore[no-any-return]


def _fused_in_shards(x: Tensor, bias: Tensor | None, activation: str | None, residual: Any, source: Source) -> Tensor:
    if dtensor.is_elsewhere(x):
        return source.dropout(x)
    (split, source), name = source.split(x), source.name
    x, bias = split.matched(name, "input", x), split.matched(name, "bias", bias)
    parts = [split.local(each) for each in (x, bias, split.matched(name, "residual", residual))]
    y = _fused(parts[0], parts[1], activation, parts[2], source)
    if activation in GATED and eager.records(x, bias):
        y = dtensor.watched(y, x, bias)
    return split.joined(y, None if isinstance(source.p, Tensor) else x)  # type: ignore[no-any-return]


def _for_torchscript(*given: Any) -> Tensor:
    """The dispatcher leaves out the last arguments if they have their default values."""
    return fused_dropout(*given[:3], **dict(zip(("bias", "activation", "residual"), given[3:], strict=False)))


for _overload, _p in [("", "float p=0.5"), (".tensor_p", "Tensor p")]:
    registration.define_composite(
        f"fused_dropout{_overload}(Tensor input, {_p}, bool training=True, Tensor? bias=None, str? activation=None, "
        "Tensor? residual=None) -> Tensor",
        _for_torchscript,
    )
