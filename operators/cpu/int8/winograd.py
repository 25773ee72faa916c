"""Winograd's convolution for 3 x 3 int8 layers, in integers, and so exact.

The transforms are scaled to whole numbers, and both operands still fit in int16. Sums may wrap around, as
only the result has to fit: it comes out as a multiple of the true sum, whose odd factor is undone modulo
2**32, and whose power of two is shifted away.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.image import pixel_taps
from recaffe.operators.cpu.int8.product import TALLEST, Operand, Panel, emit_tile, tile_of, tile_sizes, tiling
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.staging import Windows
from recaffe.operators.cpu.int8.vector import BYTES, Raw, advance_bytes, as_shorts, shifted_right
from recaffe.operators.cpu.int8.weights import INT16, centred_weights, in_lanes, packed, padded_bias, summary
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import (
    BYTE_PRODUCTS,
    CACHE_BYTES,
    LANES,
    PANEL,
    SATURATING_PRODUCTS,
    TILE_ROWS,
)
from recaffe.operators.cpu.jit.vector import (
    I32,
    I64,
    WIDE,
    Int32s,
    Ints,
    Simd,
    advance,
    instruction,
    load,
    load_wide,
    store,
)
from recaffe.operators.cpu.launch import Pointer, launch, scratch, split_range, task_grid
from recaffe.operators.layout import Window
from recaffe.operators.quantized import quantization
from recaffe.operators.spec import Array
from recaffe.operators.symbolic import cheapest, offsets, select, typical

TILES = (2, 4)
# The filter's transform along one axis, and how many times too large that leaves the output.
_FILTER = {
    2: [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [[6, 0, 0], [-2, -2, -2], [-2, 2, -2], [1, 2, 4], [1, -2, 4], [0, 0, 3]],
}
_EXCESS = {2: 2, 4: 24}
_BYTE_COST = 0.25  # of fetching the weights, in multiplying instructions


@inline
def _input_2(x: Any, step: int, y: Any, pitch: int) -> None:
    a, b, c, d = load_wide(x, 0), load_wide(x, step), load_wide(x, 2 * step), load_wide(x, 3 * step)
    store(y, 0, a - c)
    store(y, pitch, b + c)
    store(y, 2 * pitch, c - b)
    store(y, 3 * pitch, d - b)


@inline
def _input_4(x: Any, step: int, y: Any, pitch: int) -> None:
    a, b, c = load_wide(x, 0), load_wide(x, step), load_wide(x, 2 * step)
    d, e, f = load_wide(x, 3 * step), load_wide(x, 4 * step), load_wide(x, 5 * step)
    even, odd = e - c * 4, d - b * 4
    store(y, 0, (a - c) * 4 + (e - c))
    store(y, pitch, even + odd)
    store(y, 2 * pitch, even - odd)
    store(y, 3 * pitch, (e - c) + (d - b) * 2)
    store(y, 4 * pitch, (e - c) - (d - b) * 2)
    store(y, 5 * pitch, (f - d) - (d - b) * 4)


@inline
def _output_2(x: Any, step: int, y: Any, pitch: int) -> None:
    b, c = load(x, step), load(x, 2 * step)
    store(y, 0, load(x, 0) + b + c)
    store(y, pitch, b - c + load(x, 3 * step))


@inline
def _output_4(x: Any, step: int, y: Any, pitch: int) -> None:
    b, c, d, e = load(x, step), load(x, 2 * step), load(x, 3 * step), load(x, 4 * step)
    even, odd, far_even, far_odd = (b + c) * 2, (b - c) * 2, d + e, d - e
    store(y, 0, load(x, 0) + even + far_even)
    store(y, pitch, odd + far_odd * 2)
    store(y, 2 * pitch, even + far_even * 4)
    store(y, 3 * pitch, odd + (far_odd + load(x, 5 * step)) * 8)


def _shift(tile: int) -> int:
    """The power of two in the excess of both axes."""
    return (math.gcd(_EXCESS[tile] ** 2, 1 << 32)).bit_length() - 1


class _Planes(NamedTuple):
    """A matrix for each position in a tile, `step` apart. Each has a row for each tile."""

    data: Raw
    step: int


@instruction("void")
def _tile(simd: Simd, rows: Any, vectors: Any, x: Operand, w: Panel, out: Any) -> None:
    zero, x = simd.splat(I32(0)), x._replace(run_count=I64(1))
    for height, width in tile_sizes(simd, rows, vectors, TILE_ROWS):
        emit_tile(simd, INT16, [[zero] * width] * height, x, w, out)


@functools.cache
def input_microkernel(tile: int) -> Microkernel:
    size, transform = tile + 2, {2: _input_2, 4: _input_4}[tile]

    def transform_input(
        count: int, channels: int, x: Raw, starts: Ints, line: int, y: _Planes, rows: Ints, spare: Raw
    ) -> None:
        half = as_shorts(spare)
        for index in range(count):
            for c in range(0, channels, WIDE):
                source = advance(as_shorts(x), starts[index] + c)
                target = advance(as_shorts(y.data), rows[index] + c)
                for j in range(size):
                    transform(advance(source, j * channels), line, advance(half, j * WIDE), size * WIDE)
                for i in range(size):
                    transform(
                        advance(half, i * size * WIDE), WIDE, advance(target, i * size * y.step), y.step
                    )

    return Microkernel(transform_input, tile)


def _output_transform(tile: int) -> Any:
    size, transform, shift = tile + 2, {2: _output_2, 4: _output_4}[tile], _shift(tile)
    inverse = pow(_EXCESS[tile] ** 2 >> shift, -1, 1 << 32)

    def transform_output(sums: Int32s, step: int, bias: Int32s, y: Int32s, half: Int32s) -> None:
        """One vector of one tile. Its pixels are PANEL apart in y."""
        for j in range(size):
            transform(advance(sums, j * step), size * step, advance(half, j * LANES), size * LANES)
        for i in range(tile):
            transform(advance(half, i * size * LANES), LANES, advance(y, i * tile * PANEL), PANEL)
            for at in range(i * tile * PANEL, (i + 1) * tile * PANEL, PANEL):
                store(y, at, shifted_right(load(y, at) * inverse, shift) + load(bias, 0))

    return inline(transform_output)


_transform_output_2, _transform_output_4 = map(_output_transform, TILES)


@Microkernel
def _multiply(
    tile: int, count: int, columns: int, x: Operand, x_step: int, w: Int32s, bias: Int32s, sums: _Planes,
    out: Output, pixels: Int32s, half: Int32s,
) -> None:  # fmt: skip
    """A panel at a time, the products at every position and then the output. The last two are scratch."""
    for column in range(0, columns, PANEL):
        width = min(PANEL, columns - column)
        tiles = tiling(count, width, x.words, TILE_ROWS)
        for position in range((tile + 2) ** 2):
            plane = Operand(advance_bytes(x.data, 2 * position * x_step), x.rows, x.runs, 1, x.words)
            for index in range(tiles.number):
                row, height, left, right = tile_of(tiles, index, plane, w)
                _tile(
                    height, tiles.vectors, left, right, advance(sums.data, position * sums.step + row * PANEL)
                )
            w = advance(w, tiles.panel_size)
        for row in range(count):
            for c in range(0, width, LANES):
                source, start = advance(sums.data, row * PANEL + c), advance(bias, column + c)
                if tile == 2:
                    _transform_output_2(source, sums.step, start, advance(pixels, c), half)
                else:
                    _transform_output_4(source, sums.step, start, advance(pixels, c), half)
            store_rows(pixels, PANEL, tile * tile, width, out, row * tile * tile, column)


def _panels(filters: Array, tile: int) -> Array:
    """`filters` is (3, 3, channels, outputs). A panel has every position in turn."""
    along = np.array(_FILTER[tile], np.float32)  # which holds these numbers exactly
    w = np.kron(along, along) @ centred_weights(filters).reshape(9, -1).astype(np.float32)
    return packed(in_lanes(w.astype(INT16).reshape(1, len(w), *filters.shape[2:]), 2))


def _heaviest(filters: Array) -> Array:
    return np.abs(centred_weights(filters)).sum((0, 1, 2), np.int64).max(keepdims=True)  # type: ignore[no-any-return]


def _cycles(window: Window, batch: int, channels: int, outputs: int, tile: int) -> Any:
    """A rough cost, in multiplying instructions. Tile 1 is the direct method."""
    tiles = typical(batch) * math.prod(-(-typical(n) // tile) for n in window.output)
    positions = 9 if tile == 1 else (tile + 2) ** 2
    vectors = positions * channels * round_up(outputs, LANES) / WIDE  # of the weights, as int16
    if tile == 1:
        # Bytes take half the memory, and fewer instructions.
        arithmetic, memory = (0.5, 0.5) if BYTE_PRODUCTS else (0.75, 0.5) if SATURATING_PRODUCTS else (1, 1)
        return vectors * (tiles * arithmetic + memory * BYTES * _BYTE_COST)
    transforms = positions * (16 * -(-channels // WIDE) + 8 * -(-outputs // LANES))
    return tiles * (vectors + transforms) + vectors * BYTES * _BYTE_COST


def best_tile(ctx: LoweringContext, x: Buffer, window: Window, filters: Buffer) -> int:
    """The side of an output tile, or 1 if the direct method is quicker, or the only exact one."""
    groups, *kernel, channels, outputs = filters.shape
    if groups > 1 or kernel != [3, 3] or window.stride != (1, 1) or window.dilation != (1, 1):
        return 1
    zero = quantization(x.dtype).zero_point
    largest = max(zero, 255 - zero) * int(summary(ctx, _heaviest, filters[0])[0])
    exact = [tile for tile in TILES if largest << _shift(tile) < 1 << 31]
    return cheapest({tile: _cycles(window, x.shape[0], channels, outputs, tile) for tile in (1, *exact)})  # type: ignore[no-any-return]


def _tasks(ctx: LoweringContext, tiles: int, tile_bytes: int, panels: Buffer, outputs: int) -> list[Array]:
    """Threads share out the weights if those are large, though each then transforms all of the input."""
    threads = ctx.compiler.threads
    blocks = math.ceil(tiles / max(4 * TALLEST, CACHE_BYTES / 2 / tile_bytes))
    by_columns = (blocks <= threads) & (4 * panels.size > CACHE_BYTES) & (outputs % (threads * PANEL) == 0)
    return task_grid(
        split_range(outputs, select(by_columns, threads, 1), PANEL),
        split_range(tiles, select(by_columns, blocks, round_up(blocks, threads))),
    )


def convolve(
    ctx: LoweringContext, x: Buffer, window: Window, filters: Buffer, bias: Array, out: Epilogue, tile: int
) -> None:
    """`filters` is (3, 3, channels, outputs)."""
    (channels, outputs), size = map(int, filters.shape[2:]), tile + 2
    grid, square = tuple(-(-n // tile) for n in window.output), (tile, tile)
    source = Windows(x, Window(window.size, grid, (size, size), square, (1, 1), window.before), INT16)
    target = Window(window.output, grid, square, square, (1, 1), (0, 0))
    panels = ctx.compiler.prepared(_panels, filters, tile)
    words = -(-channels // 2)
    pitch = round_up(channels, WIDE)
    tile_bytes = size**2 * (2 * pitch + 4 * PANEL)
    column, width, first, count = _tasks(ctx, x.shape[0] * math.prod(grid), tile_bytes, panels, outputs)
    calls, data = source.staged(ctx, first, count)
    # An odd number of cache lines apart, the positions do not compete for one set of the cache.
    x_step, sums_step = round_up(count.max() * pitch, 64) + 32, round_up(count.max() * PANEL, 32) + 16
    planes = scratch(ctx, size**2, x_step, dtype=INT16)
    rows = ctx.compiler.table(offsets, (count.max(),), (pitch,))
    half = scratch(ctx, size**2, LANES)
    starts, line = source.starts(ctx, first), source.image.strides[1]
    transform = input_microkernel(tile)(
        count, channels, data, starts, line, _Planes(planes, x_step), rows, half
    )
    places = Buffer.holding(pixel_taps(out.y, map(target.positions, (0, 1))))
    multiply = _multiply(
        tile=tile,
        count=count,
        columns=width,
        x=Operand(data=planes, rows=rows, runs=rows, run_count=1, words=words),
        x_step=x_step,
        w=Pointer(panels, column * size**2 * words),
        bias=Pointer(padded_bias(bias), column),
        sums=_Planes(scratch(ctx, size**2, sums_step), sums_step),
        out=out.params(ctx, first * tile**2, column, places),
        pixels=scratch(ctx, tile**2, PANEL),
        half=half,
    )
    launch(ctx, *calls, transform, multiply)
    ctx.label = f"int8 winograd {tile}"
