"""The matrix product under every convolution and fully connected layer.

    y[row] = max(bias + residual[row] + sum over runs of x[row + run] . w, floor)

Rows and runs are tables of offsets, so the same code reads a matrix or the windows of an image,
with no im2col. The weights are packed in panels, in the order in which they are read.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, aligned_empty, round_up
from recaffe.operators.backend.expression import number
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import copy, evaluate, reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, LINE, PANEL, TILE_ROWS
from recaffe.operators.cpu.jit.vector import FLOAT, I64, Floats, Ints, Simd, TaskInt, advance, instruction
from recaffe.operators.cpu.launch import Pointer, filled, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Clamp, EpilogueParams, Groups, Rows
from recaffe.operators.spec import Array, Shape
from recaffe.operators.symbolic import greatest, least, offsets, select

# The rows of a panel that all tiles use before moving on, so that they stay in cache.
_DEPTH = CACHE_BYTES // (4 * 4 * PANEL)
# A tile of one or two rows uses up weights faster than the processor fetches them, so it asks this far ahead.
_NEAR = 512


class IndirectMatrix(NamedTuple):
    """The left operand. Each row is made of the same runs of values, measured from the row's start."""

    rows: Rows
    runs: Ints  # the start and the stop of each
    run_count: TaskInt
    pitch: int  # between the values of a run


class _Panel(NamedTuple):
    """The weights that a tile reads, and those that it prefetches, `step` apart."""

    data: Floats
    ahead: Floats
    step: int


def _emit_sums(simd: Simd, sums: list[list[Any]], x: IndirectMatrix, w: _Panel, spaced: bool) -> None:
    b, vectors = simd.builder, len(sums[0])
    sources = [_row(simd, x.rows, r) for r in range(len(sums))]
    cursor, upcoming = simd.variable(w.data), simd.variable(w.ahead)
    with simd.loop(I64(0), x.run_count) as run:
        first, stop = (simd.read(x.runs, b.add(b.shl(run, I64(1)), I64(side))) for side in (0, 1))
        with simd.loop(first, stop) as k:
            weights = [simd.load(simd.at(b.load(cursor), v * LANES)) for v in range(vectors)]
            if len(sums) > 1:
                simd.prefetch(b.load(upcoming), 2)
            for line in range(0, vectors * LANES, LINE) if len(sums) <= 2 else ():
                simd.prefetch(simd.at(b.load(cursor), line + _NEAR))
            at = b.add(first, b.mul(b.sub(k, first), x.pitch)) if spaced else k
            for source, row in zip(sources, sums):
                value = simd.splat(simd.read(source, at))
                for weight, total in zip(weights, row):
                    b.store(simd.fma(value, weight, b.load(total)), total)
            b.store(simd.at(b.load(cursor), vectors * LANES), cursor)
            b.store(simd.at(b.load(upcoming), w.step), upcoming)


def _row(simd: Simd, rows: Rows, index: int) -> Any:
    return simd.at(rows.data, simd.read(rows.offsets, index))


@contextlib.contextmanager
def _tile_of_sums(simd: Simd, rows: int, vectors: int, last: Any, out: EpilogueParams) -> Iterator[Any]:
    """Sums that stay in registers from the bias to the store. The last vector has `last` lanes."""
    b, counts = simd.builder, [None] * (vectors - 1) + [last]
    start = [simd.load(simd.at(out.bias, v * LANES), counts[v]) for v in range(vectors)]
    sums = [[simd.variable(value) for value in start] for _ in range(rows)]

    def prefetch(tensor: Rows) -> None:
        for r, line in itertools.product(range(rows), range(0, vectors * LANES, LINE)):
            simd.prefetch(simd.at(_row(simd, tensor, r), line), 2)

    adding = b.icmp_signed("!=", out.has_residual, I64(0))
    prefetch(out.y)
    with b.if_then(adding):
        prefetch(out.residual)
    yield sums
    with b.if_then(adding):
        for r, row in enumerate(sums):
            source = _row(simd, out.residual, r)
            for v, total in enumerate(row):
                b.store(b.fadd(b.load(total), simd.load(simd.at(source, v * LANES), counts[v])), total)
    floor, ceiling = out.clamp
    with b.if_then(b.fcmp_ordered("<", ceiling, FLOAT(math.inf)), likely=False):
        for total in itertools.chain(*sums):
            b.store(simd.at_most(b.load(total), simd.splat(ceiling)), total)
    for r, row in enumerate(sums):
        target = _row(simd, out.y, r)
        for v, total in enumerate(row):
            simd.store(simd.at(target, v * LANES), simd.at_least(b.load(total), simd.splat(floor)), counts[v])


def _each_tile_size(simd: Simd, rows: Any, vectors: Any) -> Iterator[tuple[int, int]]:
    """Emit a jump to the code for a tile of this size. The caller emits that code for each size in turn."""
    b = simd.builder
    done = b.append_basic_block()
    choice = b.switch(b.add(b.mul(vectors, I64(max(TILE_ROWS))), rows), done)
    for width, most in enumerate(TILE_ROWS, 1):
        for height in range(1, most + 1):
            b.position_at_end(b.append_basic_block())
            choice.add_case(I64(width * max(TILE_ROWS) + height), b.block)
            yield height, width
            b.branch(done)
    b.position_at_end(done)


@inline
def _rows_from(rows: Rows, row: int, column: int) -> Rows:
    return Rows(data=advance(rows.data, column), offsets=advance(rows.offsets, row))


@inline
def _unclamped() -> Clamp:
    infinity: Any = np.float32(np.inf)
    return Clamp(floor=-infinity, ceiling=infinity)


@functools.cache
def gemm_microkernel(spaced: bool) -> Microkernel:
    """Unless `spaced`, the values of a run lie side by side, whatever the pitch."""

    @instruction("void")
    def one_tile(
        simd: Simd, rows: Any, vectors: Any, last: Any, x: IndirectMatrix, w: _Panel, out: EpilogueParams
    ) -> None:
        for height, width in _each_tile_size(simd, rows, vectors):
            with _tile_of_sums(simd, height, width, last, out) as sums:
                _emit_sums(simd, sums, x, w, spaced)

    def product(
        rows: int, columns: int, x: IndirectMatrix, w: Floats, zeros: Floats, out: EpilogueParams,
        groups: Groups,
    ) -> None:  # fmt: skip
        runs = x.runs
        for group in range(groups.number):
            panel, (whole, part) = advance(w, group * groups.w_step), divmod(group, groups.parts)
            source = _rows_from(x.rows, 0, whole * groups.x_step + part * groups.x_part)
            for column in range(0, columns, PANEL):
                width, at = (
                    min(PANEL, columns - column),
                    whole * groups.y_step + part * groups.y_part + column,
                )
                vectors = -(-width // LANES)
                tiles, last = -(-rows // TILE_ROWS[vectors - 1]), width - (vectors - 1) * LANES
                height, taller = divmod(rows, tiles)
                # While these weights are in use, the tiles between them fetch the next ones from memory.
                step = min(LINE, -(-vectors * LANES // tiles))
                bias, y = advance(out.bias, at) if out.has_bias else zeros, _rows_from(out.y, 0, at)
                carry, has_carry, run = _rows_from(out.residual, 0, at), out.has_residual, 0
                while True:
                    first, depth = run, 0
                    while run < x.run_count and depth < _DEPTH * 3 // 4:
                        depth, run = depth + runs[2 * run + 1] - runs[2 * run], run + 1
                    following = advance(panel, depth * vectors * LANES)
                    is_last = run == x.run_count and column + PANEL >= columns
                    ahead = advance(w, (group + 1) * groups.w_step) if is_last else following
                    clamp = out.clamp if run == x.run_count else _unclamped()
                    for tile in range(tiles):
                        row = tile * height + min(tile, taller)
                        left = IndirectMatrix(
                            rows=_rows_from(source, row, 0), runs=advance(runs, 2 * first),
                            run_count=run - first, pitch=x.pitch,
                        )  # fmt: skip
                        right = _Panel(data=panel, ahead=advance(ahead, tile * depth * step), step=step)
                        ending = EpilogueParams(
                            y=_rows_from(y, row, 0), bias=bias, has_bias=True,
                            residual=_rows_from(carry, row, 0), has_residual=has_carry, clamp=clamp,
                        )  # fmt: skip
                        one_tile(height + (tile < taller), vectors, last, left, right, ending)
                    panel, bias, carry, has_carry = following, zeros, y, True
                    if run == x.run_count:
                        break

    return Microkernel(product, spaced)


@dataclass(frozen=True)
class PackedWeights:
    """A packed matrix for each group."""

    panels: Buffer
    groups: int
    depth: int
    columns: int

    @classmethod
    def pack(
        cls, ctx: LoweringContext, w: Buffer, column_axes: int = 1, group_axes: int = 1
    ) -> "PackedWeights":
        """From a view of shape (*groups, *depth, *columns).

        Constant weights are packed once, others on each run.
        """
        shape = (*w.shape[:-column_axes], math.prod(w.shape[-column_axes:]))
        groups, depth, columns = math.prod(shape[:group_axes]), math.prod(shape[group_axes:-1]), shape[-1]
        if ctx.compiler.is_constant(w):
            return cls(ctx.compiler.prepared(pack, w, (groups, depth, columns)), groups, depth, columns)
        ctx = ctx.compiler.before_loop(ctx, w)
        w, panels = reshaped(ctx, w, *shape), Buffer.new((groups, depth * round_up(columns, LANES)))
        if columns % LANES and depth:  # the spare lanes of the last panel
            evaluate(ctx, panels[:, columns // PANEL * PANEL * depth :], number(0))
        _fill_panels(lambda source, target: copy(ctx, source, target), w, panels, group_axes)
        return cls(panels, groups, depth, columns)

    @property
    def size(self) -> int:
        """Of one group's panels."""
        return self.depth * round_up(self.columns, LANES)

    @property
    def nbytes(self) -> int:
        return 4 * self.panels.size

    def cycles(self, rows: int) -> float:
        """The time of the arithmetic, at two vector operations a cycle."""
        return rows * self.panels.size / LANES / 2


def pack(w: Array, shape: Shape) -> Array:
    w = w.reshape(shape)
    panels = aligned_empty((len(w), math.prod(w.shape[1:-1]) * round_up(w.shape[-1], LANES)))
    if w.shape[-1] % LANES:
        panels.fill(0)
    _fill_panels(lambda source, target: np.copyto(target, source), w, panels)
    return panels


def _fill_panels(assign: Callable[[Any, Any], object], w: Any, panels: Any, group_axes: int = 1) -> None:
    """Works on arrays and on buffers alike. The last panel may be narrower."""
    outer, columns, last = w.shape[:-1], w.shape[-1], w.ndim - 1
    whole, depth = columns // PANEL * PANEL, math.prod(outer[group_axes:])
    if whole and depth:
        source = w[..., :whole].reshape((*outer, whole // PANEL, PANEL))
        source = source.transpose((*range(group_axes), last, *range(group_axes, last), last + 1))
        assign(source, panels[:, : whole * depth].reshape(source.shape))
    if columns > whole and depth:
        target = panels[:, whole * depth :].reshape((*outer, round_up(columns - whole, LANES)))
        assign(w[..., whole:], target[..., : columns - whole])


def run_table(shape: Shape, strides: Shape) -> Array:
    """The start and end of each contiguous run in a window of this shape, whose last axis is contiguous."""
    sizes, steps = list(shape), list(strides)
    length = sizes.pop()
    while sizes and (sizes[-1] == 1 or steps[len(sizes) - 1] == length):
        length *= sizes.pop()
    starts, lengths = split_range(length, -(-length // _DEPTH))
    return np.add.outer(offsets(sizes, steps), runs_of(starts, lengths)).reshape(-1, 2)  # type: ignore[no-any-return]


def runs_of(starts: Array, lengths: Any) -> Array:
    """A row for each run, with its start and its end."""
    return starts[:, None] + np.multiply.outer(lengths, np.arange(2))  # type: ignore[no-any-return]


def product_call(
    ctx: LoweringContext, rows: Any, columns: Any, x: Rows, window: Buffer, panels: Pointer,
    out: EpilogueParams, groups: Groups,
) -> Invocation:  # fmt: skip
    """`window` is what one row reads for one group."""
    runs = ctx.compiler.table(run_table, window.shape, window.strides)
    left = IndirectMatrix(rows=x, runs=runs, run_count=runs.shape[0], pitch=1)
    return gemm_microkernel(False)(rows, columns, left, panels, filled(ctx, 0, PANEL), out, groups)


def multiply(
    ctx: LoweringContext, x: Rows, window: Buffer, w: PackedWeights, out: Epilogue, tasks: Sequence[Any]
) -> list[Invocation]:
    """The calls for `tasks`: first rows, row counts, first columns and column counts.

    Groups lie side by side, in x and in y.
    """
    row, count, column, width = tasks
    groups = Groups(number=w.groups, x_step=window.shape[-1], w_step=w.size, y_step=w.columns)
    panels, params = Pointer(w.panels, column * w.depth), out.params(ctx, row, column)
    product = product_call(ctx, count, width, x, window, panels, params, groups)
    return [product, *out.finish(ctx, (row, count, column, width * w.groups))]


def sum_over_rows(
    ctx: LoweringContext,
    rows: int,
    columns: Any,
    x: IndirectMatrix,
    panels: Buffer,
    y: Pointer,
    groups: Groups,
) -> Invocation:
    """A call for a product whose sums run down the columns of x, as those of a filter's gradient do."""
    zeros = filled(ctx, 0, PANEL)
    sums = Rows(data=y, offsets=ctx.compiler.table(offsets, (rows,), y.buffer.shape[-1:]))
    unclamped = Clamp(floor=-np.inf, ceiling=np.inf)
    out = EpilogueParams(
        y=sums, bias=zeros, has_bias=False, residual=sums, has_residual=False, clamp=unclamped
    )
    return gemm_microkernel(True)(
        rows=rows, columns=columns, x=x, w=panels, zeros=zeros, out=out, groups=groups
    )


def split_product(
    ctx: LoweringContext, rows: int, row_bytes: float, w: PackedWeights, has_tail: bool = False
) -> list[Array]:
    """Tasks for a product whose input takes `row_bytes` for each row.

    With `has_tail`, a task's output is one block of columns, and is still in cache when the task ends.
    """
    threads, panels, tile = (
        ctx.compiler.threads,
        -(-w.columns // PANEL),
        TILE_ROWS[least(-(-w.columns // LANES), len(TILE_ROWS)) - 1],
    )
    tasks = task_count(ctx, greatest(w.cycles(rows), w.nbytes / 16))
    # Each panel passes over a block of rows, which should stay in cache, as should the rows it writes.
    blocks = math.ceil(
        rows / greatest(8 * tile, CACHE_BYTES / 2 / (row_bytes + has_tail * 2 * w.groups * w.columns))
    )
    by_rows = greatest(blocks, least(tasks, greatest(threads, rows // (8 * tile))))
    by_rows = select(by_rows > 1, round_up(by_rows, threads), 1)
    # Threads share out whichever is larger, so that only the smaller is read by all.
    by_columns = (w.nbytes > rows * row_bytes) & (panels >= least(tasks, threads))
    # But rows are best left with the core that wrote them, if its cache can hold the weights as well.
    by_columns &= (w.nbytes > CACHE_BYTES * 3 // 2) | (rows < 2 * tile * threads)
    by_columns &= w.groups == 1 or not has_tail
    parts = select(tasks <= panels, tasks, greatest(1, panels // threads * threads))
    uneven = (panels % threads != 0) & (panels < 4 * threads) & (rows >= 2 * tile)
    parts, blocks = select(uneven, panels, parts), select(uneven, round_up(blocks, threads), blocks)
    column, width, row, count = task_grid(
        split_range(w.columns, select(by_columns, parts, 1), PANEL),
        split_range(rows, select(by_columns, blocks, by_rows), tile),
    )
    return [row, count, column, width]
