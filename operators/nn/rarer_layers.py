"""The less common activations, norms and losses, each as a formula."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from c2dropout._torch import aten
from c2dropout.core import Gradient, registry
from c2dropout.operators.common import canonical_axis, check_floating, check_shape, checked_indices, widened
from c2dropout.operators.formulas import check_floats_alike, elementwise, formula
from c2dropout.operators.nn.images import ORDER_SETTING
from c2dropout.operators.tensor.orders import Order

_SELU = {
    "alpha": (1.6732632423543772, "Below 0, Y = scale * alpha * (exp(X) - 1) (1.6733)"),
    "scale": (1.0507009873554805, "Above 0, Y = scale * X (1.0507)"),
}
elementwise(
    "Selu",
    aten.elu,
    "Y, dY",
    lambda y, dy, alpha, scale: dy * torch.where(y > 0, scale, y + scale * alpha),
    arguments=_SELU,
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
    y, *statistics = torch.native_group_norm(*operands, batch, channels, math.prod(sizes), group, epsilon)
    return Order.named(order).from_aten(y), *statistics


_NORM = {**ORDER_SETTING, "epsilon": (1e-5, "Added to the variance (1e-5)")}
_GROUPS = {**_NORM, "group": (32, "How many groups of channels are normalised separately (32)")}
formula("InstanceNorm", _group_norm, "X, dY0 -> dX0, dX1, dX2", arguments=_NORM, inputs=3, outputs=(1, 3))
formula("GroupNorm", _group_norm, "dY0, X, Y1, Y2 -> dX0, dX1, dX2", arguments=_GROUPS, inputs=3, outputs=(1, 3))


def _cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    """Of each row of probabilities, against a row of soft labels."""
    check_floats_alike(x, labels)
    return -(labels * widened(x).clamp_min(1e-20).log()).flatten(1).sum(1).to(x.dtype)


def _cross_entropy_gradient(x: Tensor, labels: Tensor, dy: Tensor) -> Tensor:
    check_floats_alike(x, labels)
    return (-labels / widened(x).clamp_min(1e-20) * dy.reshape(len(x), *[1] * (x.dim() - 1))).to(x.dtype)


def _weighted_sigmoid_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    check_floats_alike(logits, targets, weights)
    return (functional.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weights).mean(-1)


def _pixel_shares(x: Tensor, labels: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each pixel's class, and what it counts for in the loss. A label of -1 counts for nothing."""
    shape = (x.shape[0], 1, *x.shape[2:])
    if x.dim() != 4 or any(each is not None and each.numel() != math.prod(shape) for each in (labels, weights)):
        raise ValueError(f"needs NCHW scores, and a label and any weight for each pixel, got scores {list(x.shape)}")
    classes = checked_indices(labels, x.shape[1], "labels", lowest=-1).view(shape)
    counts = (classes >= 0) * (1.0 if weights is None else widened(weights).reshape(shape))
    return classes.clamp_min(0), counts / torch.where(counts.sum() == 0, 1, counts.sum())


def _spatial_loss(x: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
    (classes, shares), logs = _pixel_shares(x, *targets), widened(x).log_softmax(1)
    return logs.exp().to(x.dtype), -(logs.gather(1, classes) * shares).sum().to(x.dtype)


def _spatial_loss_gradient(x: Tensor, *others: Tensor) -> Tensor:
    (classes, shares), (probabilities, grad) = _pixel_shares(x, *others[:-2]), others[-2:]
    return ((probabilities - torch.zeros_like(x).scatter_(1, classes, 1)) * shares * grad).to(x.dtype)


formula("CrossEntropy", _cross_entropy, "X, dY -> dX0", _cross_entropy_gradient, inputs=2)
formula("WeightedSigmoidCrossEntropyWithLogits", _weighted_sigmoid_loss, "dY, X -> dX0", inputs=3)
formula("SpatialSoftmaxWithLoss", _spatial_loss, "X, Y0, dY1 -> dX0", _spatial_loss_gradient, inputs=(2, 3), outputs=2)
for _name, _position in (("InstanceNorm", 0), ("GroupNorm", 0), ("SpatialSoftmaxWithLoss", 1)):
    _only_through(_name, _position)
