"""New tensors that are written again at every run of a net."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels import _native


def outside_inference_mode(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A tensor made in inference mode could not be written to by a later run outside it."""
    if not torch.is_inference_mode_enabled():
        return make(*arguments)
    with torch.inference_mode(False):
        return make(*arguments)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if torch.is_inference_mode_enabled():
        return outside_inference_mode(allocate, shape, dtype, device)
    tensor = torch.empty(size=shape, dtype=dtype, device=device)
    _native.advise_huge_pages(tensor)
    return tensor
