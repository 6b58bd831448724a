"""Dropout as operators, for torch.compile, export, TorchScript, torch.func, and whatever else must see it.

Users' saved programs name these operators, so a schema may only gain arguments that have defaults.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.functional import keys, registration
from c2dropout.kernels import replay, torch_private
from c2dropout.kernels.layout import canonical_axes, mask_size
from c2dropout.kernels.packing import packed_size
from c2dropout.kernels.shards import Shard, has_elements, runs_for

_FEWEST_BYTES = 2  # Tracers treat sizes 0 and 1 apart, so a smaller mask would split a dynamic batch size at 8.


@replay.repeatable
def _forward(
    x: Tensor,
    p: float,
    axes: list[int],
    alpha: bool,
    save_bits: bool,
    words: list[int],
    token: Tensor | None,
    generator: torch.Generator | None = None,
    shard: Shard = (),
) -> tuple[Tensor, Tensor]:
    shared, rule = canonical_axes(axes, x.dim()) if axes else (), kernels.rule_for(p, "alpha" if alpha else "plain")
    runs, draws = runs_for(x.shape, shard, shared), has_elements(x.shape, shard)
    key = keys.from_arguments(x, words if words or draws else [0, 0], token, generator)
    if not save_bits:
        saved = keys.to_tensor(key, x.device)
        return kernels.run(x, rule, key, None, None, shared, runs), saved.clone() if saved is token else saved
    bits = kernels.bits_for(x, shared)
    return kernels.run(x, rule, key, bits, None, shared, runs), padded(bits)


def padded(bits: Tensor) -> Tensor:
    size = bits.numel()
    return bits if size >= _FEWEST_BYTES else torch.nn.functional.pad(bits, (0, _FEWEST_BYTES - size))


def unpadded(saved: Tensor, count: int) -> Tensor:
    return saved[: packed_size(count)] if saved.shape == (_FEWEST_BYTES,) else saved


@replay.repeatable
def _backward(grad: Tensor, saved: Tensor, p: float, axes: list[int], alpha: bool, shard: Shard = ()) -> Tensor:
    shared = canonical_axes(axes, grad.dim()) if axes else ()
    rule = kernels.rule_for(p, "alpha_slope" if alpha else "plain")
    if saved.dtype is not torch.uint8:
        return kernels.run(grad, rule, keys.from_tensor(saved), None, None, shared, runs_for(grad.shape, shard, shared))
    return kernels.run(grad, rule, None, unpadded(saved, mask_size(grad.shape, shared)), None, shared)


def fake_saved(x: Tensor, axes: Sequence[int], save_bits: bool) -> Tensor:
    size = packed_size(mask_size(x.shape, canonical_axes(axes, x.dim())))
    return (
        x.new_empty(torch.sym_max(size, _FEWEST_BYTES), dtype=torch.uint8)
        if save_bits
        else x.new_empty(2, dtype=torch.int64)
    )


def _fake_forward(x: Tensor, p: float, axes: list[int], alpha: bool, save_bits: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), fake_saved(x, axes, save_bits)


class C2DropoutOperator(torch_private.BareFunction):
    """The derivatives of either operator: the mask's own linear map, in whichever direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Tensor, Tensor, float, list[int], bool, Shard]) -> Tensor:
        y, saved, *ctx.options = call
        # A key stays out of the saved tensors, as in adoption.py: a checkpoint may run once each way, and counts them.
        ctx.key = None if saved.dtype is torch.uint8 else saved
        if ctx.key is None:
            ctx.save_for_backward(saved)
            ctx.save_for_forward(saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _masked(ctx, grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        with torch_private.with_forward_mode():
            return _masked(ctx, tangent)


def _masked(ctx: Any, x: Tensor) -> Any:
    return apply_saved(x, ctx.saved_tensors[0] if ctx.key is None else ctx.key, *ctx.options)


def apply_saved(grad: Tensor, saved: Tensor, p: float, axes: Sequence[int], alpha: bool, shard: Shard = ()) -> Any:
    """The backward operator, for a gradient of any layout. An embedding can give a sparse one, which stays so."""
    if grad.layout is torch.strided:
        return BACKWARD(grad, saved, p, axes, alpha, shard)
    ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad * BACKWARD(ones, saved, p, axes, alpha, shard)


def _attach_forward(
    results: tuple[Tensor, Tensor],
    x: Tensor,
    p: float,
    axes: list[int],
    alpha: bool,
    _: bool,
    _words: list[int],
    _token: Tensor | None,
    _generator: torch.Generator | None = None,
    shard: Shard = (),
) -> tuple[Tensor, Tensor]:
    return C2DropoutOperator.apply(x, (*results, p, axes, alpha, shard)), results[1]


def _attach_backward(result: Tensor, grad: Tensor, *arguments: Any) -> Any:
    return C2DropoutOperator.apply(grad, (result, *arguments))


def _batched(x: Tensor, dim: int | None, size: int, axes: Sequence[int], own_masks: bool) -> tuple[Tensor, list[int]]:
    """`x` with the batch as its first axis, and the axes along which its mask is then shared."""
    x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
    moved = [axis + 1 for axis in canonical_axes(axes, x.dim() - 1)]
    return x, moved if own_masks else [0, *moved]


def _batched_shard(shard: Shard, size: int) -> list[int]:
    rank = len(shard) // 2
    return [size, *shard[:rank], 0, *shard[rank:]] if shard else []


def _vmap_forward(
    info: Any, dims: Sequence[int | None], x: Tensor, p: float, axes: list[int], *rest: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int | None]]:
    """What is saved covers the whole batch. It is repeated for each sample to say that each has a mask of its own."""
    _, _, words, *_ = rest
    if not words and info.randomness == "error":
        raise RuntimeError('vmap: dropout is random, so it needs randomness="same" or "different"')
    own_masks = not words and info.randomness == "different"
    x, axes = _batched(x, dims[0], info.batch_size, axes, own_masks)
    y, saved = FORWARD(x, p, axes, *rest[:5], *(_batched_shard(shard, info.batch_size) for shard in rest[5:]))
    return ((y, saved.expand(info.batch_size, *saved.shape)), (0, 0)) if own_masks else ((y, saved), (0, None))


def _vmap_backward(
    info: Any,
    dims: Sequence[int | None],
    grad: Tensor,
    saved: Tensor,
    p: float,
    axes: list[int],
    alpha: bool,
    shard: Shard = (),
) -> tuple[Tensor, int]:
    grad, axes = _batched(grad, dims[0], info.batch_size, axes, own_masks=dims[1] is not None)
    if info.batch_size == 0:
        return grad.clone(), 0
    saved = saved if dims[1] is None else saved.select(dims[1], 0)
    return BACKWARD(grad, saved, p, axes, alpha, _batched_shard(shard, info.batch_size)), 0


# `key` is as key.to_words gives it. If it is empty, `token` is the key as two int64s, or else has no elements and asks
# for a new one. `shard` is as in shards.py. The second result is the packed mask, or else the key.
FORWARD = registration.define(
    "dropout_forward(Tensor input, float p, int[] axes, bool alpha, bool save_bits, SymInt[] key, Tensor? token, "
    "Generator? generator=None, SymInt[] shard=[]) -> (Tensor, Tensor)",
    run=_forward,
    fake=_fake_forward,
    attach=_attach_forward,
    vmap=_vmap_forward,
    tags=[torch.Tag.nondeterministic_seeded],
)
BACKWARD = registration.define(
    "dropout_backward(Tensor grad, Tensor saved, float p, int[] axes, bool alpha, SymInt[] shard=[]) -> Tensor",
    run=_backward,
    fake=lambda grad, *_: torch.empty_like(grad),
    attach=_attach_backward,
    vmap=_vmap_backward,
)
# The key that FORWARD would draw on the token's device.
DRAW_KEY = registration.define(
    "draw_key(Tensor token, Generator? generator=None) -> Tensor",
    run=lambda token, generator=None: keys.to_tensor(keys.next_key(token, generator), token.device),
    fake=lambda token, *_: token.new_empty(2, dtype=torch.int64),
    attach=lambda key, *_: key,
    tags=[torch.Tag.nondeterministic_seeded],
)
