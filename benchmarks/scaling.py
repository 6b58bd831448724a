"""Two single-threaded CPU processes: a perceptron's training against one process, and the cost of a DTensor's key."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.ranks import on_ranks
from benchmarks.timing import OURS, Comparison, Options, Work, on_host
from benchmarks.training import perceptron, sgd_step
from c2dropout import Key, brew, data_parallel_model, functional, model_helper, optimizer, workspace

BATCH, RANKS = 512, 2
ROUNDS, STEPS = 15, 8


def _our_step(device: int, **options: Any) -> Work:
    def forward(model: model_helper.ModelHelper, loss_scale: float) -> list[Any]:
        hidden = brew.relu(model, brew.fc(model, "x", "fc1", 784, 1024), "relu1")
        hidden = brew.dropout(model, hidden, "drop1", ratio=0.1, is_test=False)
        scores = brew.fc(model, hidden, "fc2", 1024, 10)
        return [model.net.SoftmaxWithLoss([scores, "label"], ["prob", "loss"], scale=loss_scale)[1]]

    model = model_helper.ModelHelper(name=f"mlp{device}")
    data_parallel_model.Parallelize_CPU(
        model, lambda _: None, forward, None, lambda m: optimizer.build_sgd(m, 0.001), devices=[device], **options
    )
    random = np.random.default_rng(dist.get_rank())
    workspace.FeedBlob(f"cpu_{device}/x", random.normal(size=(BATCH, 784)).astype(np.float32))
    workspace.FeedBlob(f"cpu_{device}/label", random.integers(10, size=BATCH, dtype=np.int32))
    data_parallel_model.RunInitNet(model)
    return lambda: data_parallel_model.RunNet(model, 1)


def _torch_step(shared: bool) -> Work:
    layers = perceptron()
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True) if shared else layers
    return sgd_step(model, 0.001, torch.randn(BATCH, 784), 10)


def _training() -> dict[str, float]:
    """Median microseconds for each sample. Entrants take turns, and rank 1 sleeps through those of one process."""
    rank = dist.get_rank()
    apart = _our_step(1, rendezvous=dict(shard_id=0, num_shards=1))
    entrants = {
        OURS: (RANKS, _our_step(0)),
        "one process": (1, apart),
        "two that never talk": (RANKS, apart),
        "torch DDP": (RANKS, _torch_step(shared=True)),
        "torch, one process": (1, _torch_step(shared=False)),
    }
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(ROUNDS):
        for name, (count, step) in entrants.items():
            if rank < count:
                step()  # Brings its data back into cache.
            dist.all_reduce(torch.zeros(1))
            start = time.perf_counter()
            for _ in range(STEPS if rank < count else 0):
                step()
            dist.all_reduce(torch.zeros(1))
            samples[name].append((time.perf_counter() - start) * 1e6 / (STEPS * BATCH * count))
    return {name: statistics.median(times) for name, times in samples.items()}


def _keys() -> dict[str, float]:
    """Every rank must make as many calls as the others, so the number is fixed."""
    x, key = distribute_tensor(torch.randn(128, 512), init_device_mesh("cpu", (RANKS,)), [Shard(0)]), Key(0)
    entrants: dict[str, Work] = {
        OURS: lambda: functional.dropout(x, 0.1),
        "ours with key=": lambda: functional.dropout(x, 0.1, key=key),
        "torch": lambda: nn.functional.dropout(x, 0.1),
    }
    samples = [{name: on_host(work, 50) for name, work in entrants.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in samples) for name in entrants}


def run(options: Options) -> Iterator[Comparison]:
    yield Comparison("784-1024-10 MLP on two processes, for each sample", on_ranks(RANKS, _training))
    yield Comparison("Dropout of a 128 x 512 DTensor on two processes", on_ranks(RANKS, _keys))
