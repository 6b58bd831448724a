"""The sliding window of a convolution or a pool: its arguments, and where it falls on an input of a given size."""

import enum
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout.core import Operator

Sizes = tuple[int, ...]


def spellings(name: str) -> list[str]:
    """The arguments that set one thing: for each axis, for all axes at once, and by the axis or side of an image."""
    return [f"{name}s", name, *(f"{name}_{letter}" for letter in ("tlbr" if name == "pad" else "hw"))]


WINDOW_ARGUMENTS = (
    *(spelling for name in ("kernel", "stride", "dilation", "pad") for spelling in spellings(name)),
    "legacy_pad",
    "global_pooling",
    "order",
)


class LegacyPad(enum.IntEnum):
    NOTSET = 0
    VALID = 1
    SAME = 2
    CAFFE_LEGACY_POOLING = 3


class Setting:
    """One of kernel, stride, pad and the like, from the first of its spellings that the operator has."""

    def __init__(self, op: Operator, name: str, least: int) -> None:
        self._name = name
        listed, single, *parts = spellings(name)
        given = [part for part in parts if part in op.args]
        self.values: list[int] = op.args.ints(listed, [])
        self._for_all_axes = not self.values and single in op.args
        if self._for_all_axes:
            self.values = [op.args.int(single)]
        elif not self.values and given == parts:
            self.values = [op.args.int(part) for part in parts]
        elif not self.values and given and not op.definition.is_gradient_op:
            # Caffe2 ignores them too, so weights that were trained there expect it.
            missing = ", ".join(part for part in parts if part not in given)
            warnings.warn(f"{op.label}: {', '.join(given)} is ignored without {missing}", stacklevel=2)
        if any(value < least for value in self.values):
            raise ValueError(f"{name} must be at least {least}, got {self.values}")

    def differs_from(self, usual: int) -> bool:
        return any(value != usual for value in self.values)

    def expand(self, count: int, default: int) -> Sizes:
        if self._for_all_axes or not self.values:
            return tuple(self.values or [default]) * count
        if len(self.values) != count:
            raise ValueError(f"{self._name}s must have {count} values for this input, got {self.values}")
        return tuple(self.values)


@dataclass(frozen=True)
class Placement:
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
        self.stride, self.dilation = Setting(op, "stride", 1), Setting(op, "dilation", 1)
        self.pads = Setting(op, "pad", 0)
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
        kernel = tuple(shape[2:]) if self.is_global else self.kernel.expand(rank, 0)
        if of_filters and (self.is_global or self.kernel.values) and kernel != tuple(of_filters):
            raise ValueError(f"the kernel is {list(kernel)}, but the filters' is {list(of_filters)}")
        return tuple(of_filters) or kernel

    def place(self, shape: Sequence[int], of_filters: Sequence[int] = ()) -> Placement:
        """`shape` is the input's, channels first. `of_filters` is the kernel that a convolution's weights have."""
        kernel = self.kernel_for(shape, of_filters)
        rank = len(kernel)
        strides, dilations = self.stride.expand(rank, 1), self.dilation.expand(rank, 1)
        pads = self.pads.expand(2 * rank, 0)
        spans = [dilation * (width - 1) + 1 for width, dilation in zip(kernel, dilations, strict=True)]
        axes = map(self._along_axis, shape[2:], spans, strides, pads[:rank], pads[rank:])
        before, after, output = zip(*axes, strict=True)
        if min(*output, *shape[2:]) < 1:
            raise ValueError(f"a window of {spans} does not fit in sizes {list(shape[2:])} with pads {list(pads)}")
        return Placement(kernel, strides, dilations, before, after, output)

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
