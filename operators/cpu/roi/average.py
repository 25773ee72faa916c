"""Average RoIAlign and its gradient.

A bin's mean is (row weights) x (pixels) x (column weights), so its cost follows the pixels covered,
not the samples taken. A first launch works out each box's weights; a second applies them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.buffer import Buffer, round_up
from recaffe.operators.cpu.elementwise import dense, transpose, transpose_matrix
from recaffe.operators.cpu.image import from_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel, inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, SHARED_CACHE_BYTES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    Int32s,
    advance,
    fence,
    load,
    load_wide,
    prefetch,
    splat,
    splat_wide,
    store,
    stream,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, scratch, split_range, task_count, task_grid
from recaffe.operators.cpu.roi.boxes import aligned_box, box_arguments, grid, sample_run
from recaffe.operators.cpu.roi.sampling import align_by_samples
from recaffe.operators.gradient import Gradient
from recaffe.operators.kernel import Site
from recaffe.operators.roi import RoIAlign
from recaffe.operators.spec import INT32

# A box's record is its image, then where the taps of each row of bins and each column of bins start in
# that same record, then the taps' positions. Their weights are at the same places in a second table.
_BINS = 1
# The most pixels that a task rearranges to put channels last.
_STAGED_PIXELS = 1 << 16


@inline
def _add_tap(record: Int32s, weights: Floats, first: int, stop: int, position: int, weight: float) -> int:
    """Samples come in order, so a pixel that is already listed is one of the last two."""
    if weight == 0:
        return stop
    for known in range(max(first, stop - 2), stop):
        if record[known] == position:
            weights[known] += weight
            return stop
    record[stop], weights[stop] = position, weight
    return stop + 1


@inline
def _axis_taps(
    record: Int32s,
    weights: Floats,
    starts: Int32s,
    pitch: int,
    start: float,
    extent: float,
    bins: int,
    ratio: int,
    size: int,
) -> bool:
    """List the taps of each bin along one axis. True if they do not fit."""
    (span, count), stop = grid(extent, bins, ratio), starts[0]
    for index in range(bins):
        first = stop
        origin, step, samples = sample_run(start + index * span, span, count, -1.0, size)
        for sample in range(samples):
            at = origin + sample * step
            if at < -1 or at > size:
                continue
            if stop + 2 > pitch:
                return True
            at = min(max(at, 0.0), size - 1.0)
            low = int(at)
            stop = _add_tap(record, weights, first, stop, low, (1 - (at - low)) / count)
            stop = _add_tap(record, weights, first, stop, low + 1, (at - low) / count)
        starts[index + 1] = stop
    return False


@Microkernel
def _list_taps(
    count: int, boxes: Floats, box_pitch: int, swap: int, images: Floats, image_pitch: int, scale: float,
    aligned: bool, batch: int, height: int, width: int, down: int, across: int, ratio_h: int, ratio_w: int,
    records: Int32s, weights: Floats, pitch: int, spare: Floats,
) -> bool:  # fmt: skip
    for roi in range(count):
        record, own = advance(records, roi * pitch), advance(weights, roi * pitch)
        image = images[roi * image_pitch]
        valid, top, left, tall, wide = aligned_box(
            advance(boxes, roi * box_pitch), swap, scale, aligned, spare
        )
        if not (valid and 0 <= image < batch):
            return True
        record[0], record[_BINS] = int(image), _BINS + down + across + 1
        if _axis_taps(record, own, advance(record, _BINS), pitch, top, tall, down, ratio_h, height):
            return True
        if _axis_taps(record, own, advance(record, _BINS + down), pitch, left, wide, across, ratio_w, width):
            return True
    return False


@inline
def _tap(record: Int32s, weights: Floats, first: int, stop: int, index: int) -> tuple[int, Any]:
    """One of a bin's first four taps.

    With fewer, the last is shared out: a weight of 0 would spoil infinity.
    """
    at = max(min(first + index, stop - 1), first)
    shares = max(5 - (stop - first), 1) if at >= stop - 1 else 1
    return record[at], weights[at] / np.float32(shares)


@inline
def _pool_pixels(
    record: Int32s, weights: Floats, down: int, across: int, x: Floats, row_pitch: int, pixel_pitch: int,
    channels: int, y: Floats, y_pitch: int,
) -> None:  # fmt: skip
    """One box, for up to WIDE channels of an image that has its channels last."""
    for j in range(across):
        first, stop = record[_BINS + down + j], record[_BINS + down + j + 1]
        # Two samples a bin, the usual choice, give up to four taps. Those stay in registers down the column.
        (a, wa), (b, wb) = _tap(record, weights, first, stop, 0), _tap(record, weights, first, stop, 1)
        (c, wc), (d, wd) = _tap(record, weights, first, stop, 2), _tap(record, weights, first, stop, 3)
        a, b, c, d = a * pixel_pitch, b * pixel_pitch, c * pixel_pitch, d * pixel_pitch
        for i in range(down):
            sums = splat_wide(0.0)
            for row in range(record[_BINS + i], record[_BINS + i + 1] if stop > first else 0):
                line = advance(x, record[row] * row_pitch)
                partial = load_wide(line, a, channels) * wa + load_wide(line, b, channels) * wb
                partial += load_wide(line, c, channels) * wc + load_wide(line, d, channels) * wd
                for tap in range(first + 4, stop):
                    partial += load_wide(line, record[tap] * pixel_pitch, channels) * weights[tap]
                sums += partial * weights[row]
            store(y, (i * across + j) * y_pitch, sums, channels)


@inline
def _pool_plane(
    record: Int32s, weights: Floats, down: int, across: int, x: Floats, width: int, y: Floats, line: Floats
) -> None:
    """One box, for one channel: blend the rows of each row of bins into `line`, then pool along that."""
    first, stop = record[_BINS + down], record[_BINS + down + across]
    left, right = (record[first], record[stop - 1] + 1) if stop > first else (np.int32(0), 0)
    for i in range(down):
        for k in range(left, right, LANES):
            store(line, k, splat(0.0))
        for row in range(record[_BINS + i], record[_BINS + i + 1]):  # in order, which memory serves best
            source, weight = advance(x, record[row] * width), weights[row]
            for k in range(left, right, LANES):
                prefetch(source, k + width)
                store(line, k, load(line, k) + load(source, k, right - k) * weight)
        for j in range(across):
            value = 0.0
            for tap in range(record[_BINS + down + j], record[_BINS + down + j + 1]):
                value += line[record[tap]] * weights[tap]
            y[i * across + j] = value


@inline
def _bounding_box(
    records: Int32s, pitch: int, first: int, stop: int, down: int, across: int, channels: int
) -> tuple[int, ...]:
    """The rectangle that some boxes read, and whether rearranging it would be quicker than going plane
    by plane.
    """
    top = left = 1 << 40
    bottom = right = by_planes = by_pixels = 0
    for roi in range(first, stop):
        record = advance(records, roi * pitch)
        rows, columns, end = record[_BINS], record[_BINS + down], record[_BINS + down + across]
        if rows < columns < end:
            top, bottom = min(top, record[rows]), max(bottom, record[columns - 1] + 1)
            left, right = min(left, record[columns]), max(right, record[end - 1] + 1)
            vectors = (record[end - 1] - record[columns]) // LANES + 3
            by_planes += channels * (
                (columns - rows + down) * vectors + 3 * down * (end - columns + 2 * across)
            )
            by_pixels += 2 * (columns - rows) * (end - columns + across) + 20 * down * across
    area = max(bottom - top, 0) * max(right - left, 0)
    return top, bottom, left, right, 0 < area <= _STAGED_PIXELS and by_pixels + 8 * area < by_planes


@inline
def _write_box(pooled: Floats, bins: int, channels: int, y: Floats, streaming: bool, spare: Floats) -> None:
    """From channels last to channels first."""
    transpose_matrix(pooled, WIDE, spare if streaming else y, bins, bins, channels)
    for i in range(0, channels * bins if streaming else 0, LANES):
        stream(y, i, load(spare, i))


@Microkernel
def _align_planes(
    count: int, records: Int32s, weights: Floats, pitch: int, down: int, across: int,
    x: Floats, channels: int, height: int, width: int, own_channels: int,
    y: Floats, streaming: bool, staged: Floats, spare: Floats,
) -> None:  # fmt: skip
    """For `own_channels` of the channels of an NCHW image, a run of boxes on one image at a time."""
    plane, bins, first = height * width, down * across, 0
    step = LANES if own_channels <= LANES else WIDE
    while first < count:
        image, stop = records[first * pitch], first + 1
        while stop < count and records[stop * pitch] == image:
            stop += 1
        source = advance(x, image * channels * plane)
        top, bottom, left, right, rearrange = _bounding_box(
            records, pitch, first, stop, down, across, own_channels
        )
        row_pitch = (right - left) * step
        origin = advance(staged, -top * row_pitch - left * step)
        for row in range(top, bottom if rearrange else top):
            line, target = advance(source, row * width + left), advance(staged, (row - top) * row_pitch)
            transpose_matrix(line, plane, target, step, own_channels, right - left)
        for roi in range(first, stop):
            record, own = advance(records, roi * pitch), advance(weights, roi * pitch)
            out = advance(y, roi * channels * bins)
            if rearrange:
                _pool_pixels(record, own, down, across, origin, row_pitch, step, own_channels, spare, WIDE)
                _write_box(spare, bins, own_channels, out, streaming, advance(spare, bins * WIDE))
                continue
            for c in range(own_channels):
                pooled = advance(out, c * bins)
                _pool_plane(record, own, down, across, advance(source, c * plane), width, pooled, spare)
        first = stop
    fence()


@Microkernel
def _align_pixels(
    count: int, records: Int32s, weights: Floats, pitch: int, down: int,
    across: int, x: Floats, image_pitch: int,
    row_pitch: int, pixel_pitch: int, channels: int, y: Floats,
) -> None:  # fmt: skip
    for roi in range(count):
        record, own = advance(records, roi * pitch), advance(weights, roi * pitch)
        for c in range(0, channels, WIDE):
            source, out = (
                advance(x, record[0] * image_pitch + c),
                advance(y, roi * down * across * channels + c),
            )
            _pool_pixels(
                record, own, down, across, source, row_pitch, pixel_pitch, channels - c, out, channels
            )


def _records(
    op: RoIAlign, site: Site, x: Buffer, rois: Buffer, indices: Sequence[Buffer]
) -> tuple[Buffer, Buffer]:
    """Launch the work of listing every box's taps. x is (batch, height, width, channels)."""
    count, bins = rois.shape[0], (op.pooled_h, op.pooled_w)
    # Neighbouring bins share at most two pixels.
    most = sum(
        min(size + 2 * n, 2 * ratio * n or math.inf) for size, n, ratio in zip(x.shape[1:3], bins, op.ratios)
    )
    pitch = round_up(_BINS + sum(bins) + 3 + int(most), LANES)
    records, weights = Buffer.new((count, pitch), INT32), Buffer.new((count, pitch))
    first, share = split_range(count, task_count(site, 60 * count * sum(bins)))
    settings = op.spatial_scale, op.aligned, *x.shape[:3], *bins, *op.ratios
    write = Pointer(records, first * pitch), Pointer(weights, first * pitch), pitch, scratch(site, LANES)
    launch(site, _list_taps(share, *box_arguments(op, site, rois, indices, first), *settings, *write))
    return records, weights


@NUMBA.kernel("RoIAlign", "RoiAlign")
def roi_align(op: RoIAlign, site: Site) -> Sequence[Buffer] | None:
    if op.mode != "avg":
        return align_by_samples(op, site)
    x, rois, *indices = site.inputs
    x, count, bins = pixels(op, x), rois.shape[0], op.pooled_h * op.pooled_w
    (_, height, width, channels), (records, weights) = x.shape, _records(op, site, x, rois, indices)
    tasks, pitch = task_count(site, count * bins * channels + x.size / 8), records.shape[1]

    def boxes(first: Any, share: Any) -> tuple[Any, ...]:
        return (
            share,
            Pointer(records, first * pitch),
            Pointer(weights, first * pitch),
            pitch,
            op.pooled_h,
            op.pooled_w,
        )

    if channels > 1 and x.runs_along(-1):
        y, (first, share) = Buffer.new((count, op.pooled_h, op.pooled_w, channels)), split_range(count, tasks)
        launch(
            site,
            _align_pixels(
                *boxes(first, share), x, *x.strides[:3], channels, Pointer(y, first * bins * channels)
            ),
        )
        site.label = "pixels"
        return [from_pixels(op, y)]
    # Each task rearranges its own channels, so boxes are shared out only to give every thread work.
    threads, blocks = min(tasks, site.plan.threads), -(-channels // WIDE)
    parts = threads // math.gcd(blocks, threads) if blocks < 4 * threads else 1
    by_channel = (
        split_range(channels, blocks, WIDE)
        if count >= 2 * parts
        else split_range(channels, max(blocks, tasks))
    )
    channel, own_channels, first, share = task_grid(
        by_channel, split_range(count, parts if count >= 2 * parts else 1)
    )
    x, y = dense(site, x.transpose((0, 3, 1, 2))), Buffer.new((count, channels, op.pooled_h, op.pooled_w))
    staged = scratch(site, min(height * width, _STAGED_PIXELS), WIDE)
    spare = scratch(site, max(2 * bins * WIDE, width + LANES))
    streaming = 4 * (x.size + y.size) > SHARED_CACHE_BYTES and not (own_channels % LANES).any()
    read = Pointer(x, channel * height * width), channels, height, width, own_channels
    write = Pointer(y, (first * channels + channel) * bins), streaming
    launch(site, _align_planes(*boxes(first, share), *read, *write, staged, spare))
    site.label = "planes"
    return [op.from_nchw(y)]


@Microkernel
def _align_backward(
    count: int, records: Int32s, weights: Floats, pitch: int, down: int,
    across: int, dy: Floats, channels: int,
    image: int, top: int, rows: int, width: int, own_channels: int, band: Floats, step: int,
) -> None:  # fmt: skip
    """The gradient of a band of rows of one image, channels last.

    Boxes come in order, so the sums repeat exactly.
    """
    for i in range(0, rows * width * step, LANES):
        store(band, i, splat(0.0))
    for roi in range(count):
        record, own = advance(records, roi * pitch), advance(weights, roi * pitch)
        for i in range(down if record[0] == image else 0):
            for row in range(record[_BINS + i], record[_BINS + i + 1]):
                if top <= record[row] < top + rows:
                    line = advance(band, (record[row] - top) * width * step)
                    for j in range(across):
                        grad = load(dy, ((roi * down + i) * across + j) * channels, own_channels) * own[row]
                        for tap in range(record[_BINS + down + j], record[_BINS + down + j + 1]):
                            store(line, record[tap] * step, load(line, record[tap] * step) + grad * own[tap])


@NUMBA.kernel("RoIAlignGradient")
def roi_align_gradient(op: Gradient, site: Site) -> Sequence[Buffer] | None:
    align, (x, rois, dy, *indices) = op.forward, site.inputs
    assert isinstance(align, RoIAlign)
    if align.mode != "avg":
        return None
    x, dy = pixels(align, x), dense(site, pixels(align, dy))
    (batch, height, width, channels), (records, weights) = x.shape, _records(align, site, x, rois, indices)
    blocks = -(-channels // LANES)
    bands = max(
        -(-height * width * 4 * LANES // CACHE_BYTES),
        -(-task_count(site, x.size + dy.size) // (batch * blocks)),
    )
    image, _, channel, own_channels, top, rows = task_grid(
        split_range(batch, batch), split_range(channels, blocks, LANES), split_range(height, bands)
    )
    band, dx = scratch(site, rows.max(), width, LANES), Buffer.new((batch, channels, height, width))
    boxes = rois.shape[0], records, weights, records.shape[1], align.pooled_h, align.pooled_w
    origin, plane = site.plan.table(np.zeros, 1, np.int64), height * width
    target = Pointer(dx, (image * channels + channel) * plane + top * width)
    launch(
        site,
        _align_backward(
            *boxes, Pointer(dy, channel), channels, image, top, rows, width, own_channels, band, LANES
        ),
        transpose(1, rows * width, own_channels, band, origin, LANES, target, origin, plane),
    )
    return [align.from_nchw(dx)]
