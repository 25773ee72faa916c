"""Padding and nearest upsampling, which pick rows and columns of an image by tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, per_element
from recaffe.operators.cuda.movement import from_planes, new_planes, planes
from recaffe.operators.cuda.scalars import ZERO, Pointer, Real, split
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.spec import INT32, Array, Shape


@PerElement
def _select(
    i: int, x: Pointer, size: Shape, rows: Pointer, columns: Pointer, out: Shape, value: Real, y: Pointer
) -> None:
    rest, column = split(i, out[1])
    plane, row = split(rest, out[0])
    inside = rows[row] >= 0 and columns[column] >= 0
    y[i] = x[(plane * size[0] + rows[row]) * size[1] + columns[column]] if inside else value


@PerElement
def _collect(
    i: int, dy: Pointer, out: Shape, rows: Pointer, columns: Pointer, size: Shape, dx: Pointer
) -> None:
    rest, column = split(i, size[1])
    plane, row = split(rest, size[0])
    total = ZERO
    for a in range(rows[row], rows[row + 1]):
        for b in range(columns[column], columns[column + 1]):
            total += dy[(plane * out[0] + rows[a]) * out[1] + columns[b]]
    dx[i] = total


def _readers(sources: Array, size: int) -> Array:
    """For each input position, where in this same table its list of output positions starts; then the
    lists.
    """
    order = np.argsort(sources, kind="stable")
    return np.concatenate([np.searchsorted(sources[order], np.arange(size + 1)) + size + 1, order]).astype(
        INT32
    )


_SELECTIONS = ("PadImage", "ResizeNearest", "UpsampleNearest")


@CUDA.kernel(*_SELECTIONS)
def select_pixels(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if len(ctx.inputs) > 1:
        return None
    x, y = planes(ctx, op, ctx.inputs[0]), new_planes(op, ctx)
    tables = [Buffer.holding(sources.astype(INT32)) for sources in op.sources(x.shape[2:])]
    per_element(ctx, _select, y.size, x, x.shape[2:], *tables, y.shape[2:], getattr(op, "value", 0.0), y)
    return [from_planes(ctx, op, y)]


@CUDA.kernel(*(f"{name}Gradient" for name in _SELECTIONS))
def collect_pixels(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given = op.named(ctx.inputs)
    if "scales" in given:
        return None
    dy, dx = planes(ctx, op.forward, given["dy"]), new_planes(op.forward, ctx)
    tables = [Buffer.holding(_readers(*pair)) for pair in zip(op.forward.sources(dx.shape[2:]), dx.shape[2:])]
    per_element(ctx, _collect, dx.size, dy, dy.shape[2:], *tables, dx.shape[2:], dx)
    return [from_planes(ctx, op.forward, dx)]
