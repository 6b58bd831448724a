"""Losses, and accuracy."""

import math
from collections.abc import Callable, Generator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Step, Steps, prepared, step
from c2dropout.kernels.layers.elementwise import softmax_loss
from c2dropout.operators.common import (
    as_matrix,
    as_scalar,
    check_alike,
    check_floating,
    check_integers,
    check_shape,
    checking_indices,
    gradient_of,
    widened,
)

_LEAST_PROBABILITY = 1e-20
_SOFTMAX_ARGUMENTS = {
    "axis": "The classes are the axes from this one on (1)",
    "scale": "Multiplies the loss (1)",
    "label_prob": "The labels are probabilities of the classes, and not their indices",
    "average_by_batch_size": "Divides by the number of rows, and not by the sum of their weights",
    "only_loss": "Has no effect. In Caffe2 it saved memory",
    "spatial": "Raises, unless the input is one pixel. Put the channels last and give `axis=3`",
}


def _check_label_count(labels: Tensor, rows: Tensor) -> None:
    if labels.numel() != rows.shape[0]:
        raise ValueError(f"there must be one label for each of {rows.shape[0]} rows, got shape {list(labels.shape)}")


def _label_column(labels: Tensor, rows: Tensor) -> Generator[Step, None, Tensor]:
    """Yields the check of the labels, and returns them as a column of their own type."""
    _check_label_count(labels, rows)
    yield from checking_indices(labels, rows.shape[1], "labels")
    return labels.reshape(rows.shape[0], 1)


class _SoftmaxLoss:
    """What SoftmaxWithLoss and its gradient have in common."""

    def __init__(self, op: Operator) -> None:
        self.axis = op.args.int("axis", 1)
        self.soft_labels = op.args.bool("label_prob", False)
        self._spatial = op.args.bool("spatial", False)
        self._scale = op.args.float("scale", 1.0)
        self._by_batch_size = op.args.bool("average_by_batch_size", False)

    def labels(self, labels: Tensor, rows: Tensor) -> Generator[Step, None, Tensor]:
        if not self.soft_labels:
            return (yield from _label_column(labels, rows))
        if labels.numel() != rows.numel():
            raise ValueError(f"with label_prob, labels must have shape {list(rows.shape)}, got {list(labels.shape)}")
        return labels.reshape(rows.shape)

    def rows(self, x: Tensor) -> Tensor:
        if self._spatial and math.prod(x.shape[2:]) != 1:
            raise ValueError("spatial=1 is not supported; move the channels last with NCHW2NHWC, and give axis=3")
        return as_matrix(x, self.axis)

    def row_factors(self, rows: Tensor, weights: Tensor | None) -> Tensor | float:
        """What each row's cross entropy counts for in the loss."""
        count = rows.shape[0]
        if weights is None:
            return self._scale / max(count, 1)
        if weights.numel() != count:
            raise ValueError(f"there must be one weight for each of {count} rows, got shape {list(weights.shape)}")
        column = widened(weights).reshape(count, 1)
        if self._by_batch_size:
            return column * (self._scale / max(count, 1))
        total = column.sum()
        return torch.where(total == 0, 0, column / total * self._scale)

    def kernel(self, backward: bool, has_weights: bool, rows: Tensor, *others: Tensor) -> Step | None:
        if self.soft_labels or has_weights:
            return None
        return softmax_loss(self._scale / max(rows.shape[0], 1), backward, rows, *others)

    def log_likelihoods(self, logs: Tensor, labels: Tensor) -> Tensor:
        """Terms whose sum along each row is minus its cross entropy."""
        return torch.where(labels == 0, 0, logs * labels) if self.soft_labels else logs.gather(1, labels.long())

    def weight_grads(self, entropies: Tensor, weights: Tensor) -> Tensor:
        if self._by_batch_size:
            return entropies * (self._scale / max(len(entropies), 1))
        weights = widened(weights).reshape(-1)
        total = weights.sum()
        return torch.where(total == 0, 0, (entropies - (entropies * weights).sum() / total) * (self._scale / total))


def _log_softmax(rows: Tensor) -> Tensor:
    return torch.log_softmax(rows, 1, dtype=torch.promote_types(rows.dtype, torch.float32))


@register_operator("SoftmaxWithLoss", inputs=(2, 3), outputs=2, arguments=_SOFTMAX_ARGUMENTS)
def softmax_with_loss(op: Operator) -> Run:
    """P, loss = SoftmaxWithLoss(X, labels[, weights]): the mean cross entropy of the rows' softmax, times `scale`."""
    probabilities, loss = op.outputs
    form = _SoftmaxLoss(op)

    @prepared
    def run(x: Tensor, given: Tensor, weights: Tensor | None = None) -> Steps:
        rows = form.rows(x)
        labels = yield from form.labels(given, rows)
        total, out = loss.empty((), x.dtype), probabilities.like(x).view(rows.shape)

        def compute() -> None:
            factors, logs = form.row_factors(rows, weights), _log_softmax(rows)
            total.copy_(form.log_likelihoods(logs, labels).mul_(-factors).sum())
            torch.exp(logs, out=out)

        yield form.kernel(False, weights is not None, rows, labels, out, total) or compute

    return run


@gradient_of("SoftmaxWithLoss", inputs=(4, 5), outputs=(1, 3))
def softmax_with_loss_gradient(op: Operator) -> Run:
    """dX[, dlabels][, dweights] = SoftmaxWithLossGradient(X, labels[, weights], P, dloss)

    It gives dX alone, or the gradients of all the inputs but integer labels.
    """
    dx, *others = op.outputs
    form = _SoftmaxLoss(op)
    if len(others) not in (0, count := form.soft_labels + (op.input_count == 5)):
        raise ValueError(f"takes 1 output or {1 + count} with these inputs, got {len(op.outputs)}")

    @prepared
    def run(x: Tensor, given: Tensor, *rest: Tensor) -> Steps:
        *weights, probabilities, grad = rest
        rows, grad = form.rows(probabilities), as_scalar(grad, "the loss's gradient")
        labels = yield from form.labels(given, rows)
        out = dx.like(x).view(rows.shape)
        dlabels = others[0].like(given).view(rows.shape) if others and form.soft_labels else None
        dweights = others[-1].like(weights[0]).view(-1) if others and weights else None

        def compute() -> None:
            factors = grad * form.row_factors(rows, weights[0] if weights else None)
            if form.soft_labels:
                torch.mul(rows, labels.sum(1, keepdim=True), out=out).sub_(labels)  # They need not add up to 1.
            else:
                out.copy_(rows).scatter_(1, column := labels.long(), rows.gather(1, column).sub_(1))
            out.mul_(factors)
            if not others:
                return
            logs = _log_softmax(form.rows(x))
            if dlabels is not None:
                dlabels.copy_(logs * -factors)
            if dweights is not None:
                dweights.copy_(form.weight_grads(-form.log_likelihoods(logs, labels).sum(1), weights[0]) * grad)

        yield form.kernel(True, bool(weights), rows, labels, out, grad) or compute

    return run


@register_gradient("SoftmaxWithLoss")
def softmax_with_loss_rule(g: Gradient) -> None:
    probabilities, dx = g.outputs[0], g.input_grad()
    uses_probabilities, uses_loss = (flow is not None for flow in g.output_flows)
    if uses_loss:
        targets = range(1 if g.args.bool("label_prob", False) else 2, len(g.inputs))
        grads = [dx, *(map(g.input_grad, targets) if g.wants(*targets) else ())]
        g.emit("SoftmaxWithLossGradient", [*g.inputs, probabilities, g.output_grad(1)], grads)
    if uses_probabilities:
        term = f"_{dx}_through_probabilities" if uses_loss else dx
        g.emit("SoftmaxGradient", [probabilities, g.output_grad(0)], [term], inherit=False, axis=g.args.int("axis", 1))
        if uses_loss:
            g.emit("Sum", [dx, term], [dx], inherit=False)


def _probability_rows(x: Tensor) -> Tensor:
    check_floating(x)
    return as_matrix(x, 1) if x.dim() > 1 else x.reshape(1, -1)


def _chosen(rows: Tensor, column: Tensor) -> Tensor:
    """The probability of each row's label, kept away from zero."""
    return widened(rows.gather(1, column.long())).clamp_min_(_LEAST_PROBABILITY)


@register_operator("LabelCrossEntropy", inputs=2, outputs=1)
def label_cross_entropy(op: Operator) -> Run:
    """Minus the logarithm of each row's probability for its label."""
    (y,) = op.outputs

    @prepared
    def run(x: Tensor, labels: Tensor) -> Steps:
        column = yield from _label_column(labels, rows := _probability_rows(x))
        out = y.empty(rows.shape[:1], x.dtype).unsqueeze(1)
        yield lambda: out.copy_(_chosen(rows, column).log_().neg_())

    return run


@gradient_of("LabelCrossEntropy", "X, dY -> dX0", inputs=3, outputs=1)
def label_cross_entropy_gradient(op: Operator) -> Run:
    (dx,) = op.outputs

    @prepared
    def run(x: Tensor, labels: Tensor, dy: Tensor) -> Steps:
        column = yield from _label_column(labels, rows := _probability_rows(x))
        out, grads = dx.like(x).view(rows.shape), dy.reshape(column.shape)
        yield lambda: out.zero_().scatter_(1, column.long(), (-grads / _chosen(rows, column)).to(x.dtype))

    return run


@register_operator("Accuracy", inputs=2, outputs=1, arguments={"top_k": "How many best scores count (1)"})
def accuracy(op: Operator) -> Run:
    """The share of rows whose label is among the `top_k` highest scores. Of equal scores, the earlier ranks higher.

    A label that names no class is a miss, so that a batch may be padded with -1.
    """
    (y,) = op.outputs
    top_k = op.args.int("top_k", 1)
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")

    def hits(scores: Tensor, given: Tensor) -> Tensor:
        column = given.clamp(0, scores.shape[1] - 1)
        own = scores.gather(1, column)
        earlier = torch.arange(scores.shape[1], device=scores.device) < column
        rank = torch.where(earlier, scores >= own, scores > own).sum(1, keepdim=True)
        return (rank < top_k) & (column == given) & ~own.isnan()

    @prepared
    def run(scores: Tensor, labels: Tensor) -> Steps:
        if scores.dim() != 2 or not scores.shape[1]:
            raise ValueError(f"the scores must have two dimensions and a class, got shape {list(scores.shape)}")
        _check_label_count(labels, scores)
        check_integers(labels, "labels")
        given, out = labels.reshape(scores.shape[0], 1), y.empty((), torch.float32)
        yield lambda: out.copy_(hits(scores, given.long()).mean(dtype=torch.float32))

    return run


_SIGMOID_FORMS = {
    "log_D_trick": "Uses a GAN generator's loss, (1 - 2 * target) * log(sigmoid(X))",
    "unjoined_lr_loss": "Uses -target * X - (1 - target) * log(sigmoid(-X))",
}


def _check_pair(a: Tensor, b: Tensor, names: str) -> None:
    check_alike([a, b], names)
    check_floating(a, names)


def _paired_rows(x: Tensor, y: Tensor) -> list[Tensor]:
    _check_pair(x, y, "the inputs")
    return [each.reshape(x.shape[0] if x.dim() else 1, math.prod(x.shape[1:])) for each in (x, y)]


@register_operator("SquaredL2Distance", inputs=2, outputs=1)
def squared_l2_distance(op: Operator) -> Run:
    """Half the sum of squared differences, for each index of the first axis."""
    (distance,) = op.outputs

    @prepared
    def run(x: Tensor, y: Tensor) -> Steps:
        a, b = _paired_rows(x, y)
        out = distance.empty(a.shape[:1], x.dtype)
        yield lambda: torch.div((widened(a) - widened(b)).square_().sum(1), 2, out=out)

    return run


@gradient_of("SquaredL2Distance", "X, dY -> dX", inputs=3, outputs=2)
def squared_l2_distance_gradient(op: Operator) -> Run:
    @prepared
    def run(x: Tensor, y: Tensor, grads: Tensor) -> Steps:
        a, b = _paired_rows(x, y)
        check_shape(grads, a.shape[:1], "the gradient")
        column, (da, db) = grads.unsqueeze(1), (output.like(x).view(a.shape) for output in op.outputs)
        yield lambda: torch.neg(torch.mul(widened(a) - widened(b), column, out=da), out=db)

    return run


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

    def terms(x: Tensor, t: Tensor) -> Tensor:
        if form == "log_D_trick":
            return (1 - 2 * t) * logsigmoid(x)
        return (t - 1) * logsigmoid(-x) - t * (x if form == "unjoined_lr_loss" else logsigmoid(x))

    @prepared
    def run(logits: Tensor, targets: Tensor) -> Steps:
        _check_pair(logits, targets, "the logits and targets")
        out, width = y.empty(logits.shape[:-1], logits.dtype), _width(logits)
        yield lambda: torch.div(terms(widened(logits), widened(targets)).sum(-1), width, out=out)

    return run


def _logit_grads(form: str | None, x: Tensor, t: Tensor) -> Tensor:
    if form == "log_D_trick":
        return (1 - 2 * t) * torch.sigmoid(-x)
    return (1 - t) * torch.sigmoid(x) - t if form == "unjoined_lr_loss" else torch.sigmoid(x) - t


def _target_grads(form: str | None, x: Tensor, t: Tensor) -> Tensor:
    if form == "log_D_trick":
        return -2 * logsigmoid(x)
    return logsigmoid(-x) - x if form == "unjoined_lr_loss" else -x


@gradient_of("SigmoidCrossEntropyWithLogits", inputs=3, outputs=(1, 2))
def sigmoid_cross_entropy_gradient(op: Operator) -> Run:
    """dlogits[, dtargets] = SigmoidCrossEntropyWithLogitsGradient(dY, logits, targets)"""
    form = _sigmoid_form(op)

    @prepared
    def run(dy: Tensor, logits: Tensor, targets: Tensor) -> Steps:
        _check_pair(logits, targets, "the logits and targets")
        check_shape(dy, logits.shape[:-1], "the gradient")
        column, width = dy.unsqueeze(-1) if logits.dim() else dy, _width(logits)

        def compute(slopes: Callable[[str | None, Tensor, Tensor], Tensor], out: Tensor) -> None:
            torch.div(slopes(form, widened(logits), widened(targets)).mul_(column), width, out=out)

        for slopes, output in zip((_logit_grads, _target_grads), op.outputs, strict=False):
            yield step(compute, slopes, output.like(logits))

    return run


@register_gradient("SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy_rule(g: Gradient) -> None:
    grads = [g.input_grad(position) for position in range(1 + g.wants(1))]
    g.emit("SigmoidCrossEntropyWithLogitsGradient", [g.output_grad(), *g.inputs], grads)
