"""Direct convolution: one matrix product that reads the windows where they lie."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights, multiply, split_product
from recaffe.operators.cpu.image import ImageView
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import LANES, PANEL
from recaffe.operators.cpu.jit.vector import Ints, clamped, load, splat, store
from recaffe.operators.cpu.launch import Pointer, launch, row_offsets, scratch, scratch_rows
from recaffe.operators.cpu.records import EpilogueParams, Matrix, Rows
from recaffe.operators.layout import Window
from recaffe.operators.spec import Array, Shape
from recaffe.operators.symbolic import arange, offsets, take


def padded(source: ImageView, window: Window) -> ImageView:
    """The part of the padded image that the windows cover."""
    return source.through([arange(reach) - before for reach, before in zip(window.reach, window.before)])


def window_views(image: Buffer, window: Window) -> tuple[Buffer, Buffer]:
    """A view of each window's first pixel, and a view of the first window."""
    spatial = image.strides[1:-1]
    starts = [step * stride for step, stride in zip(window.stride, spatial)]
    taps = [step * stride for step, stride in zip(window.dilation, spatial)]
    corners = image.view((image.shape[0], *window.output, 1), (image.strides[0], *starts, 1))
    return corners, image.view((*window.kernel, image.shape[-1]), (*taps, 1))


def stage_band(
    ctx: LoweringContext, source: ImageView, first: Array, last: Array
) -> tuple[Invocation, Pointer]:
    """Have each task copy pixels `first` to `last` into scratch space, padding and all.

    Gives that call, and where the whole image would start if it were there.
    """
    shape = source.x.shape[0], *source.size, source.channels
    band = scratch_rows(ctx, shape, first, last - first + 1)
    return source.gather(ctx, first, last - first + 1, band), Pointer(band)


def convolve(ctx: LoweringContext, source: ImageView, window: Window, filters: Buffer, out: Epilogue) -> None:
    """One matrix product, with a row for each output pixel."""
    weights, row_bytes = (
        PackedWeights.pack(ctx, filters),
        4 * source.channels * min(math.prod(window.stride), window.taps),
    )
    tasks = split_product(ctx, out.y.size // out.y.shape[-1], row_bytes, weights, bool(out.tail))
    launch(ctx, *product_calls(ctx, source, window, filters.shape[1:-2], weights, out, tasks))
    ctx.label = "direct"


def product_calls(
    ctx: LoweringContext,
    source: ImageView,
    window: Window,
    kernel: Shape,
    weights: PackedWeights,
    out: Epilogue,
    tasks: Sequence[Any],
) -> list[Invocation]:
    """The calls of a direct convolution."""
    source, (row, count, *_) = padded(source, window), tasks
    view, channels = source.direct(), source.channels
    corners, taps = window_views(view or Buffer.new((source.x.shape[0], *source.size, channels)), window)
    if view is None:
        starts, span = offsets(corners.shape, corners.strides), offsets(window.kernel, taps.strides)[-1]
        first, last = take(starts, row) // channels, (take(starts, row + count - 1) + span) // channels
        *calls, x = stage_band(ctx, source, first, last)
    else:
        calls, x = [], Pointer(view)
    rows = Rows(data=x, offsets=Pointer(row_offsets(ctx, corners), row))
    taps = taps.view((*kernel, channels // weights.groups), taps.strides)
    return [*calls, *multiply(ctx, rows, taps, weights, out, tasks)]


def has_few_outputs(window: Window, outputs: int) -> bool:
    """Whether most of a vector would be wasted, and the taps along a row can fill it."""
    width = window.kernel[-1]
    return 2 * outputs <= LANES and width > 1 and window.stride[-1] == 1 and width * outputs <= 2 * PANEL


@Microkernel
def _add_shifted(
    count: int, outputs: int, sums: Matrix, starts: Ints, taps: int, step: int, out: EpilogueParams
) -> None:
    start, residual = load(out.bias, 0, outputs) if out.has_bias else splat(0.0), out.residual
    for pixel in range(count):
        value = start + load(residual.data, residual.offsets[pixel], outputs) if out.has_residual else start
        for tap in range(taps):
            value += load(sums.data, starts[pixel] * sums.pitch + tap * step)
        store(out.y.data, out.y.offsets[pixel], clamped(value, out.clamp), outputs)


def convolve_few_outputs(
    ctx: LoweringContext, source: ImageView, window: Window, filters: Buffer, out: Epilogue
) -> None:
    """Give each tap along a row its own columns of the product, then add those up, shifted into line."""
    source, channels, rank = padded(source, window), source.channels, len(window.size)
    width, outputs = window.kernel[-1], filters.shape[-1]
    moved = filters.transpose((*range(rank), rank + 1, rank, rank + 2))
    weights = PackedWeights.pack(ctx, moved, column_axes=2)
    image = Buffer.new((source.x.shape[0], *source.size, channels))
    # Every pixel along a row of the padded image starts a window that is one pixel wide.
    narrow = replace(window, output=(*window.output[:-1], source.size[-1]), kernel=(*window.kernel[:-1], 1))
    corners, taps = window_views(image, narrow)
    grid = Buffer.new(corners.shape)[..., : window.output[-1], :]
    rows = offsets(grid.shape, grid.strides)
    row, count = split_product(ctx, rows.size, channels + 2 * weights.columns, replace(weights, columns=1))[
        :2
    ]
    first, last = take(rows, row), take(rows, row + count - 1) + (width - 1) * window.dilation[-1]
    starts, span = offsets(corners.shape, corners.strides), offsets(narrow.kernel, taps.strides)[-1]
    gather, x = stage_band(
        ctx, source, take(starts, first) // channels, (take(starts, last) + span) // channels
    )
    pitch = round_up(weights.columns, LANES)
    sums = scratch(ctx, (last - first).max() + 2, pitch)  # with a spare row, as whole vectors are read
    tasks = 0, last - first + 1, 0, weights.columns
    windows = Rows(data=x, offsets=Pointer(row_offsets(ctx, corners), first))
    product = multiply(ctx, windows, taps, weights, Epilogue(sums), tasks)
    add = _add_shifted(
        count=count,
        outputs=outputs,
        sums=Matrix(data=Pointer(sums, -first * pitch), pitch=pitch),
        starts=Pointer(row_offsets(ctx, grid), row),
        taps=width,
        step=window.dilation[-1] * pitch + outputs,
        out=out.params(ctx, row),
    )
    launch(ctx, gather, *product, add, *out.finish(ctx, (row, count, 0, outputs)))
    ctx.label = "few outputs"
