"""Average RoIAlign and its gradient.

A bin's mean is (row weights) x (pixels) x (column weights), so its cost follows the pixels covered,
not the samples taken. A first launch works out each box's weights; a second applies them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense, transpose, transpose_matrix
from recaffe.operators.cpu.image import from_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, SHARED_CACHE_BYTES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    Int32s,
    TaskInt,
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
from recaffe.operators.cpu.records import Matrix, Output, StridedRows
from recaffe.operators.cpu.roi.boxes import (
    Bins,
    Boxes,
    FeatureMap,
    Sampling,
    aligned_box,
    bins_of,
    boxes_of,
    feature_map,
    grid,
    image_of,
    sample_run,
    sampling_of,
)
from recaffe.operators.cpu.roi.sampling import align_by_samples
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.gradient import Gradient
from recaffe.operators.spec import INT32
from recaffe.operators.symbolic import gcd, greatest, least, select

_BINS = 1  # where in a box's list the starts of its bins begin
# The most pixels that a task rearranges to put channels last.
_STAGED_PIXELS = 1 << 16


class _Taps(NamedTuple):
    """A list for each box, `pitch` apart.

    It has the box's image, then where the taps of each row of bins and each column of bins start in that
    same list, then the taps' positions. Their weights are at the same places in a second table.
    """

    entries: Int32s
    weights: Floats
    pitch: int
    bins: Bins


class _Axis(NamedTuple):
    """A box along one axis of an image that has `size` pixels there."""

    start: float
    extent: float
    bins: int
    ratio: int
    size: int


class _Pixels(NamedTuple):
    """An image with its channels last."""

    data: Floats
    row_pitch: int
    pixel_pitch: int


class _Band(NamedTuple):
    """Some rows of one image, in scratch space."""

    pixels: Matrix
    image: TaskInt
    top: TaskInt
    rows: TaskInt
    width: int


@inline
def _of_box(taps: _Taps, roi: int) -> _Taps:
    at = roi * taps.pitch
    return _Taps(
        entries=advance(taps.entries, at), weights=advance(taps.weights, at), pitch=taps.pitch, bins=taps.bins
    )


@inline
def _add_tap(entries: Int32s, weights: Floats, first: int, stop: int, position: int, weight: float) -> int:
    """Samples come in order, so a pixel that is already listed is one of the last two."""
    if weight == 0:
        return stop
    for known in range(max(first, stop - 2), stop):
        if entries[known] == position:
            weights[known] += weight
            return stop
    entries[stop], weights[stop] = position, weight
    return stop + 1


@inline
def _axis_taps(box: _Taps, starts: Int32s, axis: _Axis) -> bool:
    """List the taps of each bin along one axis. True if they do not fit."""
    (entries, weights, pitch, _), (start, extent, bins, ratio, size) = box, axis
    (span, count), stop = grid(extent, bins, ratio), starts[0]
    share = 1 / count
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
            stop = _add_tap(entries, weights, first, stop, low, (1 - (at - low)) * share)
            stop = _add_tap(entries, weights, first, stop, low + 1, (at - low) * share)
        starts[index + 1] = stop
    return False


@Microkernel
def _list_taps(boxes: Boxes, x: FeatureMap, sampling: Sampling, taps: _Taps, spare: Floats) -> bool:
    """Of x it uses only the sizes."""
    down, across = taps.bins
    for roi in range(boxes.number):
        box, image = _of_box(taps, roi), image_of(boxes, roi)
        valid, top, left, tall, wide = aligned_box(boxes, roi, sampling.aligned, spare)
        if not (valid and 0 <= image < x.batch):
            return True
        box.entries[0], box.entries[_BINS] = int(image), _BINS + down + across + 1
        rows = _Axis(start=top, extent=tall, bins=down, ratio=sampling.ratio_h, size=x.height)
        columns = _Axis(start=left, extent=wide, bins=across, ratio=sampling.ratio_w, size=x.width)
        if _axis_taps(box, advance(box.entries, _BINS), rows):
            return True
        if _axis_taps(box, advance(box.entries, _BINS + down), columns):
            return True
    return False


@inline
def _tap(entries: Int32s, weights: Floats, first: int, stop: int, index: int) -> tuple[int, Any]:
    """One of a bin's first four taps.

    With fewer, the last is shared out: a weight of 0 would spoil infinity.
    """
    at = max(min(first + index, stop - 1), first)
    shares = max(5 - (stop - first), 1) if at >= stop - 1 else 1
    return entries[at], weights[at] / np.float32(shares)


@inline
def _blend(box: _Taps, index: int, x: _Pixels, count: int, channels: int, y: Matrix) -> None:
    """Apply the taps of one bin, which pick pixels of x, to `count` of its rows."""
    entries, weights = box.entries, box.weights
    first, stop, pitch = entries[_BINS + index], entries[_BINS + index + 1], x.pixel_pitch
    if 2 <= stop - first <= 3:  # as nearly always for a bin that is smaller than a pixel
        a, b, c = entries[first] * pitch, entries[first + 1] * pitch, entries[stop - 1] * pitch
        wa, wb, wc = weights[first], weights[first + 1], weights[stop - 1]
        for k in range(count):
            line = advance(x.data, k * x.row_pitch)
            sums = load_wide(line, a, channels) * wa + load_wide(line, b, channels) * wb
            sums = sums + load_wide(line, c, channels) * wc if stop - first == 3 else sums
            store(y.data, k * y.pitch, sums, channels)
        return
    for k in range(count):
        line, sums = advance(x.data, k * x.row_pitch), splat_wide(0.0)
        for tap in range(first, stop):
            sums += load_wide(line, entries[tap] * pitch, channels) * weights[tap]
        store(y.data, k * y.pitch, sums, channels)


@inline
def _pool_pixels(box: _Taps, image: _Pixels, channels: int, y: Matrix, spare: Floats) -> None:
    """One box, for up to WIDE channels. `spare` holds two vectors for each bin."""
    entries, _, _, (down, across) = box
    first, stop = entries[_BINS], entries[_BINS + down]
    top, height = (
        (entries[first], entries[stop - 1] + 1 - entries[first]) if stop > first else (np.int32(0), 0)
    )
    if height > 2 * down:
        _pool_large(box, image, channels, y)
        return
    # A small box's bins share rows, so each row is pooled across only once.
    rows = _Pixels(advance(image.data, top * image.row_pitch), image.row_pitch, image.pixel_pitch)
    for j in range(across):
        _blend(box, down + j, rows, height, channels, Matrix(advance(spare, j * WIDE), across * WIDE))
    columns = _Pixels(advance(spare, -top * across * WIDE), WIDE, across * WIDE)
    for i in range(down):
        _blend(box, i, columns, across, channels, Matrix(advance(y.data, i * across * y.pitch), y.pitch))


@inline
def _pool_large(box: _Taps, image: _Pixels, channels: int, y: Matrix) -> None:
    (entries, weights, _, (down, across)), (x, row_pitch, pixel_pitch) = box, image
    for j in range(across):
        first, stop = entries[_BINS + down + j], entries[_BINS + down + j + 1]
        # Two samples a bin, the usual choice, give up to four taps. Those stay in registers down the column.
        (a, wa), (b, wb) = _tap(entries, weights, first, stop, 0), _tap(entries, weights, first, stop, 1)
        (c, wc), (d, wd) = _tap(entries, weights, first, stop, 2), _tap(entries, weights, first, stop, 3)
        a, b, c, d = a * pixel_pitch, b * pixel_pitch, c * pixel_pitch, d * pixel_pitch
        for i in range(down):
            sums = splat_wide(0.0)
            for row in range(entries[_BINS + i], entries[_BINS + i + 1] if stop > first else 0):
                line = advance(x, entries[row] * row_pitch)
                partial = load_wide(line, a, channels) * wa + load_wide(line, b, channels) * wb
                partial += load_wide(line, c, channels) * wc + load_wide(line, d, channels) * wd
                for tap in range(first + 4, stop):
                    partial += load_wide(line, entries[tap] * pixel_pitch, channels) * weights[tap]
                sums += partial * weights[row]
            store(y.data, (i * across + j) * y.pitch, sums, channels)


@inline
def _pool_plane(box: _Taps, x: Floats, width: int, y: Floats, line: Floats) -> None:
    """One box, for one channel: blend the rows of each row of bins into `line`, then pool along that."""
    entries, weights, _, (down, across) = box
    first, stop = entries[_BINS + down], entries[_BINS + down + across]
    left, right = (entries[first], entries[stop - 1] + 1) if stop > first else (np.int32(0), 0)
    for i in range(down):
        for k in range(left, right, LANES):
            store(line, k, splat(0.0))
        for row in range(entries[_BINS + i], entries[_BINS + i + 1]):  # in order, which memory serves best
            source, weight = advance(x, entries[row] * width), weights[row]
            for k in range(left, right, LANES):
                prefetch(source, k + width)
                store(line, k, load(line, k) + load(source, k, right - k) * weight)
        for j in range(across):
            value = 0.0
            for tap in range(entries[_BINS + down + j], entries[_BINS + down + j + 1]):
                value += line[entries[tap]] * weights[tap]
            y[i * across + j] = value


@inline
def _bounding_box(taps: _Taps, first: int, stop: int, channels: int) -> tuple[int, ...]:
    """The rectangle that some boxes read, and whether rearranging it would be quicker than going plane
    by plane.
    """
    down, across = taps.bins
    top = left = 1 << 40
    bottom = right = by_planes = by_pixels = 0
    for roi in range(first, stop):
        entries = _of_box(taps, roi).entries
        rows, columns, end = entries[_BINS], entries[_BINS + down], entries[_BINS + down + across]
        if rows < columns < end:
            top, bottom = min(top, entries[rows]), max(bottom, entries[columns - 1] + 1)
            left, right = min(left, entries[columns]), max(right, entries[end - 1] + 1)
            vectors = (entries[end - 1] - entries[columns]) // LANES + 3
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
    count: int, taps: _Taps, x: FeatureMap, channels: int, y: Output, staged: Floats, spare: Floats
) -> None:
    """For `channels` of the channels of an NCHW image, a run of boxes on one image at a time."""
    plane, bins, first = x.height * x.width, taps.bins.down * taps.bins.across, 0
    step = LANES if channels <= LANES else WIDE
    while first < count:
        image, stop = taps.entries[first * taps.pitch], first + 1
        while stop < count and taps.entries[stop * taps.pitch] == image:
            stop += 1
        source = advance(x.data, image * x.channels * plane)
        top, bottom, left, right, rearrange = _bounding_box(taps, first, stop, channels)
        row_pitch = (right - left) * step
        origin = advance(staged, -top * row_pitch - left * step)
        rearranged = _Pixels(data=origin, row_pitch=row_pitch, pixel_pitch=step)
        for row in range(top, bottom if rearrange else top):
            line, target = advance(source, row * x.width + left), advance(staged, (row - top) * row_pitch)
            transpose_matrix(line, plane, target, step, channels, right - left)
        for roi in range(first, stop):
            box, out = _of_box(taps, roi), advance(y.data, roi * x.channels * bins)
            if rearrange:
                _pool_pixels(
                    box, rearranged, channels, Matrix(data=spare, pitch=WIDE), advance(spare, bins * WIDE)
                )
                _write_box(spare, bins, channels, out, y.streaming, advance(spare, bins * WIDE))
                continue
            for c in range(channels):
                _pool_plane(box, advance(source, c * plane), x.width, advance(out, c * bins), spare)
        first = stop
    fence()


@Microkernel
def _align_pixels(
    count: int, taps: _Taps, x: _Pixels, image_pitch: int, channels: int, y: Floats, spare: Floats
) -> None:
    for roi in range(count):
        box, start = _of_box(taps, roi), roi * taps.bins.down * taps.bins.across * channels
        for c in range(0, channels, WIDE):
            source = advance(x.data, box.entries[0] * image_pitch + c)
            image = _Pixels(data=source, row_pitch=x.row_pitch, pixel_pitch=x.pixel_pitch)
            _pool_pixels(box, image, channels - c, Matrix(data=advance(y, start + c), pitch=channels), spare)


def _taps_from(taps: _Taps, first: Any) -> _Taps:
    """For tasks that start at box number `first`."""
    at = first * taps.pitch
    return taps._replace(entries=Pointer(taps.entries, at), weights=Pointer(taps.weights, at))


def _listed_taps(
    op: RoIAlign, ctx: LoweringContext, x: Buffer, rois: Buffer, indices: Sequence[Buffer]
) -> _Taps:
    """Launch the work of listing every box's taps. x is (batch, height, width, channels)."""
    count, bins = rois.shape[0], bins_of(op)
    # Neighbouring bins share at most two pixels.
    most = sum(
        least(size + 2 * n, 2 * ratio * n or size + 2 * n)
        for size, n, ratio in zip(x.shape[1:3], bins, op.ratios)
    )
    pitch = round_up(_BINS + sum(bins) + 3 + most, LANES)
    taps = _Taps(
        entries=Buffer.new((count, pitch), INT32), weights=Buffer.new((count, pitch)), pitch=pitch, bins=bins
    )
    first, share = split_range(count, task_count(ctx, 60 * count * sum(bins)))
    call = _list_taps(
        boxes=boxes_of(op, ctx, rois, indices, first, share),
        x=feature_map(x),
        sampling=sampling_of(op),
        taps=_taps_from(taps, first),
        spare=scratch(ctx, LANES),
    )
    launch(ctx, call)
    return taps


def _pool_channels_last(ctx: LoweringContext, x: Buffer, taps: _Taps, count: int, tasks: int) -> Buffer:
    y, (first, share) = Buffer.new((count, *taps.bins, x.shape[-1])), split_range(count, tasks)
    call = _align_pixels(
        count=share,
        taps=_taps_from(taps, first),
        x=_Pixels(data=x, row_pitch=x.strides[1], pixel_pitch=x.strides[2]),
        image_pitch=x.strides[0],
        channels=x.shape[-1],
        y=Pointer(y, first * y.strides[0]),
        spare=scratch(ctx, 2 * math.prod(taps.bins), WIDE),
    )
    launch(ctx, call)
    ctx.label = "pixels"
    return y


def _pool_channels_first(ctx: LoweringContext, x: Buffer, taps: _Taps, count: int, tasks: int) -> Buffer:
    """Each task rearranges its own channels, so boxes are shared out only to give every thread work."""
    (_, height, width, channels), bins = x.shape, math.prod(taps.bins)
    threads, blocks = least(tasks, ctx.compiler.threads), -(-channels // WIDE)
    parts = select(blocks < 4 * threads, threads // gcd(blocks, threads), 1)
    many = count >= 2 * parts
    ranges = (
        split_range(channels, select(many, blocks, greatest(blocks, tasks)), select(many, WIDE, 1)),
        split_range(count, select(many, parts, 1)),
    )
    channel, own_channels, first, share = task_grid(*ranges)
    planes, y = dense(ctx, x.transpose((0, 3, 1, 2))), Buffer.new((count, channels, *taps.bins))
    streaming = (4 * (x.size + y.size) > SHARED_CACHE_BYTES) & (own_channels % LANES == 0).all()
    call = _align_planes(
        count=share,
        taps=_taps_from(taps, first),
        x=feature_map(x)._replace(data=Pointer(planes, channel * height * width)),
        channels=own_channels,
        y=Output(data=Pointer(y, (first * channels + channel) * bins), streaming=streaming),
        staged=scratch(ctx, least(height * width, _STAGED_PIXELS), WIDE),
        spare=scratch(ctx, greatest(3 * bins * WIDE, width + LANES)),
    )
    launch(ctx, call)
    ctx.label = "planes"
    return y


@NUMBA.kernel("RoIAlign", "RoiAlign")
def roi_align(op: RoIAlign, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if op.mode != "avg":
        return align_by_samples(op, ctx)
    x, rois, *indices = ctx.inputs
    x, count = pixels(op, x), rois.shape[0]
    taps, channels = _listed_taps(op, ctx, x, rois, indices), x.shape[-1]
    tasks = task_count(ctx, count * math.prod(taps.bins) * channels + x.size / 8)
    if channels > 1 and x.runs_along(-1):
        return [from_pixels(op, _pool_channels_last(ctx, x, taps, count, tasks))]
    return [op.from_nchw(_pool_channels_first(ctx, x, taps, count, tasks))]


@Microkernel
def _align_backward(count: int, taps: _Taps, dy: Matrix, channels: int, dx: _Band) -> None:
    """The gradient of a band of rows of one image, channels last.

    Boxes come in order, so the sums repeat exactly.
    """
    (band, step), image, top, rows, width = dx
    for i in range(0, rows * width * step, LANES):
        store(band, i, splat(0.0))
    for roi in range(count):
        entries, own, _, (down, across) = _of_box(taps, roi)
        for i in range(down if entries[0] == image else 0):
            for row in range(entries[_BINS + i], entries[_BINS + i + 1]):
                if top <= entries[row] < top + rows:
                    line = advance(band, (entries[row] - top) * width * step)
                    for j in range(across):
                        grad = load(dy.data, ((roi * down + i) * across + j) * dy.pitch, channels) * own[row]
                        for tap in range(entries[_BINS + down + j], entries[_BINS + down + j + 1]):
                            store(
                                line, entries[tap] * step, load(line, entries[tap] * step) + grad * own[tap]
                            )


@NUMBA.kernel("RoIAlignGradient")
def roi_align_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer] | None:
    align, (x, rois, dy, *indices) = op.forward, ctx.inputs
    assert isinstance(align, RoIAlign)
    if align.mode != "avg":
        return None
    x, dy = pixels(align, x), dense(ctx, pixels(align, dy))
    (batch, height, width, channels), taps = x.shape, _listed_taps(align, ctx, x, rois, indices)
    blocks = -(-channels // LANES)
    bands = greatest(
        -(-height * width * 4 * LANES // CACHE_BYTES),
        -(-task_count(ctx, x.size + dy.size) // (batch * blocks)),
    )
    image, _, channel, own_channels, top, rows = task_grid(
        split_range(batch, batch), split_range(channels, blocks, LANES), split_range(height, bands)
    )
    band, dx = scratch(ctx, rows.max(), width, LANES), Buffer.new((batch, channels, height, width))
    origin, plane = ctx.compiler.table(np.zeros, 1, np.int64), height * width
    target = Pointer(dx, (image * channels + channel) * plane + top * width)
    sums = _Band(pixels=Matrix(data=band, pitch=LANES), image=image, top=top, rows=rows, width=width)
    grads = Matrix(data=Pointer(dy, channel), pitch=channels)
    read, write = (
        StridedRows(data=band, offsets=origin, step=LANES),
        StridedRows(data=target, offsets=origin, step=plane),
    )
    launch(
        ctx,
        _align_backward(count=rois.shape[0], taps=taps, dy=grads, channels=own_channels, dx=sums),
        transpose(count=1, rows=rows * width, columns=own_channels, x=read, y=write),
    )
    return [align.from_nchw(dx)]
