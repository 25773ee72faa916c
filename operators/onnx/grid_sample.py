"""ONNX's GridSample."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.onnx.resize import cubic_weights
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require

FAR = 2.0**30  # a position beyond this is taken to be there, and NaN to be at -FAR
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


@operator("x grid:float -> y")
class OnnxGridSample(Operator):
    """Read x at the points of `grid`, which is (batch, *outputs, coordinates), with the last axis's first.

    Coordinates run from -1 to 1 between the image's edges, or with `align_corners` its outer pixel centres.
    """

    mode: Literal["nearest", "linear", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: Spec, grid: Spec) -> Spec:
        fits = x.ndim == grid.ndim > 2 and grid.shape[-1] == x.ndim - 2 and grid.shape[0] == x.shape[0]
        require(fits, f"a grid of shape {grid.shape} does not fit x, of shape {x.shape}")
        require(all(x.shape[2:]), f"cannot sample an empty image, of shape {x.shape}")
        return x.like((*x.shape[:2], *grid.shape[1:-1]))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return int(2 * _TAPS[self.mode] ** (inputs[0].ndim - 2)) * outputs[0].size

    def reference(self, x: Array, grid: Array) -> Array:
        axes = [self._taps(grid[..., -1 - k], size) for k, size in enumerate(x.shape[2:])]
        pixels, samples = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * len(axes))
        y: Any = 0
        for taps in itertools.product(*axes):
            places, weights, inside = zip(*taps)
            term = pixels[samples, *places] * np.prod(weights, 0)[..., None]
            y = y + np.where(np.all(inside, 0)[..., None], term, 0)
        return np.moveaxis(np.asarray(y), -1, 1)

    def _taps(self, coordinates: Array, size: int) -> list[tuple[Array, Array, Array]]:
        """Along one axis, each tap's pixel, its weight, and whether it counts."""
        at = (coordinates + 1) / 2 * (size - 1) if self.align_corners else ((coordinates + 1) * size - 1) / 2
        at = np.minimum(np.fmax(at, -FAR), FAR)
        at = at if self.mode == "cubic" else self._folded(at, size)
        low, count, taps = np.rint(at) if self.mode == "nearest" else np.floor(at), _TAPS[self.mode], []
        for step in range(count // 2 - count + 1, count // 2 + 1):
            distance, place = abs(at - low - step), self._folded(low.astype(float) + step, size)
            weight = cubic_weights(distance, -0.75) if count == 4 else 1 - distance * (count - 1)
            taps.append((place.clip(0, size - 1).astype(np.intp), weight, (place >= 0) & (place < size)))
        return taps

    def _folded(self, at: Array, size: int) -> Array:
        """The positions within the image that the padding repeats."""
        if self.padding_mode == "reflection":
            edge, span = (0, max(size - 1, 1)) if self.align_corners else (-0.5, size)
            at = edge + span - abs((at - edge) % (2 * span) - span)
        return at if self.padding_mode == "zeros" else at.clip(0, size - 1)
