"""CUDA kernels for MaxPool's gradient and for LRN. Their tensors must be contiguous."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from c2dropout.kernels import operands, plans
from c2dropout.kernels.backends import backend_for
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.variants import ImageVariant
from c2dropout.kernels.operands import real_type
from c2dropout.kernels.plans import Operand, Plan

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
    return x.is_cuda and x.numel() > 0 and x.dtype in operands.DTYPES and isinstance(backend_for(x.device), CudaBackend)


def _launch(plan: Plan, name: str, x: Operand, largest: int, **fields: Any) -> None:
    backend = backend_for(plan.device)
    assert isinstance(backend, CudaBackend)
    operands.check_floats(plan, x)
    variant = ImageVariant(name, x.dtype, huge=max(x.size, largest) >= _SMALL)
    backend.launcher.launch(plan, variant, x.size, dict(x=x, size=x.size, **fields))


def _plan_max_pool(spans: tuple[Span, ...], plan: Plan, x: Operand, y: Operand, dy: Operand) -> tuple[Operand]:
    operands.check_contiguous(plan, x.dtype, (x.shape[0], *(span.size for span in spans), x.shape[-1]), x)
    operands.check_contiguous(plan, x.dtype, (x.shape[0], *(span.windows for span in spans), x.shape[-1]), y, dy)
    dx, listed = plan.new_like(x), [span._asdict() for span in [Span(1, 1, 1, 1, 0)] * (3 - len(spans)) + list(spans)]
    largest = max(y.size, *(number for span in spans for number in span))
    _launch(plan, "max_pool_gradient", x, largest, y=y, dy=dy, dx=dx, inner=x.shape[-1], spans=listed)
    return (dx,)


def max_pool_gradient(x: Tensor, y: Tensor, dy: Tensor, spans: Sequence[Span]) -> Tensor:
    """The tensors are [outer, up to three spatial axes, inner]."""
    dx: Tensor = plans.run(_plan_max_pool, (tuple(spans),), (x, y, dy))[0]
    return dx


def _plan_lrn(
    response: Response, with_scale: bool, plan: Plan, x: Operand, y: Operand | None = None, dy: Operand | None = None
) -> tuple[Operand, Operand | None]:
    """The gradient if there is a `dy`."""
    operands.check_contiguous(plan, x.dtype, x.shape, x, y, dy)
    axis, below, above, weight, beta, bias = response
    channels, inner = x.shape[axis], math.prod(x.shape[axis:][1:])
    result, scale = plan.new_like(x), plan.new(x.shape, real_type(x.dtype)) if with_scale else None
    fields: dict[str, Any] = dict(scale=scale, channels=channels, inner=inner, weight=weight, beta=beta, bias=bias)
    fields |= dict(below=min(below, channels), above=min(above, channels))
    _launch(plan, "lrn", x, 0, y=None if dy else result, **fields)
    if dy is not None:
        _launch(plan, "lrn_gradient", x, 0, y=y, dy=dy, dx=result, **fields)
    return result, scale


def lrn(x: Tensor, response: Response, with_scale: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and the scale in float32 or wider."""
    y, scale = plans.run(_plan_lrn, (response, with_scale), (x,))
    return y, scale


def lrn_gradient(x: Tensor, y: Tensor, dy: Tensor, response: Response) -> Tensor:
    dx: Tensor = plans.run(_plan_lrn, (response, True), (x, y, dy))[0]
    return dx
