"""FusedDropout and its gradient: dropout(activation(X + bias)) + residual, in one pass each way."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from c2dropout._warnings import warn_once
from c2dropout.core import Arguments, Gradient, Operator, Run, register_gradient, register_operator
from c2dropout.core.passes.dropout_arguments import passes_through, shares_its_mask
from c2dropout.core.runtime.blobs import PackedMask, allocate
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.kernels import fused, operands, plans, rule_for
from c2dropout.kernels.backends.jobs import GATED
from c2dropout.kernels.mask.shards import WHOLE
from c2dropout.operators.common import check_shape
from c2dropout.operators.dropout.mode import MODE_ARGUMENTS, DropoutMode, reusable_bits

_ARGUMENTS = {
    **MODE_ARGUMENTS,
    "activation": "`relu`, `gelu`, `gelu_tanh` or `silu`, applied before the dropout (none)",
    "has_bias": "The input after X is a bias, added before the activation",
    "has_residual": "The input after X and the bias is a residual, added last",
    "broadcast": "As in Add, a bias of one element fits an input of any rank",
    "broadcast_residual": "The residual may have another shape, and broadcasts",
}
_register = functools.partial(register_operator, arguments=_ARGUMENTS)
_T = TypeVar("_T")
_Bias = TypeVar("_Bias", Tensor, Tensor | None)


class _Inputs(Generic[_T]):
    """An operator's inputs, or their names or positions, by role."""

    def __init__(self, args: Arguments, inputs: Sequence[_T]) -> None:
        has_bias, has_residual = args.bool("has_bias", False), args.bool("has_residual", False)
        count = 1 + has_bias + has_residual
        if not count <= len(inputs) <= count + 2:
            flags = f"has_bias={int(has_bias)} and has_residual={int(has_residual)}"
            raise ValueError(f"takes {count} to {count + 2} inputs with {flags}, got {len(inputs)}")
        self.x = inputs[0]
        self.bias = inputs[1] if has_bias else None
        self.residual = inputs[count - 1] if has_residual else None
        self.mode = inputs[count:]


@dataclass(slots=True)
class _FusedMask(PackedMask):
    """The gradient cannot ask the operands for their shapes, since the output may have been written over them."""

    shapes: tuple[torch.Size | None, ...] = ()
    """Those of X, the bias and the residual."""


def _activation(args: Arguments) -> str | None:
    fused.check_activation(activation := args.string("activation", "") or None)
    return activation


def _aligned(args: Arguments, bias: _Bias) -> _Bias:
    """With `broadcast`, as in Add, a bias of one element fits an input of any rank."""
    return bias.reshape(()) if bias is not None and bias.numel() == 1 and args.bool("broadcast", False) else bias


def _is_swapped(x: Tensor, bias: Tensor | None) -> bool:
    """An Add may have had its bias first, which only the shapes can tell."""
    return bias is not None and not fused.fits_last_axes(bias, x) and fused.fits_last_axes(x, bias)


def _shapes(args: Arguments, *inputs: Tensor) -> list[Tensor]:
    given = _Inputs(args, inputs)
    dropped = given.x if (bias := _aligned(args, given.bias)) is None else given.x + bias
    mask = torch.empty_like(dropped, dtype=torch.bool)
    vars(mask)["operands"] = given.x, given.bias, given.residual  # It stands for a _FusedMask, which has their shapes.
    return [dropped if given.residual is None else dropped + given.residual, mask]


def _gradient_shapes(args: Arguments, dy: Tensor, mask: Tensor, *_: Tensor) -> list[Tensor | None]:
    if "operands" not in vars(mask):
        return [None if args.bool("broadcast_residual", False) else dy]
    return [operand for operand in vars(mask)["operands"] if operand is not None]


@_register("FusedDropout", inputs=(1, 5), outputs=(1, 2), in_place=True, any_device=range(1, 5), shapes=_shapes)
def fused_dropout(op: Operator) -> Run:
    """Y, mask = FusedDropout(X[, bias][, residual][, ratio[, is_test]]), as `has_bias` and `has_residual` say.

    The mask is Dropout's, less the elements that a ReLU zeroes. The bias broadcasts as in Add. The residual has Y's
    shape, unless `broadcast_residual` is set. Written over the residual, it is Y += dropout(X).
    """
    _Inputs(op.args, op.definition.input)  # It checks their number.
    activation = _activation(op.args)
    if len(op.outputs) == 2 and op.outputs[1].name in op.definition.input:
        raise ValueError(f'cannot write the mask over input "{op.outputs[1].name}"')
    if shares_its_mask(op.args):
        given = next(name for name in ("mask_axes", "axes", "variational") if name in op.args)
        raise ValueError(f"does not take {given}; use a separate Dropout")
    mode, may_broadcast = DropoutMode(op), op.args.bool("broadcast_residual", False)
    masks = None if mode.is_test else op.mask_stream

    @prepared
    def run(*inputs: Tensor) -> Steps:
        given = _Inputs(op.args, inputs)
        x, bias, residual, p = given.x, _aligned(op.args, given.bias), given.residual, mode.ratio(*given.mode)
        _check_operands(x, bias, residual)
        shapes = tuple(None if each is None else each.shape for each in (x, given.bias, residual))
        if bias is not None and _is_swapped(x, bias):
            x, bias = bias, x
        if bias is not None and not fused.fits_last_axes(bias, x):
            warn_once(f"{op.label}: the bias does not have the shape of the last axes, so it takes a pass of its own")
            total = allocate(torch.broadcast_shapes(x.shape, bias.shape), x.dtype, x.device)
            yield step(torch.add, x, bias, out=total)
            x, bias = total, None
        afterwards = None
        if residual is not None and residual.shape != x.shape:
            if not may_broadcast:
                check_shape(residual, x.shape, "the residual")
            warn_once(f"{op.label}: the residual broadcasts, so it takes a pass of its own")
            afterwards, residual = residual, None

        has_mask = len(op.outputs) == 2
        bits = reusable_bits(op.outputs[1], x) if has_mask and (p > 0 or activation == "relu") else None
        shape = x.shape if afterwards is None else torch.broadcast_shapes(x.shape, afterwards.shape)
        y = op.outputs[0].empty(shape, x.dtype)
        out = y if afterwards is None else allocate(x.shape, x.dtype, x.device)
        draw = plans.bind(fused.plan_forward, (activation, WHOLE), (x, bias, residual, out, bits), rule_for(p))
        yield (lambda: draw(masks.next_key())) if masks is not None and p > 0 else draw
        if afterwards is not None:
            yield step(torch.add, out, afterwards, out=y)
        if has_mask:
            op.outputs[1].set(_FusedMask(bits, x.shape, op.device, p, bool(given.mode), (), shapes))

    return run


def _sum_into(out: Tensor, grad: Tensor) -> None:
    out.copy_(grad.sum_to_size(out.shape))


def _check_operands(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    operands.check_dtype(x.dtype)
    for name, operand in (("the bias", bias), ("the residual", residual)):
        if operand is not None and (operand.dtype, operand.device) != (x.dtype, x.device):
            raise TypeError(f"{name} must be {x.dtype} on {x.device}, like X, got {operand.dtype} on {operand.device}")


@_register(
    "FusedDropoutGrad",
    inputs=(2, 4),
    outputs=(1, 3),
    opaque=[1],
    in_place=[(0, 0), (0, 1), (0, 2)],
    shapes=_gradient_shapes,
)
def fused_dropout_grad(op: Operator) -> Run:
    """dX[, dBias][, dResidual] = FusedDropoutGrad(dY, mask[, X[, bias]]). Only GELU and SiLU take X and the bias.

    There is a dResidual only with `broadcast_residual`. Otherwise the residual's gradient is dY itself.
    """
    activation, has_bias = _activation(op.args), op.args.bool("has_bias", False)
    sums_residual = op.args.bool("has_residual", False) and op.args.bool("broadcast_residual", False)
    expected = 2 + (1 + has_bias) * (activation in GATED), 1 + has_bias + sums_residual
    if (op.input_count, len(op.outputs)) != expected:
        raise ValueError(f"takes {expected[0]} inputs and {expected[1]} outputs with these arguments")
    stated_ratio = 0.0 if passes_through(op.args) else op.args.float("ratio", None)

    def backward(mask: _FusedMask, dy: Tensor, x: Any, bias: Any, out: Tensor | None, sums_like: Any = None) -> Any:
        options = activation, WHOLE, dy.dtype, sums_like
        return plans.run(fused.plan_backward, options, (dy, mask.bits, x, bias, out), rule_for(mask.ratio))

    @prepared
    def run(dy: Tensor, mask: object, x: Tensor | None = None, bias: Tensor | None = None) -> Steps:
        if not isinstance(mask, _FusedMask):
            raise TypeError(f"the mask must come from FusedDropout, got {type(mask).__name__}")
        x_shape, bias_shape, residual_shape = mask.shapes
        if x_shape is None or has_bias != (bias_shape is not None) or (sums_residual and residual_shape is None):
            raise ValueError("the mask comes from a FusedDropout with other operands")
        if mask.ratio and not mask.ratio_from_blob and stated_ratio not in (None, mask.ratio):
            raise ValueError(f"its ratio and is_test must be those of the FusedDropout, which dropped {mask.ratio:.6g}")
        if sums_residual and residual_shape is not None:
            yield step(_sum_into, op.outputs[-1].empty(residual_shape, dy.dtype), dy)
            if dy.shape != mask.shape:
                whole, dy = dy, allocate(mask.shape, dy.dtype, dy.device)
                yield step(_sum_into, dy, whole)
        check_shape(dy, mask.shape, "like its mask, the gradient")
        bias, dx = _aligned(op.args, bias), op.outputs[0].empty(x_shape, dy.dtype)
        if bias_shape is None:
            yield step(backward, mask, dy, x, None, dx)
            return
        dbias = _aligned(op.args, op.outputs[1].empty(bias_shape, dy.dtype))
        if _is_swapped(dx, dbias):
            dx, dbias, x, bias = dbias, dx, bias, x

        def in_separate_passes() -> None:
            grad = backward(mask, dy, x if x is None or bias is None else x + bias, None, None)[0]
            _sum_into(dx, grad)
            _sum_into(dbias, grad)

        if dx.shape == dy.shape and fused.fits_last_axes(dbias, dy):
            yield lambda: dbias.copy_(backward(mask, dy, x, bias, dx, (dbias.shape, dy.dtype))[1])
        else:
            yield in_separate_passes

    return run


@register_gradient("FusedDropout")
def fused_dropout_gradient(g: Gradient) -> None:
    if len(g.outputs) < 2:
        raise ValueError("its gradient needs the mask as a second output, even in test mode")
    at = _Inputs(g.args, range(len(g.inputs)))
    positions = [at.x, *([] if at.bias is None else [at.bias])]
    values = [g.input_value(position) for position in positions] if _activation(g.args) in GATED else []
    if at.residual is not None and g.args.bool("broadcast_residual", False):
        positions.append(at.residual)
    elif at.residual is not None:
        g.pass_on(at.residual, g.output_grad())
    g.emit("FusedDropoutGrad", [g.output_grad(), g.outputs[1], *values], [g.input_grad(each) for each in positions])
