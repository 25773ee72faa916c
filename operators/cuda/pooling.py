"""Max and average pooling. Gradients gather from the windows that read each pixel, so they repeat exactly."""

import math
from collections.abc import Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import evaluate
from recaffe.operators.cuda.launch import CUDA, per_element
from recaffe.operators.cuda.movement import from_planes, new_planes, planes
from recaffe.operators.cuda.reductions import reduce_axes
from recaffe.operators.cuda.scalars import INFINITY, ZERO, Pointer, larger, narrow
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.cuda.windows import Axis, axes_of, pixel_of, reader, source
from recaffe.operators.layout import Window
from recaffe.operators.nn.pooling import AveragePool, Pool
from recaffe.operators.spec import FLOAT32


@PerElement
def _pool(i: int, x: Pointer, rows: Axis, columns: Axis, averages: int, counts: Pointer, y: Pointer) -> None:
    plane, row, column = pixel_of(i, rows.output, columns.output)
    value = ZERO if averages else -INFINITY
    for a in range(rows.kernel):
        for b in range(columns.kernel):
            down, across = source(rows, row, a), source(columns, column, b)
            if down >= 0 and across >= 0:
                pixel = x[narrow((plane * rows.size + down) * columns.size + across)]
                value = value + pixel if averages else larger(value, pixel)
    y[i] = value / counts[row * columns.output + column] if averages else value


@PerElement
def _unpool(
    i: int,
    x: Pointer,
    y: Pointer,
    dy: Pointer,
    rows: Axis,
    columns: Axis,
    averages: int,
    counts: Pointer,
    dx: Pointer,
) -> None:
    plane, down, across = pixel_of(i, rows.size, columns.size)
    total = ZERO
    for a in range(rows.kernel):
        row = reader(rows, down, a)
        for b in range(columns.kernel if row >= 0 else 0):
            column = reader(columns, across, b)
            at = (plane * rows.output + row) * columns.output + column
            if column >= 0 and averages:
                total += dy[at] / counts[row * columns.output + column]
            elif column >= 0 and x[i] == y[at]:
                total += dy[at]
    dx[i] = total


def _averaging(op: Pool, window: Window, unused: Buffer) -> tuple[bool, Buffer]:
    return (
        (True, Buffer.holding(op.counts(window).astype(FLOAT32)))
        if isinstance(op, AveragePool)
        else (False, unused)
    )


@CUDA.kernel("MaxPool", "AveragePool")
def pool(op: Pool, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, y = planes(ctx, op, ctx.inputs[0]), new_planes(op, ctx)
    window = op.geometry(x.shape[2:])
    if op.is_whole_image(window):
        kind = "Mean" if isinstance(op, AveragePool) else "Max"
        return [reduce_axes(ctx, kind, x, range(2, x.ndim)).reshaped(*ctx.outputs[0].shape)]
    if (axes := axes_of(window)) is None:
        return None
    per_element(ctx, _pool, y.size, x, *axes, *_averaging(op, window, x), y)
    return [from_planes(ctx, op, y)]


@CUDA.kernel("MaxPoolGradient", "AveragePoolGradient")
def pool_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    pooling, shape = op.forward, ctx.outputs[0].shape
    window = pooling.geometry(pooling.split(ctx.outputs[0])[2])
    if isinstance(pooling, AveragePool) and pooling.is_whole_image(window):
        return [evaluate(ctx, Buffer.new(shape), tensor(ctx.inputs[2]) / math.prod(window.size))]
    if (axes := axes_of(window)) is None:
        return None
    (x, y, dy), dx = (planes(ctx, pooling, each) for each in ctx.inputs), new_planes(pooling, ctx)
    per_element(ctx, _unpool, dx.size, x, y, dy, *axes, *_averaging(pooling, window, x), dx)
    return [from_planes(ctx, pooling, dx)]
