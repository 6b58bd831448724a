"""A whole training step of a perceptron with dropout, on the CPU.

The first layer's three matrix products take most of the step, and are no faster through oneDNN or transposed. The rest
is the update and some 16 small operators, each called from Python on a cache that the products have just emptied.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 10))


def sgd_step(model: nn.Module, rate: float, x: Tensor, classes: int) -> Work:
    """Eager torch's forward, backward and plain SGD, with random labels."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    labels = torch.randint(classes, [len(x)], device=x.device)
    x.requires_grad_()  # A Caffe2 net always works out its input's gradient.

    def step() -> None:
        optimizer.zero_grad()
        x.grad = None
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def run(options: Options) -> Iterator[Comparison]:
    ours, theirs = original.ours("mlp", options.device), sgd_step(perceptron(), 0.001, torch.randn(128, 784), 10)
    with original.entrants("mlp", options) as caffe2:
        times = race({OURS: ours, "torch": theirs, **caffe2}, rounds=41, turn=0.1)
    yield Comparison("784-1024-10 MLP step, batch 128", times)
