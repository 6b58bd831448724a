"""Concat and Split, each the other's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from c2dropout.core import Arguments, Gradient, Operator, register_gradient, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.registry import Run
from c2dropout.operators.common import canonical_axis, read_integers

_CHANNEL_AXES = {"NCHW": 1, "NHWC": 3}


def _axis(args: Arguments) -> tuple[int, bool]:
    """The axis, which without an `axis` argument is the channels', and whether it is a new one."""
    if "axis" in args:
        return args.int("axis"), args.bool("add_axis", False)
    order = args.string("order", "NCHW")
    if order not in _CHANNEL_AXES:
        raise ValueError(f"order must be NCHW or NHWC, got {order!r}")
    if args.bool("add_axis", False):
        raise ValueError("add_axis needs an axis")
    return _CHANNEL_AXES[order], False


@register_operator("Concat", inputs=(1, None), outputs=(1, 2), arguments=("axis", "add_axis", "order"))
def concat(op: Operator) -> Run:
    """Y, sizes = Concat(X0, ...). The sizes along the axis stay on the CPU."""
    y, *sizes_output = op.outputs
    given_axis, add_axis = _axis(op.args)

    def run(*parts: Tensor) -> None:
        axis = canonical_axis(given_axis, parts[0].dim() + add_axis)
        if add_axis:
            parts = tuple(part.unsqueeze(axis) for part in parts)
        first = parts[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            if part.dim() != first.dim() or part.shape[:axis] != before or part.shape[axis + 1 :] != after:
                raise ValueError(f"shapes {list(first.shape)} and {list(part.shape)} differ outside axis {axis}")
            if part.dtype is not first.dtype:
                raise TypeError(f"the inputs must have one type, got {first.dtype} and {part.dtype}")
        sizes = [part.shape[axis] for part in parts]
        torch.cat(parts, axis, out=y.empty((*before, sum(sizes), *after), first.dtype))
        if sizes_output:
            sizes_output[0].set(torch.tensor(sizes, dtype=torch.int32, device=HOST))

    return run


@register_operator(
    "Split", inputs=(1, 2), outputs=(1, None), arguments=("axis", "add_axis", "order", "split"), any_device=[1]
)
def split(op: Operator) -> Run:
    """Y0, ... = Split(X[, sizes]): by the sizes given as an input or as `split`, or else evenly."""
    given_axis, add_axis = _axis(op.args)
    count = len(op.outputs)
    fixed_sizes = op.args.ints("split", None)
    if fixed_sizes and op.input_count == 2:
        raise ValueError("give the sizes as an input or as the split argument, not both")

    def run(x: Tensor, sizes_input: Tensor | None = None) -> None:
        axis = canonical_axis(given_axis, x.dim())
        length = x.shape[axis]
        sizes: Sequence[int] = fixed_sizes or [length // count] * count
        if sizes_input is not None:
            sizes = read_integers(sizes_input, "the sizes")
        if len(sizes) != count or sum(sizes) != length or min(sizes) < 0 or (add_axis and set(sizes) != {1}):
            raise ValueError(f"cannot split an axis of length {length} into {count} outputs of sizes {list(sizes)}")
        for output, part in zip(op.outputs, x.split_with_sizes(list(sizes), axis), strict=True):
            output.copy(part.squeeze(axis) if add_axis else part)

    return run


@register_gradient("Concat")
def concat_rule(g: Gradient) -> None:
    if len(g.outputs) < 2:
        raise ValueError("its gradient needs a second output, for the sizes of the inputs")
    g.emit("Split", [g.output_grad(), g.outputs[1]], [g.input_grad(position) for position in range(len(g.inputs))])


@register_gradient("Split")
def split_rule(g: Gradient) -> None:
    slopes = [g.output_grad(position) for position in range(len(g.outputs))]
    g.emit("Concat", slopes, [g.input_grad(), f"_{g.input_grad()}_dims"])
