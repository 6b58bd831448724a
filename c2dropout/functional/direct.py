"""Dropout in eager mode when nothing is watching: straight to the kernels, with as little host time as possible."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import kernels
from c2dropout.functional import arguments, keys, library
from c2dropout.functional.adoption import Adopter
from c2dropout.functional.offsets import reserve
from c2dropout.kernels import _native, checks, replay, torch_private
from c2dropout.kernels.cuda import AnyKey
from c2dropout.kernels.layout import Axes
from c2dropout.kernels.shards import Shard, runs_for


def is_plain(x: Tensor) -> bool:
    """Whether the kernels take it as it is."""
    exact = type(x) is Tensor or type(x) is torch.nn.Parameter
    return exact and torch_private.is_ordinary(x) and x.dtype in checks.DTYPES


def serves(x: Tensor) -> bool:
    return torch_private.is_unobserved() and is_plain(x)


class C2Dropout(Adopter):
    """Its options are the first few of `_gradient`. The bits are saved if there is no key."""

    @staticmethod
    @torch_private.never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gradient(grad, *ctx.options, *(ctx.saved_tensors if ctx.options[1] is None else ())), None


@replay.repeatable
def _gradient(
    grad: Tensor, p: float, key: Any, axes: Axes = (), alpha: bool = False, shard: Shard = (), bits: Any = None
) -> Any:
    if is_dynamo_compiling() or torch.is_grad_enabled() or not serves(grad):
        saved = bits if key is None else keys.to_tensor(key, grad.device)
        return library.apply_saved(grad, saved, p, axes, alpha, shard)
    rule = kernels.rule_for(p, "alpha_slope" if alpha else "plain")
    return kernels.run(grad, rule, key, bits, None, axes, runs_for(grad.shape, shard, axes))


@replay.repeatable
def dropout(
    x: Tensor, p: float, key: AnyKey, axes: Axes, alpha: bool, inplace: bool, save: arguments.Save, shard: Shard
) -> Tensor:
    records = x.requires_grad and torch.is_grad_enabled()
    bits = kernels.bits_for(x, axes) if records and arguments.saves_bits(save, x, axes) else None
    rule = kernels.rule_for(p, "alpha" if alpha else "plain")
    y = kernels.run(x, rule, key, bits, x if inplace else None, axes, runs_for(x.shape, shard, axes))
    if not records:
        return y
    saved, options = ((), (p, key)) if bits is None else ((bits,), (p, None))
    rest = (axes, alpha, shard) if saved or axes or alpha or shard else ()  # Without them, the binding takes over.
    return replay.step(C2Dropout.apply, x, (y, saved, options + rest))  # type: ignore[no-any-return]


def _tools_for(index: int) -> tuple[_native.Shortcut | None, torch.Generator | None]:
    if index < 0:
        return kernels.backend_for(torch.device("cpu")).shortcut, None
    return kernels.backend_for(torch.device("cuda", index)).shortcut, torch.cuda.default_generators[index]


_eager = _native.Eager(
    observers=torch_private.OBSERVERS,
    tools_for=_tools_for,
    rule_for=kernels.rule_for,
    key_type=kernels.Key,
    draw_seed=keys.draw_seed,
    reserve=reserve,
    is_capturing=torch_private.is_capturing,
    attach=C2Dropout.apply,
    any_backward=C2Dropout.backward,
    largest_to_redraw=arguments.LARGEST_TO_REDRAW,
)
try_usual_dropout = _eager.forward
"""As `dropout`, for any input and p, a key from the default generator, and no options. It may decline with None."""
torch_private.call_in_backward(C2Dropout, _eager.backward)
