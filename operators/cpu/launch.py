"""Launches: how a kernel describes its work to the threads.

A launch is a set of tasks that may run at the same time. Each task makes the same calls, one after
another, so a later call finds an earlier one's output in cache. An argument that differs between
tasks is an array with a value for each. Sizes may be symbols, so work is cut up with `select`, `least`
and the like, and not with branches.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import ALIGNMENT, Block, Buffer, round_up
from recaffe.operators.backend.kernel import Engine, LoweringContext
from recaffe.operators.cpu.binding import Word, encoded
from recaffe.operators.cpu.jit.compiler import OFFSET_BITS, TABLE_SLOT, Invocation
from recaffe.operators.cpu.jit.vector import Ints
from recaffe.operators.spec import FLOAT32, INT32, Array, DType, Shape
from recaffe.operators.symbolic import arange, greatest, is_symbolic, least, offsets, select, simplified, take

NUMBA = Engine("NUMBA", takes_quantized=True)

# Less work than this, in processor cycles, does not repay handing it to another thread.
_TASK_CYCLES = 8_000
_SCRATCH = Block(0, per_thread=True)


class Pointer(NamedTuple):
    """An address in a buffer, `shift` elements from its start."""

    buffer: Buffer
    shift: Any = 0


class AddressOf(NamedTuple):
    """A pointer to the word that says where a buffer's block is. A loop moves a window by writing that."""

    buffer: Buffer


class Launch(NamedTuple):
    calls: Sequence[Invocation]

    def blocks(self) -> Iterator[Block]:
        for call in self.calls:
            for argument in call.arguments:
                if isinstance(argument, Buffer | Pointer | AddressOf):
                    yield (argument if isinstance(argument, Buffer) else argument.buffer).block

    def words(self, slot: Callable[[Block], int]) -> list[Word]:
        """A task's row: for each call the microkernel's address, a count and that many arguments; then 0."""
        words: list[Word] = []
        for microkernel, arguments in self.calls:
            words += [Word(microkernel.address), Word(len(arguments))]
            words += [
                _word(argument, kind, slot) for argument, kind in zip(arguments, microkernel.word_kinds)
            ]
        return [*words, Word(0)]

    @staticmethod
    def task_table(words: Sequence[Word]) -> Array:
        """A row for each task, from words that hold no symbols."""
        table = np.empty((max(getattr(word.value, "size", 1) for word in words), len(words)), np.int64)
        for column, word in enumerate(words):
            table[:, column] = encoded(word)
        return table


def _word(argument: Any, kind: Any, slot: Callable[[Block], int]) -> Word:
    if kind in (int, float):
        return Word(simplified(argument), int(kind is int))
    if isinstance(argument, AddressOf):
        return Word(slot(argument.buffer.block), 8, TABLE_SLOT << OFFSET_BITS)
    buffer, shift = (argument, 0) if isinstance(argument, Buffer) else argument
    if kind == Ints and buffer.dtype == INT32:  # which is NumPy 1's default on Windows
        raise TypeError("a table of int32 was given for one of int64")
    return Word(simplified(buffer.offset + shift), buffer.dtype.itemsize, slot(buffer.block) << OFFSET_BITS)


def launch(ctx: LoweringContext, *calls: Invocation) -> None:
    """Add tasks that each make these calls in order. An array argument has a value for each task."""
    ctx.launches.append(Launch(calls))


def scratch(ctx: LoweringContext, *shape: int, dtype: DType = FLOAT32) -> Buffer:
    """Space that belongs to whichever thread runs a task, for as long as the task lasts."""
    dense = Buffer.new(shape, dtype)
    start = ctx.scratch_bytes
    ctx.scratch_bytes += round_up(dense.block.nbytes, ALIGNMENT)
    return Buffer(_SCRATCH, dense.shape, dense.strides, start // dtype.itemsize, dtype)


def scratch_rows(ctx: LoweringContext, shape: Shape, first: Any, count: Array) -> Buffer:
    """A dense tensor that is never whole: each task has `count` rows of it, from `first` on."""
    band = scratch(ctx, count.max(), shape[-1])
    return band.view(shape, Buffer.new(shape).strides, -first * shape[-1])


def task_count(ctx: LoweringContext, cycles: float) -> int:
    """How many tasks to cut work into: a few for each thread, so that a slow one can be helped out."""
    threads = ctx.compiler.threads
    cycles = math.floor(cycles)
    few: int = greatest(1, least(threads, cycles // _TASK_CYCLES))
    return few * greatest(1, least(cycles // (threads * 20 * _TASK_CYCLES), 4)) if threads > 1 else 1


def split_range(total: int, parts: int, multiple: int = 1) -> tuple[Array, Array]:
    """The starts and lengths of up to `parts` nearly equal pieces, starting at multiples of `multiple`."""
    units = -(-total // multiple)
    parts = greatest(1, least(parts, units))
    piece = arange(parts)
    starts = piece * units // parts * multiple
    return starts, least((piece + 1) * units // parts * multiple, total) - starts


def task_grid(*ranges: tuple[Array, Array]) -> list[Array]:
    """The starts and lengths of each split, for a task for every combination. The last varies fastest."""
    counts, parts = [starts.size for starts, _ in ranges], []
    for axis, pair in enumerate(ranges):
        index = offsets(counts, [int(other == axis) for other in range(len(ranges))])
        parts += [take(part, index) for part in pair]
    return parts


def row_offsets(ctx: LoweringContext, buffer: Buffer) -> Buffer:
    """A table of where each row starts. The last axis runs along a row."""
    return ctx.compiler.table(offsets, buffer.shape[:-1], buffer.strides[:-1])


def _filled(value: float, count: int) -> Array:
    return select(arange(count) < 0, 0, value).astype(FLOAT32)  # type: ignore[no-any-return]


def filled(ctx: LoweringContext, value: float, count: int) -> Buffer:
    return ctx.compiler.table(_filled, value if is_symbolic(value) else float(value), count)


def last_axis_order(ndim: int, axis: int) -> Shape:
    """The order of axes that makes `axis` the fastest-moving in memory."""
    return (*(other for other in range(ndim) if other != axis % ndim), axis % ndim)
