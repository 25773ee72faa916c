"""Launches: how a kernel describes its work to the threads.

A launch is a set of tasks that may run at the same time. Each task makes the same calls, one after
another, so a later call finds an earlier one's output in cache. An argument that differs between
tasks is an array with a value for each. All of it is worked out when the plan is made.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import ALIGNMENT, Block, Buffer, offsets, round_up
from recaffe.operators.backend.kernel import Engine, LoweringContext
from recaffe.operators.cpu.jit.compiler import OFFSET_BITS, Invocation
from recaffe.operators.spec import FLOAT32, Array, DType, Shape, Spec

NUMBA = Engine("NUMBA", takes_quantized=True)
# Kernels that need no plan, for inputs whose shapes never repeat. Each takes the operator, its checked inputs
# and its outputs' specs, and gives None to leave the work to the reference.
UNPLANNED: dict[type, Callable[[Any, Sequence[Array], Sequence[Spec]], Sequence[Array] | None]] = {}

# Less work than this, in processor cycles, does not repay handing it to another thread.
_TASK_CYCLES = 8_000
_SCRATCH = Block(0, per_thread=True)


class Pointer(NamedTuple):
    """An address in a buffer, `shift` elements from its start."""

    buffer: Buffer
    shift: Any = 0


class Launch(NamedTuple):
    calls: Sequence[Invocation]

    def blocks(self) -> Iterator[Block]:
        for call in self.calls:
            for argument in call.arguments:
                if isinstance(argument, Buffer | Pointer):
                    yield (argument if isinstance(argument, Buffer) else argument.buffer).block

    def encode(self, slot: Callable[[Block], int]) -> Array:
        """A row for each task: for each call the microkernel's address, a count, and that many arguments."""
        words: list[Any] = []
        for microkernel, arguments in self.calls:
            words += [microkernel.address, len(arguments)]
            words += [
                _word(argument, kind, slot) for argument, kind in zip(arguments, microkernel.word_kinds)
            ]
        table = np.zeros(
            (max(len(word) if isinstance(word, np.ndarray) else 1 for word in words), len(words) + 1),
            np.int64,
        )
        for column, word in enumerate(words):
            table[:, column] = word
        return table


def _word(argument: Any, kind: Any, slot: Callable[[Block], int]) -> Any:
    if kind is float:
        return np.float64(argument).view(np.int64)
    if kind is int:
        return argument
    buffer, shift = (argument, 0) if isinstance(argument, Buffer) else argument
    return (slot(buffer.block) << OFFSET_BITS) + (buffer.offset + shift) * buffer.dtype.itemsize


def launch(ctx: LoweringContext, *calls: Invocation) -> None:
    ctx.launches.append(Launch(calls))


def scratch(ctx: LoweringContext, *shape: int, dtype: DType = FLOAT32) -> Buffer:
    """Space that belongs to whichever thread runs a task, for as long as the task lasts."""
    dense = Buffer.new(tuple(map(int, shape)), dtype)
    start = ctx.scratch_bytes
    ctx.scratch_bytes += round_up(dense.block.nbytes, ALIGNMENT)
    return Buffer(_SCRATCH, dense.shape, dense.strides, start // dtype.itemsize, dtype)


def task_count(ctx: LoweringContext, cycles: float) -> int:
    """How many tasks to cut work into: a few for each thread, so that a slow one can be helped out."""
    threads = ctx.compiler.threads
    if threads == 1 or cycles < _TASK_CYCLES * threads:
        return min(threads, max(1, int(cycles / _TASK_CYCLES)))
    return threads * int(np.clip(cycles / (threads * 20 * _TASK_CYCLES), 1, 4))


def split_range(total: int, parts: int, multiple: int = 1) -> tuple[Array, Array]:
    """The starts and lengths of up to `parts` nearly equal pieces, starting at multiples of `multiple`."""
    units = -(-total // multiple)
    parts = max(1, min(parts, units))
    edges = np.minimum(np.arange(parts + 1, dtype=np.int64) * units // parts * multiple, total)
    return edges[:-1], np.diff(edges)


def task_grid(*ranges: tuple[Array, Array]) -> list[Array]:
    """The starts and lengths of each split, for a task for every combination. The last varies fastest."""
    grid = np.indices([len(starts) for starts, _ in ranges]).reshape(len(ranges), -1)
    return [part[index] for pair, index in zip(ranges, grid) for part in pair]


def row_offsets(ctx: LoweringContext, buffer: Buffer) -> Buffer:
    """A table of where each row starts. The last axis runs along a row."""
    return ctx.compiler.table(offsets, buffer.shape[:-1], buffer.strides[:-1])


def filled(ctx: LoweringContext, value: float, count: int) -> Buffer:
    return ctx.compiler.table(np.full, count, np.float32(value))


def last_axis_order(ndim: int, axis: int) -> Shape:
    """The order of axes that makes `axis` the fastest-moving in memory."""
    return (*(other for other in range(ndim) if other != axis % ndim), axis % ndim)
