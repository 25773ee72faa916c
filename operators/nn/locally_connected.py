"""Convolution without shared weights."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators.layout import Window
from recaffe.operators.nn.convolution import Conv, Convolution
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Spec, require, require_shape


@operator("x w b? -> y", gradient="x w dy -> dw db dx?", aliases=["LC1D", "LC2D", "LC3D"])
class LC(Convolution):
    """Conv with filters and a bias for each output pixel: w and b have the output's spatial axes in front."""

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        rank = len(self.split(x)[2])
        require(self.group == 1, "a locally connected layer has no groups")
        require(w.ndim == rank + x.ndim, f"w should have {rank + x.ndim} axes, got shape {w.shape}")
        y = Conv(**self.arguments()).infer(x, w.like(w.shape[rank:]))
        _, channels, size = self.split(y)
        require_shape("w", w, size + w.shape[rank:])
        if b:
            require_shape("b", b, (*size, channels))
        return y

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * math.prod(inputs[1].shape[inputs[0].ndim - 1 :])

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"b": given["w"].like(given["w"].shape[: given["x"].ndim - 1])}

    def reference(self, x: Array, w: Array, b: Array | None = None) -> Array:
        window, patches, filters = self._by_pixel(x, w)
        y = (
            (patches @ filters.swapaxes(1, 2))
            .swapaxes(0, 1)
            .reshape(len(x), *window.output, filters.shape[1])
        )
        return self.from_nchw(np.moveaxis(y if b is None else y + b, -1, 1))

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        window, patches, filters = self._by_pixel(x, w)
        dy = self.to_nchw(dy).reshape(len(x), *filters.shape[1::-1]).transpose(2, 0, 1)
        axes, shape = self._axes(window), (*self.to_nchw(x).shape[:2], *window.output, *window.kernel)
        dpatches = (dy @ filters).reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
        return self.from_nchw(window.scatter(dpatches)), dy.swapaxes(1, 2) @ patches, dy.sum(1, FLOAT64)

    def _by_pixel(self, x: Array, w: Array) -> tuple[Window, Array, Array]:
        """For each output pixel, a matrix with a row for each image and one with a row for each filter."""
        x, rank = self.to_nchw(x), x.ndim - 2
        window = self.window(x.shape[2:], self.split(Spec(w.shape[rank:]))[2])
        pixels, depth = math.prod(window.output), x.shape[1] * window.taps
        patches = window.patches(x).transpose(self._axes(window)).reshape(pixels, len(x), depth)
        return window, patches, w.reshape(pixels, w.shape[rank], depth)

    def _axes(self, window: Window) -> list[int]:
        """The axes of `Window.patches`, ordered by output pixel, by image, and then as in a filter."""
        rank = len(window.size)
        taps = range(2 + rank, 2 + 2 * rank)
        return [*range(2, 2 + rank), 0, *([1, *taps] if self.order == "NCHW" else [*taps, 1])]
