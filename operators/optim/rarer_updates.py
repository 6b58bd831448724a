"""The less common update rules. Each is a formula from the old state to the new, for a dense or a sparse gradient."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace as Settings

import torch
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import as_scalar, check_integers, check_shape
from c2dropout.operators.optim.updates import AdamRule, check_operands, gradient_rows, rounds_without_repeats

Formula = Callable[..., tuple[Tensor, ...]]
Arguments = dict[str, tuple[float, str]]
"""Each argument's default and meaning."""


def _operand(kind: str, tensor: Tensor, param: Tensor, name: str) -> Tensor:
    """Checks an input of one of `_register`'s kinds, and gives it a shape that broadcasts against a matrix of rows."""
    rows, width = len(param) if param.dim() else 1, math.prod(param.shape[1:])
    if kind in "pg2":
        check_shape(tensor, (*param.shape, 2) if kind == "2" else param.shape, name)
        return tensor.reshape(rows, width, *[2] * (kind == "2"))
    if kind == "r":
        if tensor.numel() != rows:
            raise ValueError(f"{name} must have a value for each of {rows} rows, got shape {list(tensor.shape)}")
        return tensor.reshape(rows, 1)
    if kind == "t":
        check_integers(tensor, name)
    return tensor if kind == "v" else as_scalar(tensor, name).to(param.device)


def _register(name: str, layout: str, formula: Formula, arguments: Arguments, extras: int = 0) -> None:
    """`formula(settings, *state, grad, *others)` returns the new state, and then `extras` optional outputs.

    `layout` has a letter for each input. The state comes first, and is also the outputs. The letters are p, shaped as
    the parameter; 2, with a pair for each of its elements; r, with a value for each of its rows; 1, a scalar; v, any
    vector; g, the gradient; i, the rows that it is for; t, the iteration. The input before a "?" is optional.
    """
    kinds, most = layout.removesuffix("?"), len(layout.removesuffix("?"))
    count = len(kinds.replace("i", "g").partition("g")[0])

    @register_operator(
        name,
        inputs=(most - layout.count("?"), most),
        outputs=(count, count + extras),
        arguments={key: f"{meaning} ({default:g})" for key, (default, meaning) in arguments.items()},
        in_place=[(position, position) for position in range(count)],
        any_device=[position for position, kind in enumerate(kinds) if kind == "t"],
        shapes=(lambda args, *inputs: [*inputs[:count], inputs[kinds.index("g")]]) if "i" in kinds else None,
    )
    def update(op: Operator) -> Run:
        s = Settings(args=op.args, **{key: op.args.float(key, default) for key, (default, _) in arguments.items()})

        def run(*inputs: Tensor) -> None:
            param, grad = inputs[0], inputs[kinds.index("g")]
            floats = [each for kind, each in zip(kinds, inputs, strict=False) if kind == "p"]
            check_operands(floats if "i" in kinds else [*floats, grad], "the parameter, its state and its gradient")
            state = [output.copy(value) for output, value in zip(op.outputs, inputs[:count], strict=False)]
            operands = [
                (kind, _operand(kind, each, param, f'"{blob}"'))
                for kind, each, blob in zip(kinds, (*state, *inputs[count:]), op.definition.input, strict=False)
                if kind != "i" and not (kind == "g" and "i" in kinds)
            ]
            s.grad = grad
            if "i" in kinds:
                _update_rows(op, formula, s, operands, count, *gradient_rows(grad, inputs[kinds.index("i")], param))
                return
            results = formula(s, *(each for _, each in operands))
            for (_, each), result in zip(operands[:count], results, strict=False):
                each.copy_(result)
            for output, result in zip(op.outputs[count:], results[count:], strict=False):
                output.copy(result.view(grad.shape if result.dim() else (1,)))

        return run


def _update_rows(
    op: Operator,
    formula: Formula,
    s: Settings,
    operands: list[tuple[str, Tensor]],
    count: int,
    rows: Tensor,
    slices: Tensor,
) -> None:
    """A row that is listed twice takes two steps, in turn. A scalar of the state takes one for the whole gradient."""
    slices = slices.reshape(len(rows), operands[0][1].shape[1])
    extras = [output.like(s.grad).view(slices.shape) for output in op.outputs[count:]]
    sources = [(kind, each.clone() if kind == "1" else each) for kind, each in operands]
    for positions in rounds_without_repeats(rows):
        chosen = rows[positions]
        parts = [each[chosen] if kind in "p2r" else each for kind, each in sources]
        results = formula(s, *parts[:count], slices[positions], *parts[count:])
        for (kind, each), result in zip(operands[:count], results, strict=False):
            each[chosen if kind in "p2r" else ...] = result.to(each.dtype)
        for extra, result in zip(extras, results[count:], strict=False):
            extra[positions] = result


def _adadelta(s: Settings, param: Tensor, square: Tensor, moved: Tensor, g: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
    square = square.lerp(g * g, 1 - s.decay)
    step = (moved + s.epsilon).sqrt() / (square + s.epsilon).sqrt() * g
    return param + rate * step, square, moved.lerp(step * step, 1 - s.decay)


def _wngrad(
    s: Settings, param: Tensor, divisor: Tensor, g: Tensor, rate: Tensor, is_sparse: bool = False
) -> tuple[Tensor, ...]:
    rate = rate / (divisor + s.epsilon)
    growth = s.grad.square().sum() / (divisor if is_sparse else divisor + s.epsilon)  # Caffe2's two forms differ so.
    return param + rate * g, divisor + growth, rate, rate * g


def _storm(s: Settings, param: Tensor, mean: Tensor, squares: Tensor, g: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
    squares = squares + s.grad.square().sum()
    rate = rate * (s.beta + squares) ** (-1 / 3)
    mean = mean.lerp(g, s.momentum * rate * rate)
    return param + rate * mean, mean, squares


def _decay_adagrad(
    s: Settings, param: Tensor, mean: Tensor, squares: Tensor, g: Tensor, rate: Tensor, iteration: Tensor
) -> tuple[Tensor, ...]:
    mean, squares = mean.lerp(g, 1 - s.beta1), squares + g * g
    unbiased = mean / (1 - s.beta1 ** (iteration + 1)) if s.bias_correction_first else mean
    return param + rate * (unbiased / (squares.sqrt() + s.epsilon) + s.weight_decay * param), mean, squares


def _row_wise_adagrad(
    s: Settings, param: Tensor, squares: Tensor, g: Tensor, rate: Tensor, uses: Tensor | None = None
) -> tuple[Tensor, ...]:
    share = torch.where(uses > 0, s.counter_halflife / uses, 1) if uses is not None and s.counter_halflife > 0 else 1
    g = g + s.weight_decay * share * param
    squares = squares + g.square().mean(1, keepdim=True)
    return param + rate * g / (squares.sqrt() + s.epsilon), squares


def _row_wise_adam(
    s: Settings, param: Tensor, mean: Tensor, square: Tensor, g: Tensor, rate: Tensor, iteration: Tensor
) -> tuple[Tensor, ...]:
    mean, square = mean.lerp(g, 1 - s.beta1), square.lerp(g.square().mean(1, keepdim=True), 1 - s.beta2)
    direction = AdamRule(s.args).correction(iteration.double() + 1) * mean / (square.sqrt() + s.epsilon)
    return param + rate * direction, mean, square, direction


def _smart_decay_adam(
    s: Settings, param: Tensor, mean: Tensor, square: Tensor, seen: Tensor, g: Tensor, rate: Tensor, iteration: Tensor
) -> tuple[Tensor, ...]:
    """A row also takes the steps that its mean would have made while it had no gradient."""
    gap = (iteration + 1 - seen).to(param.dtype)
    missed = mean * (s.beta1 - s.beta1 ** gap.clamp_min(1)) / (1 - s.beta1)
    mean, square = s.beta1**gap * mean + (1 - s.beta1) * g, s.beta2**gap * square + (1 - s.beta2) * g * g
    return param + rate * (missed + mean) / (square.sqrt() + s.epsilon), mean, square, iteration + 1


def _ftrl(
    s: Settings, param: Tensor, pairs: Tensor, g: Tensor, alpha: Tensor | None = None, by_column: bool = False
) -> tuple[Tensor, ...]:
    rate, (before, z) = s.alpha if alpha is None else alpha, pairs.unbind(-1)
    squares = before + g * g
    z = z + g - (squares.sqrt() - before.sqrt()) / rate * param
    size, limit = (z.norm(dim=0), s.lambda1 * math.sqrt(len(z))) if by_column else (z.abs(), s.lambda1)
    shrunk = z * (limit / size - 1) / ((s.beta + squares.sqrt()) / rate + s.lambda2)
    return torch.where(size <= limit, 0, shrunk), torch.stack([squares, z], -1)


def _yellowfin(s: Settings, *operands: Tensor) -> tuple[Tensor, ...]:
    """Tunes the rate and the momentum of SGD, as in Zhang and Mitliagkas (arXiv:1706.03471)."""
    param, velocity, rate, momentum, window, mean, square, averages, g, iteration = operands
    check_shape(window, [int(s.curv_win_width)], "the window")
    check_shape(averages, [5], "the scalar averages")
    new, size = 1 - s.beta, g.square().sum().clamp_min(s.epsilon)
    unbias = 1 / (1 - s.beta ** iteration.double()) if s.zero_debias else 1
    slots = torch.arange(len(window), device=g.device)
    window = torch.where(slots == (iteration - 1) % len(window), size.log(), window)
    extremes = torch.where(slots < iteration, window, size.log()).aminmax()
    averages = averages.lerp(torch.stack([size.sqrt(), size, *extremes, averages[4]]), new)
    averages[4] = averages[4].lerp(averages[0] / averages[1], new)
    mean, square = mean.lerp(g, new), square.lerp(g * g, new)
    variance = (averages[1] * unbias - (mean * unbias).square().sum()).clamp_min(s.epsilon)
    least, most = (averages[2:4] * unbias).exp().clamp_min(s.epsilon)
    # The best momentum's root is 1 - x, where x ** 3 = p * (1 - x).
    p = (averages[4].double() * unbias * least) ** 2 / (2 * variance)
    w = (((p * p + 4 / 27 * p**3).sqrt() + p) / 2) ** (1 / 3)
    root = torch.maximum(1 - w + p / (3 * w), (most.sqrt() - least.sqrt()) / (most.sqrt() + least.sqrt()))
    velocity = momentum * velocity + rate * g
    step = momentum * velocity + rate * g if s.nesterov else velocity
    share = new * (iteration > 1)
    rate, momentum = rate + share * ((1 - root) ** 2 / least - rate), momentum + share * (root**2 - momentum)
    return param - step, velocity, rate, momentum, window, mean, square, averages


_EPSILON = {"epsilon": (1e-5, "Keeps a divisor away from 0")}
_BETA1 = {"beta1": (0.9, "The mean's decay")}
_WEIGHT_DECAY = {"weight_decay": (0.0, "The factor of an L2 penalty")}
_ADAM = {**_EPSILON, **_BETA1, "beta2": (0.999, "The mean square's decay")}
_ADADELTA = {**_EPSILON, "decay": (0.95, "The decay of the mean squares of gradients and of steps")}
_STORM = {"momentum": (10.0, "Times the squared rate, a gradient's share of the mean"), "beta": (0.1, "Slows the rate")}
_HALFLIFE = {"counter_halflife": (-1, "If positive, a row's weight decay is multiplied by this over its count")}
_UNBIASED = {"bias_correction_first": (1, "Corrects the mean for its start at 0")}
_FTRL = {
    "alpha": (0.005, "The learning rate, unless a last input gives it"),
    "beta": (1.0, "Added to the root of the sum of squares"),
    "lambda1": (0.001, "The factor of an L1 penalty"),
    "lambda2": (0.001, "The factor of an L2 penalty"),
}
_YELLOWFIN = {
    "epsilon": (1e-6, "The least squared norm, curvature and variance"),
    "beta": (0.999, "The decay of every average"),
    "curv_win_width": (20, "How many steps the range of curvatures covers"),
    "nesterov": (0, "Uses Nesterov's momentum"),
    "zero_debias": (1, "Corrects the averages for their start at 0"),
}

_register("Adadelta", "pppg1", _adadelta, _ADADELTA)
_register("SparseAdadelta", "pppig1", _adadelta, _ADADELTA)
_register("Wngrad", "p1g1", _wngrad, _EPSILON, extras=2)
_register("SparseWngrad", "p1ig1", functools.partial(_wngrad, is_sparse=True), _EPSILON)
_register("Storm", "pp1g1", _storm, _STORM)
_register("SparseStorm", "pp1gi1", _storm, _STORM)
_register("DecayAdagrad", "pppg1t", _decay_adagrad, _EPSILON | _BETA1 | _WEIGHT_DECAY | _UNBIASED)
_register("RowWiseSparseAdagrad", "prig1r?", _row_wise_adagrad, _EPSILON | _WEIGHT_DECAY | _HALFLIFE)
_register("RowWiseSparseAdam", "pprig1t", _row_wise_adam, _ADAM, extras=1)
_register("SmartDecaySparseAdam", "ppprig1t", _smart_decay_adam, _ADAM)
_register("Ftrl", "p2g1?", _ftrl, _FTRL)
_register("SparseFtrl", "p2ig1?", _ftrl, _FTRL)
_register("GFtrl", "p2g1?", functools.partial(_ftrl, by_column=True), _FTRL)
_register("YellowFin", "pp11vppvgt", _yellowfin, _YELLOWFIN)
