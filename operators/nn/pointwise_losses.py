"""Losses that compare two tensors of one shape, element by element."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import check_alike, check_floating, check_shape, widened

_SIGMOID_FORMS = ("log_D_trick", "unjoined_lr_loss")


def _widened(a: Tensor, b: Tensor, names: str) -> tuple[Tensor, Tensor]:
    check_alike([a, b], names)
    check_floating(a, names)
    return widened(a), widened(b)


def _difference_rows(x: Tensor, y: Tensor) -> Tensor:
    return torch.sub(*_widened(x, y, "the inputs")).reshape(len(x) if x.dim() else 1, math.prod(x.shape[1:]))


@register_operator("SquaredL2Distance", inputs=2, outputs=1)
def squared_l2_distance(op: Operator) -> Run:
    """Half the sum of squared differences, for each index of the first axis."""
    (distance,) = op.outputs
    return lambda x, y: distance.set(_difference_rows(x, y).square_().sum(1).div_(2).to(x.dtype))


@register_operator("SquaredL2DistanceGradient", inputs=3, outputs=2)
def squared_l2_distance_gradient(op: Operator) -> Run:
    """dX, dY = SquaredL2DistanceGradient(X, Y, ddistance)"""
    dx, dy = op.outputs

    def run(x: Tensor, y: Tensor, slopes: Tensor) -> None:
        rows = _difference_rows(x, y)
        check_shape(slopes, rows.shape[:1], "the gradient")
        torch.neg(dx.like(x).copy_(rows.mul_(slopes.unsqueeze(1)).reshape(x.shape)), out=dy.like(y))

    return run


@register_gradient("SquaredL2Distance")
def squared_l2_distance_rule(g: Gradient) -> None:
    g.emit("SquaredL2DistanceGradient", [*g.inputs, g.output_grad()], [g.input_grad(0), g.input_grad(1)])


def _sigmoid_form(op: Operator) -> str | None:
    chosen = [name for name in _SIGMOID_FORMS if op.args.bool(name, False)]
    if len(chosen) > 1:
        raise ValueError("takes log_D_trick or unjoined_lr_loss, not both")
    return chosen[0] if chosen else None


def _width(logits: Tensor) -> int:
    return max(logits.shape[-1], 1) if logits.dim() else 1


@register_operator("SigmoidCrossEntropyWithLogits", inputs=2, outputs=1, arguments=_SIGMOID_FORMS)
def sigmoid_cross_entropy(op: Operator) -> Run:
    """The binary cross entropy of sigmoid(logits) against the targets, averaged over the last axis."""
    (y,) = op.outputs
    form = _sigmoid_form(op)

    def run(logits: Tensor, targets: Tensor) -> None:
        x, t = _widened(logits, targets, "the logits and targets")
        if form == "log_D_trick":
            terms = (1 - 2 * t) * logsigmoid(x)
        elif form == "unjoined_lr_loss":
            terms = (t - 1) * logsigmoid(-x) - t * x
        else:
            terms = (t - 1) * logsigmoid(-x) - t * logsigmoid(x)
        y.set(terms.sum(-1).div_(_width(x)).to(logits.dtype))

    return run


def _target_slopes(form: str | None, x: Tensor) -> Tensor:
    if form == "log_D_trick":
        return -2 * logsigmoid(x)
    return logsigmoid(-x) - x if form == "unjoined_lr_loss" else -x


@register_operator("SigmoidCrossEntropyWithLogitsGradient", inputs=3, outputs=(1, 2), arguments=_SIGMOID_FORMS)
def sigmoid_cross_entropy_gradient(op: Operator) -> Run:
    """dlogits[, dtargets] = SigmoidCrossEntropyWithLogitsGradient(dY, logits, targets)"""
    dx, *dtargets = op.outputs
    form = _sigmoid_form(op)

    def run(dy: Tensor, logits: Tensor, targets: Tensor) -> None:
        x, t = _widened(logits, targets, "the logits and targets")
        check_shape(dy, x.shape[:-1], "the gradient")
        if form == "log_D_trick":
            slopes = (1 - 2 * t) * torch.sigmoid(-x)
        elif form == "unjoined_lr_loss":
            slopes = (1 - t) * torch.sigmoid(x) - t
        else:
            slopes = torch.sigmoid(x) - t
        column = dy.unsqueeze(-1) if x.dim() else dy
        dx.like(logits).copy_(slopes.mul_(column).div_(_width(x)))
        if dtargets:
            dtargets[0].like(targets).copy_(_target_slopes(form, x).mul_(column).div_(_width(x)))

    return run


@register_gradient("SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy_rule(g: Gradient) -> None:
    slopes = [g.input_grad(position) for position in range(1 + g.wants(1))]
    g.emit("SigmoidCrossEntropyWithLogitsGradient", [g.output_grad(), *g.inputs], slopes)
