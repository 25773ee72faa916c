"""The matrix product under every convolution and fully connected layer.

    y[row] = max(bias + residual[row] + sum over runs of x[row + run] . w, floor)

Rows and runs are tables of offsets, so the same code reads a matrix or the windows of an image,
with no im2col. The weights are packed in panels, in the order in which they are read.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from recaffe.operators.activations import Clip, ReluN
from recaffe.operators.buffer import Buffer, aligned_empty, offsets, round_up
from recaffe.operators.cpu.elementwise import apply, copy, in_rows, reshaped
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL, TILE_ROWS
from recaffe.operators.cpu.jit.vector import I64, Floats, Ints, Simd, advance, instruction
from recaffe.operators.cpu.launch import (
    Pointer,
    filled,
    row_offsets,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.kernel import Site
from recaffe.operators.spec import FLOAT32, Array, Shape

# The rows of a panel that all tiles use before moving on, so that they stay in cache.
_DEPTH = CACHE_BYTES // (4 * 4 * PANEL)
_LINE = 16  # floats in a cache line


def _emit_tile(simd: Simd, rows: int, vectors: int, pitch: Any, *arguments: Any) -> None:
    """One tile of outputs, whose sums stay in registers from the bias to the store."""
    x, x_rows, runs, run_count, w, ahead, step, bias, y, y_rows, *ending = arguments
    residual, residual_rows, has_residual, floor, ceiling, last = ending
    b, columns = simd.builder, range(vectors)
    counts = [None] * (vectors - 1) + [last]
    start = [simd.load(simd.at(bias, v * LANES), counts[v]) for v in columns]
    sums = [[cgutils.alloca_once_value(b, value) for value in start] for _ in range(rows)]
    sources = [simd.at(x, simd.read(x_rows, r)) for r in range(rows)]

    def fetch(tensor: Any, table: Any) -> None:
        for r, line in itertools.product(range(rows), range(0, vectors * LANES, _LINE)):
            simd.prefetch(simd.at(simd.at(tensor, simd.read(table, r)), line), 2)

    adding = b.icmp_signed("!=", has_residual, I64(0))
    fetch(y, y_rows)
    with b.if_then(adding):
        fetch(residual, residual_rows)
    cursor, upcoming = cgutils.alloca_once_value(b, w), cgutils.alloca_once_value(b, ahead)
    with cgutils.for_range(b, run_count) as run:
        first, stop = (simd.read(runs, b.add(b.shl(run.index, I64(1)), I64(side))) for side in (0, 1))
        with cgutils.for_range(b, stop, first) as k:
            weights = [simd.load(simd.at(b.load(cursor), v * LANES)) for v in columns]
            simd.prefetch(b.load(upcoming), 2)
            at = k.index if pitch is None else b.add(first, b.mul(b.sub(k.index, first), pitch))
            for source, row in zip(sources, sums):
                value = simd.splat(simd.read(source, at))
                for weight, total in zip(weights, row):
                    b.store(simd.fma(value, weight, b.load(total)), total)
            b.store(simd.at(b.load(cursor), vectors * LANES), cursor)
            b.store(simd.at(b.load(upcoming), step), upcoming)
    with b.if_then(adding):
        for r, row in enumerate(sums):
            source = simd.at(residual, simd.read(residual_rows, r))
            for v, total in enumerate(row):
                b.store(b.fadd(b.load(total), simd.load(simd.at(source, v * LANES), counts[v])), total)
    with b.if_then(b.fcmp_ordered("<", ceiling, ceiling.type(math.inf)), likely=False):
        for total in itertools.chain(*sums):
            b.store(simd.at_most(b.load(total), simd.splat(ceiling)), total)
    for r, row in enumerate(sums):
        target = simd.at(y, simd.read(y_rows, r))
        for v, total in enumerate(row):
            simd.store(simd.at(target, v * LANES), simd.at_least(b.load(total), simd.splat(floor)), counts[v])


def _emit_tiles(simd: Simd, spaced: bool, rows: Any, vectors: Any, pitch: Any, *arguments: Any) -> None:
    """Jump to the code for a tile of this size."""
    b = simd.builder
    done = b.append_basic_block()
    choice = b.switch(b.add(b.mul(vectors, I64(max(TILE_ROWS))), rows), done)
    for width, most in enumerate(TILE_ROWS, 1):
        for height in range(1, most + 1):
            b.position_at_end(b.append_basic_block())
            choice.add_case(I64(width * max(TILE_ROWS) + height), b.block)
            _emit_tile(simd, height, width, pitch if spaced else None, *arguments)
            b.branch(done)
    b.position_at_end(done)


@functools.cache
def gemm_microkernel(spaced: bool) -> Microkernel:
    """If `spaced`, the values of a run lie `pitch` apart, and otherwise side by side."""

    @instruction(types.void)
    def one_tile(simd: Simd, *arguments: Any) -> None:
        _emit_tiles(simd, spaced, *arguments)

    def product(
        count: int, columns: int, x: Floats, x_rows: Ints, runs: Ints, run_count: int, pitch: int,
        w: Floats, zeros: Floats, bias: Floats, has_bias: bool,
        y: Floats, y_rows: Ints, residual: Floats, residual_rows: Ints, has_residual: bool,
        floor: float, ceiling: float, groups: int, x_step: int, w_step: int, y_step: int,
    ) -> None:  # fmt: skip
        for group in range(groups):
            panel, source = advance(w, group * w_step), advance(x, group * x_step)
            for column in range(0, columns, PANEL):
                width, at = min(PANEL, columns - column), group * y_step + column
                vectors = -(-width // LANES)
                tiles = -(-count // TILE_ROWS[vectors - 1])
                height, taller = divmod(count, tiles)
                # While these weights are in use, the tiles between them fetch the next ones from memory.
                step = min(_LINE, -(-vectors * LANES // tiles))
                start, target = advance(bias, at) if has_bias else zeros, advance(y, at)
                carry, carry_rows, has_carry = advance(residual, at), residual_rows, has_residual
                run = 0
                while True:
                    first, depth = run, 0
                    while run < run_count and depth < _DEPTH * 3 // 4:
                        depth, run = depth + runs[2 * run + 1] - runs[2 * run], run + 1
                    following = advance(panel, depth * vectors * LANES)
                    least = floor if run == run_count else np.float32(-np.inf)
                    most = ceiling if run == run_count else np.float32(np.inf)
                    for tile in range(tiles):
                        row = tile * height + min(tile, taller)
                        one_tile(
                            height + (tile < taller), vectors, pitch, source,
                            advance(x_rows, row), advance(runs, 2 * first),
                            run - first, panel, advance(following, tile * depth * step), step, start,
                            target, advance(y_rows, row), carry, advance(carry_rows, row), has_carry, least,
                            most, width - (vectors - 1) * LANES,
                        )  # fmt: skip
                    panel, start, carry, carry_rows, has_carry = following, zeros, target, y_rows, True
                    if run == run_count:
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
    def pack(cls, site: Site, w: Buffer, column_axes: int = 1) -> "PackedWeights":
        """From a view of shape (groups, *depth, *columns).

        Steady weights are packed once, others on each run.
        """
        shape = (*w.shape[:-column_axes], math.prod(w.shape[-column_axes:]))
        groups, depth, columns = shape[0], math.prod(shape[1:-1]), shape[-1]
        if site.plan.is_steady(w):
            return cls(site.plan.prepared(pack, w, shape), groups, depth, columns)
        w, panels = reshaped(site, w, *shape), Buffer.new((groups, depth * round_up(columns, LANES)))
        if columns % LANES and depth:  # the spare lanes of the last panel
            apply(site, "Copy", panels[:, columns // PANEL * PANEL * depth :], filled(site, 0, 1).reshaped())
        _fill_panels(lambda source, target: copy(site, source, target), w, panels)
        return cls(panels, groups, depth, columns)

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


def _fill_panels(assign: Callable[[Any, Any], object], w: Any, panels: Any) -> None:
    """Works on arrays and on buffers alike. The last panel may be narrower."""
    groups, *inner, columns = w.shape
    whole, depth = columns // PANEL * PANEL, math.prod(inner)
    if whole and depth:
        source = w[..., :whole].reshape((groups, *inner, whole // PANEL, PANEL))
        source = source.transpose((0, w.ndim - 1, *range(1, w.ndim - 1), w.ndim))
        assign(source, panels[:, : whole * depth].reshape(source.shape))
    if columns > whole and depth:
        target = panels[:, whole * depth :].reshape((groups, *inner, round_up(columns - whole, LANES)))
        assign(w[..., whole:], target[..., : columns - whole])


@dataclass(frozen=True)
class Epilogue:
    """Where sums go, and what happens to them on the way. y and residual have a row for each row of sums."""

    y: Buffer
    bias: Buffer | None = None
    residual: Buffer | None = None
    floor: float = -np.inf
    ceiling: float = np.inf  # a method that cannot apply it as it goes calls `cap`

    @classmethod
    def of(
        cls, site: Site, y: Buffer, bias: Sequence[Buffer], view: Callable[[Buffer], Buffer]
    ) -> "Epilogue":
        """With the parts that were fused after the operator. `view` arranges a tensor as y is."""
        vector = in_rows(site, reshaped(site, bias[0], bias[0].size)) if bias else None
        return cls(y, vector, in_rows(site, view(site.added)) if site.added else None, *_bounds(site))

    def cap(self, site: Site) -> None:
        """Apply the ceiling in a pass of its own."""
        if self.ceiling < np.inf:
            apply(site, "Min", self.y, self.y, filled(site, self.ceiling, 1).reshaped())

    def arguments(self, site: Site, row: Any, column: Any) -> list[Any]:
        """bias, has_bias, y, y_rows, residual, residual_rows, has_residual and floor, for a microkernel."""
        residual = self.residual or self.y
        ends = [
            part
            for b in (self.y, residual)
            for part in (Pointer(b, column), Pointer(row_offsets(site, b), row))
        ]
        return [Pointer(self.bias or self.y, column), bool(self.bias), *ends, bool(self.residual), self.floor]


def _bounds(site: Site) -> tuple[float, float]:
    last = site.after[-1].op if site.after else None
    if isinstance(last, Clip):
        low, high = last.bounds(FLOAT32)
        return min(low, high), high  # where they cross, the upper one wins
    return (0.0, last.n) if isinstance(last, ReluN) else (site.floor(site.after), np.inf)


def run_table(shape: Shape, strides: Shape) -> Array:
    """The start and end of each contiguous run in a window of this shape, whose last axis is contiguous."""
    sizes, steps = list(shape), list(strides)
    length = sizes.pop()
    while sizes and (sizes[-1] == 1 or steps[len(sizes) - 1] == length):
        length *= sizes.pop()
    starts, lengths = split_range(length, -(-length // _DEPTH))
    starts = np.add.outer(offsets(sizes, steps), starts)
    return np.stack([starts, starts + lengths], -1).reshape(-1, 2)


def multiply(
    site: Site, x: Pointer, x_rows: Pointer, window: Buffer, w: PackedWeights, out: Epilogue, tasks: Sequence[Any],
    steps: tuple[int, int] | None = None, local: bool = False,
) -> Invocation:  # fmt: skip
    """A call for `tasks`: first rows, row counts, first columns and column counts.

    `window` is what one row reads for one group. `steps` is how far apart groups lie in x and in y, by
    default side by side. With `local`, y holds only the task's own columns.
    """
    row, count, column, width = tasks
    runs = site.plan.table(run_table, window.shape, window.strides)
    x_step, y_step = steps or (window.shape[-1], w.columns)
    read = x, x_rows, runs, runs.shape[0], 1, Pointer(w.panels, column * w.depth), filled(site, 0, PANEL)
    groups = w.groups, x_step, w.panels.size // w.groups, y_step
    return gemm_microkernel(False)(
        count, width, *read, *out.arguments(site, row, 0 if local else column), out.ceiling, *groups
    )


def sum_over_rows(
    site: Site, count: int, columns: Any, x: Sequence[Any], panels: Buffer, y: Pointer, groups: int,
    steps: Sequence[Any],
) -> Invocation:  # fmt: skip
    """A call for a product whose sums run down the columns of x, as those of a filter's gradient do.

    `x` is the microkernel's arguments from x to pitch. `steps` is how far apart groups lie in x, panels and y.
    """
    zeros, rows = filled(site, 0, PANEL), site.plan.table(offsets, (count,), y.buffer.shape[-1:])
    write = zeros, False, y, rows, y, rows, False, -np.inf, np.inf
    return gemm_microkernel(True)(count, columns, *x, panels, zeros, *write, groups, *steps)


def split_product(site: Site, rows: int, row_bytes: float, w: PackedWeights) -> list[Array]:
    """Tasks for a product whose input takes `row_bytes` for each row."""
    threads, panels, tile = (
        site.plan.threads,
        -(-w.columns // PANEL),
        TILE_ROWS[min(-(-w.columns // LANES), len(TILE_ROWS)) - 1],
    )
    tasks = task_count(site, max(w.cycles(rows), w.nbytes / 16))
    # Each panel passes over a block of rows, which should stay in cache, as should the rows it writes.
    blocks = math.ceil(rows / max(8 * tile, CACHE_BYTES / 2 / row_bytes))
    # Threads share out whichever is larger, so that only the smaller is read by all.
    if w.nbytes > rows * row_bytes and panels >= min(tasks, threads):
        parts = max(n for n in range(1, min(tasks, panels) + 1) if n == 1 or n % threads == 0 or n == tasks)
        if panels % threads and panels < 4 * threads and rows >= 2 * tile:
            parts, blocks = panels, round_up(blocks, threads)
        column, width, row, count = task_grid(
            split_range(w.columns, parts, PANEL), split_range(rows, blocks, tile)
        )
        return [row, count, column, width]
    blocks = max(blocks, min(tasks, max(threads, rows // (8 * tile))))
    return task_grid(
        split_range(rows, round_up(blocks, threads) if blocks > 1 else 1, tile), split_range(w.columns, 1)
    )
