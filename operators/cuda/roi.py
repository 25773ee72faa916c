"""Average RoIAlign, in either order.

A block takes some channels of one box. It first sums each row of bins down the box's columns, which it reads
in the order of memory, and keeps those sums in shared memory. Then it sums them across each bin. So a pixel
is read once for each row of bins that covers it, however many samples there are. Where there are too few
boxes to fill the GPU, a large one is divided into *shares*, and a small one leaves the blocks for those idle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, Launch, per_element
from recaffe.operators.cuda.roi_bins import Tables, is_supported, measure, pixel_at, span
from recaffe.operators.cuda.scalars import (
    UNROLL,
    ZERO,
    Coordinate,
    Pointer,
    along,
    coordinates,
    device_function,
    divide,
    narrow,
    split,
    unrolled,
)
from recaffe.operators.cuda.templates import THREADS, Grid, Kernel, PerElement
from recaffe.operators.cuda.tiles import BATCH, ENOUGH_BLOCKS, SECTOR, even_piece, padded, small_divisor
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.spec import Shape
from recaffe.operators.symbolic import greatest, least

# Shared memory has a total for each output and lane, and after that the sums down the columns.
_TOTALS, _SUMS = BATCH, 4 * BATCH
_SHARE = 4 * BATCH  # the fewest values that are worth a block
_FAN_IN = 32  # the shares that one thread adds


class Image(NamedTuple):
    values: Pointer
    shape: Shape  # channels first
    strides: Shape


def image_of(op: RoIAlign, x: Buffer) -> Image:
    return Image(x, op.to_nchw(x).shape, op.to_nchw(x).strides)


@device_function
def place(x: Image, image: int, channel: int, row: int, column: int) -> int:
    return narrow(image * x.strides[0] + channel * x.strides[1] + row * x.strides[2] + column * x.strides[3])


zeros = unrolled(lambda j: ZERO)
add_weighted = unrolled(lambda j, sums, weight, x, at, offsets: sums[j] + weight * x[narrow(at + offsets[j])])


class Sharing(NamedTuple):
    most: int  # shares of a box
    pixels: int  # of each bin, in a share


@device_function
def _shares(tables: Tables, sharing: Sharing, roi: int) -> tuple[int, int]:
    """Into how many a box is divided down, and across."""
    if sharing.most == 1:
        return narrow(1), narrow(1)
    height = max(split(tables.rows.extents[narrow(2 * roi)], tables.rows.bins)[0], narrow(1))
    width = split(tables.columns.extents[narrow(2 * roi)], tables.columns.bins)[0]
    wanted = max(min(split(height * width, sharing.pixels)[0], sharing.most), narrow(1))
    return min(wanted, height), split(wanted, min(wanted, height))[0]


class Blocking(NamedTuple):
    """Each of these has axes for the channel and for the bin's row and column, and perhaps more."""

    blocks: tuple[Coordinate, ...]  # also the box and the share
    outputs: tuple[Coordinate, ...]  # of a block, in the order of memory
    threads: tuple[Coordinate, ...]  # also the lane, where several sum across a bin
    lines: int  # the columns whose sums fit in shared memory
    channels_last: bool


class Job(NamedTuple):
    """What a block has to do."""

    roi: int
    channel: int
    row: int  # of bins
    column: int
    channels: int
    rows: int
    columns: int


@device_function
def _job(blocking: Blocking, y: Image, block: int) -> Job:
    blocks, (channels, rows, columns) = blocking.blocks, blocking.outputs
    channel = narrow(along(block, blocks[0]) * channels.size.size)
    row = narrow(along(block, blocks[1]) * rows.size.size)
    column = narrow(along(block, blocks[2]) * columns.size.size)
    return Job(
        along(block, blocks[3]),
        channel,
        row,
        column,
        min(channels.size.size, narrow(y.shape[1] - channel)),
        min(rows.size.size, narrow(y.shape[2] - row)),
        min(columns.size.size, narrow(y.shape[3] - column)),
    )


class Strip(NamedTuple):
    """Some of a box's columns. Each row of bins has a sum for each of them and each channel."""

    first: int
    width: int
    sums: int
    channels_last: bool


def _offset(j: int, x: Image, tables: Tables, job: Job, strip: Strip, given: Any) -> int:
    first, apart, minor, is_sparse = given
    major, rest = divide(min(narrow(first + j * apart), narrow(strip.sums - 1)), minor)
    line, channel = (major, rest) if strip.channels_last else (rest, major)
    column = pixel_at(tables.columns, job.roi, is_sparse, narrow(strip.first + line))
    return narrow(channel * x.strides[1] + column * x.strides[3])


_offsets = unrolled(_offset)


def _align(
    x: Image, tables: Tables, job: Job, strip: Strip, taps: tuple[int, int], thread: int, shared: Pointer
) -> None:
    """Sums down the columns, UNROLL at a time. `taps` is this share's first in each bin, and its step."""
    (images, rows, columns), roi, item = tables, job.roi, narrow(thread)
    apart = small_divisor(narrow(strip.sums + UNROLL - 1) // UNROLL)
    minor = small_divisor(job.channels if strip.channels_last else strip.width)
    while item < narrow(apart.size * job.rows):
        (row, first), start = divide(item, apart), place(x, images[roi], job.channel, 0, 0)
        offsets = _offsets(
            (x, tables, job, strip, (first, apart.size, minor, columns.extents[2 * roi + 1] != 0))
        )
        (line, count, kept), is_sparse = span(rows, roi, job.row + row), rows.extents[2 * roi + 1] != 0
        sums, tap = zeros(()), taps[0]
        while tap < count:
            weight = rows.weights[narrow(kept + tap)]
            at = narrow(start + pixel_at(rows, roi, is_sparse, narrow(line + tap)) * x.strides[2])
            if weight != ZERO:  # so a NaN that the box does not touch stays out
                sums = add_weighted((sums, weight, x.values, at, offsets))
            tap = narrow(tap + taps[1])
        for j in range(UNROLL):
            if narrow(first + j * apart.size) < strip.sums:
                shared[narrow(_TOTALS + padded(row * strip.sums + first + j * apart.size))] = sums[j]
        item = narrow(item + THREADS)


_channel_offsets = unrolled(
    lambda j, first, apart, last, step: narrow(min(narrow(first + j * apart), last) * step)
)
_add_sums = unrolled(
    lambda j, totals, weight, shared, at, offsets: (
        totals[j] + weight * shared[narrow(_TOTALS + padded(at + offsets[j]))]
    )
)


@device_function
def _sum_across(
    blocking: Blocking, tables: Tables, job: Job, strip: Strip, thread: int, shared: Pointer
) -> None:
    """Adds to the totals of UNROLL channels of one bin."""
    axes, outputs, columns = blocking.threads, blocking.outputs, tables.columns
    first, lane = along(thread, axes[0]), along(thread, axes[3])
    row, column = along(thread, axes[1]), along(thread, axes[2])
    apart, lanes, bins = axes[0].size.size, axes[3].size.size, narrow(axes[1].size.size * axes[2].size.size)
    if thread >= narrow(apart * bins * lanes) or row >= job.rows or column >= job.columns:
        return
    channel_step, line_step = (narrow(1), job.channels) if strip.channels_last else (strip.width, narrow(1))
    offsets, totals = _channel_offsets((first, apart, narrow(job.channels - 1), channel_step)), zeros(())
    start, count, kept = span(columns, job.roi, job.column + column)
    line = narrow(max(start, strip.first) + lane)
    while line < min(narrow(start + count), narrow(strip.first + strip.width)):
        weight = columns.weights[narrow(kept + line - start)]
        if weight != ZERO:
            at = narrow(row * strip.sums + (line - strip.first) * line_step)
            totals = _add_sums((totals, weight, shared, at, offsets))
        line = narrow(line + lanes)
    at = narrow(
        lane * bins * outputs[0].size.size + row * outputs[1].step.size + column * outputs[2].step.size
    )
    for j in range(UNROLL):
        if narrow(first + j * apart) < job.channels:
            shared[narrow(at + (first + j * apart) * outputs[0].step.size)] += totals[j]


@device_function
def _store(blocking: Blocking, job: Job, y: Image, image: int, thread: int, shared: Pointer) -> None:
    (channels, rows, columns), i = blocking.outputs, narrow(thread)
    count = narrow(channels.size.size * rows.size.size * columns.size.size)
    while i < count:
        channel, row, column = along(i, channels), along(i, rows), along(i, columns)
        if channel < job.channels and row < job.rows and column < job.columns:
            total = ZERO
            for lane in range(blocking.threads[3].size.size):
                total += shared[narrow(lane * count + i)]
            y.values[place(y, image, job.channel + channel, job.row + row, job.column + column)] = total
        i = narrow(i + THREADS)


class _Align(Kernel):
    """y has all the boxes' first shares, then their second ones, and so on."""

    shared_floats = (_TOTALS + _SUMS + _SUMS // 32) // THREADS

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), sum_down = grid, self.body

        def align(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            blocking, sharing, tables, x, y = given
            for block in blocks(block_count):
                job, share = _job(blocking, y, block), along(block, blocking.blocks[4])
                down, across = _shares(tables, sharing, job.roi)
                if share >= down * across:
                    continue
                turn, tap = split(share, down)
                line = narrow(span(tables.columns, job.roi, job.column)[0] + turn * blocking.lines)
                last, count, _ = span(tables.columns, job.roi, job.column + job.columns - 1)
                for thread in threads(THREADS):
                    for j in range(UNROLL):
                        shared[narrow(j * THREADS + thread)] = ZERO
                while line < narrow(last + count):
                    width = min(blocking.lines, narrow(last + count - line))
                    strip = Strip(line, width, narrow(width * job.channels), blocking.channels_last != 0)
                    for thread in threads(THREADS):
                        sum_down(x, tables, job, strip, (tap, down), thread, shared)
                    barrier()
                    for thread in threads(THREADS):
                        _sum_across(blocking, tables, job, strip, thread, shared)
                    barrier()
                    line = narrow(line + across * blocking.lines)
                barrier()
                for thread in threads(THREADS):
                    _store(blocking, job, y, narrow(share * y.shape[0] + job.roi), thread, shared)

        return align


_aligning = _Align(_align)


@PerElement
def _add_shares(
    i: int, tables: Tables, sharing: Sharing, each: int, sizes: Shape, x: Pointer, y: Pointer
) -> None:
    """A value of x is already the sum of `each` shares. `sizes` are those of a share and of a box in it."""
    turn, at = split(i, sizes[0])
    (down, across), total = _shares(tables, sharing, split(at, sizes[1])[0]), ZERO
    count = min(split(down * across + each - 1, each)[0] - turn * _FAN_IN, _FAN_IN)
    for k in range(count):
        total += x[narrow((turn * _FAN_IN + k) * sizes[0] + at)]
    if count > 0:
        y[i] = total


def _blocking(op: RoIAlign, shape: Shape, tables: Tables) -> tuple[Blocking, Sharing, int]:
    """For an output of `shape`, channels first. The last result is the number of blocks."""
    is_last = op.order == "NHWC"
    channels = least(shape[1], 64 if is_last else 32)
    apart = -(-channels // UNROLL)
    columns = even_piece(op.pooled_w, THREADS // apart)
    rows = even_piece(op.pooled_h, least(THREADS // (apart * columns), _SUMS // (channels * 2 * SECTOR)))
    lanes = least(THREADS // (apart * rows * columns), greatest(tables.columns.most_taps // 4, 1))
    counts = *(-(-whole // part) for whole, part in zip(shape[1:], (channels, rows, columns))), shape[0]
    pixels, largest = _SHARE // (channels * rows * columns), tables.rows.most_taps * tables.columns.most_taps
    pixels = greatest(pixels, 32)  # so that adding the shares costs little beside reading them
    shares = greatest(least(ENOUGH_BLOCKS // math.prod(counts), largest // pixels), 1)
    order = (1, 2, 0) if is_last else (0, 1, 2)
    blocking = Blocking(
        coordinates((*counts, shares), (4, 3, *order)),
        coordinates((channels, rows, columns), order),
        coordinates((apart, rows, columns, lanes), (*order, 3)),
        _SUMS // (channels * rows) // SECTOR * SECTOR,
        is_last,
    )
    return blocking, Sharing(shares, pixels), math.prod(counts) * shares


@CUDA.kernel("RoIAlign", "RoiAlign")
def roi_align(op: RoIAlign, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, *boxes), shape = ctx.inputs, ctx.outputs[0].shape
    if not is_supported(op, op.to_nchw(x).shape, shape[0]):
        return None
    tables = measure(op, ctx, op.to_nchw(x).shape, boxes, skip_gaps=True)
    blocking, sharing, blocks = _blocking(op, op.to_nchw(Buffer.new(shape)).shape, tables)
    y, each = Buffer.new((sharing.most, *shape)), 1
    ctx.launches.append(
        Launch(_aligning, blocks, THREADS, (blocking, sharing, tables, image_of(op, x), image_of(op, y[0])))
    )
    while y.shape[0] > 1:
        fewer = Buffer.new((-(-y.shape[0] // _FAN_IN), *shape))
        per_element(ctx, _add_shares, fewer.size, tables, sharing, each, y.strides[:2], y, fewer)
        y, each = fewer, each * _FAN_IN
    return [y[0]]
