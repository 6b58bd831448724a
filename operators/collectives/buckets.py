"""Runs one collective over many tensors, in few calls and with few copies."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c2dropout.operators.collectives.world import World

ALONE_BYTES = 2**20
"""From this size, a call of its own costs less than copying a tensor into a bucket and out again."""
BUCKET_BYTES = 2**22


class Buckets:
    """Starts `collective` as soon as a bucket is full. The tensors must be left alone until `finish` returns."""

    def __init__(self, world: World, collective: Callable[..., Any]) -> None:
        self._world = world
        self._collective = collective
        self._filling: dict[tuple[torch.device, torch.dtype], list[Tensor]] = collections.defaultdict(list)
        self._bytes: collections.Counter[tuple[torch.device, torch.dtype]] = collections.Counter()
        self._started: list[tuple[Any, Tensor, list[Tensor]]] = []

    def add(self, tensor: Tensor) -> None:
        """`tensor` must be contiguous. The result replaces its values."""
        if tensor.nbytes >= ALONE_BYTES:
            self._start(tensor, [])
        elif tensor.numel():
            kind = tensor.device, tensor.dtype
            self._filling[kind].append(tensor.view(-1))
            self._bytes[kind] += tensor.nbytes
            if self._bytes[kind] >= BUCKET_BYTES:
                self._send(kind)

    def _send(self, kind: tuple[torch.device, torch.dtype]) -> None:
        parts = self._filling.pop(kind)
        del self._bytes[kind]
        self._start(torch.cat(parts), parts)

    def _start(self, whole: Tensor, parts: list[Tensor]) -> None:
        with self._world.talking():
            work = self._collective(whole, group=self._world.group(whole.device), async_op=True)
        self._started.append((work, whole, parts))

    def flush(self) -> None:
        """Starts the buckets that are not full."""
        for kind in list(self._filling):
            self._send(kind)

    def finish(self) -> None:
        """On a GPU it is the current stream that waits, and not the host."""
        self.flush()
        started, self._started = self._started, []
        for work, whole, parts in started:
            with self._world.talking():
                work.wait()
            if parts:
                torch.split_with_sizes_copy(whole, [len(part) for part in parts], out=parts)
