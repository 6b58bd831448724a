"""Operators that combine any number of tensors of one shape, or all the elements of one."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.kernels.layers.elementwise import applying
from c2dropout.operators.common import as_scalar, check_alike, check_floating, gradient_of, gradient_rule, widened
from c2dropout.operators.formulas import elementwise, formula

_AVERAGE = {"average": "Divides by the number of elements"}
_GRAD_ON_W = {"grad_on_w": "Gives the weights gradients too (only if they depend on a blob that has one)"}


@register_operator("SumInt", inputs=(1, None), outputs=1, in_place=True)
@register_operator("Sum", inputs=(1, None), outputs=1, in_place=True)
def add_up(op: Operator) -> Run:
    (y,) = op.outputs

    @prepared
    def run(*terms: Tensor) -> Steps:
        check_alike(terms)
        if len(terms) == 1:
            yield from y._copying(terms[0])
            return
        out = y.like(terms[0])
        if any(term is out for term in terms[2:]):  # The first addition would overwrite it.
            yield lambda: out.copy_(functools.reduce(torch.add, terms))
            return
        yield applying("Add", terms[0], terms[1], out=out)
        yield from (applying("Add", out, term, out=out) for term in terms[2:])

    return run


@register_gradient("Sum")
def sum_rule(g: Gradient) -> None:
    for position in range(len(g.inputs)):
        g.pass_on(position, g.output_flows[0])


def weighted_terms(inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor]]:
    if len(inputs) % 2:
        raise ValueError(f"the inputs must be pairs of a tensor and its weight, got {len(inputs)} inputs")
    return [(term, as_scalar(weight, "a weight")) for term, weight in zip(inputs[::2], inputs[1::2], strict=True)]


@register_operator("WeightedSum", inputs=(2, None), outputs=1, arguments=_GRAD_ON_W, in_place=[(0, 0)])
def weighted_sum(op: Operator) -> Run:
    """Y = WeightedSum(X0, w0, X1, w1, ...)"""
    (y,) = op.outputs

    @prepared
    def run(*inputs: Tensor) -> Steps:
        (first, first_weight), *rest = weighted_terms(inputs)
        check_alike(inputs[::2], "the terms")
        out = y.like(first)
        # SGD's first weight is 1, and on the CPU it is free to find that out.
        if out is not first or not first_weight.is_cpu or op.read(first_weight) != 1:
            yield step(torch.mul, first, first_weight, out=out)
        for term, weight in rest:
            yield step(out.addcmul_, term, weight)

    return run


@gradient_of("WeightedSum", inputs=(3, None), outputs=(1, None), in_place=[(0, 0)])
def weighted_sum_gradient(op: Operator) -> Run:
    """The gradients of the terms, and with `grad_on_w` of the weights after those."""
    count = op.input_count // 2
    if len(op.outputs) != (2 * count if op.args.bool("grad_on_w", False) else count):
        raise ValueError(f"{len(op.outputs)} outputs do not fit {count} terms")

    def run(dy: Tensor, *inputs: Tensor) -> None:
        terms = weighted_terms(inputs)
        for output, term, weight in zip(op.outputs[count:], inputs[::2], inputs[1::2], strict=False):
            output.copy((dy * term).sum().reshape(weight.shape))
        for output, (_, weight) in reversed(list(zip(op.outputs, terms, strict=False))):
            torch.mul(dy, weight, out=output.like(dy))

    return run


@register_gradient("WeightedSum")
def weighted_sum_rule(g: Gradient) -> None:
    terms, weights = range(0, len(g.inputs), 2), range(1, len(g.inputs), 2)
    on_weights = g.args.bool("grad_on_w") if "grad_on_w" in g.args else g.wants(*weights)
    if on_weights:
        g.input_value(0)
    grads = [g.input_grad(position) for position in (*terms, *(weights if on_weights else ()))]
    arguments = {"grad_on_w": 1} if on_weights else {}
    g.emit("WeightedSumGradient", [g.output_grad(), *g.inputs], grads, inherit=True, **arguments)


@register_operator("Min", inputs=(1, None), outputs=1, in_place=True)
@register_operator("Max", inputs=(1, None), outputs=1, in_place=True)
def extreme(op: Operator) -> Run:
    (y,), choose = op.outputs, torch.maximum if op.definition.type == "Max" else torch.minimum

    def run(*inputs: Tensor) -> None:
        check_alike(inputs)
        y.copy(functools.reduce(choose, inputs))

    return run


@register_operator("MinGradient", inputs=(3, None), outputs=(1, None))
@register_operator("MaxGradient", inputs=(3, None), outputs=(1, None))
def extreme_gradient(op: Operator) -> Run:
    """dX0, ... = MaxGradient(Y, dY, X0, ...). Every input that equals the result gets the whole gradient."""

    def run(y: Tensor, dy: Tensor, *inputs: Tensor) -> None:
        check_alike((y, dy, *inputs))
        for output, x in zip(op.outputs, inputs, strict=True):
            torch.mul(dy, x == y, out=output.like(dy))

    return run


@register_gradient("Max", "Min")
def extreme_rule(g: Gradient) -> None:
    # A blob that is listed twice ties with itself, and must not get the gradient twice.
    positions = [g.inputs.index(name) for name in dict.fromkeys(g.inputs)]
    inputs = [g.outputs[0], g.output_grad(), *map(g.input_value, positions)]
    g.emit(f"{g.forward.type}Gradient", inputs, [g.input_grad(position) for position in positions])


elementwise("Mean", lambda *terms: torch.stack(terms).mean(0), inputs=(1, None))
gradient_rule("Mean", "MeanGradient", "dY -> dX")


@register_operator("MeanGradient", inputs=1, outputs=(1, None), in_place=True)
def mean_gradient(op: Operator) -> Run:
    def run(dy: Tensor) -> None:
        share = dy / len(op.outputs)
        for output in op.outputs:
            output.copy(share)

    return run


def _register_total(name: str, arguments: dict[str, str], averages: Callable[[Operator], bool]) -> None:
    @register_operator(name, inputs=1, outputs=1, arguments=arguments)
    def total(op: Operator) -> Run:
        """The sum or the mean of all elements, or 0 of none."""
        (y,), average = op.outputs, averages(op)

        @prepared
        def run(x: Tensor) -> Steps:
            out, reduce = y.empty((), x.dtype), x.mean if average and x.numel() else x.sum
            yield lambda: out.copy_(reduce())

        return run

    @gradient_of(name, "X, dY -> dX", inputs=2, outputs=1)
    def total_gradient(op: Operator) -> Run:
        (dx,), average = op.outputs, averages(op)

        @prepared
        def run(x: Tensor, dy: Tensor) -> Steps:
            out, grad, count = dx.like(x), as_scalar(dy, "the gradient"), max(x.numel(), 1)
            yield (lambda: out.copy_(grad / count)) if average else step(out.copy_, grad)

        return run


_register_total("SumElements", _AVERAGE, lambda op: op.args.bool("average", False))
_register_total("AveragedLoss", {}, lambda op: True)
formula("SumElementsInt", lambda x: x.sum(dtype=x.dtype))


@register_operator("SumSqrElements", inputs=1, outputs=1, arguments=_AVERAGE)
def sum_of_squares(op: Operator) -> Run:
    (y,) = op.outputs
    average = op.args.bool("average", False)

    def run(x: Tensor) -> None:
        if average:
            check_floating(x)
        flat = (widened(x) if average else x).reshape(-1)
        y.empty((), x.dtype).copy_(torch.dot(flat, flat) / (max(x.numel(), 1) if average else 1))

    return run
