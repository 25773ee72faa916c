"""Average RoIAlign and its gradient, in either order. A thread takes UNROLL channels of one bin or pixel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, ENOUGH_THREADS, WARP, per_element, power_of_two
from recaffe.operators.cuda.reductions import reduce_axes
from recaffe.operators.cuda.roi_bins import Bins, Tables, kept_at, measure, span
from recaffe.operators.cuda.scalars import (
    MOST_ELEMENTS,
    UNROLL,
    ZERO,
    Coordinate,
    Pointer,
    Real,
    along,
    coordinates,
    device_function,
    f32,
    narrow,
    split,
    u32,
    unrolled,
)
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.spec import INT32, Shape

_LEAST_TAPS = 16  # for each thread, where several share a bin
_WORD = 32  # the boxes in one word of a mask


class Image(NamedTuple):
    values: Pointer
    channels: int
    strides: Shape  # channels first


def _image(op: RoIAlign, x: Buffer, parts: int = 1) -> Image:
    """With `parts`, each value is that many in a row."""
    planes = op.to_nchw(x.reshaped(*x.shape[:4], parts)[..., 0])
    return Image(x, planes.shape[1], planes.strides)


@device_function
def _place(x: Image, image: int, row: int, column: int) -> int:
    return narrow(image * x.strides[0] + row * x.strides[2] + column * x.strides[3])


# A thread's channels are `apart` apart, so that where channels are last, neighbours read neighbours.
_offsets = unrolled(
    lambda j, x, first, apart: narrow(min(narrow(first + j * apart), narrow(x.channels - 1)) * x.strides[1])
)
_zeros = unrolled(lambda j: ZERO)
_add_pixel = unrolled(lambda j, sums, weight, x, at, offsets: sums[j] + weight * x[narrow(at + offsets[j])])
_add_sums = unrolled(lambda j, sums, others: sums[j] + others[j])


@device_function
def _store(y: Image, at: int, first: int, apart: int, totals: Any) -> None:
    for j in range(UNROLL):
        if narrow(first + j * apart) < y.channels:
            y.values[narrow(at + (first + j * apart) * y.strides[1])] = totals[j]


@PerElement
def _align(i: int, axes: tuple[Coordinate, ...], x: Image, tables: Tables, y: Image) -> None:
    """`axes` are the box, the first channel, the bin's row and column, and this thread's among the bin's."""
    roi, first, a, b = along(i, axes[0]), along(i, axes[1]), along(i, axes[2]), along(i, axes[3])
    lane_row, lane_column, apart = along(i, axes[4]), along(i, axes[5]), axes[1].size.size
    (images, rows, columns), down, across = tables, axes[4].size.size, axes[5].size.size
    (_, height, top), (_, width, left) = span(rows, roi, a), span(columns, roi, b)
    image, offsets, totals, row = images[roi], _offsets((x, first, apart)), _zeros(()), lane_row
    while row < height:
        row_weight, start = (
            rows.weights[narrow(top + row)],
            _place(x, image, rows.pixels[narrow(top + row)], 0),
        )
        sums, column = _zeros(()), lane_column
        while column < width:
            weight = row_weight * columns.weights[narrow(left + column)]
            at = narrow(start + columns.pixels[narrow(left + column)] * x.strides[3])
            if weight != ZERO:  # so a NaN that the box does not touch stays out
                sums = _add_pixel((sums, weight, x.values, at, offsets))
            column = narrow(column + across)
        totals, row = _add_sums((totals, sums)), narrow(row + down)
    _store(y, narrow(_place(y, roi, a, b) + lane_row * across + lane_column), first, apart, totals)


def _lanes(tables: Tables, threads: int) -> tuple[int, int]:
    """The rows and columns of threads that share a bin, where there are too few bins to fill the GPU."""
    height, width = tables.rows.most_taps, tables.columns.most_taps
    wanted = min(ENOUGH_THREADS // 2 // threads, height * width // _LEAST_TAPS)
    across = max(1, min(power_of_two(wanted + 1) // 2, power_of_two(width), 4 * WARP))
    return max(1, min(wanted // across, height)), across


def _fits(op: RoIAlign, shape: Shape, boxes: int) -> bool:
    """Whether it is the average, and the tables can be indexed in 32 bits."""
    lines = shape[0] * shape[2] + shape[3]
    taps = 2 * (sum(shape[2:]) + 2 * (op.pooled_h + op.pooled_w)) + lines // _WORD
    return op.mode == "avg" and boxes * taps <= MOST_ELEMENTS // 4


@CUDA.kernel("RoIAlign", "RoiAlign")
def roi_align(op: RoIAlign, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, *boxes), shape = ctx.inputs, ctx.outputs[0].shape
    if not _fits(op, op.to_nchw(x).shape, shape[0]):
        return None
    tables = measure(op, ctx, op.to_nchw(x).shape, boxes, skip_gaps=True)
    sizes = shape[0], -(-op.to_nchw(x).shape[1] // UNROLL), op.pooled_h, op.pooled_w
    lanes = _lanes(tables, math.prod(sizes))
    axes = coordinates((*sizes, *lanes), range(6) if op.order == "NCHW" else (0, 2, 3, 4, 5, 1))
    parts = math.prod(lanes)
    y = Buffer.new((*shape, parts))
    per_element(ctx, _align, math.prod(sizes) * parts, axes, _image(op, x), tables, _image(op, y, parts))
    return [(y if parts == 1 else reduce_axes(ctx, "Sum", y, [4])).reshaped(*shape)]


class Readers(NamedTuple):
    """What reads each line of pixels: the rows of an image, and then its columns."""

    boxes: int
    bins: Pointer  # for each box and line: its first bin that does, and the one after its last
    words: int
    masks: Pointer  # a bit for each box that does, for the rows of every image and then for the columns
    batch: int


@PerElement
def _find_bins(i: int, tables: Tables, readers: Readers) -> None:
    roi, line = split(i, tables.rows.size + tables.columns.size)
    axis, pixel = (
        (tables.rows, line) if line < tables.rows.size else (tables.columns, line - tables.rows.size)
    )
    first = stop = 0
    for index in range(axis.bins):
        start, taps, kept = span(axis, roi, index)
        if start <= pixel < start + taps and axis.weights[kept + pixel - start] != ZERO:
            first, stop = first if stop else index, index + 1
    readers.bins[2 * i], readers.bins[2 * i + 1] = first, stop


@PerElement
def _find_boxes(i: int, tables: Tables, readers: Readers) -> None:
    height, width = tables.rows.size, tables.columns.size
    word, line = split(i, readers.batch * height + width)
    is_column = line >= readers.batch * height
    image, line = (0, line - (readers.batch - 1) * height) if is_column else split(line, height)
    bits = 0
    for bit in range(_WORD):
        roi = min(word * _WORD + bit, readers.boxes - 1)
        reads = (readers.bins[2 * (roi * (height + width) + line) + 1] > 0) & (roi == word * _WORD + bit)
        bits |= int(reads & (is_column | (tables.images[roi] == image))) << bit
    readers.masks[i] = bits


@device_function
def _weight_of(axis: Bins, roi: int, index: int, pixel: int) -> Real:
    return axis.weights[narrow(kept_at(axis, roi, index, pixel))]


@PerElement
def _spread(
    i: int, axes: tuple[Coordinate, ...], dy: Image, tables: Tables, readers: Readers, dx: Image
) -> None:
    """Each pixel gathers from its boxes in order. Atomic adds would give other bits on each run."""
    image, first, row, column = along(i, axes[0]), along(i, axes[1]), along(i, axes[2]), along(i, axes[3])
    (_, rows, columns), apart, bins = tables, axes[1].size.size, readers.bins
    offsets, totals = _offsets((dy, first, apart)), _zeros(())
    for word in range(readers.words):
        masks = word * (readers.batch * rows.size + columns.size)
        bits = narrow(
            readers.masks[narrow(masks + image * rows.size + row)]
            & readers.masks[narrow(masks + readers.batch * rows.size + column)]
        )
        while bits:
            lowest = narrow(bits & -bits)
            roi = narrow(word * _WORD + (f32(u32(lowest)).view(np.int32) >> 23) - 127)  # from its exponent
            down = narrow(2 * (roi * (rows.size + columns.size) + row))
            across, bits = narrow(down + 2 * (rows.size - row + column)), narrow(bits ^ lowest)
            a, bottom, left, right = bins[down], bins[down + 1], bins[across], bins[across + 1]
            b = left
            while a < bottom:  # one loop for both axes, since a warp's threads have other numbers of each
                weight = _weight_of(rows, roi, a, row) * _weight_of(columns, roi, b, column)
                if weight != ZERO:
                    totals = _add_pixel((totals, weight, dy.values, _place(dy, roi, a, b), offsets))
                a, b = (a, narrow(b + 1)) if narrow(b + 1) < right else (narrow(a + 1), left)
    _store(dx, _place(dx, image, row, column), first, apart, totals)


@CUDA.kernel("RoIAlignGradient")
def roi_align_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    align, (_, rois, dy, *indices), dx = op.forward, ctx.inputs, Buffer.new(ctx.outputs[0].shape)
    (batch, channels, height, width), count = (shape := align.to_nchw(dx).shape), rois.shape[0]
    if not _fits(align, shape, count):
        return None
    tables, words = measure(align, ctx, shape, [rois, *indices], skip_gaps=False), -(-count // _WORD)
    bins, masks = (
        Buffer.new((count, height + width, 2), INT32),
        Buffer.new((words, batch * height + width), INT32),
    )
    readers = Readers(count, bins, words, masks, batch)
    per_element(ctx, _find_bins, count * (height + width), tables, readers)
    per_element(ctx, _find_boxes, masks.size, tables, readers)
    sizes = batch, -(-channels // UNROLL), height, width
    axes = coordinates(sizes, range(4) if align.order == "NCHW" else (0, 2, 3, 1))
    per_element(ctx, _spread, math.prod(sizes), axes, _image(align, dy), tables, readers, _image(align, dx))
    return [dx]
