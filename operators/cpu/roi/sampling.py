"""The RoI operators that are not separable: max RoIAlign, RoIAlignRotated and RoIPool.

They visit each sample or pixel once, for a vector of channels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.image import from_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    Floats,
    Int32s,
    Vector,
    advance,
    load,
    maximum,
    splat,
    store,
    total,
    where_positive,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, scratch, split_range, task_count
from recaffe.operators.cpu.roi.boxes import (
    Bins,
    Boxes,
    FeatureMap,
    Sampling,
    aligned_box,
    bins_of,
    boxes_of,
    corners_of,
    feature_map,
    grid,
    image_of,
    sample_run,
    sampling_of,
    scaled_box,
)
from recaffe.operators.detection.roi import RoIAlign, RoIAlignRotated, RoIOperator, RoIPool
from recaffe.operators.spec import INT32


@inline
def _fill(y: Floats, channels: int, value: float) -> None:
    for c in range(0, channels, LANES):
        store(y, c, splat(value), channels - c)


@inline
def _weighted(x: Floats, at: int, count: int, weight: float) -> Vector:
    """A pixel of weight 0 is not read, so its NaN does not spread."""
    return load(x, at, count) * weight if weight else splat(0.0)


@inline
def _one_image(x: FeatureMap, image: float) -> FeatureMap:
    data = advance(x.data, int(image) * x.height * x.width * x.channels)
    return FeatureMap(data=data, batch=1, height=x.height, width=x.width, channels=x.channels)


# How a bin's value so far takes in the four weighted corners of one more sample.
_MERGES: dict[str, Callable[..., Vector]] = {
    "avg": lambda value, a, b, c, d: value + (a + b + c + d),
    "max": lambda value, a, b, c, d: maximum(value, a + b + c + d),
    "max_corner": lambda value, a, b, c, d: maximum(maximum(value, maximum(a, b)), maximum(c, d)),
}


def _sampler(mode: str) -> Any:
    merge = inline(_MERGES[mode])

    @inline
    def take(image: FeatureMap, row: float, column: float, share: float, y: Floats) -> bool:
        """Merge one sample into y. False if it lies outside the image."""
        x, _, height, width, channels = image
        if not (-1 <= row <= height and -1 <= column <= width):
            return False
        row, column = min(max(row, 0.0), height - 1.0), min(max(column, 0.0), width - 1.0)
        at, below, right = (int(row) * width + int(column)) * channels, row - int(row), column - int(column)
        for c in range(0, channels, LANES):
            left, upper, lower = channels - c, at + c, at + c + width * channels
            a = _weighted(x, upper, left, share * (1 - below) * (1 - right))
            b = _weighted(x, upper + channels, left, share * (1 - below) * right)
            d = _weighted(x, lower, left, share * below * (1 - right))
            e = _weighted(x, lower + channels, left, share * below * right)
            store(y, c, merge(load(y, c, left), a, b, d, e), left)
        return True

    return take


@functools.cache
def largest_sample(mode: str) -> Microkernel:
    take, outside_is_zero = _sampler(mode), mode == "max_corner"

    def align(boxes: Boxes, x: FeatureMap, bins: Bins, y: Floats, spare: Floats, sampling: Sampling) -> bool:
        (_, batch, height, width, channels), (down, across), (aligned, ratio_h, ratio_w) = x, bins, sampling
        for roi in range(boxes.number):
            image = image_of(boxes, roi)
            valid, top, left, tall, wide = aligned_box(boxes, roi, aligned, spare)
            if not (valid and 0 <= image < batch):
                return True
            source = _one_image(x, image)
            (bin_h, count_h), (bin_w, count_w) = grid(tall, down, ratio_h), grid(wide, across, ratio_w)
            for index in range(down * across):
                out, inside = advance(y, (roi * down * across + index) * channels), 0
                row, row_step, rows = sample_run(top + index // across * bin_h, bin_h, count_h, -1.0, height)
                column, step, columns = sample_run(left + index % across * bin_w, bin_w, count_w, -1.0, width)
                _fill(out, channels, -np.inf)
                for i in range(rows):
                    for j in range(columns):
                        inside += take(source, row + i * row_step, column + j * step, 1.0, out)
                if outside_is_zero and (not inside or inside < count_h * count_w):
                    for c in range(0, channels, LANES):
                        store(out, c, maximum(load(out, c, channels - c), splat(0.0)), channels - c)
        return False

    return Microkernel(align, mode)


_add_sample = _sampler("avg")


@Microkernel
def _align_rotated(
    boxes: Boxes, x: FeatureMap, bins: Bins, y: Floats, spare: Floats, sampling: Sampling
) -> bool:
    (_, batch, height, width, channels), (down, across), (aligned, ratio_h, ratio_w) = x, bins, sampling
    for roi in range(boxes.number):
        image, box = image_of(boxes, roi), corners_of(boxes, roi)
        cx, cy, wide, tall = scaled_box(boxes, roi, spare)
        finite = math.isfinite(wide - cx) and math.isfinite(tall - cy) and math.isfinite(box[4] * boxes.scale)
        if not (finite and 0 <= image < batch) or (aligned and min(box[2], box[3]) < 0):
            return True
        source, least = _one_image(x, image), np.float32(0.0 if aligned else 1.0)
        (bin_h, count_h), (bin_w, count_w) = (
            grid(max(tall, least), down, ratio_h),
            grid(max(wide, least), across, ratio_w),
        )
        y0, x0, angle = cy - 0.5 * aligned, cx - 0.5 * aligned, math.radians(np.float64(box[4]))
        sin, cos, share = math.sin(angle), math.cos(angle), 1 / (max(count_h, 1.0) * max(count_w, 1.0))
        # Only samples within the circle around the image can be inside it.
        dy, dx, radius = height / 2 - y0, width / 2 - x0, (height + width) / 2 + 2
        v, u = dy * cos + dx * sin, dx * cos - dy * sin
        for index in range(down * across):
            out = advance(y, (roi * down * across + index) * channels)
            v0, v_step, rows = sample_run(
                (index // across - down / 2) * bin_h, bin_h, count_h, v - radius, v + radius
            )
            u0, u_step, columns = sample_run(
                (index % across - across / 2) * bin_w, bin_w, count_w, u - radius, u + radius
            )
            _fill(out, channels, 0.0)
            for i in range(rows):
                for j in range(columns):
                    a, b = v0 + i * v_step, u0 + j * u_step
                    _add_sample(source, y0 + a * cos - b * sin, x0 + a * sin + b * cos, share, out)
    return False


@inline
def _rounded(value: float, away: bool) -> float:
    exact = np.float64(value)
    return np.trunc(exact + math.copysign(0.5, exact)) if away else np.rint(exact)  # type: ignore[no-any-return]


@inline
def _bin_range(start: float, extent: float, index: int, bins: int, size: int, away: bool) -> tuple[int, int]:
    """The reference says why the precision follows the rounding."""
    if away:
        step = np.float32(extent) / np.float32(bins)
        first, stop = np.float64(np.float32(index) * step), np.float64(np.float32(index + 1) * step)
    else:
        first, stop = np.float64(index * (extent / bins)), np.float64((index + 1) * (extent / bins))
    return int(min(max(np.floor(first) + start, 0), size)), int(min(max(np.ceil(stop) + start, 0), size))


class _PoolParams(NamedTuple):
    averages: bool
    away: bool  # whether halves round away from 0
    inclusive: int
    empty: float
    argmax: Int32s
    locates: bool  # whether argmax is wanted


@Microkernel
def _pool(boxes: Boxes, x: FeatureMap, bins: Bins, y: Floats, spare: Floats, params: _PoolParams) -> bool:
    (_, batch, height, width, channels), (down, across) = x, bins
    averages, away, inclusive, empty, argmax, locates = params
    for roi in range(boxes.number):
        image = image_of(boxes, roi)
        x1, y1, x2, y2 = scaled_box(boxes, roi, spare)
        if not (math.isfinite(x2 - x1) and math.isfinite(y2 - y1) and 0 <= image < batch):
            return True
        source, top, left = _one_image(x, image).data, _rounded(y1, away), _rounded(x1, away)
        tall, wide = (
            max(_rounded(y2, away) - top + inclusive, 1.0),
            max(_rounded(x2, away) - left + inclusive, 1.0),
        )
        for index in range(down * across):
            first_row, stop_row = _bin_range(top, tall, index // across, down, height, away)
            first, stop = _bin_range(left, wide, index % across, across, width, away)
            area, at = (stop_row - first_row) * (stop - first), (roi * down * across + index) * channels
            for c in range(0, channels, LANES):
                sums, best, where = (
                    splat(0.0),
                    splat(-np.inf),
                    splat(first_row * width + first if area else -1),
                )
                for row in range(first_row, stop_row):
                    for pixel in range(row * width + first, row * width + stop):
                        value = load(source, pixel * channels + c, channels - c)
                        where = where_positive(value - best, pixel, where)
                        sums, best = sums + value, maximum(best, value)
                if locates and not averages and math.isnan(total(sums)):
                    return True  # for the reference to find the first NaN
                store(y, at + c, (sums / area if averages else best) if area else splat(empty), channels - c)
                if locates:
                    store(spare, 0, splat(-1.0) if averages else where)
                    for k in range(min(LANES, channels - c)):
                        argmax[at + c + k] = spare[k]
    return False


def _launch(
    op: RoIOperator, ctx: LoweringContext, microkernel: Microkernel, params: Callable[[Any], object]
) -> Buffer:
    """`params` gives the microkernel's last record, from each task's offset in the output."""
    x, rois, *indices = ctx.inputs
    x, bins = dense(ctx, pixels(op, x)), bins_of(op)
    y = Buffer.new((rois.shape[0], *bins, x.shape[-1]))
    first, count = split_range(rois.shape[0], task_count(ctx, 2 * y.size))
    boxes, start = boxes_of(op, ctx, rois, indices, first, count), first * y.strides[0]
    launch(
        ctx, microkernel(boxes, feature_map(x), bins, Pointer(y, start), scratch(ctx, LANES), params(start))
    )
    ctx.label = "samples"
    return from_pixels(op, y)


def align_by_samples(op: RoIAlign, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_launch(op, ctx, largest_sample(op.mode), lambda start: sampling_of(op))]


@NUMBA.kernel("RoIAlignRotated")
def roi_align_rotated(op: RoIAlignRotated, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_launch(op, ctx, _align_rotated, lambda start: sampling_of(op))]


@NUMBA.kernel("RoIPool")
def roi_pool(op: RoIPool, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (count, channels, bins), locates = op.split(ctx.outputs[0]), any(ctx.wanted[1:])
    if locates and math.prod(op.split(ctx.inputs[0].spec)[2]) > 1 << 24:  # positions are kept as float32
        return None
    argmax = Buffer.new((count if locates else 1, *bins, channels), INT32)

    def params(start: Any) -> _PoolParams:
        return _PoolParams(
            averages=op.mode == "avg",
            away=op.rounding == "half_away",
            inclusive=int(op.inclusive),
            empty=op.empty,
            argmax=Pointer(argmax, start * locates),
            locates=locates,
        )

    y = _launch(op, ctx, _pool, params)
    return [y, from_pixels(op, argmax)] if locates else [y]
