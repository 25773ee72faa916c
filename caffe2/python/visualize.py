"""Showing images, filters and feature maps with pyplot: `visualize.NCHW.ShowMultiple(batch)`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.proto.errors import optional_module

__all__ = ["NCHW", "NHWC", "ChannelFirst", "ChannelLast", "PatchVisualizer"]


def ChannelFirst(arr: Array) -> Array:
    """HWC to CHW, for an image or a batch."""
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: Array) -> Array:
    """CHW to HWC, for an image or a batch."""
    return np.moveaxis(arr, -3, -1)


class PatchVisualizer:
    """Draws HW or HWC patches, `gap` pixels apart. Each method gives the image that it drew."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def ShowSingle(self, patch: Array, cmap: Any = None) -> Array:
        return _show(_as_image(patch), cmap)

    def ShowMultiple(
        self, patches: Any, ncols: int | None = None, cmap: Any = None, bg_func: Callable[..., Any] = np.mean
    ) -> Array:
        """A grid, on a background of `bg_func(patches)`."""
        images = np.array([_as_image(patch) for patch in patches])
        columns = ncols or math.ceil(math.sqrt(len(images)))
        rows, (height, width) = math.ceil(len(images) / columns), images.shape[1:3]
        down, across = height + self.gap, width + self.gap
        shape = (rows * down - self.gap, columns * across - self.gap, *images.shape[3:])
        grid = np.full(shape, bg_func(patches), float)
        for index, image in enumerate(images):
            row, column = divmod(index, columns)
            grid[row * down :, column * across :][:height, :width] = image
        return _show(grid, cmap)

    def ShowChannels(self, patch: Array, cmap: Any = None, bg_func: Callable[..., Any] = np.mean) -> Array:
        """A grid of one patch's channels."""
        return self.ShowMultiple(ChannelFirst(patch), cmap=cmap, bg_func=bg_func)


class _ChannelsFirst:
    """The same for CHW patches."""

    def ShowSingle(self, patch: Array, *args: Any, **kwargs: Any) -> Array:
        return NHWC.ShowSingle(ChannelLast(patch), *args, **kwargs)

    def ShowMultiple(self, patches: Array, *args: Any, **kwargs: Any) -> Array:
        return NHWC.ShowMultiple(ChannelLast(patches), *args, **kwargs)

    def ShowChannels(self, patch: Array, *args: Any, **kwargs: Any) -> Array:
        return NHWC.ShowChannels(ChannelLast(patch), *args, **kwargs)


NHWC, NCHW = PatchVisualizer(), _ChannelsFirst()


def _as_image(patch: Array) -> Array:
    if patch.ndim != 2 and patch.shape[2:] not in ((1,), (3,)):
        raise ValueError(f"a patch has one or three channels, got the shape {patch.shape}; try ShowChannels")
    return patch[..., 0] if patch.shape[2:] == (1,) else patch


def _show(image: Array, cmap: Any) -> Array:
    pyplot = optional_module("matplotlib.pyplot", "draw")
    shifted = image.astype(float) - image.min()
    pyplot.imshow(shifted / (shifted.max() or 1), cmap=cmap or "gray", interpolation="nearest")
    pyplot.axis("off")
    return image
