"""The sliding window of a convolution or a pool: its arguments, and where it falls on an input of a given size."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout.core import Operator
from c2dropout.operators.tensor.orders import ORDER

Sizes = tuple[int, ...]


def spellings(name: str) -> list[str]:
    """The arguments that set one thing: for each axis, for all axes at once, and by the axis or side of an image."""
    return [f"{name}s", name, *(f"{name}_{letter}" for letter in ("tlbr" if name == "pad" else "hw"))]


WINDOW_ARGUMENTS = {
    **dict.fromkeys(spellings("kernel"), "The window's size: a list by axis, one for all axes, or height and width"),
    **dict.fromkeys(spellings("stride"), "The step between windows (1)"),
    **dict.fromkeys(spellings("dilation"), "The step within a window (1). Only Conv allows another"),
    **dict.fromkeys(spellings("pad"), "The padding (0): all starts then all ends, one for all, or by side"),
    **ORDER,
    "legacy_pad": "Chooses the pads: 1 is none (VALID), 2 is SAME, and 3 rounds up as Caffe's pooling does",
    "global_pooling": "The window is the whole input",
}


class LegacyPad(enum.IntEnum):
    NOTSET = 0
    VALID = 1
    SAME = 2
    CAFFE_LEGACY_POOLING = 3


class Setting:
    """One of kernel, stride, pad and the like, from the first of its spellings that the operator has whole."""

    def __init__(self, op: Operator, name: str, least: int, default: int | None = None) -> None:
        """With a `default`, it refuses a spelling that is not used and says something else."""
        self._name, self._default = name, default or 0
        listed, single, *self._parts = spellings(name)
        self._given = {each: op.args.int(each) for each in (single, *self._parts) if each in op.args}
        has_all_parts = all(part in self._given for part in self._parts)
        self.values: list[int] = op.args.ints(listed, [])
        self._for_all_axes = not self.values and single in self._given
        self._source = listed if self.values else single if self._for_all_axes else None
        if self._for_all_axes:
            self.values = [self._given[single]]
        elif not self.values and has_all_parts:
            self.values = [self._given[part] for part in self._parts]
        if any(value < least for value in self.values):
            raise ValueError(f"{name} must be at least {least}, got {self.values}")

        # Caffe2's helpers write `kernel` beside `kernels`, and its published nets have `pad` beside the four sides.
        if name in ("kernel", "pad"):
            self._given.pop(single, None)
        if name == "pad" and has_all_parts and self._for_all_axes:
            self._given.clear()
        if default is not None:
            self.refuse_unused(self.values or [default])

    def refuse_unused(self, used: Sequence[int]) -> None:
        """`used` has the values in force, or one for all axes."""
        for spelling, value in self._given.items():
            is_for_one_axis = spelling in self._parts and len(used) == len(self._parts)
            if set([used[self._parts.index(spelling)]] if is_for_one_axis else used) == {value}:
                continue
            if self._source:
                raise ValueError(f"{spelling}={value} contradicts {self._source}; give only one of them")
            missing = " and ".join(part for part in self._parts if part not in self._given)
            raise ValueError(
                f"{spelling}={value} has no effect without {missing}; give that too, "
                f"or leave {spelling} out to get what Caffe2 computed"
            )

    def differs_from(self, usual: int) -> bool:
        return any(value != usual for value in self.values)

    def expand(self, count: int) -> Sizes:
        if self._for_all_axes or not self.values:
            return tuple(self.values or [self._default]) * count
        if len(self.values) != count:
            raise ValueError(f"{self._name}s must have {count} values for this input, got {self.values}")
        return tuple(self.values)


@dataclass(frozen=True)
class Geometry:
    """Each field has a value for each spatial axis. A negative pad skips elements."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    before: Sizes
    after: Sizes
    output: Sizes


def pad(tensor: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Tensor:
    """Lengthens the last axes at each end, or shortens them where an amount is negative."""
    amounts = [amount for pair in zip(reversed(before), reversed(after), strict=True) for amount in pair]
    return torch.constant_pad_nd(tensor, amounts, value) if any(amounts) else tensor


def crop(tensor: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    return pad(tensor, [-amount for amount in before], [-amount for amount in after])


class Window:
    def __init__(self, op: Operator, rank: int | None = None) -> None:
        """`rank` is the number of spatial axes, for an operator whose name states it."""
        self._ranks = (rank,) if rank else (1, 2, 3)
        self.is_global = op.args.bool("global_pooling", False)
        self.kernel = Setting(op, "kernel", 0 if self.is_global else 1)
        self.stride, self.dilation = Setting(op, "stride", 1, default=1), Setting(op, "dilation", 1, default=1)
        self.pads = Setting(op, "pad", 0, default=0)
        if self.kernel.values and not self.is_global:
            self.kernel.refuse_unused(self.kernel.values)
        if not 0 <= (legacy := op.args.int("legacy_pad", 0)) <= 3:
            raise ValueError(f"legacy_pad must be 0, 1 (VALID), 2 (SAME) or 3 (Caffe's pooling), got {legacy}")
        self.legacy = LegacyPad(legacy)
        padded, dilated = self.pads.differs_from(0), self.dilation.differs_from(1)
        if self.is_global and (padded or dilated or self.stride.differs_from(1)):
            raise ValueError("global_pooling takes no pad, stride or dilation")
        if padded and self.legacy in (LegacyPad.VALID, LegacyPad.SAME):
            raise ValueError(f"legacy_pad={legacy} chooses the pads, so they cannot be given too")
        if dilated and self.legacy in (LegacyPad.SAME, LegacyPad.CAFFE_LEGACY_POOLING):
            raise ValueError(f"legacy_pad={legacy} does not work with dilation")

    def rank_of(self, shape: Sequence[int]) -> int:
        if len(shape) - 2 not in self._ranks:
            allowed = " or ".join(str(rank + 2) for rank in self._ranks)
            raise ValueError(f"the input must have {allowed} dimensions, got {len(shape)}")
        return len(shape) - 2

    def kernel_for(self, shape: Sequence[int], of_filters: Sequence[int] = ()) -> Sizes:
        rank = self.rank_of(shape)
        kernel = tuple(shape[2:]) if self.is_global else self.kernel.expand(rank)
        if of_filters and (self.is_global or self.kernel.values) and kernel != tuple(of_filters):
            raise ValueError(f"the kernel is {list(kernel)}, but the filters' is {list(of_filters)}")
        if of_filters and not self.is_global:
            self.kernel.refuse_unused(of_filters)
        return tuple(of_filters) or kernel

    def place(self, shape: Sequence[int], of_filters: Sequence[int] = ()) -> Geometry:
        """`shape` is the input's, channels first. `of_filters` is the kernel that a convolution's weights have."""
        kernel = self.kernel_for(shape, of_filters)
        rank = len(kernel)
        strides, dilations = self.stride.expand(rank), self.dilation.expand(rank)
        pads = self.pads.expand(2 * rank)
        spans = [dilation * (width - 1) + 1 for width, dilation in zip(kernel, dilations, strict=True)]
        axes = map(self._along_axis, shape[2:], spans, strides, pads[:rank], pads[rank:])
        before, after, output = zip(*axes, strict=True)
        if any(size < 1 for size in (*output, *shape[2:])):
            raise ValueError(f"a window of {spans} does not fit in sizes {list(shape[2:])} with pads {list(pads)}")
        return Geometry(kernel, strides, dilations, before, after, output)

    def _along_axis(self, size: int, span: int, stride: int, before: int, after: int) -> tuple[int, int, int]:
        """The two pads, and the number of windows."""
        if self.legacy is LegacyPad.SAME:
            count = -(-size // stride)
            total = (count - 1) * stride + span - size
            before = int(total / 2)
            return before, total - before, count
        if self.legacy is LegacyPad.CAFFE_LEGACY_POOLING:
            # Caffe has one pad for both ends and rounds up, but starts no window in that pad.
            count = -(-(size + 2 * before - span) // stride) + 1
            if before and (count - 1) * stride >= size + before:
                count -= 1
            return before, max(before, (count - 1) * stride + span - size - before), count
        return before, after, (size + before + after - span) // stride + 1
