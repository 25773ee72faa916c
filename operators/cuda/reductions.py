"""Reductions and their gradients."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from recaffe.operators.buffer import Buffer
from recaffe.operators.cuda.launch import CUDA, Check, lowered_flag, per_element, per_row
from recaffe.operators.cuda.movement import dense
from recaffe.operators.cuda.shapes import (
    INFINITY,
    ONE,
    THREADS,
    ZERO,
    PerElement,
    PerRow,
    Pointer,
    Real,
    add_compensated,
    device_function,
    f32,
    larger,
    split,
)
from recaffe.operators.gradient import Gradient
from recaffe.operators.kernel import Site
from recaffe.operators.reductions import REDUCTIONS, Reduction
from recaffe.operators.spec import INT32, Shape

# Every reduction is the sum or the maximum of one of these. They are few, so one kernel switches between
# them.
_KINDS = SUM, MEAN, MAX, MIN, L1, L2 = range(6)
_NUMBERS = dict(zip(("Sum", "Mean", "Max", "Min", "L1", "L2"), _KINDS))
_ENOUGH_THREADS, _LEAST_PER_THREAD = 1 << 18, 16

# What says which values count: a table of lengths, and whether to read it.
Lengths = tuple[Pointer, int]


@device_function
def _length(lengths: Lengths, row: int, whole: int) -> int:
    return min(int(lengths[0][row]), whole) if lengths[1] else whole


@device_function
def _term(value: Real, kind: int) -> Real:
    return -value if kind == MIN else abs(value) if kind == L1 else value * value if kind == L2 else value


@functools.cache
def _along_rows(maximum: bool) -> PerRow:
    def rows(row: int, k: int, x: Pointer, length: int, lengths: Lengths, kind: int) -> tuple[Real, Real]:
        if k >= _length(lengths, row, length):
            return -INFINITY if maximum else ZERO, ZERO
        return _term(x[row * length + k], kind), ZERO

    return PerRow(rows, "max" if maximum else "sum", maximum=maximum)


@PerElement
def _down_columns(
    i: int, x: Pointer, shape: Shape, parts: int, lengths: Lengths, kind: int, y: Pointer
) -> None:
    """Parts take turns at the rows, so that a warp reads straight through even narrow ones."""
    (_, length, inner), maximum = shape, MAX <= kind <= MIN
    rest, column = split(i, inner)
    outer, k = split(rest, parts)
    value, lost, stop = -INFINITY if maximum else ZERO, ZERO, _length(lengths, outer * inner + column, length)
    while k < stop:
        term = _term(x[(outer * length + k) * inner + column], kind)
        value, lost = (larger(value, term), ZERO) if maximum else add_compensated(value, lost, term)
        k += parts
    y[i] = value


@PerElement
def _finish(
    i: int, totals: Pointer, step: int, length: int, lengths: Lengths, kind: int, y: Pointer, flag: Pointer
) -> None:
    value, count = totals[i * step], _length(lengths, i, length)
    if lengths[1] and not 0 <= lengths[0][i] <= length:
        flag[0] = 1
    value = (
        value / f32(count)
        if kind == MEAN
        else -value
        if kind == MIN
        else math.sqrt(value)
        if kind == L2
        else value
    )
    y[i] = value if count else ZERO


def _arrangement(shape: Shape, axes: Iterable[int]) -> tuple[list[int], Shape]:
    """An order of the axes that groups them as (outer, reduced, inner), and those three sizes."""
    reduced = sorted(axes)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    after = [axis for axis in kept if axis > max(reduced, default=-1)]
    groups = [axis for axis in kept if axis not in after], reduced, after
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return [axis for group in groups for axis in group], sizes


def _as_three_axes(site: Site, x: Buffer, axes: Iterable[int]) -> Buffer:
    order, sizes = _arrangement(x.shape, axes)
    return dense(site, x.transpose(order)).reshaped(*sizes)


def _lengths(site: Site, given: Sequence[Buffer]) -> tuple[Buffer, bool]:
    return given[0] if given else site.plan.table(np.zeros, 1, INT32), bool(given)


def reduce_axes(
    site: Site, name: str, x: Buffer, axes: Iterable[int], given: Sequence[Buffer] = ()
) -> Buffer:
    """A flat buffer of the results. `given` holds the lengths, if there are any."""
    x, kind, lengths = _as_three_axes(site, x, axes), _NUMBERS[name], _lengths(site, given)
    (outer, length, inner), maximum = x.shape, kind in (MAX, MIN)
    if inner == 1 and length >= THREADS // 4:
        totals, step = per_row(site, _along_rows(maximum), outer, length, x, length, lengths, kind), 2
    else:
        totals, step, settings = x, 1, (lengths, kind)
        while totals is x or totals.shape[1] > 1:
            parts = max(1, min(_ENOUGH_THREADS // (outer * inner), totals.shape[1] // _LEAST_PER_THREAD))
            source, totals = totals, Buffer.new((outer, parts, inner))
            per_element(site, _down_columns, totals.size, source, source.shape, parts, *settings, totals)
            settings = _lengths(site, ()), MAX if maximum else SUM
    y, flag = Buffer.new((outer * inner,)), lowered_flag(site) if given else _lengths(site, ())[0]
    per_element(site, _finish, y.size, totals, step, length, lengths, kind, y, flag)
    site.launches += [Check(flag)] * bool(given)
    return y


def sum_to(site: Site, x: Buffer, shape: Shape) -> Buffer:
    """Sum over the axes along which a tensor of `shape` was broadcast to give x."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (reduce_axes(site, "Sum", x, axes) if axes else x).reshaped(*shape)


@CUDA.kernel(*REDUCTIONS)
def reduce(op: Reduction, site: Site) -> Sequence[Buffer]:
    x, *lengths = site.inputs
    return [reduce_axes(site, op.kind, x, op.reduced_axes(x.ndim), lengths).reshaped(*site.outputs[0].shape)]


@PerElement
def _spread(
    i: int,
    x: Pointer,
    y: Pointer,
    dy: Pointer,
    shape: Shape,
    lengths: Lengths,
    kind: int,
    dx: Pointer,
    flag: Pointer,
) -> None:
    rest, column = split(i, shape[2])
    outer, k = split(rest, shape[1])
    row = outer * shape[2] + column
    count, grad = _length(lengths, row, shape[1]), dy[row]
    if lengths[1] and not 0 <= lengths[0][row] <= shape[1]:
        flag[0] = 1
    if kind == MEAN:
        grad /= f32(count)
    elif MAX <= kind <= MIN:
        grad = grad if x[i] == y[row] else ZERO
    elif kind == L1:
        grad *= ONE if x[i] > ZERO else -ONE if x[i] < ZERO else x[i]
    elif kind == L2:
        grad *= x[i] / y[row] if y[row] > ZERO else ZERO
    dx[i] = grad if k < count else ZERO


@CUDA.kernel(*(f"{name}Gradient" for name in REDUCTIONS))
def reduce_gradient(op: Gradient, site: Site) -> Sequence[Buffer]:
    assert isinstance(op.forward, Reduction)
    given, shape = op.named(site.inputs), site.outputs[0].shape
    axes, dy, lengths = (
        op.forward.reduced_axes(len(shape)),
        given["dy"],
        [given[k] for k in given if k == "lengths"],
    )
    order, sizes = _arrangement(shape, axes)
    x = _as_three_axes(site, given["x"], axes) if "y" in given else dy
    dx, flag = Buffer.new(shape, order=order), lowered_flag(site) if lengths else _lengths(site, ())[0]
    settings = sizes, _lengths(site, lengths), _NUMBERS[op.forward.kind]
    per_element(site, _spread, dx.size, x, given.get("y", dy), dy, *settings, dx, flag)
    site.launches += [Check(flag)] * bool(lengths)
    return [dense(site, dx)]
