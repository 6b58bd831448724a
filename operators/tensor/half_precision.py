"""FloatToHalf and HalfToFloat, each of which is the other's gradient."""

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run

_LARGEST_HALF = torch.finfo(torch.float16).max


def _check_type(x: Tensor, dtype: torch.dtype) -> None:
    # Shape inference takes every blob for float32 unless it is told otherwise.
    if x.dtype is not dtype and not x.is_meta:
        raise TypeError(f"the input must be {dtype}, got {x.dtype}; Cast converts from any type")


@register_operator("FloatToHalf", inputs=1, outputs=1, arguments=["clip"])
def float_to_half(op: Operator) -> Run:
    """With `clip`, a value beyond float16's range becomes its largest finite one, and not infinity."""
    (y,) = op.outputs
    clip = op.args.bool("clip", False)

    def run(x: Tensor) -> None:
        _check_type(x, torch.float32)
        out = y.empty(x.shape, torch.float16).copy_(x)
        if clip:
            out.clamp_(-_LARGEST_HALF, _LARGEST_HALF)

    return run


@register_operator("HalfToFloat", inputs=1, outputs=1)
def half_to_float(op: Operator) -> Run:
    (y,) = op.outputs

    def run(x: Tensor) -> None:
        _check_type(x, torch.float16)
        y.empty(x.shape, torch.float32).copy_(x)

    return run


@register_gradient("FloatToHalf")
def float_to_half_rule(g: Gradient) -> None:
    g.emit("HalfToFloat", [g.output_grad()], [g.input_grad()])


@register_gradient("HalfToFloat")
def half_to_float_rule(g: Gradient) -> None:
    g.emit("FloatToHalf", [g.output_grad()], [g.input_grad()])
