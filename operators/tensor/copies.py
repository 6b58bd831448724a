"""Copies: within a device, between the CPU and a GPU, and to another element type."""

import numpy as np
import torch
from torch import Tensor

from c2dropout.core import (
    Arguments,
    Gradient,
    Operator,
    Output,
    Run,
    register_gradient,
    register_operator,
    stops_gradient,
)
from c2dropout.core.datatypes import DataType, torch_dtype
from c2dropout.core.devices import HOST
from c2dropout.core.runtime.blobs import Sharing, tie_to, unpacked
from c2dropout.core.runtime.prepared import Steps, prepared, step
from c2dropout.operators.common import gradient_rule

_OPPOSITES = {
    "Copy": "Copy",
    "CopyCPUToGPU": "CopyGPUToCPU",
    "CopyGPUToCPU": "CopyCPUToGPU",
    "CopyFromCPUInput": "EnsureCPUOutput",
    "EnsureCPUOutput": "CopyFromCPUInput",
}


def _copy_other(y: Output, value: object) -> None:
    """Copies a dropout mask, or an array of strings."""
    if isinstance(value := unpacked(value), Tensor):
        y.copy(value)
    elif isinstance(value, np.ndarray):
        y.set(value.copy())
    else:
        raise TypeError(f"the input must be a tensor of numbers or strings, got {type(value).__name__}")


def _to_own_device(op: Operator) -> Run:
    (y,) = op.outputs

    @prepared
    def run(x: object) -> Steps:
        if not isinstance(x, Tensor):
            yield step(_copy_other, y, x)
        elif x.is_cpu and x.numel() == 1 and op.device.type == "cuda":
            out = y.like(x)
            yield lambda: out.fill_(x.item())  # A copy would wait for the GPU, and could not be part of a CUDA graph.
        else:
            yield from y._copying(x)

    return run


def _to_host(op: Operator) -> Run:
    return prepared(lambda x: op.outputs[0]._copying(x, HOST))


for _name, _opposite in _OPPOSITES.items():
    _is_to_host = _name in ("CopyGPUToCPU", "EnsureCPUOutput")
    register_operator(
        _name,
        inputs=1,
        outputs=1,
        in_place=True,
        any_device=[0],
        opaque=[0] if _name == "Copy" else [],
        shapes=lambda args, x: [x],
        writes_to_host=_is_to_host,
        devices=["cuda"] if "GPU" in _name else ["cpu", "cuda"],
    )(_to_host if _is_to_host else _to_own_device)
    gradient_rule(_name, _opposite, "dY -> dX")

register_operator("StopGradient", inputs=1, outputs=1, in_place=True)(_to_own_device)
register_operator("EnsureDense", inputs=1, outputs=1, in_place=True)(_to_own_device)
stops_gradient("StopGradient")


@register_operator("Alias", inputs=1, outputs=1, in_place=True, opaque=[0], shapes=lambda args, x: [x])
def alias(op: Operator) -> Run:
    """Y is another name for X's memory. A later write to either shows in both, unless it changes the size or type."""
    (source,), (target,) = op.input_blobs, op.output_blobs

    def run(x: object) -> None:
        if tie_to(source, target, x) and op.clock is None:  # No other net sees the blobs of a step net.
            Sharing.changes += 1

    return run


@register_gradient("EnsureDense")
def dense_rule(g: Gradient) -> None:
    g.pass_on(0, g.output_grad())


@register_gradient("Alias")
def alias_rule(g: Gradient) -> None:
    g.pass_on(0, g.output_flows[0])


@register_operator("CopyOnDeviceLike", inputs=2, outputs=1, any_device=[0, 1], shapes=lambda args, x, model: [x])
def copy_beside(op: Operator) -> Run:
    """Y = CopyOnDeviceLike(X, model): X on the device that `model` is on."""
    return lambda x, model: op.outputs[0].copy(x, model.device)


gradient_rule("CopyOnDeviceLike", "CopyOnDeviceLike", "dY, X0 -> dX0")


_CAST_ARGUMENTS = {
    "to": "The new type: a `core.DataType`, or its name (FLOAT)",
    "from_type": "The input's type, which only the gradient needs",
}


def _type_number(args: Arguments, name: str) -> int:
    """An argument that gives a member of core.DataType, or its name in either case."""
    if args.field(name) != "s":
        return args.int(name, int(DataType["FLOAT"]))
    word = args.string(name)
    if word.upper() not in DataType.__members__:
        raise ValueError(f"{name} must name one of core.DataType's types, got {word!r}")
    return int(DataType[word.upper()])


@register_operator("Cast", inputs=1, outputs=1, arguments=_CAST_ARGUMENTS, in_place=True)
def cast(op: Operator) -> Run:
    (y,) = op.outputs
    dtype = torch_dtype(_type_number(op.args, "to"))
    return prepared(lambda x: [step(y.empty(x.shape, dtype).copy_, x)])


@register_gradient("Cast")
def cast_rule(g: Gradient) -> None:
    target = _type_number(g.args, "to")
    if not torch_dtype(target).is_floating_point:
        return  # The result is constant between its steps.
    if "from_type" not in g.args:
        raise ValueError("its gradient needs the input's type as from_type; give that, or put a StopGradient after it")
    g.emit("Cast", [g.output_grad()], [g.input_grad()], to=_type_number(g.args, "from_type"), from_type=target)


def _register_half(name: str, inverse: str, source: torch.dtype, target: torch.dtype, **meanings: str) -> None:
    @register_operator(name, inputs=1, outputs=1, arguments=meanings)
    def convert(op: Operator) -> Run:
        (y,), clip = op.outputs, "clip" in meanings and op.args.bool("clip", False)

        @prepared
        def run(x: Tensor) -> Steps:
            # Shape inference takes every blob for float32 unless it is told otherwise.
            if x.dtype is not source and not x.is_meta:
                raise TypeError(f"the input must be {source}, got {x.dtype}; Cast converts from any type")
            out = y.empty(x.shape, target)
            yield step(out.copy_, x)
            if clip:
                yield step(out.clamp_, torch.finfo(target).min, torch.finfo(target).max)

        return run

    gradient_rule(name, inverse, "dY -> dX")


_register_half("FloatToHalf", "HalfToFloat", torch.float32, torch.float16, clip="Clamps to float16's finite range")
_register_half("HalfToFloat", "FloatToHalf", torch.float16, torch.float32)
