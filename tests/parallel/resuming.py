"""A model with every kind of state that replicas can have, and the documented way to save and load it."""

import numpy as np
import torch

from c2dropout import brew, core, data_parallel_model, model_helper, rnn_cell, workspace

PARTS = ("dropout", "noise", "memory", "norm", "twisters", "made-up names", "late noise", "python", "alias")


def remember(inputs, outputs):
    inputs[0].data[...] += inputs[1].data


def build(parts, devices=(0, 1), blockwise=False, seed=3, name="train", layer="fc", **options):
    def forward(model, loss_scale):
        hidden = brew.fc(model, "x", layer, 4, 6)
        if "noise" in parts:
            noise = model.net.GaussianFill(hidden, f"{layer}_noise").Add(model.net.UniformFill(hidden, f"{layer}_more"))
            hidden = model.net.Add([hidden, model.net.StopGradient(noise, noise)], f"{layer}_noisy")
        if "late noise" in parts:
            hidden = model.net.Add([hidden, "offset"], "shifted", broadcast=1)
        if "norm" in parts:
            hidden = brew.spatial_bn(model, model.net.ExpandDims(hidden, "images", dims=[2]), "bn", 6, is_test=False)
        if "dropout" in parts:
            hidden = brew.dropout(model, hidden, f"{layer}_drop", is_test=False)
        if "twisters" in parts:
            steps = model.net.ExpandDims("x", "steps", dims=[1])
            lstm = rnn_cell.LSTMCell(4, 4, 0.0, False, name="lstm")
            output, _ = rnn_cell.DropoutCell(lstm, 0.5, is_test=False, name="cell").apply_over_sequence(model, steps)
            hidden = model.net.Mul([hidden, output.SumElements([], "total")], "scaled", broadcast=1)
        if {"memory", "python", "alias"}.intersection(parts):
            memory = model.param_init_net.ConstantFill([], "memory", shape=[1], value=1.0)
            seen = model.net.SumElements("x", "seen")
            if "python" in parts:
                model.net.Python(remember)([memory, seen], [])
            else:
                target = model.net.Alias(memory, "view") if "alias" in parts else memory
                model.net.Add([target, seen], target, broadcast=1)
            hidden = model.net.Mul([hidden, model.net.StopGradient(memory, "kept")], "weighted", broadcast=1)
        return [model.net.Scale(hidden.Tanh([], "tanh").AveragedLoss([], "mean"), "loss", scale=loss_scale)]

    def update(model):
        rate = model.param_init_net.ConstantFill([], "rate", shape=[1], value=0.1)
        for param in model.GetParams():
            name = 1 if "made-up names" in parts else param + "_momentum"
            grad, velocity = model.param_to_grad[param], model.param_init_net.ConstantFill(param, name, value=0.0)
            model.net.MomentumSGDUpdate([grad, velocity, rate, param], [grad, velocity, param], momentum=0.9)

    if "late noise" in parts:
        options["post_sync_builder_fun"] = lambda model: model.param_init_net.GaussianFill([], "offset", shape=[6])
    if "norm" in parts and not blockwise:
        options["broadcast_computed_params"] = False
    model = model_helper.ModelHelper(name=name)
    parallelize = data_parallel_model.Parallelize_CPU_BMUF if blockwise else data_parallel_model.Parallelize_CPU
    with core.DeviceScope(core.DeviceOption(0, random_seed=seed)):
        parallelize(model, lambda _: None, forward, update, devices=list(devices), **options)
    return model


def feed(model, turn, rank=0):
    """Replicas have batches of different sizes."""
    for position, number in enumerate(model.GetDevices()):
        replica = rank * len(model.GetDevices()) + position
        workspace.FeedBlob(f"cpu_{number}/x", np.random.default_rng([replica, turn]).random((3 + replica, 4), "f"))


def start(model, torch_seed=0):
    torch.manual_seed(torch_seed)
    feed(model, 0)
    data_parallel_model.RunInitNet(model)
    return model


def train(model, turns, rank=0, steps=2):
    for turn in turns:
        feed(model, turn, rank)
        data_parallel_model.RunNet(model, steps)


def save(blobs, path):
    file = dict(db=str(path), db_type="minidb", absolute_path=True)
    workspace.RunOperatorOnce(core.CreateOperator("Save", sorted(map(str, blobs)), [], **file))


def resume(model, path, rank=0, load_all=False):
    blobs = [] if load_all else sorted(map(str, data_parallel_model.GetCheckpointParams(model)))
    file = dict(db=str(path), db_type="minidb", absolute_path=True, load_all=load_all)
    if rank == 0:
        workspace.RunOperatorOnce(core.CreateOperator("Load", [], blobs, **file))
    data_parallel_model.FinalizeAfterCheckpoint(model)


def results(model, names=("loss", "fc_w", "bn_rm")):
    scoped = (f"cpu_{number}/{name}" for number in model.GetDevices() for name in names)
    return {name: workspace.FetchBlob(name).tolist() for name in scoped if workspace.HasBlob(name)}


def going_on_and_resuming(make, path, rank=0):
    """The results of an uninterrupted run, and of one that stops half-way."""
    workspace.ResetWorkspace()
    train(model := start(make()), range(2), rank)
    if rank == 0:
        save(data_parallel_model.GetCheckpointParams(model), path)
    train(model, range(2, 4), rank)
    expected = results(model)
    workspace.ResetWorkspace()
    resume(start(model, torch_seed=1), path, rank)
    train(model, range(2, 4), rank)
    return expected, results(model)
