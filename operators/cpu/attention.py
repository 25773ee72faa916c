"""BatchMatMul and Softmax, alone or joined into attention.

Each can take in the other in front of it. A task then takes some rows of one head all the way: through the
scores, whatever scales and masks them, the softmax and the second product, in its own scratch space.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped, transpose_matrix
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights, product_call
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL, TILE_ROWS
from recaffe.operators.cpu.jit.vector import Floats, advance, load, splat, store
from recaffe.operators.cpu.launch import (
    NUMBA,
    Pointer,
    launch,
    scratch,
    scratch_rows,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.cpu.matrix import product
from recaffe.operators.cpu.records import Groups, rows_of
from recaffe.operators.cpu.softmax import softmax_call, softmax_rows
from recaffe.operators.math.matrix import BatchMatMul
from recaffe.operators.nn.softmax import Softmax
from recaffe.operators.spec import Array, Shape, Spec, as_matrix
from recaffe.operators.symbolic import gcd, greatest, offsets, select, take, typical


class _Tasks(NamedTuple):
    """Each has some rows of one matrix, or several whole matrices along the last of the batch's axes."""

    matrix: Array
    matrices: Array
    row: Array  # counted through all the matrices
    rows: Array  # of each matrix

    @property
    def all_rows(self) -> Array:
        return self.matrices * self.rows


def _split(ctx: LoweringContext, shape: Shape, depth: int, cycles_per_row: float) -> _Tasks:
    """For an output of this shape, from rows of that depth. A task's data should stay in cache."""
    (*outer, inner, height, width), threads = (1, *shape), ctx.compiler.threads
    matrices, room = math.prod(outer) * inner, CACHE_BYTES // 16
    tasks = task_count(ctx, matrices * height * cycles_per_row)
    even = threads // gcd(matrices, threads)  # cuts that leave no thread waiting
    cuts = select((tasks > 1) & (matrices < 4 * threads), even, 1)
    cuts *= -(-height * (depth + width) // (greatest(room, 8 * max(TILE_ROWS) * (depth + width)) * cuts))
    fitting = -(-inner * (height * (depth + width) + depth * round_up(width, LANES)) // room)
    runs = greatest(-(-tasks // math.prod(outer)), fitting)
    runs = select(runs > 1, round_up(runs, threads), 1)
    sample, _, first, count, row, rows = task_grid(
        split_range(math.prod(outer), math.prod(outer)),
        split_range(inner, select(cuts > 1, inner, runs)),
        split_range(height, cuts),
    )
    matrix = sample * inner + first
    return _Tasks(matrix, count, matrix * height + row, rows)


def _factors(op: BatchMatMul, a: Buffer, b: Buffer) -> tuple[Buffer, Buffer]:
    """As stacks of matrices, with one rank."""

    def turned(x: Buffer, turn: bool) -> Buffer:
        return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if turn else x

    a = a.reshaped(1, a.size) if a.ndim == 1 else turned(a, op.trans_a)
    b = b.reshaped(b.size, 1) if b.ndim == 1 else turned(b, op.trans_b)
    a, b = (x.reshaped(*[1] * (max(a.ndim, b.ndim) - x.ndim), *x.shape) for x in (a, b))
    return a, b


class _Matrices(NamedTuple):
    """One of a matrix's two steps is 1."""

    data: Floats
    step: int  # to the next matrix
    depth: int
    depth_step: int
    columns: int
    column_step: int


@Microkernel
def _pack(count: int, w: _Matrices, panels: Floats) -> None:
    for index in range(count):
        for first in range(0, w.columns, PANEL):
            source, width = (
                advance(w.data, index * w.step + first * w.column_step),
                min(PANEL, w.columns - first),
            )
            pitch = -(-width // LANES) * LANES
            if w.column_step == 1:
                for k in range(w.depth):
                    for c in range(0, width, LANES):
                        store(panels, k * pitch + c, load(source, k * w.depth_step + c, width - c))
            else:
                for k in range(w.depth if width < pitch else 0):  # stale values might be slow to multiply
                    store(panels, (k + 1) * pitch - LANES, splat(0.0))
                transpose_matrix(source, w.column_step, panels, pitch, width, w.depth)
            panels = advance(panels, w.depth * pitch)


def _packed(
    ctx: LoweringContext, b: Buffer, batch: Shape, tasks: _Tasks
) -> tuple[list[Invocation], Pointer, int]:
    """Any call that packs each task's matrices, where they then are, and how far apart."""
    depth, columns = b.shape[-2:]
    size = depth * round_up(columns, LANES)

    def starts(x: Buffer) -> tuple[Array, int]:
        stack = x.broadcast_to((*batch, *x.shape[-2:]))
        return take(offsets(batch, stack.strides[:-2]), tasks.matrix), (0, *stack.strides)[-3]

    if ctx.compiler.is_constant(b) or 4 * typical(depth) * typical(columns) > CACHE_BYTES:
        first, step = starts(Buffer.new((*b.shape[:-2], 1, size)))
        return [], Pointer(PackedWeights.pack(ctx, b, group_axes=b.ndim - 2).panels, first), step
    b, panels = b if b.runs_along(-2) else in_rows(ctx, b), scratch(ctx, tasks.matrices.max(), size)
    first, step = starts(b)
    steps = (b.strides[-2], 1) if b.runs_along(-1) else (1, b.strides[-1])
    source = _Matrices(Pointer(b, first), step, depth, steps[0], columns, steps[1])
    return [_pack(tasks.matrices, source, panels)], Pointer(panels), size


def _product_calls(op: BatchMatMul, ctx: LoweringContext, y: Buffer, tasks: _Tasks) -> list[Invocation]:
    (a, b), calls = _factors(op, *ctx.inputs), []
    if ctx.fused_producer:
        a = scratch_rows(ctx, a.shape, tasks.row, tasks.all_rows)
        calls = _calls(*ctx.fused_producer, a, tasks, ctx)
    a = in_rows(ctx, a).broadcast_to((*y.shape[:-1], a.shape[-1]))
    packing, panels, w_step = _packed(ctx, b, y.shape[:-2], tasks)
    calls += packing
    groups = Groups(
        number=tasks.matrices, x_step=(0, *a.strides)[-3], w_step=w_step, y_step=(0, *y.strides)[-3]
    )
    out = Epilogue.of(ctx, y, (), lambda x: x.reshaped(*y.shape), native=("floor", "ceiling"))
    rows, params, columns = rows_of(ctx, a, tasks.row), out.params(ctx, tasks.row), y.shape[-1]
    calls.append(
        product_call(ctx, tasks.rows, columns, rows, a.view(a.shape[-1:], (1,)), panels, params, groups)
    )
    return [*calls, *out.finish(ctx, (tasks.row, tasks.all_rows, 0, columns))]


def _calls(op: Any, own: LoweringContext, y: Buffer, tasks: _Tasks, ctx: LoweringContext) -> list[Invocation]:
    """Those that write a task's rows of y, for an operator whose scratch space is to follow `ctx`'s."""
    own.scratch_bytes = ctx.scratch_bytes
    if isinstance(op, BatchMatMul):
        calls = _product_calls(op, own, y, tasks)
    else:
        calls = _calls(*own.fused_producer, y, tasks, own) if own.fused_producer else []
        calls.append(softmax_call(own, y if calls else own.inputs[0], y, tasks.row, tasks.all_rows))
    ctx.scratch_bytes = own.scratch_bytes
    return calls


def _run(op: Any, ctx: LoweringContext, y: Buffer, depth: int) -> None:
    """`depth` is the length of the rows that the last operator reads."""
    cycles = (
        depth
        * (-(-y.shape[-1] // LANES) if isinstance(op, BatchMatMul) else 2)
        * (1 + bool(ctx.fused_producer))
    )
    launch(ctx, *_calls(op, ctx, y, _split(ctx, y.shape, depth, cycles), ctx))


def _is_on_rows(op: Any, x: Spec) -> bool:
    return isinstance(op, Softmax) and x.ndim > 2 and op.axis % x.ndim == x.ndim - 1


def _weighs_values(op: BatchMatMul, inputs: Sequence[Spec], earlier: Any, _: Sequence[Spec]) -> bool:
    a, b = inputs
    spreads = a.ndim < b.ndim or any(m == 1 and n != 1 for m, n in zip(a.shape[-3::-1], b.shape[-3::-1]))
    return _is_on_rows(earlier, a) and b.ndim > 1 and not op.trans_a and not spreads


def _weighs_scores(op: Softmax, inputs: Sequence[Spec], earlier: Any, factors: Sequence[Spec]) -> bool:
    return (
        _is_on_rows(op, inputs[0]) and isinstance(earlier, BatchMatMul) and min(x.ndim for x in factors) > 1
    )


@NUMBA.kernel("BatchMatMul", epilogue=True, fuses_producer=_weighs_values)
def batch_matmul(op: BatchMatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    (a, b), spec = _factors(op, *ctx.inputs), ctx.outputs[0]
    if math.prod(b.shape[:-2]) == 1 and not ctx.fused_producer:
        return [product(ctx, a, b.reshaped(*b.shape[-2:]))]
    shape = (*map(greatest, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    # Heads were cut from one wide tensor, and will be put side by side again.
    like = b if ctx.fused_producer else a
    order = [*(axis for axis in like.order if axis != a.ndim - 1), a.ndim - 1]
    y = ctx.output(order) if spec.ndim == a.ndim and like.runs_along(-1) else Buffer.new(shape)
    _run(op, ctx, y, a.shape[-1])
    ctx.label = "attention" if ctx.fused_producer else "gemm"
    return [y.reshaped(*spec.shape)]


@NUMBA.kernel("Softmax", fuses_producer=_weighs_scores)
def softmax(op: Softmax, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,) = ctx.inputs
    if ctx.fused_producer:
        _run(op, ctx, y := Buffer.new(x.shape), x.shape[-1])
        return [y]
    rows = reshaped(ctx, x, *x.shape[: op.axis], as_matrix(x.shape, op.axis)[1])
    y = Buffer.new(rows.shape, order=rows.order if rows.runs_along(-1) and rows.shape[-1] > 1 else None)
    softmax_rows(ctx, rows, y)
    return [y.reshaped(*x.shape)]
