"""How a kernel walks an input, an output and a mask that are not all laid out alike."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Axes = tuple[int, ...]
"""The axes along which a mask is shared, counted from 0 and in order."""


def listed_axes(axes: int | Iterable[int], name: str) -> tuple[int, ...]:
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    for axis in listed:
        if type(axis) is not int and (isinstance(axis, bool) or not isinstance(axis, numbers.Integral)):
            raise TypeError(f"{name} must be an int or a sequence of ints, got {axes!r}")
    return tuple(map(int, listed))


def canonical_axes(axes: int | Iterable[int], rank: int, name: str = "axes") -> Axes:
    listed = listed_axes(axes, name)
    for axis in listed:
        if not -rank <= axis < rank:
            raise ValueError(f"{name} has {axis}, which is out of range for {rank} dimensions")
    found = [axis for axis in range(rank) if axis in listed or axis - rank in listed]
    if len(found) < len(listed):
        raise ValueError(f"{name} names an axis twice: {list(listed)}")
    return tuple(found)


def mask_shape(shape: Sequence[int], axes: Axes) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def mask_size(shape: Sequence[int], axes: Axes) -> int:
    return math.prod(mask_shape(shape, axes))


class Axis(NamedTuple):
    """A size, and the strides of the input, the output and the mask, in elements."""

    size: int
    x: int
    y: int
    mask: int

    def in_steps_of(self, length: int) -> "Axis":
        return Axis(-(-self.size // length), self.x * length, self.y * length, self.mask * length)


UNIT = Axis(1, 0, 0, 0)


class Layout(NamedTuple):
    along: Axis
    """The output's fastest axis, which vectors lie along."""
    across: Axis
    """The mask's fastest axis if the mask jumps from one element to the next in `along`, and otherwise UNIT."""
    outer: tuple[Axis, ...]
    """The others, fastest first."""
    mask_size: int

    def pieces(self, width: int, height: int) -> list[Axis]:
        """The steps from one piece to the next, if a piece is so long in `along` and so high in `across`."""
        across = [] if self.across == UNIT else [self.across.in_steps_of(height)]
        return [self.along.in_steps_of(width), *across, *self.outer]


def layout_for(shape: tuple[int, ...], x_strides: Axes, y_strides: Axes, axes: Axes) -> Layout | None:
    """Orders the axes of a non-empty tensor by the output's memory, and joins those that can be walked as one.

    None if the input, the output and the mask are each one run, so that the contiguous kernel serves.
    """
    sizes = mask_shape(shape, axes)
    mask_strides = [math.prod(sizes[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(sizes)]
    joined: list[Axis] = []
    for axis in sorted(map(Axis, shape, x_strides, y_strides, mask_strides), key=lambda axis: axis.y):
        if axis.size == 1:
            continue
        if joined and joined[-1].in_steps_of(joined[-1].size)[1:] == axis[1:]:
            joined[-1] = joined[-1]._replace(size=joined[-1].size * axis.size)
        else:
            joined.append(axis)
    along, *outer = joined or [Axis(1, 1, 1, 1)]
    if not outer and along[1:] == (1, 1, 1):
        return None
    across = outer.pop([axis.mask for axis in outer].index(1)) if along.mask > 1 else UNIT
    return Layout(along, across, tuple(outer), math.prod(sizes))
