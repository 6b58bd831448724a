"""SqueezeNet's inference and AlexNet's training step, against eager torch and the original Caffe2.

Plain matrix products in place of SqueezeNet's convolutions save under a fifth, and channels-last inputs cost more.
"""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race
from benchmarks.training import sgd_step


def _torch_alexnet(batch: int, device: torch.device) -> Work:
    def conv(before: int, after: int, kernel: int, stride: int = 1, pad: int = 0, groups: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(before, after, kernel, stride, pad, groups=groups), nn.ReLU(inplace=True)]

    def dense(before: int) -> list[nn.Module]:
        return [nn.Linear(before, 4096), nn.ReLU(inplace=True), nn.Dropout()]

    norm, pool = nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)
    layers = [*conv(3, 96, 11, 4), norm, pool, *conv(96, 256, 5, 1, 2, 2), norm, pool, *conv(256, 384, 3, 1, 1)]
    layers += [*conv(384, 384, 3, 1, 1, 2), *conv(384, 256, 3, 1, 1, 2), pool, nn.Flatten(), *dense(9216), *dense(4096)]
    model = nn.Sequential(*layers, nn.Linear(4096, 1000)).to(device)
    return sgd_step(model, 1e-4, torch.randn(batch, 3, 227, 227, device=device), 1000)


def run(options: Options) -> Iterator[Comparison]:
    device, batch = options.device, 256 if options.device.type == "cuda" else 16
    with original.entrants("squeezenet_inference", options) as caffe2:
        if caffe2:
            times = race({OURS: original.ours("squeezenet_inference", device), **caffe2}, turn=0.1)
            yield Comparison("SqueezeNet inference, batch 1", times)
    with original.entrants("alexnet_step", options) as caffe2:
        entrants = {OURS: original.ours("alexnet_step", device, batch), "torch": _torch_alexnet(batch, device)}
        yield Comparison(f"AlexNet step, batch {batch}", race(entrants | caffe2, turn=0.1))
