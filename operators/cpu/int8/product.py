"""The int8 matrix product, under convolutions and fully connected layers.

A 32-bit lane holds four bytes where the processor can multiply those, and otherwise two int16. Bytes have no
room to be centred, so with c taken off the weights,

    sum (x - zx)(w - zw) = sum x (w - c) + (c - zw) sum x - zx sum (w - zw)

The last term joins the bias. The middle one is a pass over the rows, unless the weights fit with c = zw.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.gemm import PackedWeights, split_product
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.staging import Windows
from recaffe.operators.cpu.int8.vector import (
    BYTES,
    I8,
    I16,
    Raw,
    add_byte_products,
    add_pair_products,
    advance_bytes,
    cases,
    cast,
    even_step,
    rolled_loop,
)
from recaffe.operators.cpu.int8.weights import INT16, Filters, padded_bias, uncentred
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import (
    BYTE_PRODUCTS,
    CACHE_BYTES,
    LANES,
    PANEL,
    SATURATING_ROWS,
    TILE_ROWS,
)
from recaffe.operators.cpu.jit.vector import I32, I64, Int32s, Ints, Simd, advance, instruction
from recaffe.operators.cpu.launch import Pointer, launch, scratch
from recaffe.operators.cpu.records import Groups
from recaffe.operators.layout import Window
from recaffe.operators.quantized import UINT8
from recaffe.operators.spec import INT32, Array, DType, Shape
from recaffe.operators.symbolic import least, take

TALLEST = max(TILE_ROWS)
_BLOCK = 96  # the most rows that all panels pass over before the next rows


class Operand(NamedTuple):
    """Each row is the same runs of `words` lanes, measured from the row's start. Offsets count values."""

    data: Raw
    rows: Ints
    runs: Ints
    run_count: int
    words: int


class Panel(NamedTuple):
    """The weights that a tile reads, and those that it prefetches, `step` apart."""

    data: Int32s
    ahead: Int32s
    step: int


class _Repeats(NamedTuple):
    """For each panel, the lanes of a row that it reads again: see `weights.Filters`."""

    counts: Ints
    offsets: Ints
    most: int  # the room that a panel has for them
    group_step: int  # in panels


class _Terms(NamedTuple):
    """What is added to the products: a bias for each column, and each row's sum times a factor."""

    bias: Int32s
    factor: int
    ones: Int32s  # a run with a byte of 1 for each value
    rows: Int32s  # scratch space


class _Tiling(NamedTuple):
    """Rows cut into a `number` of tiles, of which some are `taller` by one."""

    number: int
    height: int
    taller: int
    vectors: int
    panel_size: int
    step: int  # of the prefetches by which the tiles between them fetch the next panel
    fetched: int  # by each


@inline
def tiling(rows: int, columns: int, depth: int, heights: Shape) -> _Tiling:
    vectors = (columns + LANES - 1) // LANES
    number = (rows - 1) // heights[vectors - 1] + 1
    step = min(16, (vectors * LANES - 1) // number + 1)  # at most a cache line
    return _Tiling(
        number, rows // number, rows % number, vectors, depth * vectors * LANES, step, depth * step
    )


@inline
def tile_of(tiles: _Tiling, index: int, x: Operand, w: Int32s) -> tuple[int, int, Operand, Panel]:
    """Its first row, height and operands."""
    row = index * tiles.height + min(index, tiles.taller)
    left = Operand(x.data, advance(x.rows, row), x.runs, x.run_count, x.words)
    right = Panel(w, advance(w, tiles.panel_size + index * tiles.fetched), tiles.step)
    return row, tiles.height + (index < tiles.taller), left, right


def tile_sizes(simd: Simd, rows: Any, vectors: Any, heights: Shape) -> Iterator[tuple[int, int]]:
    """`cases` for each height and width."""
    b = simd.builder
    sizes = {v * TALLEST + r: (r, v) for v, most in enumerate(heights, 1) for r in range(1, most + 1)}
    return map(sizes.__getitem__, cases(simd, b.add(b.mul(vectors, I64(TALLEST)), rows), sizes))


def emit_tile(
    simd: Simd,
    dtype: DType,
    start: list[list[Any]],
    x: Operand,
    w: Panel,
    out: Any,
    repeats: _Repeats | None = None,
) -> None:
    """Add the products of a tile to `start`, and store those in rows that are PANEL apart."""
    b, vectors, per_lane = simd.builder, len(start[0]), 4 // dtype.itemsize
    element, add_products = (I8, add_byte_products) if dtype == UINT8 else (I16, add_pair_products)
    sums = [list(map(simd.variable, row)) for row in start]
    rows = [simd.at(cast(simd, x.data, element), simd.read(x.rows, r)) for r in range(len(sums))]
    cursor, upcoming = simd.variable(w.data), simd.variable(w.ahead)

    def add_lane(at: Any) -> None:
        weights = [simd.load(simd.at(b.load(cursor), v * LANES)) for v in range(vectors)]
        for source, row in zip(rows, sums):
            value = simd.splat(b.load(cast(simd, simd.at(source, at), I32), align=1))
            for weight, total in zip(weights, row):
                b.store(add_products(simd, b.load(total), value, weight), total)
        b.store(simd.at(b.load(cursor), vectors * LANES), cursor)

    with simd.loop(I64(0), x.run_count) as run:
        first = simd.read(x.runs, run)
        with simd.loop(first, b.add(first, b.mul(x.words, I64(per_lane))), per_lane) as at:
            add_lane(at)
            simd.prefetch(b.load(upcoming), 2)
            b.store(simd.at(b.load(upcoming), w.step), upcoming)
    if repeats:
        with simd.loop(I64(0), b.load(repeats.counts)) as index:
            add_lane(simd.read(repeats.offsets, index))
    for r, row in enumerate(sums):
        for v, total in enumerate(row):
            simd.store(simd.at(out, r * PANEL + v * LANES), b.load(total))


@instruction("void")
def _sum_rows(simd: Simd, count: Any, x: Operand, terms: _Terms) -> None:
    if not BYTE_PRODUCTS:
        return
    b = simd.builder
    with simd.loop(I64(0), count) as row:
        total = simd.variable(simd.splat(I32(0)))
        start = simd.at(cast(simd, x.data, I8), simd.read(x.rows, row))
        with rolled_loop(simd, x.run_count) as run, rolled_loop(simd, x.words, LANES) as k:
            words = simd.at(cast(simd, simd.at(start, simd.read(x.runs, run)), I32), k)
            values, ones = simd.load(words, b.sub(x.words, k)), simd.load(simd.at(terms.ones, k))
            b.store(add_byte_products(simd, b.load(total), values, ones), total)
        whole = simd.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, b.load(total))
        b.store(b.mul(whole, b.trunc(terms.factor, I32)), simd.at(terms.rows, row))


@functools.cache
def product_microkernel(dtype: DType) -> Microkernel:
    """For rows of uint8 or of int16."""
    saturates = dtype == UINT8 and not BYTE_PRODUCTS
    heights = SATURATING_ROWS if saturates else TILE_ROWS

    @instruction("void")
    def one_tile(
        simd: Simd,
        rows: Any,
        vectors: Any,
        x: Operand,
        w: Panel,
        repeats: _Repeats,
        bias: Any,
        terms: Any,
        out: Any,
    ) -> None:
        for height, width in tile_sizes(simd, rows, vectors, heights):
            start = [[simd.load(simd.at(bias, v * LANES)) for v in range(width)]] * height
            if BYTE_PRODUCTS:
                own = (simd.splat(simd.read(terms, r)) for r in range(height))
                start = [[simd.builder.add(term, vector) for vector in start[0]] for term in own]
            emit_tile(simd, dtype, start, x, w, out, repeats if saturates else None)

    def multiply(
        count: int, columns: int, x: Operand, w: Int32s, repeats: _Repeats, groups: Groups, terms: _Terms,
        out: Output, sums: Int32s,
    ) -> None:  # fmt: skip
        depth, block = x.run_count * x.words + repeats.most, even_step(count, _BLOCK)
        for row in range(block):
            terms.rows[row] = 0
        for top in range(0, count, block):
            rows = min(block, count - top)
            for group in range(groups.number):
                data = advance_bytes(x.data, group * groups.x_step)
                part = Operand(data, advance(x.rows, top), x.runs, x.run_count, x.words)
                if terms.factor:
                    _sum_rows(rows, part, terms)
                for column in range(0, columns, PANEL):
                    width, at = min(PANEL, columns - column), group * groups.y_step + column
                    tiles = tiling(rows, width, depth, heights)
                    panel = advance(w, group * groups.w_step + column * depth)
                    k, bias = group * repeats.group_step + column // PANEL, advance(terms.bias, at)
                    again = _Repeats(
                        advance(repeats.counts, k), advance(repeats.offsets, k * repeats.most), 0, 0
                    )
                    for index in range(tiles.number):
                        row, height, left, right = tile_of(tiles, index, part, panel)
                        one_tile(
                            height, tiles.vectors, left, right, again, bias, advance(terms.rows, row), sums
                        )
                        store_rows(sums, PANEL, height, width, out, top + row, at)

    return Microkernel(multiply, dtype)


def _ones(length: int) -> Array:
    return (np.arange(round_up(length, BYTES)) < length).astype(UINT8).view(INT32)


def _repeats(w: Filters, runs: Array, column: Array) -> _Repeats:
    lanes, panel = w.repeated.reshape(w.groups * w.repeated.shape[1], w.repeated.shape[2]), column // PANEL
    run, word = np.divmod(np.append(lanes.clip(0), 0), w.words)
    return _Repeats(
        counts=Pointer(Buffer.holding((lanes >= 0).sum(1, np.int64)), panel),
        offsets=Pointer(Buffer.holding(take(runs, run) + 4 * word), panel * lanes.shape[1]),
        most=lanes.shape[1],
        group_step=w.repeated.shape[1],
    )


def convolve(
    ctx: LoweringContext, x: Buffer, window: Window, filters: Buffer, bias: Array, out: Epilogue
) -> None:
    """`filters` is (groups, *kernel, channels, outputs). With no taps, it gives the bias."""
    w = Filters.prepare(ctx, filters, window.dilation[-1] == 1)
    bias = bias if w.dtype == INT16 else uncentred(ctx, bias, x, filters)
    source = Windows(x, window, w.dtype, overreads=w.length % 4 > 0)
    runs = source.taps(window.kernel if w.runs == window.taps else (*window.kernel[:-1], 1))
    depth = w.runs * w.words + w.repeated.shape[2]
    # Where one window outgrows the cache, small tasks would each copy much the same band.
    cached = least(1, 2 * CACHE_BYTES / source.span)
    row_bytes = x.shape[-1] * w.dtype.itemsize * math.prod(window.stride) * cached
    packed = PackedWeights(w.panels, w.groups, depth, w.outputs)
    row, count, column, width = split_product(ctx, out.y.size // len(bias), row_bytes, packed, bool(out.tail))
    calls, data = source.staged(ctx, row, count)
    call = product_microkernel(w.dtype)(
        count=count,
        columns=width,
        x=Operand(data, source.starts(ctx, row), Buffer.holding(runs), w.runs, w.words),
        w=Pointer(w.panels, column * depth),
        repeats=_repeats(w, runs, column),
        groups=Groups(
            number=w.groups,
            x_step=x.shape[-1] // w.groups * w.dtype.itemsize,
            w_step=w.panels.size // w.groups,
            y_step=w.outputs,
        ),
        terms=_Terms(
            bias=Pointer(padded_bias(bias), column),
            factor=w.shift,
            ones=ctx.compiler.table(_ones, w.length),
            rows=scratch(ctx, _BLOCK),
        ),
        out=out.params(ctx, row, column),
        sums=scratch(ctx, TALLEST, PANEL),
    )
    launch(ctx, *calls, call, *out.finish(ctx, (row, count, column, width * w.groups)))
    ctx.label = f"int8 product of {'int16' if w.dtype == INT16 else 'bytes'}"
