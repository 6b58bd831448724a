"""A blob's values at every time step, and their passage in and out of a step net.

The blob keeps one tensor, which each step's value is copied into or out of. Its operators then see the same tensors at
every step, and need to be prepared only once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from c2dropout import _torch
from c2dropout.core.runtime.blobs import Blob, PackedMask, allocate, bind_read_only, untie


class Copies:
    """Those that are due, which one call makes."""

    def __init__(self) -> None:
        self.targets: list[Tensor] = []
        self.sources: list[Tensor] = []

    def add(self, target: Tensor, source: Tensor) -> None:
        self.targets.append(target)
        self.sources.append(source)

    def make(self) -> None:
        _torch.copy_all(self.targets, self.sources)
        self.targets, self.sources = [], []


def _are_alike(a: object, b: Tensor) -> bool:
    return type(a) is Tensor and a.shape == b.shape and a.dtype is b.dtype and a.device == b.device


def _without_bits(mask: PackedMask) -> PackedMask:
    return dataclasses.replace(mask, bits=None)


class Series:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.stack: Tensor | None = None
        """Time is its first axis. For a mask it has the bits."""
        self.rows: Sequence[Tensor] = ()
        self.odd: dict[int, Any] = {}
        """By step, the values that do not fit the stack."""
        self._mask: PackedMask | None = None
        self._staged_mask: PackedMask | None = None

    @staticmethod
    def of(stack: Tensor) -> "Series":
        made = Series(len(stack))
        made.stack, made.rows = stack, stack.unbind()
        return made

    def save(self, step: int, blob: Blob, copies: Copies) -> None:
        value = numbers = blob.value
        mask = value if isinstance(value, PackedMask) else None
        if mask is not None:
            numbers = mask.bits
        # A Python operator marks a tensor that its function has changed, and a copy would lose the mark.
        is_plain = type(numbers) is Tensor and not vars(numbers) and not blob.tie
        if is_plain and self.stack is None:
            self.stack = allocate((self.steps, *numbers.shape), numbers.dtype, numbers.device)
            self.rows, self._mask = self.stack.unbind(), mask
        if is_plain and _are_alike(numbers, self.rows[step]) and (mask is self._mask or self._is_like_mask(mask)):
            copies.add(self.rows[step], numbers)
        else:
            self.odd[step] = value.clone() if type(value) is Tensor and not vars(value) else value
            bind_read_only({blob.name: blob}, {blob.name: value})  # So that the next step does not write over it.

    def _is_like_mask(self, mask: object) -> bool:
        return (
            isinstance(mask, PackedMask) and self._mask is not None and _without_bits(mask) == _without_bits(self._mask)
        )

    def load(self, step: int, blob: Blob, copies: Copies) -> None:
        if blob.tie:
            untie(blob)
        if step in self.odd:
            blob.hold(self.odd[step])
            return
        row, room = self.rows[step], blob.room
        if self._mask is None:
            slot = room = room if _are_alike(room, row) else allocate(row.shape, row.dtype, row.device)
        else:
            if room is not self._staged_mask or room is None:
                if not self._is_like_mask(room) or not _are_alike(room.bits, row):
                    room = dataclasses.replace(self._mask, bits=allocate(row.shape, row.dtype, row.device))
                self._staged_mask = room
            slot = room.bits
        if blob.value is not room or blob.room is not room:
            blob.hold(room, room)
        copies.add(slot, row)


def stacks_of(all_series: Sequence[Series]) -> list[list[Any]]:
    """The series' tensors with time as their first axis: all steps at once if their shapes allow, or one by one."""
    steps = all_series[0].steps
    if steps and not any(each.odd for each in all_series):
        return [[each.stack for each in all_series]]
    return [[(each.odd[t] if t in each.odd else each.rows[t])[None] for each in all_series] for t in range(steps)]
