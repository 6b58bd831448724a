"""The eager route: when nothing is watching, a call goes straight to its plan, and one autograd node records it.

    run(planner, options, tensors, p, key, generator)

gives the result, or else None: the call is being watched, or an argument is not of the usual kind. So a function may
try it first, and check and convert its arguments only if that fails. The planner is one of kernels/plans.py, and may
decline by returning None. For backward, it hands `plan.keep_for_backward` a `Gradient` and the operands to save.

`p` is a float, or the last of the tensors if the kernel reads it. Unless it is 0, a key is drawn where none is given.
In a `keyed()` block such a call is declined, since its key and its shard depend on the shape of its mask.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.functional import keys
from c2dropout.functional.keys import blocks
from c2dropout.functional.keys.generators import source
from c2dropout.kernels import _native, plans
from c2dropout.kernels.mask.rules import Rule, rule_for


class Gradient(Protocol):
    """A hashable value that describes one backward pass. Each method gives a gradient, or None, for every input."""

    def plan(self, plan: plans.Plan, *gradients_and_saved: Any) -> Any:
        """The planner for the eager route."""

    def watched(self, p: float, key: Any, *gradients_and_saved: Any) -> Any:
        """The same from our operators. `key` may be a tensor that holds one."""


Recipe = tuple[Gradient, Rule, Any, bool]
"""The gradient, the forward pass's rule and key, and whether it saved any tensor.

A key belongs here even if it is a tensor: a checkpoint may take each route once, and it counts the saved tensors.
"""


@_torch.never_compiled_alone
def _watched_backward(recipe: Recipe, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    gradient, rule, key, _ = recipe
    return *gradient.watched(rule.ratio, key, *tensors), None


class C2Dropout(torch.autograd.Function):
    """Attaches a grad_fn to outputs that were already computed. Its last input is (outputs, saved, recipe).

    A single output may be the first input. Of several, those that go unused get None as their gradient.
    """

    forward = staticmethod(_native.attach)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        """Compiled autograd traces this. Otherwise the binding is called in its place."""
        return _watched_backward(ctx.recipe, (*gradients, *(ctx.saved_tensors if ctx.recipe[3] else ())))


attach = _torch.bare_apply(C2Dropout)
_eager = _native.Eager(
    plans.runner,
    _torch.signs_of_watchers,
    _torch.is_recorded,
    rule_for,
    keys.next_checked_key,
    source,
    attach,
    _watched_backward,
)
_torch.call_in_backward(attach, _native.as_method(_eager.backward))
blocks.at_first_use.append(lambda: _eager.decline_draws_if(blocks.is_open))
run, is_watched = _eager.forward, _eager.is_watched


def can_overwrite(x: Tensor, *others: Tensor | None) -> bool:
    """Whether `run` may write over `x`. If not, `copy_` does, or raises torch's own error and leaves `x` as it was."""
    if is_watched() or not _native.is_plain(x):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():  # Here `copy_` would write first.
        raise RuntimeError("dropout cannot overwrite a tensor from inference mode outside that mode; clone it first")
    storage = x.untyped_storage()
    for each in others:  # One that shares its storage may overlap it, and must enter the graph before the write.
        if each is not None and each is not x and _native.is_plain(each) and each.untyped_storage() is storage:
            return False
    return not records(x, *others) or _torch.autograd_allows_writing(x)


def records(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands)
