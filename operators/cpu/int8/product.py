"""The int8 matrix product, under convolutions and fully connected layers.

A 32-bit lane holds four bytes where the processor can multiply those exactly, and otherwise two int16. Bytes
have no room to be centred, so with c taken off the weights,

    sum (x - zx)(w - zw) = sum x (w - c) + (c - zw) sum x - zx sum (w - zw)

The last term joins the bias. The middle one is a pass over the rows, unless the weights fit with c = zw.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.gemm import PackedWeights, pack, split_product
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.staging import INT16, Windows
from recaffe.operators.cpu.int8.vector import I8, I16, Raw, add_byte_products, add_pair_products, cast
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import BYTE_PRODUCTS, IS_ARM, LANES, PANEL, TILE_ROWS
from recaffe.operators.cpu.jit.vector import I32, I64, Int32s, Ints, Simd, advance, instruction
from recaffe.operators.cpu.launch import Pointer, launch, scratch
from recaffe.operators.cpu.records import Groups
from recaffe.operators.layout import Window
from recaffe.operators.quantized import UINT8, integers, quantization
from recaffe.operators.spec import INT32, Array, DType, Shape

OPERAND = UINT8 if BYTE_PRODUCTS else INT16
TALLEST = max(TILE_ROWS)
_LOWEST_WEIGHT = 0 if IS_ARM else -128  # as a byte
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


class _Terms(NamedTuple):
    """What is added to the products: a bias for each column, and each row's sum times a factor."""

    bias: Int32s
    factor: int
    ones: Int32s  # a run with a byte of 1 for each value
    rows: Int32s  # scratch space


def emit_tile(simd: Simd, dtype: DType, start: list[list[Any]], x: Operand, w: Panel, out: Any) -> None:
    """Add the products of a tile to `start`, and store those in rows that are PANEL apart."""
    b, vectors = simd.builder, len(start[0])
    element, add_products = (I8, add_byte_products) if dtype == UINT8 else (I16, add_pair_products)
    sums = [list(map(simd.variable, row)) for row in start]
    rows = [simd.at(cast(simd, x.data, element), simd.read(x.rows, r)) for r in range(len(sums))]
    cursor, upcoming = simd.variable(w.data), simd.variable(w.ahead)
    with simd.loop(I64(0), x.run_count) as run:
        first = simd.read(x.runs, run)
        with simd.loop(first, b.add(first, b.mul(x.words, I64(4 // dtype.itemsize))), 4 // dtype.itemsize) as k:
            weights = [simd.load(simd.at(b.load(cursor), v * LANES)) for v in range(vectors)]
            simd.prefetch(b.load(upcoming), 2)
            for source, row in zip(rows, sums):
                value = simd.splat(b.load(cast(simd, simd.at(source, k), I32), align=1))
                for weight, total in zip(weights, row):
                    b.store(add_products(simd, b.load(total), value, weight), total)
            b.store(simd.at(b.load(cursor), vectors * LANES), cursor)
            b.store(simd.at(b.load(upcoming), w.step), upcoming)
    for r, row in enumerate(sums):
        for v, total in enumerate(row):
            simd.store(simd.at(out, r * PANEL + v * LANES), b.load(total))


def for_tile_size(simd: Simd, rows: Any, vectors: Any, emit: Callable[[int, int], None]) -> None:
    """Emit code for every height and width, and a jump to the one that is asked for."""
    b = simd.builder
    done = b.append_basic_block()
    choice = b.switch(b.add(b.mul(vectors, I64(TALLEST)), rows), done)
    for width, most in enumerate(TILE_ROWS, 1):
        for height in range(1, most + 1):
            b.position_at_end(b.append_basic_block())
            choice.add_case(I64(width * TALLEST + height), b.block)
            emit(height, width)
            b.branch(done)
    b.position_at_end(done)


@instruction("void")
def _tile(simd: Simd, rows: Any, vectors: Any, x: Operand, w: Panel, bias: Any, terms: Any, out: Any) -> None:
    def emit(height: int, width: int) -> None:
        start = [[simd.load(simd.at(bias, v * LANES)) for v in range(width)]] * height
        if OPERAND == UINT8:
            own = (simd.splat(simd.read(terms, r)) for r in range(height))
            start = [[simd.builder.add(term, vector) for vector in start[0]] for term in own]
        emit_tile(simd, OPERAND, start, x, w, out)

    for_tile_size(simd, rows, vectors, emit)


@instruction("void")
def _sum_rows(simd: Simd, count: Any, x: Operand, terms: _Terms) -> None:
    if OPERAND != UINT8:
        return
    b = simd.builder
    with simd.loop(I64(0), count) as row:
        total = simd.variable(simd.splat(I32(0)))
        start = simd.at(cast(simd, x.data, I8), simd.read(x.rows, row))
        with simd.loop(I64(0), x.run_count) as run, simd.loop(I64(0), x.words, LANES) as k:
            words = simd.at(cast(simd, simd.at(start, simd.read(x.runs, run)), I32), k)
            values, ones = simd.load(words, b.sub(x.words, k)), simd.load(simd.at(terms.ones, k))
            b.store(add_byte_products(simd, b.load(total), values, ones), total)
        whole = simd.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, b.load(total))
        b.store(b.mul(whole, b.trunc(terms.factor, I32)), simd.at(terms.rows, row))


@instruction(lambda pointer, count: pointer)
def _advance_values(simd: Simd, pointer: Any, count: Any) -> Any:
    return cast(simd, simd.at(cast(simd, pointer, I8 if OPERAND == UINT8 else I16), count), I32)


@Microkernel
def _multiply(
    count: int, columns: int, x: Operand, w: Int32s, groups: Groups, terms: _Terms, out: Output, sums: Int32s
) -> None:
    depth, block = x.run_count * x.words, -(-count // -(-count // _BLOCK))
    for row in range(block):
        terms.rows[row] = 0
    for top in range(0, count, block):
        rows = min(block, count - top)
        for group in range(groups.number):
            data, panel = _advance_values(x.data, group * groups.x_step), advance(w, group * groups.w_step)
            if terms.factor:
                _sum_rows(rows, Operand(data, advance(x.rows, top), x.runs, x.run_count, x.words), terms)
            for column in range(0, columns, PANEL):
                width, at = min(PANEL, columns - column), group * groups.y_step + column
                vectors = -(-width // LANES)
                tiles, following = -(-rows // TILE_ROWS[vectors - 1]), advance(panel, depth * vectors * LANES)
                # While these weights are in use, the tiles between them fetch the next ones from memory.
                (shorter, taller), step = divmod(rows, tiles), min(16, -(-vectors * LANES // tiles))
                for tile in range(tiles):
                    row, height = tile * shorter + min(tile, taller), shorter + (tile < taller)
                    left = Operand(data, advance(x.rows, top + row), x.runs, x.run_count, x.words)
                    right = Panel(panel, advance(following, tile * depth * step), step)
                    _tile(height, vectors, left, right, advance(terms.bias, at), advance(terms.rows, row), sums)
                    store_rows(sums, PANEL, height, width, out, top + row, at)
                panel = following


def centred_weights(w: Array) -> Array:
    return integers(w).astype(INT16) - np.int16(quantization(w.dtype).zero_point)


def packed(w: Array) -> Array:
    """Panels from (groups, runs, values of a run, columns), with each run filled up to whole lanes."""
    groups, runs, length, columns = w.shape
    per_lane = 4 // w.itemsize
    w = np.pad(w, [(0, 0), (0, 0), (0, -length % per_lane), (0, 0)]).reshape(groups, -1, per_lane, columns)
    words = np.ascontiguousarray(w.transpose(0, 1, 3, 2)).view(np.float32)  # which `pack` only moves
    return pack(words, words.shape[:3])


def _weight_shift(w: Array) -> Array:
    """c - zw: the least that has to come off the centred weights for them to fit."""
    w = centred_weights(w)
    low, high = int(w.min(initial=0)) - _LOWEST_WEIGHT, int(w.max(initial=0)) - _LOWEST_WEIGHT - 255
    return np.array([min(low, 0) + max(high, 0) if OPERAND == UINT8 else 0])


def _direct_panels(filters: Array, merged: int, runs: int, shift: int) -> Array:
    """Groups that are merged have their filters on the diagonal of a larger one."""
    groups, *kernel, channels, outputs = filters.shape
    w = np.zeros((groups // merged, max(math.prod(kernel), 1), merged, channels, merged, outputs), INT16)
    own = centred_weights(filters).reshape(len(w), merged, math.prod(kernel), channels, outputs)
    for k in range(merged if own.size else 0):
        w[:, :, k, :, k] = own[:, k]
    w = w.reshape(len(w), runs, -1, merged * outputs)
    return packed((w - shift).astype(UINT8) if OPERAND == UINT8 else w)


def _filter_sums(filters: Array) -> Array:
    return centred_weights(filters).sum(tuple(range(1, filters.ndim - 1)), INT32).ravel()  # type: ignore[no-any-return]


def _ones(length: int) -> Array:
    return (np.arange(round_up(length, 4 * LANES)) < length).astype(UINT8).view(INT32)


def padded_bias(bias: Array) -> Buffer:
    """With room for a whole panel to be read from any column."""
    return Buffer.holding(np.pad(bias.astype(INT32), (0, PANEL)))


def constant(ctx: LoweringContext, function: Callable[[Array], Array], weights: Buffer) -> Array:
    """A summary of constant weights, for use while lowering."""
    return np.asarray(ctx.compiler.prepared(function, weights).block.array)


def _runs(window: Window, groups: int) -> Shape:
    """A kernel with one tap for each run. Taps along a row make one run if their values are neighbours."""
    return (*window.kernel[:-1], 1) if groups == 1 and window.dilation[-1] == 1 else window.kernel


def convolve(
    ctx: LoweringContext, x: Buffer, window: Window, filters: Buffer, bias: Array, out: Epilogue
) -> None:
    """`filters` is (groups, *kernel, channels, outputs). If it has no taps, the window has one."""
    groups, *_, channels, outputs = map(int, filters.shape)
    # Narrow groups are taken several at a time, to fill a vector.
    merged = max(n for n in range(1, max(LANES // outputs, 1) + 1) if groups % n == 0)
    groups, channels, outputs = groups // merged, channels * merged, outputs * merged
    kernel = _runs(window, groups)
    runs = int(math.prod(kernel))
    length = int(window.taps) // runs * channels
    words, shift = -(-length * OPERAND.itemsize // 4), int(constant(ctx, _weight_shift, filters)[0])
    panels = ctx.compiler.prepared(_direct_panels, filters, merged, runs, shift)
    if OPERAND == UINT8:
        bias = bias - quantization(x.dtype).zero_point * constant(ctx, _filter_sums, filters).astype(np.int64)
    source = Windows(x, window, OPERAND, overreads=length % 4 > 0)
    row_bytes = x.shape[-1] * OPERAND.itemsize * math.prod(window.stride)
    w = PackedWeights(panels, groups, runs * words, outputs)
    row, count, column, width = split_product(ctx, out.y.size // out.y.shape[-1], row_bytes, w)
    calls, data = source.staged(ctx, row, count)
    call = _multiply(
        count=count,
        columns=width,
        x=Operand(data, source.starts(ctx, row), Buffer.holding(source.taps(kernel)), runs, words),
        w=Pointer(panels, column * w.depth),
        groups=Groups(number=groups, x_step=channels, w_step=panels.size // groups, y_step=outputs),
        terms=_Terms(
            bias=Pointer(padded_bias(bias), column),
            factor=shift,
            ones=ctx.compiler.table(_ones, length),
            rows=scratch(ctx, _BLOCK),
        ),
        out=out.params(ctx, row, column),
        sums=scratch(ctx, TALLEST, PANEL),
    )
    launch(ctx, *calls, call)
    ctx.label = "int8 product"
