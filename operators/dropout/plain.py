"""Dropout and AlphaDropout, with their gradients. Dropout has three engines: DEFAULT (ours), CUDNN and MT19937."""

from typing import Any

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.core import Arguments, Gradient, Operator, register_engine, register_gradient, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.passes.dropout_arguments import can_drop, is_off, passes_through, shares_its_mask
from c2dropout.core.registry import DEFAULT, Run, restrict_engine
from c2dropout.core.runtime.blobs import PackedMask, allocate_bits
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.core.runtime.randomness import marked_replica
from c2dropout.kernels import fused, operands, plans
from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.mask import packing, stream
from c2dropout.kernels.mask.key import AnyKey
from c2dropout.kernels.mask.rules import Form
from c2dropout.kernels.mask.shards import WHOLE
from c2dropout.operators.common import check_alike, check_shape
from c2dropout.operators.dropout.mode import (
    MODE_ARGUMENTS,
    DropoutMode,
    ratio_in,
    refuse_other_names_for_ratio,
    reusable_bits,
    shared_axes,
)
from c2dropout.proto import caffe2_pb2

CUDNN = "CUDNN"
_ARGUMENTS = {
    **MODE_ARGUMENTS,
    "variational": "All time steps share the mask: those of a step net's run, or else those along the first axis",
    "axes": "The axes along which the mask is shared",
    "mask_axes": "The axes along which the mask varies. It is shared along the others",
}


def _shapes(args: Arguments, x: Tensor, *_: Tensor) -> list[Tensor]:
    return [x, torch.empty_like(x, dtype=torch.bool)]


_FORWARD: dict[str, Any] = dict(
    inputs=(1, 3), outputs=(1, 2), arguments=_ARGUMENTS, in_place=[(0, 0)], any_device=(1, 2), shapes=_shapes
)
_BACKWARD: dict[str, Any] = dict(
    inputs=(1, 3), outputs=1, arguments=_ARGUMENTS, in_place=[(0, 0), (2, 0)], opaque=[1], shapes=lambda _, *xs: xs[:1]
)


@register_operator("AlphaDropout", **_FORWARD)
@register_operator("Dropout", **_FORWARD)
def dropout(op: Operator) -> Run:
    """Y, mask = Dropout(X[, ratio[, is_test]]). The two optional inputs replace the arguments of those names."""
    return prepared(_Forward(op, use_cudnn=False))


@register_engine("Dropout", CUDNN)
def dropout_cudnn(op: Operator) -> Run | None:
    return prepared(_Forward(op, use_cudnn=True)) if _has_cudnn(op, is_idle=not can_drop(op.definition)) else None


def _has_cudnn(op: Operator, is_idle: bool) -> bool:
    """An idle operator never calls cuDNN, and so is spared the trial of it, which sets a state up."""
    return op.device.type == "cuda" and (is_idle or cudnn.is_usable(op.device))


def _suits_cudnn(option: caffe2_pb2.DeviceOption) -> bool:
    # No checkpoint that one process writes could hold the cuDNN states of the other processes' replicas.
    return option.device_type == caffe2_pb2.CUDA and marked_replica(option.extra_info) is None


restrict_engine("Dropout", CUDNN, lambda op, option: _suits_cudnn(option) and not shares_its_mask(Arguments(op.arg)))


class _Forward:
    def __init__(self, op: Operator, use_cudnn: bool) -> None:
        self._op = op
        self._form: Form = "alpha" if op.definition.type == "AlphaDropout" else "plain"
        self._mode = DropoutMode(op)
        self._variational = op.args.bool("variational", False)
        axes, mask_axes = op.args.ints("axes", ()), op.args.ints("mask_axes", None)
        if axes and mask_axes is not None:
            raise ValueError("takes axes or mask_axes, but both are given")
        self._has_steps = op.clock is not None and op.clock.whole_sequence
        self._shares_first_axis = self._variational and op.clock is None
        self._held_key: AnyKey | None = None
        self._cudnn_state = None
        if not self._mode.is_test:
            self._masks = op.mask_stream
            if use_cudnn and self._mode.can_drop:
                self._cudnn_state = op.randomness.cudnn_state(op.device, op.random_seed, self._masks)
            elif use_cudnn:  # A net's first operator seeds the state that the later ones share, whatever its ratio.
                op.randomness.reserve_cudnn_seed(op.device, op.random_seed, self._masks)

    def __call__(self, x: Tensor, ratio: Tensor | None = None, is_test: Tensor | None = None) -> Steps:
        operands.check_dtype(x.dtype)
        op, p = self._op, self._mode.ratio(ratio, is_test)
        if self._mode.is_test:
            yield from op.outputs[0]._copying(x)
            return
        if self._variational:
            yield self._start_sequence

        y, mask = op.outputs
        from_blob = ratio is not None
        if p == 0:
            yield from y._copying(x)
            mask.set(PackedMask(None, x.shape, op.device, p, from_blob))
            return
        axes = shared_axes(op.args, x.dim(), self._shares_first_axis)
        bits, out, state = reusable_bits(mask, x, axes), y.like(x), self._cudnn_state
        next_key = step(self._next_key, len(x) if self._has_steps or self._shares_first_axis else 1)
        if state is not None and cudnn.serves(x, p):
            op.engine = CUDNN
            yield from (next_key, cudnn.bind(x, p, state, bits, out))
        elif self._has_steps:
            op.engine, apart = DEFAULT, 0 if self._variational else stream.OFFSET_STEP
            yield lambda: kernels.draw_steps(x, p, next_key(), apart, bits=bits, out=out)
        else:
            op.engine, draw = DEFAULT, kernels.bind(x, kernels.rule_for(p, self._form), bits, out, axes)
            yield lambda: draw(next_key())
        mask.set(PackedMask(bits, x.shape, op.device, p, from_blob, axes))

    def _start_sequence(self) -> None:
        if self._op.clock is None or self._op.clock.step == 0:
            self._held_key = None

    def _next_key(self, steps: int) -> AnyKey:
        if not self._variational:
            return self._masks.next_key(steps)
        self._held_key = self._held_key or self._masks.next_key(min(steps, 1))
        return self._held_key


@register_operator("AlphaDropoutGrad", **_BACKWARD)
@register_operator("DropoutGrad", **_BACKWARD)
def dropout_grad(op: Operator) -> Run:
    """dX = DropoutGrad(dY, mask[, addend]), or DropoutGrad(dY) in test mode.

    The mask is Dropout's, or any bool tensor. Written over the addend, it adds into an existing gradient.
    """
    return _backward(op, use_cudnn=False)


@register_engine("DropoutGrad", CUDNN)
def dropout_grad_cudnn(op: Operator) -> Run | None:
    is_idle = passes_through(op.args) or ratio_in(op.args) == 0
    return _backward(op, use_cudnn=not is_idle) if _has_cudnn(op, is_idle) else None


restrict_engine("DropoutGrad", CUDNN, lambda op, option: _suits_cudnn(option) and len(op.input) < 3)


def _backward(op: Operator, use_cudnn: bool) -> Run:
    (dx,) = op.outputs
    form: Form = "alpha_slope" if op.definition.type == "AlphaDropoutGrad" else "plain"
    ratio, ratio_is_given = ratio_in(op.args), "ratio" in op.args

    def pass_on(dy: Tensor, addend: Tensor | None = None) -> Steps:
        if addend is None:
            return dx._copying(dy)
        check_alike((dy, addend), "the gradient and the addend")
        return [step(torch.add, dy, addend, out=dx.like(dy))]

    if passes_through(op.args):
        del op.input_blobs[1:2]  # In test mode a mask may be named, but nothing has written it.
        return prepared(pass_on)
    if op.input_count < 2:
        raise ValueError("needs the mask as its second input, unless is_test is set")

    @prepared
    def run(dy: Tensor, mask: object, addend: Tensor | None = None) -> Steps:
        operands.check_dtype(dy.dtype)
        if isinstance(mask, Tensor) and mask.dtype is torch.bool:
            refuse_other_names_for_ratio(op.args)
            packed, given = allocate_bits(mask.numel(), mask.device), mask
            yield lambda: packed.copy_(packing.pack(given))
            mask = PackedMask(packed, mask.shape, mask.device, ratio, ratio_from_blob=False)
        if not isinstance(mask, PackedMask):
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"the mask must come from Dropout or be a bool tensor, got {found}")
        if mask.device != dy.device:
            raise ValueError(f"the mask is on {mask.device}, but the operator runs on {dy.device}")
        check_shape(dy, mask.shape, "like its mask, the gradient")
        p, bits, axes = ratio if ratio_is_given and not mask.ratio_from_blob else mask.ratio, mask.bits, mask.axes
        if bits is None:
            yield from pass_on(dy, addend)
            return
        check_alike((dy, dy if addend is None else addend), "the gradient and the addend")
        rule, out = kernels.rule_for(p, form), dx.like(dy)
        if addend is not None and (axes or form != "plain"):
            yield lambda: torch.add(kernels.run(dy, rule, None, bits, None, axes), addend, out=out)
        elif addend is not None:
            yield plans.bind(fused.plan_forward, (None, WHOLE), (dy, None, addend, out, None, bits), rule)
        elif use_cudnn and not axes and cudnn.serves(dy, p):
            op.engine = CUDNN
            yield cudnn.bind(dy, p, None, bits, out)
        else:
            op.engine = DEFAULT
            yield kernels.bind(dy, rule, bits, out, axes)

    return run


@register_gradient("Dropout", "AlphaDropout")
def dropout_gradient(g: Gradient) -> None:
    mask, overrides = g.outputs[1:], dict[str, Any]()
    if is_off(g.forward):
        mask, overrides = [], {} if "is_test" in g.args else {"is_test": 1}
    elif len(g.inputs) == 3:  # The mask says what the mode's blob held, whatever the argument says.
        overrides = {"is_test": 0}
    g.emit(f"{g.forward.type}Grad", [g.output_grad(), *mask], [g.input_grad()], **overrides)


@register_gradient("DropoutGrad", "AlphaDropoutGrad")
def dropout_grad_gradient(g: Gradient) -> None:
    """Applying a mask is linear, and is its own gradient."""
    g.emit(g.forward.type, [g.output_grad(), *g.inputs[1:2]], [g.input_grad()])
    if len(g.inputs) == 3:
        g.pass_on(2, g.output_grad())


@register_engine("Dropout", "MT19937")
def dropout_mt19937(op: Operator) -> Run:
    """Draws the masks of the original Caffe2's seeded CPU operator."""
    mode = DropoutMode(op)
    twisters = op.randomness.twisters(op.mask_stream.seed if op.random_seed is None else op.random_seed)
    y, mask = op.outputs

    def run(x: Tensor, ratio: Tensor | None = None, is_test: Tensor | None = None) -> None:
        operands.check_dtype(x.dtype)
        p, bits = mode.ratio(ratio, is_test), None
        if p == 0:
            y.copy(x)
        else:
            draws = torch.empty(x.shape, dtype=torch.float64, device=HOST)
            for index, part in enumerate(draws if op.clock and op.clock.whole_sequence else [draws]):
                part.uniform_(generator=twisters.at(index + (op.clock.step if op.clock else 0)))
            bits = packing.pack((draws < 1 - p).to(x.device))
            kernels.apply(x, p, bits, out=y.like(x))
        mask.set(PackedMask(bits, x.shape, op.device, p, ratio is not None))

    return run


# The original has no shared masks.
restrict_engine("Dropout", "MT19937", lambda op, option: not shares_its_mask(Arguments(op.arg)) and not is_off(op))
