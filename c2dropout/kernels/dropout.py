"""Plain and alpha dropout, in either direction and on any layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels import operands, plans
from c2dropout.kernels.backends import backend_of
from c2dropout.kernels.backends.jobs import Backend, DropoutJob, MaskJob
from c2dropout.kernels.mask import packing, stream
from c2dropout.kernels.mask.key import AnyKey
from c2dropout.kernels.mask.layout import Axes, layout_for, mask_size
from c2dropout.kernels.mask.rules import Rule, rule_for
from c2dropout.kernels.mask.shards import WHOLE, Runs
from c2dropout.kernels.plans import Operand, Plan


def check(plan: Plan, axes: Axes, input: Operand, packed_mask: Operand | None, output: Operand | None) -> None:
    operands.check_floats(plan, input)
    if output is not None:
        operands.check_output(output, input, input)
        plan.overwrites(output)
    if packed_mask is None and not plan.draws:
        raise TypeError("without a key, the packed mask must be a torch.Tensor, got None")
    operands.check_bits(plan, packed_mask, mask_size(input.shape, axes))


def plan_dropout(
    shifted: bool,
    axes: Axes,
    runs: Runs,
    plan: Plan,
    input: Operand,
    packed_mask: Operand | None,
    output: Operand | None,
) -> tuple[Operand]:
    """As `run`. `shifted` is the rule's."""
    operands.check_key(plan)
    check(plan, axes, input, packed_mask, output)
    target = output or plan.new_like(input)
    source = operands.copied(plan, input, input.dtype) if input.negated else input
    if input.size:
        is_flat = source.contiguous and target.contiguous and not axes
        layout = None if is_flat else layout_for(input.shape, source.strides, target.strides, axes)
        job = DropoutJob(source, target, shifted, packed_mask, runs if plan.draws else WHOLE, layout)
        backend_of(plan).dropout(plan, job)
    elif plan.draws and packed_mask is not None:
        plan.call(Tensor.zero_, packed_mask)  # A shared mask has elements even so.
    return (target,)


def plan_mask(size: int, runs: Runs, plan: Plan) -> tuple[Operand]:
    """Only draws a mask of so many elements, and packs it."""
    operands.check_key(plan)
    if size < 0:
        raise ValueError(f"a mask cannot have {size} elements")
    bits = operands.new_bits(plan, size)
    if size:
        backend_of(plan).draw_mask(plan, MaskJob(size, bits, runs))
    return (bits,)


def run(
    x: Tensor,
    rule: Rule,
    key: AnyKey | None,
    bits: Tensor | None = None,
    out: Tensor | None = None,
    axes: Axes = (),
    runs: Runs = WHOLE,
    backend: Backend | None = None,
) -> Tensor:
    """Applies `rule` to `x`, with a mask that is shared along `axes`. `out` may be `x`.

    With a key, it draws the mask from the stream's `runs`, and packs it into `bits` if given. Without one, it reads
    the mask from `bits`.
    """
    y: Tensor = plans.run(plan_dropout, (rule.shifted, axes, runs), (x, bits, out), rule, key, backend)[0]
    return y


def bind(x: Tensor, rule: Rule, bits: Tensor, out: Tensor, axes: Axes = ()) -> Callable[..., None]:
    """As `run`, for many runs on these tensors. The function that it returns takes the key, if there is one."""
    return plans.bind(plan_dropout, (rule.shifted, axes, WHOLE), (x, bits, out), rule)


def draw(x: Tensor, p: float, key: AnyKey, **options: Any) -> Tensor:
    """Ordinary dropout with the mask that `key` names: the forward pass, or a backward pass that kept only the key."""
    return run(x, rule_for(p), key, **options)


def apply(x: Tensor, p: float, bits: Tensor, **options: Any) -> Tensor:
    """Ordinary dropout of the elements whose bits are clear: the backward pass."""
    return run(x, rule_for(p), None, bits, **options)


def _plan_steps(offset_step: int, plan: Plan, input: Operand, packed_mask: Operand, output: Operand) -> tuple[()]:
    operands.check_key(plan)
    check(plan, (), input, packed_mask, output)
    if input.size:
        step_bytes = input.size // input.shape[0] // 8
        backend_of(plan).dropout(
            plan, DropoutJob(input, output, False, packed_mask, WHOLE, None, step_bytes, offset_step // 4)
        )
    return ()


def draw_steps(
    x: Tensor, p: float, key: AnyKey, offset_step: int, *, out: Tensor, bits: Tensor, backend: Backend | None = None
) -> Tensor:
    """As `draw`, but x[t] gets the mask that it would get alone, with t * `offset_step` added to the key's offset."""
    if x.dim() == 0 or offset_step not in (0, stream.OFFSET_STEP):
        raise ValueError(f"steps need an axis, and offsets 0 or 8 apart; got shape {list(x.shape)} and {offset_step}")
    width = x.numel() // max(x.shape[0], 1)
    if not width or (width % 8 == 0 and x.is_contiguous() and not x.is_neg() and out.is_contiguous()):
        plans.run(_plan_steps, (offset_step,), (x, bits, out), rule_for(p), key, backend)
        return out
    # The kernels need each step's mask to be whole bytes.
    padded = torch.nn.functional.pad(x.detach().resolve_neg().reshape(-1, width), (0, -width % 8)).contiguous()
    padded_bits = packing.empty_bits(padded.numel(), x.device)
    draw_steps(padded, p, key, offset_step, out=padded, bits=padded_bits, backend=backend)
    out.detach().copy_(padded[:, :width].unflatten(1, x.shape[1:] or [1]).view_as(out))
    bits.copy_(packing.pack(packing.unpack(padded_bits, padded.shape)[:, :width]))
    return out
