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
from c2dropout.kernels.backends.cuda.variants import ProductVariant
from c2dropout.kernels.plans import Address, Operand, Plan

Step = Callable[[], object]
Stage = Callable[[int], object]
"""A part of every time step. It takes the step's number."""

_MOST_WORK = 2**22
_MOST_THIN_WORK = 2**18
"""A thin product leaves vectors part empty, or spends most of its time laying out a factor that is used once."""
_FEWEST_STEPS = 4  # To repay laying the weights out beforehand.
_MOST_GPU_ROWS = 32
_MOST_GPU_WORK = 2**26  # Beyond these, cuBLAS is as fast, and the host is no longer the limit.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_GPU_PANEL = 8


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
    # With a multiprocessor to itself, a block hides the wait for memory by more warps and more loads at once.
    tiles, blocks, shares = -(-rows // 4), -(-columns // _GPU_PANEL), 1
    processors = torch.cuda.get_device_properties(plan.device).multi_processor_count
    warps, rounds = (20, 6) if blocks <= processors else (8 * processors // blocks, 4)
    while 2 * shares * tiles <= warps and depth >= 128 * shares:
        shares *= 2
    plan.backend.launcher.launch(plan, ProductVariant(tiles, shares, rounds), blocks, fields)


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
    return 0 < work <= (_MOST_THIN_WORK if min(rows, depth) < 16 or columns < 32 else _MOST_WORK)


def product(left: Tensor, right: Tensor, result: Tensor, bias: Tensor | None = None) -> Step:
    """A function that makes result = left @ right + bias each time it is called. The result is contiguous."""
    if left.is_cpu and _is_small(left.shape[0], left.shape[1], right.shape[1]):
        is_plain = left.dtype is right.dtype is result.dtype and not (left.is_neg() or right.is_neg())
        if is_plain and layers.are_plain(bias) and (backend := layers.native_backend(left)):
            return plans.bind(_plan_small, (), (left, right, bias, result), None, backend)
    if bias is None:
        return functools.partial(torch.mm, left, right, out=result)
    return functools.partial(torch.addmm, bias, left, right, out=result)


def column_sums(matrix: Tensor, result: Tensor) -> Step:
    """A function that adds up the rows each time it is called."""
    rows, columns = matrix.shape
    if matrix.is_cpu and matrix.dtype is result.dtype is torch.float32 and _is_small(1, rows, columns):
        return product(_ONE.expand(1, rows), matrix, result.view(1, columns))
    return functools.partial(torch.sum, matrix, 0, out=result)


def _plan_panels(plan: Plan, weights: Operand, panels: Operand) -> tuple[()]:
    _check(plan, weights.shape, weights, any_strides=True)
    depth, columns = weights.shape
    operands.check_contiguous(plan, torch.float32, (_padded(columns) * depth,), panels)
    plan.backend.launch(plan, "product", _right(weights) | dict(panels=panels, depth=depth, columns=columns))
    return ()


def _plan_steps(plan: Plan, sequence: Operand, panels: Operand, result: Operand) -> tuple[()]:
    plan.time_steps, _, depth = sequence.shape
    operands.check_contiguous(plan, torch.float32, (_padded(result.shape[1]) * depth,), panels)
    if panels.misalignment % 16:
        raise ValueError("the panels must start at a multiple of 16 bytes")
    _launch(plan, sequence, result, dict(panels=panels))
    return ()


def _laying_out_on_gpu(weights: Tensor, panels: Tensor) -> list[Step]:
    (depth, columns), width = weights.shape, _GPU_PANEL
    by_panel, whole = panels.view(-1, depth, width), columns // width
    steps = [
        functools.partial(by_panel[:whole].transpose(0, 1).copy_, weights[:, : whole * width].view(depth, whole, width))
    ]
    if columns % width:  # What lies past the last column reaches no result.
        steps.append(functools.partial(by_panel[whole, :, : columns % width].copy_, weights[:, whole * width :]))
    return list(steps)


def product_by_steps(sequence: Tensor, weights: Tensor, result: Tensor) -> tuple[list[Step], Stage]:
    """What must be done before each loop, and the stage that makes result = sequence[t] @ weights.

    The sequence and the result may be some columns of wider tensors.
    """
    (steps, rows, depth), columns = sequence.shape, weights.shape[1]
    # A small product on the CPU takes the kernel that FC would, so that an unrolled net gets the same bits.
    is_worth_it = steps >= _FEWEST_STEPS or (steps > 0 and sequence.is_cpu and _is_small(rows, depth, columns))
    backend = layers.native_backend(sequence) if sequence.dtype is torch.float32 and is_worth_it else None
    if backend is None or (sequence.is_cuda and (rows > _MOST_GPU_ROWS or rows * depth * columns > _MOST_GPU_WORK)):
        matrices = sequence.unbind()
        return [], lambda t: torch.mm(matrices[t], weights, out=result)
    room = layers.scratch(sequence, _padded(columns) * depth)
    before: list[Step] = [plans.bind(_plan_panels, (), (weights, room), None, backend)]
    if sequence.is_cuda:
        before = _laying_out_on_gpu(weights, room)
    return before, functools.partial(plans.bind(_plan_steps, (), (sequence, room, result), None, backend), None)
