"""A template that summarizes each group and then rewrites it, and reads it once to do both.

A group stays in shared memory in between. If it is too long for one block, a *team* of blocks holds it, and
they exchange their summaries through the GPU's memory. They wait for each other, so the launch is a
cooperative one: it has only as many blocks as the GPU runs at once, and those take the stacks in turn. If
all of them together cannot hold a group, what does not fit is read twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import Launch
from recaffe.operators.cuda.movement import zeros
from recaffe.operators.cuda.scalars import Divisor, Pointer, device_function, divide, narrow, split, unrolled
from recaffe.operators.cuda.templates import THREADS, Body, Grid, Kernel
from recaffe.operators.cuda.tiles import (
    BATCH,
    Summary,
    Tile,
    Tiles,
    field,
    lane_of,
    load,
    put,
    shared_floats,
    small_divisor,
    tile_at,
    tiles_of,
    writing,
)
from recaffe.operators.spec import INT32

# The values that a block holds. With its summaries, that is within the 48 KB that every GPU allows.
CAPACITY = 4 * BATCH
# The compiler leaves registers for this many blocks on a multiprocessor, since only those hold values.
BLOCKS_AT_ONCE = 3
# With more summaries than this in a team, one member combines each group's, and passes the result on.
_FEW = THREADS // 2


class Teamwork(NamedTuple):
    """A cooperative kernel's `grid.teamwork`. All the threads of a block call each of these."""

    shared_of: Callable[[Pointer, int, int], Pointer]  # a block's part of the launch's shared memory
    signal: Callable[[Pointer, int], None]  # add 1 to a counter, once the block's writes can be seen
    wait: Callable[[Pointer, int, int], None]  # until a counter has reached a number


class Exchange(NamedTuple):
    counters: Pointer  # for each stack
    summaries: Pointer  # by stack, field, place and column. Each member has a place, and the team the last


class Member(NamedTuple):
    """A block's place. It takes the stack's parts `rank`, `rank + members` and so on."""

    stack: int
    rank: int
    members: int


class Columns(NamedTuple):
    """Those of a stack from `first` to `stop`, which have `lanes` threads each, `step` apart."""

    first: int
    stop: int
    lanes: Divisor
    step: Divisor


@device_function
def _all_columns(tiles: Tiles, me: Member) -> Columns:
    return Columns(narrow(0), tile_at(tiles, me.stack, me.rank).columns, tiles.lanes, tiles.columns)


@device_function
def _own_columns(tiles: Tiles, me: Member) -> Columns:
    whole = _all_columns(tiles, me).stop
    count = split(whole + me.members - 1, me.members)[0]
    first, lanes = narrow(me.rank * count), small_divisor(split(THREADS, count)[0])
    return Columns(first, min(narrow(first + count), whole), lanes, small_divisor(count))


@device_function
def _summary_index(tiles: Tiles, row: int, place: int, column: int) -> int:
    """A stack has a `row` for each field."""
    return narrow((row * (tiles.parts + 1) + place) * tiles.columns.size + column)


class Resident(Kernel):
    """Holds tiles of `inputs` tensors, of which the n-th starts at `n * CAPACITY // inputs`.

    `body(shared, lane)` gives a thread's summary. `finish(summary, lane, is_first, *arguments)` gives the
    floats that `emit` finds in the leader's fields; only one block of a team `is_first`, and stores what
    else there is to store. `emit` is a body for `tiles.writing`, and takes the same arguments.
    """

    cooperative = True
    shared_floats = shared_floats(CAPACITY)

    def __init__(self, body: Body, summary: Summary, finish: Body, emit: Body, inputs: int) -> None:
        super().__init__(body)
        self.summary, self.capacity = summary, CAPACITY // inputs
        self._finish, self._emit, self._inputs = finish, emit, inputs

    def build(self, grid: Grid) -> Callable[..., None]:
        blocks, (shared_of, _, wait), size = grid.blocks, grid.teamwork, THREADS * self.shared_floats
        load_all, across_lanes = self._loading(grid), self.summary.across_lanes(grid)
        summarize, rewrite = self._summarizing(grid, load_all), self._rewriting(grid, load_all)
        publish, collect = self._publishing(grid), self._collecting(grid)

        def resident(block_count: int, given: tuple[Any, ...], memory: Pointer) -> None:
            tiles, exchange, inputs, other, y, arguments = given
            members = min(tiles.parts, narrow(block_count))
            teams = split(block_count, members)[0]
            is_relayed = members > 1 and members * tiles.columns.size > _FEW
            first, phase = narrow(0), narrow(0)
            # The phases are: summarize, relay, rewrite. The emulator takes all blocks through one at a time.
            while first < tiles.stacks:
                for block in blocks(block_count):
                    (team, rank), shared = split(block, members), shared_of(memory, block, size)
                    me = Member(narrow(first + team), rank, members)
                    if team >= teams or me.stack >= tiles.stacks:
                        continue
                    columns = _own_columns(tiles, me) if phase == 1 else _all_columns(tiles, me)
                    if phase == 0:
                        summarize(tiles, me, inputs, shared)
                    elif members > 1:
                        is_combined = is_relayed and phase == 2
                        wait(exchange.counters, me.stack, narrow(members + members * is_combined))
                        collect(tiles, me, columns, is_combined, exchange, shared)
                    if phase == 0 or members > 1:
                        across_lanes(shared, columns.lanes, columns.step)
                    if phase == 2:
                        rewrite(tiles, me, inputs, other, y, shared, arguments)
                    elif members > 1:
                        publish(tiles, me, columns, tiles.parts if phase == 1 else rank, exchange, shared)
                first = narrow(first + teams * (phase == 2))
                phase = narrow(0 if phase == 2 else phase + 1 if is_relayed else 2)

        return resident

    def _loading(self, grid: Grid) -> Callable[..., None]:
        threads, barrier, count, capacity = grid.threads, grid.barrier, self._inputs, self.capacity

        def load_all(tiles: Tiles, tile: Tile, inputs: tuple[Pointer, ...], shared: Pointer) -> None:
            barrier()
            for thread in threads(THREADS):
                for n in range(count):
                    load(inputs[n], tiles, tile, thread, shared, narrow(n * capacity))
            barrier()

        return device_function(load_all)

    def _summarizing(self, grid: Grid, load_all: Callable[..., None]) -> Callable[..., None]:
        """A function that gives each thread the summary of its values. The last tile stays."""
        threads, body, get, combine = grid.threads, self.body, self.summary.get, self.summary.combine

        def summarize(tiles: Tiles, me: Member, inputs: tuple[Pointer, ...], shared: Pointer) -> None:
            part = me.rank
            while part < tiles.parts:
                tile = tile_at(tiles, me.stack, part)
                load_all(tiles, tile, inputs, shared)
                for thread in threads(THREADS):
                    new = body(shared, lane_of(tiles, tile, thread))
                    put(shared, thread, new if part == me.rank else combine(get((shared, thread)), new))
                part = narrow(part + me.members)

        return device_function(summarize)

    def _publishing(self, grid: Grid) -> Callable[..., None]:
        """A function that puts the leaders' summaries where the team can see them."""
        threads, signal, width = grid.threads, grid.teamwork.signal, len(self.summary.empty)

        def publish(
            tiles: Tiles, me: Member, columns: Columns, place: int, exchange: Exchange, shared: Pointer
        ) -> None:
            for thread in threads(THREADS):
                if columns.first + thread < columns.stop:
                    for index in range(width):
                        at = _summary_index(tiles, me.stack * width + index, place, columns.first + thread)
                        exchange.summaries[at] = field(shared, thread, index)
            signal(exchange.counters, me.stack)

        return device_function(publish)

    def _collecting(self, grid: Grid) -> Callable[..., None]:
        """A function that shares out the members' summaries, or else the team's, among a block's lanes."""
        threads, empty, combine = grid.threads, self.summary.empty, self.summary.combine
        width = len(empty)
        fetch = unrolled(lambda index, summaries, at, step: summaries[narrow(at + index * step)], width)

        def collect(
            tiles: Tiles, me: Member, columns: Columns, is_combined: bool, exchange: Exchange, shared: Pointer
        ) -> None:
            first, stop = (tiles.parts, narrow(tiles.parts + 1)) if is_combined else (narrow(0), me.members)
            for thread in threads(THREADS):
                (lane, offset), total = divide(thread, columns.step), empty
                column, place = narrow(columns.first + offset), narrow(first + lane)
                while place < stop and lane < columns.lanes.size and column < columns.stop:
                    at = _summary_index(tiles, me.stack * width, place, column)
                    total = combine(total, fetch((exchange.summaries, at, _summary_index(tiles, 1, 0, 0))))
                    place = narrow(place + columns.lanes.size)
                put(shared, thread, total)

        return device_function(collect)

    def _rewriting(self, grid: Grid, load_all: Callable[..., None]) -> Callable[..., None]:
        """A function that writes a block's tiles, starting with the one that it still holds."""
        threads, barrier, get = grid.threads, grid.barrier, self.summary.get
        finish, write = self._finish, writing(self._emit)

        def rewrite(
            tiles: Tiles, me: Member, inputs: Any, other: Any, y: Pointer, shared: Pointer, a: Any
        ) -> None:
            part = last = narrow(me.rank + split(tiles.parts - 1 - me.rank, me.members)[0] * me.members)
            for thread in threads(THREADS):
                lane = lane_of(tiles, tile_at(tiles, me.stack, last), thread)
                if lane.is_leader:
                    put(shared, thread, finish(get((shared, thread)), lane, me.rank == 0, *a))
            barrier()
            while part >= 0:
                tile = tile_at(tiles, me.stack, part)
                if part != last:
                    load_all(tiles, tile, inputs, shared)
                for thread in threads(THREADS):
                    write(y, other, tiles, tile, thread, (shared, a))
                part = narrow(part - me.members)

        return device_function(rewrite)


def resident(
    ctx: LoweringContext, kernel: Resident, inputs: Sequence[Buffer], other: Buffer | None, *arguments: Any
) -> Buffer:
    """The inputs are dense, and (outer, length, inner). So are the result, and `emit`'s `other`."""
    tiles, y = tiles_of(inputs[0].shape, kernel.capacity, to_keep=True), Buffer.new(inputs[0].shape)
    counters, summaries = Buffer.new((1,), INT32), Buffer.new((1,))
    if tiles.parts > 1:
        counters = zeros(ctx, (tiles.stacks,), INT32)
        summaries = Buffer.new((tiles.stacks, len(kernel.summary.empty), tiles.parts + 1, tiles.columns.size))
    given = tiles, Exchange(counters, summaries), tuple(inputs), (other or y, bool(other)), y, arguments
    ctx.launches.append(Launch(kernel, tiles.stacks * tiles.parts, THREADS, given))
    return y
