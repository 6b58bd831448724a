"""What torch.compile runs once, as it traces. Importing this imports the compiler, so only traced code does."""

import torch

from c2dropout._warnings import warn_once
from c2dropout.kernels import attention


# As it traces, the compiler of torch 2.11 would answer yes in any case.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Tells a strict export from a compilation."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_attention(device: torch.device) -> bool:
    return attention.runs_on(device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    warn_once(message)
