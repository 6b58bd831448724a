"""The less common activations, norms and losses, each as a formula."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from c2dropout._torch import aten
from c2dropout.core import Gradient, register_gradient, registry
from c2dropout.operators.common import canonical_axis, check_floating, check_shape, checked_indices, widened
from c2dropout.operators.formulas import check_floats_alike, elementwise, formula
from c2dropout.operators.nn.images import ORDER_SETTING
from c2dropout.operators.tensor.orders import Order

_SELU = {
    "alpha": (1.6732632423543772, "Below 0, Y = scale * alpha * (exp(X) - 1) (1.6733)"),
    "scale": (1.0507009873554805, "Above 0, Y = scale * X (1.0507)"),
}
formula(
    "Selu",
    aten.elu,
    "Y, dY",
    lambda y, dy, alpha, scale: dy.reshape(y.shape) * torch.where(y > 0, scale, y + scale * alpha),
    arguments=_SELU,
    check=lambda x, *others: check_floating(x),
)
elementwise("Softplus", functional.softplus, "Y, dY", lambda y, dy: -dy * torch.expm1(-y))
elementwise("Mish", functional.mish, "X, Y, dY")
elementwise(
    "ThresholdedRelu",
    lambda x, alpha: functional.threshold(x, alpha, 0.0),
    "Y, dY",
    lambda y, dy, alpha: dy * (y != 0),
    arguments={"alpha": (1.0, "Y is X above this, and otherwise 0 (1)")},
)
elementwise(
    "ReluN",
    lambda x, n: functional.hardtanh(x, 0.0, n),
    "Y, dY",
    lambda y, dy, n: dy * ((y > 0) & (y < n)),
    arguments={"n": (6.0, "The upper bound (6)")},
)
formula(
    "Glu",
    lambda x, dim: functional.glu(x, canonical_axis(dim, x.dim(), "dim")),
    "X, dY",
    arguments={"dim": (-1, "Along this axis, the sigmoid of the second half multiplies the first (-1)")},
)


def _only_through(name: str, position: int) -> None:
    """Makes an operator's rule refuse a gradient through any other output than this one."""
    entry = registry.entry(name)
    rule: Callable[[Gradient], None] = entry.gradient  # type: ignore[assignment]

    def checked(g: Gradient) -> None:
        for other, flow in enumerate(g.output_flows):
            if other != position and flow is not None:
                raise ValueError(f'"{g.outputs[other]}" has no gradient; put a StopGradient after it')
        rule(g)

    entry.gradient = checked


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, order: str, epsilon: float, group: int | None = None
) -> tuple[Tensor, ...]:
    """Y, and the mean and 1 / deviation of each group of each image. By default each channel is a group."""
    check_floating(x)
    batch, channels, *sizes = (images := Order.named(order).to_aten(x)).shape
    if (group := channels if group is None else group) < 1 or channels % group:
        raise ValueError(f"{channels} channels cannot be split into {group} groups")
    check_shape(scale, [channels], "the scale")
    check_shape(bias, [channels], "the bias")
    operands = images.contiguous(), scale.contiguous(), bias.contiguous()
    y, *statistics = aten.native_group_norm(*operands, batch, channels, math.prod(sizes), group, epsilon)
    return Order.named(order).from_aten(y), *statistics


_NORM = {**ORDER_SETTING, "epsilon": (1e-5, "Added to the variance (1e-5)")}
_GROUPS = {**_NORM, "group": (32, "How many groups of channels are normalised separately (32)")}
formula("InstanceNorm", _group_norm, "X, dY0 -> dX0, dX1, dX2", arguments=_NORM, inputs=3, outputs=(1, 3))
formula("GroupNorm", _group_norm, "dY0, X, Y1, Y2 -> dX0, dX1, dX2", arguments=_GROUPS, inputs=3, outputs=(1, 3))


def _cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    """Of each row of probabilities, against a row of soft labels."""
    check_floats_alike(x, labels)
    return -(labels * widened(x).clamp_min(1e-20).log()).flatten(1).sum(1).to(x.dtype)


def _cross_entropy_gradient(x: Tensor, labels: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    check_floats_alike(x, labels)
    least, dy = widened(x).clamp_min(1e-20), dy.reshape(len(x), *[1] * (x.dim() - 1))
    return (-labels / least * dy).to(x.dtype), (-least.log() * dy).to(x.dtype)


def _weighted_sigmoid_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    check_floats_alike(logits, targets, weights)
    return (functional.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weights).mean(-1)


def _weighted_sigmoid_gradient(dy: Tensor, logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    check_floats_alike(logits, targets, weights)
    check_shape(dy, logits.shape[:-1], "the gradient")
    dy = dy.unsqueeze(-1) / logits.shape[-1]
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (logits.sigmoid() - targets) * weights * dy, -logits * weights * dy, losses * dy


def _pixel_shares(x: Tensor, labels: Tensor, weights: Tensor | None = None, *, order: str) -> tuple[Tensor, ...]:
    """Each pixel's class, its share of the loss, and the share that a weight of 1 gives. A label of -1 has none."""
    shape = (x.shape[0], 1, *x.shape[2:])
    if order.upper() != "NCHW":
        raise ValueError(f"order must be NCHW, got {order!r}; put an NHWC2NCHW before it")
    if x.dim() != 4 or any(each is not None and each.numel() != math.prod(shape) for each in (labels, weights)):
        raise ValueError(f"needs NCHW scores, and a label and any weight for each pixel, got scores {list(x.shape)}")
    classes = checked_indices(labels, x.shape[1], "labels", lowest=-1).view(shape)
    counted, factors = classes >= 0, 1.0 if weights is None else widened(weights).reshape(shape)
    total = (counted * factors).sum()
    units = counted * torch.where(total == 0, 0, 1 / total)
    return classes.clamp_min(0), units * factors, units


def _spatial_loss(x: Tensor, *targets: Tensor, scale: float, order: str) -> tuple[Tensor, Tensor]:
    (classes, shares, _), logs = _pixel_shares(x, *targets, order=order), widened(x).log_softmax(1)
    return logs.exp().to(x.dtype), (-scale * (logs.gather(1, classes) * shares).sum()).to(x.dtype)


def _spatial_loss_gradient(x: Tensor, *others: Tensor, scale: float, order: str) -> tuple[Tensor, ...]:
    classes, shares, units = _pixel_shares(x, *others[:-2], order=order)
    probabilities, grad = others[-2], scale * others[-1]
    dx = ((probabilities - torch.zeros_like(x).scatter_(1, classes, 1)) * shares * grad).to(x.dtype)
    losses = -widened(probabilities).gather(1, classes).clamp_min(1e-20).log()
    dweights = (losses - (losses * shares).sum()) * units * grad
    return dx, *(dweights.to(weights.dtype).view(weights.shape) for weights in others[1:-2])


def _loss_rule(name: str, reads: Callable[[Gradient], list[str]], first_constant: int = 1) -> None:
    """The inputs from `first_constant` on are usually data, and get gradients only where they need them."""

    @register_gradient(name)
    def rule(g: Gradient) -> None:
        constants = range(first_constant, len(g.inputs))
        g.emit(
            f"{name}Gradient", reads(g), [g.input_grad(0), *map(g.input_grad, constants if g.wants(*constants) else ())]
        )


_WEIGHTED = "WeightedSigmoidCrossEntropyWithLogits"
formula("CrossEntropy", _cross_entropy, inputs=2, in_place=())
formula("CrossEntropyGradient", _cross_entropy_gradient, inputs=3, outputs=(1, 2), in_place=())
formula(_WEIGHTED, _weighted_sigmoid_loss, inputs=3, in_place=())
formula(f"{_WEIGHTED}Gradient", _weighted_sigmoid_gradient, inputs=4, outputs=(1, 3), in_place=())
_PIXELS = {"scale": (1.0, "Multiplies the loss (1)"), "order": ("NCHW", "Must be NCHW")}
_spatial = functools.partial(formula, arguments=_PIXELS, in_place=())
_spatial("SpatialSoftmaxWithLoss", _spatial_loss, inputs=(2, 3), outputs=2)
_spatial("SpatialSoftmaxWithLossGradient", _spatial_loss_gradient, inputs=(4, 5), outputs=(1, 2))
_loss_rule("CrossEntropy", lambda g: [*g.inputs, g.output_grad()])
_loss_rule(_WEIGHTED, lambda g: [g.output_grad(), *g.inputs])
_loss_rule("SpatialSoftmaxWithLoss", lambda g: [*g.inputs, g.outputs[0], g.output_grad(1)], first_constant=2)
for _name, _position in (("InstanceNorm", 0), ("GroupNorm", 0), ("SpatialSoftmaxWithLoss", 1)):
    _only_through(_name, _position)
