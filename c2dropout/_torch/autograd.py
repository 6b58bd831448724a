"""Autograd's inner workings."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

from c2dropout._torch.missing import private

_RECOMPUTING = "accelerate() and keyed()"


def is_in_backward() -> bool:
    return bool(ModuleTracker().is_bw)


@private("torch._C._current_graph_task_id", feature=_RECOMPUTING)
def backward_task() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


@private("torch._C._autograd._get_sequence_nr", feature=_RECOMPUTING)
def next_node_number() -> int:
    """Each thread numbers the nodes that it adds to autograd's graphs."""
    return torch._C._autograd._get_sequence_nr()


@private("torch._C._current_autograd_node", feature=_RECOMPUTING)
def running_node_number() -> int:
    """That of the node whose backward pass this thread is in, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


@private("torch._C._autograd._top_saved_tensors_default_hooks", feature="ReLU before dropout", otherwise=lambda: True)
def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@functools.cache
def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the first step, which costs microseconds and hands the call to torch.func.

    Torch 2.14 takes that step for any subclass of Function, so this belongs to a twin that has only Function's base.
    """
    members = {**vars(torch.autograd.Function), **vars(function)}
    del members["apply"]
    return cast(Any, type(function.__name__, torch.autograd.Function.__bases__, members)).apply  # type: ignore[no-any-return]


@private("torch.autograd.Function._backward_cls", feature="backward passes", otherwise=lambda *_: None, slower=False)
def call_in_backward(apply: Any, method: Any) -> None:
    """Has the nodes of a `bare_apply` call `method(ctx, *grads)`, without the two Python calls that look for it."""
    apply.__self__._backward_cls.apply = method


@private(
    "torch.Tensor._base", "torch._C._autograd._get_creation_meta", feature="work in place", otherwise=lambda _: False
)
def autograd_allows_writing(tensor: Tensor) -> bool:
    """Whether autograd can record a change in place. A Function finds that out only after it has made the change."""
    base = tensor._base
    if base is not None and cast(Any, torch._C._autograd)._get_creation_meta(tensor).name != "DEFAULT":
        return False
    return not tensor.requires_grad or not (tensor if base is None else base).is_leaf


@private("torch.Tensor._version", feature="a ratio on a GPU", otherwise=lambda _: None)
def version_of(tensor: Tensor) -> int | None:
    """How often it has been written. None for an inference tensor, which does not count."""
    return None if tensor.is_inference() else tensor._version


@private("torch.autograd.forward_ad._set_fwd_grad_enabled", feature="forward-mode AD")
def with_forward_mode() -> contextlib.AbstractContextManager[object]:
    """For a Function's `jvp`, which otherwise hides its work from the forward-mode levels outside it."""
    return forward_ad._set_fwd_grad_enabled(True)


@private("torch._C._AutoDispatchBelowAutograd", feature="dropout under tracers and torch.func")
def below_autograd() -> Any:
    """A context in which operators skip their autograd kernels."""
    return torch._C._AutoDispatchBelowAutograd()


@private("torch._functorch.utils.enable_single_level_autograd_function", feature="dropout under tracers and torch.func")
def as_autograd_kernel() -> contextlib.AbstractContextManager[object]:
    """Lets `bare_apply` record for the current level of torch.func, as a built-in operator's derivative does."""
    return torch._functorch.utils.enable_single_level_autograd_function()
