"""The update rules of optimizers: SGD with momentum, LARS, Adagrad, Adam and RmsProp."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import Arguments, Operator, Output, Run, register_operator
from c2dropout.core.runtime.prepared import Step, Steps, prepared
from c2dropout.kernels.layers import momentum as sgd
from c2dropout.operators.common import as_scalar, check_alike, check_integers
from c2dropout.operators.tensor.sparse import as_slices, row_indices

_MOMENTUM_ARGUMENTS = {"momentum": "The velocity's decay (0)", "nesterov": "Uses Nesterov's momentum"}
_LARS_ARGUMENTS = {"offset": "Added to the divisor (0.5)", "lr_min": "The least result (0.02)"}


@register_operator("MomentumSGD", inputs=3, outputs=2, arguments=_MOMENTUM_ARGUMENTS, in_place=[(0, 0), (1, 1)])
@register_operator(
    "MomentumSGDUpdate", inputs=4, outputs=3, arguments=_MOMENTUM_ARGUMENTS, in_place=[(0, 0), (1, 1), (3, 2)]
)
def momentum_sgd(op: Operator) -> Run:
    """step, velocity[, param] = MomentumSGD[Update](grad, velocity, lr[, param]). Only the second applies the step."""
    step_output, velocity_output, *param_outputs = op.outputs
    momentum, nesterov = op.args.float("momentum", 0.0), op.args.bool("nesterov", False)
    subject = "the gradient, momentum and parameter" if param_outputs else "the gradient and the momentum"

    @prepared
    def run(grad: Tensor, velocity: Tensor, rate: Tensor, *params: Tensor) -> Steps:
        check_alike((grad, velocity, *params), subject)
        rate, param = as_scalar(rate, "the learning rate"), params[0] if params else None
        step, new_velocity = step_output.like(grad), velocity_output.like(grad)
        new_param = param_outputs[0].like(grad) if params else None
        yield sgd.update(momentum, nesterov, sgd.Values(rate, grad, velocity, param, step, new_velocity, new_param))

    return run


@register_operator(
    "SparseMomentumSGDUpdate",
    inputs=5,
    outputs=3,
    arguments=_MOMENTUM_ARGUMENTS,
    in_place=[(0, 0), (1, 1), (3, 2)],
    shapes=lambda args, grad, velocity, rate, param, indices: [grad, velocity, param],
)
def sparse_momentum_sgd_update(op: Operator) -> Run:
    """The same for the rows in a fifth input. A row that is listed twice takes two steps, one after the other."""
    step_output, velocity_output, param_output = op.outputs
    momentum, nesterov = op.args.float("momentum", 0.0), op.args.bool("nesterov", False)

    def run(grad: Tensor, velocity: Tensor, rate: Tensor, param: Tensor, indices: Tensor) -> None:
        check_alike((velocity, param), "the momentum and parameter")
        rows, rate = row_indices(indices, param), as_scalar(rate, "the learning rate")
        slices = as_slices(grad, rows, param)
        steps = step_output.like(grad).view(slices.shape)
        velocity, param = velocity_output.copy(velocity), param_output.copy(param)
        for positions in rounds_without_repeats(rows):
            chosen = rows[positions]
            step, speed = slices[positions], velocity[chosen]
            sgd.with_aten(momentum, nesterov, sgd.Values(rate, step, speed, None, step, speed, None))
            steps[positions], velocity[chosen] = step, speed
            param[chosen] -= step

    return run


def rounds_without_repeats(rows: Tensor) -> tuple[Tensor, ...]:
    """The positions of each row's first listing, then those of each second listing, and so on."""
    ordered, order = rows.sort(stable=True)
    listing = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return order[listing.argsort(stable=True)].split_with_sizes(torch.bincount(listing).tolist())


@register_operator("Lars", inputs=5, outputs=1, arguments=_LARS_ARGUMENTS)
def lars(op: Operator) -> Run:
    """A layer's own factor for the learning rate: Lars(param, grad, weight_decay, trust, lr_max)."""
    (y,) = op.outputs
    offset, least = op.args.float("offset", 0.5), op.args.float("lr_min", 0.02)

    def run(param: Tensor, grad: Tensor, decay: Tensor, trust: Tensor, most: Tensor) -> None:
        check_alike((param, grad), "the parameter and its gradient")
        size = torch.linalg.vector_norm(param)
        factor = torch.where(size > 0, trust / (torch.linalg.vector_norm(grad) / size + decay + offset), 1)
        y.copy(torch.minimum(factor, most).clamp_min(least).reshape(1))

    return run


_EPSILON = {"epsilon": "Keeps the divisor of the step away from 0 (1e-5)"}
_ADAGRAD_ARGUMENTS = {
    **_EPSILON,
    "decay": "Multiplies the sum of squares at each step (1). SparseAdagrad allows only 1",
    "weight_decay": "Adds this multiple of the parameter to the gradient (0)",
}
_ADAM_ARGUMENTS = {
    **_EPSILON,
    "beta1": "The mean's decay (0.9)",
    "beta2": "The mean square's decay (0.999)",
    "enableRAdam": "Rectified Adam: takes plain steps at first, and then ones that grow towards Adam's",
}
_TWO_IN_PLACE = [(0, 0), (1, 1)]
_THREE_IN_PLACE = [*_TWO_IN_PLACE, (2, 2)]
_RMS_ARGUMENTS = {**_EPSILON, "decay": "The mean square's decay (0.9)", "momentum": "The velocity's decay (0)"}


def _epsilon(args: Arguments) -> float:
    if not (epsilon := args.float("epsilon", 1e-5)) >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    return epsilon


def _fraction(args: Arguments, name: str, default: float) -> float:
    if not 0 <= (value := args.float(name, default)) <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return value


def check_operands(tensors: Sequence[Tensor], name: str) -> None:
    check_alike(tensors, name)
    # In 16 bits, epsilon and the squares of small gradients round to 0, and the step becomes infinite.
    if tensors[0].dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must be float32 or float64, got {tensors[0].dtype}")


def _taking_over(outputs: Sequence[Output], *values: Tensor) -> Generator[Step, None, list[Tensor]]:
    """Yields the copies that make the outputs equal these values, if they are not in place, and returns the outputs."""
    results = [output.like(value) for output, value in zip(outputs, values, strict=False)]
    yield from (partial(out.copy_, value) for out, value in zip(results, values, strict=True) if out is not value)
    return results


def _update_rows(
    step: Callable[..., object], tables: Sequence[Tensor], rows: Tensor, slices: Tensor, results: Tensor | None = None
) -> None:
    """Has `step(*table_rows, slices)` update these rows. A row that is listed twice takes two steps, in turn."""
    for positions in rounds_without_repeats(rows):
        chosen = rows[positions]
        parts = [table[chosen] for table in tables]
        result = step(*parts, slices[positions])
        for table, part in zip(tables, parts, strict=True):
            table[chosen] = part
        if results is not None:
            results[positions] = result  # type: ignore[assignment]


def gradient_rows(grad: Tensor, indices: Tensor, param: Tensor) -> tuple[Tensor, Tensor]:
    if grad.dtype is not param.dtype:
        raise TypeError(f"the gradient must have the parameter's type, {param.dtype}, got {grad.dtype}")
    rows = row_indices(indices, param)
    return rows, as_slices(grad, rows, param)


class _Adagrad:
    def __init__(self, args: Arguments) -> None:
        self.epsilon, self.decay = _epsilon(args), _fraction(args, "decay", 1.0)
        self.weight_decay = args.float("weight_decay", 0.0)

    def step(self, param: Tensor, squares: Tensor, grad: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        """Updates `param` and `squares`. Returns each element's rate, and the gradient with its weight decay."""
        if self.weight_decay:
            grad = torch.add(grad, param, alpha=self.weight_decay)
        if self.decay != 1:
            squares.mul_(self.decay)
        rates = squares.addcmul_(grad, grad).sqrt().add_(self.epsilon)
        torch.div(rate, rates, out=rates)
        param.addcmul_(rates, grad)
        return rates, grad


@register_operator("Adagrad", inputs=4, outputs=(2, 4), arguments=_ADAGRAD_ARGUMENTS, in_place=_TWO_IN_PLACE)
def adagrad(op: Operator) -> Run:
    """param, squares[, effective_lr[, update]] = Adagrad(param, squares, grad, lr). The step is added."""
    rule = _Adagrad(op.args)

    @prepared
    def run(param: Tensor, squares: Tensor, grad: Tensor, rate: Tensor) -> Steps:
        check_operands((param, squares, grad), "the parameter, its sum of squares and its gradient")
        rate = as_scalar(rate, "the learning rate")
        param, squares = yield from _taking_over(op.outputs, param, squares)
        extras = [output.like(grad) for output in op.outputs[2:]]

        def update() -> None:
            rates, decayed = rule.step(param, squares, grad, rate)
            if extras:
                extras[0].copy_(rates)
            if len(extras) == 2:
                torch.mul(rates, decayed, out=extras[1])

        yield update

    return run


@register_operator(
    "SparseAdagrad",
    inputs=5,
    outputs=2,
    arguments=_ADAGRAD_ARGUMENTS,
    in_place=_TWO_IN_PLACE,
    shapes=lambda args, *inputs: inputs[:2],
)
def sparse_adagrad(op: Operator) -> Run:
    """param, squares = SparseAdagrad(param, squares, indices, grad, lr)"""
    param_output, squares_output = op.outputs
    rule = _Adagrad(op.args)
    if rule.decay != 1:
        raise ValueError(f"decay must be 1, since rows that are not listed would miss it, got {rule.decay}")

    def run(param: Tensor, squares: Tensor, indices: Tensor, grad: Tensor, rate: Tensor) -> None:
        check_operands((param, squares), "the parameter and its sum of squares")
        (rows, slices), rate = gradient_rows(grad, indices, param), as_scalar(rate, "the learning rate")
        tables = param_output.copy(param), squares_output.copy(squares)
        _update_rows(lambda *parts: rule.step(parts[0], parts[1], parts[2], rate), tables, rows, slices)

    return run


class AdamRule:
    def __init__(self, args: Arguments) -> None:
        self.beta1, self.beta2 = _fraction(args, "beta1", 0.9), _fraction(args, "beta2", 0.999)
        self.epsilon, self.rectifies = _epsilon(args), args.bool("enableRAdam", False)
        if self.beta1 == 1:
            raise ValueError("beta1 must be less than 1, since the step is divided by 1 - beta1")

    def correction(self, count: Any) -> Any:
        """Makes up for the moments' start at 0."""
        return (1 - self.beta2**count) ** 0.5 / (1 - self.beta1**count)

    def _rectified(self, adaptive: Tensor, mean: Tensor, count: Tensor) -> Tensor:
        """As in Liu et al. (arXiv:1908.03265), where `span` is the number of steps that the mean square covers."""
        limit = 2 / (1 - self.beta2) - 1
        span = limit - 2 * count * self.beta2**count / (1 - self.beta2**count)
        factor = ((span - 4) * (span - 2) * limit / ((limit - 4) * (limit - 2) * span)).sqrt()
        return torch.where(span >= 5, adaptive * factor, mean / (1 - self.beta1**count))

    def stepper(self, rate: Tensor, iteration: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """The update of a parameter and its two moments at this iteration. It returns the step for a rate of 1."""
        check_integers(iteration, "the iteration")
        rate, iteration = as_scalar(rate, "the learning rate"), as_scalar(iteration, "the iteration")

        def step(param: Tensor, mean: Tensor, square: Tensor, grad: Tensor) -> Tensor:
            # A counter on the GPU stays there, so that each replay of a CUDA graph reads it anew.
            count: Any = iteration.item() + 1 if iteration.is_cpu else iteration.double() + 1
            if iteration.is_cpu and count < 1:
                raise ValueError(f"the iteration must not be negative, got {count - 1}")
            mean.mul_(self.beta1).add_(grad, alpha=1 - self.beta1)
            direction = square.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2).sqrt().add_(self.epsilon)
            torch.div(mean, direction, out=direction).mul_(self.correction(count))
            if self.rectifies:
                direction = self._rectified(direction, mean, iteration.double() + 1)
            param.addcmul_(direction, rate)
            return direction

        return step


@register_operator(
    "Adam", inputs=6, outputs=(3, 4), arguments=_ADAM_ARGUMENTS, in_place=_THREE_IN_PLACE, any_device=[5]
)
def adam(op: Operator) -> Run:
    """param, mean, square[, direction] = Adam(param, mean, square, grad, lr, iteration). The step is added.

    The iteration may be on the CPU, as in Caffe2, or on the operator's device, as a CUDA graph needs it.
    """
    rule = AdamRule(op.args)

    @prepared
    def run(param: Tensor, mean: Tensor, square: Tensor, grad: Tensor, rate: Tensor, iteration: Tensor) -> Steps:
        check_operands((param, mean, square, grad), "the parameter, its moments and its gradient")
        step = rule.stepper(rate, iteration)
        param, mean, square = yield from _taking_over(op.outputs, param, mean, square)
        update = partial(step, param, mean, square, grad)
        direction = op.outputs[3].like(grad) if len(op.outputs) == 4 else None
        yield update if direction is None else lambda: direction.copy_(update())

    return run


@register_operator(
    "SparseAdam",
    inputs=7,
    outputs=(3, 4),
    arguments=_ADAM_ARGUMENTS,
    in_place=_THREE_IN_PLACE,
    any_device=[6],
    shapes=lambda args, param, mean, square, indices, grad, rate, iteration: [param, mean, square, grad],
)
def sparse_adam(op: Operator) -> Run:
    """Adam for the rows in `indices`, which come before the gradient. The moments of other rows do not decay."""
    rule = AdamRule(op.args)

    def run(
        param: Tensor, mean: Tensor, square: Tensor, indices: Tensor, grad: Tensor, rate: Tensor, iteration: Tensor
    ) -> None:
        check_operands((param, mean, square), "the parameter and its moments")
        (rows, slices), step = gradient_rows(grad, indices, param), rule.stepper(rate, iteration)
        tables = [out.copy(value) for out, value in zip(op.outputs, (param, mean, square), strict=False)]
        directions = op.outputs[3].like(grad).view(slices.shape) if len(op.outputs) == 4 else None
        _update_rows(step, tables, rows, slices, directions)

    return run


@register_operator("RmsProp", inputs=4, outputs=3, arguments=_RMS_ARGUMENTS, in_place=_THREE_IN_PLACE)
def rms_prop(op: Operator) -> Run:
    """step, square, velocity = RmsProp(grad, square, velocity, lr). Another operator applies the step."""
    decay, momentum, epsilon = _fraction(op.args, "decay", 0.9), op.args.float("momentum", 0.0), _epsilon(op.args)

    def update(grad: Tensor, square: Tensor, velocity: Tensor, rate: Tensor, step: Tensor) -> None:
        rates = (square.mul_(decay).addcmul_(grad, grad, value=1 - decay) + epsilon).rsqrt_().mul_(rate)
        step.copy_(velocity.mul_(momentum).addcmul_(rates, grad))

    @prepared
    def run(grad: Tensor, square: Tensor, velocity: Tensor, rate: Tensor) -> Steps:
        check_operands((grad, square, velocity), "the gradient, its mean square and the momentum")
        rate = as_scalar(rate, "the learning rate")
        square, velocity = yield from _taking_over(op.outputs[1:], square, velocity)
        yield partial(update, grad, square, velocity, rate, op.outputs[0].like(grad))

    return run
