"""Forms of the CUDA kernels that otherwise need a huge tensor or a CUDA graph, at sizes that a sanitizer can run."""

import itertools

import pytest
import torch

from c2dropout import kernels
from c2dropout.functional.keys import to_tensor
from c2dropout.kernels import Key
from c2dropout.kernels.backends.cuda.dropout import strided
from c2dropout.kernels.backends.jobs import ACTIVATIONS
from c2dropout.kernels.mask.key import DeviceKey
from tests.fused_reference import TYPE_PAIRS
from tests.kernels import test_layouts, test_shards
from tests.kernels.conftest import Subject
from tests.kernels.test_fused import check_fused, check_norm
from tests.strategies import View

pytestmark = [pytest.mark.cuda, pytest.mark.sanitize]
KEY = Key(2**63 + 9, 16)


@pytest.fixture
def subject(monkeypatch):
    """Its kernels read keys and ratios from the GPU's memory, as those of a graph do."""

    def run_with_key_on_device(x, rule, key, *rest):
        return run(x, rule, key and DeviceKey(to_tensor(key, x.device)), *rest)

    made, run = Subject("cuda"), kernels.run
    monkeypatch.setattr(made.backend, "uploads", made.device, raising=False)
    monkeypatch.setattr(kernels, "run", run_with_key_on_device)
    return made


@pytest.mark.parametrize("offset", [0, 1])
def test_the_flat_kernel(subject, offset):
    for form in ("plain", "alpha"):
        test_layouts.check(subject, subject.random(5003)[offset:], 0.4, KEY, form=form)


@pytest.mark.parametrize("name", test_layouts.COMMON)
def test_layouts_with_64_bit_indices(subject, monkeypatch, name):
    shape, order, axes = test_layouts.COMMON[name]
    monkeypatch.setattr(strided, "_SMALL", 0)
    x = View(shape, order, (1,) * len(shape), 0, 0).random(torch.float16, subject.device)
    test_layouts.check(subject, x, 0.4, KEY, axes, "alpha")


@pytest.mark.parametrize("shape", [(24, 40), (21, 40)])
def test_an_input_whose_elements_are_gathered(subject, shape):
    x = subject.random((*shape, 2), torch.float64)[..., 0]
    for each in (x, x.t()):
        test_layouts.check(subject, each, 0.4, KEY)


@pytest.mark.parametrize("name", ["whole blocks", "long and ragged", "nearly long"])
@pytest.mark.parametrize("transposed", [False, True])
def test_parts(subject, name, transposed):
    shape, whole, start = test_shards.PARTS[name]
    x = subject.random(shape[::-1]).t() if transposed else subject.random(shape)
    test_shards.check(subject, x, whole, start, 0.3, KEY)


@pytest.mark.parametrize(("activation", "types"), [*zip(ACTIVATIONS, itertools.cycle(TYPE_PAIRS))], ids=str)
def test_the_fused_form(subject, activation, types):
    check_fused(subject, (5, 264), types, activation, True, True, 0.3, KEY, saves_bits=False)
    check_fused(subject, (5, 255), types, activation, True, False, 0.3, KEY)
    check_fused(subject, (5, 20), types, activation, False, False, None, KEY, saves_bits=False)


@pytest.mark.parametrize(("width", "types"), [*zip([3, 64, 255, 1000, 4097, 16_393], TYPE_PAIRS, strict=True)], ids=str)
def test_the_norm(subject, width, types):
    """A row belongs to one thread, part of a warp, several warps, or a block whose registers cannot hold it."""
    check_norm(subject, 7, width, types, "layer", 0.3, KEY)
    check_norm(subject, 7, width, types, "rms", None, KEY, (False, False, False))
