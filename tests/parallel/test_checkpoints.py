"""Saving and resuming the replicas of one process."""

import numpy as np
import pytest

from c2dropout import brew, core, data_parallel_model, model_helper, optimizer, workspace
from tests.parallel import models
from tests.parallel.models import fetch_parameters, masks, nothing
from tests.support import DEVICES


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("create_first", [False, True])
def test_resuming_equals_going_on(kind, create_first, tmp_path):
    options = dict(devices=[0] if kind == "cuda" else [0, 1], ratio=models.RATIO, norm=True)
    model = models.start(models.parallel(kind, **options))
    models.train(model, range(3))
    models.save(model, str(tmp_path / "saved"))
    models.train(model, range(3, 5))
    expected, expected_masks = models.parameters(model), masks(model)

    workspace.ResetWorkspace()
    model = models.parallel(kind, **options)
    workspace.RunNetOnce(model.param_init_net)
    models.feed(model, 0)
    if create_first:
        data_parallel_model.CreateNet(model)
    models.load(str(tmp_path / "saved"))  # Onto the CPU, wherever the model is.
    data_parallel_model.FinalizeAfterCheckpoint(model)
    if not create_first:
        data_parallel_model.CreateNet(model)
    models.train(model, range(3, 5))
    assert np.array_equal(masks(model), expected_masks)
    for found, each in zip(models.parameters(model), expected, strict=True):
        models.assert_alike(found, each, 0 if kind == "cpu" else 5e-4)  # A GPU adds repeated rows in any order.


def sgd_in_each_replica(model):
    """Its momentum blobs have the replica's scope twice."""
    sgd = optimizer.SgdOptimizer(0.1, momentum=0.9)
    for param in model.GetParams():
        sgd(model.net, model.param_init_net, param, model.param_to_grad[param])


def with_a_layer_named_after_a_blob(model, loss_scale):
    (loss,) = models.forward(model, loss_scale, models.RATIO)
    extra = brew.fc(model, "tanh", f"{core.ScopedName('tanh')}_fc", models.WIDTH, 2)
    return [loss, extra.Sqr().AveragedLoss([], "extra_loss")]


def with_the_optimizer_added_afterwards():
    model = models.parallel(devices=[0, 1], ratio=models.RATIO, param_update_builder_fun=nothing)
    models.add_optimizer(model)
    return model


def with_state_added_after_the_sync():
    def update(model):
        model.net.Add(["total", "fc1_b"], "total")
        model.net.WeightedSum(["fc1_b", "half", "total", "half"], "fc1_b")

    def fill(model):
        model.param_init_net.ConstantFill([], "total", shape=[models.WIDTH], value=1.0)
        model.param_init_net.ConstantFill([], "half", shape=[1], value=0.5)

    return models.parallel(devices=[0, 1], param_update_builder_fun=update, post_sync_builder_fun=fill)


def built_by(parallelize, forward, **options):
    model = model_helper.ModelHelper(name="train")
    parallelize(model, nothing, forward, devices=[1, 10], cpu_device=True, **options)
    return model


def plain_sgd(model):
    for param in model.GetParams():
        optimizer.SgdOptimizer(0.1)(model.net, model.param_init_net, param, model.param_to_grad[param])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.parallel(devices=[0, 1], param_update_builder_fun=sgd_in_each_replica),
        lambda: built_by(
            data_parallel_model.Parallelize, with_a_layer_named_after_a_blob, optimizer_builder_fun=models.add_optimizer
        ),
        with_the_optimizer_added_afterwards,
        with_state_added_after_the_sync,
        lambda: built_by(data_parallel_model.Parallelize_BMUF, models.forward, param_update_builder_fun=plain_sgd),
    ],
    ids=["scope twice in state", "scope twice in a parameter", "late optimizer", "post sync", "blocks"],
)
def test_every_replica_resumes_however_its_state_was_made(build, tmp_path):
    model = models.start(build())
    models.train(model, range(3))
    models.save(model, str(tmp_path / "saved"))
    models.train(model, range(3, 5))
    expected = fetch_parameters(model)

    workspace.ResetWorkspace()
    models.start(model)
    models.load(str(tmp_path / "saved"))
    data_parallel_model.FinalizeAfterCheckpoint(model)
    models.train(model, range(3, 5))
    models.assert_alike(fetch_parameters(model), expected)


def test_state_that_cannot_be_restored_is_refused():
    model = models.parallel(devices=[0, 1])
    with core.NameScope("cpu_1"):
        model.net.Add([model.param_init_net.ConstantFill([], "total", shape=[models.WIDTH]), "fc1_b"], "total")
    with pytest.raises(ValueError, match='"cpu_1/total" cannot be restored'):
        data_parallel_model.FinalizeAfterCheckpoint(models.start(model))


def test_a_checkpoint_serves_more_replicas_but_not_other_dropouts(tmp_path):
    path = str(tmp_path / "saved")
    model = models.start(models.parallel(seed=9, ratio=models.RATIO))
    models.train(model, range(2))
    models.save(model, path)
    workspace.ResetWorkspace()
    model = models.start(models.parallel(devices=[0, 1], seed=9, ratio=models.RATIO))
    models.load(path)
    data_parallel_model.FinalizeAfterCheckpoint(model)
    models.train(model, [2])
    assert workspace.FetchBlob("train_dropout_state")[:, :, 1].tolist() == [[24], [8]]
    models.assert_alike(*models.parameters(model))

    workspace.FeedBlob("train_dropout_state", np.zeros((2, 3, 2), np.int64))
    with pytest.raises(core.OperatorError, match=r"with 1 dropouts, got torch.int64 \[2, 3, 2\].*different names"):
        models.train(model, [3])


def test_a_step_that_fails_uses_up_no_masks():
    model = models.start(models.parallel(ratio=models.RATIO))
    models.train(model, [0])
    workspace.FeedBlob("cpu_0/label", np.zeros(1, np.int32))
    with pytest.raises(core.OperatorError, match="SoftmaxWithLoss"):
        data_parallel_model.RunNet(model, 1)
    models.train(model, [1])
    assert workspace.FetchBlob("train_dropout_state")[0, 0, 1] == 16


def test_set_dropout_state_outranks_the_blob():
    model = models.start(models.parallel(devices=[0, 1], ratio=models.RATIO))
    models.train(model, [0])
    state = workspace.get_dropout_state(model.net)
    models.train(model, [1])
    expected = masks(model)
    data_parallel_model.CreateNet(model, overwrite=True)
    workspace.set_dropout_state(model.net, state)
    models.train(model, [1])
    assert np.array_equal(masks(model), expected)


def test_finalizing_chosen_blobs_leaves_the_others():
    model = models.start(models.parallel(devices=[0, 1]))
    for name in ("fc1_b", "fc2_b"):
        workspace.FeedBlob(f"cpu_0/{name}", workspace.FetchBlob(f"cpu_0/{name}") + 1)
    data_parallel_model.FinalizeAfterCheckpoint(model, {"gpu_5/fc1_b"})
    assert (workspace.FetchBlob("cpu_1/fc1_b").min(), workspace.FetchBlob("cpu_1/fc2_b").max()) == (1, 0)
    with pytest.raises(RuntimeError, match='there is no blob "cpu_0/fc9_b"'):
        data_parallel_model.FinalizeAfterCheckpoint(model, ["cpu_0/fc9_b"])
