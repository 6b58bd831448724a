"""CUDA kernels for MaxPool's gradient and for LRN. Their tensors are contiguous, and no result may be an input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels import checks
from c2dropout.kernels.cuda import CudaBackend
from c2dropout.kernels.cuda.variants import ImageVariant
from c2dropout.kernels.dropout import backend_for
from c2dropout.kernels.jobs import address_of, real_type

_SMALL = 2**30  # The sum of two such counts fits a 32-bit index.


class Span(NamedTuple):
    """The windows along one spatial axis."""

    size: int
    windows: int
    kernel: int
    stride: int
    before: int


class Response(NamedTuple):
    """scale = bias + weight * the sum of squares from `below` channels before to `above` after."""

    axis: int
    below: int
    above: int
    weight: float
    beta: float
    bias: float


def serve(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > 0 and x.dtype in checks.DTYPES and isinstance(backend_for(x.device), CudaBackend)


def _check(x: Tensor, shape: Sequence[int], *tensors: Tensor) -> None:
    for tensor in tensors:
        checks.check_input(tensor)
        if (tensor.shape, tensor.dtype, tensor.device) != (tuple(shape), x.dtype, x.device):
            raise ValueError(f"expected {x.dtype} {list(shape)} on {x.device}, got {checks.describe(tensor)}")
        if not tensor.is_contiguous() or tensor.is_neg():
            raise ValueError(f"expected a contiguous tensor, got strides {list(tensor.stride())}")


def _launch(name: str, x: Tensor, tensors: Sequence[Tensor | None], counts: Sequence[int], *reals: float) -> None:
    backend = backend_for(x.device)
    assert isinstance(backend, CudaBackend)
    size = max(tensor.numel() for tensor in tensors if tensor is not None)
    variant = ImageVariant(name, x.dtype, huge=max(size, *counts) >= _SMALL)
    backend.launcher.launch(variant, x.numel(), (*map(address_of, tensors), x.numel(), *counts, *reals))


def max_pool_gradient(x: Tensor, y: Tensor, dy: Tensor, spans: Sequence[Span]) -> Tensor:
    """The tensors are [outer, up to three spatial axes, inner]."""
    _check(x, (len(x), *(span.size for span in spans), x.shape[-1]), x)
    _check(x, (len(x), *(span.windows for span in spans), x.shape[-1]), y, dy)
    dx, spans = torch.empty_like(x), [Span(1, 1, 1, 1, 0)] * (3 - len(spans)) + list(spans)
    _launch("max_pool_gradient", x, (x, y, dy, dx), (x.shape[-1], *(number for span in spans for number in span)))
    return dx


def _respond(name: str, response: Response, x: Tensor, *others: Tensor | None) -> None:
    axis, below, above, *reals = response
    channels, inner = x.shape[axis], math.prod(x.shape[axis:][1:])
    _launch(name, x, (x, *others), (channels, inner, min(below, channels), min(above, channels)), *reals)


def lrn(x: Tensor, response: Response, with_scale: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and the scale in float32 or wider."""
    _check(x, x.shape, x)
    y, scale = torch.empty_like(x), torch.empty_like(x, dtype=real_type(x.dtype)) if with_scale else None
    _respond("lrn", response, x, y, scale, None, None)
    return y, scale


def lrn_gradient(x: Tensor, y: Tensor, dy: Tensor, response: Response) -> Tensor:
    _check(x, x.shape, x, y, dy)
    dx, scale = torch.empty_like(x), torch.empty_like(x, dtype=real_type(x.dtype))
    _respond("lrn", response, x, None, scale, None, None)
    _respond("lrn_gradient", response, x, y, scale, dy, dx)
    return dx
