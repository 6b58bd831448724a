"""Writes, into a new folder, what users store and Caffe2 has no form for: `python -m tests.files.freeze NAME`.

test_frozen.py opens every folder in frozen/. Add one when a format changes, and never rewrite an old one.
"""

import os
import shutil
import sys
from pathlib import Path

import torch

from c2dropout import brew, core, data_parallel_model, model_helper, workspace
from tests.files.support import RECORDED, run, save

FROZEN = Path(__file__).with_name("frozen")
TENSORS = {
    "bfloat16": torch.tensor([[1.5, -(2.0**100)]], dtype=torch.bfloat16),
    "uint32": torch.tensor([0, 2**32 - 1], dtype=torch.uint32),
    "uint64": torch.tensor([1, 2**64 - 1], dtype=torch.uint64),
}
SIZE, RATIO, SEED, RUNS = 100, 0.25, 11, 3
LAYERS = ("first", "second", "third")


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

    model, alone = model_helper.ModelHelper(name="replicated"), dict(shard_id=0, num_shards=1)
    model.net.Proto().device_option.random_seed = seed
    data_parallel_model.Parallelize_CPU(
        model, lambda _: None, forward, lambda _: None, devices=[0, 1], rendezvous=alone
    )
    data_parallel_model.RunInitNet(model)
    return model


def freeze_replicas():
    data_parallel_model.RunNet(model := replicated_model(SEED), RUNS)
    save(data_parallel_model.GetCheckpointParams(model), "replicas.minidb")


def freeze(folder):
    folder.mkdir()
    os.chdir(folder)
    shutil.copy(RECORDED / "examples.minidb", ".")
    run("CreateDB", [], "reader", db="examples.minidb", db_type="minidb", num_shards=2, shard_id=1)
    run("TensorProtosDBInput", "reader", ["image", "label"], batch_size=1)
    for name, tensor in TENSORS.items():
        workspace.feed_tensor(name, tensor)
    save(["reader", *TENSORS], "blobs.minidb")
    os.remove("examples.minidb")
    workspace.RunNet(net := created_net(SEED), RUNS)
    torch.save(workspace.get_dropout_state(net), "dropout_state.pt")
    freeze_replicas()


if __name__ == "__main__":
    freeze(FROZEN / sys.argv[1])
