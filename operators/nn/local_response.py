"""LRN, which divides each element by a power of the sum of squares in the channels around it."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.kernels.layers import images
from c2dropout.kernels.layers.images import Response
from c2dropout.operators.common import check_alike, check_floating, gradient_of
from c2dropout.operators.tensor.orders import ORDER, Order

_ARGUMENTS = {
    **ORDER,
    "size": "How many neighbouring channels the mean of squares covers",
    **dict.fromkeys(("alpha", "beta", "bias"), "Y = X / (bias + alpha * mean of squares) ** beta (0, 0, 1)"),
}


def _response(op: Operator) -> Response:
    size = op.args.int("size")
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    axis, weight = Order.of(op).channel_axis, op.args.float("alpha", 0.0) / size
    return Response(axis, (size - 1) // 2, size // 2, weight, op.args.float("beta", 0.0), op.args.float("bias", 1.0))


def _check(x: Tensor) -> None:
    check_floating(x)
    if x.dim() < 3:
        raise ValueError(f"the input must have at least 3 dimensions, got shape {list(x.shape)}")


def _window_sums(values: Tensor, axis: int, below: int, above: int) -> Tensor:
    channels, sums = values.shape[axis], values.clone()
    for shift in range(max(-below, 1 - channels), min(above + 1, channels)):
        if shift:
            length = channels - abs(shift)
            sums.narrow(axis, max(0, -shift), length).add_(values.narrow(axis, max(0, shift), length))
    return sums


def _scale(x: Tensor, response: Response) -> Tensor:
    # The square of an ordinary activation overflows float16.
    wide = x.float() if x.dtype is torch.float16 else x
    sums = _window_sums(wide * wide, response.axis, response.below, response.above)
    return sums.mul_(response.weight).add_(response.bias)


def _factor(scale: Tensor, beta: float) -> Tensor:
    if beta != 0.75:
        return scale.pow(-beta)
    # Nearly every net has this power, and a CPU takes roots much faster than it takes powers.
    root = scale.rsqrt()
    return root.mul_(root.sqrt())


@register_operator("LRN", inputs=1, outputs=(1, 2), arguments=_ARGUMENTS)
def lrn(op: Operator) -> Run:
    """Y[, scale] = LRN(X), where Y = X / scale ** beta and scale = bias + alpha * the mean of `size` squares."""
    (y, *scales), response = op.outputs, _response(op)

    def run(x: Tensor) -> None:
        _check(x)
        if images.serve(x):
            result, scale = images.lrn(x.contiguous(), response, with_scale=bool(scales))
            y.set(result)
        else:
            scale = _scale(x, response)
            torch.mul(x, _factor(scale, response.beta), out=y.like(x))
        if scales and scale is not None:
            scales[0].set(scale.to(x.dtype))

    return run


@gradient_of("LRN", inputs=3, outputs=1)
def lrn_gradient(op: Operator) -> Run:
    (dx,), response = op.outputs, _response(op)

    def run(x: Tensor, y: Tensor, dy: Tensor) -> None:
        _check(x)
        check_alike((x, y, dy), "the input, the output and its gradient")
        if images.serve(x):
            dx.set(images.lrn_gradient(x.contiguous(), y.contiguous(), dy.contiguous(), response))
            return
        scale = _scale(x, response)
        direct = _factor(scale, response.beta).mul_(dy)
        # The windows that hold a channel are the mirror image of its own.
        sums = _window_sums((direct * x).div_(scale), response.axis, response.above, response.below)
        torch.addcmul(direct, x, sums, value=-2 * response.weight * response.beta, out=dx.like(x))

    return run


@register_gradient("LRN")
def lrn_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its scale has no gradient; put a StopGradient after it")
    g.emit("LRNGradient", [g.inputs[0], g.outputs[0], g.output_grad()], [g.input_grad()])
