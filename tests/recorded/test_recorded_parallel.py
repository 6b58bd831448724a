"""data_parallel_model calls its builders, names its blobs and trains as it did on the original Caffe2."""

import importlib
import json
from pathlib import Path

import pytest

from c2dropout import compat
from tests.recorded.test_recorded import assert_matches

compat.install()
cases = importlib.import_module("tests.recorded.parallel_cases")
RECORDED = {
    line["case"]: line["result"]
    for line in map(json.loads, Path(__file__).with_name("parallel.jsonl").read_text().splitlines())
}


def test_every_case_is_recorded():
    assert cases.CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", cases.STRUCTURE)
def test_structure(name):
    assert json.loads(json.dumps(cases.CASES[name]())) == RECORDED[name]


@pytest.mark.parametrize("name", cases.NUMBERS)
def test_numbers(name):
    assert_matches(cases.CASES[name](), RECORDED[name], name)
