"""A small model with an embedding, and data for any replica at any step."""

import numpy as np

from c2dropout import brew, core, data_parallel_model, model_helper, optimizer, workspace
from c2dropout.initializers import Initializer

BATCH, WIDTH, RATIO = 8, 48, 0.25


def forward(model, loss_scale, ratio=0.0, norm=False, width=WIDTH):
    table = model.create_param("table", [11, 6], Initializer("GaussianFill"))
    hidden = brew.fc(model, model.net.Gather([table, "rows"], "embedded"), "fc1", 6, width)
    if norm:
        hidden = brew.spatial_bn(model, hidden, "bn", width, is_test=False)
    hidden = brew.tanh(model, hidden, "tanh")
    if ratio:
        hidden = brew.dropout(model, hidden, "drop", ratio=ratio, is_test=False)
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, hidden, "fc2", width, 5), "label"], ["prob", "mean_loss"])
    return [model.Scale(loss, "loss", scale=loss_scale)]


def add_optimizer(model):
    optimizer.add_weight_decay(model, 0.01)
    return optimizer.build_adam(model, 0.01, epsilon=1e-3, sparse_dedup_aggregator="sum", policy="exp", gamma=0.9)


def batch(replica, step):
    random = np.random.default_rng([replica, step])
    return {"rows": random.integers(11, size=BATCH, dtype=np.int32), "label": random.integers(5, size=BATCH, dtype="i")}


def seeded(model, seed):
    model.param_init_net.Proto().device_option.random_seed = 1
    if seed is not None:
        model.net.Proto().device_option.random_seed = seed
    return model


def parallel(device="cpu", devices=(0,), seed=None, ratio=0.0, norm=False, width=WIDTH, **options):
    model = seeded(model_helper.ModelHelper(name="train"), seed)
    options.setdefault("optimizer_builder_fun", None if "param_update_builder_fun" in options else add_optimizer)
    data_parallel_model.Parallelize(
        model,
        lambda model: None,
        lambda model, scale: forward(model, scale, ratio, norm, width),
        devices=devices,
        cpu_device=device == "cpu",
        **options,
    )
    return model


def prefixes(model):
    return [f"{model._device_prefix}_{number}/" for number in model._devices]


def feed(model, step, rank=0):
    for position, (number, prefix) in enumerate(zip(model._devices, prefixes(model), strict=True)):
        for name, value in batch(rank * len(model._devices) + position, step).items():
            workspace.FeedBlob(prefix + name, value, core.DeviceOption(model._device_type, number))


def start(model):
    feed(model, 0)
    data_parallel_model.RunInitNet(model)
    return model


def train(model, steps, rank=0):
    for step in steps:
        feed(model, step, rank)
        data_parallel_model.RunNet(model, 1)


def fetch_each(model, name):
    return [workspace.FetchBlob(prefix + name) for prefix in prefixes(model)]


def parameters(model):
    """For each replica, its parameters by their unscoped names."""
    first = prefixes(model)[0]
    names = [str(blob).removeprefix(first) for blob in model.GetAllParams(first)]
    return [{name: workspace.FetchBlob(prefix + name) for name in names} for prefix in prefixes(model)]


def on_the_joined_batch(replicas, steps, width=WIDTH):
    """The parameters of an ordinary model that has trained on all replicas' data at once."""
    workspace.ResetWorkspace()
    model = seeded(model_helper.ModelHelper(name="plain"), None)
    model.AddGradientOperators(forward(model, 1.0, width=width))
    add_optimizer(model)
    workspace.RunNetOnce(model.param_init_net)
    for step in range(steps):
        for name in ("rows", "label"):
            workspace.FeedBlob(name, np.concatenate([batch(replica, step)[name] for replica in range(replicas)]))
        workspace.RunNetOnce(model.net)
    return {str(blob): workspace.FetchBlob(blob) for blob in model.params}


def save(model, path):
    blobs = data_parallel_model.GetCheckpointParams(model)
    workspace.RunOperatorOnce(core.CreateOperator("Save", blobs, [], db=path, db_type="minidb", absolute_path=True))


def load(path):
    file = dict(db=path, db_type="minidb", absolute_path=True)
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], load_all=True, **file))


def assert_alike(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def nothing(model):
    pass


def fetch_parameters(model):
    return {str(param): workspace.FetchBlob(param) for param in model.params}


def masks(model):
    return np.stack(fetch_each(model, "_drop_mask"))
