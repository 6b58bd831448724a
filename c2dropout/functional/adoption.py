"""Gives gradients to results that are there already, with as little host time as possible."""

from collections.abc import Callable
from typing import Any

from c2dropout.kernels import _native, torch_private


class Adopter(torch_private.BareFunction):
    """`apply(*inputs, (results, saved, options))` returns the results. A subclass's name is what `grad_fn` shows.

    `saved` are the tensors for `ctx.saved_tensors`, and `options` become `ctx.options`. A key belongs with the options
    even if it is a tensor: a checkpoint may run once directly and once through our operators, and counts saved tensors.
    A single result may be the first input. Of several, those that go unused get None as their gradient.
    """

    forward: Callable[..., Any] = staticmethod(_native.adopt)
