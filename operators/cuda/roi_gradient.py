"""The gradient of average RoIAlign, in either order.

Each pixel gathers from the bins that read it, box by box. Atomic adds would give other bits on each run. A
thread takes UNROLL channels of a pixel. Where dy has its channels last, neighbouring threads take
neighbouring channels, so they read together and take the same turns.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, WARP, Launch, per_element
from recaffe.operators.cuda.roi import Image, add_weighted, image_of, place, zeros
from recaffe.operators.cuda.roi_bins import Bins, Tables, is_supported, kept_at, measure, span
from recaffe.operators.cuda.scalars import (
    UNROLL,
    ZERO,
    Divisor,
    Pointer,
    Real,
    device_function,
    divide,
    f32,
    narrow,
    split,
    u32,
    unrolled,
)
from recaffe.operators.cuda.templates import THREADS, Grid, Kernel, PerElement
from recaffe.operators.cuda.tiles import SECTOR, padded
from recaffe.operators.cuda.transposing import swap_last_axes
from recaffe.operators.spec import INT32
from recaffe.operators.symbolic import least, power_of_two

_WORD = 32  # the boxes in one word of a mask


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


_offsets = unrolled(
    lambda j, x, first, apart: narrow(min(narrow(first + j * apart), narrow(x.shape[1] - 1)) * x.strides[1])
)


def _gather(dy: Image, tables: Tables, readers: Readers, pixel: tuple[int, int, int], offsets: Any) -> Any:
    """A pixel's gradient in the channels that are at `offsets` in dy."""
    (image, row, column), (_, rows, columns), bins, totals = pixel, tables, readers.bins, zeros(())
    for word in range(readers.words):
        masks = word * (readers.batch * rows.size + columns.size)
        bits = narrow(readers.masks[narrow(masks + image * rows.size + row)])
        if bits:
            bits = narrow(bits & readers.masks[narrow(masks + readers.batch * rows.size + column)])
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
                    totals = add_weighted((totals, weight, dy.values, place(dy, roi, 0, a, b), offsets))
                a, b = (a, narrow(b + 1)) if narrow(b + 1) < right else (narrow(a + 1), left)
    return totals


class Patches(NamedTuple):
    """A block takes `pixels` that follow each other in the batch, and `lanes` * UNROLL of their channels."""

    lanes: Divisor
    pixels: int
    minor: Divisor  # whichever of those two counts moves faster in dx
    channels_last: bool
    groups: Divisor  # of channels
    plane: Divisor
    width: Divisor


class _Spread(Kernel):
    """The results go through shared memory, so that they are written in dx's order whatever dy's is."""

    shared_floats = UNROLL + 1

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), gather = grid, self.body

        def spread(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            patches, tables, readers, dy, dx = given
            lanes, minor = patches.lanes.size, patches.minor.size
            pixel_step, channel_step = (minor, narrow(1)) if patches.channels_last else (narrow(1), minor)
            for block in blocks(block_count):
                patch, group = divide(block, patches.groups)
                first_pixel, first_channel = narrow(patch * patches.pixels), narrow(group * lanes * UNROLL)
                for thread in threads(THREADS):
                    pixel, lane = divide(thread, patches.lanes)
                    image, rest = divide(first_pixel + pixel, patches.plane)
                    if image < dx.shape[0] and first_channel + lane < dx.shape[1]:
                        row, column = divide(rest, patches.width)
                        offsets = _offsets((dy, first_channel + lane, lanes))
                        totals = gather(dy, tables, readers, (image, row, column), offsets)
                        for j in range(UNROLL):
                            shared[padded(pixel * pixel_step + (lane + j * lanes) * channel_step)] = totals[j]
                barrier()
                for thread in threads(THREADS):
                    for j in range(UNROLL):
                        major, rest = divide(j * THREADS + thread, patches.minor)
                        pixel, channel = (major, rest) if patches.channels_last else (rest, major)
                        image, rest = divide(first_pixel + pixel, patches.plane)
                        if image < dx.shape[0] and first_channel + channel < dx.shape[1]:
                            at = place(dx, image, first_channel + channel, 0, rest)
                            dx.values[at] = shared[padded(j * THREADS + thread)]

        return spread


_spread = _Spread(_gather)


def _readers(ctx: LoweringContext, tables: Tables, boxes: int, batch: int) -> Readers:
    height, width, words = tables.rows.size, tables.columns.size, -(-boxes // _WORD)
    bins = Buffer.new((boxes, height + width, 2), INT32)
    masks = Buffer.new((words, batch * height + width), INT32)
    readers = Readers(boxes, bins, words, masks, batch)
    per_element(ctx, _find_bins, boxes * (height + width), tables, readers)
    per_element(ctx, _find_boxes, masks.size, tables, readers)
    return readers


@CUDA.kernel("RoIAlignGradient")
def roi_align_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    align, (_, rois, dy, *indices), dx = op.forward, ctx.inputs, Buffer.new(ctx.outputs[0].shape)
    (batch, channels, height, width), count = (shape := align.to_nchw(dx).shape), rois.shape[0]
    if not is_supported(align, shape, count):
        return None
    tables, is_last = measure(align, ctx, shape, [rois, *indices], skip_gaps=False), align.order == "NHWC"
    source, most_lanes = image_of(align, dy), WARP if is_last else 1
    # Unless bins are so large that a warp's pixels have the same ones, it pays to put dy's channels last.
    if not is_last and channels >= 2 * UNROLL and 16 * dy.size >= dx.size:
        turned = swap_last_axes(ctx, dy.reshaped(count, channels, align.pooled_h * align.pooled_w))
        source = image_of(align.replace(order="NHWC"), turned.reshaped(count, *dy.shape[2:], channels))
        most_lanes = SECTOR
    lanes = least(power_of_two(-(-channels // UNROLL)), most_lanes)
    pixels, groups = THREADS // lanes, -(-channels // (lanes * UNROLL))
    minor, sizes = Divisor.of(lanes * UNROLL if is_last else pixels), (groups, height * width, width)
    patches = Patches(Divisor.of(lanes), pixels, minor, is_last, *map(Divisor.of, sizes))
    arguments = patches, tables, _readers(ctx, tables, count, batch), source, image_of(align, dx)
    ctx.launches.append(Launch(_spread, -(-batch * height * width // pixels) * groups, THREADS, arguments))
    return [dx]
