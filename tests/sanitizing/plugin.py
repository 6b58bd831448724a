"""What pytest needs under a sanitizer: masks with no padding, shares of the tests, and what they launched."""

from pathlib import Path

import pytest
import torch

from c2dropout.kernels import backend_for
from c2dropout.kernels.mask import packing
from tests.sanitizing.forms import choices_in


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run every Nth test, from the Ith")
    parser.addoption("--launched", type=Path, metavar="FILE", help="list the forms of CUDA kernel that were launched")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first::step]


@pytest.fixture(autouse=True)
def no_padding(request, monkeypatch):
    """Only cuDNN needs whole words, and only nets on a GPU call it."""
    if "kernels" in request.path.parts or not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(packing, "padded_size", packing.packed_size)


def pytest_sessionfinish(session):
    if file := session.config.getoption("launched"):
        variants = backend_for(torch.device("cuda", 0)).launcher.loaded
        file.write_text("\n".join({choice for variant in variants for choice in choices_in(variant)}))
