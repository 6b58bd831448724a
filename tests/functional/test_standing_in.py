"""Changing the import is enough: every way to reach a name of torch.nn works through c2dropout.nn."""

import importlib
import pkgutil
import re

import pytest
import torch

from c2dropout import functional as F
from c2dropout import nn
from tests.support import run_python

PAIRS = {"c2dropout.nn": torch.nn, "c2dropout.functional": torch.nn.functional}
SUBMODULES = [each.name for each in pkgutil.iter_modules(torch.nn.__path__) if not each.name.startswith("_")]


def starred(module_name):
    exec(f"from {module_name} import *", names := {})
    return {name: value for name, value in names.items() if not name.startswith("_")}


@pytest.mark.parametrize("name", PAIRS)
def test_a_star_import_gives_all_of_torchs_names_and_our_dropouts(name):
    ours, theirs = starred(name), starred(PAIRS[name].__name__)
    assert theirs.keys() <= ours.keys() <= set(dir(importlib.import_module(name)))
    replaced = {key for key, value in theirs.items() if ours[key] is not value} - {"functional"}
    assert replaced == {key for key in theirs if "dropout" in key.lower() or key == "scaled_dot_product_attention"}
    assert {ours[key].__module__ for key in replaced} == {name}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*sorted(set(SUBMODULES) - {"functional"}), "utils.rnn", "modules.transformer"])
def test_a_submodule_is_torchs_own(name):
    assert importlib.import_module(f"c2dropout.nn.{name}") is importlib.import_module(f"torch.nn.{name}")


def test_functional_is_ours():
    assert nn.functional is F is importlib.import_module("c2dropout.nn.functional")


def test_importing_a_submodule_first_leaves_torch_as_it_was():
    program = """
from c2dropout.nn.utils.weight_norm import WeightNorm
from c2dropout.nn.attention.bias import causal_upper_left
import inspect, torch.nn.attention.bias
assert inspect.isfunction(torch.nn.utils.weight_norm)
print(WeightNorm.__module__, causal_upper_left is torch.nn.attention.bias.causal_upper_left)
"""
    assert run_python("-c", program).stdout.split() == ["torch.nn.utils.weight_norm", "True"]


def test_a_name_that_neither_has():
    with pytest.raises(AttributeError, match="has an attribute 'Dropuot'"):
        nn.Dropuot  # noqa: B018
    with pytest.raises(ModuleNotFoundError, match=r"c2dropout\.nn\.utlis"):
        importlib.import_module("c2dropout.nn.utlis")


@pytest.mark.slow
def test_a_type_checker_sees_both_kinds_of_name(tmp_path):
    pytest.importorskip("mypy")
    expected = {
        "nn.Linear(1, 1)": "torch.nn.modules.linear.Linear",
        "nn.Dropout(axes=1)": "c2dropout.nn.plain.Dropout",
        "F.relu(x)": "torch._tensor.Tensor",
        "nn.functional.dropout(x, axes=1)": "torch._tensor.Tensor",
        "pad_sequence([x])": "torch._tensor.Tensor",
    }
    lines = [
        "import torch",
        "from c2dropout import functional as F, nn",
        "from c2dropout.nn.utils.rnn import pad_sequence",
        "x = torch.ones(1)",
        *(f"reveal_type({each})" for each in expected),
    ]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    report = run_python("-m", "mypy", "--strict", program, cwd=tmp_path).stdout
    assert re.findall(r'Revealed type is "(.*)"', report) == list(expected.values())
