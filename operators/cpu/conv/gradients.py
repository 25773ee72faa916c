"""The gradients of Conv and ConvTranspose.

Each operator is the other's gradient for its input. The gradient of the filters is one more matrix product:
it has a row for each tap of each channel, and its sums run over the pixels.
"""

import math
from collections.abc import Sequence

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv import winograd_gradient
from recaffe.operators.cpu.conv.direct import padded, stage_band, window_views
from recaffe.operators.cpu.conv.forward import as_filters, convolve, convolve_transposed
from recaffe.operators.cpu.elementwise import in_rows
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import IndirectMatrix, runs_of, sum_over_rows
from recaffe.operators.cpu.image import ImageView, from_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL
from recaffe.operators.cpu.jit.vector import WIDE, Floats, load, load_wide, splat_wide, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, scratch, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Groups, Rows, rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.layout import Window
from recaffe.operators.nn.convolution import Conv, Convolution
from recaffe.operators.spec import Array
from recaffe.operators.symbolic import arange, greatest, least, offsets, select, take


@NUMBA.kernel("ConvGradient", "ConvTransposeGradient")
def convolution_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    layer = op.forward
    assert isinstance(layer, Convolution)
    x, w, dy = (pixels(layer, tensor) for tensor in ctx.inputs)
    dy, is_conv = in_rows(ctx, dy), isinstance(layer, Conv)
    window = layer.geometry(x.shape[1:-1], w.shape[1:-1])
    wanted = {port.name for port, wanted in zip(op.signature.outputs, ctx.wanted) if wanted}
    grads = {"dw": Buffer.new(w.shape), "db": Buffer.new(dy.shape[-1:]), "dx": Buffer.new(x.shape)}
    if "db" in wanted:
        grads["db"] = reduce_axes(ctx, "Sum", dy, range(dy.ndim - 1))
    if "dw" in wanted:
        image, small = (x, dy) if is_conv else (dy, in_rows(ctx, x))
        if layer.group == 1 and (tiling := winograd_gradient.best_tiling(ctx, window, image, small)):
            filters = winograd_gradient.filter_gradient(ctx, in_rows(ctx, image), tiling, small)
            ctx.label = tiling.label
        else:
            filters = _filter_gradient(ctx, ImageView.whole(image), window, small, layer.group)
            ctx.label = "direct"
        grads["dw"] = filters.transpose((filters.ndim - 1, *range(filters.ndim - 1)))
    if "dx" in wanted and is_conv:
        convolve_transposed(ctx, ImageView.whole(dy), window, w, layer.group, Epilogue(grads["dx"]))
    elif "dx" in wanted:
        convolve(ctx, ImageView.whole(dy), window, as_filters(w, layer.group), Epilogue(grads["dx"]))
    names = [port.name for port in op.signature.outputs]
    return [grads[name] if name == "db" else from_pixels(layer, grads[name]) for name in names]


def _filter_gradient(
    ctx: LoweringContext, source: ImageView, window: Window, dy: Buffer, groups: int
) -> Buffer:
    """As (*kernel, channels of a group, outputs). Tasks take rows of pixels; their sums are added last."""
    source, channels, outputs = padded(source, window), source.channels, dy.shape[-1]
    view = source.direct()
    corners, taps = window_views(view or Buffer.new((dy.shape[0], *source.size, channels)), window)
    taps = taps[..., : channels // groups]
    starts, width = offsets(corners.shape[:-2], corners.strides[:-2]), window.output[-1]
    rows, columns = _split(ctx, starts.size, width, taps.size, channels, outputs, groups)
    row, count, column, length = task_grid(rows, columns)
    calls: list[Invocation] = []
    if view is None:
        span = (width - 1) * corners.strides[-2] + offsets(window.kernel, taps.strides)[-1]
        gather, x = stage_band(
            ctx, source, take(starts, row) // channels, (take(starts, row + count - 1) + span) // channels
        )
        calls.append(gather)
    else:
        x = Pointer(view)
    sums = Buffer.new((rows[0].size, *taps.shape, outputs))
    own = Pointer(sums, arange(row.size) // columns[0].size * sums.strides[0] + column)
    image = IndirectMatrix(
        rows=Rows(data=x, offsets=ctx.compiler.table(offsets, taps.shape, taps.strides)),
        runs=Pointer(Buffer.holding(runs_of(starts, width)), 2 * row),
        run_count=count,
        pitch=corners.strides[-2],
    )
    grads = rows_of(ctx, dy, row * width, column)
    if groups == channels == outputs:
        calls.append(_sum_taps(taps=window.taps, channels=channels, x=image, dy=grads, sums=own))
    else:
        calls += _sum_products(ctx, image, grads, count * width, length, groups, own)
    launch(ctx, *calls)
    return reduce_axes(ctx, "Sum", sums, [0]) if rows[0].size > 1 else sums[0]


def _split(
    ctx: LoweringContext, rows: int, width: int, taps: int, channels: int, outputs: int, groups: int
) -> list[tuple[Array, Array]]:
    """Cuts of the rows of pixels and of a group's outputs.

    A task's pixels should fit the cache, unless the sums of so many tasks would be larger than the pixels.
    """
    values = rows * width * (channels + outputs)
    tasks = task_count(ctx, rows * width * taps * outputs / LANES / 2)
    parts = least(
        greatest(tasks, math.ceil(8 * values / CACHE_BYTES)), greatest(1, values // (2 * taps * outputs))
    )
    parts = select((parts > 1) & (tasks > 1), round_up(parts, ctx.compiler.threads), parts)
    return [split_range(rows, parts), split_range(outputs // groups, -(-tasks // parts), PANEL)]


def _sum_products(
    ctx: LoweringContext,
    image: IndirectMatrix,
    grads: Rows,
    depth: Array,
    length: Array,
    groups: int,
    own: Pointer,
) -> list[Invocation]:
    """Each task packs its part of dy as if it were weights, and multiplies."""
    sums, outputs = own.buffer[0], own.buffer.shape[-1]
    taps, group_size = sums.size // outputs, depth * (-(-length // LANES) * LANES)
    panels = scratch(ctx, groups * group_size.max())
    each = Groups(number=groups, x_step=sums.shape[-2], w_step=group_size, y_step=outputs // groups)
    return [
        _pack_rows(count=depth, columns=length, groups=each, dy=grads, panels=panels),
        sum_over_rows(ctx, taps, length, image, panels, own, each),
    ]


@Microkernel
def _pack_rows(count: int, columns: int, groups: Groups, dy: Rows, panels: Floats) -> None:
    at = 0
    for group in range(groups.number):
        for first in range(0, columns, PANEL):
            for row in range(count):
                for c in range(first, min(first + PANEL, columns), LANES):
                    store(panels, at, load(dy.data, dy.offsets[row] + group * groups.y_step + c, columns - c))
                    at += LANES


@Microkernel
def _sum_taps(taps: int, channels: int, x: IndirectMatrix, dy: Rows, sums: Floats) -> None:
    """For a depthwise layer, whose channels stay apart."""
    width = x.runs[1] - x.runs[0]
    for c in range(0, channels, WIDE):
        for tap in range(taps):
            total = splat_wide(0.0)
            for run in range(x.run_count):
                at, line = x.runs[2 * run] + x.rows.offsets[tap] + c, splat_wide(0.0)
                for i in range(width):
                    grad = load_wide(dy.data, dy.offsets[run * width + i] + c, channels - c)
                    line += load_wide(x.rows.data, at + i * x.pitch, channels - c) * grad
                total += line
            store(sums, tap * channels + c, total, channels - c)
