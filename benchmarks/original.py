"""Times the models of caffe2_models.py on the original Caffe2, and loads them for c2dropout."""

import importlib
import subprocess
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.timing import Options
from c2dropout import compat


def models() -> ModuleType:
    compat.install()
    return importlib.import_module("benchmarks.caffe2_models")


def time_original(model: str, options: Options) -> dict[str, float]:
    """The original's time as it comes, which is on one thread, and with flags that give it as many as we have."""
    if options.caffe2_python is None:
        return {}
    command = [options.caffe2_python, str(Path(__file__).with_name("caffe2_models.py")), model]
    threads = torch.get_num_threads()
    flags = [f"--caffe2_omp_num_threads={threads}", f"--caffe2_mkl_num_threads={threads}"]
    return {
        name: float(subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()[-1])
        for name, words in {"Caffe2": command, f"Caffe2, {threads} threads": command + flags}.items()
    }
