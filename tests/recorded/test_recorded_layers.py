"""The image layers give here what they gave on the original Caffe2."""

import importlib
import json
from pathlib import Path

import pytest
import torch

from c2dropout import compat, workspace
from tests.recorded.test_recorded import assert_matches

compat.install()
cases = importlib.import_module("tests.recorded.layer_cases")
LINES = Path(__file__).with_name("layers.jsonl").read_text().splitlines()
RECORDED = {line["case"]: line["result"] for line in map(json.loads, LINES)}


def test_every_case_is_recorded():
    assert {*cases.NUMBERS, *cases.STRUCTURES} == RECORDED.keys()


@pytest.mark.parametrize("name", cases.STRUCTURES)
def test_structure(name):
    assert cases.STRUCTURES[name]() == RECORDED[name]


@pytest.mark.parametrize("name", cases.NUMBERS)
def test_numbers(device, name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(cases.NUMBERS[name](), RECORDED[name], name)


@pytest.mark.parametrize("name", cases.NUMBERS)
def test_inferred_shapes(name):
    build, feeds = cases.OPERATORS[name]
    expected = {blob: result["shape"] for blob, result in RECORDED[name].items()}
    known = {"slope": expected["y"], **{blob: list(value.shape) for blob, value in feeds.items()}}
    shapes, _ = workspace.InferShapesAndTypes([build()[0]], known)
    assert {blob: shapes.get(blob) for blob in expected} == expected
