"""MaxPool, AveragePool and LpPool, over one to three spatial axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Operator, Run, register_operator
from c2dropout.kernels.layers import images
from c2dropout.operators.common import check_floating, check_shape, gradient_of, widened
from c2dropout.operators.nn.windows import WINDOW_ARGUMENTS, Sizes, Window, crop, pad
from c2dropout.operators.tensor.orders import Order

_ARGUMENTS = {**WINDOW_ARGUMENTS, "count_include_pad": "An average counts the padding as zeros"}
_LP_ARGUMENTS = {**WINDOW_ARGUMENTS, "p": "Y is this norm of each window (2)"}


@dataclass(frozen=True)
class _Pool:
    """The windows on one shape of input, which has two or three spatial axes."""

    sizes: Sizes
    kernel: Sizes
    stride: Sizes
    before: Sizes
    after: Sizes
    output: Sizes
    counts_pads: bool
    power: float

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.kernel == self.sizes and not any(self.before + self.after)

    @functools.cached_property
    def axes(self) -> Sizes:
        return tuple(range(2, 2 + len(self.sizes)))

    @functools.cached_property
    def ceil_mode(self) -> bool | None:
        """The mode in which ATen's own padding gives these windows, or None if neither does."""
        axes = list(zip(self.sizes, self.kernel, self.stride, self.before, strict=True))
        if all(0 <= 2 * before <= width <= size for size, width, _, before in axes):
            steps = [(size + 2 * before - width) / stride for size, width, stride, before in axes]
            for mode, rounded in ((False, math.floor), (True, math.ceil)):
                if self.output == tuple(rounded(count) + 1 for count in steps):
                    return mode
        return None


def _taps(pool: _Pool, padded: Tensor, axis: int) -> list[Tensor]:
    """For each position of the window along one spatial axis, the element there in every window."""
    reach, stride = (pool.output[axis] - 1) * pool.stride[axis] + 1, pool.stride[axis]
    others = (slice(None),) * (2 + axis)
    return [padded[(*others, slice(start, start + reach, stride))] for start in range(pool.kernel[axis])]


def _running_maxima(pool: _Pool, x: Tensor, count: int) -> list[Tensor]:
    """The padded input, and its maxima over the windows' first spatial axis, first two, and so on to `count`."""
    stages = [pad(x, pool.before, pool.after, -math.inf)]
    for axis in range(count):
        first, *others = _taps(pool, stages[-1], axis)
        result = torch.maximum(first, others[0] if others else first)
        for other in others[1:]:
            torch.maximum(result, other, out=result)
        stages.append(result)
    return stages


def _maximum(pool: _Pool, x: Tensor) -> Tensor:
    if pool.is_whole:
        return x.amax(pool.axes, keepdim=True)
    if x.is_cpu and x.is_contiguous():  # ATen's kernel for this layout is not vectorised.
        return _running_maxima(pool, x, len(pool.axes))[-1]
    function = torch.max_pool2d if x.dim() == 4 else torch.max_pool3d
    if pool.ceil_mode is None:
        return function(pad(x, pool.before, pool.after, -math.inf), pool.kernel, pool.stride)
    return function(x, pool.kernel, pool.stride, pool.before, ceil_mode=pool.ceil_mode)


def _maximum_gradient(pool: _Pool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    """Each element that equals its window's maximum gets the whole gradient.

    ATen picks one of them. Ties are the rule where a pool follows an overlapping pool, as in GoogLeNet, so its
    gradients would be far from Caffe2's.
    """
    if pool.is_whole:
        return dy * (x == y)
    if images.serve(x):
        return _maximum_gradient_on_cuda(pool, x, y, dy)
    # An element ties with the window's maximum just if it ties at each stage.
    stages = [*_running_maxima(pool, x, len(pool.axes) - 1), y]
    for axis in reversed(range(len(pool.axes))):
        dx, ties = torch.zeros_like(stages[axis]), torch.empty_like(stages[axis + 1])
        for part, values in zip(_taps(pool, dx, axis), _taps(pool, stages[axis], axis), strict=True):
            part.addcmul_(torch.eq(values, stages[axis + 1], out=ties), dy)
        dy = dx
    return crop(dy, pool.before, pool.after)


def _maximum_gradient_on_cuda(pool: _Pool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    spans = list(map(images.Span, pool.sizes, pool.output, pool.kernel, pool.stride, pool.before))
    if x.is_contiguous():
        planes, y, dy = (tensor.contiguous().flatten(0, 1).unsqueeze(-1) for tensor in (x, y, dy))
        return images.max_pool_gradient(planes, y, dy, spans).view(x.shape)
    x, y, dy = (tensor.movedim(1, -1).contiguous() for tensor in (x, y, dy))
    return images.max_pool_gradient(x, y, dy, spans).movedim(-1, 1)


def _average_with_pads(pool: _Pool, x: Tensor) -> Tensor:
    function = aten.avg_pool2d if x.dim() == 4 else aten.avg_pool3d
    result: Tensor = function.default(pad(x, pool.before, pool.after), pool.kernel, pool.stride)
    return result


def _discount_pads(pool: _Pool, values: Tensor) -> Tensor:
    """Divides by the share of each window that lies on the input, since ATen takes our pads for data."""
    if pool.counts_pads or not any(pool.before + pool.after):
        return values
    return values / _average_with_pads(pool, values.new_ones((1, 1, *pool.sizes)))


def _average(pool: _Pool, x: Tensor) -> Tensor:
    check_floating(x)
    return x.mean(pool.axes, keepdim=True) if pool.is_whole else _discount_pads(pool, _average_with_pads(pool, x))


def _average_gradient(pool: _Pool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    if pool.is_whole:
        return (dy / math.prod(pool.kernel)).expand(x.shape)
    function = aten.avg_pool2d_backward if x.dim() == 4 else aten.avg_pool3d_backward
    # ATen must not be left to pad: on CUDA, its gradient for a channels-last tensor is then wrong.
    settings = pool.kernel, pool.stride, (0,) * len(pool.kernel), False, True, None
    dx = function.default(_discount_pads(pool, dy), pad(x, pool.before, pool.after), *settings)
    return crop(dx, pool.before, pool.after)


def _norm(pool: _Pool, x: Tensor) -> Tensor:
    check_floating(x)
    sums = _average(pool, widened(x).abs().pow(pool.power)) * math.prod(pool.kernel)
    return sums.pow(1 / pool.power).to(x.dtype)


def _norm_gradient(pool: _Pool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    """A zero gets no gradient, where the formula could give NaN."""
    wide, shares = widened(x), torch.where(y == 0, 0, dy / widened(y).pow(pool.power - 1))
    sums = _average_gradient(pool, wide, y, shares) * math.prod(pool.kernel)
    return torch.where(x == 0, 0, sums * wide.sign() * wide.abs().pow(pool.power - 1)).to(x.dtype)


class _Planner:
    """Checks the shape and places the windows, again only when it changes."""

    def __init__(self, op: Operator, rank: int | None) -> None:
        self._order, self._window = Order.of(op), Window(op, rank)
        is_norm = op.definition.type.startswith("LpPool")
        self._counts_pads = is_norm or op.args.bool("count_include_pad", False)
        self._power = op.args.float("p", 2.0) if is_norm else 1.0
        if not 0 < self._power < math.inf:
            raise ValueError(f"p must be positive and finite, got {self._power}")
        if not self._window.is_global and not self._window.kernel.values:
            raise ValueError("needs kernel, kernels, kernel_h and kernel_w, or global_pooling")
        if self._window.dilation.differs_from(1):
            raise ValueError("a pool does not support dilation")
        self._last: tuple[torch.Size, _Pool, Sizes] | None = None

    def plan(self, x: Tensor) -> tuple[_Pool, Sizes]:
        """The windows, and the output's shape."""
        if self._last is None or self._last[0] != x.shape:
            self._last = x.shape, *self._make(self._order.to_aten(x).shape)
        return self._last[1:]

    def _make(self, shape: torch.Size) -> tuple[_Pool, Sizes]:
        at, sizes = self._window.place(shape), tuple(shape[2:])
        for axis, size in enumerate(sizes):
            last_start = (at.output[axis] - 1) * at.stride[axis] - at.before[axis]
            if at.before[axis] >= at.kernel[axis] or last_start >= size:
                raise ValueError(
                    f"a window of {list(at.kernel)} would hold only padding, with sizes {list(sizes)}, "
                    f"strides {list(at.stride)} and pads {list(at.before + at.after)}"
                )
        one, zero = ((1,), (0,)) if len(sizes) == 1 else ((), ())
        fields = one + sizes, one + at.kernel, one + at.stride, zero + at.before, zero + at.after, one + at.output
        return _Pool(*fields, self._counts_pads, self._power), self._order.shape(shape[0], shape[1], *at.output)

    def call(self, function: Callable[..., Tensor], pool: _Pool, *tensors: Tensor) -> Tensor:
        views = [self._order.to_aten(tensor) for tensor in tensors]
        if views[0].dim() > 3:
            return self._order.from_aten(function(pool, *views))
        # ATen has no gradients of 1-D pools.
        return self._order.from_aten(function(pool, *(view.unsqueeze(2) for view in views)).squeeze(2))


def _register(name: str, rank: int | None, forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> None:
    @register_operator(name, inputs=1, outputs=1, arguments=_LP_ARGUMENTS if forward is _norm else _ARGUMENTS)
    def pooling(op: Operator) -> Run:
        (y,), planner = op.outputs, _Planner(op, rank)
        return lambda x: y.set(planner.call(forward, planner.plan(x)[0], x))

    @gradient_of(name, "X, Y, dY -> dX", inputs=3, outputs=1)
    def pooling_gradient(op: Operator) -> Run:
        (dx,), planner = op.outputs, _Planner(op, rank)

        def run(x: Tensor, y: Tensor, dy: Tensor) -> None:
            pool, shape = planner.plan(x)
            check_shape(y, shape, "the output")
            check_shape(dy, shape, "the output's gradient")
            dx.set(planner.call(backward, pool, x, y, dy))

        return run


for _suffix, _rank in (("", None), ("1D", 1), ("2D", 2), ("3D", 3)):
    _register(f"MaxPool{_suffix}", _rank, _maximum, _maximum_gradient)
    _register(f"AveragePool{_suffix}", _rank, _average, _average_gradient)
_register("LpPool", None, _norm, _norm_gradient)
