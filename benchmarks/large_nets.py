"""Processor time for nets of 20,000 and 2,000 operators, from the first one added to the end of the first run."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.timing import OURS, Comparison, Options
from c2dropout import brew, core, optimizer, workspace
from c2dropout.model_helper import ModelHelper

LARGE, SMALL = 20_000, 2_000
WIDTH = 4
_TRAINING: dict[str, Any] = {"ratio": 1e-4, "is_test": 0}


def chain(model: ModelHelper, size: int) -> None:
    blob = model.net.Copy("x")
    for _ in range(size // 2):
        blob, _ = blob.Relu().Dropout([], 2, **_TRAINING)
    model.AddGradientOperators([blob])


def one_name(model: ModelHelper, size: int) -> None:
    model.net.Copy("x", "h")
    for layer in range(size):
        model.net.Dropout("h", ["h", f"mask{layer}"], **_TRAINING)
    model.AddGradientOperators(["h"])


def wide(model: ModelHelper, size: int) -> None:
    branches = [
        model.net.Dropout("x", [model.net.NextBlob(), model.net.NextBlob()], **_TRAINING)[0] for _ in range(size)
    ]
    model.AddGradientOperators([model.net.Sum(branches, "total")])


def layers(model: ModelHelper, size: int) -> None:
    """Each layer ends up with nine operators, counting its gradients and updates."""
    blob = core.BlobReference("x")
    for layer in range(size // 9):
        blob = brew.dropout(model, brew.fc(model, blob, f"fc{layer}", WIDTH, WIDTH), f"drop{layer}", **_TRAINING)
    model.AddGradientOperators([blob])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.1, momentum=0.9, max_gradient_norm=1)


def fused(model: ModelHelper, size: int) -> None:
    blob = model.net.Copy("x", "h")
    for layer in range(size // 4):
        dropped, _ = blob.Relu([], f"a{layer}").Dropout([], [f"d{layer}", f"mask{layer}"], **_TRAINING)
        blob = dropped.Add("x", f"sum{layer}").Dropout([], f"h{layer}", is_test=1)
    core.fuse_dropout(model.net)
    model.AddGradientOperators([blob])


def cloned(model: ModelHelper, size: int) -> None:
    part = core.Net("part")
    for layer in range(size):
        part.AddExternalOutput(part.Relu(part.AddExternalInput(f"x{layer}"), f"y{layer}"))
    model.net.Split("x", [f"x{layer}" for layer in range(size)], axis=0, split=[1] + [0] * (size - 1))
    model.net.AppendNet(part.Clone("copy", {f"y{layer}": f"z{layer}" for layer in range(size)}))
    model.AddGradientOperators(model.net.external_outputs)


def python(model: ModelHelper, size: int) -> None:
    blob = core.BlobReference("x")
    for layer in range(size):
        blob = model.net.Python(_copier(), _copier())(blob, f"h{layer}")
    model.AddGradientOperators([blob])


def _copier() -> Callable[..., object]:
    return lambda inputs, outputs: outputs[0].feed(inputs[-1].data)


Builder = Callable[[ModelHelper, int], None]
BUILDERS: dict[str, Builder] = {
    "a chain with made-up names": chain,
    "one blob, in place": one_name,
    "branches from one blob": wide,
    "brew layers, with SGD": layers,
    "through the fusion pass": fused,
    "cloned and appended": cloned,
    "Python operators": python,
}


def build_and_run(builder: Builder, size: int) -> None:
    """`size` counts the forward operators, unless the builder says otherwise."""
    model = ModelHelper("large")
    builder(model, size)
    workspace.FeedBlob("x", np.ones((1, WIDTH), np.float32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net)


def _milliseconds(builder: Builder, size: int) -> float:
    """The mean over as many nets as make LARGE operators, so that both sizes meet the collector and the same noise."""
    gc.collect()
    times = []
    for _ in range(LARGE // size):
        start = time.process_time()
        build_and_run(builder, size)
        times.append(1000 * (time.process_time() - start))
        workspace.ResetWorkspace()
    return statistics.mean(times)


def run(options: Options) -> Iterator[Comparison]:
    peer = f"{SMALL:,} operators"
    for name, builder in BUILDERS.items():
        build_and_run(builder, 100)
        workspace.ResetWorkspace()
        turns = [(_milliseconds(builder, LARGE), _milliseconds(builder, SMALL)) for _ in range(3)]
        large, small = map(statistics.median, zip(*turns, strict=True))
        yield Comparison(f"{LARGE:,} operators, {name}", {OURS: large, peer: small}, unit="ms")
