"""Conv and ConvTranspose: choosing a method for each layer, and the direct methods."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.buffer import Buffer, offsets, round_up
from recaffe.operators.convolution import Conv, ConvTranspose
from recaffe.operators.cpu import winograd
from recaffe.operators.cpu.compiler import Call, Routine
from recaffe.operators.cpu.gemm import Epilogue, Weights, multiply, split_product
from recaffe.operators.cpu.image import READING, Source, accepts, from_pixels, output_pixels, pixels
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, row_offsets, scratch
from recaffe.operators.cpu.target import CACHE_BYTES, LANES, PANEL
from recaffe.operators.cpu.threads import thread_count
from recaffe.operators.cpu.vector import Floats, Ints, at_least, load, splat, store
from recaffe.operators.cpu.windows import WIDEST, Producer, depthwise
from recaffe.operators.kernel import ADDED_THEN_RELU, Site
from recaffe.operators.layout import Ordered, Window, channels_last
from recaffe.operators.spec import Array, Shape, Spec


def can_feed(reader: Any, reader_inputs: Sequence[Spec], op: Any, inputs: Sequence[Spec]) -> bool:
    """Whether a pool or depthwise layer should compute its input band by band, from the Conv before it.

    That pays when the image between them would not stay in the cores' own caches.
    """
    between = reader_inputs[0]
    if not isinstance(op, Conv) or op.group != 1 or op.order != reader.order or between.ndim != 4:
        return False
    _, channels, size = reader.split(between)
    if isinstance(reader, Conv) and not 1 < reader.group == channels == reader_inputs[1].shape[0]:
        return False
    kernel = reader.split(reader_inputs[1])[2] if isinstance(reader, Conv) else reader.geometry(size).kernel
    band_bytes = 4 * channels * size[1] * 2 * kernel[0]
    window = op.geometry(op.split(inputs[0])[2], op.split(inputs[1])[2])
    direct = not winograd.suits(window, op.split(inputs[0])[1]) and not _has_few_outputs(window, channels)
    fits = max(band_bytes, inputs[1].nbytes) <= CACHE_BYTES
    return direct and fits and kernel[1] <= WIDEST and between.nbytes > CACHE_BYTES * thread_count()


def fed_source(reader: Ordered, site: Site) -> tuple[Source, Producer | None]:
    """A layer's input and, if that is never stored, how to compute part of it."""
    if site.feeder is None:
        return Source.of(reader, site), None
    op, own = site.feeder
    source, w = Source.of(op, own), pixels(op, own.inputs[1])
    window = op.geometry(source.size, w.shape[1:-1])
    weights, image = (
        Weights.pack(site, as_filters(w, 1)),
        Buffer.new((source.x.shape[0], *window.output, w.shape[0])),
    )
    out = Epilogue.of(own, image, own.inputs[2:], partial(pixels, op))

    def produce(first: Array, count: Array, band: Buffer) -> Sequence[Call]:
        tasks = first, count, 0, weights.columns
        return _product(
            site, source, window, window.kernel, weights, replace(out, y=band), tasks, own_rows=True
        )

    return Source.whole(image), produce


@NUMBA.kernel("Conv", before=READING, after=("Sum|Add", "Relu|ReluN|Clip"), accepts=accepts, fed_by=can_feed)
def conv(op: Conv, site: Site) -> Sequence[Buffer]:
    (source, producer), w = fed_source(op, site), pixels(op, site.inputs[1])
    out = Epilogue.of(site, output_pixels(op, site), site.inputs[2:], partial(pixels, op))
    window = op.geometry(source.size, w.shape[1:-1])
    # In training, rounding decides which side of a Relu a value falls on, and such differences grow.
    convolve(site, source, window, as_filters(w, op.group), out, producer, exact=not site.plan.is_steady(w))
    return [from_pixels(op, out.y)]


@NUMBA.kernel("ConvTranspose", after=ADDED_THEN_RELU)
def conv_transpose(op: ConvTranspose, site: Site) -> Sequence[Buffer]:
    source, w = Source.of(op, site), pixels(op, site.inputs[1])
    out = Epilogue.of(site, output_pixels(op, site), site.inputs[2:], partial(pixels, op))
    spread(site, source.plain(site), op.geometry(source.size, w.shape[1:-1]), w, op.group, out)
    return [from_pixels(op, out.y)]


def convolve(
    site: Site, source: Source, window: Window, filters: Buffer, out: Epilogue,
    producer: Producer | None = None, exact: bool = False,
) -> None:  # fmt: skip
    """Convolve by whichever method is quickest."""
    groups, outputs = filters.shape[0], filters.shape[-1]
    if not filters.size:
        _direct(site, source, window, filters, out)
    elif 1 < groups == source.channels and outputs == 1 and window.kernel[-1] <= WIDEST:
        depthwise(site, source.plain(site), window, filters[..., 0, 0], out, producer)
    elif groups == 1 and _has_few_outputs(window, outputs):
        _few_outputs(site, source, window, filters, out)
    elif groups == 1 and (tile := winograd.best_tile(site, window, source.x, filters[0], exact)):
        winograd.convolve(site, source.plain(site), window, filters[0], out, tile)
    else:
        _direct(site, source, window, filters, out)


def as_filters(w: Buffer, groups: int) -> Buffer:
    """From (outputs, *kernel, channels of a group) to (groups, *kernel, channels, outputs of a group)."""
    return channels_last(w.reshaped(groups, w.shape[0] // groups, *w.shape[1:]))


def spread(site: Site, source: Source, window: Window, w: Buffer, groups: int, out: Epilogue) -> None:
    """The transposed convolution, as an ordinary one for each phase of the stride.

    w is (channels, *kernel, outputs of a group).
    """
    rank = len(window.size)
    filters = w.reshaped(groups, w.shape[0] // groups, *w.shape[1:]).transpose(
        (0, *range(2, 2 + rank), 1, 2 + rank)
    )
    for phase in itertools.product(*(range(min(s, n)) for s, n in zip(window.stride, window.size))):
        taps, dilation, before = zip(
            *map(_phase_taps, phase, window.kernel, window.stride, window.dilation, window.before)
        )
        chosen, where = (
            filters[(slice(None), *taps)],
            (slice(None), *map(slice, phase, window.size, window.stride)),
        )
        part = replace(out, y=out.y[where], extra=out.extra and out.extra[where])
        kernel = tuple(max(n, 1) for n in chosen.shape[1:-2])
        convolve(
            site,
            source,
            Window(source.size, part.y.shape[1:-1], kernel, (1,) * rank, dilation, before),
            chosen,
            part,
        )


def _phase_taps(phase: int, kernel: int, stride: int, dilation: int, pad: int) -> tuple[slice, int, int]:
    """Along one axis: the taps that reach this phase of the output, and the dilation and padding they
    act with.
    """
    reaching = [tap for tap in range(kernel) if (phase + pad - tap * dilation) % stride == 0]
    if not reaching:
        return slice(0), 1, 0
    common = math.gcd(stride, dilation)
    return (
        slice(reaching[-1], None, -(stride // common)),
        dilation // common,
        (reaching[-1] * dilation - phase - pad) // stride,
    )


def padded(source: Source, window: Window) -> Source:
    """The part of the padded image that the windows cover."""
    return source.through([np.arange(reach) - before for reach, before in zip(window.reach, window.before)])


def window_views(image: Buffer, window: Window) -> tuple[Buffer, Buffer]:
    """A view of each window's first pixel, and a view of the first window."""
    spatial = image.strides[1:-1]
    starts = [step * stride for step, stride in zip(window.stride, spatial)]
    taps = [step * stride for step, stride in zip(window.dilation, spatial)]
    corners = image.view((image.shape[0], *window.output, 1), (image.strides[0], *starts, 1))
    return corners, image.view((*window.kernel, image.shape[-1]), (*taps, 1))


def stage(site: Site, source: Source, first: Array, last: Array) -> tuple[Call, Pointer]:
    """Have each task copy pixels `first` to `last` into scratch space, padding and all.

    Gives that call, and where the whole image would start if it were there.
    """
    band = scratch(site, (last - first).max() + 1, source.channels)
    return source.gather(site, first, last - first + 1, band), Pointer(band, -first * source.channels)


def _direct(site: Site, source: Source, window: Window, filters: Buffer, out: Epilogue) -> None:
    """One matrix product, with a row for each output pixel."""
    weights, row_bytes = (
        Weights.pack(site, filters),
        4 * source.channels * min(math.prod(window.stride), window.taps),
    )
    tasks = split_product(site, out.y.size // out.y.shape[-1], row_bytes, weights)
    launch(site, *_product(site, source, window, filters.shape[1:-2], weights, out, tasks))
    site.label = "direct"


def _product(
    site: Site, source: Source, window: Window, kernel: Shape, weights: Weights, out: Epilogue,
    tasks: Sequence[Any], own_rows: bool = False,
) -> list[Call]:  # fmt: skip
    """The calls of a direct convolution. With `own_rows`, y holds only the task's own rows."""
    source, (row, count, column, width) = padded(source, window), tasks
    view, channels = source.direct(), source.channels
    corners, taps = window_views(view or Buffer.new((source.x.shape[0], *source.size, channels)), window)
    if view is None:
        starts, span = offsets(corners.shape, corners.strides), offsets(window.kernel, taps.strides)[-1]
        first, last = starts[row] // channels, (starts[row + count - 1] + span) // channels
        *calls, x = stage(site, source, first, last)
    else:
        calls, x = [], Pointer(view)
    rows, taps = (
        Pointer(row_offsets(site, corners), row),
        taps.view((*kernel, channels // weights.groups), taps.strides),
    )
    return [
        *calls,
        multiply(site, x, rows, taps, weights, out, (0 if own_rows else row, count, column, width)),
    ]


def _has_few_outputs(window: Window, outputs: int) -> bool:
    """Whether most of a vector would be wasted, and the taps along a row can fill it."""
    width = window.kernel[-1]
    return 2 * outputs <= LANES and width > 1 and window.stride[-1] == 1 and width * outputs <= 2 * PANEL


@Routine
def _add_shifted(
    count: int, outputs: int, sums: Floats, starts: Ints, pitch: int, taps: int, step: int,
    bias: Floats, has_bias: bool, y: Floats, y_rows: Ints, extra: Floats,
    extra_rows: Ints, has_extra: bool, floor: float,
) -> None:  # fmt: skip
    start = load(bias, 0, outputs) if has_bias else splat(0.0)
    for pixel in range(count):
        value = start + load(extra, extra_rows[pixel], outputs) if has_extra else start
        for tap in range(taps):
            value += load(sums, starts[pixel] * pitch + tap * step)
        store(y, y_rows[pixel], at_least(value, floor), outputs)


def _few_outputs(site: Site, source: Source, window: Window, filters: Buffer, out: Epilogue) -> None:
    """Give each tap along a row its own columns of the product, then add those up, shifted into line."""
    source, channels, rank = padded(source, window), source.channels, len(window.size)
    width, outputs = window.kernel[-1], filters.shape[-1]
    moved = filters.transpose((*range(rank), rank + 1, rank, rank + 2))
    weights = Weights.pack(site, moved, column_axes=2)
    image = Buffer.new((source.x.shape[0], *source.size, channels))
    # Every pixel along a row of the padded image starts a window that is one pixel wide.
    narrow = replace(window, output=(*window.output[:-1], source.size[-1]), kernel=(*window.kernel[:-1], 1))
    corners, taps = window_views(image, narrow)
    grid = Buffer.new(corners.shape)[..., : window.output[-1], :]
    rows = offsets(grid.shape, grid.strides)
    row, count = split_product(site, len(rows), channels + 2 * weights.columns, replace(weights, columns=1))[
        :2
    ]
    first, last = rows[row], rows[row + count - 1] + (width - 1) * window.dilation[-1]
    starts, span = offsets(corners.shape, corners.strides), offsets(narrow.kernel, taps.strides)[-1]
    gather, x = stage(site, source, starts[first] // channels, (starts[last] + span) // channels)
    pitch = round_up(weights.columns, LANES)
    sums = scratch(site, (last - first).max() + 2, pitch)  # with a spare row, as whole vectors are read
    tasks = 0, last - first + 1, 0, weights.columns
    product = multiply(
        site, x, Pointer(row_offsets(site, corners), first), taps, weights, Epilogue(sums), tasks
    )
    read = Pointer(sums, -first * pitch), Pointer(row_offsets(site, grid), row), pitch
    add = _add_shifted(
        count, outputs, *read, width, window.dilation[-1] * pitch + outputs, *out.arguments(site, row, 0)
    )
    launch(site, gather, product, add)
    out.cap(site)
    site.label = "few outputs"
