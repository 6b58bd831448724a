"""What torch.compile runs once, as it traces. Importing this imports the compiler, so only traced code does."""

from collections.abc import Callable
from typing import Any

import torch

from c2dropout import _torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function without tracing it. The code gets no guard on what it reads."""
    return function(*arguments)


# As it traces, the compiler of torch 2.11 would answer yes in any case.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Tells a strict export from a compilation."""
    return torch.compiler.is_exporting()


def before_graph(function: Callable[..., None], *arguments: Any) -> int:
    """As _torch.call_before_graph says."""
    raise RuntimeError("this is only for torch.compile to trace")


_torch.call_before_graph(before_graph)
