"""Training steps written for Caffe2, which run both on c2dropout and on the original.

As a script, under the original's Python 3.8: `python caffe2_models.py MODEL [FLAG...]` prints a step's microseconds.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from typing import Any

import numpy as np

from caffe2.python import brew, model_helper, optimizer, workspace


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


if __name__ == "__main__":
    workspace.GlobalInit(["caffe2", *sys.argv[2:]])
    net = globals()[sys.argv[1]]()
    timer = timeit.Timer(lambda: workspace.RunNet(net))
    calls = timer.autorange()[0]
    print(statistics.median(timer.repeat(9, calls)) / calls * 1e6)
