"""Who must see this thread's operations: tracers, transforms, dispatch modes and the profiler."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from c2dropout._torch.missing import private

_ORDINARY = {"CPU", "CUDA", "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA"}
_ORDINARY |= {"AutocastCPU", "AutocastCUDA"}
_is_ordinary: dict[int, bool] = {}


@private(
    "torch._C._len_torch_dispatch_stack",
    "torch._C._are_functorch_transforms_active",
    "torch._C._is_tracing",
    "torch.autograd.forward_ad._current_level",
    feature="dropout that bypasses the dispatcher",
    otherwise=lambda: ((lambda: True, False),),
)
def signs_of_watchers() -> tuple[tuple[Callable[[], object], object], ...]:
    """Built-in functions, each with what it returns unless a mode, a transform, a tracer or forward-mode AD is on.

    Tracing before dispatch shows in none of them. It always has a function mode, and `is_recorded` knows of it.
    """
    level = functools.partial(getattr, forward_ad, "_current_level")
    _ = forward_ad._current_level
    flags = torch._C._are_functorch_transforms_active, torch._C._is_tracing
    return (torch._C._len_torch_dispatch_stack, 0), *((each, False) for each in flags), (level, -1)


@private("torch._C._dispatch_tls_is_dispatch_key_included", feature="accelerate()")
def sign_of_tracing_before_dispatch() -> Callable[[], bool]:
    """For code that one of torch's Python functions calls, where the function modes have been set aside."""
    return functools.partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch)


@private("torch.autograd.forward_ad._current_level", feature="fused dropout", otherwise=lambda: True)
def has_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def goes_straight_to_kernel(dispatch_keys: Any) -> bool:
    """Whether an operator's autograd kernel, called with these keys, has nothing to record and nobody below it."""
    if (number := dispatch_keys.raw_repr()) not in _is_ordinary:
        _is_ordinary[number] = _ORDINARY.issuperset(repr(dispatch_keys).partition("(")[2].rstrip(")").split(", "))
    return _is_ordinary[number] and not torch.is_grad_enabled() and not has_forward_mode()


@private("torch._C._are_functorch_transforms_active", feature="fused dropout", otherwise=lambda: True)
def is_transforming() -> bool:
    """Whether this runs inside a transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


@private("torch._C._functorch.get_interpreter_stack", feature="keyed() under torch.func")
def is_vmapping() -> bool:
    return any(each.key().name == "Vmap" for each in torch._C._functorch.get_interpreter_stack() or ())


@private("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", feature="a recomputation under torch.func")
def outside_transforms() -> Any:
    """A context in which no transform of torch.func is active. It must be given no tensor that one has wrapped."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def is_fake(tensor: Tensor) -> bool:
    """Whether torch's compilers have put it in the place of a plain tensor."""
    return type(tensor).__module__.startswith("torch._subclasses.")


def is_recorded() -> bool:
    """Whether make_fx, or a compiler or an exporter that is built on it, is recording."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")  # It is slow to import.
    return hasattr(tracing, "get_proxy_mode") and tracing.get_proxy_mode() is not None  # type: ignore[union-attr]


def is_in_flight(tensor: Tensor) -> bool:
    """Whether it is the result of a collective. Any operator waits for it, and then gets a plain tensor."""
    return type(tensor).__module__ == "torch.distributed._functional_collectives"


@private(
    "torch.autograd.profiler._is_profiler_enabled",
    feature="the profiler",
    otherwise=lambda: (types.SimpleNamespace(always=True), "always"),
    slower=False,
)
def profiler_flag() -> tuple[object, str]:
    """An object, and the name of its attribute that is true whenever a profile is being taken."""
    _ = torch.autograd.profiler._is_profiler_enabled
    return torch.autograd.profiler, "_is_profiler_enabled"


@private("torch._C._profiler._RecordFunctionFast", feature="the profiler", otherwise=torch.profiler.record_function)
def profiled_range(name: str) -> Any:
    return torch._C._profiler._RecordFunctionFast(name)
