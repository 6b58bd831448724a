"""The `c2dropout` command."""

import argparse
import os
import platform
import runpy
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

import c2dropout
from c2dropout import compat
from c2dropout.compat import _old_numpy


def _facts() -> Iterator[tuple[str, str]]:
    # Imported here, so that `c2dropout run` leaves it to the script to set up the environment before torch loads.
    import torch

    from c2dropout import kernels
    from c2dropout.core import registry
    from c2dropout.kernels.backends import cpu, cudnn
    from c2dropout.kernels.backends.cuda import cache, compiler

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


def _check(path: str) -> int:
    from c2dropout.core.passes.dropout_modes import INFERENCE_HINT
    from c2dropout.core.passes.survey import survey
    from c2dropout.proto import read_net

    try:
        net = read_net(path)
    except (OSError, ValueError) as error:
        print(f"c2dropout: {error}", file=sys.stderr)
        return 2
    found = survey(net)
    problems = [
        f"{labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}: {problem}"
        for problem, labels in found.problems.items()
    ]
    print(f'Net "{net.name}" has {len(net.op)} operators.')
    if found.training:
        print(f"It drops {found.training} as in training, so a Predictor refuses it; {INFERENCE_HINT}.")
    if found.switched:
        print(f"A Predictor refuses it unless its blobs turn off the dropout of {found.switched}.")
    for title, lines in (("Dropout", found.dropouts), ("Warnings", found.warnings), ("Not supported", problems)):
        print(f"{title}:" if lines else f"{title}: none", *lines, sep="\n  ")
    return 1 if problems else 0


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
    check = commands.add_parser(
        "check", help="list a net's dropout operators, and everything in it that is unsupported"
    )
    check.add_argument("net", help="a .pb or .pbtxt file")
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
    if options.command == "check":
        return _check(options.net)
    if options.command == "run":
        if not os.path.isfile(options.script):
            parser.error(f"there is no file {options.script}")
        _run(options.script, words[own:])
        return 0
    try:
        for name, value in _facts():
            print(f"{name:<16} {value}")
    except ValueError as error:
        print(f"c2dropout: {error}", file=sys.stderr)
        return 1
    return 0
