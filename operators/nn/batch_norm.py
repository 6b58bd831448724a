"""SpatialBN, and AffineChannel, which is its scale and shift alone."""

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike, check_shape
from c2dropout.operators.tensor.orders import Order

_ARGUMENTS = ("is_test", "epsilon", "momentum", "order", "num_batches")
_AFFINE_ARGUMENTS = ("order", "is_learnable")


def _check_channels(images: Tensor, **parameters: Tensor) -> None:
    for name, parameter in parameters.items():
        check_shape(parameter, images.shape[1:2], f"the {name}, which has a value for each channel,")


def _settings(op: Operator) -> tuple[Order, bool, float]:
    if (batches := op.args.int("num_batches", 1)) != 1:
        raise ValueError(f"statistics over several batches are not supported, got num_batches={batches}")
    if not (epsilon := op.args.float("epsilon", 1e-5)) > 0:
        raise ValueError(f"epsilon must be positive, got {epsilon}")
    return Order.of(op), not op.args.bool("is_test", False), epsilon


@register_operator("SpatialBN", inputs=5, outputs=(1, 5), arguments=_ARGUMENTS, in_place=[(0, 0), (3, 1), (4, 2)])
def spatial_bn(op: Operator) -> Run:
    """Y[, mean, variance, batch mean, 1 / batch deviation] = SpatialBN(X, scale, bias, mean, variance)

    Training has all five outputs, and updates the running mean and variance in place.
    """
    order, training, epsilon = _settings(op)
    if len(op.outputs) != (5 if training else 1):
        raise ValueError(f"takes 1 output with is_test=1 and 5 without, got {len(op.outputs)}")
    if training and list(op.definition.input[3:]) != list(op.definition.output[1:3]):
        raise ValueError("the running mean and variance are updated in place: outputs 1 and 2 must be inputs 3 and 4")
    if not 0 <= (momentum := op.args.float("momentum", 0.9)) <= 1:
        raise ValueError(f"momentum must be in [0, 1], got {momentum}")

    def run(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> None:
        images = order.to_aten(x)
        _check_channels(images, scale=scale, bias=bias, mean=mean, variance=variance)
        if training:
            mean, variance = op.outputs[1].copy(mean), op.outputs[2].copy(variance)
            if x.numel() == len(variance):
                variance = variance.clone()  # One value says nothing of the variance, and ATen would leave NaN.
        # On meta tensors, ATen divides by zero if each channel has one value.
        if x.numel() and not x.is_meta:
            y, *saved = torch.native_batch_norm(images, scale, bias, mean, variance, training, 1 - momentum, epsilon)
        else:
            y, saved = torch.empty_like(images), [torch.zeros_like(mean), torch.zeros_like(mean)]
        op.outputs[0].set(order.from_aten(y))
        for output, statistic in zip(op.outputs[3:], saved, strict=False):
            output.set(statistic)

    return run


@register_operator("SpatialBNGradient", inputs=5, outputs=(3, 5), arguments=_ARGUMENTS)
def spatial_bn_gradient(op: Operator) -> Run:
    """dX, dscale, dbias[, dmean, dvariance] = SpatialBNGradient(X, scale, dY, mean, spread)

    The spread is the reciprocal of the batch's deviation, or with `is_test` the running variance.
    """
    dx, dscale, dbias, *of_statistics = op.outputs
    order, training, epsilon = _settings(op)
    if of_statistics and (training or len(of_statistics) != 2):
        raise ValueError(f"takes 3 outputs, or 5 with is_test=1, got {len(op.outputs)}")

    def run(x: Tensor, scale: Tensor, dy: Tensor, mean: Tensor, spread: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        images = order.to_aten(x)
        _check_channels(images, scale=scale, mean=mean, spread=spread)
        # Some of ATen's kernels read these as if they were contiguous.
        scale, mean, spread = scale.contiguous(), mean.contiguous(), spread.contiguous()
        # On CUDA, ATen wants the saved statistics in test mode too.
        statistics = (None, None, mean, spread) if training else (mean, spread, mean, (spread + epsilon).rsqrt())
        if x.numel():
            slopes = aten.native_batch_norm_backward.default(
                order.to_aten(dy), images, scale, *statistics, training, epsilon, [True] * 3
            )
        else:
            slopes = torch.empty_like(images), torch.zeros_like(scale), torch.zeros_like(scale)
        dx.set(order.from_aten(slopes[0]))
        dscale.set(slopes[1])
        dbias.set(slopes[2])
        if of_statistics:
            of_statistics[0].set(-slopes[2] * scale * (spread + epsilon).rsqrt())
            of_statistics[1].set(-slopes[1] * scale / (2 * (spread + epsilon)))

    return run


@register_gradient("SpatialBN")
def spatial_bn_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its statistics have no gradient; put a StopGradient after them")
    is_test = g.args.bool("is_test", False)
    statistics = g.inputs[3:] if is_test else g.outputs[3:]
    slopes = [g.input_grad(position) for position in range(5 if is_test and g.wants(3, 4) else 3)]
    g.emit("SpatialBNGradient", [g.input_value(0), g.inputs[1], g.output_grad(), *statistics], slopes)


def _along_channels(parameter: Tensor, images: Tensor) -> Tensor:
    return parameter.reshape(len(parameter), *[1] * (images.dim() - 2))


@register_operator("AffineChannel", inputs=3, outputs=1, arguments=_AFFINE_ARGUMENTS, in_place=[(0, 0)])
def affine_channel(op: Operator) -> Run:
    """Y = AffineChannel(X, scale, bias). The last two are constants unless `is_learnable` is set."""
    (y,), order = op.outputs, Order.of(op)

    def run(x: Tensor, scale: Tensor, bias: Tensor) -> None:
        images = order.to_aten(x)
        _check_channels(images, scale=scale, bias=bias)
        shift, factor = _along_channels(bias, images), _along_channels(scale, images)
        torch.addcmul(shift, images, factor, out=order.to_aten(y.like(x)))

    return run


@register_operator(
    "AffineChannelGradient", inputs=(2, 3), outputs=(1, 3), arguments=_AFFINE_ARGUMENTS, in_place=[(0, 0)]
)
def affine_channel_gradient(op: Operator) -> Run:
    """dX = AffineChannelGradient(dY, scale), or dX, dscale, dbias = AffineChannelGradient(dY, X, scale)"""
    order, learnable = Order.of(op), op.args.bool("is_learnable", False)
    if (op.input_count, len(op.outputs)) != ((3, 3) if learnable else (2, 1)):
        raise ValueError("takes 3 inputs and 3 outputs with is_learnable=1, and 2 inputs and 1 output without")

    def run(dy: Tensor, *others: Tensor) -> None:
        slopes, scale = order.to_aten(dy), others[-1]
        _check_channels(slopes, scale=scale)
        if learnable:
            check_alike((others[0], dy), "the input and the output's gradient")
            axes = [0, *range(2, dy.dim())]
            op.outputs[1].set((slopes * order.to_aten(others[0])).sum(axes, dtype=scale.dtype))
            op.outputs[2].set(slopes.sum(axes, dtype=scale.dtype))
        torch.mul(slopes, _along_channels(scale, slopes), out=order.to_aten(op.outputs[0].like(dy)))

    return run


@register_gradient("AffineChannel")
def affine_channel_rule(g: Gradient) -> None:
    learnable = g.args.bool("is_learnable") if "is_learnable" in g.args else g.wants(1, 2)
    inputs = [g.output_grad(), *([g.input_value(0)] if learnable else []), g.inputs[1]]
    slopes = [g.input_grad(position) for position in range(3 if learnable else 1)]
    arguments = {"is_learnable": 1} if learnable else {}
    g.emit("AffineChannelGradient", inputs, slopes, inherit=True, **arguments)
