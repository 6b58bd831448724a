"""A model as an ONNX or a torch.export file, checked against its net."""

import contextlib
import importlib.util
import io
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from c2dropout._atomic import replacing
from c2dropout.conversion.axes import convert
from c2dropout.conversion.model import Model, reads
from c2dropout.conversion.translation import Axis
from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.devices import HOST
from c2dropout.core.errors import OperatorError
from c2dropout.core.passes.dataflow import editable_inner_nets
from c2dropout.core.passes.dropout_arguments import DROPOUTS
from c2dropout.core.runtime.blobs import Blob, BlobTable
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.proto import caffe2_pb2, copy_of

SUFFIXES = (".onnx", ".pt2")
_LARGEST_ONNX = 2**31 - 2**24
_TOLERANCE = 1e-3
"""Of an output's largest value. A 16-bit type gets thirty times as much."""

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def _in_test_mode(op: caffe2_pb2.OperatorDef) -> caffe2_pb2.OperatorDef:
    """It is moved to the CPU too, with its step net."""
    op.ClearField("device_option")
    if op.type in DROPOUTS and Arguments(op.arg).bool("always", False):
        raise ValueError(
            f'the {op.type} that writes "{op.output[0]}" has always=1, so no file can be checked against the net; '
            "export the module from to_torch yourself"
        )
    if op.type in (*DROPOUTS, "SpatialBN"):
        arguments = [*(copy_of(each) for each in op.arg if each.name != "is_test"), MakeArgument("is_test", 1)]
        op.input[:], op.output[:] = reads(op), op.output[:1]
        op.ClearField("arg")
        op.arg.extend(arguments)
    for net in editable_inner_nets(op):
        net.ClearField("device_option")
        for inner in net.op:
            _in_test_mode(inner)
    return op


def _run_net(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    net = caffe2_pb2.NetDef(name="converted", op=[_in_test_mode(copy_of(op)) for _, op in model.operators])
    blobs = BlobTable()
    for name, value in (*model.weights.items(), *zip(model.inputs, inputs, strict=True)):
        blobs[name] = Blob(name)
        blobs[name].value = value.detach()
    BoundNet(net, blobs, Randomness(), device=HOST).run()
    return [blobs[name].value for name in model.outputs]


def _trial(model: Model, sizes: Mapping[Axis, int]) -> tuple[list[Tensor], list[Tensor]]:
    """Random inputs, and the net's outputs for them. Integers may be indices or lengths, so ever smaller are tried."""
    generator = torch.Generator().manual_seed(0)
    shapes = [[sizes.get((name, axis), n) for axis, n in enumerate(x.shape)] for name, x in model.inputs.items()]

    def values(shape: list[int], dtype: torch.dtype, limit: int, is_partition: bool) -> Tensor:
        if is_partition and len(shape) == 1 and not dtype.is_floating_point:  # Lengths that add up to limit - 1.
            return (torch.arange(shape[0] + 1, device=HOST) * (limit - 1) // shape[0]).diff().to(dtype)
        scale = 1 if dtype.is_floating_point else limit
        return (torch.rand(shape, generator=generator, device=HOST) * scale).to(dtype)

    def attempt(is_partition: bool, limit: int) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(shapes, model.inputs.values(), strict=True)
        inputs = [values(shape, x.dtype, limit, is_partition) for shape, x in pairs]
        return inputs, _run_net(model, inputs)

    if not all(x.is_floating_point() for x in model.inputs.values()):
        limits = sorted({2, *(size + 1 for shape in shapes for size in shape)}, reverse=True)
        for choice in itertools.product((False, True), limits):
            with contextlib.suppress(OperatorError):
                return attempt(*choice)
    return attempt(False, 1)


def _check(model: Model, trials: Sequence[tuple[list[Tensor], list[Tensor]]], run: Runner) -> float:
    """The largest difference from the net's outputs."""
    worst = 0.0
    for inputs, expected in trials:
        for name, found, wanted in zip(model.outputs, run(inputs), expected, strict=True):
            problem = f'for inputs of shapes {[list(x.shape) for x in inputs]}, the exported "{name}"'
            if found.shape != wanted.shape:
                raise ValueError(f"{problem} has shape {list(found.shape)}, and the net's {list(wanted.shape)}")
            share = _TOLERANCE * (30 if wanted.itemsize == 2 else 1) * wanted.is_floating_point()
            errors = (found.double() - wanted.double()).abs()[(found != wanted) & ~(found.isnan() & wanted.isnan())]
            difference = errors.nan_to_num(torch.inf).max().item() if errors.numel() else 0.0
            if difference > 0 and difference > share * wanted.double().nan_to_num(0, 0, 0).abs().max():
                raise ValueError(f"{problem} differs from the net's by {difference:.3g}")
            worst = max(worst, difference)
    return worst


@contextlib.contextmanager
def _exporting(suffix: str) -> Iterator[None]:
    """Torch's exporters talk of their own internals at length, so only the cause of a failure gets through."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # Those of ONNX Runtime have no narrower base.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ValueError(f"the net cannot be exported as {suffix}: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)


def _as_onnx(model: Model, program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    import onnxruntime

    # An ONNX graph has one value for each name.
    outputs = [name + "_output" * (name in (*model.inputs, *model.weights)) for name in model.outputs]
    exported = torch.onnx.export(program, input_names=list(model.inputs), output_names=outputs, verbose=False)
    assert exported is not None
    data = exported.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feeds = {name: x.numpy() for name, x in zip(model.inputs, inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feeds)]

    return data, run


def _as_pt2(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    program.example_inputs = None
    torch.export.save(program, buffer := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda inputs: found if isinstance(found := loaded(*inputs), tuple) else [found]


def exported(model: Model, suffix: str) -> tuple[bytes, float]:
    """A file's content, and how far what it computes lies from the net's outputs, at two sizes."""
    if suffix == ".onnx":
        for package in ("onnx", "onnxscript", "onnxruntime"):
            if importlib.util.find_spec(package) is None:
                raise ModuleNotFoundError(f"ONNX export needs {package}; install c2dropout's `onnx` extra")
        if (size := sum(each.nbytes for each in model.weights.values())) > _LARGEST_ONNX:
            raise ValueError(f"one ONNX file holds less than 2 GiB, and the weights take {size:,} bytes; write .pt2")
    module, free = convert(model)
    factors = {size: factor for factor, size in enumerate(sorted(set(free.values())), 2)}
    larger = {(name, axis): model.inputs[name].shape[axis] * factors[size] for (name, axis), size in free.items()}
    trials = [_trial(model, sizes) for sizes in ([{}, larger] if free else [{}])]
    # The exporter takes sizes that are equal by chance, or 1, for fixed. It never touches this memory.
    examples = [
        torch.empty([free.get((name, axis), size) for axis, size in enumerate(x.shape)], dtype=x.dtype, device=HOST)
        for name, x in model.inputs.items()
    ]
    shapes = [{axis: torch.export.Dim.AUTO for each, axis in free if each == name} for name in model.inputs]
    module.requires_grad_(suffix == ".pt2")
    with _exporting(suffix):
        program = torch.export.export(module, tuple(examples), dynamic_shapes=tuple(shapes))
        data, run = _as_onnx(model, program) if suffix == ".onnx" else _as_pt2(program)
        return data, _check(model, trials, run)


def write(model: Model, path: Path) -> float:
    """Writes the file that the suffix asks for, once it has passed the check. Returns the largest difference."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"the output's name must end in {' or '.join(SUFFIXES)}, got {path.name}")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"the output must be a file in a folder that exists, got {path}")
    with replacing(path) as file:
        data, difference = exported(model, path.suffix)
        file.write(data)
    return difference
