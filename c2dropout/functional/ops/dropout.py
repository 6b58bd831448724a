"""Plain and alpha dropout as operators, and their gradient on either route."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout import _torch, kernels
from c2dropout.functional import keys
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import registration
from c2dropout.kernels import operands, plans
from c2dropout.kernels.dropout import plan_dropout, plan_mask
from c2dropout.kernels.mask.key import save_key, to_words
from c2dropout.kernels.mask.layout import Axes, canonical_axes, mask_size
from c2dropout.kernels.mask.packing import FEWEST_SAVED_BYTES, packed_size
from c2dropout.kernels.mask.shards import Shard, has_elements, runs_for
from c2dropout.kernels.plans import KEY, Operand, Plan


class DropoutGradient(NamedTuple):
    """As eager.Gradient."""

    axes: Axes
    alpha: bool
    shard: Shard

    def plan(self, plan: Plan, gradient: Operand, packed_mask: Operand | None = None) -> Any:
        if packed_mask is not None:
            plan.forget_key()
        runs = runs_for(gradient.shape, self.shard, self.axes)
        return plan_dropout(False, self.axes, runs, plan, gradient, packed_mask, None)

    def watched(self, p: float, key: Any, gradient: Tensor, bits: Tensor | None = None) -> Any:
        return (apply_saved(gradient, keys.to_tensor(key, gradient.device) if bits is None else bits, p, *self),)


def _plan(axes: Axes, alpha: bool, save_bits: bool, shard: Shard, plan: Plan, input: Operand) -> Any:
    axes = canonical_axes(axes, len(input.shape))
    saved = operands.new_bits(plan, mask_size(input.shape, axes)) if save_bits else plan.new([2], torch.int64)
    if not save_bits:
        plan.call(save_key, KEY, saved)
    runs = runs_for(input.shape, shard, axes)
    return *plan_dropout(alpha, axes, runs, plan, input, saved if save_bits else None, None), saved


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
) -> Any:
    rule = kernels.rule_for(p, "alpha" if alpha else "plain")
    if not (words or generator or (token is not None and token.numel())) and blocks.is_open():
        # A call from TorchScript or a recorded program. Its backward pass can do without the shard if it has the bits.
        taken, shard = blocks.take(x.shape, shard, canonical_axes(axes, x.dim()), has_samples=save_bits)
        words = to_words(taken)
    key = keys.from_arguments(x, words if words or has_elements(x.shape, shard) else [0, 0], token, generator)
    return plans.run(_plan, (tuple(axes), alpha, save_bits, tuple(shard)), (x,), rule, key)


def _plan_bits(shape: tuple[int, ...], axes: Axes, shard: Shard, plan: Plan, input: Operand) -> Any:
    axes = canonical_axes(axes, len(shape))
    return plan_mask(mask_size(shape, axes), runs_for(shape, shard, axes), plan)


def _draw_bits(
    like: Tensor, shape: list[int], p: float, axes: list[int], words: list[int], token: Tensor | None, shard: Shard
) -> Any:
    options, rule = (tuple(shape), tuple(axes), tuple(shard)), kernels.rule_for(p)
    return plans.run(_plan_bits, options, (like,), rule, keys.from_arguments(like, words, token, None))[0]


def _backward(grad: Tensor, saved: Tensor, p: float, axes: list[int], alpha: bool, shard: Shard = ()) -> Any:
    gradient = DropoutGradient(canonical_axes(axes, grad.dim()) if axes else (), alpha, tuple(shard))
    key, bits = (None, saved) if saved.dtype is torch.uint8 else (keys.from_tensor(saved), None)
    rule = kernels.rule_for(p, "alpha" if alpha else "plain")
    return plans.run(DropoutGradient.plan, (gradient,), (grad, bits), rule, key)[0]


def _fake_bits(like: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    size = packed_size(mask_size(shape, canonical_axes(axes, len(shape))))
    return like.new_empty(torch.sym_max(size, FEWEST_SAVED_BYTES), dtype=torch.uint8)


def fake_saved(x: Tensor, axes: Sequence[int], save_bits: bool) -> Tensor:
    return _fake_bits(x, x.shape, axes) if save_bits else x.new_empty(2, dtype=torch.int64)


def _fake_forward(x: Tensor, p: float, axes: list[int], alpha: bool, save_bits: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), fake_saved(x, axes, save_bits)


class C2DropoutOperator(torch.autograd.Function):
    """The derivatives of either operator: the mask's own linear map, in whichever direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Tensor, Tensor, float, list[int], bool, Shard]) -> Tensor:
        y, saved, *ctx.options = call
        # A key stays out of the saved tensors, as in eager.Recipe.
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
        with _torch.with_forward_mode():
            return _masked(ctx, tangent)


_attach = _torch.bare_apply(C2DropoutOperator)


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
    return _attach(x, (*results, p, axes, alpha, shard)), results[1]


def _attach_backward(result: Tensor, grad: Tensor, *arguments: Any) -> Any:
    return _attach(grad, (result, *arguments))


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
    _, _, words, token, *_ = rest
    is_random = not words or token is not None
    if is_random and info.randomness == "error":
        raise RuntimeError('vmap: dropout is random, so it needs randomness="same" or "different"')
    own_masks = is_random and info.randomness == "different"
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
# for a new one. Beside a key, such a token has vmap treat the call as random. `shard` is as in shards.py. The second
# result is the packed mask, or else the key.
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
# The bits that FORWARD would save for an input of this shape, on the device of `like`.
DRAW_BITS = registration.define(
    "draw_bits(Tensor like, SymInt[] shape, float p, int[] axes, SymInt[] key, Tensor? token, SymInt[] shard) "
    "-> Tensor",
    run=_draw_bits,
    fake=lambda like, shape, _, axes, *__: _fake_bits(like, shape, axes),
    attach=lambda bits, *_: bits,
    tags=[torch.Tag.nondeterministic_seeded],
)
# The key that FORWARD would draw on the token's device.
DRAW_KEY = registration.define(
    "draw_key(Tensor token, Generator? generator=None) -> Tensor",
    run=lambda token, generator=None: keys.to_tensor(keys.next_key(token, generator), token.device),
    fake=lambda token, *_: token.new_empty(2, dtype=torch.int64),
    attach=lambda key, *_: key,
    tags=[torch.Tag.nondeterministic_seeded],
)
