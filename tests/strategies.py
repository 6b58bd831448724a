"""Ratios, keys and layouts for property tests."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from c2dropout import Key

ratios = st.one_of(st.floats(0, 1), st.sampled_from([0.0, 1e-6, 0.1, 0.5, 1 - 1e-9, 1.0]))
keys = st.builds(Key, st.integers(0, 2**64 - 1), st.integers(0, 2**62 - 1).map(lambda counter: 4 * counter))


class View(NamedTuple):
    """A way to lay a shape out in memory."""

    shape: tuple
    order: tuple
    """The axes, slowest in memory first."""
    steps: tuple
    """For each axis: 1, or 2 to skip every other element, or 0 to expand."""
    padding: int
    """Unused elements after each run along the fastest axis."""
    offset: int

    def strides(self):
        strides, stride = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis] = stride * self.steps[axis]
            stride *= max(1, self.shape[axis] * self.steps[axis])
            stride += self.padding if axis == self.order[-1] else 0
        return strides, stride

    @property
    def is_dense(self):
        return set(self.steps) <= {1} and not self.padding

    def random(self, dtype, device):
        strides, size = self.strides()
        storage = torch.randn(self.offset + size, dtype=torch.float64).to(device, dtype)
        return storage.as_strided(self.shape, strides, self.offset)


@st.composite
def shapes(draw, min_size=1):
    sizes, room = [], 40_000
    for _ in range(draw(st.integers(0, 5))):
        sizes.append(draw(st.sampled_from([n for n in (1, 2, 3, 7, 8, 16, 20, 49, 64, 200, 1100) if n <= room])))
        room //= sizes[-1]
    if sizes and min_size == 0 and draw(st.integers(0, 19)) == 19:
        sizes[0] = 0
    return tuple(draw(st.permutations(sizes)))


@st.composite
def views(draw, shape, expanded=True):
    rank, dense = len(shape), draw(st.booleans())
    steps = [1] * rank if dense else [draw(st.sampled_from([1, 1, 2, 0 if expanded else 1])) for _ in shape]
    padding = 0 if dense else draw(st.sampled_from([0, 1, 8]))
    order = draw(st.permutations(range(rank)))
    return View(shape, tuple(order), tuple(steps), padding, draw(st.sampled_from([0, 0, 1, 2, 4])))


@st.composite
def shards(draw, shape):
    """The shape of a larger tensor, and a place in it for one of this shape."""
    margins = st.sampled_from([0, 0, 0, 1, 3, 8, 64])
    start = [draw(margins) for _ in shape]
    return [size + before + draw(margins) for size, before in zip(shape, start, strict=True)], start


def shared_axes(shape):
    some = st.sets(st.integers(0, len(shape) - 1)).map(lambda axes: tuple(sorted(axes))) if shape else st.nothing()
    return st.one_of(st.just(()), some)
