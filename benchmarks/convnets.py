"""SqueezeNet's inference and AlexNet's training step, against eager torch and the original Caffe2."""

import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race
from benchmarks.torch_steps import sgd_step
from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2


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


def _milliseconds(entrants: dict[str, Work]) -> dict[str, float]:
    return {name: time / 1000 for name, time in race(entrants, turn=0.1).items()}


def run(options: Options) -> Iterator[Comparison]:
    workspace.ResetWorkspace()
    if options.device.type == "cuda":
        with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
            ours = functools.partial(workspace.RunNet, original.models().alexnet_step(256))
        times = _milliseconds({OURS: ours, "torch": _torch_alexnet(256, options.device)})
        yield Comparison("AlexNet step, batch 256", times, at_least={"torch": 1}, unit="ms")
        return
    with original.entrants("squeezenet_inference", options) as caffe2:
        if caffe2:
            times = _milliseconds(
                {OURS: functools.partial(workspace.RunNet, original.models().squeezenet_inference()), **caffe2}
            )
            yield Comparison("SqueezeNet inference, batch 1", times, at_least={"Caffe2": 2}, unit="ms")
    with original.entrants("alexnet_step", options) as caffe2:
        ours = functools.partial(workspace.RunNet, original.models().alexnet_step())
        times = _milliseconds({OURS: ours, "torch": _torch_alexnet(16, options.device), **caffe2})
        yield Comparison("AlexNet step, batch 16", times, at_least={"torch": 1, "Caffe2": 2}, unit="ms")
