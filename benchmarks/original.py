"""The models of caffe2_models.py, on c2dropout and on the original Caffe2."""

import contextlib
import importlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.timing import Options, Work
from c2dropout import compat


def models() -> ModuleType:
    compat.install()
    return importlib.import_module("benchmarks.caffe2_models")


@contextlib.contextmanager
def _worker(command: list[str]) -> Iterator[Work]:
    pipe, root = subprocess.PIPE, Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, cwd=root) as process:

        def step() -> None:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            if not process.stdout.read(1):
                raise RuntimeError(f"the original Caffe2 failed; run {' '.join(command)} to see why")

        step()
        yield step


@contextlib.contextmanager
def entrants(model: str, options: Options) -> Iterator[dict[str, Work]]:
    """Steps of the original as it comes, which is on one thread, and with flags that give it as many as we have."""
    threads = torch.get_num_threads()
    flags = [f"--caffe2_omp_num_threads={threads}", f"--caffe2_mkl_num_threads={threads}"]
    if options.caffe2_python is None:
        yield {}
        return
    command = [options.caffe2_python, "-m", "benchmarks.caffe2_models", model]
    with _worker(command) as plain, _worker(command + flags) as threaded:
        yield {"Caffe2": plain, f"Caffe2, {threads} threads": threaded}
