"""LayerNorm, and ElementwiseLinear, which is its scale and shift alone."""

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_matrix, canonical_axis, check_alike

_LAYER_NORM_ARGUMENTS = ("axis", "epsilon", "elementwise_affine")


def _per_column(parameter: Tensor, rows: Tensor, name: str) -> Tensor:
    if parameter.numel() != rows.shape[1]:
        raise ValueError(f"{name} must have {rows.shape[1]} elements, got shape {list(parameter.shape)}")
    if parameter.dtype is not rows.dtype:
        raise TypeError(f"the input and {name} must have one type, got {rows.dtype} and {parameter.dtype}")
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


@register_operator("LayerNormGradient", inputs=(5, 6), outputs=(1, 3), arguments=_LAYER_NORM_ARGUMENTS)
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
        slopes = aten.native_layer_norm_backward(
            dy.reshape(rows.shape), rows, rows.shape[1:], *statistics, scale, scale, [True, affine, affine]
        )
        for output, slope, model in zip(op.outputs, slopes, (x, *scales, *scales), strict=False):
            output.set(slope.reshape(model.shape))

    return run


@register_gradient("LayerNorm")
def layer_norm_rule(g: Gradient) -> None:
    if any(flow is not None for flow in g.output_flows[1:]):
        raise ValueError("its mean and deviation have no gradient; put a StopGradient after them")
    slopes = [g.input_grad(position) for position in range(len(g.inputs))]
    g.emit("LayerNormGradient", [g.output_grad(), *g.outputs, *g.inputs[:2]], slopes)


@register_operator("ElementwiseLinear", inputs=3, outputs=1, arguments=["axis"])
def elementwise_linear(op: Operator) -> Run:
    """Y = ElementwiseLinear(X, scale, shift), with a scale and a shift for each index of the axes from `axis` on."""
    (y,) = op.outputs
    axis = op.args.int("axis", 1)

    def run(x: Tensor, scale: Tensor, shift: Tensor) -> None:
        rows = as_matrix(x, axis)
        scale, shift = _per_column(scale, rows, "the scale"), _per_column(shift, rows, "the shift")
        torch.addcmul(shift, rows, scale, out=y.like(x).view(rows.shape))

    return run


@register_operator("ElementwiseLinearGradient", inputs=3, outputs=3, arguments=["axis"])
def elementwise_linear_gradient(op: Operator) -> Run:
    dx, dscale, dshift = op.outputs
    axis = op.args.int("axis", 1)

    def run(dy: Tensor, x: Tensor, scale: Tensor) -> None:
        check_alike((x, dy), "the input and the output's gradient")
        rows, slopes = as_matrix(x, axis), as_matrix(dy, axis)
        torch.mul(slopes, _per_column(scale, rows, "the scale"), out=dx.like(x).view(rows.shape))
        torch.sum(slopes * rows, 0, out=dscale.like(scale).view(-1))
        torch.sum(slopes, 0, out=dshift.like(scale).view(-1))

    return run


@register_gradient("ElementwiseLinear")
def elementwise_linear_rule(g: Gradient) -> None:
    slopes = [g.input_grad(position) for position in range(3)]
    g.emit("ElementwiseLinearGradient", [g.output_grad(), *g.inputs[:2]], slopes)
