"""Conv and ConvTranspose: choosing a method for each layer, and the direct methods."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from recaffe.operators.buffer import Buffer, offsets, round_up
from recaffe.operators.convolution import Conv, ConvTranspose
from recaffe.operators.cpu import winograd
from recaffe.operators.cpu.compiler import Call, Routine
from recaffe.operators.cpu.gemm import Epilogue, Weights, multiply, split_product
from recaffe.operators.cpu.image import READING, Source, accepts, from_pixels, output_pixels, pixels
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, row_offsets, scratch
from recaffe.operators.cpu.target import LANES, PANEL
from recaffe.operators.cpu.vector import Floats, Ints, at_least, load, splat, store
from recaffe.operators.cpu.windows import depthwise
from recaffe.operators.kernel import ADDED_THEN_RELU, Site
from recaffe.operators.layout import Window, channels_last


@NUMBA.kernel("Conv", before=READING, after=ADDED_THEN_RELU, accepts=accepts)
def conv(op: Conv, site: Site) -> Sequence[Buffer]:
    source, w = Source.of(op, site), pixels(op, site.inputs[1])
    out = Epilogue.of(site, output_pixels(op, site), site.inputs[2:], partial(pixels, op))
    correlate(site, source, op.geometry(source.size, w.shape[1:-1]), w, op.group, out)
    return [from_pixels(op, out.y)]


@NUMBA.kernel("ConvTranspose", after=ADDED_THEN_RELU)
def conv_transpose(op: ConvTranspose, site: Site) -> Sequence[Buffer]:
    source, w = Source.of(op, site), pixels(op, site.inputs[1])
    out = Epilogue.of(site, output_pixels(op, site), site.inputs[2:], partial(pixels, op))
    spread(site, source.plain(site), op.geometry(source.size, w.shape[1:-1]), w, op.group, out)
    return [from_pixels(op, out.y)]


def correlate(site: Site, source: Source, window: Window, w: Buffer, groups: int, out: Epilogue) -> None:
    """Convolve by the quickest method. w is (outputs, *kernel, channels of a group)."""
    filters = channels_last(w.reshaped(groups, w.shape[0] // groups, *w.shape[1:]))
    if groups > 1 and groups == source.channels == w.shape[0]:
        depthwise(site, source.plain(site), window, w, out)
    elif groups == 1 and site.plan.is_steady(w) and (tile := winograd.best_tile(site, window, source.x, w)):
        winograd.convolve(site, source.plain(site), window, w, out, tile)
    elif groups == 1 and _has_few_outputs(window, w.shape[0]):
        _few_outputs(site, source, window, filters, out)
    else:
        _direct(site, source, window, filters, out)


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
        _direct(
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


def _padded(source: Source, window: Window) -> Source:
    """The part of the padded image that the windows cover."""
    return source.through([np.arange(reach) - before for reach, before in zip(window.reach, window.before)])


def _windows(image: Buffer, window: Window) -> tuple[Buffer, Buffer]:
    """A view of each window's first pixel, and a view of the first window."""
    spatial = image.strides[1:-1]
    starts = [step * stride for step, stride in zip(window.stride, spatial)]
    taps = [step * stride for step, stride in zip(window.dilation, spatial)]
    corners = image.view((image.shape[0], *window.output, 1), (image.strides[0], *starts, 1))
    return corners, image.view((*window.kernel, image.shape[-1]), (*taps, 1))


def _stage(site: Site, source: Source, first: np.ndarray, last: np.ndarray) -> tuple[Call, Pointer]:
    """Have each task copy pixels `first` to `last` into scratch space, padding and all.

    Gives that call, and where the whole image would start if it were there.
    """
    band = scratch(site, (last - first).max() + 1, source.channels)
    return source.gather(site, first, last - first + 1, band), Pointer(band, -first * source.channels)


def _direct(site: Site, source: Source, window: Window, filters: Buffer, out: Epilogue) -> None:
    """One matrix product, with a row for each output pixel.

    `filters` is (groups, *kernel, channels, outputs).
    """
    source, weights = _padded(source, window), Weights.pack(site, filters)
    view, channels = source.direct(), source.channels
    corners, taps = _windows(view or Buffer.new((source.x.shape[0], *source.size, channels)), window)
    tasks = split_product(
        site, corners.size, 4 * channels * min(math.prod(window.stride), window.taps), weights
    )
    row, count = tasks[:2]
    if view is None:
        starts, span = offsets(corners.shape, corners.strides), offsets(window.kernel, taps.strides)[-1]
        *calls, x = _stage(
            site, source, starts[row] // channels, (starts[row + count - 1] + span) // channels
        )
    else:
        calls, x = [], Pointer(view)
    group_taps = taps.view(filters.shape[1:-1], taps.strides)
    launch(
        site,
        *calls,
        multiply(site, x, Pointer(row_offsets(site, corners), row), group_taps, weights, out, tasks),
    )
    site.label = "direct"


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
    source, channels, rank = _padded(source, window), source.channels, len(window.size)
    width, outputs = window.kernel[-1], filters.shape[-1]
    moved = filters.transpose((*range(rank), rank + 1, rank, rank + 2))
    weights = Weights.pack(site, moved, column_axes=2)
    image = Buffer.new((source.x.shape[0], *source.size, channels))
    # Every pixel along a row of the padded image starts a window that is one pixel wide.
    narrow = replace(window, output=(*window.output[:-1], source.size[-1]), kernel=(*window.kernel[:-1], 1))
    corners, taps = _windows(image, narrow)
    grid = Buffer.new(corners.shape)[..., : window.output[-1], :]
    rows = offsets(grid.shape, grid.strides)
    row, count = split_product(site, len(rows), channels + 2 * weights.columns, replace(weights, columns=1))[
        :2
    ]
    first, last = rows[row], rows[row + count - 1] + (width - 1) * window.dilation[-1]
    starts, span = offsets(corners.shape, corners.strides), offsets(narrow.kernel, taps.strides)[-1]
    gather, x = _stage(site, source, starts[first] // channels, (starts[last] + span) // channels)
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
    site.label = "few outputs"
