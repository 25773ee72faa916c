"""Reductions.

Short runs are combined in float32 and the totals kept in float64, so long sums stay accurate.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.expression import Expression, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense, evaluate, reshaped
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES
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
    launch,
    scratch,
    scratch_rows,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.reductions import REDUCTIONS, Reduction
from recaffe.operators.spec import FLOAT64, Array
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


def _divisor(kind: str, length: int) -> tuple[str, int]:
    return ("Sum", length) if kind == "Mean" else (kind, 1)


def _reduce_fused(ctx: LoweringContext, kind: str, terms: Expression, shape: list[int], y: Buffer) -> bool:
    """Reduce a block at a time, each computed in scratch space. Says if the terms' layout allows that."""
    (outer, length, inner), loop = shape, Loop.of([Buffer.new(terms.shape)], [terms])
    tasks = task_count(ctx, terms.size * (4 + loop.cycles) / LANES)
    tasks *= -(-8 * terms.size // (CACHE_BYTES * tasks))
    is_along_rows = bool(inner == 1 and outer >= tasks)
    rows = (outer, length) if is_along_rows else (outer * length, inner)
    if any(x.reshape(rows) is None for x in loop.tensors) or (not is_along_rows and inner > _STRIP):
        return False
    loop = loop.viewed(lambda x: x.reshaped(*rows))
    if not is_along_rows and inner < LANES:  # rows so short are done as one, or not at all
        if any(x.reshape((x.size,)) is None for x in loop.tensors):
            return False
        loop = loop.viewed(lambda x: x.reshaped(1, x.size))
    if not loop.reads_rows:
        return False
    kind, count = _divisor(kind, length)
    if is_along_rows:
        _reduce_rows(ctx, kind, Buffer.new((outer, length, 1)), y, count, tasks, loop)
    else:
        _reduce_tall(ctx, kind, Buffer.new((outer, length, inner)), y, count, -(-tasks // outer), loop)
    return True


def _staged(
    ctx: LoweringContext, x: Buffer, loop: Loop | None, start: Array, size: Array
) -> tuple[list[Invocation], Pointer]:
    """Where each task's values of x are, and the call that puts them there if they come from a loop."""
    if loop is None:
        return [], Pointer(x, start)
    rows, width = loop.targets[0].shape
    block = scratch_rows(ctx, (x.size, 1), start, size).view((rows, width), (width, 1))
    tasks = (0, 1, start, size) if rows == 1 else (start // width, size // width, 0, width)
    return [loop.into(block).call(ctx, tasks)], Pointer(block, start)


def _reduce_rows(
    ctx: LoweringContext, kind: str, x: Buffer, y: Buffer, count: int, tasks: int, loop: Loop | None = None
) -> None:
    (row, height), length, pitch = split_range(x.shape[0], tasks), x.shape[1], x.strides[0]
    calls, source = _staged(ctx, x, loop, row * pitch, height * pitch)
    spare = scratch(ctx, 2 * LANES, dtype=FLOAT64)
    launch(ctx, *calls, along_rows(kind)(height, length, source, pitch, count, Pointer(y, row), spare))


def _reduce_middle(ctx: LoweringContext, kind: str, x: Buffer, y: Buffer) -> None:
    """From (outer, length, inner), whose last axis is contiguous, to (outer, inner)."""
    outer, length, inner = x.shape
    (kind, count), tasks = _divisor(kind, length), task_count(ctx, x.size / 4)
    if inner == 1 and x.runs_along(1) and outer >= tasks:
        _reduce_rows(ctx, kind, x, y, count, tasks)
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


def _reduce_tall(
    ctx: LoweringContext, kind: str, x: Buffer, y: Buffer, count: int, parts: int, loop: Loop | None = None
) -> None:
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
    calls, source = _staged(ctx, x, loop, index * x.strides[0] + row * pitch, rows * pitch + tail)
    own = arange(index.size) * totals.shape[1]
    launch(ctx, *calls, down_columns(kind)(rows, width, source, pitch, tail, Pointer(totals, own)))
    index = arange(outer)
    own = index * parts * totals.shape[1]
    launch(
        ctx,
        merge_totals(kind)(
            parts, totals.shape[1], folds, inner, Pointer(totals, own), count, Pointer(y, index * inner)
        ),
    )


def reduce_axes(ctx: LoweringContext, kind: str, terms: Buffer | Expression, axes: Iterable[int]) -> Buffer:
    """Reduce over `axes`. The result has the other axes, in the memory order that they have in the terms."""
    terms = tensor(terms) if isinstance(terms, Buffer) else terms
    x, reduced = Buffer.new(terms.shape, order=terms.order) if terms.operands else terms.source, set(axes)
    order = [axis for axis in x.order if x.shape[axis] > 1]
    inside = [position for position, axis in enumerate(order) if axis in reduced] or [0]
    before = [axis for axis in order[: inside[-1]] if axis not in reduced]
    after = [axis for axis in order[inside[-1] :] if axis not in reduced]
    units = [axis for axis in range(x.ndim) if axis not in order and axis not in reduced]
    groups = (units + before, [axis for axis in x.order if axis in reduced], after)
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    turned = [axis for group in groups for axis in group]
    y = Buffer.new(
        tuple(1 if axis in reduced else n for axis, n in enumerate(x.shape)),
        order=[*groups[1], *groups[0], *after],
    )
    if not terms.operands or not _reduce_fused(ctx, kind, terms.transpose(turned), shape, y):
        x = evaluate(ctx, x, terms) if terms.operands else x
        view = reshaped(ctx, x.transpose(turned), *shape)
        _reduce_middle(ctx, kind, view if view.runs_along(2) else dense(ctx, view), y)
    ctx.label = kind.lower()
    return y[tuple(0 if axis in reduced else slice(None) for axis in range(x.ndim))]


@NUMBA.kernel(*REDUCTIONS, prologue=True)
def reduce(op: Reduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, *lengths = ctx.inputs
    if lengths:
        return None
    y = reduce_axes(ctx, op.kind, ctx.expression(x), op.reduced_axes(x.ndim))
    return [y.reshaped(*ctx.outputs[0].shape)]


@NUMBA.kernel(*(f"Reduce{end}{kind}Gradient" for end in ("Front", "Back", "") for kind in ("Sum", "Mean")))
def reduce_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer] | None:
    assert isinstance(op.forward, Reduction)
    if "lengths" in op.named(ctx.inputs):
        return None
    dy, shape = ctx.inputs[0], ctx.outputs[0].shape
    axes, dx = op.forward.reduced_axes(len(shape)), ctx.output(range(len(shape)))
    spread = tensor(dy.reshaped(*(1 if axis in axes else n for axis, n in enumerate(shape))))
    return [evaluate(ctx, dx, spread * (dy.size / dx.size if op.forward.kind == "Mean" else 1))]
