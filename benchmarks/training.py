"""A whole training step of a perceptron with dropout, on the CPU."""

from collections.abc import Iterator

import torch

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race
from benchmarks.torch_steps import perceptron, sgd_step
from c2dropout import workspace


def _products() -> Work:
    """The first layer's three matrix products, which every entrant must do."""
    x, w, h = torch.randn(128, 784), torch.randn(1024, 784), torch.empty(128, 1024)
    dx, dw = torch.empty_like(x), torch.empty_like(w)
    return lambda: (torch.mm(x, w.t(), out=h), torch.mm(h.t(), x, out=dw), torch.mm(h, w, out=dx))


def run(options: Options) -> Iterator[Comparison]:
    if options.device.type != "cpu":
        return
    workspace.ResetWorkspace()
    net = original.models().mlp()
    with original.entrants("mlp", options) as caffe2:
        peers = {
            "torch": sgd_step(perceptron(), 0.001, torch.randn(128, 784), 10),
            **caffe2,
            "its products": _products(),
        }
        times = race({OURS: lambda: workspace.RunNet(net), **peers}, rounds=41, turn=0.1)
    yield Comparison("784-1024-10 MLP step, batch 128", times, at_least={"torch": 1, "Caffe2": 2.5})
