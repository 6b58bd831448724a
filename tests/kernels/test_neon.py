"""The NEON kernels, cross-compiled and run under qemu-user."""

import io
import os
import shutil
import struct
import subprocess

import pytest
import torch

from c2dropout.kernels import checks, rule_for
from tests.kernels.test_stream import MASK_VECTORS
from tests.spec import mask_stream
from tests.support import DTYPES, ROOT, assert_same_bits, reference_mask, reference_values

TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64", "cmake")


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")
    build = tmp_path_factory.mktemp("aarch64")
    options = ["C2DROPOUT_RUNNER=ON", "CMAKE_BUILD_TYPE=Release", "CMAKE_SYSTEM_NAME=Linux"]
    options += ["CMAKE_SYSTEM_PROCESSOR=aarch64", f"CMAKE_CXX_COMPILER={TOOLS[0]}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *(f"-D{option}" for option in options)], check=True)
    subprocess.run(["cmake", "--build", build, "-j", "2"], check=True)
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", build / "runner"]


def jobs():
    for vector in MASK_VECTORS:
        yield torch.randn(vector["n"]), vector["p"], vector["seed"], vector["offset"], vector["start"], 1
    for dtype in DTYPES:
        yield torch.randn(300_007).to(dtype), 0.3, 2**63 + 5, 2**40, 0, 3  # With several ties.
        yield torch.randn(1000).to(dtype), 0.1, 1, 8, 2**35 - 301, 1
    for dtype in DTYPES[:2]:
        yield torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(2), 0.001, 2, 0, 0, 2
    for p in (0.0, 1e-6, 1 - 1e-9, 1.0):
        yield torch.randn(2**18), p, 5, 0, 0, 2


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["neon", "baseline"])
def test_arm_equals_the_reference(runner, isa):
    request, expected = b"", []
    for x, p, seed, offset, start, threads in jobs():
        kept = reference_mask(x.shape, p, seed, offset, start)
        bits = mask_stream.packed(kept.numpy())
        for draw, form in [(1, "plain"), (0, "plain"), (0, "alpha")]:
            numbers = checks.DTYPES.index(x.dtype), len(x), draw, seed, offset // 4, start, threads
            request += struct.pack("<8QdQ2d", *numbers, *rule_for(p, form)) + x.view(torch.uint8).numpy().tobytes()
            request += b"" if draw else bits
            expected.append((reference_values(x, kept, p, form), bits))
    answers = io.BytesIO(subprocess.run([*runner, isa], input=request, capture_output=True, check=True).stdout)
    for y, bits in expected:
        assert_same_bits(torch.frombuffer(bytearray(answers.read(y.nbytes)), dtype=y.dtype), y)
        assert answers.read(len(bits)) == bits
