"""What a back end is told about a fused pass. Every tensor has been checked, and is contiguous and not empty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels.key import Key, to_words
from c2dropout.kernels.shards import WHOLE, Runs

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
GATED = ACTIVATIONS[2:]
"""Those whose derivative needs the input."""


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on this one is done in."""
    return dtype if dtype is torch.float64 else torch.float32


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def save_key(key: Key | None, to: Tensor | None) -> None:
    """Writes a key of the host's into two int64s. No key is saved as zeros."""
    if to is not None:
        seed, offset = to_words(key or Key(0))
        # Unlike a copy from the host, fills neither wait for the GPU nor break the capture of a graph.
        to.fill_(offset)[:1].fill_(seed)


class Masking(NamedTuple):
    """The mask is drawn with `key`, or else read from `bits`, or else keeps everything and scales nothing."""

    ratio: float | Tensor = 0.0
    """Only the CUDA back end gets a tensor: one float32 or float64, which its kernel reads."""
    key: Any = None
    bits: Tensor | None = None
    runs: Runs = WHOLE


class FusedJob(NamedTuple):
    """Forward, target = activation(source + bias) * factor + second. Backward, source * factor * slope(second + bias).

    The input and its gradient have one type, and everything else has that type or float32. Backward, ReLU is no
    activation, since its slope is in the mask.
    """

    backward: bool
    source: Tensor
    target: Tensor
    masking: Masking
    activation: str | None
    bias: Tensor | None
    second: Tensor | None
    width: int
    """Forward, the bias's. Backward, that of the column sums to make, or else the bias's. With neither, 1."""
    sums: bool = False
    saved_bits: Tensor | None = None
    """Receives the mask, less the elements that ReLU zeroes."""
    saved_key: Tensor | None = None


class NormJob(NamedTuple):
    """Forward, total = source * factor + extra, and target is that normalised.

    Backward, source is the gradient of the normalised result and extra that of the total. residual_grad receives
    their joint effect on the total, and target that times the factor.
    """

    source: Tensor
    target: Tensor
    masking: Masking
    extra: Tensor | None
    total: Tensor
    statistics: Tensor
    """Three reals for each row, which only the back end that wrote them reads."""
    weight: Tensor
    centred: bool
    bias: Tensor | None = None
    eps: float = 0.0
    saved_key: Tensor | None = None
    residual_grad: Tensor | None = None
    """Not None just in the backward pass."""
