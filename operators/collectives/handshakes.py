"""Checks that all ranks are about to do the same thing, since a collective that does not match hangs or aborts.

A handshake's message has one size whatever it is about, so it always matches. Small values travel within it.
"""

import atexit
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from c2dropout.core.devices import HOST
from c2dropout.operators.collectives.parcels import Words, from_json, to_json
from c2dropout.operators.collectives.world import World

Facts = Sequence[tuple[str, str]]
"""What each is about, in one rank's own names, and the text that must be the same on all ranks."""

_ROOM = 766  # Words. With the digest and the length they make 6 KiB, and they hold one CPU generator.
_NOTHING: Words = np.zeros(0, np.int64)
_unfinished: list["Handshake"] = []
atexit.register(_unfinished.clear)


def describe(dtype: torch.dtype, shape: Sequence[int] | None, device: torch.device) -> str:
    return f"{dtype}{'' if shape is None else f' {list(shape)}'} on {device.type}"


def task_facts(world: World, task: str, facts: Iterable[tuple[str, str]] = ()) -> Facts:
    return [("its next task", task), ("the number of devices", str(world.devices)), *facts]


def digest(texts: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest(), "little", signed=True)


class Handshake:
    """Starts to compare `facts` with the other ranks', and to bring every rank their `words`, of any length.

    With `to_first`, only rank 0 needs the words.
    """

    def __init__(self, world: World, facts: Facts, words: Words = _NOTHING, to_first: bool = False) -> None:
        self._world, self._facts, self._words, self._to_first = world, facts, words, to_first
        self._found, self._work = [words], None
        if world.is_local:
            return
        # Its result may call for another message, which must have the same place among each rank's.
        while _unfinished:
            _unfinished[0].wait()
        message = np.zeros(2 + _ROOM, np.int64)
        message[:2] = digest([text for _, text in self._facts]), len(words)
        if len(words) <= _ROOM:
            message[2 : 2 + len(words)] = words
        self._messages = np.empty((world.size, len(message)), np.int64)
        rows = list(map(torch.from_numpy, self._messages))
        with world.explaining_failures():
            self._work = dist.all_gather(rows, torch.from_numpy(message), world.group(HOST), async_op=True)
        _unfinished.append(self)

    def wait(self) -> list[Words]:
        """Each rank's words. It raises on every rank unless all have the same facts."""
        work, self._work = self._work, None  # A finished transfer would keep its connection and its store open.
        if work is None:
            return self._found
        _unfinished.clear()
        with self._world.explaining_failures():
            work.wait()
        digests, lengths = self._messages[:, :2].T.tolist()
        if len(set(digests)) > 1:
            raise ValueError(self._difference())
        rows = self._messages[:, 2:] if max(lengths) <= _ROOM else self._send_apart(max(lengths))
        self._found = [row[:length] for row, length in zip(rows, lengths, strict=False)]
        return self._found

    def _send_apart(self, longest: int) -> Words:
        world, own = self._world, _padded(torch.from_numpy(self._words), longest)
        rows = np.empty((0 if self._to_first and world.rank else world.size, longest), np.int64)
        targets = list(map(torch.from_numpy, rows))
        with world.explaining_failures():
            if self._to_first:
                dist.gather(own, targets or None, 0, world.group(HOST))
            else:
                dist.all_gather(targets, own, world.group(HOST))
        return rows

    def _difference(self) -> str:
        first, *others = exchange(self._world, [], [*self._facts, ("the rest", "nothing")])
        return next(
            f"rank 0 has {expected} for {name}, where rank {rank} has {found} for {other_name}; every rank must build "
            "the same model, run it at the same points, and give the blobs that it shares the same types and shapes"
            for rank, other in enumerate(others, 1)
            for (name, expected), (other_name, found) in zip(first, other, strict=False)
            if found != expected
        )


def exchange(world: World, facts: Facts, value: object) -> list[Any]:
    """Every rank's value, as it comes back from JSON."""
    return list(map(from_json, Handshake(world, facts, to_json(value)).wait()))


def gather_rows(world: World, tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Every rank's tensor, after a handshake has compared their types and rows, and told each one's length."""
    gathered = list(tensor.new_empty((world.size, max(counts), *tensor.shape[1:])).unbind())
    if gathered[0].numel():
        with world.explaining_failures():
            dist.all_gather(gathered, _padded(tensor, max(counts)), world.group(tensor.device))
    return [rows[:count] for rows, count in zip(gathered, counts, strict=True)]


def _padded(tensor: Tensor, length: int) -> Tensor:
    missing = length - len(tensor)
    return torch.cat([tensor, tensor.new_zeros((missing, *tensor.shape[1:]))]) if missing else tensor
