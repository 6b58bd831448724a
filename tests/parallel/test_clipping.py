"""An optimizer takes the same steps on any number of replicas, given the same batch."""

import numpy as np
import pytest

from c2dropout import brew, core, data_parallel_model, model_helper, optimizer, workspace
from c2dropout.initializers import Initializer
from tests.parallel.launching import launch

LIMIT = 0.05
ROWS = np.int32([0, 4, 1, 1, 3, 0, 2, 4, 4, 1, 0, 3])
PARAMETERS = ["cpu_0/table", "cpu_0/fc_w", "cpu_0/fc_b", "shared"]


def given(*shape):
    return {"values": np.sin(np.arange(np.prod(shape), dtype=np.float32) + 1)}


def update(model):
    optimizer.build_sgd(model, 1.0, momentum=0.5, max_gradient_norm=LIMIT)


def built(devices, build=data_parallel_model.Parallelize_CPU, **settings):
    """A model with a sparse, a dense and a shared gradient."""
    model = model_helper.ModelHelper(name="clipped")
    shared = model.create_param("shared", [2], Initializer("GivenTensorFill", **given(2)))

    def forward(model, loss_scale):
        table = model.create_param("table", [5, 3], Initializer("GivenTensorFill", **given(5, 3)))
        hidden = brew.fc(model, model.Gather([table, "rows"]), "fc", 3, 2, ("GivenTensorFill", given(2, 3)))
        return [model.Scale(model.Mul([hidden, shared], broadcast=1).Sqr().AveragedLoss(), "loss", scale=loss_scale)]

    build(model, lambda model: None, forward, devices=range(devices), **settings)
    return model


def trained(model, batches):
    for device, rows in enumerate(batches):
        workspace.FeedBlob(f"cpu_{device}/rows", rows)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 3)
    return np.concatenate([workspace.FetchBlob(name).ravel() for name in PARAMETERS])


@pytest.fixture
def on_one_device():
    result = trained(built(1, optimizer_builder_fun=update), [ROWS])
    assert workspace.FetchBlob("norm_clipped_grad_update/global_norm") > 2 * LIMIT
    workspace.ResetWorkspace()
    return result


@pytest.mark.parametrize("shared_model", [False, True])
@pytest.mark.parametrize("role", ["optimizer_builder_fun", "param_update_builder_fun"])
@pytest.mark.parametrize("devices", [2, 3])
def test_devices_take_the_steps_of_one(on_one_device, devices, role, shared_model):
    model = built(devices, shared_model=shared_model, **{role: update})
    np.testing.assert_allclose(trained(model, np.split(ROWS, devices)), on_one_device, atol=1e-6)
    assert np.array_equal(*workspace.FetchBlobs(["cpu_0/fc_w", f"cpu_{devices - 1}/fc_w"]))


def on_a_rank(rank):
    model = built(2, optimizer_builder_fun=update, rendezvous=rank.rendezvous())
    return trained(model, np.split(np.split(ROWS, rank.count)[rank.index], 2))


def test_processes_take_the_steps_of_one_device(on_one_device, tmp_path):
    np.testing.assert_allclose(launch(on_a_rank, 2, tmp_path), [on_one_device] * 2, atol=1e-6)


@pytest.mark.parametrize("devices", [1, 3])
def test_each_blockwise_replica_takes_one_step_of_the_limit(devices):
    def forward(model, loss_scale):
        param = model.create_param("w", [4], Initializer("ConstantFill"))
        return [model.Scale(model.SumElements(param), "loss", scale=loss_scale)]

    model = model_helper.ModelHelper(name="blockwise")
    data_parallel_model.Parallelize_CPU_BMUF(
        model,
        lambda model: None,
        forward,
        lambda model: optimizer.build_sgd(model, 1.0, max_gradient_norm=LIMIT),
        devices=range(devices),
    )
    data_parallel_model.RunInitNet(model)
    workspace.RunNet(model.net)
    norms = [np.linalg.norm(workspace.FetchBlob(f"cpu_{device}/w")) for device in range(devices)]
    np.testing.assert_allclose(norms, LIMIT, rtol=1e-6)


def test_a_listed_parameter_is_updated_in_every_replica():
    model = built(2, optimizer_builder_fun=lambda model: optimizer.build_adagrad(model, 0.1, ["cpu_0/fc_b"]))
    trained(model, np.split(ROWS, 2))
    assert np.array_equal(*workspace.FetchBlobs(["cpu_0/fc_b", "cpu_1/fc_b"]))
    assert workspace.FetchBlob("cpu_1/fc_b").all()
    assert np.array_equal(workspace.FetchBlob("shared"), given(2)["values"])


def test_a_run_with_an_optimizer_for_each_replica_resumes(tmp_path):
    def save_or_load(kind, inputs, outputs):
        place = {"db": str(tmp_path / "db"), "db_type": "minidb", "absolute_path": True}
        workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **place))

    model = built(2, param_update_builder_fun=update)
    trained(model, np.split(ROWS, 2))
    save_or_load("Save", blobs := data_parallel_model.GetCheckpointParams(model), [])
    data_parallel_model.RunNet(model, 2)
    expected = workspace.FetchBlobs(["cpu_1/fc_w", "shared"])
    workspace.RunNetOnce(model.param_init_net)
    save_or_load("Load", [], blobs)
    data_parallel_model.FinalizeAfterCheckpoint(model)
    data_parallel_model.RunNet(model, 2)
    np.testing.assert_equal(workspace.FetchBlobs(["cpu_1/fc_w", "shared"]), expected)


@pytest.mark.parametrize("role", ["optimizer_builder_fun", "param_update_builder_fun"])
def test_on_several_gpus_each_operator_is_with_its_blobs(role):
    def forward(model, loss_scale):
        return [brew.fc(model, "x", "fc", 2, 2).AveragedLoss()]

    def update_with_decay(model):
        optimizer.build_sgd(model, 1.0, weight_decay=0.1, max_gradient_norm=LIMIT)

    model, places = model_helper.ModelHelper(), {}
    data_parallel_model.Parallelize_GPU(model, lambda model: None, forward, devices=[0, 1], **{role: update_with_decay})
    for op in (*model.InitProto().op, *model.Proto().op):
        schema, option = core.registry.entry(op.type).schema, op.device_option
        here = option.device_id if core.IsGPUDeviceType(option.device_type) else "cpu"
        for position, name in enumerate(op.input):
            assert position in (*schema.any_device, *schema.opaque) or places.get(name, here) == here, op
        places.update(dict.fromkeys(op.output, "cpu" if schema.writes_to_host else here))
    assert [places[f"gpu_{number}/fc_w"] for number in range(2)] == [0, 1]


@pytest.mark.parametrize("devices", [1, 3])
def test_weight_decay_in_a_replica_reaches_nested_and_shared_weights(devices):
    def weight(model, name):
        return model.create_param(name, [1], Initializer("ConstantFill", value=2.0), tags="WEIGHT")

    def forward(model, loss_scale):
        with core.NameScope("block"):
            nested = weight(model, "w")
        total = model.Sum([model.Copy(each) for each in (weight(model, "w"), nested, shared)])
        return [model.Scale(total.SumElements(), "loss", scale=loss_scale)]

    def decay(model):
        brew.add_weight_decay(model, 0.25)
        optimizer.build_sgd(model, 1.0)

    shared = weight(model := model_helper.ModelHelper(name="decayed"), "shared")
    data_parallel_model.Parallelize_CPU(model, lambda model: None, forward, decay, devices=range(devices))
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 1)
    assert len(model.weights) == 1 + 2 * devices
    np.testing.assert_allclose(workspace.FetchBlobs(model.weights), 0.5, atol=1e-6)
