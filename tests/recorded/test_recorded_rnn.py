"""Recurrent models have the names, operators and results here that they had on the original Caffe2."""

import importlib
import json
from pathlib import Path

import pytest

from c2dropout import compat
from tests.recorded.test_recorded import assert_matches

compat.install()
cases = importlib.import_module("tests.recorded.rnn_cases")
RECORDED = {
    line["case"]: line["result"]
    for line in map(json.loads, Path(__file__).with_name("rnn.jsonl").read_text().splitlines())
}


def test_every_case_is_recorded():
    kinds = {"numbers": cases.MODELS, "structure": cases.LISTED, "saved": cases.SAVED}
    assert {f"{kind}/{name}" for kind, names in kinds.items() for name in names} == RECORDED.keys()


@pytest.mark.parametrize("name", cases.LISTED)
def test_structure(name):
    assert cases.structure(name) == RECORDED[f"structure/{name}"]


@pytest.mark.parametrize("name", cases.MODELS)
def test_names_outputs_and_gradients(device, name):
    actual, recorded = cases.numbers(name), RECORDED[f"numbers/{name}"]
    assert actual["parameters"] == recorded["parameters"]
    assert_matches(actual["blobs"], recorded["blobs"], name)


@pytest.mark.parametrize("name", cases.SAVED)
def test_training_nets_saved_by_caffe2(name):
    saved = RECORDED[f"saved/{name}"]
    assert_matches(cases.train_saved(saved), saved["trained"], name)
