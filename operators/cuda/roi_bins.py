"""The tables from which RoIAlign works.

As on the CPU, a bin is (row weights) x (pixels) x (column weights). Each row and each column of bins has a
span of *lines*. Those are the image's rows or columns, unless a box is *sparse*: its samples are far apart,
and a list gives the two pixels of each. Neighbouring spans share at most two lines, so bin b keeps its
weights from (first line + 2 b) on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import FLAG, per_element
from recaffe.operators.cuda.scalars import (
    HALF,
    INFINITY,
    MOST_ELEMENTS,
    ONE,
    ZERO,
    Pointer,
    Real,
    device_function,
    f32,
    narrow,
    split,
)
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.spec import INT32, Shape
from recaffe.operators.symbolic import greatest, least, power_of_two

# More samples along a box than float32 can number exactly are left to the reference.
_MOST_SAMPLES = f32(1 << 22)
# With fewer bins than this, threads share a bin. More would find nothing to do in a small box.
_BUSY_THREADS = 1 << 14


class Boxes(NamedTuple):
    corners: Pointer
    pitch: int
    scale: Real
    aligned: bool
    indices: Pointer  # of their images
    index_pitch: int  # 0 if all are in the first
    batch: int


class Bins(NamedTuple):
    """The bins along one axis of the image."""

    size: int
    bins: int
    ratio: int
    corner: int  # where a box has its start along this axis
    most_listed: int  # the lines of a sparse box
    extents: Pointer  # for each box: its number of lines, and whether it is sparse
    spans: Pointer  # for each box and bin: its first line, and its number of taps
    pixels: Pointer  # for each line of a sparse box
    weights: Pointer

    @property
    def most_taps(self) -> int:
        """In a bin of a box that just covers the image."""
        return least(-(-self.size // self.bins) + 1, 2 * self.ratio or self.size)  # type: ignore[no-any-return]


class Tables(NamedTuple):
    images: Pointer  # of each box
    rows: Bins
    columns: Bins


@device_function
def span(axis: Bins, roi: int, index: int) -> tuple[int, int, int]:
    """A bin's first line, its number of taps, and where their weights are kept."""
    at = narrow(2 * (roi * axis.bins + index))
    first = axis.spans[at]
    return first, axis.spans[at + 1], kept_at(axis, roi, index, first)


@device_function
def kept_at(axis: Bins, roi: int, index: int, line: int) -> int:
    return narrow(roi * (axis.size + 2 * axis.bins) + 2 * index + line)


@device_function
def pixel_at(axis: Bins, roi: int, is_sparse: bool, line: int) -> int:
    return narrow(axis.pixels[narrow(roi * axis.most_listed + line)] if is_sparse else line)


@device_function
def _scaled(boxes: Boxes, value: Real) -> Real:
    """The choice keeps the product from fusing with the shift, so it rounds as in the reference."""
    product = value * boxes.scale
    return (product if abs(product) < INFINITY else INFINITY) - (HALF if boxes.aligned else ZERO)


@device_function
def _grid(boxes: Boxes, axis: Bins, roi: int) -> tuple[Real, Real, Real, bool]:
    """Where a box starts, the step between samples, the samples in a bin, and whether all is usable."""
    low, high = (
        boxes.corners[roi * boxes.pitch + axis.corner],
        boxes.corners[roi * boxes.pitch + axis.corner + 2],
    )
    start, bins = _scaled(boxes, low), f32(axis.bins)
    extent = _scaled(boxes, high) - start
    valid = math.isfinite(extent) and not (boxes.aligned and high < low)
    extent = extent if boxes.aligned else max(extent, ONE)
    count = f32(axis.ratio) if axis.ratio else f32(math.ceil(min(extent / bins, _MOST_SAMPLES)))
    return start, extent / (bins * count), count, valid and count * bins < _MOST_SAMPLES


@device_function
def _sample(start: Real, step: Real, number: int, size: int) -> tuple[int, Real, bool]:
    """The pixel before a sample, how far it is past that, and whether it counts as inside the image."""
    at = start + (f32(number) + HALF) * step
    near = min(max(at, ZERO), f32(size - 1))
    return min(int(near), size - 1), near - f32(int(near)), -ONE <= at <= f32(size)


@device_function
def _weight(pixel: int, start: Real, step: Real, low: int, high: int, size: int) -> Real:
    """What the samples from `low` to `high` take from a pixel. Only those near it are visited."""
    if step > ZERO:
        nearest, furthest = (f32(pixel - 1) - start) / step - f32(2), (f32(pixel + 1) - start) / step + f32(2)
        low, high = int(min(max(nearest, f32(low)), f32(high))), int(min(max(furthest, f32(low)), f32(high)))
    total = ZERO
    for number in range(low, high):
        before, past, inside = _sample(start, step, number, size)
        if inside:
            total += ONE - past if before == pixel else past if before + 1 == pixel else ZERO
    return total


@device_function
def _covered(start: Real, step: Real, low: int, high: int, size: int) -> tuple[int, int]:
    """The first pixel that the samples from `low` to `high` read, and the number up to their last."""
    if low == high:
        return 0, 0
    first = _sample(start, step, low, size)[0]
    return first, min(_sample(start, step, high - 1, size)[0] + 2, size) - first


@PerElement
def _measure(i: int, lanes: int, boxes: Boxes, tables: Tables, flag: Pointer) -> None:
    rest, lane = split(i, lanes)
    roi, index = split(rest, tables.rows.bins + tables.columns.bins)
    if index == lane == 0:
        image = f32(boxes.indices[roi * boxes.index_pitch]) if boxes.index_pitch else ZERO
        tables.images[roi] = int(image) if ZERO <= image < f32(boxes.batch) else 0
        if not ZERO <= image < f32(boxes.batch):
            flag[0] = 1
    axis, index = (
        (tables.rows, index) if index < tables.rows.bins else (tables.columns, index - tables.rows.bins)
    )
    start, step, samples, valid = _grid(boxes, axis, roi)
    if not valid:
        flag[0] = 1
    count = int(samples) if valid else 0
    low, high, lines = (
        index * count,
        (index + 1) * count,
        _covered(start, step, 0, count * axis.bins, axis.size)[1],
    )
    sparse = 2 * count * axis.bins < min(lines, axis.most_listed + 1)
    first, taps = (2 * low, 2 * count) if sparse else _covered(start, step, low, high, axis.size)
    if lane == 0:
        axis.spans[2 * (roi * axis.bins + index)], axis.spans[2 * (roi * axis.bins + index) + 1] = first, taps
        if index == 0:
            axis.extents[2 * roi], axis.extents[2 * roi + 1] = (
                2 * count * axis.bins if sparse else lines,
                sparse,
            )
    for line in range(first + lane, first + taps, lanes):
        pixel = line
        if sparse:
            low, high = line >> 1, (line >> 1) + 1
            pixel = _sample(start, step, low, axis.size)[0] + (line & 1)
            axis.pixels[roi * axis.most_listed + line] = min(pixel, axis.size - 1)
        weight = _weight(pixel, start, step, low, high, axis.size)
        axis.weights[kept_at(axis, roi, index, line)] = weight / samples


def is_supported(op: RoIAlign, shape: Shape, boxes: int) -> bool:
    """Whether it is the average, and the tables for an image of `shape` can be indexed in 32 bits."""
    taps = 2 * (sum(shape[2:]) + 2 * (op.pooled_h + op.pooled_w)) + (shape[0] * shape[2] + shape[3]) // 32
    return op.mode == "avg" and boxes * taps <= MOST_ELEMENTS // 4


def measure(
    op: RoIAlign, ctx: LoweringContext, shape: Shape, given: Sequence[Buffer], skip_gaps: bool
) -> Tables:
    """For an image of `shape`, channels first. `given` is the boxes, and perhaps their batch indices."""
    rois, *indices = given
    (count, pitch), axes = rois.shape, []
    corners = (1, 0) if op.box_order == "xyxy" else (0, 1)
    for size, bins, ratio, corner in zip(shape[2:], (op.pooled_h, op.pooled_w), op.ratios, corners):
        listed = least(2 * ratio * bins, size) if skip_gaps else 0
        extents, spans, pixels = (Buffer.new((count, n), INT32) for n in (2, 2 * bins, greatest(listed, 1)))
        weights = Buffer.new((count, size + 2 * bins))
        axes.append(Bins(size, bins, ratio, pitch - 4 + corner, listed, extents, spans, pixels, weights))
    images = (indices[0], 1) if indices else (rois, pitch if pitch == 5 else 0)
    boxes = Boxes(rois, pitch, op.spatial_scale, op.aligned, *images, shape[0])
    tables, bins = Tables(Buffer.new((count,), INT32), *axes), count * (op.pooled_h + op.pooled_w)
    taps = greatest(*(axis.most_taps if skip_gaps else axis.size // axis.bins for axis in axes))
    lanes = power_of_two(least(taps // 2, _BUSY_THREADS // bins))
    per_element(ctx, _measure, bins * lanes, lanes, boxes, tables, FLAG)
    return tables
