"""LRN, which divides each element by a power of the sum of squares in the channels around it."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike
from c2dropout.operators.orders import Order

_ARGUMENTS = ("size", "alpha", "beta", "bias", "order")


class _Response:
    def __init__(self, op: Operator) -> None:
        self._axis = -1 if Order.of(op).channels_last else 1
        size = op.args.int("size")
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        self.below, self.above = (size - 1) // 2, size // 2
        self.weight = op.args.float("alpha", 0.0) / size
        self.beta, self._bias = op.args.float("beta", 0.0), op.args.float("bias", 1.0)

    def window_sums(self, values: Tensor, below: int, above: int) -> Tensor:
        axis, channels = self._axis, values.shape[self._axis]
        sums = values.clone()
        for shift in range(max(-below, 1 - channels), min(above + 1, channels)):
            if shift:
                length = channels - abs(shift)
                sums.narrow(axis, max(0, -shift), length).add_(values.narrow(axis, max(0, shift), length))
        return sums

    def scale(self, x: Tensor) -> Tensor:
        if x.dim() < 3:
            raise ValueError(f"the input must have at least 3 dimensions, got shape {list(x.shape)}")
        # The square of an ordinary activation overflows float16.
        wide = x.float() if x.dtype is torch.float16 else x
        return self.window_sums(wide * wide, self.below, self.above).mul_(self.weight).add_(self._bias)

    def factor(self, scale: Tensor) -> Tensor:
        if self.beta != 0.75 or scale.is_cuda:
            return scale.pow(-self.beta)
        # Nearly every net has this power, and a CPU takes roots much faster than it takes powers.
        root = scale.rsqrt()
        return root.mul_(root.sqrt())


@register_operator("LRN", inputs=1, outputs=(1, 2), arguments=_ARGUMENTS)
def lrn(op: Operator) -> Run:
    """Y[, scale] = LRN(X), where Y = X / scale ** beta and scale = bias + alpha * the mean of `size` squares."""
    response = _Response(op)

    def run(x: Tensor) -> None:
        scale = response.scale(x)
        torch.mul(x, response.factor(scale), out=op.outputs[0].like(x))
        if len(op.outputs) == 2:
            op.outputs[1].set(scale.to(x.dtype))

    return run


@register_operator("LRNGradient", inputs=3, outputs=1, arguments=_ARGUMENTS)
def lrn_gradient(op: Operator) -> Run:
    (dx,), response = op.outputs, _Response(op)

    def run(x: Tensor, y: Tensor, dy: Tensor) -> None:
        check_alike((x, y, dy), "the input, the output and its gradient")
        scale = response.scale(x)
        direct = response.factor(scale).mul_(dy)
        # The windows that hold a channel are the mirror image of its own.
        sums = response.window_sums((direct * x).div_(scale), response.above, response.below)
        torch.addcmul(direct, x, sums, value=-2 * response.weight * response.beta, out=dx.like(x))

    return run


@register_gradient("LRN")
def lrn_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its scale has no gradient; put a StopGradient after it")
    g.emit("LRNGradient", [g.inputs[0], g.outputs[0], g.output_grad()], [g.input_grad()])
