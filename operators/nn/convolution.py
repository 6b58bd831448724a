"""Conv and ConvTranspose, over one to three spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.operators.common import (
    FLOAT16_COMPUTE,
    check_bias_type,
    check_same_type,
    check_shape,
    gradient_of,
    refuse_float16_compute,
)
from c2dropout.operators.nn.windows import (
    WINDOW_ARGUMENTS,
    Geometry,
    LegacyPad,
    Setting,
    Sizes,
    Window,
    crop,
    pad,
    spellings,
)
from c2dropout.operators.tensor.orders import Order

_ARGUMENTS = {
    **WINDOW_ARGUMENTS,
    **FLOAT16_COMPUTE,
    "group": "Splits the channels into so many separate convolutions (1)",
    "no_bias": "Says that there is no bias input",
    "no_gradient_to_input": "Gives the first input no gradient",
    "deterministic": "On a GPU, raises unless torch's deterministic setting is on",
}
_NO_PADS: tuple[Sizes, Sizes] = (), ()
_ADJUSTMENT = dict.fromkeys(spellings("adj"), "Extra output size at the end of each axis, less than the stride (0)")


@dataclass(frozen=True)
class _Plan:
    settings: tuple[Sizes, Sizes, Sizes, bool, Sizes, int]
    """What ATen's convolution takes after its tensors."""
    input_pads: tuple[Sizes, Sizes]
    """ATen pads both ends alike. This is the remainder, which a transposed convolution has in `output_crops`."""
    output_crops: tuple[Sizes, Sizes]
    channels: int
    output_shape: Sizes


def _check_determinism(op: Operator) -> None:
    """ATen's gradients take this from torch's settings, which belong to the whole process."""
    is_on = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    if op.args.bool("deterministic", False) and op.device.type == "cuda" and not is_on:
        raise ValueError("on a GPU, deterministic=1 needs torch.backends.cudnn.deterministic = True; set that first")


class _Planner:
    """Checks the shapes and works out the call, again only when they change."""

    def __init__(self, op: Operator, rank: int | None, transposed: bool) -> None:
        refuse_float16_compute(op)
        _check_determinism(op)
        self.order, self._window, self._transposed = Order.of(op), Window(op, rank), transposed
        self._groups = op.args.int("group", 1)
        if self._groups < 1:
            raise ValueError(f"group must be at least 1, got {self._groups}")
        if transposed:
            self._adjustment = Setting(op, "adj", 0, default=0)
            if self._window.dilation.differs_from(1) or self._window.is_global or self._window.legacy == 3:
                raise ValueError("does not support dilation, global_pooling or legacy_pad=3")
        self._last: tuple[object, _Plan] | None = None

    def plan(self, x: Tensor, filters: Tensor) -> _Plan:
        key = x.shape, filters.shape, x.dtype, filters.dtype
        if self._last is None or self._last[0] != key:
            self._last = key, self._make(x, filters)
        return self._last[1]

    def _make(self, x: Tensor, filters: Tensor) -> _Plan:
        rank, groups = self._window.rank_of(x.shape), self._groups
        found = f"shapes {list(x.shape)} and {list(filters.shape)}"
        if filters.dim() != x.dim() or not filters.numel():
            raise ValueError(f"the filters must have as many dimensions as the input, and none empty, got {found}")
        check_same_type(x, filters, "the input and the filters")
        shape, (count, depth, *kernel) = self.order.to_aten(x).shape, self.order.to_aten(filters).shape
        takes, gives = (count, depth * groups) if self._transposed else (depth * groups, count)
        if shape[1] != takes:
            raise ValueError(f"the input has {shape[1]} channels, but with group={groups} the filters take {takes}")
        if count % groups:
            raise ValueError(f"{count} filters cannot be split into {groups} groups")
        adjustment = self._adjustment.expand(rank) if self._transposed else (0,) * rank
        at = self._spread(shape, kernel, adjustment) if self._transposed else self._window.place(shape, kernel)
        even = tuple(max(0, min(pair)) for pair in zip(at.before, at.after, strict=True))
        before, after = (tuple(a - b for a, b in zip(side, even, strict=True)) for side in (at.before, at.after))
        rest = (before, after) if any(before + after) else _NO_PADS
        pads, crops = (_NO_PADS, rest) if self._transposed else (rest, _NO_PADS)
        settings = at.stride, even, at.dilation, self._transposed, adjustment, groups
        return _Plan(settings, pads, crops, gives, self.order.shape(shape[0], gives, *at.output))

    def _spread(self, shape: Sequence[int], of_filters: Sequence[int], adjustment: Sizes) -> Geometry:
        kernel, rank = self._window.kernel_for(shape, of_filters), len(of_filters)
        stride, pads = self._window.stride.expand(rank), self._window.pads.expand(2 * rank)
        if any(extra >= step for extra, step in zip(adjustment, stride, strict=True)):
            raise ValueError(f"adj must be less than the stride, got {list(adjustment)} and {list(stride)}")
        keeps_ratio = all(width + extra == step for width, extra, step in zip(kernel, adjustment, stride, strict=True))
        if self._window.legacy is LegacyPad.SAME and not keeps_ratio:
            raise ValueError("does not support legacy_pad=2; give pads, or legacy_pad=1 to get what Caffe2 computed")
        output = tuple(
            (size - 1) * stride[axis] + kernel[axis] + adjustment[axis] - pads[axis] - pads[rank + axis]
            for axis, size in enumerate(shape[2:])
        )
        if any(size < 1 for size in output):
            raise ValueError(f"pads {list(pads)} leave no output from sizes {list(shape[2:])}")
        return Geometry(kernel, stride, (1,) * rank, pads[:rank], pads[rank:], output)


def _register(name: str, rank: int | None = None, transposed: bool = False) -> None:
    arguments = _ARGUMENTS | _ADJUSTMENT if transposed else _ARGUMENTS

    @register_operator(name, inputs=(2, 3), outputs=1, arguments=arguments)
    def convolution(op: Operator) -> Run:
        """Y = Conv(X, filters[, bias]). The filters are in the same order as X."""
        (y,) = op.outputs
        planner = _Planner(op, rank, transposed)
        order = planner.order
        # Caffe2's conv_transpose helper adds a bias even where it writes no_bias.
        if op.input_count == 3 and not transposed and op.args.bool("no_bias", False):
            raise ValueError("has a bias as its third input, and no_bias=1; leave one of them out")

        def run(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> None:
            plan = planner.plan(x, filters)
            if bias is not None:
                check_shape(bias, [plan.channels], "the bias")
                check_bias_type(bias, x)
            padded = pad(order.to_aten(x), *plan.input_pads)
            result = torch.convolution(padded, order.to_aten(filters), bias, *plan.settings)
            y.set(order.from_aten(crop(result, *plan.output_crops)))

        return run

    @gradient_of(name, inputs=3, outputs=(1, 3))
    def convolution_gradient(op: Operator) -> Run:
        """dfilters[, dbias][, dX] = ConvGradient(X, filters, dY), with dbias unless `no_bias` is set."""
        planner = _Planner(op, rank, transposed)
        order, has_bias = planner.order, not op.args.bool("no_bias", False)
        least = 1 + has_bias
        if len(op.outputs) not in (least, least + 1):
            raise ValueError(f"takes {least} or {least + 1} outputs with no_bias={2 - least}, got {len(op.outputs)}")
        wanted = [len(op.outputs) > least, True, has_bias]

        def run(x: Tensor, filters: Tensor, dy: Tensor) -> None:
            plan = planner.plan(x, filters)
            check_shape(dy, plan.output_shape, "the output's gradient")
            dx, dfilters, dbias = aten.convolution_backward.default(
                pad(order.to_aten(dy), *plan.output_crops),
                pad(order.to_aten(x), *plan.input_pads),
                order.to_aten(filters),
                [plan.channels],
                *plan.settings,
                wanted,
            )
            op.outputs[0].set(order.from_aten(dfilters))
            if has_bias:
                op.outputs[1].set(dbias)
            if wanted[0]:
                op.outputs[-1].set(order.from_aten(crop(dx, *plan.input_pads)))

        return run

    register_gradient(name)(_rule)


def _rule(g: Gradient) -> None:
    positions = [*range(1, len(g.inputs)), *([] if g.args.bool("no_gradient_to_input", False) else [0])]
    grads = [g.input_grad(position) for position in positions]
    # An inherited no_bias must not contradict the inputs.
    no_bias = int(len(g.inputs) == 2) if len(g.inputs) == 2 or "no_bias" in g.args else None
    g.emit(f"{g.forward.type}Gradient", [*g.inputs[:2], g.output_grad()], grads, no_bias=no_bias)


_register("Conv")
for _rank in (1, 2, 3):
    _register(f"Conv{_rank}D", _rank)
_register("ConvTranspose", transposed=True)
