"""An update of SGD with momentum, in one pass over its tensors where there is a kernel for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels import layers, operands, plans
from c2dropout.kernels.backends.cuda.variants import MomentumVariant
from c2dropout.kernels.plans import Operand, Plan


class Values(NamedTuple):
    """All but the rate have one shape and type. Each of the last three may be the input that it follows from."""

    rate: Tensor
    grad: Tensor
    velocity: Tensor
    param: Tensor | None
    step: Tensor
    """What is subtracted from the parameter."""
    new_velocity: Tensor
    new_param: Tensor | None


def with_aten(momentum: float, nesterov: bool, values: Values) -> None:
    """As in Caffe2, the velocity has the learning rate in it."""
    rate, grad, velocity, param, step, new_velocity, new_param = values
    torch.mul(grad, rate, out=step)
    torch.add(step, velocity, alpha=momentum, out=new_velocity)
    step.add_(new_velocity, alpha=momentum) if nesterov else step.copy_(new_velocity)
    if param is not None:
        torch.sub(param, step, out=new_param)


def _plan(
    momentum: float, nesterov: bool, plan: Plan, rate: Operand, grad: Operand, *rest: Operand | None
) -> tuple[()]:
    operands.check_floats(plan, grad)
    operands.check_contiguous(plan, torch.float32, (), rate)
    operands.check_contiguous(plan, grad.dtype, grad.shape, grad, *rest)
    for result in filter(None, rest[2:]):
        operands.check_output(result, grad, grad, *rest[:2])
        plan.overwrites(result)
    fields: dict[str, Any] = dict(zip(Values._fields, (rate, grad, *rest), strict=True))
    fields |= dict(size=grad.size, momentum=momentum, nesterov=nesterov)
    layers.launch(plan, "momentum", MomentumVariant("momentum", grad.dtype), grad.size, fields)
    return ()


def update(momentum: float, nesterov: bool, values: Values) -> Callable[[], object]:
    """A function that makes the update each time it is called."""
    fits = values.rate.dtype is torch.float32 and values.grad.is_floating_point()
    if fits and layers.are_plain(*values) and (backend := layers.native_backend(values.grad)):
        return plans.bind(_plan, (momentum, nesterov), values, None, backend)
    return functools.partial(with_aten, momentum, nesterov, values)
