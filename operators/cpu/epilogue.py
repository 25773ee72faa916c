"""What happens to a layer's sums on their way out.

Its microkernel adds a bias and a residual, and clamps, while they are in registers. Whatever else was fused
after the layer is a generated loop, which each task runs over its own output while that is in cache.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import Expression, ordered, rewritten, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped, vectorizable
from recaffe.operators.cpu.jit.compiler import Invocation
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES
from recaffe.operators.cpu.launch import Pointer, task_count
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.cpu.records import Clamp, EpilogueParams, rows_of
from recaffe.operators.spec import FLOAT32, Array

_PARTS = ("bias", "residual", "floor", "ceiling")  # in the order in which a microkernel applies them


@dataclass(frozen=True, eq=False)
class Epilogue:
    """y, the residual and the tail's buffers all have the sums' rows."""

    y: Buffer
    bias: Buffer | None = None
    residual: Buffer | None = None
    floor: float = -np.inf
    ceiling: float = np.inf
    tail: Loop | None = None

    @classmethod
    def of(
        cls, ctx: LoweringContext, y: Buffer, bias: Sequence[Buffer], view: Callable[[Buffer], Buffer],
        native: Container[str] = _PARTS,
    ) -> "Epilogue":  # fmt: skip
        """`view` arranges a tensor as y is, and `native` has the parts that the microkernel can do."""
        parts: dict[str, Any] = {"bias": in_rows(ctx, reshaped(ctx, bias[0], bias[0].size))} if bias else {}
        if ctx.epilogue is None:
            return cls(y, **parts)
        unwritten = Buffer.new(ctx.outputs[0].shape)

        def arranged(x: Buffer) -> Buffer:
            return (
                y if x.block is unwritten.block else vectorizable(ctx, view(x.broadcast_to(unwritten.shape)))
            )

        done = sums = tensor(unwritten)
        result, stage = ctx.epilogue(sums), len(parts)
        for step, other in _leading_steps(sums, result):
            offers = _as_parts(step, arranged(other.source) if other.name == "tensor" else other.source)
            name = next((name for name in _PARTS[stage:] if name in offers and name in native), None)
            if name is None:
                break
            parts[name], done, stage = offers[name], step, _PARTS.index(name) + 1
        if done is result:
            return cls(y, **parts)
        tail = Loop.of([unwritten], rewritten([result], lambda x: sums if x is done else x))
        return cls(y, **parts, tail=tail.viewed(arranged))

    def viewed(self, view: Callable[[Buffer], Buffer]) -> "Epilogue":
        """For another arrangement of the rows, or for some of them."""
        residual, tail = self.residual and view(self.residual), self.tail and self.tail.viewed(view)
        return replace(self, y=view(self.y), residual=residual, tail=tail)

    @property
    def clamp(self) -> Clamp:
        return Clamp(floor=self.floor, ceiling=self.ceiling)

    def params(self, ctx: LoweringContext, row: Any, column: Any = 0) -> EpilogueParams:
        """For tasks that start at this row and column."""
        y = rows_of(ctx, self.y, row, column)
        return EpilogueParams(
            y=y,
            bias=Pointer(self.bias or self.y, column),
            has_bias=bool(self.bias),
            residual=rows_of(ctx, self.residual, row, column) if self.residual else y,
            has_residual=bool(self.residual),
            clamp=self.clamp,
        )

    def task_count(self, ctx: LoweringContext, cycles: float) -> int:
        """With a tail, there are enough that each one's output stays in cache."""
        if not self.tail:
            return task_count(ctx, cycles)
        tasks = task_count(ctx, cycles + self.y.size * self.tail.cycles / LANES)
        return tasks * -(-3 * self.y.spec.nbytes // (CACHE_BYTES * tasks))

    def finish(
        self, ctx: LoweringContext, tasks: Sequence[Any], order: Array | None = None
    ) -> list[Invocation]:
        """The tail's call, if there is one. See `Loop.call`."""
        return [self.tail.call(ctx, tasks, order)] if self.tail else []


def _leading_steps(sums: Expression, result: Expression) -> Iterator[tuple[Expression, Expression]]:
    """Each with its other operand, for as long as that is at hand and nothing else reads what went before."""
    readers = defaultdict(list)
    for x in ordered([result]):
        for operand in x.operands:
            readers[operand].append(x)
    while len(readers[sums]) == 1 and len((step := readers[sums][0]).operands) == 2:
        other = step.operands[step.operands[0] is sums]
        if other.operands or other.dtype != FLOAT32:
            return
        yield step, other
        sums = step


def _as_parts(step: Expression, other: Any) -> dict[str, Any]:
    """The parts of an epilogue that could do this step, and their values."""
    if not isinstance(other, Buffer):
        return {
            name: other for name, does in (("floor", "maximum"), ("ceiling", "minimum")) if does == step.name
        }
    if step.name != "add" or not other.runs_along(-1):
        return {}
    varies = any(stride and size > 1 for size, stride in zip(other.shape[:-1], other.strides))
    return {"residual": other} | ({} if varies else {"bias": other[(0,) * (other.ndim - 1)]})
