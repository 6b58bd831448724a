"""Tells a strict export from a compilation. Importing this imports the compiler, so only traced code does that."""

import torch


@torch.compiler.assume_constant_result  # As it traces, the compiler of torch 2.11 would answer yes in any case.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()
