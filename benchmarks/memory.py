"""How far training steps raise a process's peak resident memory, against eager torch and the original Caffe2."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import OURS, Comparison, Options

PASSES = {
    "none": "no memory pass",
    "gradients": "share_grad_blobs",
    "activations": "share_grad_blobs with activations",
    "release": "release_blobs_when_used",
}


def _growth(python: str, *arguments: str) -> float:
    """Each measurement has a process of its own, since a peak never falls."""
    command = [python, "-m", "benchmarks.caffe2_memory", *arguments]
    # Left to itself, glibc keeps freed tensors in its heap, and a peak can differ by a tenth or more from run to run.
    environment, root = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**20)}, Path(__file__).parent.parent
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=root, env=environment)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def run(options: Options) -> Iterator[Comparison]:
    eager = _growth(sys.executable, "torch")
    for name, description in PASSES.items():
        peaks = {OURS: _growth(sys.executable, OURS, name), "torch": eager}
        if options.caffe2_python:
            peaks["Caffe2"] = _growth(options.caffe2_python, "caffe2", name)
        yield Comparison(f"12 x (FC 256, Relu, Dropout) at batch 8,192, {description}", peaks, unit="MiB")
