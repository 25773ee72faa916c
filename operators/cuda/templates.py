"""The three templates. Every kernel is a small body inside one of them.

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
    split,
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


@device_function
def _store(y: Pointer, outputs: Any, first: int, step: int, last: int) -> None:
    for j in range(UNROLL):
        if narrow(first + j * step) <= narrow(last):
            y[narrow(outputs[j][0])] = outputs[j][1]


class Map(Kernel):
    """For each i, `body(i, *arguments)` gives a place in the output and its value. For cheap bodies.

    A body writes nothing itself, so a thread can load for several i before it waits for any.
    """

    def build(self, grid: Grid) -> Callable[..., None]:
        outputs, (blocks, threads, *_) = batched(self.body), grid

        def map_(block_count: int, given: tuple[int, Pointer, tuple[Any, ...]], shared: Pointer) -> None:
            count, y, arguments = given
            for block in blocks(block_count):
                for thread in threads(THREADS):
                    first, last = narrow(block * THREADS * UNROLL + thread), narrow(count - 1)
                    if first < count:
                        _store(y, outputs((first, THREADS, last, (), arguments)), first, THREADS, last)

        return map_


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


# What a launch of a PerGroup kernel does. Where blocks share a group, each stage is a launch of its own.
REDUCE, MERGE, EMIT = 1, 2, 4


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
    """Reduces each group, and may then go over it again while it is still in the cache.

    `body(group, k, *arguments)` gives a tuple of `width` terms, which are summed over k, or with `maximum`
    compared. `finish(group, totals, *arguments)` stores what follows from them, and after that
    `emit(group, k, *arguments)` gives a place in the output and its value, as for a Map.
    """

    most_threads = MOST_THREADS

    def __init__(
        self,
        body: Body,
        *variant: object,
        finish: Body,
        emit: Body | None = None,
        width: int = 1,
        maximum: bool = False,
    ) -> None:
        super().__init__(body, *variant)
        self.finish, self.emit, self.shared_floats = finish, emit, width
        self._nothing = -INFINITY if maximum else ZERO
        self._combine, self._accumulate = (larger, _keep_larger) if maximum else (_add, add_compensated)

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), (hand_on, from_partials) = grid, self._handing_on()
        reduce, merge = self._reducing(self.body), self._reducing(from_partials)
        across_lanes, emit = self._across_lanes(grid), self._emitting()

        def per_group(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            stages, tiling, partials, y, arguments = given
            for turn in blocks(block_count):
                # What an earlier launch read last is still in the cache.
                block = narrow(block_count - 1 - turn if stages == EMIT else turn)
                if stages != EMIT:
                    for thread in threads(tiling.threads):
                        if stages == MERGE:
                            merge(tiling, block, thread, shared, (partials, tiling.length))
                        else:
                            reduce(tiling, block, thread, shared, arguments)
                    across_lanes(tiling, block, shared)
                    for thread in threads(tiling.threads):
                        hand_on(tiling, block, thread, shared, partials, arguments)
                if stages & EMIT:
                    barrier()
                    for thread in threads(tiling.threads):
                        emit(tiling, block, thread, y, arguments)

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

    def _emitting(self) -> Callable[..., None]:
        """A function that writes one thread's outputs, starting with those whose inputs it read last."""
        if self.emit is None:
            return device_function(lambda tiling, block, thread, y, arguments: None)
        outputs = batched(self.emit)

        def emit(tiling: Tiling, block: int, thread: int, y: Pointer, arguments: Any) -> None:
            (group, part, lane), lanes, last = (
                _position(tiling, block, thread),
                tiling.lanes,
                narrow(tiling.length - 1),
            )
            first, step = narrow(part * lanes * UNROLL + lane), narrow(tiling.parts * lanes * UNROLL)
            k = narrow(first + split(last - first, step)[0] * step if lane < lanes and first <= last else -1)
            while k >= 0:
                _store(y, outputs((k, lanes, last, (group,), arguments)), k, lanes, last)
                k = narrow(k - step)

        return device_function(emit)
