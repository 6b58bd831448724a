"""The cases in utility_cases.py give here what they gave on the original Caffe2."""

import importlib
import json
from pathlib import Path

import pytest

from c2dropout import compat
from tests.recorded.test_recorded import assert_matches

compat.install()
cases = importlib.import_module("tests.recorded.utility_cases")
RECORDED = {
    line["case"]: line["result"]
    for line in map(json.loads, Path(__file__).with_name("utility.jsonl").read_text().splitlines())
}


@pytest.mark.parametrize("name", cases.NUMBERS)
def test_numbers(device, name):
    assert_matches(cases.NUMBERS[name](), RECORDED[f"numbers/{name}"], name)


@pytest.mark.parametrize("name", cases.STRUCTURES)
def test_structure(name):
    assert json.loads(json.dumps(cases.STRUCTURES[name]())) == RECORDED[f"structure/{name}"]
