"""Draws images and feature maps in pyplot's current axes. Only drawing needs matplotlib."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from c2dropout.files.tensors import Array

__all__ = ["NCHW", "NHWC", "ChannelFirst", "ChannelLast", "PatchVisualizer"]


def ChannelFirst(arr: Array) -> Array:
    """A view of HWC or NHWC data as CHW or NCHW."""
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: Array) -> Array:
    """A view of CHW or NCHW data as HWC or NHWC."""
    return np.moveaxis(arr, -3, -1)


def _draw(image: Array, cmap: Any, **options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('visualize needs matplotlib: pip install "c2dropout[drawing]"') from error
    return pyplot.imshow(image, cmap="gray" if cmap is None and image.ndim == 2 else cmap, **options)


class PatchVisualizer:
    """Each `Show` method returns the image that it drew. A patch is HW, HWC with 1 or 3 channels, or a flat square."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def get_patch_shape(self, patch: Array) -> tuple[int, ...]:
        """The shape of the square, grey or else in colour, that has this many values."""
        for colours in ((), (3,)):
            side = math.isqrt(patch.size // math.prod(colours))
            if math.prod(shape := (side, side, *colours)) == patch.size:
                return shape
        raise ValueError(f"a flat patch must be a square of 1 or 3 channels, got {patch.size} values")

    def _picture(self, patch: Array) -> Array:
        if patch.ndim == 1:
            return patch.reshape(self.get_patch_shape(patch))
        if patch.ndim < 2 or patch.shape[2:] not in ((), (1,), (3,)):
            raise ValueError(f"a patch must be HW, or HWC with 1 or 3 channels, got shape {list(patch.shape)}")
        return patch[..., 0] if patch.shape[2:] == (1,) else patch

    def ShowSingle(self, patch: Array, cmap: Any = None) -> Array:
        """Draws one patch."""
        _draw(image := self._picture(patch), cmap)
        return image

    def ShowMultiple(self, patches: Array, ncols: int | None = None, cmap: Any = None, bg_func: Any = np.mean) -> Array:
        """Draws a grid of patches, `gap` pixels apart, on a background of `bg_func(patches)`."""
        pictures = [self._picture(patch) for patch in patches]
        if not pictures:
            raise ValueError("there are no patches to show")
        columns = ncols or math.ceil(math.sqrt(len(pictures)))
        height, width, *colours = pictures[0].shape
        cells = np.empty((-(-len(pictures) // columns), height + self.gap, columns, width + self.gap, *colours))
        cells[...] = bg_func(patches)
        for position, picture in enumerate(pictures):
            cells[position // columns, :height, position % columns, :width] = picture
        image = cells.reshape(-1, columns * (width + self.gap), *colours)[: -self.gap or None, : -self.gap or None]
        _draw(image, cmap, interpolation="nearest").axes.set_axis_off()
        return image

    def ShowImages(self, patches: Array, *args: Any, **kwargs: Any) -> Array:
        """As ShowMultiple, with the values stretched to lie between 0 and 1."""
        raised = patches.astype(float) - patches.min()
        return self.ShowMultiple(raised / (raised.max() or 1), *args, **kwargs)

    def ShowChannels(self, patch: Array, cmap: Any = None, bg_func: Any = np.mean) -> Array:
        """Draws each channel of one HWC patch in grey."""
        if patch.ndim != 3:
            raise ValueError(f"ShowChannels takes one patch with three axes, got shape {list(patch.shape)}")
        return self.ShowMultiple(ChannelFirst(patch), None, cmap, bg_func)


def _shortcuts(to_hwc: Callable[[Array], Array] | None) -> list[Any]:
    def shortcut(method: Callable[..., Array]) -> Any:
        def show(patch: Array, *args: Any, **kwargs: Any) -> None:
            method(PatchVisualizer(), to_hwc(patch) if to_hwc else patch, *args, **kwargs)

        show.__doc__ = method.__doc__
        return staticmethod(show)

    return [shortcut(getattr(PatchVisualizer, f"Show{kind}")) for kind in ("Single", "Multiple", "Images", "Channels")]


class NHWC:
    """PatchVisualizer's methods as functions that return nothing, so that a notebook prints no array."""

    ShowSingle, ShowMultiple, ShowImages, ShowChannels = _shortcuts(None)


class NCHW:
    """As NHWC, for data whose channels come before its rows."""

    ShowSingle, ShowMultiple, ShowImages, ShowChannels = _shortcuts(ChannelLast)
