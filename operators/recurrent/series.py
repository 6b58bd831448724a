"""A blob's values at every time step, and their passage in and out of a step net.

The blob keeps one tensor, which each step's value is copied into or out of. Its operators then see the same tensors at
every step, and need to be prepared only once.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from c2dropout import _torch
from c2dropout.core.runtime.blobs import Blob, PackedMask, allocate, allocate_bits, bind_read_only, untie
from c2dropout.core.runtime.prepared import unchanged

Rows = Sequence[Tensor] | Mapping[int, Tensor]


def _are_alike(a: object, b: Tensor) -> bool:
    return type(a) is Tensor and a.shape == b.shape and a.dtype is b.dtype and a.device == b.device


def _without_bits(mask: PackedMask) -> PackedMask:
    return dataclasses.replace(mask, bits=None)


class Series:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.stack: Tensor | None = None
        """Time is its first axis. For a mask it has the bits."""
        self.rows: Rows = ()
        self.odd: dict[int, Any] = {}
        """By step, the values that do not fit the stack."""
        self._mask: PackedMask | None = None

    @staticmethod
    def of(stack: Tensor, first: int = 0) -> "Series":
        """The steps from `first` on."""
        made = Series(len(stack))
        made.stack, made.rows = stack, dict(enumerate(stack.unbind(), first))
        return made

    def save(self, step: int, blob: Blob) -> Tensor | None:
        """Returns the tensor that must be copied into this step's row, unless the value is odd."""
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
            return cast(Tensor, numbers)
        self.odd[step] = value.clone() if type(value) is Tensor and not vars(value) else value
        bind_read_only({blob.name: blob}, {blob.name: value})  # So that the next step does not write over it.
        return None

    def at(self, step: int) -> Any:
        if step in self.odd:
            return self.odd[step]
        return self.rows[step] if self._mask is None else dataclasses.replace(self._mask, bits=self.rows[step])

    def _is_like_mask(self, mask: object) -> bool:
        return (
            isinstance(mask, PackedMask) and self._mask is not None and _without_bits(mask) == _without_bits(self._mask)
        )

    def load(self, step: int, blob: Blob) -> Tensor | None:
        """Returns the tensor that this step's row must be copied into, unless the value is odd."""
        if blob.tie:
            untie(blob)
        if step in self.odd:
            blob.hold(self.odd[step])
            return None
        row, room = self.rows[step], blob.room
        if self._mask is None:
            room = room if _are_alike(room, row) else allocate(row.shape, row.dtype, row.device)
        elif not self._is_like_mask(room) or not _are_alike(room.bits, row):
            room = dataclasses.replace(self._mask, bits=allocate_bits(8 * len(row), row.device))
        blob.hold(room, room)
        return cast(Tensor, room if self._mask is None else room.bits)


class Passage:
    """Moves each step's values from some series into their blobs, or from the blobs into the series, in one call."""

    def __init__(self, pairs: Iterable[tuple[Blob, Series]], *, loads: bool, may_be_marked: bool = False) -> None:
        self._pairs, self._loads = list(pairs), loads
        self._is_regular = not may_be_marked and not any(series.odd for _, series in self._pairs)
        self._is_unchanged: Callable[[], bool] = bool
        """Whether the blobs have the tensors that they had at the last step. A loaded one gets back its shape."""
        self._tensors: list[Tensor] = []
        self._rows: list[Rows] = []

    def __call__(self, step: int) -> None:
        if not self._is_unchanged():
            self._look_at_blobs(step)
        rows = [each[step] for each in self._rows]
        _torch.copy_all(self._tensors, rows) if self._loads else _torch.copy_all(rows, self._tensors)

    def _look_at_blobs(self, step: int) -> None:
        self._tensors, self._rows, self._is_unchanged = [], [], bool
        for blob, series in self._pairs:
            if (tensor := series.load(step, blob) if self._loads else series.save(step, blob)) is not None:
                self._tensors.append(tensor)
                self._rows.append(series.rows)
        if self._is_regular and len(self._tensors) == len(self._pairs):
            blobs = [blob for blob, _ in self._pairs]
            self._is_unchanged = unchanged([], blobs) if self._loads else unchanged(blobs, [])


def stacks_of(all_series: Sequence[Series]) -> list[list[Any]]:
    """The series' tensors with time as their first axis: all steps at once if their shapes allow, or one by one."""
    steps = all_series[0].steps
    if steps and not any(each.odd for each in all_series):
        return [[each.stack for each in all_series]]
    return [[each.at(t)[None] for each in all_series] for t in range(steps)]
