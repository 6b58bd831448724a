"""Which process this is, among how many: from a rendezvous, torch.distributed or torchrun."""

import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from c2dropout.core.building.references import blob_name

DEFAULT_TIMEOUT = 300
_LONGEST_TIMEOUT = 2_000_000  # The transports count milliseconds in 32 bits.


class Processes(NamedTuple):
    """The fields are arguments of the operators that talk to other processes."""

    shard_id: int
    num_shards: int
    timeout_sec: float
    kv_handler: str | None
    interface: str | None


def checked_timeout(seconds: Any, name: str) -> float:
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"{name} must be a positive number of seconds, got {seconds!r}")
    return min(float(seconds), _LONGEST_TIMEOUT)


def from_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise ValueError(f"the environment variable {variable} must be a whole number, got {text!r}")
    return int(text) if text else None


def _launched_as() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = from_environment("RANK"), from_environment("WORLD_SIZE")
    return None if rank is None or size is None else (rank, size)


def find_processes(rendezvous: Mapping[str, Any] | None, barrier_timeout: float | None) -> Processes | None:
    """None for a model that keeps to this process."""
    if rendezvous is not None and not isinstance(rendezvous, Mapping):
        raise TypeError(f"rendezvous must be a dict, got {type(rendezvous).__name__}")
    given = rendezvous or {}
    limits = {"barrier_net_timeout_sec": barrier_timeout, "timeout_sec": given.get("timeout_sec")}
    timeout = max(
        (checked_timeout(seconds, name) for name, seconds in limits.items() if seconds is not None),
        default=DEFAULT_TIMEOUT,
    )
    handler = given.get("kv_handler")
    if rendezvous is None:
        if (launched := _launched_as()) is None:
            return None
        rank, size = launched
    else:
        for key in ("shard_id", "num_shards"):
            if not isinstance(given.get(key), numbers.Integral):
                raise ValueError(f'rendezvous["{key}"] must be an integer, got {given.get(key)!r}')
        rank, size = int(given["shard_id"]), int(given["num_shards"])
    if not 0 <= rank < size:
        raise ValueError(f"a rank or shard_id must be from 0 to one less than their number, got {rank} of {size}")
    if size == 1 and handler is None:
        return None
    return Processes(rank, size, timeout, None if handler is None else blob_name(handler), given.get("interface"))
