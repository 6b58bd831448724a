"""Prints the MiB by which three training steps of a deep perceptron raise the peak. It reads Linux's /proc.

Its arguments are `torch`, or else `c2dropout` or `caffe2` and then a key of benchmarks.memory.PASSES.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Callable

import numpy as np

LAYERS, WIDTH, BATCH, CLASSES, RATIO, RATE = 12, 256, 8192, 10, 0.1, 0.001
X = np.random.RandomState(0).randn(BATCH, WIDTH).astype(np.float32)
LABELS = np.random.RandomState(1).randint(CLASSES, size=BATCH).astype(np.int32)


def torch_step() -> Callable[[], object]:
    import torch
    from torch import nn

    layers = [each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(RATIO))]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES))
    optimizer, x, labels = torch.optim.SGD(model.parameters(), RATE), torch.tensor(X), torch.tensor(LABELS).long()

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def net_step(memory_pass: str) -> Callable[[], object]:
    from caffe2.python import brew, memonger, model_helper, optimizer, workspace

    model, blob = model_helper.ModelHelper(name="deep"), "x"
    for layer in range(LAYERS):
        blob = brew.relu(model, brew.fc(model, blob, f"fc{layer}", WIDTH, WIDTH), f"relu{layer}")
        blob = brew.dropout(model, blob, f"drop{layer}", ratio=RATIO, is_test=False, use_cudnn=False)
    model.net.SoftmaxWithLoss([brew.fc(model, blob, "logits", WIDTH, CLASSES), "label"], ["prob", "loss"])
    model.AddGradientOperators(["loss"])
    optimizer.build_sgd(model, RATE)
    net, gradients = model.net.Proto(), {str(each) for each in model.param_to_grad.values()}
    if memory_pass == "release":
        net = memonger.release_blobs_when_used(net, {"loss"})
    elif memory_pass != "none":
        both = memory_pass == "activations"
        net = memonger.share_grad_blobs(model.net, ["loss"], gradients, "", share_activations=both)
    workspace.FeedBlob("x", X)
    workspace.FeedBlob("label", LABELS)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(net)
    return lambda: workspace.RunNet(net.name)


def mebibytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


if __name__ == "__main__":
    if sys.argv[1] == "c2dropout":
        from c2dropout import compat

        compat.install()
    work = torch_step() if sys.argv[1] == "torch" else net_step(sys.argv[2])
    before = mebibytes("VmRSS")
    for _ in range(3):
        work()
    print(mebibytes("VmHWM") - before)
