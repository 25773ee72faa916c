"""Tiles: how a block brings part of a tensor into shared memory, and works on it there.

A tensor is seen as (outer, length, inner), and a *group* is the `length` values that have the same outer and
inner index. A tile is read and written in the order of memory, so a warp's accesses coalesce whatever the
sizes are. In between, each group in the tile has `lanes` threads, and each of those keeps a *summary* of its
values: a few floats, such as a sum. The first lane is the group's *leader*.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import round_up
from recaffe.operators.cuda.scalars import (
    UNROLL,
    ZERO,
    Divisor,
    Pointer,
    Real,
    device_function,
    divide,
    narrow,
    split,
    unrolled,
)
from recaffe.operators.cuda.templates import THREADS, Body, Grid
from recaffe.operators.spec import Shape
from recaffe.operators.symbolic import greatest, least, power_of_two, select

ENOUGH_BLOCKS = 1024  # to fill the largest GPU
SECTOR = 8  # floats
BATCH = UNROLL * THREADS  # what a block has in flight. A tile's capacity is a multiple of it.

# Shared memory starts with the summaries, which have a row for each field.
_MOST_FIELDS = 6
_PADDED_THREADS = THREADS + THREADS // 32


def shared_floats(capacity: int) -> int:
    """For each thread of a block that holds `capacity` values."""
    return _MOST_FIELDS + -(-(capacity + capacity // 32) // THREADS)


@device_function
def padded(i: int) -> int:
    """A gap after every 32 floats puts threads that are a power of two apart in different banks."""
    return narrow(i + (narrow(i) >> 5))


@device_function
def place_of(i: int) -> int:
    """Where shared memory has a tile's i-th value."""
    return narrow(_MOST_FIELDS * THREADS + padded(i))


@device_function
def held(shared: Pointer, i: int) -> Real:
    return shared[place_of(i)]


@device_function
def small_divisor(size: int) -> Divisor:
    """One that a kernel can make, for sizes and indices up to 2^13."""
    return Divisor(narrow(size), split((1 << 26) + size - 1, size)[0], narrow(26))


def even_piece(size: int, most: int) -> int:
    """The size of the fewest equal pieces."""
    return -(-size // -(-size // most))


class Tiles(NamedTuple):
    """A tile is `outers` x `rows` x `columns`. A *stack* is the `parts` tiles that share their groups."""

    outer: int
    length: int
    inner: int
    outers: int  # more than 1 only if the tile is contiguous
    rows: Divisor
    columns: Divisor
    lanes: Divisor
    across: Divisor  # the stacks side by side
    stacks: int
    parts: int


def tiles_of(shape: Shape, capacity: int, to_keep: bool = False) -> Tiles:
    """Tiles shrink until they fill the GPU. A stack `to_keep` in shared memory takes as few as it can."""
    outer, length, inner = shape
    room = least(greatest(math.prod(shape) // ENOUGH_BLOCKS, BATCH), capacity)
    # A piece of a row that starts within a sector wastes one, so such pieces are long.
    narrowest = SECTOR * select(inner % SECTOR == 0, *((1, 4) if to_keep else (4, 8)))
    widest = least(greatest(room // length, narrowest), THREADS)
    columns = select(inner <= widest, inner, power_of_two(widest + 1) // 2)
    tallest = (capacity if to_keep else room) // columns // SECTOR * SECTOR
    rows = select(length * columns <= capacity, length, round_up(even_piece(length, tallest), SECTOR))
    across, parts = -(-inner // columns), -(-length // rows)
    fitting = greatest(least(room // (length * inner), THREADS // columns, outer), 1)
    outers = select(across == 1, select(fitting < SECTOR, fitting, fitting // SECTOR * SECTOR), 1)
    lanes, stacks = THREADS // (outers * columns), -(-outer // outers) * across
    divisors = Divisor.of(rows), Divisor.of(columns), Divisor.of(lanes), Divisor.of(across)
    return Tiles(outer, length, inner, outers, *divisors, stacks, parts)


class Tile(NamedTuple):
    """Where a tile starts, and how much of it is inside the tensor."""

    outer: int
    row: int
    column: int
    outers: int
    rows: int
    columns: int


@device_function
def tile_at(tiles: Tiles, stack: int, part: int) -> Tile:
    major, minor = divide(stack, tiles.across)
    outer, row = narrow(major * tiles.outers), narrow(part * tiles.rows.size)
    column = narrow(minor * tiles.columns.size)
    return Tile(
        outer,
        row,
        column,
        min(tiles.outers, narrow(tiles.outer - outer)),
        min(tiles.rows.size, narrow(tiles.length - row)),
        min(tiles.columns.size, narrow(tiles.inner - column)),
    )


class _Walk(NamedTuple):
    """A thread's way through a tile in the order of memory: to every THREADS-th value, until `stop`."""

    at: int  # where its first value is in the tensor
    step: int  # from there to the next
    stop: int


@device_function
def _walk(tiles: Tiles, tile: Tile, thread: int) -> _Walk:
    """The steps are equal because a tile is contiguous, or else its columns divide THREADS."""
    line, column = divide(thread, tiles.columns)
    at = ((tile.outer * tiles.length + tile.row) + line) * tiles.inner + tile.column + column
    step = THREADS if tiles.across.size == 1 else divide(THREADS, tiles.columns)[0] * tiles.inner
    stop = tile.outers * tile.rows * tiles.columns.size if column < tile.columns else 0
    return _Walk(narrow(at), narrow(step), narrow(stop))


def _fetch_one(j: int, x: Pointer, at: int, step: int, left: int) -> Real:
    """A bare load is predicated, not branched around, so a batch is in flight together."""
    return x[narrow(at + j * step)] if narrow(j * THREADS) < left else ZERO


_fetch = unrolled(_fetch_one)


@device_function
def load(x: Pointer, tiles: Tiles, tile: Tile, thread: int, shared: Pointer, start: int) -> None:
    """One thread's share of bringing a tile in. Its i-th value will be `held(shared, start + i)`."""
    (at, step, stop), i = _walk(tiles, tile, thread), narrow(thread)
    while i < stop:
        values, place = _fetch((x, at, step, narrow(stop - i))), place_of(start + i)
        for j in range(UNROLL):
            shared[narrow(place + j * _PADDED_THREADS)] = values[j]
        i, at = narrow(i + BATCH), narrow(at + UNROLL * step)


def writing(body: Body) -> Callable[..., None]:
    """A function for one thread's share of writing a tile of y, with another tensor read on the way.

    `body(shared, place, leader, row, other, *arguments)` gives the value for `row` of a group. If a tile is
    held, `place` is where shared memory has the same position. The body only reads, and is also called
    past the end, so that no branch parts a batch.
    """

    def value(j: int, others: Any, tiles: Tiles, tile: Tile, first: int, last: int, given: Any) -> Real:
        (shared, arguments), place = given, narrow(place_of(first) + j * _PADDED_THREADS)
        line, column = divide(min(narrow(first + j * THREADS), last), tiles.columns)
        outer, row = divide(line, tiles.rows)
        leader = narrow(outer * narrow(tiles.lanes.size * tiles.columns.size) + column)
        return body(shared, place, leader, narrow(tile.row + row), others[j], *arguments)

    batch = unrolled(value)

    def write(
        y: Pointer, other: tuple[Pointer, int], tiles: Tiles, tile: Tile, thread: int, given: tuple[Any, ...]
    ) -> None:
        """`other` comes with whether it is there. `given` is the shared memory and the body's arguments."""
        (at, step, stop), i = _walk(tiles, tile, thread), narrow(thread)
        while i < stop:
            others = _fetch((other[0], at, step, narrow(stop - i if other[1] else 0)))
            values = batch((others, tiles, tile, i, narrow(stop - 1), given))
            for j in range(UNROLL):
                if narrow(j * THREADS) < narrow(stop - i):
                    y[narrow(at + j * step)] = values[j]
            i, at = narrow(i + BATCH), narrow(at + UNROLL * step)

    return device_function(write)


class Lane(NamedTuple):
    """A thread's values in a tile: every `step`-th from `first`, until `stop`. An idle thread has none."""

    outer: int
    column: int
    is_leader: bool
    first: int
    step: int
    stop: int
    row: int  # of the first value, in its group


@device_function
def lane_of(tiles: Tiles, tile: Tile, thread: int) -> Lane:
    rest, column = divide(thread, tiles.columns)
    outer, lane = divide(rest, tiles.lanes)
    is_busy, top = (outer < tile.outers) & (column < tile.columns), narrow(outer * tiles.rows.size)
    return Lane(
        narrow(tile.outer + outer),
        narrow(tile.column + column),
        is_busy & (lane == 0),
        narrow((top + lane) * tiles.columns.size + column),
        narrow(tiles.lanes.size * tiles.columns.size),
        narrow((top + tile.rows) * tiles.columns.size if is_busy else 0),
        narrow(tile.row + lane),
    )


@device_function
def field(shared: Pointer, thread: int, index: int) -> Real:
    return shared[narrow(index * THREADS + thread)]


@device_function
def put(shared: Pointer, thread: int, summary: tuple[Real, ...]) -> None:
    for index in range(len(summary)):
        shared[narrow(index * THREADS + thread)] = summary[index]


class Summary:
    """A kind of summary. `combine` gives that of two sets of values, and `empty` is that of none."""

    def __init__(self, empty: tuple[Real, ...], combine: Callable[[Any, Any], Any]) -> None:
        self.empty, self.combine = empty, device_function(combine)
        # A function of the tuple (shared, thread).
        self.get = unrolled(lambda index, shared, thread: field(shared, thread, index), len(empty))

    def across_lanes(self, grid: Grid) -> Callable[..., None]:
        """A function that leaves each group's summary with its leader. Lanes are `step` threads apart."""
        threads, barrier, get, combine = grid.threads, grid.barrier, self.get, self.combine

        def across_lanes(shared: Pointer, lanes: Divisor, step: Divisor) -> None:
            half = narrow(THREADS // 2)
            while half >= lanes.size:
                half = narrow(half >> 1)
            while half:
                barrier()
                for thread in threads(THREADS):
                    lane, other = divide(divide(thread, step)[0], lanes)[1], narrow(thread + half * step.size)
                    if lane < min(half, narrow(lanes.size - half)) and other < THREADS:
                        put(shared, thread, combine(get((shared, thread)), get((shared, other))))
                half = narrow(half >> 1)

        return device_function(across_lanes)
