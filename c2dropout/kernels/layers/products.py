"""Float32 matrix products that BLAS does badly: small ones, and those inside a recurrent layer's loop.

Reaching BLAS through torch takes longer than a small product does, and it lays the weights out again at every call. All
other products are left to it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels import layers, operands, plans
from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.variants import ProductVariant
from c2dropout.kernels.plans import Address, Operand, Plan

Stage = Callable[[int], object]
"""A part of every time step. It takes the step's number."""

_MOST_WORK = 2**22
_MOST_THIN_WORK = 2**18
"""A thin product leaves vectors part empty, or spends most of its time laying out a factor that is used once."""
_FEWEST_STEPS = 4  # To repay laying the weights out beforehand.
_MOST_GPU_ROWS = 32
_GPU_WARPS = 2048  # About what a large GPU runs at once. With fewer tiles than this, warps share each tile's depth.


def _padded(columns: int) -> int:
    return columns + -columns % structs.constant("cpu", "kProductBlock")


def _check(plan: Plan, shape: tuple[int, ...], operand: Operand, any_strides: bool = False) -> None:
    """Unless it may have any strides, its rows must be contiguous."""
    has_whole_rows = any_strides or shape[-1] == 1 or operand.strides[-1] == 1
    operands.check_contiguous(plan, torch.float32, shape, operand._replace(contiguous=has_whole_rows))


def _right(right: Operand) -> dict[str, Any]:
    return dict(right=right, right_down=right.strides[0], right_across=right.strides[1])


def _launch(plan: Plan, left: Operand, result: Operand, fields: dict[str, Any]) -> None:
    """A `left` with three axes has a matrix for each time step."""
    (rows, depth), columns = left.shape[-2:], result.shape[1]
    _check(plan, (rows, columns), result)
    _check(plan, left.shape, left, any_strides=plan.device.type == "cpu")
    start = Address(left.slot, 0, 4 * left.strides[0] if len(left.shape) == 3 else 0)
    fields |= dict(left=start, left_down=left.strides[-2], result=result, result_down=result.strides[0])
    fields |= dict(rows=rows, depth=depth, columns=columns)
    if isinstance(plan.backend, CpuBackend):
        fields["left_across"] = left.strides[-1]
        plan.backend.launch(plan, "product", fields, cost=max(rows, 4) * depth * columns // 8)
        return
    tiles, blocks, shares = -(-rows // 4), -(-columns // 8), 1
    while 2 * shares * tiles <= min(_GPU_WARPS // blocks, 20) and depth >= 128 * shares:
        shares *= 2
    plan.backend.launcher.launch(plan, ProductVariant(tiles, shares), blocks, fields)


def _plan_small(plan: Plan, left: Operand, right: Operand, bias: Operand | None, result: Operand) -> tuple[()]:
    _check(plan, (left.shape[1], result.shape[1]), right, any_strides=True)
    operands.check_contiguous(plan, torch.float32, result.shape[1:], bias)
    if result.overlaps:
        raise ValueError("the result of a product must share no memory with its factors")
    plan.overwrites(result)
    _launch(plan, left, result, _right(right) | dict(bias=bias))
    return ()


def _is_small(rows: int, depth: int, columns: int) -> bool:
    work = max(rows, 16) * max(depth, 16) * (columns + -columns % 32)
    return 0 < work <= (_MOST_THIN_WORK if min(rows, depth) < 4 or columns < 32 else _MOST_WORK)


def product(left: Tensor, right: Tensor, result: Tensor, bias: Tensor | None = None) -> Callable[[], object]:
    """A function that makes result = left @ right + bias each time it is called. The result is contiguous."""
    if left.is_cpu and _is_small(left.shape[0], left.shape[1], right.shape[1]):
        is_plain = bias is None or (bias.is_contiguous() and not bias.is_neg())
        is_plain = is_plain and left.dtype is right.dtype is result.dtype and not (left.is_neg() or right.is_neg())
        if is_plain and (backend := layers.native_backend(left)):
            return plans.bind(_plan_small, (), (left, right, bias, result), None, backend)
    if bias is None:
        return functools.partial(torch.mm, left, right, out=result)
    return functools.partial(torch.addmm, bias, left, right, out=result)


def _plan_panels(plan: Plan, weights: Operand) -> tuple[Operand]:
    _check(plan, weights.shape, weights, any_strides=True)
    depth, columns = weights.shape
    panels = plan.new([_padded(columns), depth], torch.float32)
    plan.backend.launch(plan, "product", _right(weights) | dict(panels=panels, depth=depth, columns=columns))
    return (panels,)


def _plan_steps(plan: Plan, sequence: Operand, weights: Operand, result: Operand) -> tuple[()]:
    """`weights` are the panels on the CPU, and on a GPU have a row for each of the result's columns."""
    (plan.time_steps, _, depth), columns, on_cpu = sequence.shape, result.shape[1], plan.device.type == "cpu"
    operands.check_contiguous(plan, torch.float32, (_padded(columns) if on_cpu else columns, depth), weights)
    _launch(plan, sequence, result, {"panels" if on_cpu else "right": weights})
    return ()


def product_by_steps(sequence: Tensor, weights: Tensor, result: Tensor) -> Stage:
    """At step t, result = sequence[t] @ weights. The sequence and the result may be some columns of wider tensors."""
    backend = layers.native_backend(sequence) if sequence.dtype is torch.float32 else None
    if isinstance(backend, CpuBackend) and len(sequence) >= _FEWEST_STEPS:
        (weights,) = plans.run(_plan_panels, (), (weights,), None, None, backend)
    elif isinstance(backend, CudaBackend) and sequence.shape[1] <= _MOST_GPU_ROWS:
        weights = weights.t().contiguous()
    else:
        rows = sequence.unbind()
        return lambda t: torch.mm(rows[t], weights, out=result)
    return functools.partial(plans.bind(_plan_steps, (), (sequence, weights, result), None, backend), None)
