"""The processes that train one model, and their connection through torch.distributed."""

import atexit
import contextlib
import datetime
import os
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from c2dropout.core import Operator

ARGUMENTS = ("shard_id", "num_shards", "num_devices", "timeout_sec", "kv_handler", "interface")
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}

# By back end and time-out. Groups of our own keep our time-outs, and our order of calls, apart from a script's.
_groups: dict[tuple[str, float], Any] = {}
_parent: list[Any] = []
"""The default group that those were made in."""


@dataclass(frozen=True)
class FileStoreHandler:
    folder: str
    prefix: str

    def open(self, rank: int, size: int) -> Any:
        path = Path(self.folder, f"c2dropout-store-{urllib.parse.quote(self.prefix, safe='')}")
        store = dist.FileStore(str(path), -1)  # type: ignore[attr-defined]
        if store.add(f"arrivals of rank {rank}", 1) > 1:
            raise ValueError(
                f'shard {rank} has used "{path}" before: either two processes have this shard_id, or the file is left '
                "from a run that did not end well; delete it, or give FileStoreHandlerCreate a new prefix"
            )

        # Torch's own count of departures can miss the last one, so -1 above turns it off.
        @atexit.register
        def leave() -> None:
            if path.exists() and store.add("departures", 1) == size:
                path.unlink(missing_ok=True)

        return store


@atexit.register
def _forget_groups() -> None:
    _groups.clear()
    _parent.clear()


def _disconnect() -> None:
    # A gloo thread that is still there when the interpreter is torn down can abort the process.
    _forget_groups()
    if dist.is_initialized():
        dist.destroy_process_group()


class World:
    """An operator's view of the other processes, from its arguments. It connects when it is first used."""

    def __init__(self, op: Operator) -> None:
        self._op = op
        self.rank, self.size = op.args.int("shard_id", 0), op.args.int("num_shards", 1)
        self.devices = op.args.int("num_devices", 1)
        self.replicas = range(self.rank * self.devices, (self.rank + 1) * self.devices)
        self.is_local = "num_shards" not in op.args
        self._timeout = 0.0 if self.is_local else op.args.float("timeout_sec")

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Says what a failure of the transport means."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} of {self.size} cannot reach the others: one has died, or has not answered within "
                f"{self._timeout:g} s ({error})"
            ) from error

    def group(self, device: torch.device) -> Any:
        """The group that carries tensors of this device. Every rank must ask at the same point."""
        key = _BACKENDS[device.type], self._timeout
        if not dist.is_available() or not dist.is_backend_available(key[0]):
            raise ValueError(f"this build of torch has no {key[0]} back end")
        timeout = datetime.timedelta(seconds=self._timeout)
        if not dist.is_initialized():
            self._connect(timeout)
        if (dist.get_rank(), dist.get_world_size()) != (self.rank, self.size):
            raise ValueError(
                f"the model was built for rank {self.rank} of {self.size}, but in torch.distributed this process is "
                f"rank {dist.get_rank()} of {dist.get_world_size()}"
            )
        if not _parent or _parent[0] is not dist.group.WORLD:
            _groups.clear()
            _parent[:] = [dist.group.WORLD]
        if key not in _groups:
            _groups[key] = dist.new_group(backend=key[0], timeout=timeout)
        return _groups[key]

    def _connect(self, timeout: datetime.timedelta) -> None:
        store = None
        if name := self._op.args.string("kv_handler", ""):
            handler = getattr(self._op.workspace.get(name), "value", None)
            if not isinstance(handler, FileStoreHandler):
                raise ValueError(f'the kv_handler "{name}" must be a blob that FileStoreHandlerCreate has written')
            store = handler.open(self.rank, self.size)
            store.set_timeout(timeout)
        elif not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise ValueError(
                "there is no way to find the other processes: start them with torchrun, set MASTER_ADDR and "
                "MASTER_PORT, or give the rendezvous a kv_handler"
            )
        if interface := self._op.args.string("interface", ""):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        atexit.register(_disconnect)
