"""Several devices in one process, and what Parallelize refuses."""

import itertools

import numpy as np
import pytest
import torch

from c2dropout import PerformanceWarning, brew, core, data_parallel_model, model_helper, optimizer, workspace
from c2dropout.core import registry
from c2dropout.core.passes.survey import survey
from c2dropout.proto import caffe2_pb2
from tests.parallel import models
from tests.parallel.models import masks, nothing
from tests.spec import mask_stream
from tests.support import DEVICES, assert_independent, reference_mask


@pytest.mark.parametrize(
    ("kind", "devices"),
    [("cpu", [0]), ("cpu", [0, 1]), ("cpu", [4, 1, 10]), pytest.param("cuda", [0], marks=pytest.mark.cuda)],
)
def test_training_equals_one_model_on_the_joined_batch(kind, devices):
    model = models.start(models.parallel(kind, devices))
    models.train(model, range(5))
    assert model.GetDevices() == devices
    assert workspace.fetch_tensor(models.prefixes(model)[0] + "fc1_w").device.type == kind
    found = models.parameters(model)
    expected = models.on_the_joined_batch(len(devices), 5)
    for each in found:
        models.assert_alike(each, expected, 2e-5 if kind == "cpu" else 5e-4)


def test_a_net_for_three_gpus_keeps_each_operator_with_its_blobs_and_trains_when_moved_to_the_cpu():
    model = models.parallel("cuda", [0, 1, 2])
    nets = [model.param_init_net.Proto(), model.net.Proto()]
    places = {}
    for op in (op for net in nets for op in net.op):
        schema, option = registry.entry(op.type).schema, op.device_option
        here = option.device_id if option.device_type == caffe2_pb2.CUDA else "cpu"
        for position, name in enumerate(op.input):
            if position not in schema.any_device and position not in schema.opaque:
                assert places.get(name, here) == here, op
        places.update(dict.fromkeys(op.output, here))
        option.device_type = caffe2_pb2.CPU
    assert {places[f"gpu_{number}/fc1_w"] for number in range(3)} == {0, 1, 2}

    model._device_type = caffe2_pb2.CPU
    models.train(models.start(model), range(3))
    found = models.parameters(model)
    models.assert_alike(found[2], models.on_the_joined_batch(3, 3), 2e-5)


@pytest.mark.parametrize("kind", DEVICES)
def test_a_replicas_masks_follow_the_stream_on_our_own_engine(kind):
    devices = [0] if kind == "cuda" else [3, 1]
    model = models.start(models.parallel(kind, devices, seed=9, ratio=models.RATIO))
    for step in range(3):
        models.train(model, [step])
        for replica, mask in enumerate(masks(model)):
            seed = mask_stream.operator_seed(9, "_drop_mask", 0, replica)
            assert np.array_equal(mask, reference_mask(mask.shape, models.RATIO, seed, 8 * step))
    assert {use.engine for use in workspace.engines_used(model.net) if "Dropout" in use.operator} == {"DEFAULT"}


@pytest.mark.parametrize("seed", [None, 3])
def test_a_forward_only_model_needs_no_other_process_and_its_replicas_differ(seed, monkeypatch):
    def forward(model, loss_scale):
        assert loss_scale == 1 / 4
        noise = model.net.GaussianFill([], "noise", shape=[4000])
        brew.dropout(model, noise, "drop", ratio=0.5, is_test=True, always=True)

    drawn, noises = [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        workspace.ResetWorkspace()
        torch.manual_seed(0)
        model = model_helper.ModelHelper(name="test", init_params=False)
        with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU, random_seed=seed)):
            data_parallel_model.Parallelize_CPU(model, nothing, forward, devices=[0, 1])
        data_parallel_model.RunInitNet(model)
        data_parallel_model.RunNet(model, 1)
        drawn += list(masks(model))
        noises += [noise[0] for noise in models.fetch_each(model, "noise")]
    for first, second in itertools.combinations(drawn, 2):
        assert_independent(first, second, 0.5)
    if seed is not None:
        assert len(set(noises)) == 4
        assert np.array_equal(drawn[3], reference_mask([4000], 0.5, mask_stream.operator_seed(3, "_drop_mask", 0, 3)))


def test_parameters_with_one_gradient_blob_and_optimizers_with_mutexes():
    def forward(model, loss_scale):
        for name in "ab":
            model.AddParameter(model.param_init_net.ConstantFill([], name, shape=[2], value=0.0))
        return [model.net.SumElements(model.net.Sum(model.GetParams(), "total"), "loss")]

    def update(model):
        sgd = optimizer.SgdOptimizer(1.0)
        for param in model.GetParams():
            sgd(model.net, model.param_init_net, param, model.param_to_grad[param])

    model = model_helper.ModelHelper(name="twins")
    data_parallel_model.Parallelize_CPU(model, nothing, forward, update, devices=[0, 1, 2])
    data_parallel_model.OptimizeGradientMemory(model, {}, set(), False)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 1)
    assert np.array(models.fetch_each(model, "a") + models.fetch_each(model, "b")).tolist() == [[-3, -3]] * 6
    assert "cpu_0/optimizer_iteration" in data_parallel_model.GetCheckpointParams(model)
    assert len(data_parallel_model.GetLearningRateBlobNames(model)) == 3


def test_shared_model_keeps_the_other_replicas_fit_for_a_test_model():
    model = models.start(models.parallel(devices=[0, 1], shared_model=True))
    models.train(model, range(3))
    found = models.parameters(model)
    assert not workspace.HasBlob("cpu_1/fc1_w_first_moment")
    models.assert_alike(found[1], models.on_the_joined_batch(2, 3), 2e-5)


def test_shared_model_gives_all_replicas_what_the_first_is_fed():
    model = models.start(models.parallel(devices=[0, 1], shared_model=True))
    for name in ("fc2_w", "fc2_b"):
        workspace.FeedBlob(f"cpu_0/{name}", 0 * workspace.FetchBlob(f"cpu_0/{name}"))
    models.train(model, [0])
    np.testing.assert_allclose(models.fetch_each(model, "prob"), 1 / 5, rtol=1e-6)


def test_fusing_in_a_transformer_keeps_each_replicas_masks():
    def forward(model, loss_scale):
        dropped = brew.dropout(model, model.net.Relu("x", "relu"), "drop", is_test=False, use_cudnn=False)
        return [model.net.SumElements(dropped, "loss")]

    found = []
    for transformer in (None, lambda model: core.fuse_dropout(model.net)):
        model = models.seeded(model_helper.ModelHelper(), 4)
        options = dict(devices=[0, 1], pre_grad_net_transformer_fun=transformer)
        data_parallel_model.Parallelize_CPU(model, nothing, forward, nothing, **options)
        for prefix in models.prefixes(model):
            workspace.FeedBlob(prefix + "x", np.ones(100, np.float32))
        data_parallel_model.RunInitNet(model)
        data_parallel_model.RunNet(model, 2)
        found.append(models.fetch_each(model, "drop"))
    assert "FusedDropout" in [op.type for op in model.net.Proto().op]
    assert np.array_equal(*found)


def test_checking_and_fusing_know_that_a_replica_does_not_use_cudnn():
    def forward(model, loss_scale):
        brew.dropout(model, model.net.Relu("x", "relu"), "drop", is_test=False)

    model = model_helper.ModelHelper()
    data_parallel_model.Parallelize_GPU(model, nothing, forward, devices=[0, 1])
    assert model.net.Proto().op[1].engine == "CUDNN"
    assert [line.split(", on ")[1] for line in survey(model.net.Proto()).dropouts] == ["cuda: engine DEFAULT"] * 2
    core.fuse_dropout(model.net)
    assert [op.type for op in model.net.Proto().op] == ["FusedDropout"] * 2


def test_a_predictor_that_always_drops_needs_no_other_process():
    def forward(model, loss_scale):
        dropped = brew.dropout(model, model.net.Relu("x", "relu"), "drop", is_test=True, always=True)
        return [model.net.SumElements(dropped, "loss")]

    model, rendezvous = model_helper.ModelHelper(), dict(shard_id=0, num_shards=2)
    data_parallel_model.Parallelize_CPU(model, nothing, forward, nothing, rendezvous=rendezvous)
    net, others = data_parallel_model.ExtractPredictorNet(model, ["x"], ["loss"], None)
    assert ([op.type for op in net.Proto().op], others) == (["Relu", "Dropout", "SumElements"], [])
    workspace.FeedBlob("x", np.ones(100, np.float32))
    workspace.RunNetOnce(net)


def test_shapes_are_inferred_through_the_sums_without_other_processes():
    model = models.parallel(rendezvous=dict(shard_id=0, num_shards=2), param_update_builder_fun=nothing, ratio=0.5)
    given = {"cpu_0/rows": [8], "cpu_0/label": [8]}
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], given)
    assert (shapes["cpu_0/fc1_w_grad"], shapes["cpu_0/embedded_grad"]) == ([models.WIDTH, 6], [8, 6])


def test_the_last_sum_starts_before_the_first_layers_input_gradient():
    kinds = [op.type for op in models.parallel(rendezvous=dict(shard_id=0, num_shards=2)).net.Proto().op]
    position = kinds.index("_FCInputGradient")
    assert "_StartSum" not in kinds[position:]
    assert "_FinishSums" in kinds[position:]


@pytest.mark.cuda
def test_a_cuda_graph_is_declined_aloud():
    model = models.start(models.parallel("cuda", ratio=models.RATIO))
    with pytest.warns(PerformanceWarning, match="data-parallel net"):
        workspace.CreateNet(model.net, overwrite=True, cuda_graph=True)


def test_under_torchrun_each_process_has_one_device(monkeypatch):
    for name, value in dict(RANK="5", WORLD_SIZE="8", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4").items():
        monkeypatch.setenv(name, value)
    assert models.prefixes(models.parallel("cuda", None)) == ["gpu_1/"]
    assert models.prefixes(models.parallel("cpu", None)) == ["cpu_0/"]
    with pytest.raises(core.OperatorError, match="start them with torchrun"):
        models.start(models.parallel())
    apart = models.start(models.parallel(rendezvous=dict(shard_id=0, num_shards=1)))
    models.train(apart, [0])
    assert workspace.FetchBlob("cpu_0/loss") == workspace.FetchBlob("cpu_0/mean_loss")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(devices=[]), "one or more different device numbers"),
        (dict(devices=[0, 0]), "one or more different device numbers"),
        (dict(devices=2), "one or more different device numbers"),
        (dict(devices=["cpu"]), "one or more different device numbers"),
        (dict(param_update_builder_fun=nothing, optimizer_builder_fun=nothing), "not both"),
        (dict(post_sync_builder_fun=3), "post_sync_builder_fun must be a function"),
        (dict(ideep=True), "IDEEP"),
        (dict(device="cuda", shared_model=True), "needs cpu_device"),
        (
            dict(device="cuda", devices=[0, 1], norm=True, combine_spatial_bn=True),
            "combine_spatial_bn is not supported",
        ),
        (dict(rendezvous="store"), "must be a dict"),
        (dict(rendezvous=dict(num_shards=2)), "shard_id"),
        (dict(rendezvous=dict(shard_id=2, num_shards=2)), "got 2 of 2"),
        (dict(barrier_net_timeout_sec=0), "positive number of seconds"),
        (dict(pre_grad_net_transformer_fun=lambda model: model.params.pop(), devices=[0, 1]), "the same model"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.parallel(**options)


def test_misuse():
    def build(forward, model=None):
        data_parallel_model.Parallelize_CPU(model or model_helper.ModelHelper(), nothing, forward, nothing, devices=[0])

    with pytest.raises(TypeError, match="must return a list of the loss blobs, got None"):
        build(lambda model, scale: None)
    with pytest.raises(ValueError, match='writes the loss "cpu_0/los"; did you mean cpu_0/loss'):
        build(lambda model, scale: models.forward(model, scale) and ["los"])
    with core.NameScope("outer"), pytest.raises(ValueError, match='outside "outer/"'):
        build(models.forward)
    with pytest.raises(ValueError, match="is not data-parallel"):
        data_parallel_model.RunInitNet(model_helper.ModelHelper())
    with pytest.raises(ValueError, match="is not data-parallel"):
        model_helper.ModelHelper().GetDevices()
    model = models.parallel()
    with pytest.raises(ValueError, match="Parallelize already"):
        build(models.forward, model)
    with pytest.raises(ValueError, match="has no warm-up"):
        data_parallel_model.RunWarmup(model)
    with pytest.raises(ValueError, match="without a device's scope"):
        data_parallel_model.AddBlobSync(model, ["cpu_0/loss"])
    with pytest.raises(core.OperatorError, match='"store" must be a blob that FileStoreHandlerCreate'):
        models.start(models.parallel(rendezvous=dict(kv_handler="store", shard_id=0, num_shards=2)))
