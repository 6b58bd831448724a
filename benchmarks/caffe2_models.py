"""Training steps written for Caffe2, which run both on c2dropout and on the original.

Under the original's Python 3.8, `-m benchmarks.caffe2_models CALL [FLAG...]` answers each byte with as many steps as
its value. CALL is a JSON list: the name of a function here, and its arguments.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import numpy as np

from benchmarks import caffe2_convnets, caffe2_nets
from caffe2.python import brew, cnn, core, model_helper, optimizer, rnn_cell, workspace


def mlp() -> Any:
    """A created net for one step of a 784-1024-10 perceptron, at batch 128."""
    model = model_helper.ModelHelper(name="mlp")
    hidden = brew.relu(model, brew.fc(model, "x", "fc1", 784, 1024), "relu1")
    hidden = brew.dropout(model, hidden, "drop1", ratio=0.1, is_test=False, use_cudnn=False)
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, hidden, "fc2", 1024, 10), "label"], ["prob", "loss"])
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.001)
    random = np.random.RandomState(0)
    workspace.FeedBlob("x", random.randn(128, 784).astype(np.float32))
    workspace.FeedBlob("label", random.randint(10, size=128).astype(np.int32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model.net


def lstm(
    steps: int = 35, ratio: float = 0.5, use_cudnn: bool = False, forward_only: bool = False, **options: Any
) -> Any:
    """A created net for the forward and backward passes of two stacked LSTMs of width 650, at batch 20."""
    model = model_helper.ModelHelper(name="lstm")
    with core.NameScope(model.net.Name()):  # Several of these can then share a workspace.
        layers = [rnn_cell.LSTMCell(650, 650, 0.0, False, name=f"lstm{i}", forward_only=forward_only) for i in range(2)]
        cells = [
            rnn_cell.DropoutCell(layer, ratio, use_cudnn, is_test=False, name=f"drop{i}", forward_only=forward_only)
            for i, layer in enumerate(layers)
        ]
        x, lengths, *states = map(core.ScopedBlobReference, ["x", "lengths", "h0", "c0", "h1", "c1"])
        stack = rnn_cell.MultiRNNCell(cells, name="stack", forward_only=forward_only)
        output, _ = stack.apply_over_sequence(model, x, lengths, states)
    if not forward_only:
        model.AddGradientOperators([output])
    workspace.FeedBlob(x, np.random.RandomState(0).randn(steps, 20, 650).astype(np.float32))
    workspace.FeedBlob(lengths, np.full(20, steps, np.int32))
    for state in states:
        workspace.FeedBlob(state, np.zeros((1, 20, 650), np.float32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, **options)
    return model.net


def _convnet(name: str, batch: int, is_test: bool) -> Any:
    model, random = cnn.CNNModelHelper(name=name), np.random.RandomState(0)
    logits = getattr(caffe2_convnets, name)(model, is_test)
    if is_test:
        model.Softmax(logits, "prob")
    else:
        model.AddGradientOperators([model.net.SoftmaxWithLoss([logits, "label"], ["prob", "loss"])[1]])
        optimizer.build_sgd(model, 1e-4)
    workspace.FeedBlob("data", random.randn(batch, *caffe2_convnets.SAMPLE_SHAPES[name]).astype(np.float32))
    workspace.FeedBlob("label", random.randint(1000, size=batch).astype(np.int32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model.net


def squeezenet_inference() -> Any:
    return _convnet("squeezenet", 1, is_test=True)


def alexnet_step(batch: int = 16) -> Any:
    return _convnet("alexnet", batch, is_test=False)


sized = caffe2_nets.created

if __name__ == "__main__":
    workspace.GlobalInit(["caffe2", *sys.argv[2:]])
    name, *arguments = json.loads(sys.argv[1])
    net = globals()[name](*arguments)
    while request := os.read(0, 1):
        for _ in range(request[0]):
            workspace.RunNet(net)
        os.write(1, b"\n")
