"""Writes what users store into a folder of frozen/: `python -m tests.files.freeze RELEASE`.

test_frozen.py opens every folder. Add one when a format changes. A file that is there is never written again. Use the
oldest supported torch, since torch reads its older files and not its newer ones. A saved reader holds the absolute path
of its file, so run this in a checkout whose path says nothing of your machine.
"""

import functools
import os
import shutil
import sys
from pathlib import Path

import torch

from c2dropout import brew, core, data_parallel_model, model_helper, optimizer, rnn_cell, workspace
from c2dropout.initializers import Initializer
from c2dropout.predictor import mobile_exporter, predictor_exporter
from tests.files import freeze_torch
from tests.files.support import RECORDED, cases, run, save

FROZEN = Path(__file__).with_name("frozen")
TENSORS = {
    "bfloat16": torch.tensor([[1.5, -(2.0**100)]], dtype=torch.bfloat16),
    "uint32": torch.tensor([0, 2**32 - 1], dtype=torch.uint32),
    "uint64": torch.tensor([1, 2**64 - 1], dtype=torch.uint64),
}
SIZE, RATIO, SEED, RUNS = 100, 0.25, 11, 3
LAYERS = ("first", "second", "third")
ALONE = dict(shard_id=0, num_shards=1)


def created_net(seed):
    net = core.Net("frozen")
    for engine in ("DEFAULT", "MT19937"):
        net.Dropout("x", [f"y_{engine}", engine], ratio=RATIO, is_test=0, engine=engine, random_seed=seed)
    workspace.FeedBlob("x", torch.ones(SIZE))
    workspace.CreateNet(net)
    return net


def replicated_model(seed):
    def forward(model, loss_scale):
        hidden = model.net.ConstantFill([], "x", shape=[SIZE], value=1.0)
        for name in LAYERS:
            hidden = brew.dropout(model, hidden, name, ratio=RATIO, is_test=False)
        return [model.net.SumElements(hidden, "loss")]

    model = model_helper.ModelHelper(name="replicated")
    model.net.Proto().device_option.random_seed = seed
    data_parallel_model.Parallelize_CPU(
        model, lambda _: None, forward, lambda _: None, devices=[0, 1], rendezvous=ALONE
    )
    data_parallel_model.RunInitNet(model)
    return model


def freeze_replicas():
    data_parallel_model.RunNet(model := replicated_model(SEED), RUNS)
    save(data_parallel_model.GetCheckpointParams(model), "replicas.minidb")


def freeze_blobs():
    shutil.copy(RECORDED / "examples.minidb", ".")
    run("CreateDB", [], "reader", db="examples.minidb", db_type="minidb", num_shards=2, shard_id=1)
    run("TensorProtosDBInput", "reader", ["image", "label"], batch_size=1)
    for name, tensor in TENSORS.items():
        workspace.feed_tensor(name, tensor)
    save(["reader", *TENSORS], "blobs.minidb")
    os.remove("examples.minidb")


def freeze_dropout_state():
    workspace.RunNet(net := created_net(SEED), RUNS)
    torch.save(workspace.get_dropout_state(net), "dropout_state.pt")


def net_with_noise(seed):
    net = core.Net("noisy")
    net.Proto().device_option.random_seed = seed
    net.Dropout(net.UniformFill([], "noise", shape=[SIZE]), ["y", "mask"], ratio=RATIO, is_test=0)
    workspace.CreateNet(net)
    return net


def freeze_state_with_fills():
    """It is version 2. What the next run gives is stored beside it."""
    workspace.RunNet(net := net_with_noise(SEED), RUNS)
    state = workspace.get_dropout_state(net)
    workspace.RunNet(net)
    torch.save((state, workspace.fetch_tensor("y")), "state_with_fills.pt")


def every_form(model, loss_scale):
    """The operators and arguments that Caffe2 lacks."""
    x, settings = model.param_init_net.GaussianFill([], "x", shape=[4, 3, 2]), dict(ratio=RATIO, is_test=False)
    lstm = rnn_cell.LSTMCell(2, 2, 1.0, False, name="lstm")
    cell = rnn_cell.DropoutCell(lstm, RATIO, is_test=False, variational=True, state_dropout_ratio=RATIO)
    hidden, _ = cell.apply_over_sequence(model, x)
    for helper in (brew.alpha_dropout, brew.feature_dropout, brew.drop_path):
        hidden = helper(model, hidden, helper.__name__, **settings)
    hidden = brew.dropout(model, hidden, "shared", axes=[1], always=True, ratio=model.net.Const([RATIO], "ratio"))
    bias = model.create_param("bias", [2], Initializer("GaussianFill"))
    hidden = brew.fused_dropout(model, hidden, "fused", bias=bias, activation="gelu", residual=x, **settings)
    return [model.net.Scale(hidden.Sqr([], "squares").SumElements([], "total"), "loss", scale=loss_scale)]


def freeze_training():
    """A training net, the blobs that it starts from, and its parameters after some steps."""
    model = model_helper.ModelHelper(name="training")
    model.net.Proto().device_option.random_seed = SEED
    update = functools.partial(optimizer.build_sgd, base_learning_rate=0.1, momentum=0.9)
    data_parallel_model.Parallelize_CPU(
        model, lambda _: None, every_form, optimizer_builder_fun=update, devices=[0, 1], rendezvous=ALONE
    )
    workspace.RunNetOnce(model.param_init_net)
    save(workspace.Blobs(), "training_start.minidb")
    Path("training.pb").write_bytes(model.Proto().SerializeToString())
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, RUNS)
    save(model.params, "training_end.minidb")


def freeze_predictors():
    model = cases.model()
    nets = mobile_exporter.Export(workspace, model.net, model.params)
    for name, net in zip(("init_net.pb", "predict_net.pb"), nets, strict=True):
        Path(name).write_bytes(net.SerializeToString())
    meta = predictor_exporter.PredictorExportMeta(model.net, model.params, ["data"], ["y"], {"data": [1], "y": [1]})
    predictor_exporter.save_to_db("minidb", "predictor.minidb", meta)


# By the first file that each writes.
FREEZERS = {
    "blobs.minidb": freeze_blobs,
    "dropout_state.pt": freeze_dropout_state,
    "replicas.minidb": freeze_replicas,
    "training_start.minidb": freeze_training,
    "init_net.pb": freeze_predictors,
    "values.pickle": freeze_torch.freeze_values,
    "modules.pt": freeze_torch.freeze_modules,
    "scripted.pt": freeze_torch.freeze_scripted,
    "exported.pt2": freeze_torch.freeze_exported,
    "state_with_fills.pt": freeze_state_with_fills,
    "attention.pt2": freeze_torch.freeze_attention,
    "keyed_masks.pt": freeze_torch.freeze_keyed_masks,
}

if __name__ == "__main__":
    (folder := FROZEN / sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(folder)
    for name, freeze in FREEZERS.items():
        if not Path(name).exists():
            workspace.ResetWorkspace()
            freeze()
