"""If a later torch drops a private name, nets and eager dropout still work, and the feature that needed it says so."""

import json

import pytest
import torch

from c2dropout._torch.missing import NAMES
from tests.support import ROOT, run_python

NOT_MISSED = {"torch.autograd.profiler._is_profiler_enabled", "torch.autograd.Function._backward_cls"}
"""Their features work as well without them."""


@pytest.mark.slow
def test_each_name_in_turn():
    names = {name: feature for name, feature in NAMES.items() if "mkl" not in name or torch.backends.mkl.is_available()}
    printed = run_python("-m", "tests.torch_names.hiding", json.dumps(names), cwd=ROOT, timeout=600).stdout
    outcomes = dict(map(json.loads, printed.splitlines()))
    assert outcomes.keys() == names.keys()
    for name, said in outcomes.items():
        assert not said.startswith("BROKEN"), f"without {name}: {said}"
        assert said == "" if name in NOT_MISSED else f"has no {name}, which c2dropout needs for" in said, (name, said)
