"""Sums blobs over the processes while a net goes on, and never sends what the other ranks do not expect."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from c2dropout.operators.collectives.buckets import Buckets
from c2dropout.operators.collectives.meetings import Meeting, agenda, describe, digest
from c2dropout.operators.collectives.world import World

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
    """One run's sums. The ranks meet before each transfer, unless the first meeting shows that they share a history.

    Then they repeat that run's transfers without waiting, and meet once more at the end. A term whose kind has changed
    waits for that meeting, and zeros of the old kind take its place.
    """

    def __init__(self, world: World, history: History) -> None:
        super().__init__(world, dist.all_reduce)
        self._history = history
        self._names: list[str] = []
        self._kinds: list[Kind] = []
        self._agreed = 0
        self._is_complete = self._repeats = False
        self._waiting: list[Tensor] = []
        self._closing: Meeting | None = None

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
                self._closing = self._meet()

    def _meet(self) -> Meeting:
        terms = zip(self._names[self._agreed :], self._kinds[self._agreed :], strict=True)
        facts = [(f'"{name}"', describe(*kind)) for name, kind in terms]
        facts.append(("the rest", "nothing" if self._is_complete else "more sums"))
        self._agreed = len(self._kinds)
        return Meeting(self._world, agenda(self._world, "summing", facts), np.array([self._history.digest], np.int64))

    def _start(self, whole: Tensor, parts: list[Tensor]) -> None:
        if not self._repeats and self._agreed < len(self._kinds):
            histories = {int(words[0]) for words in self._meet().wait()}
            self._repeats = len(histories) == 1 and self._kinds == self._history.kinds[: len(self._kinds)]
        super()._start(whole, parts)

    def finish(self) -> None:
        if self._closing is not None:
            self._closing.wait()
        for tensor in self._waiting:
            self.add(tensor)
        super().finish()
        self._history.note(self._kinds)
