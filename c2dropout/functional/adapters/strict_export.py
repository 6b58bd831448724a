"""Tells a strict export from a compilation. Importing this imports the compiler, so only traced code does that."""

import torch


# As it traces, the compiler of torch 2.11 would answer yes in any case.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    return torch.compiler.is_exporting()
