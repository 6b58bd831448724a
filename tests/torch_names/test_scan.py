"""No private or undocumented name of torch is used outside c2dropout/_torch."""

import os
from pathlib import Path

import pytest

import c2dropout
from tests.torch_names import scanning as names
from tests.torch_names.test_meanings import UNDOCUMENTED

PACKAGE = Path(c2dropout.__file__).parent
FILES = [Path(folder, name) for folder, _, found in os.walk(PACKAGE, followlinks=True) for name in found]
PYTHON = {path: path.read_text() for path in FILES if path.suffix == ".py" and path.parent.name != "_torch"}
BINDING = {path: path.read_text() for path in FILES if path.parent.name == "binding"}
OWN = set().union(*map(names.defined_in, PYTHON.values()), (path.name.split(".")[0] for path in FILES))
LISTED = {name if name.startswith("torch.") else name.split(".")[1] for name in UNDOCUMENTED}


def unlisted_attributes(attributes):
    return names.private_attributes(attributes, OWN) | (names.undocumented_attributes(attributes - OWN) - LISTED)


def unlisted_in_python(source):
    paths = names.paths_in(source)
    attributes = names.attributes_in(source)
    return names.private_paths(paths) | (names.undocumented_paths(paths) - LISTED) | unlisted_attributes(attributes)


def unlisted_in_binding(source):
    return unlisted_attributes(names.attributes_in_binding(source))


@pytest.mark.parametrize(("sources", "unlisted_in"), [(PYTHON, unlisted_in_python), (BINDING, unlisted_in_binding)])
def test_none_is_used_elsewhere(sources, unlisted_in):
    if not sources:
        pytest.skip("an installed package has no C++ source")
    found = {str(path.relative_to(PACKAGE)): unlisted_in(source) for path, source in sources.items()}
    assert {path: each for path, each in found.items() if each} == {}, "put these in c2dropout/_torch, with tests"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch._foreach_add_(x, 1)", "torch._foreach_add_"),
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils import _pytree", "torch.utils._pytree"),
        ("import torch.distributed as dist; dist._coalescing_manager()", "torch.distributed._coalescing_manager"),
        ("importlib.import_module('torch._inductor')", "torch._inductor"),
        ("torch.ops.aten.silu_backward(x, x)", "torch.ops.aten.silu_backward"),
        ("from torch import ops; ops.mkl.anything", "torch.ops.mkl.anything"),
        ("torch.native_dropout(x, 0.5, True)", "torch.native_dropout"),
        ("f(x)._is_view()", "_is_view"),
        ("getattr(x, '_cdata')", "_cdata"),
        ("x.clamp_max(1)", "clamp_max"),
    ],
)
def test_each_way_to_reach_one_is_noticed(source, expected):
    assert expected in unlisted_in_python(source)


def test_the_binding_is_read_too():
    assert unlisted_in_binding('C2D_GET(x, _cdata) C2D_CALL(x, numel) module.attr("_C") // "_base"') == {"_cdata", "_C"}
