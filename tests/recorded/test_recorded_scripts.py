"""The cases in script_cases.py give here what they gave on the original Caffe2."""

import importlib
import json
from pathlib import Path

import pytest

from c2dropout import compat, workspace
from tests.recorded.test_recorded import assert_matches

compat.install()
cases = importlib.import_module("tests.recorded.script_cases")
LINES = Path(__file__).with_name("scripts.jsonl").read_text().splitlines()
RECORDED = {line["case"]: line["result"] for line in map(json.loads, LINES)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, clean_slate):
    monkeypatch.chdir(tmp_path)
    workspace.ResetWorkspace(".")


def test_every_case_is_recorded():
    assert {*cases.NUMBERS, *cases.STRUCTURES} == RECORDED.keys()


@pytest.mark.parametrize("name", cases.STRUCTURES)
def test_structure(name):
    assert json.loads(json.dumps(cases.STRUCTURES[name]())) == RECORDED[name]


@pytest.mark.parametrize("name", cases.NUMBERS)
def test_numbers(device, name):
    assert_matches(cases.NUMBERS[name](), RECORDED[name], name)
