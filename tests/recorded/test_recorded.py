"""The cases give here what they gave on the original Caffe2."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from c2dropout import compat, workspace

compat.install()
cases = importlib.import_module("tests.recorded.all_cases")
SUITES = cases.SUITES


def read(suite):
    lines = Path(__file__).with_name(f"{suite}.jsonl").read_text().splitlines()
    return {line["case"]: line["result"] for line in map(json.loads, lines)}


RECORDED = {suite: read(suite) for suite in SUITES}
NUMERIC = [name for name in SUITES["caffe2"] if name.startswith(("operator_", "policy_", "sgd_"))]
HALF = [name for name in SUITES["optimizers"] if name.startswith("half_")]


def each(**names_by_suite):
    pairs = [(suite, name) for suite, names in names_by_suite.items() for name in names]
    return pytest.mark.parametrize(("suite", "name"), pairs)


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


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, clean_slate):
    monkeypatch.chdir(tmp_path)
    workspace.ResetWorkspace(".")


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_is_recorded(suite):
    assert SUITES[suite].keys() == RECORDED[suite].keys()


@each(
    caffe2=[name for name in SUITES["caffe2"] if name not in NUMERIC],
    parallel=cases.parallel_cases.STRUCTURE,
    **{suite: module.STRUCTURES for suite, module in cases.PLAIN.items()},
    utility=[f"structure/{name}" for name in cases.utility_cases.STRUCTURES],
)
def test_structure(suite, name):
    assert json.loads(json.dumps(SUITES[suite][name]())) == RECORDED[suite][name]


@each(layers=cases.layer_cases.STRUCTURES, rnn=[f"structure/{name}" for name in cases.rnn_cases.LISTED])
def test_listings(suite, name):
    """A net's name ends in a number that depends on how many of that name the process has made."""
    actual, recorded = (json.dumps(each, sort_keys=True) for each in (SUITES[suite][name](), RECORDED[suite][name]))
    assert re.sub(r"layers_\d+_", "layers_", actual) == re.sub(r"layers_\d+_", "layers_", recorded)


@each(
    caffe2=NUMERIC,
    optimizers=[name for name in SUITES["optimizers"] if name not in HALF],
    **{suite: module.NUMBERS for suite, module in cases.PLAIN.items()},
    utility=[f"numbers/{name}" for name in cases.utility_cases.NUMBERS],
)
def test_numbers(device, suite, name):
    assert_matches(SUITES[suite][name](), RECORDED[suite][name], name)


@pytest.mark.parametrize("name", cases.layer_cases.NUMBERS)
def test_numbers_of_layers(device, name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(SUITES["layers"][name](), RECORDED["layers"][name], name)


@pytest.mark.parametrize("name", cases.layer_cases.NUMBERS)
def test_inferred_shapes_of_layers(name):
    build, feeds = cases.layer_cases.OPERATORS[name]
    expected = {blob: result["shape"] for blob, result in RECORDED["layers"][name].items()}
    known = {"slope": expected["y"], **{blob: list(value.shape) for blob, value in feeds.items()}}
    shapes, _ = workspace.InferShapesAndTypes([build()[0]], known)
    assert {blob: shapes.get(blob) for blob in expected} == expected


@pytest.mark.parametrize("name", cases.parallel_cases.NUMBERS)
def test_numbers_of_replicas(name):
    assert_matches(SUITES["parallel"][name](), RECORDED["parallel"][name], name)


@pytest.mark.parametrize("name", HALF)
def test_float16_training(device, name):
    """A last bit in float32 can turn a rounding to float16 the other way, so the tolerance is float16's."""
    actual, recorded = SUITES["optimizers"][name](), RECORDED["optimizers"][name]
    assert actual.keys() == recorded.keys()
    for blob, expected in recorded.items():
        assert (actual[blob]["dtype"], actual[blob]["shape"]) == (expected["dtype"], expected["shape"]), blob
        np.testing.assert_allclose(actual[blob]["data"], expected["data"], rtol=2e-3, atol=5e-4, err_msg=blob)


@pytest.mark.parametrize("name", cases.rnn_cases.MODELS)
def test_recurrent_names_outputs_and_gradients(device, name):
    actual, recorded = cases.rnn_cases.numbers(name), RECORDED["rnn"][f"numbers/{name}"]
    assert actual["parameters"] == recorded["parameters"]
    assert_matches(actual["blobs"], recorded["blobs"], name)


@pytest.mark.parametrize("name", cases.rnn_cases.SAVED)
def test_recurrent_training_nets_saved_by_caffe2(name):
    saved = RECORDED["rnn"][f"saved/{name}"]
    assert_matches(cases.rnn_cases.train_saved(saved), saved["trained"], name)
