"""R-FCN's pooling of regions, in which each bin reads channels of its own."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recaffe.operators.base import Linear
from recaffe.operators.checks import require_positive
from recaffe.operators.detection.boxes import image_indices
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, INT32, Array, Shape, Spec, require
from recaffe.proto import OperatorError


@operator("x rois:float -> y channels?", gradient="x rois:float channels:int dy -> dx")
class PSRoIPool(Linear):
    """R-FCN's position-sensitive average pooling: each bin of a box reads channels of its own.

    x has `output_dim` * `group_size`² channels, in the order of y's last three axes. `channels` is the one
    that each output read. A box is rounded to whole pixels before it is scaled, and includes its far corner.
    """

    rows_are_boxes = True

    spatial_scale: float = 1.0
    group_size: int = 1
    output_dim: int = 1

    def infer(self, x: Spec, rois: Spec) -> tuple[Spec, Spec]:
        require(min(self.group_size, self.output_dim) >= 1, "group_size and output_dim must be at least 1")
        require_positive("spatial_scale", self.spatial_scale)
        channels = math.prod(self.grid)
        require(
            x.ndim == 4 and x.shape[1] == channels,
            f"x should be NCHW with {channels} channels, got {x.shape}",
        )
        require(rois.shape[1:] == (5,), f"rois should have 5 columns, got shape {rois.shape}")
        shape = (rois.shape[0], *self.grid)
        return x.like(shape), Spec(shape, INT32)

    @property
    def grid(self) -> Shape:
        return self.output_dim, self.group_size, self.group_size

    def reference(self, x: Array, rois: Array) -> tuple[Array, Array]:
        x, y = x.reshape(len(x), *self.grid, *x.shape[2:]), np.zeros((len(rois), *self.grid))
        for place, window in self._bins(rois, x.shape):
            y[place] = x[window].mean((1, 2), FLOAT64)
        return y, np.broadcast_to(np.arange(math.prod(self.grid)).reshape(self.grid), y.shape)

    def backward(self, x: Array, rois: Array, dy: Array) -> Array:
        dx = np.zeros((len(x), *self.grid, *x.shape[2:]))
        for place, window in self._bins(rois, dx.shape):
            dx[window] += dy[place][:, None, None] / np.float64(dx[window][0].size)
        return dx

    def _bins(self, rois: Array, shape: Shape) -> Iterator[tuple[Any, Any]]:
        """For each bin with pixels, its place in y and its window in x, whose channels are split as y's."""
        whole = np.trunc(rois[:, 1:] + np.copysign(0.5, rois[:, 1:])) + np.array([0, 0, 1, 1], rois.dtype)
        for roi, (image, box) in enumerate(zip(image_indices(rois, shape[0]), whole * self.spatial_scale)):
            if not np.isfinite(box[2:] - box[:2]).all():
                raise OperatorError(
                    f"RoI {roi}, {rois[roi].tolist()}, is invalid: a coordinate is not finite"
                )
            spans = self._axis(box[1], box[3], shape[-2]), self._axis(box[0], box[2], shape[-1])
            for (i, rows), (j, columns) in itertools.product(*spans):
                yield (roi, slice(None), i, j), (image, slice(None), i, j, rows, columns)

    def _axis(self, start: Any, end: Any, size: int) -> list[tuple[int, slice]]:
        step = np.maximum(end - start, 0.1) / start.dtype.type(self.group_size)
        edges = (np.arange(self.group_size + 1, dtype=start.dtype) * step + start).clip(0, size)
        spans = (slice(math.floor(low), math.ceil(high)) for low, high in itertools.pairwise(edges))
        return [(index, span) for index, span in enumerate(spans) if span.start < span.stop]
