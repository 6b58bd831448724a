"""The NEON kernels, cross-compiled and run under qemu-user."""

import io
import os
import shutil
import struct
import subprocess

import pytest
import torch

from c2dropout.kernels import Key, checks, rule_for
from c2dropout.kernels.jobs import ACTIVATIONS
from c2dropout.kernels.shards import Runs, runs_for
from tests.fused_reference import assert_near, exact_fused, factors_for
from tests.kernels.test_shards import PARTS
from tests.kernels.test_stream import MASK_VECTORS
from tests.spec import mask_stream
from tests.support import DTYPES, ROOT, assert_same_bits, reference_mask, reference_values, shard_mask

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


def packed_job(x, rule, key, runs, threads, bits=None, activation=None):
    numbers = checks.DTYPES.index(x.dtype), ACTIVATIONS.index(activation), len(x), bits is None, key.seed
    numbers += key.offset // 4, runs.start, len(runs.leaps), threads, *rule, *sum(runs.leaps, ())
    header = struct.pack(f"<10QdQ2d{2 * len(runs.leaps)}Q", *numbers)
    return header + x.view(torch.uint8).numpy().tobytes() + (bits or b"")


def single_runs():
    for vector in MASK_VECTORS:
        yield torch.randn(vector["n"]), vector["p"], vector["seed"], vector["offset"], vector["start"], 1
    for dtype in DTYPES:
        yield torch.randn(300_007).to(dtype), 0.3, 2**63 + 5, 2**40, 0, 3  # With several ties.
        yield torch.randn(1000).to(dtype), 0.1, 1, 8, 2**35 - 301, 1
    for dtype in DTYPES[:2]:
        yield torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(2), 0.001, 2, 0, 0, 2
    for p in (0.0, 1e-6, 1 - 1e-9, 1.0):
        yield torch.randn(2**18), p, 5, 0, 0, 2


def jobs():
    for x, p, seed, offset, start, threads in single_runs():
        yield x, p, seed, offset, Runs(start), threads, reference_mask(x.shape, p, seed, offset, start)
    for shape, whole, start in PARTS.values():
        kept = shard_mask(shape, whole, start, 0.3, Key(5, 8)).flatten()
        yield torch.randn(len(kept)), 0.3, 5, 8, runs_for(shape, [*whole, *start]), 2, kept


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["neon", "baseline"])
def test_arm_equals_the_reference(runner, isa):
    request, expected = b"", []
    for x, p, seed, offset, runs, threads, kept in jobs():
        bits = mask_stream.packed(kept.numpy())
        for draw, form in [(1, "plain"), (0, "plain"), (0, "alpha")]:
            request += packed_job(x, rule_for(p, form), Key(seed, offset), runs, threads, None if draw else bits)
            expected.append((reference_values(x, kept, p, form), bits))
    answers = io.BytesIO(subprocess.run([*runner, isa], input=request, capture_output=True, check=True).stdout)
    for y, bits in expected:
        assert_same_bits(torch.frombuffer(bytearray(answers.read(y.nbytes)), dtype=y.dtype), y)
        assert answers.read(len(bits)) == bits


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_the_fused_kernel_on_neon(runner, activation):
    for dtype in DTYPES:
        x = torch.linspace(-9, 9, 1003).to(dtype)
        request = packed_job(x, rule_for(0.3), Key(4), Runs(), 1, activation=activation)
        answer = subprocess.run([*runner, "neon"], input=request, capture_output=True, check=True).stdout
        expected = exact_fused(x, None, None, activation, factors_for(x.shape, 0.3, Key(4)))
        assert_near(torch.frombuffer(bytearray(answer[: x.nbytes]), dtype=dtype), expected, dtype)
