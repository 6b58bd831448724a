"""The commonest elementwise functions of a net, and its commonest loss.

Float32 has kernels for them: a call through torch takes longer than a small layer's arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.kernels import layers, operands, plans
from c2dropout.kernels.backends.cuda.variants import ElementwiseVariant, LossVariant
from c2dropout.kernels.backends.jobs import FUNCTIONS
from c2dropout.kernels.plans import Operand, Plan

WITH_ATEN: dict[str, Callable[..., object]] = {
    "Add": torch.add,
    "Relu": lambda x, out: torch.clamp_min(x, 0, out=out),
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReluGradient": lambda dy, y, out: aten.threshold_backward.grad_input(dy, y, 0, grad_input=out),
    "TanhGradient": lambda dy, y, out: aten.tanh_backward.grad_input(dy, y, grad_input=out),
    "SigmoidGradient": lambda dy, y, out: aten.sigmoid_backward.grad_input(dy, y, grad_input=out),
}
_MOST_LOGITS = 2**16  # The loss's kernel has one thread, or on a GPU one block.


def _plan(name: str, plan: Plan, result: Operand, first: Operand, second: Operand | None = None) -> tuple[()]:
    operands.check_contiguous(plan, torch.float32, result.shape, result, first, second)
    operands.check_output(result, first, first, second)
    plan.overwrites(result)
    fields = dict(function=FUNCTIONS.index(name), first=first, second=second, result=result, size=result.size)
    layers.launch(plan, "elementwise", ElementwiseVariant(name), result.size, fields)
    return ()


def applying(name: str, *inputs: Tensor, out: Tensor) -> Callable[[], object]:
    """A function that writes the named one of these inputs into `out`. All have one shape and type."""
    if out.dtype is torch.float32 and layers.are_plain(*inputs) and (backend := layers.native_backend(out)):
        return plans.bind(_plan, (name,), (out, *inputs), None, backend)
    return functools.partial(WITH_ATEN[name], *inputs, out=out)


def _plan_loss(
    factor: float, backward: bool, plan: Plan, input: Operand, labels: Operand, result: Operand, loss: Operand
) -> tuple[()]:
    (rows, columns), is_long = input.shape, labels.dtype is torch.int64
    operands.check_contiguous(plan, torch.float32, input.shape, input, result)
    operands.check_contiguous(plan, torch.float32, (), loss)
    operands.check_contiguous(plan, torch.int64 if is_long else torch.int32, (rows, 1), labels)
    for each in (result,) if backward else (result, loss):
        plan.overwrites(each)
    fields: dict[str, Any] = dict(input=input, labels=labels, result=result, rows=rows, columns=columns, factor=factor)
    fields |= {"dloss" if backward else "loss": loss, "long_labels": is_long}
    layers.launch(plan, "softmax_loss", LossVariant(), 1, fields)
    return ()


def softmax_loss(factor: float, backward: bool, *tensors: Tensor) -> Callable[[], object] | None:
    """A function that does SoftmaxLossJob on an input, a column of labels, a result and the loss or its gradient.

    It is None if there is no kernel for them.
    """
    rows, _, *floats = tensors
    if (backend := layers.native_backend(rows)) is None or rows.numel() > _MOST_LOGITS:
        return None
    fits = all(each.dtype is torch.float32 for each in (rows, *floats)) and layers.are_plain(*tensors)
    return plans.bind(_plan_loss, (factor, backward), tensors, None, backend) if fits else None
