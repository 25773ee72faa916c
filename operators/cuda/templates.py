"""What a kernel is, and the two templates that most of them are a small body inside.

They are written against a `Grid`, so the GPU and the emulator run the same source: on the GPU the loops
over blocks and threads have one turn each, and in the emulator a barrier is the end of such a loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from recaffe.operators.cuda.scalars import (
    INFINITY,
    UNROLL,
    ZERO,
    Divisor,
    Pointer,
    Real,
    device_function,
    divide,
    larger,
    narrow,
    unrolled,
)

THREADS, MOST_THREADS = 256, 1024  # in a block

Body = Callable[..., Any]


class Grid(NamedTuple):
    # The blocks and the threads that this call runs, given how many there are.
    blocks: Callable[[int], Any]
    threads: Callable[[int], Any]
    barrier: Callable[[], None]
    teamwork: Any = None  # what the blocks of a cooperative kernel need as well


class Kernel:
    """A body, and the template that runs it."""

    most_threads = THREADS
    shared_floats = 0  # for each thread
    # Does a launch in NumPy, from the number of blocks and the arguments. It spares the emulator compiling.
    on_arrays: Any = None
    cooperative = False  # its blocks wait for each other, so it gets no more than can run at once

    def __init__(self, body: Body, *variant: object) -> None:
        self.body = device_function(body)
        self.name = "_".join(
            [body.__module__.rpartition(".")[2], body.__name__.strip("_"), *map(str, variant)]
        )

    def build(self, grid: Grid) -> Callable[..., None]:
        """The whole kernel. It takes the number of blocks, the launch's arguments and the shared memory."""
        raise NotImplementedError


class PerElement(Kernel):
    """Calls `body(i, *arguments)` for each i, in a thread of its own. Neighbours get neighbouring i."""

    def build(self, grid: Grid) -> Callable[..., None]:
        body, (blocks, threads, *_) = self.body, grid

        def per_element(block_count: int, given: tuple[int, tuple[Any, ...]], shared: Pointer) -> None:
            count, arguments = given
            for block in blocks(block_count):
                for thread in threads(THREADS):
                    if block * THREADS + thread < count:
                        body(narrow(block * THREADS + thread), *arguments)

        return per_element


def batched(body: Body, count: int = UNROLL) -> Callable[[Any], Any]:
    """Calls the body for `count` indices. Those past the last repeat it, so no branch parts the loads."""

    def one(j: int, first: int, step: int, last: int, before: Any, arguments: Any) -> Any:
        return body(*before, min(narrow(first + j * step), narrow(last)), *arguments)

    return unrolled(one, count)


class Tiling(NamedTuple):
    """How threads cover groups of `length` values. A block has `lanes` for each of `slots` groups."""

    groups: int
    length: int
    threads: int
    slots: int
    lanes: int
    parts: int  # the blocks that share a group
    tiles: Divisor  # the blocks that it takes to cover each group once
    lanes_adjoin: bool  # neighbouring threads are lanes of one group, rather than of neighbouring groups
    minor: Divisor  # whichever of `lanes` and `slots` that makes the faster-moving
    half: int  # the largest power of two below `lanes`


@device_function
def _position(tiling: Tiling, block: int, thread: int) -> tuple[int, int, int]:
    """A thread's group, part and lane. One with nothing to do gets a lane past the last."""
    (part, tile), (major, minor) = divide(block, tiling.tiles), divide(thread, tiling.minor)
    slot, lane = (major, minor) if tiling.lanes_adjoin else (minor, major)
    group = narrow(tile * tiling.slots + slot)
    return (
        narrow(group),
        part,
        narrow(lane if slot < tiling.slots and group < tiling.groups else tiling.lanes),
    )


@device_function
def _add(a: Real, b: Real) -> Real:
    return a + b


@device_function
def add_compensated(running: tuple[Real, Real], term: Real) -> tuple[Real, Real]:
    """Kahan's sum, which keeps long sums accurate without float64."""
    total, term = running[0], term - running[1]
    result = total + term
    return result, (result - total) - term if abs(result) < INFINITY else ZERO


@device_function
def _keep_larger(running: tuple[Real, Real], term: Real) -> tuple[Real, Real]:
    return larger(running[0], term), ZERO


class PerGroup(Kernel):
    """Reduces each group. Where blocks share one, a second launch merges their totals.

    `body(group, k, *arguments)` gives a tuple of `width` terms, which are summed over k, or with `maximum`
    compared. `finish(group, totals, *arguments)` stores what follows from them.
    """

    most_threads = MOST_THREADS

    def __init__(self, body: Body, *variant: object, finish: Body, width: int, maximum: bool) -> None:
        super().__init__(body, *variant)
        self.finish, self.shared_floats = device_function(finish), width
        self._nothing = -INFINITY if maximum else ZERO
        self._combine, self._accumulate = (larger, _keep_larger) if maximum else (_add, add_compensated)

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, *_), (hand_on, from_partials) = grid, self._handing_on()
        reduce, merge = self._reducing(self.body), self._reducing(from_partials)
        across_lanes = self._across_lanes(grid)

        def per_group(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            merges, tiling, partials, arguments = given
            for block in blocks(block_count):
                for thread in threads(tiling.threads):
                    if merges:
                        merge(tiling, block, thread, shared, (partials, tiling.length))
                    else:
                        reduce(tiling, block, thread, shared, arguments)
                across_lanes(tiling, block, shared)
                for thread in threads(tiling.threads):
                    hand_on(tiling, block, thread, shared, partials, arguments)

        return per_group

    def _reducing(self, body: Body) -> Callable[..., None]:
        """A function that leaves one thread's totals in shared memory."""
        width, nothing, combine, accumulate = (
            self.shared_floats,
            self._nothing,
            self._combine,
            self._accumulate,
        )
        batch, start = batched(body), unrolled(lambda s, value: (value, ZERO), width)
        counted = unrolled(
            lambda j, terms, s, k, step, last: (
                terms[j][s] if narrow(k + j * step) <= narrow(last) else nothing
            )
        )

        def add_batch(s: int, running: Any, terms: Any, k: int, step: int, last: int) -> Any:
            a, b, c, d, e, f, g, h = counted((terms, s, k, step, last))
            halves = combine(combine(a, b), combine(c, d)), combine(combine(e, f), combine(g, h))
            return accumulate(running[s], combine(*halves))

        add = unrolled(add_batch, width)

        def reduce(tiling: Tiling, block: int, thread: int, shared: Pointer, arguments: Any) -> None:
            (group, part, lane), lanes, last = (
                _position(tiling, block, thread),
                tiling.lanes,
                narrow(tiling.length - 1),
            )
            running, k = start((nothing,)), narrow(part * lanes * UNROLL + lane if lane < lanes else last + 1)
            while k <= last:
                running = add((running, batch((k, lanes, last, (group,), arguments)), k, lanes, last))
                k = narrow(k + tiling.parts * lanes * UNROLL)
            for s in range(width):
                shared[narrow(s * tiling.threads + thread)] = running[s][0]

        return device_function(reduce)

    def _across_lanes(self, grid: Grid) -> Callable[..., None]:
        """A function that leaves each group's totals with its first lane."""
        (_, threads, barrier, _), width, combine = grid, self.shared_floats, self._combine

        def across_lanes(tiling: Tiling, block: int, shared: Pointer) -> None:
            half, step = tiling.half, 1 if tiling.lanes_adjoin else tiling.slots
            while half:
                barrier()
                for thread in threads(tiling.threads):
                    lane = _position(tiling, block, thread)[2]
                    if lane < min(half, tiling.lanes - half):
                        for s in range(width):
                            at = narrow(s * tiling.threads + thread)
                            shared[at] = combine(shared[at], shared[narrow(at + half * step)])
                half = narrow(half >> 1)

        return device_function(across_lanes)

    def _handing_on(self) -> tuple[Callable[..., None], Body]:
        """A function that finishes a group or stores a block's part of it, and a body that reads those."""
        width, finish = self.shared_floats, self.finish
        gather = unrolled(lambda s, values, at, step: values[narrow(at + s * step)], width)

        def hand_on(
            tiling: Tiling, block: int, thread: int, shared: Pointer, partials: Pointer, a: Any
        ) -> None:
            group, part, lane = _position(tiling, block, thread)
            if lane == 0:
                totals = gather((shared, thread, tiling.threads))
                if tiling.parts == 1:
                    finish(group, totals, *a)
                else:
                    for s in range(width):
                        partials[narrow((group * tiling.parts + part) * width + s)] = totals[s]

        def from_partials(group: int, k: int, partials: Pointer, parts: int) -> Any:
            return gather((partials, (group * parts + k) * width, 1))

        return device_function(hand_on), device_function(from_partials)
