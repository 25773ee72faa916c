"""Reading keypoints from heat maps."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape

LEAST_CURVATURE = 1e-4  # of the Hessian's determinant; a flatter peak stays at its pixel
LONGEST_STEP = 1.5  # in pixels: the edge of the 3 x 3 patch that the fit describes


@operator("heatmaps boxes -> keypoints")
class HeatmapMaxKeypoint(Operator):
    """Find the peak of each heat map, to a fraction of a pixel, and place it in its box.

    `heatmaps` is (boxes, keypoints, height, width) and the output (boxes, 4, keypoints): x, y, the peak's
    value, and with `should_output_softmax` the highest pixel's probability, or else 0.
    """

    chooses = True

    should_output_softmax: bool = False

    def infer(self, heatmaps: Spec, boxes: Spec) -> Spec:
        require(
            heatmaps.ndim == 4 and min(heatmaps.shape[2:]) >= 2,
            f"heatmaps should be NCHW and at least 2 x 2, got shape {heatmaps.shape}",
        )
        require_shape("boxes", boxes, (heatmaps.shape[0], 4))
        return heatmaps.like((heatmaps.shape[0], 4, heatmaps.shape[1]))

    def reference(self, heatmaps: Array, boxes: Array) -> Array:
        count, keypoints, height, width = heatmaps.shape
        planes = heatmaps.reshape(count, keypoints, height * width)
        row, column = np.divmod(planes.argmax(2), width)
        around = neighbours(row, height)[:, :, :, None] * width + neighbours(column, width)[:, :, None]
        patches = np.take_along_axis(planes, around.reshape(count, keypoints, 9), 2)
        dx, dy, peak = _fit_peak(np.moveaxis(patches, 2, 0).reshape(3, 3, count, keypoints))
        x1, y1, x2, y2 = boxes.T[..., None]
        x = x1 + (column + 0.5 + dx) * np.maximum(x2 - x1, 1) / width
        y = y1 + (row + 0.5 + dy) * np.maximum(y2 - y1, 1) / height
        probability = np.zeros_like(peak)
        if self.should_output_softmax:
            probability = 1 / np.exp(planes - planes.max(2, keepdims=True)).sum(2)
        return np.stack([x, y, peak, probability], 1)


def neighbours(at: Array, size: int) -> Array:
    """Each position with the one before and the one after, reflected at the edges."""
    return np.asarray(size - 1 - abs(size - 1 - abs(at[..., None] + [-1, 0, 1])))


def _fit_peak(f: Array) -> tuple[Array, Array, Array]:
    """One Newton step from the middle of 3 x 3 patches, and the value that their quadratic has there."""
    gx, gy = (f[1, 2] - f[1, 0]) / 2, (f[2, 1] - f[0, 1]) / 2
    xx, yy = f[1, 0] - 2 * f[1, 1] + f[1, 2], f[0, 1] - 2 * f[1, 1] + f[2, 1]
    xy = (f[2, 2] - f[2, 0] - f[0, 2] + f[0, 0]) / 4
    determinant = xx * yy - xy * xy
    step = np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) / determinant
    step[:, abs(determinant) < LEAST_CURVATURE] = 0
    dx, dy = step / np.maximum(abs(step).max(0) / LONGEST_STEP, 1)
    return dx, dy, f[1, 1] + gx * dx + gy * dy + (xx * dx * dx + yy * dy * dy) / 2 + xy * dx * dy
