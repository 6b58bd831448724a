"""The forms of dropout, with the signatures of torch.nn.functional."""

import operator
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout.functional import eager
from c2dropout.functional.adapters import recorded, scripted
from c2dropout.functional.arguments import Save, ShardPlace, flat_shard, hand_over, ratio
from c2dropout.functional.routing import plan_eagerly, route
from c2dropout.kernels import Key
from c2dropout.kernels.mask.layout import Axes, canonical_axes

_NO_AXES = ()
_USUAL = dict(axes=(), always=False, generator=None, key=None, save="auto", shard=None)


@scripted.twin(scripted.dropout)
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    axes: int | Sequence[int] = _NO_AXES,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
    shard: ShardPlace | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and multiplies the others by 1 / (1 - p).

    Args:
        input: A float16, bfloat16, float32 or float64 tensor or DTensor, with any strides.
        p: The chance that an element is dropped, from 0 to 1. It may be a 0-d tensor.
        training: If false, nothing is dropped or drawn.
        inplace: Writes the result over `input`.
        axes: The axes along which the mask is shared.
        always: Drops whatever `training` says, even after an exported model has been moved to eval mode.
        generator: Gives the key, in place of the default generator for the input's device.
        key: Names the mask, so that nothing is drawn from a generator.
        save: What backward keeps: "bits" is one bit for each element of the mask, "key" is nothing, so that it draws
            the mask again, and "auto" is whichever is faster.
        shard: (global_shape, start), if the input is the part of a larger tensor that begins at `start`. It then gets
            that part of the mask. A DTensor needs none.

    Returns:
        A tensor with the input's shape, type and dense layout. If nothing is to be dropped, it is `input` itself.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range, or there is a key and a generator.
        RuntimeError: There is a `generator` in a checkpoint that is being recomputed.
    """
    if training is True and axes is _NO_AXES and shard is None and not inplace and not is_dynamo_compiling():
        y: Tensor | None = eager.run(plan_eagerly, (axes, False, False, save, ()), (input,), p, key, generator)
        if y is not None:
            return y
    if not isinstance(input, Tensor):
        options = dict(axes=axes, always=always, generator=generator, key=key, save=save, shard=shard)
        if options == _USUAL and recorded.is_traced_for_quantization(input):
            return torch.nn.functional.dropout(input, p, training)  # Conversion switches off only this function.
        return hand_over(dropout, input, p, training, inplace, **options)
    shared = () if axes is _NO_AXES else canonical_axes(axes, input.dim(), "dropout: axes")
    place = () if shard is None else flat_shard("dropout", input, shard)
    return route("dropout", input, p, training, inplace, shared, False, generator, key, save, place, always)


def _after(count: int, input: Tensor, name: str, drops: bool, p: float) -> Axes:
    """The axes after the first few."""
    if input.dim() < count and drops and p != 0:
        raise RuntimeError(f"{name}: the input must have an axis of channels, got shape {list(input.shape)}")
    return tuple(range(count, input.dim()))


def _warn_of_rank(name: str, input: Tensor, reading: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"{name}: a {input.dim()}-D input is read as {reading}, as in torch", stacklevel=3)


@scripted.twin(scripted.dropout1d)
def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
) -> Tensor:
    """Drops whole channels of an (N, C, L) or (C, L) input. The arguments and the result are those of `dropout`."""
    if not isinstance(input, Tensor):
        return hand_over(dropout1d, input, p, training, inplace, always=always, generator=generator, key=key, save=save)
    if input.dim() not in (2, 3):
        raise RuntimeError(f"dropout1d: the input must be (N, C, L) or (C, L), got shape {list(input.shape)}")
    return route("dropout1d", input, p, training, inplace, (input.dim() - 1,), False, generator, key, save, (), always)


@scripted.twin(scripted.dropout2d)
def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
) -> Tensor:
    """Drops whole channels of an (N, C, H, W) input. The arguments and the result are those of `dropout`."""
    if training is True and not inplace and type(input) is Tensor and input.ndim == 4 and not is_dynamo_compiling():
        y: Tensor | None = eager.run(plan_eagerly, ((2, 3), False, False, save, ()), (input,), p, key, generator)
        if y is not None:
            return y
    if not isinstance(input, Tensor):
        return hand_over(dropout2d, input, p, training, inplace, always=always, generator=generator, key=key, save=save)
    axes = _after(2, input, "dropout2d", training or always, p)
    if input.dim() != 4:
        _warn_of_rank("dropout2d", input, "(N, C, ...)")
    return route("dropout2d", input, p, training, inplace, axes, False, generator, key, save, (), always)


@scripted.twin(scripted.dropout3d)
def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
) -> Tensor:
    """Drops whole channels of (N, C, D, H, W) or (C, D, H, W). The arguments and the result are those of `dropout`."""
    if not isinstance(input, Tensor):
        return hand_over(dropout3d, input, p, training, inplace, always=always, generator=generator, key=key, save=save)
    axes = _after(2 if input.dim() == 5 else 1, input, "dropout3d", training or always, p)
    if input.dim() not in (4, 5):
        _warn_of_rank("dropout3d", input, "(C, ...)")
    return route("dropout3d", input, p, training, inplace, axes, False, generator, key, save, (), always)


@scripted.twin(scripted.alpha_dropout)
def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
) -> Tensor:
    """The dropout for SELU nets, which keeps a mean of 0 and a variance of 1 (Klambauer et al., 2017).

    The arguments and the result are those of `dropout`. As in torch, `training` is false by default.
    """
    if not isinstance(input, Tensor):
        return hand_over(
            alpha_dropout, input, p, training, inplace, always=always, generator=generator, key=key, save=save
        )
    return route("alpha_dropout", input, p, training, inplace, (), True, generator, key, save, (), always)


@scripted.twin(scripted.feature_alpha_dropout)
def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    always: bool = False,
    generator: torch.Generator | None = None,
    key: Key | None = None,
    save: Save = "auto",
) -> Tensor:
    """As `alpha_dropout`, for whole channels of an (N, C, ...) input."""
    if not isinstance(input, Tensor):
        return hand_over(
            feature_alpha_dropout, input, p, training, inplace, always=always, generator=generator, key=key, save=save
        )
    axes = _after(2, input, "feature_alpha_dropout", training or always, p)
    return route("feature_alpha_dropout", input, p, training, inplace, axes, True, generator, key, save, (), always)


def keep_mask(shape: int | Sequence[int], p: float, key: Key, *, device: torch.device | str | None = None) -> Tensor:
    """The mask that `key` names at ratio `p`, as a bool tensor on `device` that is true where an element is kept.

    `shape` is the input's. For dropout with `axes`, give those axes a size of 1.
    """
    if not isinstance(key, Key):
        raise TypeError(f"keep_mask: key must be a c2dropout.Key, got {type(key).__name__}")
    sizes = list(shape) if isinstance(shape, Sequence) else [operator.index(shape)]
    ones = torch.ones(sizes, dtype=torch.bfloat16, device=device)
    return route("keep_mask", ones, ratio(p, "keep_mask"), True, True, (), False, None, key, "auto").bool()
