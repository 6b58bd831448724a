"""Gives a kernel one buffer that is an element short. A sanitizer that lets this pass would find no real fault either.

Usage: python -m tests.sanitizing.overrun DEVICE input|output|bits
"""

import sys

import torch

from c2dropout import kernels
from c2dropout.kernels import plans
from c2dropout.kernels.backends.jobs import DropoutJob

SIZE = 1003


def unchecked(plan, x, y, bits):
    """A back end trusts its caller, and takes the size from the input."""
    kernels.backend_for(plan.device).dropout(plan, DropoutJob(x._replace(size=SIZE), y, False, bits))
    return ()


def main(device, short):
    x, y, bits = (
        torch.zeros(size - (name == short), dtype=dtype, device=device)
        for name, size, dtype in [
            ("input", SIZE, torch.float16),
            ("output", SIZE, torch.float16),
            ("bits", (SIZE + 7) // 8, torch.uint8),
        ]
    )
    plans.run(unchecked, (), (x, y, bits), kernels.rule_for(0.5), kernels.Key(1))
    y.cpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
