"""Average RoIAlign and its gradient.

As on the CPU, a bin is (row weights) x (pixels) x (column weights). A first kernel gives each row and each
column of bins a span of pixels, with a weight for each. Neighbouring spans share at most two pixels, so
the weight of pixel p in bin b is kept at p + 2 b.
"""

import math
from collections.abc import Sequence
from typing import Any

from recaffe.operators.buffer import Buffer
from recaffe.operators.cuda.elementwise import apply
from recaffe.operators.cuda.launch import CUDA, Check, lowered_flag, per_element, per_row
from recaffe.operators.cuda.movement import copy, from_planes, new_planes, planes
from recaffe.operators.cuda.shapes import (
    HALF,
    ONE,
    ZERO,
    PerElement,
    PerRow,
    Pointer,
    Real,
    device_function,
    f32,
    split,
)
from recaffe.operators.cuda.windows import pixel_of
from recaffe.operators.kernel import Site
from recaffe.operators.roi import RoIAlign
from recaffe.operators.spec import INT32, Shape

# More samples along a box than float32 can number exactly are left to the reference.
_MOST_SAMPLES = f32(1 << 22)
# With fewer outputs than this a thread for each would leave the GPU idle, if bins can be this large.
_FEW_OUTPUTS, _LARGE_BIN = 1 << 14, 1024

# Along one axis: the image's size, the number of bins, each bin's first and end pixel, and the weights.
Spans = tuple[int, int, Pointer, Pointer]


@PerElement
def _locate(roi: int, given: Pointer, step: int, batch: int, images: Pointer, flag: Pointer) -> None:
    index = f32(given[roi * step]) if step else ZERO
    valid = ZERO <= index < f32(batch)
    images[roi] = int(index) if valid else 0
    if not valid:
        flag[0] = 1


@PerElement
def _measure(
    i: int, boxes: Pointer, scaled: Pointer, pitch: int, aligned: int, ratio: int, axis: Spans, flag: Pointer
) -> None:
    """Both point at the first box's start along this axis.

    Scaling came first, so it rounds as in the reference.
    """
    size, bins, spans, weights = axis
    (roi, index), shift = split(i, bins), HALF if aligned else ZERO
    start = scaled[roi * pitch] - shift
    extent = (scaled[roi * pitch + 2] - shift) - start
    valid = math.isfinite(extent) and not (aligned and boxes[roi * pitch + 2] < boxes[roi * pitch])
    extent = extent if aligned else max(extent, ONE)
    count = f32(ratio) if ratio else f32(math.ceil(min(extent / f32(bins), _MOST_SAMPLES)))
    first = stop = 0
    if not (valid and count * f32(bins) < _MOST_SAMPLES):
        flag[0], count = 1, ZERO
    step, own = extent / (f32(bins) * count), roi * (size + 2 * bins) + 2 * index
    low, high = f32(index) * count, f32(index + 1) * count
    if count > ZERO and step > ZERO:  # visit only the samples that can be inside the image
        low, high = (
            max(low, min((-ONE - start) / step - ONE, high)),
            min(high, max((f32(size) - start) / step + ONE, low)),
        )
    for sample in range(int(low), int(high)):
        at = start + (f32(sample) + HALF) * step
        if -ONE <= at <= f32(size):
            at = min(max(at, ZERO), f32(size - 1))
            pixel = int(at)
            first, stop = (first, stop) if stop else (pixel, pixel)
            while stop < min(pixel + 2, size):
                weights[own + stop], stop = ZERO, stop + 1
            weights[own + pixel] += (ONE - (at - f32(pixel))) / count
            if pixel + 1 < size:
                weights[own + pixel + 1] += (at - f32(pixel)) / count
    spans[2 * i], spans[2 * i + 1] = first, stop


@device_function
def _span(axis: Spans, roi: int, index: int) -> tuple[int, int, int]:
    """A bin's first and end pixel, and where its weight for pixel 0 would be."""
    size, bins, spans, _ = axis
    at = 2 * (roi * bins + index)
    return spans[at], spans[at + 1], roi * (size + 2 * bins) + 2 * index


@device_function
def _bin(i: int, images: Pointer, channels: int, rows: Spans, columns: Spans) -> tuple[Any, ...]:
    """For an output: where its plane starts, and its two spans."""
    plane, row, column = pixel_of(i, rows[1], columns[1])
    roi, channel = split(plane, channels)
    return (
        (images[roi] * channels + channel) * rows[0] * columns[0],
        _span(rows, roi, row),
        _span(columns, roi, column),
    )


@PerElement
def _align(
    i: int, x: Pointer, images: Pointer, channels: int, rows: Spans, columns: Spans, y: Pointer
) -> None:
    plane, (top, bottom, down), (left, right, across) = _bin(i, images, channels, rows, columns)
    total = ZERO
    for row in range(top, bottom):
        row_weight = rows[3][down + row]
        for column in range(left, right if row_weight != ZERO else left):
            weight = row_weight * columns[3][across + column]
            if weight != ZERO:
                total += weight * x[plane + row * columns[0] + column]
    y[i] = total


@PerRow
def _align_together(
    i: int, k: int, x: Pointer, images: Pointer, channels: int, rows: Spans, columns: Spans
) -> tuple[Real, Real]:
    plane, (top, bottom, down), (left, right, across) = _bin(i, images, channels, rows, columns)
    if k >= (bottom - top) * (right - left):
        return ZERO, ZERO
    row, column = split(k, right - left)
    weight = rows[3][down + top + row] * columns[3][across + left + column]
    return weight * x[plane + (top + row) * columns[0] + left + column] if weight != ZERO else ZERO, ZERO


@PerElement
def _spread(
    i: int, dy: Pointer, count: int, images: Pointer, channels: int, rows: Spans, columns: Spans, dx: Pointer
) -> None:
    """Each pixel gathers from the boxes in order. Atomic adds would give other bits on each run."""
    plane, row, column = pixel_of(i, rows[0], columns[0])
    (image, channel), total = split(plane, channels), ZERO
    for roi in range(count):
        for a in range(rows[1] if images[roi] == image else 0):
            top, bottom, down = _span(rows, roi, a)
            for b in range(columns[1] if top <= row < bottom else 0):
                left, right, across = _span(columns, roi, b)
                weight = rows[3][down + row] * columns[3][across + column] if left <= column < right else ZERO
                if weight != ZERO:
                    total += weight * dy[((roi * channels + channel) * rows[1] + a) * columns[1] + b]
    dx[i] = total


def _boxes(
    op: RoIAlign, site: Site, shape: Shape, rois: Buffer, indices: Sequence[Buffer]
) -> tuple[tuple[Any, ...], Check]:
    """The arguments that describe the boxes, and the check that all were valid."""
    (count, pitch), flag, images = rois.shape, lowered_flag(site), Buffer.new(rois.shape[:1], INT32)
    given = (indices[0], 1) if indices else (rois, pitch if pitch == 5 else 0)
    per_element(site, _locate, count, *given, shape[0], images, flag)
    scaled, axes = apply(site, "Mul", rois.shape, rois, op.spatial_scale), []
    columns = (1, 0) if op.box_order == "xyxy" else (0, 1)
    for size, bins, ratio, column in zip(shape[2:], (op.pooled_h, op.pooled_w), op.ratios, columns):
        axes.append((size, bins, Buffer.new((count, bins, 2), INT32), Buffer.new((count, size + 2 * bins))))
        starts = [table[:, pitch - 4 + column] for table in (rois, scaled)]
        per_element(site, _measure, count * bins, *starts, pitch, op.aligned, ratio, axes[-1], flag)
    return (images, shape[1], *axes), Check(flag)


@CUDA.kernel("RoIAlign", "RoiAlign")
def roi_align(op: RoIAlign, site: Site) -> Sequence[Buffer] | None:
    if op.mode != "avg":
        return None
    x, y = planes(site, op, site.inputs[0]), new_planes(op, site)
    (boxes, check), area = _boxes(op, site, x.shape, site.inputs[1], site.inputs[2:]), math.prod(x.shape[2:])
    if y.size < _FEW_OUTPUTS and area >= _LARGE_BIN * op.pooled_h * op.pooled_w:
        copy(site, per_row(site, _align_together, y.size, area, x, *boxes)[:, 0], y.reshaped(y.size))
        site.label = "blocks"
    else:
        per_element(site, _align, y.size, x, *boxes, y)
    y = from_planes(site, op, y)
    site.launches.append(check)
    return [y]


@CUDA.kernel("RoIAlignGradient")
def roi_align_gradient(op: Any, site: Site) -> Sequence[Buffer] | None:
    align, (_, rois, dy, *indices) = op.forward, site.inputs
    if align.mode != "avg":
        return None
    dx = new_planes(align, site)
    boxes, check = _boxes(align, site, dx.shape, rois, indices)
    per_element(site, _spread, dx.size, planes(site, align, dy), rois.shape[0], *boxes, dx)
    dx = from_planes(site, align, dx)
    site.launches.append(check)
    return [dx]
