"""Operators that make a tensor from their arguments: constants, given values and random numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.core import Arguments, Gradient, Operator, Run, register_gradient, register_operator, stops_gradient
from c2dropout.core.datatypes import torch_dtype
from c2dropout.core.devices import HOST
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.operators.common import as_scalar, check_integers, checked_indices, read_integers
from c2dropout.operators.formulas import formula
from c2dropout.proto import caffe2_pb2

_SHAPE_ARGUMENTS = {
    "shape": "The output's shape. With an input, the output has that input's shape instead",
    "extra_shape": "Further axes, after those that come from the input",
    "input_as_shape": "The shape is the input's values, and not its shape",
}
Shape = Callable[..., Sequence[int]]
Sampler = Callable[[Tensor, torch.Generator | None], object]
_VALUES = {"values": "The elements, in row-major order"}
_DTYPE = {"dtype": "The output's `core.DataType`"}


def _shape_source(op: Operator) -> Shape:
    """The output's shape as a function of the inputs: `shape`, or the first input's shape or values."""
    shape, extra = op.args.ints("shape", ()), op.args.ints("extra_shape", ())
    from_values = op.args.bool("input_as_shape", False)
    if min((*shape, *extra), default=0) < 0:
        raise ValueError(f"a shape must have no negative size, got {[*shape, *extra]}")
    if not op.input_count:
        if extra or from_values:
            raise ValueError("extra_shape and input_as_shape need an input")
        return lambda: shape
    if shape:
        raise ValueError("takes its shape from an input or from the shape argument, not both")
    return lambda model, *_: (*(read_integers(op, model, "the shape") if from_values else model.shape), *extra)


def _register_fill(name: str, most_inputs: int, **meanings: str) -> Callable[[Callable[[Operator], Run]], object]:
    def decorate(factory: Callable[[Operator], Run]) -> None:
        schema: dict[str, Any] = dict(inputs=(0, most_inputs), outputs=1, arguments=_SHAPE_ARGUMENTS | meanings)
        register_operator(name, in_place=[(0, 0)], any_device=range(most_inputs), **schema)(factory)
        stops_gradient(name)

    return decorate


@_register_fill("ConstantFill", 2, value="The value of every element (0.0). An integer gives int64", **_DTYPE)
def constant_fill(op: Operator) -> Run:
    """Fills with `value`, or with the second input.

    Without `dtype`, an integer value gives int64. Any other gives the first input's type if that is floating-point,
    so that gradients and momenta match their tensors, and float32 if not.
    """
    (y,) = op.outputs
    shape = _shape_source(op)
    if op.args.int("dtype", None) == caffe2_pb2.TensorProto.STRING:
        return _constant_strings(op, shape)
    is_integer = op.args.field("value") == "i"
    value = op.args.int("value") if is_integer else op.args.float("value", 0.0)
    fixed_dtype = torch_dtype(op.args.int("dtype")) if "dtype" in op.args else torch.int64 if is_integer else None

    @prepared
    def run(*inputs: Tensor) -> Steps:
        dtype = fixed_dtype or (inputs[0].dtype if inputs and inputs[0].is_floating_point() else torch.float32)
        out = y.empty(shape(*inputs), dtype)
        yield step(out.copy_, as_scalar(inputs[1], "the value")) if len(inputs) == 2 else step(out.fill_, value)

    return run


def _constant_strings(op: Operator, shape: Shape) -> Run:
    if op.input_count == 2 or op.args.field("value") not in (None, "s"):
        raise TypeError("with dtype STRING, the value must be an argument that holds one string")
    value = np.array(b"".join(op.args.byte_strings("value")), dtype=object)
    return lambda *inputs: op.outputs[0].set(np.broadcast_to(value, shape(*inputs)).copy())


@_register_fill("DiagonalFill", 1, value="The value where all of an element's indices are equal (0)", **_DTYPE)
def diagonal_fill(op: Operator) -> Run:
    shape, dtype = _shape_source(op), torch_dtype(op.args.int("dtype", caffe2_pb2.TensorProto.FLOAT))
    value = op.args.int("value") if op.args.field("value") == "i" else op.args.float("value", 0.0)
    return lambda *inputs: op.outputs[0].empty(shape(*inputs), dtype).zero_().fill_diagonal_(value)


def _range(*inputs: Tensor) -> Tensor:
    """Range([start, ]stop[, step])"""
    numbers = [as_scalar(each, "each input").item() for each in inputs]
    start, stop, stride = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if not stride:
        raise ValueError("Step size cannot be 0")
    values = torch.arange(start, stop if (stop - start) * stride > 0 else start, stride, dtype=inputs[0].dtype)
    # arange counts in float64, where the float32 range from 0 to 0.3 by 0.1 has a fourth value.
    count = math.ceil(np.float32(stop - start) / np.float32(stride)) if values.dtype is torch.float32 else None
    return values[:count]


def _one_hot(indices: Tensor, size: list[int]) -> Tensor:
    if len(size) != 1:
        raise ValueError(f"the second input must hold the number of classes, got {size}")
    classes = checked_indices(indices, size[0], "indices").unsqueeze(1)
    return (classes == torch.arange(size[0], device=indices.device)).float()


formula("Range", _range, inputs=(1, 3), any_device=range(3))
formula("OneHot", _one_hot, inputs=2, sizes=[1])
stops_gradient("Range", "OneHot")


def _checked_shape(shape: Sequence[int], count: int) -> tuple[int, ...]:
    if math.prod(shape) != count:
        raise ValueError(f"shape {list(shape)} needs {math.prod(shape)} values, got {count}")
    return tuple(shape)


def _register_given(name: str, usual_dtype: torch.dtype) -> None:
    takes_dtype = name == "GivenTensorFill"  # As in Caffe2, a type in the operator's name is final.

    @_register_fill(name, 1, **_VALUES, **(_DTYPE if takes_dtype else {}))
    def given_tensor_fill(op: Operator) -> Run:
        (y,) = op.outputs
        shape = _shape_source(op)
        dtype = torch_dtype(op.args.int("dtype")) if takes_dtype and "dtype" in op.args else usual_dtype
        numbers = op.args.floats("values", ()) if dtype.is_floating_point else op.args.ints("values", ())
        values = torch.tensor(numbers, dtype=dtype, device=op.device)

        return prepared(lambda *inputs: y._copying(values.view(_checked_shape(shape(*inputs), len(values)))))


_register_given("GivenTensorFill", torch.float32)
_register_given("GivenTensorDoubleFill", torch.float64)
_register_given("GivenTensorIntFill", torch.int32)
_register_given("GivenTensorInt64Fill", torch.int64)
_register_given("GivenTensorInt16Fill", torch.int16)
_register_given("GivenTensorBoolFill", torch.bool)


@_register_fill("GivenTensorStringFill", 1, **_VALUES)
def given_strings_fill(op: Operator) -> Run:
    """The result is an array of bytes objects, in the CPU's memory wherever the operator runs."""
    (y,) = op.outputs
    shape, values = _shape_source(op), np.array(op.args.byte_strings("values"), dtype=object)
    return lambda *inputs: y.set(values.reshape(_checked_shape(shape(*inputs), len(values))).copy())


@_register_fill("GivenTensorByteStringToUInt8Fill", 1, values="One string, whose bytes are the elements")
def given_bytes_fill(op: Operator) -> Run:
    (y,) = op.outputs
    shape, strings = _shape_source(op), op.args.byte_strings("values")
    if len(strings) != 1:
        raise ValueError(f"values must hold one string, got {len(strings)}")
    values = torch.tensor(np.frombuffer(strings[0], np.uint8), device=op.device)
    return lambda *inputs: y.copy(values.view(_checked_shape(shape(*inputs), len(values))))


def _random_writer(op: Operator, dtype: torch.dtype) -> Callable[[Sequence[int], Sampler], None]:
    (y,) = op.outputs
    own = op.randomness.fill(op.random_seed, y.name, op.device)
    generator = None if own is None else own.generator
    draws_on_cpu = generator is not None and generator.device.type == "cpu"

    def draw(shape: Sequence[int], sample: Sampler) -> None:
        out = y.empty(shape, dtype)
        if not out.numel():
            return
        drawn = torch.empty_like(out, device=HOST) if draws_on_cpu and out.is_cuda else out
        sample(drawn, generator)
        out.copy_(drawn)

    return draw


def _register_random(name: str, make_sampler: Callable[[Arguments], Sampler], **meanings: str) -> None:
    @_register_fill(name, 1, **meanings)
    def random_fill(op: Operator) -> Run:
        shape, sample, draw = _shape_source(op), make_sampler(op.args), _random_writer(op, torch.float32)
        return lambda *inputs: draw(shape(*inputs), sample)


def _between(least: float, most: float) -> Sampler:
    def sample(out: Tensor, generator: torch.Generator | None) -> None:
        if out.is_floating_point():
            out.uniform_(least, most, generator=generator)
        else:
            out.random_(int(least), int(most) + 1, generator=generator)

    return sample


def _register_uniform(name: str, dtype: torch.dtype) -> None:
    @_register_fill(name, 3, min="The lower bound (0)", max="The upper bound (1), which an integer fill can give")
    def uniform_fill(op: Operator) -> Run:
        """The bounds are `min` and `max`, or two more inputs. As in Caffe2, inputs that cross give no rows."""
        shape, draw = _shape_source(op), _random_writer(op, dtype)
        if op.input_count < 2:
            read = op.args.float if dtype.is_floating_point else op.args.int
            least, most = read("min", 0), read("max", 1)
            if not least <= most:
                raise ValueError(f"min must not exceed max, got {least} and {most}")
            return lambda *inputs: draw(shape(*inputs), _between(least, most))
        if op.input_count == 2 or "min" in op.args or "max" in op.args:
            raise ValueError("takes min and max both as arguments, or both as inputs")

        def run(model: Tensor, *bounds: Tensor) -> None:
            sizes, (low, high) = shape(model), (as_scalar(bound, "a bound") for bound in bounds)
            for bound in () if dtype.is_floating_point else bounds:
                check_integers(bound, "a bound")
            # Conversion is on the meta device too, but within a transform, and it needs the true bounds.
            is_only_shape = op.device.type == "meta" and not _torch.is_transforming()
            least, most = (0, 0) if is_only_shape else (low.item(), high.item())
            draw((0, *sizes[1:]) if least > most else sizes, _between(least, most))

        return run


def _gaussian(args: Arguments) -> Sampler:
    mean, deviation = args.float("mean", 0.0), args.float("std", 1.0)
    if not deviation >= 0:
        raise ValueError(f"std must not be negative, got {deviation}")
    return lambda out, generator: out.normal_(mean, deviation, generator=generator)


def _fan(weights: Tensor, axis: int) -> int:
    if weights.dim() <= axis:
        raise ValueError(f"the shape must have at least {axis + 1} dimensions, got {list(weights.shape)}")
    return weights.numel() // weights.shape[axis]


def _xavier(out: Tensor, generator: torch.Generator | None) -> None:
    bound = math.sqrt(3 / _fan(out, 0))
    out.uniform_(-bound, bound, generator=generator)


def _msra(out: Tensor, generator: torch.Generator | None) -> None:
    out.normal_(0, math.sqrt(2 / _fan(out, 1)), generator=generator)


_register_uniform("UniformFill", torch.float32)
_register_uniform("Float16UniformFill", torch.float16)
_register_uniform("UniformIntFill", torch.int32)
_register_random("GaussianFill", _gaussian, mean="The mean (0)", std="The standard deviation (1)")
_register_random("XavierFill", lambda args: _xavier)
_register_random("MSRAFill", lambda args: _msra)


@register_operator("ZeroGradient", inputs=1, outputs=0, any_device=[0])
def zero_gradient(op: Operator) -> Run:
    """Does nothing when run. It marks a blob that must have a gradient, of zeros if nothing else gives it one."""
    return lambda x: None


@register_gradient("ZeroGradient")
def zero_gradient_rule(g: Gradient) -> None:
    g.emit("ConstantFill", g.inputs, [g.input_grad()], inherit=False, value=0.0)
