"""Dropout in one pass with its neighbours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout.functional import (
    arguments,
    distributed,
    fused_library,
    keys,
    masking,
    norm_library,
    recorded,
    registration,
    scripted,
)
from c2dropout.functional.arguments import Placement, Save, hand_over, is_stand_in
from c2dropout.functional.forms import dropout
from c2dropout.functional.routing import can_overwrite, route, takes_torchs_operators
from c2dropout.kernels import Key, activations, checks, replay, torch_private
from c2dropout.kernels import fused as fused_kernels
from c2dropout.kernels import norm as norm_kernels
from c2dropout.kernels.cuda import AnyKey
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.jobs import GATED
from c2dropout.kernels.shards import Shard


class _Source(NamedTuple):
    """Where a call's mask comes from."""

    generator: torch.Generator | None
    key: AnyKey | None
    save: Save
    shard: Shard

    def dropout(self, x: Tensor, p: Any) -> Tensor:
        return route("dropout", x, p, True, False, (), False, self.generator, self.key, self.save, self.shard)

    def pass_by(self, x: Tensor, p: Any) -> Tensor:
        """On a rank outside the mesh of `x`, only takes the key that the others do."""
        return self.dropout(x, 0.5 if distributed.is_dtensor(p) else p)


def _split(
    name: str, x: Tensor, p: Any, source: _Source, whole_axes: int = 0
) -> tuple[distributed.Split, float | Tensor, _Source]:
    """For a call on DTensors: how it is shared out, and the ratio and the source for this rank's part."""
    split = distributed.split_of(name, x, source.shard, whole_axes)
    ratio = p.full_tensor() if distributed.is_dtensor(p) else p
    key = distributed.common_key(x, ratio, source.generator) if source.key is None else source.key
    return split, ratio, _Source(None, key, source.save, split.shard())


def _ratio(name: str, p: Any) -> float | Tensor:
    """A tensor's value is checked when a kernel needs it."""
    return p if arguments.is_ratio_tensor(p, name) and p.is_floating_point() else arguments.ratio(p, name)


def _check_tensors(name: str, input: Tensor, **operands: Any) -> None:
    checks.check_storage(name, input=input, **operands)
    for role, operand in operands.items():
        if not isinstance(operand, Tensor) and (operand is not None or role == "weight"):
            raise TypeError(f"{name}: {role} must be a torch.Tensor, got {type(operand).__name__}")
        if operand is not None and operand.device != input.device:
            raise ValueError(f"{name}: {role} is on {operand.device}, but the input is on {input.device}")


def _warn(name: str, reason: str) -> None:
    if not torch.compiler.is_compiling():
        warn_once(f"{name}: {reason}, so it takes separate passes")


def _must_be_unfused(name: str, p: float | Tensor, operands: list[Tensor]) -> bool:
    if not isinstance(p, Tensor) and p == 0 and recorded.is_recording():
        return True  # So that the program needs no operator of ours.
    if torch_private.is_transforming() or torch_private.has_forward_mode():
        _warn(name, "it is under torch.func or forward-mode AD")
        return True
    for operand in operands:
        if (kind := arguments.unsupported(operand)) is not None:
            _warn(name, f"there is no kernel for {kind}")
            return True
    return False


def _runs_directly(operands: list[Tensor], p: float | Tensor, generator: torch.Generator | None) -> bool:
    if generator is not None and not is_dynamo_compiling():
        replay.step(keys.check_generator, generator, operands[0])
    return masking.are_direct(*operands, p if isinstance(p, Tensor) else None)


def _settled(p: float | Tensor, is_direct: bool) -> float | Tensor:
    """The ratio as it is now, if that costs nothing. A schedule may then move on before the backward pass."""
    return p.item() if is_direct and isinstance(p, Tensor) and p.is_cpu and not _is_capturing() else p


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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
    shard: Placement | None = None,
) -> Tensor:
    """dropout(activation(input + bias)) + residual, as one pass forward and one backward. Each part is optional.

    The mask is the one that `dropout` would use, and the other keywords are as there. `activation` is "relu", "gelu",
    "gelu_tanh" or "silu". `bias` has the shape of the input's last axes, and `residual` that of the input; anything
    else that broadcasts takes a pass of its own, with a warning. `p` may be a 0-d tensor.

    ReLU always saves one bit per element, and nothing else. The other activations save the input, so they refuse
    `inplace` when a gradient is needed.
    """
    if not isinstance(input, Tensor) or is_stand_in(bias) or is_stand_in(residual):
        options = dict(bias=bias, activation=activation, residual=residual, generator=generator, key=key, save=save)
        return hand_over(fused_dropout, input, p, training, inplace, **options, shard=shard, always=always)  # type: ignore[no-any-return]
    if bias is None and activation is None and residual is None and not isinstance(p, Tensor):
        p = arguments.ratio(p, "fused_dropout")
        arguments.check_mode("fused_dropout", training)
        arguments.check_source("fused_dropout", generator, key, save)
        return dropout(input, p, training, inplace, always=always, generator=generator, key=key, save=save, shard=shard)
    return _check_and_fuse(input, p, training, inplace, bias, activation, residual, generator, key, save, shard, always)


@replay.repeatable
def _check_and_fuse(
    input: Tensor,
    p: float | Tensor,
    training: bool,
    inplace: bool,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    generator: torch.Generator | None,
    key: Key | None,
    save: Save,
    shard: Placement | None,
    always: bool,
) -> Tensor:
    _check_tensors("fused_dropout", input, bias=bias, residual=residual)
    p = _ratio("fused_dropout", p)
    arguments.check_mode("fused_dropout", training)
    arguments.check_source("fused_dropout", generator, key, save)
    fused_kernels.check_activation(activation, "fused_dropout: activation")
    if inplace and activation in GATED and _records(input, bias):
        raise ValueError(f"fused_dropout: the gradient of {activation} needs the input, so it cannot work in place")
    source = _Source(generator, key, save, arguments.flat_shard("fused_dropout", input, shard))
    if takes_torchs_operators(input, generator, key, source.shard):
        y = activations.activate(activation, input if bias is None else input + bias)
        y = recorded.dropout(y, p, training, always, False, (), False)
        y = y if residual is None else y + residual
    else:
        y = _fused(input, p if training or always else 0.0, inplace, bias, activation, residual, source)
    if not inplace or y is input:
        return y
    if y.dtype is not input.dtype:
        raise TypeError(f"fused_dropout: the result has type {y.dtype}, so it cannot overwrite a {input.dtype} input")
    return input.copy_(y)


def _records(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)


@torch_private.never_compiled_alone
def _fused(
    x: Tensor,
    p: float | Tensor,
    inplace: bool,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    source: _Source,
) -> Tensor:
    """The result, which is written over `x` only if that is asked for and a kernel can do it."""
    name, operands = "fused_dropout", [each for each in (x, bias, residual) if each is not None]
    if any(map(distributed.is_dtensor, operands)):
        return _fused_in_shards(x, p, bias, activation, residual, source)
    unfused = _must_be_unfused(name, p, operands)
    if source.shard and bias is not None and torch.broadcast_shapes(bias.shape, x.shape) != x.shape:
        raise ValueError(f"{name}: with shard=, the bias must not be larger than the input, got {list(bias.shape)}")
    if not unfused and not x.is_contiguous() and not isinstance(p, Tensor):
        _warn(name, "the input is not contiguous")  # A copy would be slower, and would change the layout.
        unfused = True
    if unfused:
        y = source.dropout(activations.activate(activation, x if bias is None else x + bias), p)
        return y if residual is None else y + residual
    if bias is not None and not fused_kernels.fits_last_axes(bias, x):
        _warn(name, "the bias does not have the shape of the input's last axes")
        return _fused(x + bias, p, False, None, activation, residual, source)
    if residual is not None and residual.shape != x.shape:
        _warn(name, "the residual does not have the input's shape")
        return _fused(x, p, False, bias, activation, None, source) + residual

    generator, key, save, shard = source
    is_direct = _runs_directly(operands, p, generator)
    p = _settled(p, is_direct)
    if is_direct and not _records(x, bias):
        save_bits = False
    elif activation == "relu":
        save_bits = True
    else:
        save_bits = (isinstance(p, Tensor) or p > 0) and arguments.saves_bits(save, x, ())
    given = x, bias, residual, activation, save_bits, *masking.arguments(p, key, generator, x, shard, is_direct)
    if not is_direct:
        return fused_library.FORWARD(*given)[0]  # type: ignore[no-any-return]
    records = _records(*operands)
    return fused_library.run_directly(x if inplace and can_overwrite(x, records) else None, records, *given)


def _fused_in_shards(
    x: Tensor, p: float | Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None, source: _Source
) -> Tensor:
    name = "fused_dropout"
    if bias is not None and torch.broadcast_shapes(bias.shape, x.shape) != x.shape:
        _warn(name, "the bias is larger than the input")
        return _fused(x + bias, p, False, None, activation, residual, source)
    if residual is not None and residual.shape != x.shape:
        _warn(name, "the residual does not have the input's shape")
        return _fused(x, p, False, bias, activation, None, source) + residual
    if distributed.is_elsewhere(x):
        return source.pass_by(x, p)
    split, p, source = _split(name, x, p, source)
    x, bias = split.matched(name, "input", x), split.matched(name, "bias", bias)
    parts = [split.local(each) for each in (x, bias, split.matched(name, "residual", residual))]
    y = _fused(parts[0], p, False, parts[1], activation, parts[2], source)
    if activation in GATED and _records(x, bias):
        y = distributed.watched(y, x, bias)
    return split.joined(y, None if isinstance(p, Tensor) else x)  # type: ignore[no-any-return]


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
    shard: Placement | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of dropout(input) + residual, and that sum, as one pass forward and one backward.

    `norm` is "layer" or "rms", over the last axes that `weight` has the shape of. Both results have the type of the
    sum, whatever that of the parameters. The backward pass keeps the sum, and of the mask only its key.

    By default `eps` is that of torch.nn.LayerNorm or RMSNorm.
    """
    if not isinstance(input, Tensor) or is_stand_in(residual) or is_stand_in(weight):
        options = dict(norm=norm, eps=eps, always=always, generator=generator, key=key, shard=shard)
        return hand_over(dropout_add_norm, input, residual, weight, bias, p, training, **options)  # type: ignore[no-any-return]
    return _check_and_norm(input, residual, weight, bias, p, training, norm, eps, generator, key, shard, always)


@replay.repeatable
def _check_and_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    p: float | Tensor,
    training: bool,
    norm: str,
    eps: float | None,
    generator: torch.Generator | None,
    key: Key | None,
    shard: Placement | None,
    always: bool,
) -> tuple[Tensor, Tensor]:
    _check_tensors("dropout_add_norm", input, residual=residual, weight=weight, bias=bias)
    p = _ratio("dropout_add_norm", p)
    arguments.check_mode("dropout_add_norm", training)
    arguments.check_source("dropout_add_norm", generator, key, "auto")
    eps = scripted.default_eps(norm, input, residual) if eps is None else eps
    norm_kernels.check_options(norm, eps, "dropout_add_norm")
    source = _Source(generator, key, "auto", arguments.flat_shard("dropout_add_norm", input, shard))
    if not recorded.is_traced_by_jit():  # It would warn of each size that is compared.
        norm_kernels.check_shapes(input, residual, weight, bias)
    if takes_torchs_operators(input, generator, key, source.shard):
        dropped = recorded.dropout(input, p, training, always, False, (), False)
        return _add_and_norm(dropped, residual, weight, bias, norm, float(eps))
    return _normed(input, residual, weight, bias, p if training or always else 0.0, norm, float(eps), source)


def _add_and_norm(
    dropped: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, norm: str, eps: float
) -> tuple[Tensor, Tensor]:
    total = dropped.clone() if residual is None else dropped + residual
    return norm_library.normalise(total, weight, bias, norm, eps), total


@torch_private.never_compiled_alone
def _normed(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    p: float | Tensor,
    norm: str,
    eps: float,
    source: _Source,
) -> tuple[Tensor, Tensor]:
    operands = [each for each in (x, residual, weight, bias) if each is not None]
    name, (generator, key, _, shard) = "dropout_add_norm", source
    if any(map(distributed.is_dtensor, operands)):
        if distributed.is_elsewhere(x):
            return source.pass_by(x, p), x
        split, p, source = _split(name, x, p, source, weight.dim())
        roles = {"input": x, "residual": residual, "weight": weight, "bias": bias}
        wholes = [split.matched(name, role, each) for role, each in roles.items()]
        parts = [split.local(each) for each in wholes]
        y, total = _normed(parts[0], parts[1], parts[2], parts[3], p, norm, eps, source)
        total = split.joined(total)
        return split.joined(distributed.watched(y, total, wholes[2])), total
    if shard and list(shard[x.dim() - weight.dim() : x.dim()]) != list(weight.shape):
        raise ValueError(f"{name}: a norm needs whole rows, but shard= cuts them from {list(shard[: x.dim()])}")
    if _must_be_unfused(name, p, operands):
        return _add_and_norm(source.dropout(x, p), residual, weight, bias, norm, eps)
    is_direct = _runs_directly(operands, p, generator)
    given = masking.arguments(_settled(p, is_direct), key, generator, x, shard, is_direct)
    results = (norm_library.run_directly if is_direct else norm_library.FORWARD)(
        x, residual, weight, bias, norm, eps, *given
    )
    return results[0], results[1]


# For TorchScript. The dispatcher leaves out the last arguments if they have their default values.
def _fused_dropout_operator(*given: Any) -> Tensor:
    return fused_dropout(*given[:3], **dict(zip(("bias", "activation", "residual"), given[3:], strict=False)))


def _dropout_add_norm_operator(*given: Any) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"eps": 1e-5} | dict(zip(("norm", "eps"), given[6:], strict=False))
    return dropout_add_norm(*given[:6], **options)


for _overload, _p, _bias in [("", "float p=0.5", "Tensor? bias=None"), (".tensor_p", "Tensor p", "Tensor? bias")]:
    registration.define_composite(
        f"fused_dropout{_overload}(Tensor input, {_p}, bool training=True, Tensor? bias=None, str? activation=None, "
        "Tensor? residual=None) -> Tensor",
        _fused_dropout_operator,
    )
    registration.define_composite(
        f"dropout_add_norm{_overload}(Tensor input, Tensor? residual, Tensor weight, {_bias}, {_p}, "
        'bool training=True, str norm="layer", float eps=1e-05) -> (Tensor, Tensor)',
        _dropout_add_norm_operator,
    )
