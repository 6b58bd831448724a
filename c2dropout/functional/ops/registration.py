"""Defines operators in `torch.ops.c2dropout` that behave as built-in ones do under every transform.

torch.library.register_autograd has no forward mode, and fails under torch.func. So each operator gets an autograd
kernel that runs it, and then attaches derivatives for the current level alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.functional.ops import recomputation

_library = torch.library.Library("c2dropout", "DEF")
_USUAL_TYPES = frozenset([Tensor, torch.nn.Parameter, float, int, bool, str, list, type(None), torch.dtype])
when_traced: list[Callable[[], None]] = []
"""Each is called whenever one of our operators gets fake tensors."""


def position_of_key(target: object) -> int | None:
    """That of a random operator's argument `key`, which `token` follows."""
    names = recomputation.argument_names(target)
    return names.index("key") if "key" in names else None


def _declare(schema: str, tags: Sequence[torch.Tag]) -> str:
    # TorchScript heeds the tags of built-in operators only. Unless it expects side effects, it merges equal draws,
    # and freezes the draws on parameters.
    analysis = "CONSERVATIVE" if torch.Tag.nondeterministic_seeded in tags else ""
    _library.define(schema, analysis, tags=(*tags, torch.Tag.pt2_compliant_tag))
    return schema.partition("(")[0]


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """A random operator that only calls others."""
    _library.impl(_declare(schema, [torch.Tag.nondeterministic_seeded]), function, "CompositeImplicitAutograd")


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    attach: Callable[..., Any],
    vmap: Callable[..., Any] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """`attach(results, *arguments)` returns the results, with derivatives. The others are as torch.library has them."""
    name = _declare(schema, tags)
    operator = getattr(torch.ops.c2dropout, name).default
    if torch.Tag.nondeterministic_seeded in tags:
        recomputation.add_random_operator(operator, schema)

    @_torch.never_compiled_alone
    def kernel(*arguments: Any) -> Any:
        if _USUAL_TYPES.issuperset(map(type, arguments)):
            return run(*arguments)
        # A subclass that gets this far has ordinary memory, but may override the methods that find it.
        return run(*[each.as_subclass(Tensor) if isinstance(each, Tensor) else each for each in arguments])

    @_torch.never_compiled_alone
    def autograd_kernel(dispatch_keys: Any, *arguments: Any) -> Any:
        if _torch.goes_straight_to_kernel(dispatch_keys):  # As in a compiled graph.
            return kernel(*arguments)
        recomputation.protect(operator, arguments)
        with _torch.below_autograd():
            results = operator(*arguments)
        with _torch.as_autograd_kernel():
            return attach(results, *arguments)

    def fake_kernel(*arguments: Any) -> Any:
        for each in when_traced:
            each()
        return fake(*arguments)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake_kernel, lib=_library)
    if vmap is not None:
        torch.library.register_vmap(operator, vmap, lib=_library)
    return operator


def without_derivatives(results: Any, *arguments: Any) -> Any:
    """The `attach` of an operator that only ever runs in a backward pass that is not itself differentiated."""
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments):
        raise RuntimeError("the backward operator of a fused dropout has no derivative")
    return results


def fresh_token(device: torch.device) -> Tensor:
    """An argument that marks a call as a new draw. It takes no memory and no random numbers.

    Without it torch.compile merges two calls with equal arguments, whatever the operator's tags. Under vmap it is
    batched if each sample is to have its own mask, so that the operator is batched even when its input is not.
    """
    return torch.rand(0, device=device) if _torch.is_transforming() else torch.empty(0, device=device)
