"""Eager torch as the peer of a net's training step."""

import torch
from torch import Tensor, nn

from benchmarks.timing import Work


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 10))


def sgd_step(model: nn.Module, rate: float, x: Tensor, classes: int) -> Work:
    """Forward, backward and plain SGD, with random labels."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    labels = torch.randint(classes, [len(x)], device=x.device)
    x.requires_grad_()  # A Caffe2 net always works out its input's gradient.

    def step() -> None:
        optimizer.zero_grad()
        x.grad = None
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step
