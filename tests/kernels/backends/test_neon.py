"""The kernels for 64-bit Arm, cross-compiled and run under qemu-user."""

import itertools
import os
import shutil
import subprocess

import pytest
import torch

from c2dropout.kernels import Key, layers, plans
from c2dropout.kernels.backends.jobs import ACTIVATIONS
from c2dropout.kernels.layers import elementwise
from tests.fused_reference import TYPE_PAIRS
from tests.kernels import test_layouts, test_shards
from tests.kernels.backends import test_cpu_attention
from tests.kernels.backends.emulated import EmulatedBackend
from tests.kernels.conftest import Subject
from tests.kernels.layers import test_elementwise, test_momentum, test_products, test_recurrent
from tests.kernels.mask.test_stream import MASK_VECTORS
from tests.kernels.test_fused import check_fused, check_norm
from tests.strategies import View
from tests.support import DTYPES, ROOT

pytestmark = pytest.mark.slow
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


@pytest.fixture(params=["neon", "baseline"])
def subject(request, runner, restore_threads):
    torch.set_num_threads(2)
    with subprocess.Popen([*runner, request.param], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        made = Subject("baseline")
        made.backend = EmulatedBackend(request.param, process)
        yield made
    assert process.returncode == 0


def single_runs():
    for vector in MASK_VECTORS:
        yield torch.randn(vector["n"]), vector["p"], Key(vector["seed"], vector["offset"]), vector["start"]
    for dtype in DTYPES:
        yield torch.randn(300_007).to(dtype), 0.3, Key(2**63 + 5, 2**40), 0  # With several ties.
        yield torch.randn(1000).to(dtype), 0.1, Key(1, 8), 2**35 - 301
    for dtype in DTYPES[:2]:
        yield torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(2), 0.001, Key(2), 0
    for p in (0.0, 1e-6, 1 - 1e-9, 1.0):
        yield torch.randn(2**18), p, Key(5), 0


@pytest.mark.parametrize("form", ["plain", "alpha"])
def test_contiguous_tensors(subject, form):
    for x, p, key, start in single_runs():
        test_layouts.check(subject, x, p, key, form=form, start=start)


def test_parts(subject):
    for shape, whole, start in test_shards.PARTS.values():
        test_shards.check(subject, subject.random(shape), whole, start, 0.3, Key(5, 8))


def test_other_layouts(subject):
    for (shape, order, axes), dtype in itertools.product(test_layouts.COMMON.values(), DTYPES):
        x = View(shape, order, (1,) * len(shape), 0, 0).random(dtype, subject.device)
        test_layouts.check(subject, x, 0.4, Key(8, 16), axes)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_fused_form(subject, activation):
    for types in TYPE_PAIRS:
        check_fused(subject, (5, 264), types, activation, True, True, 0.3, Key(4), saves_bits=False)
        check_fused(subject, (1, 1003), types, activation, False, False, 0.3, Key(4))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_the_norm(subject, kind):
    for types, (rows, width) in itertools.product(TYPE_PAIRS, [(5, 3), (7, 64), (40, 1003)]):
        check_norm(subject, rows, width, types, kind, 0.3, Key(4))
        check_norm(subject, rows, width, types, kind, None, Key(4), (False, False, False))


def test_attention(subject):
    for case in test_cpu_attention.SAMPLES:
        test_cpu_attention.check(subject.backend, case)


@pytest.fixture
def emulated_layers(subject, monkeypatch):
    def bind(*arguments):
        def call(key=None, time_step=0):
            subject.backend.time_step = time_step
            bound(key, time_step)
            subject.backend.time_step = 0

        bound = real(*arguments)
        return call

    real = plans.bind
    monkeypatch.setattr(plans, "bind", bind)
    monkeypatch.setattr(layers, "backend_for", lambda device: subject.backend)


@pytest.mark.parametrize("kind", test_recurrent.KINDS)
def test_recurrent_layers(emulated_layers, kind):
    test_recurrent.check_layer(kind, (4, 11, 37), True, kind == "tanh", True, "cpu")


def test_the_other_kernels_of_layers(emulated_layers):
    for layout in test_products.LAYOUTS:
        test_products.check_small(23, 131, 45, layout, layout, True)
    test_momentum.check_update("cpu", 1001, True, True, True)
    for name in elementwise.FUNCTIONS:
        test_elementwise.check_function(name, 23)
    test_elementwise.check_loss(3, 37)
