"""Regions on a fixed grid, for image retrieval."""

import numpy as np

from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec

_MOST_EXTRA = 6


@operator("x -> rois")
class RMACRegions(Ordered):
    """R-MAC's squares (Tolias and others, 2016), as RoIs: at each of `scales` sizes, a grid over each image.

    The longer side has extra squares, so many that the largest overlap by about `overlap`.
    """

    types, keeps_type = "any", False

    scales: int = 3
    overlap: float = 0.4

    def infer(self, x: Spec) -> Spec:
        batch, _, size = self.split(x, space=2)
        return Spec((batch * sum(rows * columns for _, rows, columns in self._grids(*map(int, size))), 5))

    def reference(self, x: Array) -> Array:
        height, width = self.to_nchw(x).shape[2:]
        boxes = []
        for side, rows, columns in self._grids(height, width):
            left, top = np.meshgrid(
                _starts(width - side, columns), _starts(height - side, rows), indexing="ij"
            )
            boxes.append(np.stack([left, top, left + side - 1, top + side - 1], -1).reshape(-1, 4))
        each = np.concatenate(boxes)
        return np.column_stack([np.arange(len(x)).repeat(len(each)), np.tile(each, (len(x), 1))])

    def _grids(self, height: int, width: int) -> list[tuple[int, int, int]]:
        """The side of the squares at each scale, and how many there are down and across."""
        short, counts = min(height, width), np.arange(1, _MOST_EXTRA + 1)
        overlaps = (short - np.float32(abs(height - width) / counts)) / max(short, 1)
        extra = int(counts[np.abs(overlaps - np.float32(self.overlap)).argmin()])
        return [
            (2 * short // (level + 1), level + extra * (height > width), level + extra * (width > height))
            for level in range(1, min(self.scales + 1, 2 * short))
        ]


def _starts(room: int, count: int) -> Array:
    return (np.float32(room / max(count - 1, 1)) * np.arange(count, dtype=np.float32)).astype(int)
