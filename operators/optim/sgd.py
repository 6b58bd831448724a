"""The update rules of stochastic gradient descent."""

import torch
from torch import Tensor

from c2dropout.core import Operator, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_scalar, check_alike
from c2dropout.operators.tensor.sparse import as_slices, row_indices

_MOMENTUM_ARGUMENTS = ("momentum", "nesterov")


def _momentum_step(
    grad: Tensor, velocity: Tensor, rate: Tensor, momentum: float, nesterov: bool, step: Tensor, new_velocity: Tensor
) -> None:
    """Writes the step to subtract, and the velocity. As in Caffe2, the velocity has the learning rate in it."""
    torch.mul(grad, rate, out=step)
    torch.add(step, velocity, alpha=momentum, out=new_velocity)
    if nesterov:
        step.add_(new_velocity, alpha=momentum)
    else:
        step.copy_(new_velocity)


@register_operator("MomentumSGD", inputs=3, outputs=2, arguments=_MOMENTUM_ARGUMENTS, in_place=[(0, 0), (1, 1)])
def momentum_sgd(op: Operator) -> Run:
    """step, velocity = MomentumSGD(grad, velocity, lr). Another operator must subtract the step."""
    step_output, velocity_output = op.outputs
    momentum, nesterov = op.args.float("momentum", 0.0), op.args.bool("nesterov", False)

    def run(grad: Tensor, velocity: Tensor, rate: Tensor) -> None:
        check_alike((grad, velocity), "the gradient and the momentum")
        rate = as_scalar(rate, "the learning rate")
        _momentum_step(grad, velocity, rate, momentum, nesterov, step_output.like(grad), velocity_output.like(grad))

    return run


@register_operator(
    "MomentumSGDUpdate", inputs=4, outputs=3, arguments=_MOMENTUM_ARGUMENTS, in_place=[(0, 0), (1, 1), (3, 2)]
)
def momentum_sgd_update(op: Operator) -> Run:
    """step, velocity, param = MomentumSGDUpdate(grad, velocity, lr, param)"""
    step_output, velocity_output, param_output = op.outputs
    momentum, nesterov = op.args.float("momentum", 0.0), op.args.bool("nesterov", False)

    def run(grad: Tensor, velocity: Tensor, rate: Tensor, param: Tensor) -> None:
        check_alike((grad, velocity, param), "the gradient, momentum and parameter")
        rate, step = as_scalar(rate, "the learning rate"), step_output.like(grad)
        _momentum_step(grad, velocity, rate, momentum, nesterov, step, velocity_output.like(grad))
        torch.sub(param, step, out=param_output.like(param))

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
            _momentum_step(step, speed, rate, momentum, nesterov, step, speed)
            steps[positions], velocity[chosen] = step, speed
            param[chosen] -= step

    return run


def rounds_without_repeats(rows: Tensor) -> tuple[Tensor, ...]:
    """The positions of each row's first listing, then those of each second listing, and so on."""
    ordered, order = rows.sort(stable=True)
    listing = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return order[listing.argsort(stable=True)].split_with_sizes(torch.bincount(listing).tolist())


@register_operator("Lars", inputs=5, outputs=1, arguments=("offset", "lr_min"))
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
