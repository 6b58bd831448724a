"""The inner workings of torch.compile."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from c2dropout._torch.missing import private

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FRAMES = [f"torch._C._dynamo.eval_frame.{name}" for name in ("set_code_exec_strategy", "_FrameExecStrategy")]


def _skip_frames(function: _Function) -> _Function:
    frames: Any = torch._C._dynamo.eval_frame
    skip = type(frames._FrameExecStrategy().cur_action).SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@private(*_FRAMES, feature="torch.compile", otherwise=lambda function: function, slower=False)
def never_compiled_alone(function: _Function) -> _Function:
    """Keeps torch.compile from starting a graph in this function or below it. Traced callers still inline it.

    torch.compiler.disable would forbid that too, import the whole compiler, and add to every call. If this cannot be
    done, `before_partition` is the one to say so, since it matters only to those who compile.
    """
    return _skip_frames(function)


@private("torch._guards.TracingContext", feature="dropout that is traced in a backward pass")
def is_compiling_graph() -> bool:
    """Whether any stage of torch.compile is running. In torch 2.11, `is_compiling` knows only the first."""
    return torch._guards.TracingContext.try_get() is not None


@private("torch._functorch.partitioners._extract_fwd_bwd_modules", *_FRAMES, feature="torch.compile")
def before_partition(hook: Callable[[torch.fx.GraphModule, list[torch.fx.Node]], None]) -> None:
    """Has torch.compile call `hook(joint_module, saved_values)` just before it splits forward from backward.

    By then every setting has had its say. The hook may add to the list, and what backward does not read is left out.
    """
    from torch._functorch import partitioners

    split = partitioners._extract_fwd_bwd_modules

    @functools.wraps(split)
    def split_after_hook(joint_module: Any, saved_values: Any, *rest: Any, **options: Any) -> Any:
        hook(joint_module, saved_values)
        return split(joint_module, saved_values, *rest, **options)

    _skip_frames(hook)
    partitioners._extract_fwd_bwd_modules = split_after_hook
