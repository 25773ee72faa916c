"""Conv and ConvTranspose: choosing a method for each layer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, LoweringContext
from recaffe.operators.cpu.conv import direct, winograd
from recaffe.operators.cpu.conv.depthwise import WIDEST, Producer, depthwise
from recaffe.operators.cpu.gemm import Epilogue, PackedWeights
from recaffe.operators.cpu.image import PROLOGUE, ImageView, accepts, from_pixels, output_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Invocation
from recaffe.operators.cpu.jit.target import CACHE_BYTES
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
    is_direct = not (winograd.suits(window, depth) or direct.has_few_outputs(window, channels))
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
    weights, image = (
        PackedWeights.pack(ctx, as_filters(w, 1)),
        Buffer.new((source.x.shape[0], *window.output, w.shape[0])),
    )
    out = Epilogue.of(own, image, own.inputs[2:], partial(pixels, op))

    def produce(first: Array, count: Array, band: Buffer) -> Sequence[Invocation]:
        tasks = first, count, 0, weights.columns
        return direct.product_calls(
            ctx, source, window, window.kernel, weights, replace(out, y=band), tasks, own_rows=True
        )

    return ImageView.whole(image), produce


@NUMBA.kernel(
    "Conv",
    before=PROLOGUE,
    after=("Sum|Add", "Relu|ReluN|Clip"),
    accepts=accepts,
    fuses_producer=can_fuse_producer,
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


@NUMBA.kernel("ConvTranspose", after=ADDED_THEN_RELU)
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
    groups, outputs = filters.shape[0], filters.shape[-1]
    if not filters.size:
        direct.convolve(ctx, source, window, filters, out)
    elif 1 < groups == source.channels and outputs == 1 and window.kernel[-1] <= WIDEST:
        depthwise(ctx, source.plain(ctx), window, filters[..., 0, 0], out, producer)
    elif groups == 1 and direct.has_few_outputs(window, outputs):
        direct.convolve_few_outputs(ctx, source, window, filters, out)
    elif groups == 1 and (tile := winograd.best_tile(ctx, window, source.x, filters[0], exact)):
        winograd.convolve(ctx, source.plain(ctx), window, filters[0], out, tile)
    else:
        direct.convolve(ctx, source, window, filters, out)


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
        part = replace(out, y=out.y[:, *where], residual=out.residual and out.residual[:, *where])
        convolve(ctx, source, own, filters[:, *taps], part)
