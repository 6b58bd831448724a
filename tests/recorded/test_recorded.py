"""The cases give here what they gave on the original Caffe2."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from c2dropout import compat

compat.install()
CASES = importlib.import_module("tests.recorded.cases").CASES
importlib.import_module("tests.recorded.sequence_cases")
RECORDED = {
    line["case"]: line["result"]
    for line in map(json.loads, Path(__file__).with_name("caffe2.jsonl").read_text().splitlines())
}
NUMERIC = [name for name in CASES if name.startswith(("operator_", "policy_", "sgd_"))]


def assert_matches(actual, recorded, path):
    if isinstance(recorded, dict) and "data" in recorded:
        assert (actual["dtype"], actual["shape"]) == (recorded["dtype"], recorded["shape"]), path
        np.testing.assert_allclose(actual["data"], recorded["data"], rtol=1e-4, atol=2e-6, err_msg=path)
    elif isinstance(recorded, dict):
        assert actual.keys() == recorded.keys(), path
        for key in recorded:
            assert_matches(actual[key], recorded[key], f"{path}.{key}")
    else:
        assert isinstance(recorded, list), path
        for position, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_matches(*pair, f"{path}[{position}]")


def test_every_case_is_recorded():
    assert CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", [name for name in CASES if name not in NUMERIC])
def test_structure(name):
    assert json.loads(json.dumps(CASES[name]())) == RECORDED[name]


@pytest.mark.parametrize("name", NUMERIC)
def test_numbers(device, name):
    assert_matches(CASES[name](), RECORDED[name], name)
