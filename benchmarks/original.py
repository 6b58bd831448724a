"""The models of caffe2_models.py, on c2dropout and on the original Caffe2."""

import contextlib
import functools
import importlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import Options, Work
from c2dropout import compat, core, workspace
from c2dropout.proto import caffe2_pb2


def device_option(device: torch.device) -> caffe2_pb2.DeviceOption:
    return core.DeviceOption(caffe2_pb2.CUDA if device.type == "cuda" else caffe2_pb2.CPU)


def ours(model: str, device: torch.device, *arguments: object, **options: object) -> Work:
    """Builds the model on c2dropout, and returns a run of its net."""
    compat.install()
    build = getattr(importlib.import_module("benchmarks.caffe2_models"), model)
    with core.DeviceScope(device_option(device)):
        return functools.partial(workspace.RunNet, build(*arguments, **options))


@contextlib.contextmanager
def _worker(command: list[str], steps: int) -> Iterator[Work]:
    pipe, root = subprocess.PIPE, Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, cwd=root) as process:

        def step() -> None:
            assert process.stdin and process.stdout
            process.stdin.write(bytes([steps]))
            if not process.stdout.read(1):
                raise RuntimeError(f"the original Caffe2 failed; run {' '.join(command)} to see why")

        step()
        yield step


@contextlib.contextmanager
def entrants(model: str, options: Options, *arguments: object, steps: int = 1) -> Iterator[dict[str, Work]]:
    """Steps of the original as it comes, which is on one thread, and with flags that give it as many as we have.

    A call takes `steps` of them, so that the pipe to its process counts for less.
    """
    threads = torch.get_num_threads()
    flags = [f"--caffe2_omp_num_threads={threads}", f"--caffe2_mkl_num_threads={threads}"]
    if options.caffe2_python is None or options.device.type != "cpu":
        yield {}
        return
    command = [options.caffe2_python, "-m", "benchmarks.caffe2_models", json.dumps([model, *arguments])]
    with _worker(command, steps) as plain, _worker(command + flags, steps) as threaded:
        yield {"Caffe2": plain, f"Caffe2, {threads} threads": threaded}
