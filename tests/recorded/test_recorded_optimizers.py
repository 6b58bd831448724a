"""Optimizers have the state and give the results here that they did on the original Caffe2."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from c2dropout import compat
from tests.recorded.test_recorded import assert_matches

compat.install()
CASES = importlib.import_module("tests.recorded.optimizer_cases").CASES
RECORDED = {
    line["case"]: line["result"]
    for line in map(json.loads, Path(__file__).with_name("optimizers.jsonl").read_text().splitlines())
}
HALF = [name for name in CASES if name.startswith("half_")]


def test_every_case_is_recorded():
    assert CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", [name for name in CASES if name not in HALF])
def test_numbers(device, name):
    assert_matches(CASES[name](), RECORDED[name], name)


@pytest.mark.parametrize("name", HALF)
def test_float16_training(device, name):
    """A last bit in float32 can turn a rounding to float16 the other way, so the tolerance is float16's."""
    actual, recorded = CASES[name](), RECORDED[name]
    assert actual.keys() == recorded.keys()
    for blob, expected in recorded.items():
        assert (actual[blob]["dtype"], actual[blob]["shape"]) == (expected["dtype"], expected["shape"]), blob
        np.testing.assert_allclose(actual[blob]["data"], expected["data"], rtol=2e-3, atol=5e-4, err_msg=blob)
