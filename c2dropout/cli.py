"""The `c2dropout` command."""

import argparse
import os
import platform
import re
import runpy
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import c2dropout
from c2dropout import compat
from c2dropout.compat import _old_numpy

if TYPE_CHECKING:
    import torch

    from c2dropout.core.passes.layers import Layer


def _facts() -> Iterator[tuple[str, str]]:
    # Imported here, so that `c2dropout run` leaves it to the script to set up the environment before torch loads.
    import torch

    from c2dropout import kernels
    from c2dropout.core import registry
    from c2dropout.kernels.backends import cpu, cudnn
    from c2dropout.kernels.backends.cuda.runtime import cache, compiler

    yield "c2dropout", c2dropout.__version__
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    yield from ((name, metadata.version(name)) for name in ("numpy", "protobuf"))
    yield "instruction set", f"{cpu.backend().name} (available: {', '.join(cpu.instruction_sets())})"
    yield "cpu", f"{torch.get_num_threads()} threads; engines: DEFAULT (CUDNN falls back to it)"
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        engines = f"DEFAULT ({kernels.backend_for(device).name}){', CUDNN' if cudnn.is_usable(device) else ''}"
        yield str(device), f"{torch.cuda.get_device_name(index)}; engines: {engines}"
    if not torch.cuda.device_count():
        yield "cuda", "no device"
    try:
        yield "NVRTC", f"{compiler.nvrtc_version()}; kernels are cached in {cache.directory()}"
    except compiler.UnavailableError:
        yield "NVRTC", "not installed"
    yield "cuDNN", str(torch.backends.cudnn.version() or "not installed")
    yield "forced engine", registry.forced_engine() or "none"


def _input(text: str) -> tuple[str, "torch.Tensor"]:
    """Reads NAME=SHAPE or NAME=SHAPE:TYPE as a name and a meta tensor."""
    import torch

    if not (found := re.fullmatch(r"(.+)=((?:\d+, ?)*\d*)(?::(\w+))?", text)):
        raise argparse.ArgumentTypeError(f"write NAME=SHAPE, as in data=1,3,224,224 or words=20,1:int32, got {text!r}")
    if not isinstance(dtype := getattr(torch, found[3] or "float32", None), torch.dtype):
        raise argparse.ArgumentTypeError(f"the type must be one of torch's, such as int32, got {found[3]!r}")
    try:
        return found[1], torch.empty([int(size) for size in re.findall(r"\d+", found[2])], dtype=dtype, device="meta")
    except (RuntimeError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"the shape in {text!r} is too large") from error


def _add_input_option(command: argparse.ArgumentParser) -> None:
    meaning = "an input's shape, as in data=1,3,224,224, with a suffix such as :int32 if it is not float32"
    command.add_argument("--input", type=_input, action="append", default=[], metavar="NAME=SHAPE", help=meaning)


def _print_sections(sections: Mapping[str, Sequence[str]]) -> None:
    for title, lines in sections.items():
        print(f"{title}:" if lines else f"{title}: none", *lines, sep="\n  ")


def _is_script(path: Path) -> bool:
    if path.suffix == ".py" or not path.is_file():
        return path.suffix == ".py"
    with path.open("rb") as file:
        return bool(re.match(rb"#!.*python", file.read(256)))


def _check_script(path: Path) -> int:
    from c2dropout.compat._check.uses import lacks_of

    lacks, unreadable, elsewhere = lacks_of(path)
    if elsewhere:
        print(f"Not read, since they are not in the script's folder: {', '.join(elsewhere)}")
    lines: dict[bool, list[str]] = {False: [], True: []}
    for lack in lacks:
        lines[lack.guarded].append(f"{lack.path}:{lack.line}: {lack.what}")
    others = {"Could not be checked": unreadable, "Not supported, but the script allows for that": lines[True]}
    _print_sections({**{title: each for title, each in others.items() if each}, "Not supported": lines[False]})
    return 1 if lines[False] else 2 if unreadable else 0


def _print_layers(layers: Sequence["Layer"], has_weights: bool) -> None:
    rows = [("#", "Operator", "Output", "Shape", "Parameters" * has_weights)]
    for position, (op, result, count, _) in enumerate(layers):
        shape = "" if not op.output else "?" if result is None else str(list(result.shape))
        rows.append(
            (str(position), str(op.type), "".join(map(str, op.output[:1])), shape, f"{count:,}" if count else "")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip())
    if has_weights:
        print(f"It has {sum(layer.parameters for layer in layers):,} parameters.")
    if any(row[3] == "?" for row in rows):
        print("Shapes follow from the weights in an init net, and from --input NAME=SHAPE.")


def _check_net(path: str, init_path: str | None, inputs: Mapping[str, "torch.Tensor"]) -> int:
    from c2dropout.core.building.definitions import free_blobs
    from c2dropout.core.errors import operator_label, suggestion
    from c2dropout.core.passes.dropout_modes import INFERENCE_HINT
    from c2dropout.core.passes.layers import layers
    from c2dropout.core.passes.survey import survey
    from c2dropout.proto import caffe2_pb2, read_net

    net, init_net = read_net(path), read_net(init_path) if init_path else caffe2_pb2.NetDef()
    for name in inputs.keys() - (free := {*free_blobs(net), *net.external_input}):
        raise ValueError(f'net "{net.name}" has no input "{name}"{suggestion(name, free)}')
    found = survey(net)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The survey has them.
        table = list(layers(net, init_net, inputs))
    for problem, labels in survey(init_net).problems.items():
        found.problems.setdefault(problem, []).extend(labels)
    for position, layer in enumerate(table):
        if layer.problem and layer.problem not in found.problems:
            found.warnings.append(f"{operator_label(layer.op.type, position, net.name)}: {layer.problem}")
    problems = [
        f"{labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}: {problem}"
        for problem, labels in found.problems.items()
    ]
    print(f'Net "{net.name}" has {len(net.op)} operators.')
    _print_layers(table, bool(init_path))
    if found.training:
        print(f"It drops {found.training} as in training, so a Predictor refuses it; {INFERENCE_HINT}.")
    if found.switched:
        print(f"A Predictor refuses it unless its blobs turn off the dropout of {found.switched}.")
    _print_sections({"Dropout": found.dropouts, "Warnings": found.warnings, "Not supported": problems})
    return 1 if problems else 0


def _check(options: argparse.Namespace) -> int:
    if not _is_script(Path(options.file)):
        return _check_net(options.file, options.init_net, dict(options.input))
    if options.init_net or options.input:
        raise ValueError("a script is checked alone, with no init net or --input")
    return _check_script(Path(options.file))


def _convert(options: argparse.Namespace) -> int:
    from c2dropout.conversion import files, model
    from c2dropout.proto import read_net

    nets = read_net(options.net), read_net(options.init_net) if options.init_net else None
    try:
        difference = files.write(model.read_model(*nets, dict(options.input), options.output_blob), options.output)
    except (ImportError, RuntimeError) as error:  # From an operator, or from torch's exporters.
        raise ValueError(error) from error
    print(f"Wrote {options.output}. On random inputs, it and the net differ by at most {difference:.2g}.")
    return 0


def _run(script: str, arguments: Sequence[str]) -> None:
    compat.install()
    _old_numpy.install()
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="c2dropout", description=c2dropout.__doc__)
    parser.add_argument("--version", action="version", version=c2dropout.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the instruction set, devices and engines")
    check = commands.add_parser("check", help="list all that is unsupported in a script or a net, and a net's layers")
    check.add_argument("file", help="a .py, .pb or .pbtxt file")
    check.add_argument("init_net", nargs="?", help="the net that makes a net's weights")
    _add_input_option(check)
    convert = commands.add_parser("convert", help="write a net as an ONNX or a torch.export file, after checking that")
    convert.add_argument("net", help="a .pb or .pbtxt file")
    convert.add_argument("init_net", nargs="?", help="the net that makes its weights")
    _add_input_option(convert)
    convert.add_argument("--output-blob", action="append", metavar="NAME", help="an output, in place of the net's own")
    convert.add_argument("-o", "--output", type=Path, required=True, help="the file to write: .onnx or .pt2")
    run = commands.add_parser("run", help="run a Caffe2 script unchanged")
    run.add_argument("script")
    run.add_argument("arguments", nargs="*", help="passed to the script as they are")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()

    # argparse would take a `--` or a `--help` that is meant for the script.
    words = list(sys.argv[1:] if argv is None else argv)
    own = 2 if words[:1] == ["run"] else len(words)
    options = parser.parse_args(words[:own])
    if options.command == "run":
        if not os.path.isfile(options.script):
            parser.error(f"there is no file {options.script}")
        _run(options.script, words[own:])
        return 0
    try:
        if options.command != "info":
            return {"check": _check, "convert": _convert}[options.command](options)
        for name, value in _facts():
            print(f"{name:<16} {value}")
    except (OSError, ValueError) as error:
        print(f"c2dropout: {error}", file=sys.stderr)
        return 1 if options.command == "info" else 2
    return 0
