"""The memory options of data-parallel models change no parameter, mask, loss or kept blob."""

import numpy as np
import pytest
import torch

from c2dropout import data_parallel_model, model_helper, workspace
from tests.parallel import models
from tests.parallel.launching import launch
from tests.parallel.test_processes import _plain_sgd

KEPT = ["tanh_grad", "embedded"]
OPTIONS = {
    "none": {},
    "sharing": {"optimize_gradient_memory": True},
    "freeing": {"dynamic_memory_management": True},
    "both": {"optimize_gradient_memory": True, "dynamic_memory_management": True},
    "activations": {},
}


def trained(model, rank=0):
    """The results of three steps, and the number of blobs that then hold an array."""
    torch.manual_seed(5)
    models.train(models.start(model), range(3), rank)
    values = workspace.FetchBlobs(workspace.Blobs())
    results = models.parameters(model), models.fetch_each(model, "loss")
    return results, sum(isinstance(each, np.ndarray) for each in values)


def with_each_option(rank):
    found = {}
    for name, options in OPTIONS.items():
        workspace.ResetWorkspace()
        rendezvous = rank and rank.rendezvous()
        model = models.parallel("cpu", [0, 1], 7, 0.25, True, blobs_to_keep=KEPT, rendezvous=rendezvous, **options)
        if name == "activations":
            shapes = {"rows": [models.BATCH], "label": [models.BATCH]}
            data_parallel_model.OptimizeGradientMemory(model, shapes, KEPT, recycle_activations=True)
        results, count = trained(model, rank.index if rank else 0)
        found[name] = (results, models.masks(model), [models.fetch_each(model, each) for each in KEPT]), count
    return found


def assert_same_with_fewer_blobs(found):
    expected, usual = found.pop("none")
    for name, (results, count) in found.items():
        np.testing.assert_equal(results, expected, err_msg=name)
        assert count < usual, name


def test_on_two_devices():
    assert_same_with_fewer_blobs(with_each_option(None))


def test_in_two_processes(tmp_path):
    for found in launch(with_each_option, 2, tmp_path):
        assert_same_with_fewer_blobs(found)


def test_blockwise():
    found = {}
    for name in ("none", "sharing"):
        workspace.ResetWorkspace()
        model = models.seeded(model_helper.ModelHelper(name="blocks"), None)
        arguments = model, models.nothing, models.forward, _plain_sgd
        data_parallel_model.Parallelize_CPU_BMUF(*arguments, devices=[0, 1], **OPTIONS[name])
        found[name] = trained(model)
    assert_same_with_fewer_blobs(found)


@pytest.mark.parametrize("name", ["sharing", "freeing"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_predictor_net_can_still_be_extracted(name, trains):
    update = {} if trains else {"optimizer_builder_fun": None}
    model = models.parallel(**update, **OPTIONS[name])
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("rows", models.batch(0, 0)["rows"])
    workspace.RunNetOnce(data_parallel_model.ExtractPredictorNet(model, ["rows"], ["fc2"], None)[0])
    assert workspace.FetchBlob("fc2").shape == (models.BATCH, 5)
