"""Conv and ConvTranspose: choosing a method for each layer."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv import direct, winograd
from recaffe.operators.cpu.conv.depthwise import WIDEST, Producer, depthwise
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights
from recaffe.operators.cpu.image import SELECTIONS, ImageView, accepts, from_pixels, output_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Invocation
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.cpu.threads import thread_count
from recaffe.operators.layout import Ordered, Window, channels_last
from recaffe.operators.nn.convolution import Conv, ConvTranspose
from recaffe.operators.spec import Array, Spec
from recaffe.operators.symbolic import typical


def can_fuse_producer(reader: Any, reader_inputs: Sequence[Spec], op: Any, inputs: Sequence[Spec]) -> bool:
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
    band_bytes = 4 * channels * typical(size[1]) * 2 * kernel[0]
    window = op.geometry(op.split(inputs[0])[2], op.split(inputs[1])[2])
    depth = op.split(inputs[0])[1]
    has_tiles = winograd.tilings(window, depth) and (depth >= 4 * LANES or set(window.stride) == {1})
    is_direct = not (has_tiles or direct.has_few_outputs(window, channels))
    nbytes = 4 * channels * math.prod(map(typical, (between.shape[0], *size)))
    fits = band_bytes <= CACHE_BYTES and inputs[1].nbytes <= CACHE_BYTES
    return is_direct and fits and kernel[1] <= WIDEST and bool(nbytes > CACHE_BYTES * thread_count())


def fused_input(reader: Ordered, ctx: LoweringContext) -> tuple[ImageView, Producer | None]:
    """A layer's input and, if that is never stored, how to compute part of it."""
    if ctx.fused_producer is None:
        return ImageView.of(reader, ctx), None
    op, own = ctx.fused_producer
    source, w = ImageView.of(op, own), pixels(op, own.inputs[1])
    window = op.geometry(source.size, w.shape[1:-1])
    weights = PackedWeights.pack(ctx, as_filters(w, 1))

    def produce(first: Array, count: Array, band: Buffer) -> Sequence[Invocation]:
        out = Epilogue.of(own, band, own.inputs[2:], partial(pixels, op))
        tasks = first, count, 0, weights.columns
        return direct.product_calls(ctx, source, window, window.kernel, weights, out, tasks)

    return ImageView.whole(Buffer.new((source.x.shape[0], *window.output, w.shape[0]))), produce


@NUMBA.kernel(
    "Conv", before=SELECTIONS, accepts=accepts, prologue=True, epilogue=True, fuses_producer=can_fuse_producer
)
def conv(op: Conv, ctx: LoweringContext) -> Sequence[Buffer]:
    (source, producer), w = fused_input(op, ctx), pixels(op, ctx.inputs[1])
    out = Epilogue.of(ctx, output_pixels(op, ctx), ctx.inputs[2:], partial(pixels, op))
    window = op.geometry(source.size, w.shape[1:-1])
    # In training, rounding decides which side of a Relu a value falls on, and such differences grow.
    convolve(
        ctx, source, window, as_filters(w, op.group), out, producer, exact=not ctx.compiler.is_constant(w)
    )
    return [from_pixels(op, out.y)]


@NUMBA.kernel("ConvTranspose", epilogue=True)
def conv_transpose(op: ConvTranspose, ctx: LoweringContext) -> Sequence[Buffer]:
    source, w = ImageView.of(op, ctx), pixels(op, ctx.inputs[1])
    out = Epilogue.of(ctx, output_pixels(op, ctx), ctx.inputs[2:], partial(pixels, op))
    convolve_transposed(ctx, source.plain(ctx), op.geometry(source.size, w.shape[1:-1]), w, op.group, out)
    return [from_pixels(op, out.y)]


def convolve(
    ctx: LoweringContext, source: ImageView, window: Window, filters: Buffer, out: Epilogue,
    producer: Producer | None = None, exact: bool = False,
) -> None:  # fmt: skip
    """Convolve by whichever method is quickest."""
    if filters.size and not producer:
        window, filters = _without_idle_taps(window, filters)
    groups, *_, depth, outputs = filters.shape
    if not filters.size:
        direct.convolve(ctx, source, window, filters, out)
    elif groups > 1 and depth == outputs and window.kernel[-1] <= WIDEST and _are_narrow(ctx, filters):
        depthwise(ctx, source.plain(ctx), window, filters, out, producer)
    elif groups == 1 and direct.has_few_outputs(window, outputs):
        direct.convolve_few_outputs(ctx, source, window, filters, out)
    elif tiling := winograd.best_tiling(ctx, window, source.x.shape[0], filters, exact):
        winograd.convolve(ctx, source.plain(ctx), tiling, filters, out)
    else:
        direct.convolve(ctx, source, window, filters, out)


def _are_narrow(ctx: LoweringContext, filters: Buffer) -> bool:
    """Whether several of these groups are best done in one vector."""
    width = filters.shape[-1]
    return width == 1 or (width < LANES and LANES % width == 0 and ctx.compiler.is_constant(filters))


def _without_idle_taps(window: Window, filters: Buffer) -> tuple[Window, Buffer]:
    """On an image that is smaller than the window, the outer taps may read nothing but padding."""
    kernel, before = list(window.kernel), list(window.before)
    for axis, (size, d) in enumerate(zip(window.size, window.dilation)):
        last_start, first = (window.output[axis] - 1) * window.stride[axis], 0
        while kernel[axis] > 1 and last_start < before[axis]:
            first, kernel[axis], before[axis] = first + 1, kernel[axis] - 1, before[axis] - d
        while kernel[axis] > 1 and (kernel[axis] - 1) * d - before[axis] >= size:
            kernel[axis] -= 1
        if kernel[axis] != window.kernel[axis]:
            filters = filters[(*[slice(None)] * (1 + axis), slice(first, first + kernel[axis]))]
    return replace(window, kernel=tuple(kernel), before=tuple(before)), filters


def as_filters(w: Buffer, groups: int) -> Buffer:
    """From (outputs, *kernel, channels of a group) to (groups, *kernel, channels, outputs of a group)."""
    return channels_last(w.reshaped(groups, w.shape[0] // groups, *w.shape[1:]))


def convolve_transposed(
    ctx: LoweringContext, source: ImageView, window: Window, w: Buffer, groups: int, out: Epilogue
) -> None:
    """The transposed convolution, as an ordinary one for each phase of the stride.

    w is (channels, *kernel, outputs of a group).
    """
    rank = len(window.size)
    filters = w.reshaped(groups, w.shape[0] // groups, *w.shape[1:]).transpose(
        (0, *range(2, 2 + rank), 1, 2 + rank)
    )
    for where, taps, own in window.phases():
        convolve(ctx, source, own, filters[:, *taps], out.viewed(operator.itemgetter((slice(None), *where))))
