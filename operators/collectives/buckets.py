"""Runs one collective over many tensors, in few calls and with few copies, while a net goes on."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from c2dropout.operators.collectives.handshakes import Handshake, describe, digest, task_facts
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
        with self._world.explaining_failures():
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
            with self._world.explaining_failures():
                work.wait()
            if parts:
                torch.split_with_sizes_copy(whole, [len(part) for part in parts], out=parts)


Kind = tuple[torch.dtype, torch.Size, torch.device]


class History:
    """The kinds of the terms in a net's last run, on which all ranks agreed."""

    def __init__(self) -> None:
        self.kinds: list[Kind] = []
        self.digest = 0

    def note(self, kinds: list[Kind]) -> None:
        if kinds != self.kinds:
            self.kinds, self.digest = kinds, digest([describe(*kind) for kind in kinds])


class Sums(Buckets):
    """One run's sums. A handshake precedes each transfer, unless the first shows that the ranks share a history.

    Then they repeat the last run's transfers without waiting, and have one more handshake at the end. A term whose kind
    has changed waits for that one, and zeros of the old kind take its place.
    """

    def __init__(self, world: World, history: History) -> None:
        super().__init__(world, dist.all_reduce)
        self._history = history
        self._names: list[str] = []
        self._kinds: list[Kind] = []
        self._agreed = 0
        self._is_complete = self._repeats = False
        self._waiting: list[Tensor] = []
        self._closing: Handshake | None = None

    def add_term(self, name: str, tensor: Tensor, is_last: bool) -> None:
        position, kind = len(self._kinds), (tensor.dtype, tensor.shape, tensor.device)
        self._names.append(name)
        self._kinds.append(kind)
        self._is_complete = is_last
        if self._repeats and kind != (usual := self._history.kinds[position]):
            self._waiting.append(tensor)
            tensor = torch.zeros(usual[1], dtype=usual[0], device=usual[2])
        self.add(tensor)
        if is_last:
            self.flush()
            if self._agreed < len(self._kinds):
                self._closing = self._handshake()

    def _handshake(self) -> Handshake:
        terms = zip(self._names[self._agreed :], self._kinds[self._agreed :], strict=True)
        facts = [(f'"{name}"', describe(*kind)) for name, kind in terms]
        facts.append(("the rest", "nothing" if self._is_complete else "more sums"))
        self._agreed = len(self._kinds)
        return Handshake(
            self._world, task_facts(self._world, "summing", facts), np.array([self._history.digest], np.int64)
        )

    def _start(self, whole: Tensor, parts: list[Tensor]) -> None:
        if not self._repeats and self._agreed < len(self._kinds):
            histories = {int(words[0]) for words in self._handshake().wait()}
            self._repeats = len(histories) == 1 and self._kinds == self._history.kinds[: len(self._kinds)]
        super()._start(whole, parts)

    def finish(self) -> None:
        if self._closing is not None:
            self._closing.wait()
        for tensor in self._waiting:
            self.add(tensor)
        super().finish()
        self._history.note(self._kinds)
