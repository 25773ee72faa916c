"""Reductions and their gradients, a tile at a time.

Where there are too few groups to fill the GPU, several blocks share each, and another launch reduces their
results. Axes that are not neighbours are reduced one run after another, so nothing is transposed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, FLAG, Launch, per_element
from recaffe.operators.cuda.movement import dense
from recaffe.operators.cuda.scalars import (
    INFINITY,
    ONE,
    ZERO,
    Pointer,
    Real,
    device_function,
    f32,
    i32,
    larger,
    narrow,
    split,
)
from recaffe.operators.cuda.templates import THREADS, Grid, Kernel, PerElement
from recaffe.operators.cuda.tiles import (
    BATCH,
    ENOUGH_BLOCKS,
    Lane,
    Summary,
    Tiles,
    even_piece,
    field,
    held,
    lane_of,
    load,
    put,
    shared_floats,
    tile_at,
    tiles_of,
    writing,
)
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.reductions import REDUCTIONS, Reduction
from recaffe.operators.spec import INT32, Shape

_CAPACITY = 2 * BATCH
# One block goes through this many values sooner than a second launch starts.
_SHORT = 8 * BATCH
_NOTHING = -ZERO  # adding it changes no number, so the compiler leaves that out

# Every reduction is the sum or the maximum of a term, and then a function of that and of the count.
_RULES: dict[str, tuple[Callable[[Real], Real], Callable[[Real, Real], Real]]] = {
    "Sum": (lambda x: x, lambda total, count: total),
    "Mean": (lambda x: x, lambda total, count: total / count),
    "Max": (lambda x: x, lambda total, count: total),
    "Min": (lambda x: -x, lambda total, count: -total),
    "L1": (lambda x: abs(x), lambda total, count: total),
    "L2": (lambda x: x * x, lambda total, count: math.sqrt(total)),
}
# An input's gradient. Min's is Max's, and Mean's is Sum's once dy has been divided by the count.
_SLOPES: dict[str, Callable[[Real, Real, Real], Real]] = {
    "Sum": lambda dy, x, y: dy,
    "Max": lambda dy, x, y: dy if x == y else ZERO,
    "L1": lambda dy, x, y: dy * (ONE if x > ZERO else -ONE if x < ZERO else x),
    "L2": lambda dy, x, y: dy * (x / y if y > ZERO else ZERO),
}


def _add(a: tuple[Real, Real], b: tuple[Real, Real]) -> tuple[Real, Real]:
    """Knuth's two-sum. A sum goes with what rounding took from it, so it needs no float64."""
    total = a[0] + b[0]
    from_b = total - a[0]
    return total, a[1] + b[1] + ((a[0] - (total - from_b)) + (b[0] - from_b))


_SUM = Summary((ZERO, ZERO), _add)
_MAXIMUM = Summary((-INFINITY, ZERO), lambda a, b: (larger(a[0], b[0]), ZERO))


class Counts(NamedTuple):
    """How many of its values each result takes: the first `lengths`, if it `has_lengths`, or else `full`."""

    full: int
    has_lengths: bool
    lengths: Pointer


@device_function
def _count(counts: Counts, tiles: Tiles, lane: Lane) -> int:
    """A bad length has raised the flag, but the kernel still runs, and must stay within its tile."""
    if not (counts.has_lengths and lane.stop):
        return counts.full
    return narrow(min(max(counts.lengths[narrow(lane.outer * tiles.inner + lane.column)], 0), counts.full))


@PerElement
def _check_lengths(i: int, lengths: Pointer, most: int, flag: Pointer) -> None:
    if not 0 <= lengths[i] <= most:
        flag[0] = 1


def _counts(ctx: LoweringContext, full: int, lengths: Buffer | None) -> Counts:
    if lengths:
        per_element(ctx, _check_lengths, lengths.size, lengths, full, FLAG)
    return Counts(full, bool(lengths), lengths or Buffer.new((1,), INT32))


class Stage(NamedTuple):
    """One launch of a reduction. It gives (outer, `shares`, inner): a result for each block of a stack."""

    shares: int
    is_first: bool
    is_last: bool


class _Reduce(Kernel):
    shared_floats = shared_floats(_CAPACITY)

    def __init__(self, name: str) -> None:
        self._summary = _MAXIMUM if name in ("Max", "Min") else _SUM
        term, self._result = device_function(_RULES[name][0]), device_function(_RULES[name][1])
        combine = self._summary.combine

        def reduce(total: Any, shared: Pointer, lane: Lane, stop: int, is_first: bool) -> Any:
            i = lane.first
            while i < stop:
                value = held(shared, i)
                total = combine(total, (term(value) if is_first else value, _NOTHING))
                i = narrow(i + lane.step)
            return total

        super().__init__(reduce, name)

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), body, result = grid, self.body, self._result
        empty, get, across_lanes = self._summary.empty, self._summary.get, self._summary.across_lanes(grid)

        def reduce(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            tiles, stage, counts, x, y = given
            for block in blocks(block_count):
                share, stack = split(block, tiles.stacks)
                part = share
                while part < tiles.parts:
                    tile = tile_at(tiles, stack, part)
                    barrier()
                    for thread in threads(THREADS):
                        load(x, tiles, tile, thread, shared, narrow(0))
                    barrier()
                    for thread in threads(THREADS):
                        lane, total = lane_of(tiles, tile, thread), get((shared, thread))
                        count = _count(counts, tiles, lane) if stage.is_first else tiles.length
                        stop = narrow(min(lane.first + (count - lane.row) * tiles.columns.size, lane.stop))
                        total = empty if part == share else total
                        put(shared, thread, body(total, shared, lane, stop, stage.is_first != 0))
                    part = narrow(part + stage.shares)
                across_lanes(shared, tiles.lanes, tiles.columns)
                for thread in threads(THREADS):
                    lane = lane_of(tiles, tile_at(tiles, stack, share), thread)
                    if lane.is_leader:
                        value, lost = get((shared, thread))
                        value += lost if abs(lost) < INFINITY else ZERO
                        if stage.is_last:
                            count = _count(counts, tiles, lane)
                            value = result(value, f32(count)) if count else ZERO
                        y[narrow((lane.outer * stage.shares + share) * tiles.inner + lane.column)] = value

        return reduce


_reducing = functools.cache(_Reduce)


def _shares(tiles: Tiles) -> int:
    """The blocks for each stack: enough to fill the GPU, and all with about as many tiles."""
    if tiles.length * tiles.columns.size <= _SHORT or tiles.stacks > ENOUGH_BLOCKS // 2:
        return 1
    return even_piece(tiles.parts, ENOUGH_BLOCKS // tiles.stacks)


def _runs(shape: Shape, axes: Iterable[int]) -> tuple[list[int], list[int]]:
    """The shape with neighbouring axes joined if both are reduced or both kept, and its reduced axes."""
    chosen = set(axes)
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    runs = [
        (key, math.prod(shape[k] for k in run)) for key, run in itertools.groupby(wide, chosen.__contains__)
    ]
    if not any(is_reduced for is_reduced, _ in runs):
        runs.insert(0, (True, 1))
    return [size for _, size in runs], [k for k, (is_reduced, _) in enumerate(runs) if is_reduced]


def _around(sizes: Sequence[int], axis: int) -> Shape:
    return math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])


def reduce_axes(
    ctx: LoweringContext, name: str, x: Buffer, axes: Iterable[int], lengths: Buffer | None = None
) -> Buffer:
    """A flat buffer of the results. With `lengths`, the axes are neighbours."""
    sizes, left = _runs(x.shape, axes)
    x, counts, is_first = dense(ctx, x), _counts(ctx, math.prod(sizes[axis] for axis in left), lengths), True
    if len(left) > 1:
        left.sort(key=sizes.__getitem__)  # the longest goes first, which leaves the least to read again
    while left:
        axis = left[-1]
        tiles = tiles_of(_around(sizes, axis), _CAPACITY)
        sizes[axis] = shares = _shares(tiles)
        if shares == 1:
            left.pop()
        stage, y = Stage(shares, is_first, not left), Buffer.new((math.prod(sizes),))
        ctx.launches.append(
            Launch(_reducing(name), tiles.stacks * shares, THREADS, (tiles, stage, counts, x, y))
        )
        x, is_first = y, False
    return x


def sum_to(ctx: LoweringContext, x: Buffer, shape: Shape) -> Buffer:
    """Sum over the axes along which a tensor of `shape` was broadcast to give x."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (reduce_axes(ctx, "Sum", x, axes) if axes else x).reshaped(*shape)


@CUDA.kernel(*REDUCTIONS)
def reduce(op: Reduction, ctx: LoweringContext) -> Sequence[Buffer]:
    x, *lengths = ctx.inputs
    return [reduce_axes(ctx, op.kind, x, op.reduced_axes(x.ndim), *lengths).reshaped(*ctx.outputs[0].shape)]


class _Spread(Kernel):
    """A block writes one tile. Each group's leader reads what all its values need."""

    shared_floats = shared_floats(0)

    def __init__(self, name: str) -> None:
        slope = device_function(_SLOPES[name])

        def spread(shared: Pointer, place: int, leader: int, row: int, x: Real) -> Real:
            count = f32(field(shared, leader, 2)).view(np.int32)
            return slope(field(shared, leader, 0), x, field(shared, leader, 1)) if row < count else ZERO

        super().__init__(spread, name)
        self._uses_values = name != "Sum"

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), write, uses_values = grid, writing(self.body), self._uses_values

        def spread(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            tiles, counts, is_mean, x, y, dy, dx = given
            for block in blocks(block_count):
                part, stack = split(block, tiles.stacks)
                tile = tile_at(tiles, stack, part)
                for thread in threads(THREADS):
                    lane = lane_of(tiles, tile, thread)
                    if lane.is_leader:
                        group = narrow(lane.outer * tiles.inner + lane.column)
                        count, result = _count(counts, tiles, lane), y[group] if uses_values else ZERO
                        grad = dy[group] / f32(count) if is_mean else dy[group]
                        put(shared, thread, (grad, result, i32(count).view(np.float32)))
                barrier()
                for thread in threads(THREADS):
                    write(dx, (x, uses_values), tiles, tile, thread, (shared, ()))

        return spread


_spreading = functools.cache(_Spread)


def _arrangement(shape: Shape, axes: Iterable[int]) -> tuple[list[int], Shape]:
    """An order of the axes that groups them as (outer, reduced, inner), and those three sizes."""
    reduced = sorted(axes)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    after = [axis for axis in kept if axis > max(reduced, default=-1)]
    groups = [axis for axis in kept if axis not in after], reduced, after
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return [axis for group in groups for axis in group], sizes


@CUDA.kernel(*(f"{name}Gradient" for name in REDUCTIONS))
def reduce_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    assert isinstance(op.forward, Reduction)
    given, shape, kind = op.named(ctx.inputs), ctx.outputs[0].shape, op.forward.kind
    (order, sizes), dy = _arrangement(shape, op.forward.reduced_axes(len(shape))), given["dy"]
    x, y = (dense(ctx, given["x"].transpose(order)), given["y"]) if "y" in given else (dy, dy)
    kernel, tiles = _spreading({"Min": "Max", "Mean": "Sum"}.get(kind, kind)), tiles_of(sizes, _CAPACITY)
    counts, dx = _counts(ctx, sizes[1], given.get("lengths")), Buffer.new(shape, order=order)
    arguments = tiles, counts, kind == "Mean", x, y, dy, dx
    ctx.launches.append(Launch(kernel, tiles.stacks * tiles.parts, THREADS, arguments))
    return [dense(ctx, dx)]
