"""Any form of dropout, from its noise: the plain dropout of ones in the mask's shape."""

import torch
from torch import Tensor

from c2dropout.kernels.mask.layout import Axes, mask_shape
from c2dropout.kernels.mask.rules import SELU_FLOOR
from c2dropout.kernels.operands import real_type


def ones_for(x: Tensor, axes: Axes) -> Tensor:
    return x.new_ones(mask_shape(x.shape, axes), dtype=real_type(x.dtype))


def apply(x: Tensor, noise: Tensor, p: float | Tensor, alpha: bool) -> Tensor:
    """A noise of 1 comes from a dropout that is switched off, and leaves `x` as it is."""
    y = x * noise
    if alpha:
        ratio = p.reshape(()).to(noise) if isinstance(p, Tensor) else p
        scale = ((1 - ratio) / (1 + ratio * SELU_FLOOR**2)) ** 0.5
        y = torch.where(noise == 1, y, (y + SELU_FLOOR * (noise - 1)) * scale)
    return y if y.dtype is x.dtype else y.to(x.dtype)
