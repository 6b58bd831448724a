"""Runs a measurement on several single-threaded CPU processes, joined by gloo over the loopback interface."""

import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import multiprocessing

_Result = TypeVar("_Result")


def _join(rank: int, count: int, store: str, measure: Callable[[], Any], results: Any) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", store, rank=rank, world_size=count)
    result = measure()
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()


def on_ranks(count: int, measure: Callable[[], _Result]) -> _Result:
    """Calls `measure` on every rank, and returns the first one's result."""
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.start_processes(_join, (count, Path(folder, "store").as_uri(), measure, results), count)  # type: ignore[attr-defined, no-untyped-call]
    first: _Result = results.get()
    return first
