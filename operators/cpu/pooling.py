"""MaxPool and AveragePool, and their gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv.depthwise import WIDEST, SlidingWindow
from recaffe.operators.cpu.conv.forward import can_fuse_producer, fused_input
from recaffe.operators.cpu.elementwise import dense, evaluate, in_rows
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.image import from_pixels, output_pixels, pixel_taps, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    Floats,
    advance,
    load,
    magnitude,
    maximum,
    splat,
    store,
    where_positive,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, filled, launch, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Rows, TapTable, rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.nn.pooling import AveragePool, Pool
from recaffe.operators.symbolic import arange


@NUMBA.kernel("MaxPool", "AveragePool", fuses_producer=can_fuse_producer)
def pool(op: Pool, ctx: LoweringContext) -> Sequence[Buffer] | None:
    source, producer = fused_input(op, ctx)
    window = op.geometry(source.size)
    if op.is_whole_image(window) and not producer:
        kind = "Mean" if isinstance(op, AveragePool) else "Max"
        return [reduce_axes(ctx, kind, source.x, range(1, source.x.ndim - 1)).reshaped(*ctx.outputs[0].shape)]
    if window.kernel[-1] > WIDEST:
        return None
    y = output_pixels(op, ctx)
    if isinstance(op, AveragePool):
        factors = Buffer.holding(
            np.add.outer(0 * arange(y.shape[0]), 1 / op.counts(window)).astype(np.float32)
        )
        slide = SlidingWindow("mean", window, factors, filled(ctx, 0, source.channels), Epilogue(y))
    else:
        lowest = filled(ctx, -np.inf, source.channels)
        slide = SlidingWindow("max", window, lowest, lowest, Epilogue(y))
    slide.run(ctx, source.plain(ctx), producer)
    return [from_pixels(op, y)]


class _Windows(NamedTuple):
    """Those of one sample."""

    number: int
    table: TapTable
    factors: Floats
    is_max: bool


@Microkernel
def _pool_backward(
    samples: int, channels: int, windows: _Windows, x: Floats, dy: Rows, dx: Floats, size: int, pitch: int
) -> None:
    """Add each window's gradient to its pixels. x and dx are dense, with `size` values in a sample."""
    number, (table, taps), factors, is_max = windows
    for sample in range(samples):
        image, grads = advance(x, sample * size), advance(dx, sample * size)
        for at in range(0, size, pitch):
            for c in range(0, channels, LANES):
                store(grads, at + c, splat(0.0), channels - c)
        for window in range(number):
            places = advance(table, window * taps)
            for c in range(0, channels, LANES):
                left, top = channels - c, splat(-np.inf)
                grad = load(dy.data, dy.offsets[sample * number + window] + c, left) * factors[window]
                for tap in range(taps if is_max else 0):
                    if places[tap] >= 0:
                        top = maximum(top, load(image, places[tap] + c, left))
                grad = where_positive(magnitude(top) + 1, grad, 0)  # no pixel equals a NaN
                for tap in range(taps):
                    if places[tap] >= 0:
                        at = places[tap] + c
                        share = where_positive(top - load(image, at, left), 0, grad) if is_max else grad
                        store(grads, at, load(grads, at, left) + share, left)


@NUMBA.kernel("MaxPoolGradient", "AveragePoolGradient")
def pool_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    layer = op.forward
    assert isinstance(layer, Pool)
    x, _, dy = (pixels(layer, each) for each in ctx.inputs)
    dy, dx, window = in_rows(ctx, dy), Buffer.new(x.shape), layer.geometry(x.shape[1:-1])
    is_max = not isinstance(layer, AveragePool)
    shares = (
        1 / layer.counts(window)
        if isinstance(layer, AveragePool)
        else 0 * arange(math.prod(window.output)) + 1
    )
    if not is_max and layer.is_whole_image(window):
        evaluate(ctx, dx, tensor(dy) * (1 / math.prod(window.size)))
        return [from_pixels(layer, dx)]
    batch, channels, size = x.shape[0], x.shape[-1], dx.strides[0]
    tasks = task_count(ctx, dy.size * window.taps / 2)
    sample, count, column, width = task_grid(
        split_range(batch, tasks), split_range(channels, -(-tasks // batch), LANES)
    )
    table = Buffer.holding(pixel_taps(dx[:1], map(window.positions, range(dx.ndim - 2))))
    windows = _Windows(
        number=table.shape[0],
        table=TapTable(offsets=table, taps=table.shape[1]),
        factors=Buffer.holding(shares.astype(np.float32)),
        is_max=is_max,
    )
    image, grads = (Pointer(b, sample * size + column) for b in (dense(ctx, x) if is_max else dx, dx))
    rows = rows_of(ctx, dy, sample * shares.size, column)
    launch(ctx, _pool_backward(count, width, windows, x=image, dy=rows, dx=grads, size=size, pitch=channels))
    return [from_pixels(layer, dx)]
