"""Operators that have no public function, and the dispatcher's caches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout._torch.missing import private

ops: Any = torch.ops
aten: Any = ops.aten
"""For gradients, and for forms that write into a given tensor. Torch keeps these stable, for saved models."""
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
"""The dispatch key at which a call is seen before any transform of torch.func."""


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@private("torch._C._nn", feature="accelerate()")
def builtin(name: str) -> Any:
    """The function that calls an ATen operator, even if a program has put another under its public name."""
    return getattr(torch._C._nn, name, None) or getattr(torch._C._VariableFunctions, name)


@private("torch._ops.OpOverload._op_dk", feature="accelerate()")
def composite(name: str) -> Callable[..., Any]:
    """Torch's own kernel for an ATen operator that is made of others, whatever overrides it."""
    return functools.partial(_overload(name)._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


@private("torch.jit._builtins._register_builtin", feature="accelerate()")
def script_as(name: str, function: Callable[..., Any]) -> None:
    """Has TorchScript take a function for this ATen operator. It goes by the address, so that must never be freed."""
    from torch.jit._builtins import _register_builtin

    _register_builtin(function, f"aten::{name}")


@private("torch._VF", feature="accelerate()")
def operators_of_functional() -> dict[str, Any]:
    """Torch.nn.functional calls what is put here in the place of the operator with that name."""
    return vars(torch._VF)


def _copy_one_by_one(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@private("torch._foreach_copy_", feature="step nets", otherwise=_copy_one_by_one)
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for many small copies, which on a GPU is one launch if they have one type."""
    if targets:
        torch._foreach_copy_(targets, sources)


@private("torch._ops.OpOverload._dispatch_cache", feature="accelerate()")
def forget_kernels(name: str) -> None:
    """Must follow any change to an ATen operator's kernels. Tracers remember which they chose, and crash if it goes."""
    _overload(name)._dispatch_cache.clear()


@private("torch._C._dispatch_keyset_full_after", feature="accelerate()")
def device_kernel(name: str) -> Callable[..., Any]:
    """For an ATen operator's kernel at BackendSelect: `call(dispatch_keys, ...)` goes on to the device's own."""
    operator, below = _overload(name), torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return lambda dispatch_keys, *arguments, **options: operator.redispatch(
        dispatch_keys & below, *arguments, **options
    )
