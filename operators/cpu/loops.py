"""Expressions as calls of generated loops, which a task can make alone or between its other calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import TRANSCENDENTAL, Expression, ordered
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.jit.compiler import Invocation
from recaffe.operators.cpu.jit.generated import Access, Formula, Instruction, generated_loop
from recaffe.operators.cpu.jit.vector import OUTSIDE
from recaffe.operators.cpu.launch import Pointer, row_offsets, scratch
from recaffe.operators.spec import INT64, Array
from recaffe.operators.symbolic import greatest, offsets, select, take


@dataclass(frozen=True, eq=False)
class Loop:
    """A formula and its buffers. Those all have one shape, whose last axis runs along a row."""

    formula: Formula
    targets: Sequence[Buffer]
    tensors: Sequence[Buffer]
    numbers: Sequence[Any]

    @classmethod
    def of(cls, targets: Sequence[Buffer], values: Sequence[Expression]) -> "Loop":
        index = {x: k for k, x in enumerate(ordered(values))}
        steps = (Instruction(x.name, x.dtype, tuple(index[each] for each in x.operands)) for x in index)
        tensors = [x.source.broadcast_to(targets[0].shape) for x in index if x.name == "tensor"]
        numbers = [x.source for x in index if x.name == "number"]
        return cls(Formula(tuple(steps), tuple(index[y] for y in values)), targets, tensors, numbers)

    def viewed(self, view: Callable[[Buffer], Buffer]) -> "Loop":
        return replace(self, targets=list(map(view, self.targets)), tensors=list(map(view, self.tensors)))

    def into(self, target: Buffer) -> "Loop":
        return replace(self, targets=[target])

    @property
    def cycles(self) -> int:
        """For each vector."""
        costs = (16 if each.name in TRANSCENDENTAL else 1 for each in self.formula.instructions)
        return 2 * (len(self.targets) + len(self.tensors)) + sum(costs) - len(self.numbers)

    @property
    def reads_rows(self) -> bool:
        """Whether it can load whole vectors, and need not gather any value by value."""
        return Access.STRIDED not in map(_access, self.tensors)

    def call(self, ctx: LoweringContext, tasks: Sequence[Any], order: Array | None = None) -> Invocation:
        """For `tasks`: first rows, row counts, first columns and column counts.

        With `order`, those rows are places in it, and it holds the real ones, or -1 for none.
        """
        row, count, column, width = tasks
        accesses, full = tuple(map(_access, self.tensors)), self.targets[0].shape[-1]
        buffers = [*((y, Access.CONTIGUOUS) for y in self.targets), *zip(self.tensors, accesses)]
        if order is None and all(access is Access.UNIFORM or x.is_dense for x, access in buffers):
            count, width = select(width == full, 1, count), select(width == full, count * full, width)
        words = [count, width]
        for x, access in buffers:
            if access is Access.UNIFORM:
                words += [x, ctx.compiler.table(offsets, (), ()), 0]
            else:
                table = row_offsets(ctx, x) if order is None else _reordered(x, order)
                words += [Pointer(x, column * x.strides[-1]), Pointer(table, row), x.strides[-1]]
        spare = [] if order is None else [scratch(ctx, full, dtype=INT64)]
        loop = generated_loop(self.formula, accesses, order is not None)
        return Invocation(loop, [*words, *self.numbers, *spare])


def _access(x: Buffer) -> Access:
    if not any(stride and size > 1 for size, stride in zip(x.shape, x.strides)):
        return Access.UNIFORM
    return Access.CONTIGUOUS if x.runs_along(-1) else Access.STRIDED if x.strides[-1] else Access.PER_ROW


def _reordered(x: Buffer, order: Array) -> Buffer:
    starts = take(offsets(x.shape[:-1], x.strides[:-1]), greatest(order, 0))
    return Buffer.holding(np.where(order < 0, OUTSIDE, starts))
