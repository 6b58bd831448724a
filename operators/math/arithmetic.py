"""Elementwise arithmetic, with NumPy's broadcasting or, given `broadcast=1`, Caffe2's older kind."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Output, Run, register_gradient, register_operator, stops_gradient
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.operators.common import (
    check_alike,
    check_floating,
    check_same_type,
    check_shape,
    gradient_of,
    gradient_rule,
)
from c2dropout.operators.formulas import formula
from c2dropout.operators.tensor.orders import ORDER

_ARGUMENTS = {
    **ORDER,
    "broadcast": "Lines the second input up with the first from `axis`, and not as NumPy does",
    "axis": "With `broadcast`, the first input's axis that faces the second's first (the last axes line up)",
    "axis_str": "That axis as a letter of `order`, such as `C`",
}
Align = Callable[[Tensor, Tensor], Tensor]
Slope = Callable[..., Tensor]
"""One input's gradient in the result's shape, from a gradient operator's inputs and an `out` that may be None."""
_POW_ARGUMENTS = {**_ARGUMENTS, "exponent": "The power, if there is no second input"}


def _alignment(op: Operator) -> Align:
    """A function that views B so that it broadcasts against A. With `broadcast=1`, B lines up with A from `axis`."""
    if not op.args.bool("broadcast", False):
        if op.args.int("axis", -1) != -1 or op.args.string("axis_str", "") != "":
            raise ValueError("axis and axis_str need broadcast=1")
        return lambda a, b: b
    return _alignment_from_axis(op)


def _alignment_from_axis(op: Operator) -> Align:
    axis = op.args.int("axis", -1)
    if letter := op.args.string("axis_str", ""):
        order = op.args.string("order", "NCHW")
        if len(letter) != 1 or letter not in order:
            raise ValueError(f"axis_str must be one letter of {order}, got {letter!r}")
        if axis not in (-1, order.index(letter)):
            raise ValueError(f"axis={axis} contradicts axis_str={letter!r}; give only one of them")
        axis = order.index(letter)

    def align(a: Tensor, b: Tensor) -> Tensor:
        if b.numel() == 1:
            return b.reshape(())
        first = a.dim() - b.dim() if axis == -1 else axis
        facing = a.shape[first : first + b.dim()] if first >= 0 else ()
        if len(facing) < b.dim() or any(size not in (1, other) for size, other in zip(b.shape, facing, strict=True)):
            raise ValueError(f"shape {list(b.shape)} does not line up with {list(a.shape)} from axis {first}")
        return b.reshape(*b.shape, *[1] * (a.dim() - first - b.dim()))

    return align


def _result_shape(a: Tensor, aligned: Tensor) -> torch.Size:
    return a.shape if a.shape == aligned.shape else torch.broadcast_tensors(a, aligned)[0].shape


def _register_binary(name: str, function: Callable[..., object], dtype: torch.dtype | None = None) -> None:
    """The result has the inputs' type, unless `dtype` is given."""

    @register_operator(name, inputs=2, outputs=1, arguments=_ARGUMENTS, in_place=True)
    def binary(op: Operator) -> Run:
        (c,) = op.outputs
        align = _alignment(op)
        overwritten = [position for position, name in enumerate(op.definition.input) if name == c.name]

        @prepared
        def run(a: Tensor, b: Tensor) -> Steps:
            check_same_type(a, b)
            aligned = align(a, b)
            shape = _result_shape(a, aligned)
            for position in overwritten:
                check_shape((a, b)[position], shape, "to be written over, an input")
            yield step(function, a, aligned, out=c.empty(shape, dtype or a.dtype))

        return run


def _divide(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.is_floating_point():
        torch.div(a, b, out=out)
        return
    # Dividing the least integer by -1 traps on x86, and would end the process.
    negates = b == -1 if b.is_signed() else torch.zeros_like(b, dtype=torch.bool)
    torch.div(torch.where(negates, -a, a), b.masked_fill(negates, 1), rounding_mode="trunc", out=out)


def _reducing(output: Output, slope: Slope | None, operands: Sequence[Tensor], aligned: Tensor, like: Tensor) -> Steps:
    """Sums a gradient over the axes along which its input was broadcast. With no `slope`, it is the first operand."""
    grad = operands[0]
    out, extra = output.empty(like.shape, grad.dtype), grad.dim() - aligned.dim()
    axes = [axis for axis, size in enumerate((*[1] * extra, *aligned.shape)) if size != grad.shape[axis]]
    if axes:
        out = out.view(*[1] * extra, *aligned.shape)
        yield lambda: torch.sum(grad if slope is None else slope(*operands, out=None), axes, True, out=out)
    elif slope is not None:
        yield step(slope, *operands, out=out.view(grad.shape))
    elif out is not grad:
        yield step(out.view(grad.shape).copy_, grad)


def _register_binary_gradient(name: str, *slopes: Slope | None, inputs: int | tuple[int, int] = 3) -> None:
    """dA, dB = <name>Gradient(dC, A, B[, C]). There is a slope for each. Older nets have DivGradient(B, C, dC)."""

    @register_operator(f"{name}Gradient", inputs=inputs, outputs=2, arguments=_ARGUMENTS, in_place=[(0, 0), (0, 1)])
    def binary_gradient(op: Operator) -> Run:
        align = _alignment(op)
        # An output that is dC's blob is written last.
        order = (1, 0) if op.outputs[0].name == op.definition.input[0] else (0, 1)

        @prepared
        def run(dc: Tensor, a: Tensor, b: Tensor, *c: Tensor) -> Steps:
            if name == "Div" and not c:
                dc, b, c = b, dc, (a,)
            aligned = align(a, b)
            if dc.shape != (shape := _result_shape(a, aligned)):
                dc = dc.reshape(shape)  # FC's gradient of a bias is a vector, whatever the bias's shape.
            for i in order:
                yield from _reducing(op.outputs[i], slopes[i], (dc, a, aligned, *c), (a, aligned)[i], (a, b)[i])

        return run


_register_binary("Add", torch.add)
_register_binary("Sub", torch.sub)
_register_binary("Mul", torch.mul)
_register_binary("Div", _divide)
_register_binary_gradient("Add", None, None)
_register_binary_gradient("Sub", None, lambda dc, a, b, out: torch.neg(dc, out=out))
_register_binary_gradient(
    "Mul", lambda dc, a, b, out: torch.mul(dc, b, out=out), lambda dc, a, b, out: torch.mul(dc, a, out=out)
)
_register_binary_gradient(
    "Div",
    lambda dc, a, b, c, out: torch.div(dc, b, out=out),
    lambda dc, a, b, c, out: torch.div(-dc * c, b, out=out),
    inputs=(3, 4),
)
for _name in ("EQ", "NE", "LT", "LE", "GT", "GE"):
    _register_binary(_name, getattr(torch, _name.lower()), torch.bool)
    stops_gradient(_name)
for _name in ("And", "Or", "Xor"):
    _register_binary(_name, getattr(torch, f"logical_{_name.lower()}"), torch.bool)
    _register_binary(f"Bitwise{_name}", getattr(torch, f"bitwise_{_name.lower()}"))
    stops_gradient(_name, f"Bitwise{_name}")


@register_gradient("Add", "Sub", "Mul", "Div")
def binary_rule(g: Gradient) -> None:
    kind = g.forward.type
    a = g.input_value(0) if kind == "Mul" else g.inputs[0]
    b = g.input_value(1) if kind in ("Mul", "Div") else g.inputs[1]
    result = g.outputs if kind == "Div" else []
    g.emit(f"{kind}Gradient", [g.output_grad(), a, b, *result], [g.input_grad(0), g.input_grad(1)])


@register_operator("SumReduceLike", inputs=2, outputs=1, arguments=_ARGUMENTS)
def sum_like(op: Operator) -> Run:
    """Y = SumReduceLike(A, B): A summed over the axes along which `broadcast=1` would repeat B."""
    (y,) = op.outputs
    align = _alignment_from_axis(op)
    return prepared(lambda a, b: _reducing(y, None, [a], align(a, b), b))


@register_operator("Scale", inputs=1, outputs=1, arguments={"scale": "The factor (1)"}, in_place=True)
def scale(op: Operator) -> Run:
    (y,) = op.outputs
    factor = op.args.float("scale", 1.0)
    return prepared(lambda x: [step(torch.mul, x, factor, out=y.like(x))])


formula(
    "ScaleBlobs",
    lambda *blobs, scale: [x * scale for x in blobs],
    arguments={"scale": (1.0, "The factor (1)")},
    inputs=(1, None),
    outputs=(1, None),
)


def _register_unary(name: str, function: Callable[..., object], floats_only: bool, in_place: bool = True) -> None:
    @register_operator(name, inputs=1, outputs=1, in_place=in_place)
    def unary(op: Operator) -> Run:
        (y,) = op.outputs

        @prepared
        def run(x: Tensor) -> Steps:
            if floats_only:
                check_floating(x)
            yield step(function, x, out=y.like(x))

        return run


_register_unary("Negative", torch.neg, floats_only=False)
_register_unary("Sqr", lambda x, out: torch.mul(x, x, out=out), floats_only=False)
_register_unary("Log", torch.log, floats_only=False)
_register_unary("Exp", torch.exp, floats_only=True)
_register_unary("Sqrt", torch.sqrt, floats_only=True)
_register_unary("Abs", torch.abs, floats_only=True, in_place=False)
gradient_rule("Scale", "Scale", "dY -> dX")
gradient_rule("Negative", "Negative", "dY -> dX")


@register_gradient("Log")
def logarithm_rule(g: Gradient) -> None:
    g.emit("Div", [g.output_grad(), g.input_value(0)], [g.input_grad()], inherit=False)


@register_operator("Pow", inputs=(1, 2), outputs=1, arguments=_POW_ARGUMENTS, in_place=True)
def power(op: Operator) -> Run:
    """Y = Pow(X[, exponents]). A tensor of exponents has X's shape, unless `broadcast=1`."""
    (y,) = op.outputs
    if op.input_count == 1:
        exponent = op.args.float("exponent")
        return prepared(lambda x: [step(torch.pow, x, exponent, out=y.like(x))])
    if "exponent" in op.args:
        raise ValueError("give the exponent as an input or as an argument, not both")
    align, broadcast = _alignment(op), op.args.bool("broadcast", False)

    @prepared
    def run(x: Tensor, exponents: Tensor) -> Steps:
        if broadcast:
            exponents = align(x, exponents).expand(x.shape)
        check_alike((x, exponents))
        yield step(torch.pow, x, exponents, out=y.like(x))

    return run


# At x = 0 both formulas can multiply 0 by infinity, where the slope is 0.
_register_binary_gradient(
    "Pow",
    lambda dy, x, n, y, out: torch.mul(dy, torch.where(n == 0, 0, n * x.pow(n - 1)), out=out),
    lambda dy, x, n, y, out: torch.mul(dy, torch.where((x == 0) & (n >= 0), 0, y * x.log()), out=out),
    inputs=4,
)


@register_gradient("Sqr", "Pow")
def power_rule(g: Gradient) -> None:
    if len(g.inputs) == 2:
        inputs = [g.output_grad(), g.input_value(0), g.input_value(1), g.outputs[0]]
        g.emit("PowGradient", inputs, [g.input_grad(0), g.input_grad(1)])
        return
    exponent = 2.0 if g.forward.type == "Sqr" else g.args.float("exponent")
    x, dy, dx = g.input_value(0), g.output_grad(), g.input_grad()
    # At an exponent of 0 the gradient is 0 everywhere, and x ** -1 would make it NaN at x = 0.
    g.emit("Pow", [x], [dx], exponent=exponent - 1 if exponent else 0.0)
    g.emit("Mul", [dx, dy], [dx], inherit=False)
    g.emit("Scale", [dx], [dx], inherit=False, scale=exponent)


@gradient_of("Abs", "X, dY -> dX", inputs=2, outputs=1, in_place=[(1, 0)])
def abs_gradient(op: Operator) -> Run:
    @prepared
    def run(x: Tensor, dy: Tensor) -> Steps:
        check_alike((x, dy), "the input and the gradient")
        dx = op.outputs[0].like(x)
        yield lambda: torch.mul(dy, x.sign(), out=dx)

    return run


@register_gradient("Exp")
def exp_rule(g: Gradient) -> None:
    g.emit("Mul", [g.outputs[0], g.output_grad()], [g.input_grad()], inherit=False)


@register_gradient("Sqrt")
def sqrt_rule(g: Gradient) -> None:
    dy, dx = g.output_grad(), g.input_grad()
    g.emit("Scale", [dy], [dx], inherit=False, scale=0.5)
    g.emit("Div", [dx, g.outputs[0]], [dx], inherit=False)
