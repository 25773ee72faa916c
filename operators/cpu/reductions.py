"""Reductions.

Short runs are combined in float32 and the totals kept in float64, so long sums stay accurate.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import apply, dense, reshaped
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    Doubles,
    Floats,
    Vector,
    advance,
    keep,
    lane,
    load,
    magnitude,
    maximum,
    minimum,
    narrow,
    splat,
    sqrt,
    store,
    widen,
)
from recaffe.operators.cpu.launch import (
    NUMBA,
    Pointer,
    filled,
    launch,
    scratch,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.reductions import REDUCTIONS, Reduction
from recaffe.operators.spec import FLOAT64
from recaffe.operators.symbolic import arange, gcd, greatest, least

_STRIP = 2048  # columns at a time, so that their totals stay in the first-level cache


class Reducer(NamedTuple):
    start: float
    enter: Callable[[Vector], Vector]
    merge: Callable[[Vector, Vector], Vector]
    leave: Callable[[Vector], Vector]


def _same(x: Vector) -> Vector:
    return x


def _add(a: Vector, b: Vector) -> Vector:
    return a + b


REDUCERS = {
    "Sum": Reducer(0.0, _same, _add, _same),
    "Max": Reducer(-np.inf, _same, lambda a, b: maximum(a, b), _same),
    "Min": Reducer(np.inf, _same, lambda a, b: minimum(a, b), _same),
    "L1": Reducer(0.0, lambda x: magnitude(x), _add, _same),
    "L2": Reducer(0.0, lambda x: x * x, _add, lambda x: sqrt(x)),
}


@functools.cache
def _compiled(kind: str) -> tuple[Any, ...]:
    reducer = REDUCERS[kind]
    start, enter, merge, leave = (
        reducer.start,
        inline(reducer.enter),
        inline(reducer.merge),
        inline(reducer.leave),
    )

    @inline
    def of_four(x: Floats, at: int, step: int, count: int) -> Vector:
        a, b = enter(load(x, at, count)), enter(load(x, at + step, count))
        return merge(
            merge(a, b), merge(enter(load(x, at + 2 * step, count)), enter(load(x, at + 3 * step, count)))
        )

    return start, enter, merge, leave, of_four


@functools.cache
def down_columns(kind: str) -> Microkernel:
    start, enter, merge, _, of_four = _compiled(kind)

    def columns(rows: int, width: int, x: Floats, pitch: int, tail: int, totals: Doubles) -> None:
        """Reduce each column of a matrix that has `tail` more values after its last whole row."""
        for i in range(0, width, LANES):
            value = keep(enter(load(x, rows * pitch + i, tail - i)), tail - i, start)
            store(totals, i, widen(value))
        for row in range(0, rows - 7, 8):
            for i in range(0, width, LANES):
                at = row * pitch + i
                value = merge(of_four(x, at, pitch, width - i), of_four(x, at + 4 * pitch, pitch, width - i))
                store(totals, i, merge(load(totals, i), widen(value)))
        for row in range(rows - rows % 8, rows):
            for i in range(0, width, LANES):
                store(totals, i, merge(load(totals, i), widen(enter(load(x, row * pitch + i, width - i)))))

    return Microkernel(columns, kind)


@functools.cache
def merge_totals(kind: str) -> Microkernel:
    start, _, merge, leave, _ = _compiled(kind)

    def finish(
        parts: int, pitch: int, folds: int, width: int, totals: Doubles, count: int, y: Floats
    ) -> None:
        """Merge the totals of several parts, each of which has `folds` rows side by side."""
        for i in range(0, width, LANES):
            value = widen(splat(start))
            for part in range(parts):
                for fold in range(folds):
                    value = merge(value, load(totals, part * pitch + fold * width + i, width - i))
            store(y, i, narrow(leave(value) / count), width - i)

    return Microkernel(finish, kind)


@functools.cache
def along_rows(kind: str) -> Microkernel:
    start, enter, merge, leave, of_four = _compiled(kind)

    def rows(height: int, width: int, x: Floats, pitch: int, count: int, y: Floats, spare: Doubles) -> None:
        for row in range(height):
            line, value = advance(x, row * pitch), widen(splat(start))
            whole = width - width % (4 * LANES)
            for i in range(0, whole, 4 * LANES):
                value = merge(value, widen(of_four(line, i, LANES, LANES)))
            for i in range(whole, width, LANES):
                value = merge(value, widen(keep(enter(load(line, i, width - i)), width - i, start)))
            half = LANES // 2
            while half:  # fold the lanes on to the first
                store(spare, 0, value)
                value, half = merge(value, load(spare, half, half)), half // 2
            y[row] = lane(leave(value), 0) / count

    return Microkernel(rows, kind)


def _reduce_middle(ctx: LoweringContext, kind: str, x: Buffer, y: Buffer) -> None:
    """From (outer, length, inner), whose last axis is contiguous, to (outer, inner)."""
    outer, length, inner = x.shape
    kind, count = ("Sum", length) if kind == "Mean" else (kind, 1)
    tasks = task_count(ctx, x.size / 4)
    if inner == 1 and x.runs_along(1) and outer >= tasks:
        row, height = split_range(outer, tasks)
        spare = scratch(ctx, 2 * LANES, dtype=FLOAT64)
        launch(
            ctx,
            along_rows(kind)(
                height, length, Pointer(x, row * x.strides[0]), x.strides[0], count, Pointer(y, row), spare
            ),
        )
    elif (inner >= 256 * tasks) | ((outer >= tasks) & ((inner >= LANES) | (length < 256))):
        strips = greatest(-(-inner // _STRIP), -(-tasks // outer))
        index, _, column, width = task_grid(split_range(outer, outer), split_range(inner, strips, LANES))
        totals = scratch(ctx, round_up(width.max(), LANES), dtype=FLOAT64)
        launch(
            ctx,
            down_columns(kind)(
                length, width, Pointer(x, index * x.strides[0] + column), x.strides[1], 0, totals
            ),
            merge_totals(kind)(1, 0, 1, width, totals, count, Pointer(y, index * inner + column)),
        )
    else:
        _reduce_tall(ctx, kind, x, y, count, -(-tasks // outer))


def _reduce_tall(ctx: LoweringContext, kind: str, x: Buffer, y: Buffer, count: int, parts: int) -> None:
    """For narrow rows: lay several side by side to fill whole vectors, and share the length among tasks."""
    outer, length, inner = x.shape
    folds = 1
    if x.strides[1] == inner:
        folds = LANES // gcd(inner, LANES)
        folds *= greatest(1, least(1024 // (folds * inner), length // (64 * folds * parts)))
    width, pitch = folds * inner, folds * x.strides[1]
    index, _, row, rows = task_grid(split_range(outer, outer), split_range(length // folds, parts))
    parts = index.size // outer
    totals = Buffer.new((outer * parts, round_up(width, LANES)), FLOAT64)
    tail = np.where(row + rows == length // folds, length % folds * inner, 0)
    source, own = Pointer(x, index * x.strides[0] + row * pitch), arange(index.size) * totals.shape[1]
    launch(ctx, down_columns(kind)(rows, width, source, pitch, tail, Pointer(totals, own)))
    index = arange(outer)
    own = index * parts * totals.shape[1]
    launch(
        ctx,
        merge_totals(kind)(
            parts, totals.shape[1], folds, inner, Pointer(totals, own), count, Pointer(y, index * inner)
        ),
    )


def reduce_axes(ctx: LoweringContext, kind: str, x: Buffer, axes: Iterable[int]) -> Buffer:
    """Reduce over `axes`. The result has the other axes, in the memory order that they have in x."""
    reduced = set(axes)
    order = [axis for axis in x.order if x.shape[axis] > 1]
    inside = [position for position, axis in enumerate(order) if axis in reduced] or [0]
    before = [axis for axis in order[: inside[-1]] if axis not in reduced]
    after = [axis for axis in order[inside[-1] :] if axis not in reduced]
    units = [axis for axis in range(x.ndim) if axis not in order and axis not in reduced]
    groups = (units + before, [axis for axis in x.order if axis in reduced], after)
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    view = reshaped(ctx, x.transpose([axis for group in groups for axis in group]), *shape)
    y = Buffer.new(
        tuple(1 if axis in reduced else n for axis, n in enumerate(x.shape)),
        order=[*groups[1], *groups[0], *after],
    )
    _reduce_middle(ctx, kind, view if view.runs_along(2) else dense(ctx, view), y)
    ctx.label = kind.lower()
    return y[tuple(0 if axis in reduced else slice(None) for axis in range(x.ndim))]


@NUMBA.kernel(*REDUCTIONS)
def reduce(op: Reduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, *lengths = ctx.inputs
    return (
        None
        if lengths
        else [reduce_axes(ctx, op.kind, x, op.reduced_axes(x.ndim)).reshaped(*ctx.outputs[0].shape)]
    )


@NUMBA.kernel(*(f"Reduce{end}{kind}Gradient" for end in ("Front", "Back", "") for kind in ("Sum", "Mean")))
def reduce_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer] | None:
    assert isinstance(op.forward, Reduction)
    if "lengths" in op.named(ctx.inputs):
        return None
    dy, shape = ctx.inputs[0], ctx.outputs[0].shape
    axes, dx = op.forward.reduced_axes(len(shape)), ctx.output(range(len(shape)))
    factor = filled(ctx, dy.size / dx.size if op.forward.kind == "Mean" else 1, 1).reshaped()
    apply(ctx, "Mul", dx, dy.reshaped(*(1 if axis in axes else n for axis, n in enumerate(shape))), factor)
    return [dx]
