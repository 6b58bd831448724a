"""LayerNorm, SpatialBN and LRN. ElementwiseLinear and AffineChannel are the scale and shift of the first two."""

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.kernels.layers import images
from c2dropout.kernels.layers.images import Response
from c2dropout.operators.common import (
    as_matrix,
    canonical_axis,
    check_alike,
    check_floating,
    check_same_type,
    check_shape,
    gradient_of,
)
from c2dropout.operators.tensor.orders import ORDER, Order

_AXIS = {"axis": "The features are the axes from this one on (1)"}
_LAYER_NORM_ARGUMENTS = {
    **_AXIS,
    "epsilon": "Added to the variance (1e-5)",
    "elementwise_affine": "Takes a scale and a shift",
}


def _per_column(parameter: Tensor, rows: Tensor, name: str) -> Tensor:
    if parameter.numel() != rows.shape[1]:
        raise ValueError(f"{name} must have {rows.shape[1]} elements, got shape {list(parameter.shape)}")
    check_same_type(rows, parameter, f"the input and {name}")
    return parameter.reshape(-1)


@register_operator("LayerNorm", inputs=(1, 3), outputs=3, arguments=_LAYER_NORM_ARGUMENTS)
def layer_norm(op: Operator) -> Run:
    """Y, mean, deviation = LayerNorm(X[, scale, shift]), over the axes from `axis` on."""
    y, mean_output, deviation_output = op.outputs
    axis, epsilon = op.args.int("axis", 1), op.args.float("epsilon", 1e-5)
    affine = op.args.bool("elementwise_affine", False)
    if op.input_count != (3 if affine else 1):
        raise ValueError(f"takes 3 inputs with elementwise_affine=1 and 1 without, got {op.input_count}")

    def run(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> None:
        rows = as_matrix(x, axis)
        if scale is not None and shift is not None:
            scale, shift = _per_column(scale, rows, "the scale"), _per_column(shift, rows, "the shift")
        result, mean, reciprocal = torch.native_layer_norm(rows, rows.shape[1:], scale, shift, epsilon)
        shape = (*x.shape[: canonical_axis(axis, x.dim())], 1)
        y.set(result.view(x.shape))
        mean_output.set(mean.view(shape))
        deviation_output.set(reciprocal.reciprocal_().view(shape))

    return run


@gradient_of("LayerNorm", inputs=(5, 6), outputs=(1, 3))
def layer_norm_gradient(op: Operator) -> Run:
    """dX[, dscale, dshift] = LayerNormGradient(dY, Y, mean, deviation, X[, scale])"""
    axis, affine = op.args.int("axis", 1), op.input_count == 6
    if len(op.outputs) != (3 if affine else 1):
        raise ValueError(f"takes 3 outputs with a scale and 1 without, got {len(op.outputs)}")

    def run(dy: Tensor, y: Tensor, mean: Tensor, deviation: Tensor, x: Tensor, *scales: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        rows = as_matrix(x, axis)
        if not mean.numel() == deviation.numel() == len(rows):
            raise ValueError(f"there must be a mean and a deviation for each of {len(rows)} rows")
        scale = _per_column(scales[0], rows, "the scale") if scales else None
        statistics = mean.reshape(len(rows), 1).contiguous(), deviation.reshape(len(rows), 1).reciprocal()
        # ATen needs only the shift's shape and type, which are the scale's.
        grads = aten.native_layer_norm_backward(
            dy.reshape(rows.shape), rows, rows.shape[1:], *statistics, scale, scale, [True, affine, affine]
        )
        for output, grad, model in zip(op.outputs, grads, (x, *scales, *scales), strict=False):
            output.set(grad.reshape(model.shape))

    return run


@register_gradient("LayerNorm")
def layer_norm_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its mean and deviation have no gradient; put a StopGradient after them")
    grads = [g.input_grad(position) for position in range(len(g.inputs))]
    g.emit("LayerNormGradient", [g.output_grad(), *g.outputs, *g.inputs[:2]], grads)


@register_operator("ElementwiseLinear", inputs=3, outputs=1, arguments=_AXIS)
def elementwise_linear(op: Operator) -> Run:
    """Y = ElementwiseLinear(X, scale, shift), with a scale and a shift for each index of the axes from `axis` on."""
    (y,) = op.outputs
    axis = op.args.int("axis", 1)

    def run(x: Tensor, scale: Tensor, shift: Tensor) -> None:
        rows = as_matrix(x, axis)
        scale, shift = _per_column(scale, rows, "the scale"), _per_column(shift, rows, "the shift")
        torch.addcmul(shift, rows, scale, out=y.like(x).view(rows.shape))

    return run


@gradient_of("ElementwiseLinear", "dY, X0, X1 -> dX", inputs=3, outputs=3)
def elementwise_linear_gradient(op: Operator) -> Run:
    dx, dscale, dshift = op.outputs
    axis = op.args.int("axis", 1)

    def run(dy: Tensor, x: Tensor, scale: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        rows, grads = as_matrix(x, axis), as_matrix(dy, axis)
        torch.mul(grads, _per_column(scale, rows, "the scale"), out=dx.like(x).view(rows.shape))
        torch.sum(grads * rows, 0, out=dscale.like(scale).view(-1))
        torch.sum(grads, 0, out=dshift.like(scale).view(-1))

    return run


_BN_ARGUMENTS = {
    **ORDER,
    "is_test": "Uses the running statistics, and not the batch's",
    "epsilon": "Added to the variance (1e-5)",
    "momentum": "The old running statistics' share of the new (0.9)",
    "num_batches": "Must be 1",
}
_AFFINE_ARGUMENTS = {
    **ORDER,
    "is_learnable": "Gives the scale and bias gradients (only if they depend on a blob that has one)",
}


def _check_channels(images: Tensor, **parameters: Tensor) -> None:
    for name, parameter in parameters.items():
        check_shape(parameter, images.shape[1:2], f"the {name}, which has a value for each channel,")


def _bn_settings(op: Operator) -> tuple[Order, bool, float]:
    if (batches := op.args.int("num_batches", 1)) != 1:
        raise ValueError(f"statistics over several batches are not supported, got num_batches={batches}")
    if not (epsilon := op.args.float("epsilon", 1e-5)) > 0:
        raise ValueError(f"epsilon must be positive, got {epsilon}")
    return Order.of(op), not op.args.bool("is_test", False), epsilon


@register_operator("SpatialBN", inputs=5, outputs=(1, 5), arguments=_BN_ARGUMENTS, in_place=[(0, 0), (3, 1), (4, 2)])
def spatial_bn(op: Operator) -> Run:
    """Y[, mean, variance, batch mean, 1 / batch deviation] = SpatialBN(X, scale, bias, mean, variance)

    Training has all five outputs, and updates the running mean and variance in place.
    """
    order, training, epsilon = _bn_settings(op)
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


@gradient_of("SpatialBN", inputs=5, outputs=(3, 5))
def spatial_bn_gradient(op: Operator) -> Run:
    """dX, dscale, dbias[, dmean, dvariance] = SpatialBNGradient(X, scale, dY, mean, spread)

    The spread is the reciprocal of the batch's deviation, or with `is_test` the running variance.
    """
    dx, dscale, dbias, *of_statistics = op.outputs
    order, training, epsilon = _bn_settings(op)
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
            grads = aten.native_batch_norm_backward.default(
                order.to_aten(dy), images, scale, *statistics, training, epsilon, [True] * 3
            )
        else:
            grads = torch.empty_like(images), torch.zeros_like(scale), torch.zeros_like(scale)
        dx.set(order.from_aten(grads[0]))
        dscale.set(grads[1])
        dbias.set(grads[2])
        if of_statistics:
            of_statistics[0].set(-grads[2] * scale * (spread + epsilon).rsqrt())
            of_statistics[1].set(-grads[1] * scale / (2 * (spread + epsilon)))

    return run


@register_gradient("SpatialBN")
def spatial_bn_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its statistics have no gradient; put a StopGradient after them")
    is_test = g.args.bool("is_test", False)
    statistics = g.inputs[3:] if is_test else g.outputs[3:]
    grads = [g.input_grad(position) for position in range(5 if is_test and g.wants(3, 4) else 3)]
    g.emit("SpatialBNGradient", [g.input_value(0), g.inputs[1], g.output_grad(), *statistics], grads)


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


@gradient_of("AffineChannel", inputs=(2, 3), outputs=(1, 3), in_place=[(0, 0)])
def affine_channel_gradient(op: Operator) -> Run:
    """dX = AffineChannelGradient(dY, scale), or dX, dscale, dbias = AffineChannelGradient(dY, X, scale)"""
    order, learnable = Order.of(op), op.args.bool("is_learnable", False)
    if (op.input_count, len(op.outputs)) != ((3, 3) if learnable else (2, 1)):
        raise ValueError("takes 3 inputs and 3 outputs with is_learnable=1, and 2 inputs and 1 output without")

    def run(dy: Tensor, *others: Tensor) -> None:
        grads, scale = order.to_aten(dy), others[-1]
        _check_channels(grads, scale=scale)
        if learnable:
            check_alike((others[0], dy), "the input and the output's gradient")
            axes = [0, *range(2, dy.dim())]
            op.outputs[1].set((grads * order.to_aten(others[0])).sum(axes, dtype=scale.dtype))
            op.outputs[2].set(grads.sum(axes, dtype=scale.dtype))
        torch.mul(grads, _along_channels(scale, grads), out=order.to_aten(op.outputs[0].like(dy)))

    return run


@register_gradient("AffineChannel")
def affine_channel_rule(g: Gradient) -> None:
    learnable = g.args.bool("is_learnable") if "is_learnable" in g.args else g.wants(1, 2)
    inputs = [g.output_grad(), *([g.input_value(0)] if learnable else []), g.inputs[1]]
    grads = [g.input_grad(position) for position in range(3 if learnable else 1)]
    arguments = {"is_learnable": 1} if learnable else {}
    g.emit("AffineChannelGradient", inputs, grads, inherit=True, **arguments)


_LRN_ARGUMENTS = {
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


def _check_lrn_input(x: Tensor) -> None:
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


def _lrn_scale(x: Tensor, response: Response) -> Tensor:
    # The square of an ordinary activation overflows float16.
    wide = x.float() if x.dtype is torch.float16 else x
    sums = _window_sums(wide * wide, response.axis, response.below, response.above)
    return sums.mul_(response.weight).add_(response.bias)


def _lrn_factor(scale: Tensor, beta: float) -> Tensor:
    if beta != 0.75:
        return scale.pow(-beta)
    # Nearly every net has this power, and a CPU takes roots much faster than it takes powers.
    root = scale.rsqrt()
    return root.mul_(root.sqrt())


@register_operator("LRN", inputs=1, outputs=(1, 2), arguments=_LRN_ARGUMENTS)
def lrn(op: Operator) -> Run:
    """Y[, scale] = LRN(X), where Y = X / scale ** beta and scale = bias + alpha * the mean of `size` squares."""
    (y, *scales), response = op.outputs, _response(op)

    def run(x: Tensor) -> None:
        _check_lrn_input(x)
        if images.serve(x):
            result, scale = images.lrn(x.contiguous(), response, with_scale=bool(scales))
            y.set(result)
        else:
            scale = _lrn_scale(x, response)
            torch.mul(x, _lrn_factor(scale, response.beta), out=y.like(x))
        if scales and scale is not None:
            scales[0].set(scale.to(x.dtype))

    return run


@gradient_of("LRN", inputs=3, outputs=1)
def lrn_gradient(op: Operator) -> Run:
    (dx,), response = op.outputs, _response(op)

    def run(x: Tensor, y: Tensor, dy: Tensor) -> None:
        _check_lrn_input(x)
        check_alike((x, y, dy), "the input, the output and its gradient")
        if images.serve(x):
            dx.set(images.lrn_gradient(x.contiguous(), y.contiguous(), dy.contiguous(), response))
            return
        scale = _lrn_scale(x, response)
        direct = _lrn_factor(scale, response.beta).mul_(dy)
        # The windows that hold a channel are the mirror image of its own.
        sums = _window_sums((direct * x).div_(scale), response.axis, response.above, response.below)
        torch.addcmul(direct, x, sums, value=-2 * response.weight * response.beta, out=dx.like(x))

    return run


@register_gradient("LRN")
def lrn_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its scale has no gradient; put a StopGradient after it")
    g.emit("LRNGradient", [g.inputs[0], g.outputs[0], g.output_grad()], [g.input_grad()])
