"""Winograd's convolution, which trades most multiplications for additions.

A tile of m x m outputs of an r x r kernel takes (m + r - 1) ** 2 multiplications for each pair of
channels, in place of (m r) ** 2. A task transforms a block of tiles, multiplies, and transforms
back, all in its own scratch space.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from recaffe.operators.backend.buffer import Buffer, aligned_empty, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import reshaped
from recaffe.operators.cpu.gemm import Epilogue, PackedWeights, multiply, pack
from recaffe.operators.cpu.image import ImageView
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL, SHARED_CACHE_BYTES, TILE_ROWS
from recaffe.operators.cpu.jit.vector import (
    I64,
    WIDE,
    Floats,
    Simd,
    TaskInt,
    advance,
    instruction,
    load_wide,
    splat_wide,
    store,
    total,
)
from recaffe.operators.cpu.launch import Pointer, filled, launch, scratch, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Matrix, PaddedImage, rows_of
from recaffe.operators.layout import Window
from recaffe.operators.spec import Array
from recaffe.operators.symbolic import arange, cheapest, greatest, least, select, typical

# Where the polynomials are evaluated, by the side of an input tile. Points near 1 keep rounding small.
_POINTS = {4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.75, -0.75, 1.5, -1.5), 8: (0, 0.5, -0.5, 1, -1, 2, -2)}
# The output tiles on offer for each kernel size.
TILES = {3: (2, 3, 4), 5: (2, 4)}
# The cost model, in cycles. One core transforms a vector of a tile; all together bring in a byte of weights.
TRANSFORM_CYCLES, _CACHED_BYTE_CYCLES, MEMORY_BYTE_CYCLES = 7, 0.05, 0.14
_USUAL_BOXES = 32


class Tiles(NamedTuple):
    """A task's run of tiles, counted row by row through the whole batch."""

    first: TaskInt
    number: TaskInt
    across: int


class Planes(NamedTuple):
    """Transformed tiles: entry p of tile i is a row of channels at `data[p * plane + i * pitch]`."""

    data: Floats
    pitch: int
    plane: int


class _TileEpilogue(NamedTuple):
    """y = max(sums + bias + residual, floor). What falls outside the image is written to y's padding."""

    y: PaddedImage
    bias: Floats
    residual: PaddedImage
    has_residual: bool
    floor: float


@functools.cache
def matrices(tile: int, kernel: int) -> tuple[Array, Array, Array]:
    """The Toom-Cook transforms of the input, the weights and the output, with a last point at infinity."""
    points = np.array(_POINTS[tile + kernel - 1], float)
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = np.array(
        [*(np.append(polynomial.polyfromroots(rest), 0) for rest in others), polynomial.polyfromroots(points)]
    )
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)])
    weights = np.vstack([np.vander(points, kernel, increasing=True) / scales[:, None], np.eye(kernel)[-1]])
    return inputs, weights, np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T


def _combine(simd: Simd, coefficients: Array, vectors: Sequence[Any]) -> Any:
    """A weighted sum. Even and odd terms are added apart, because the rows for p and -p share both sums."""
    b, halves = simd.builder, []
    for parity in (0, 1):
        terms = [(float(c), v) for c, v in zip(coefficients[parity::2], vectors[parity::2]) if abs(c) > 1e-12]
        if terms:
            scale, total = terms.pop()
            for c, vector in terms:
                total = simd.fma(vector, simd.splat(c / scale), total)
            halves.append((scale, total))
    (scale, total), *rest = sorted(halves, key=lambda half: abs(half[0] - 1))
    total = b.fmul(total, simd.splat(scale))
    return simd.fma(rest[0][1], simd.splat(rest[0][0]), total) if rest else total


def _transform_2d(
    simd: Simd, matrix: Array, read: Callable[[int, int], Any], write: Callable[[int, int, Any], None]
) -> None:
    """matrix @ tile @ matrix.T, where each entry of the tile is a vector of channels."""
    size = matrix.shape[1]
    columns = [[read(i, j) for i in range(size)] for j in range(size)]
    half = [[_combine(simd, row, column) for row in matrix] for column in columns]
    for i in range(len(matrix)):
        for j, row in enumerate(matrix):
            write(i, j, _combine(simd, row, [column[i] for column in half]))


def _pixel_pointers(simd: Simd, image: PaddedImage, size: int) -> list[list[Any]]:
    b, (x, ys, xs, padding) = simd.builder, image
    at = [[b.add(simd.read(ys, i), simd.read(xs, j)) for j in range(size)] for i in range(size)]
    return [[b.select(b.icmp_signed("<", k, I64(0)), padding, simd.at(x, k)) for k in row] for row in at]


@inline
def _from_pixel(image: PaddedImage, i: int, j: int) -> PaddedImage:
    return PaddedImage(
        data=image.data, ys=advance(image.ys, i), xs=advance(image.xs, j), padding=image.padding
    )


@functools.cache
def transform_input(size: int) -> Microkernel:
    return _transform(matrices(size - 2, 3)[0], size)  # which depends on the size alone


@functools.cache
def transform_gradient(tile: int, kernel: int) -> Microkernel:
    """The adjoint of `transform_output`."""
    return _transform(matrices(tile, kernel)[2].T, tile, kernel)


def _transform(matrix: Array, *variant: int) -> Microkernel:
    """From tiles of pixels to planes."""
    size, side = matrix.shape

    @instruction("void")
    def one_tile(simd: Simd, x: PaddedImage, channels: Any, v: Any, plane: Any) -> None:
        b, sources = simd.builder, _pixel_pointers(simd, x, side)
        with simd.loop(I64(0), channels, LANES) as c:
            left, target = b.sub(channels, c), simd.at(v, c)
            _transform_2d(
                simd,
                matrix,
                lambda i, j: simd.load(simd.at(sources[i][j], c), left),
                lambda i, j, value: simd.store(simd.at(target, b.mul(plane, I64(i * size + j))), value),
            )

    def inputs(tiles: Tiles, channels: int, x: PaddedImage, v: Planes) -> None:
        for index in range(tiles.number):
            row, column = divmod(tiles.first + index, tiles.across)
            one_tile(
                _from_pixel(x, row * side, column * side), channels, advance(v.data, index * v.pitch), v.plane
            )

    return Microkernel(inputs, *variant)


@functools.cache
def transform_output(tile: int, kernel: int) -> Microkernel:
    matrix, size = matrices(tile, kernel)[2], tile + kernel - 1

    @instruction("boolean")
    def one_tile(simd: Simd, sums: Any, plane: Any, channels: Any, out: _TileEpilogue) -> Any:
        b, (y, bias, residual, has_residual, floor) = simd.builder, out
        targets, residuals = _pixel_pointers(simd, y, tile), _pixel_pointers(simd, residual, tile)
        poison = simd.variable(simd.splat(0.0))  # turns NaN if any output is not finite
        with simd.loop(I64(0), channels, LANES) as c:
            left, source, values = b.sub(channels, c), simd.at(sums, c), {}
            start = simd.load(simd.at(bias, c), left)
            _transform_2d(
                simd,
                matrix,
                lambda i, j: simd.load(simd.at(source, b.mul(plane, I64(i * size + j))), left),
                lambda i, j, value: values.update({(i, j): value}),
            )
            b.store(
                simd.fma(functools.reduce(b.fadd, values.values()), simd.splat(0.0), b.load(poison)), poison
            )
            with b.if_else(b.icmp_signed("==", has_residual, I64(0))) as branches:
                for adding, branch in enumerate(branches):
                    with branch:
                        for (i, j), value in values.items():
                            value = b.fadd(value, start)
                            value = (
                                b.fadd(value, simd.load(simd.at(residuals[i][j], c), left))
                                if adding
                                else value
                            )
                            simd.store(
                                simd.at(targets[i][j], c), simd.at_least(value, simd.splat(floor)), left
                            )
        return simd.any_nan([b.load(poison)])

    def outputs(tiles: Tiles, channels: int, sums: Planes, out: _TileEpilogue) -> bool:
        for index in range(tiles.number):
            row, column = divmod(tiles.first + index, tiles.across)
            i, j = row * tile, column * tile
            own = _TileEpilogue(
                y=_from_pixel(out.y, i, j), bias=out.bias, residual=_from_pixel(out.residual, i, j),
                has_residual=out.has_residual, floor=out.floor,
            )  # fmt: skip
            if one_tile(advance(sums.data, index * sums.pitch), sums.plane, channels, own):
                return True  # the transforms would spread a NaN or infinity over the whole tile
        return False

    return Microkernel(outputs, tile, kernel)


def filter_transform(tile: int, kernel: int) -> Array:
    """How much of each tap goes into each plane of the transformed weights."""
    return np.kron(*[matrices(tile, kernel)[1]] * 2).astype(np.float32)


def _transformed(w: Array, tile: int) -> Array:
    taps, mixtures = pack(w, (len(w) ** 2, *w.shape[2:])), filter_transform(tile, len(w))
    planes = aligned_empty((len(mixtures), taps.shape[1]))
    return np.einsum("pt,tk->pk", mixtures, taps, out=planes)  # BLAS would leave its threads spinning


@Microkernel
def _mix_planes(count: int, rows: int, terms: int, mixtures: Floats, x: Matrix, y: Floats) -> bool:
    poison = splat_wide(0.0)
    for i in range(0, count, WIDE):
        for row in range(rows):
            value = splat_wide(0.0)
            for term in range(terms):
                value += load_wide(x.data, term * x.pitch + i, count - i) * mixtures[row * terms + term]
            store(y, row * x.pitch + i, value, count - i)
            poison += value * 0
    return bool(total(poison) != 0)  # something was not finite


def mix_planes(ctx: LoweringContext, mixtures: Array, x: Buffer) -> Buffer:
    """mixtures @ x, for a small matrix and a dense, wide one."""
    y = Buffer.new((len(mixtures), x.shape[1]))
    first, count = split_range(x.shape[1], task_count(ctx, x.size * len(mixtures) / LANES), WIDE)
    (rows, terms), source = mixtures.shape, Matrix(data=Pointer(x, first), pitch=x.shape[1])
    launch(
        ctx,
        _mix_planes(count, rows, terms, mixtures=Buffer.holding(mixtures), x=source, y=Pointer(y, first)),
    )
    return y


def _weights(ctx: LoweringContext, w: Buffer, tile: int) -> PackedWeights:
    """Constant weights are transformed once, and those that are being trained on each run."""
    kernel, _, channels, outputs = w.shape
    planes = (tile + kernel - 1) ** 2
    if ctx.compiler.is_constant(w):
        return PackedWeights(ctx.compiler.prepared(_transformed, w, tile), planes, channels, outputs)
    taps = PackedWeights.pack(ctx, reshaped(ctx, w, kernel * kernel, channels, outputs)).panels
    return PackedWeights(mix_planes(ctx, filter_transform(tile, kernel), taps), planes, channels, outputs)


def suits(window: Window, channels: int) -> bool:
    square = any(window.kernel == (size, size) for size in TILES)
    return square and {*window.stride, *window.dilation} == {1} and 2 * channels >= LANES


def best_tile(ctx: LoweringContext, window: Window, x: Buffer, w: Buffer, exact: bool) -> int | None:
    """The quickest tile size by the cost model, or None if the direct method is quicker.

    With `exact` it must round no worse than the direct method, which only the smallest transform does.
    """
    kernel, channels, vectors = window.kernel[0], x.shape[-1], -(-w.shape[-1] // LANES)
    if not suits(window, channels):
        return None
    batch, image = _USUAL_BOXES if ctx.on_boxes else typical(x.shape[0]), list(map(typical, window.output))
    cached = ctx.compiler.weight_bytes < SHARED_CACHE_BYTES / 2
    vector_cycles = 4 * LANES * ctx.compiler.threads * (_CACHED_BYTE_CYCLES if cached else MEMORY_BYTE_CYCLES)

    def cycles(rows: int, planes: int, transforms: float) -> float:
        arithmetic, memory = (planes * channels * vectors * each for each in (rows / 2, vector_cycles))
        return greatest(arithmetic, memory) + least(arithmetic, memory) / 4 + rows * planes * transforms  # type: ignore[no-any-return]

    costs: dict[int | None, float] = {None: cycles(batch * math.prod(image), kernel * kernel, 0)}
    for tile in (tile for tile in TILES[kernel] if not exact or tile + kernel - 1 == min(_POINTS)):
        planes = (tile + kernel - 1) ** 2
        tiles = batch * math.prod(-(-n // tile) for n in image)
        costs[tile] = cycles(tiles, planes, TRANSFORM_CYCLES * (-(-channels // LANES) + vectors))
        if not ctx.compiler.is_constant(w):
            costs[tile] += planes * channels * vectors * (kernel * kernel + vector_cycles)
    return cheapest(costs)  # type: ignore[no-any-return]


def _split(ctx: LoweringContext, tiles: int, tile_bytes: int, w: PackedWeights) -> list[Array]:
    """Blocks of tiles whose scratch space fits the cache, but which are long enough to repay reading w."""
    threads, rows = ctx.compiler.threads, TILE_ROWS[min(-(-w.columns // LANES), len(TILE_ROWS)) - 1]
    cached = w.nbytes < CACHE_BYTES * 5 // 4
    most = rows * max(2 if cached else 5, CACHE_BYTES // (4 if cached else 1) // (tile_bytes * rows))
    blocks, panels = -(-tiles // most), -(-w.columns // PANEL)
    idle = (blocks < 2 * threads) & ((blocks % threads != 0) | (tiles < 4 * rows * threads))
    by_columns = not cached and panels % threads == 0 and idle
    column, width, first, count = task_grid(
        split_range(w.columns, select(by_columns, threads, 1), PANEL),
        split_range(
            tiles,
            select(by_columns, blocks, round_up(blocks, threads)),
            select(blocks > 4 * threads, rows, 1),
        ),
    )
    return [first, count, column, width]


def tile_corners(window: Window, tile: int) -> list[Array]:
    return [arange(-(-n // tile)) * tile for n in window.output]


def tiled(
    image: ImageView, starts: Sequence[Array], size: int, padding: Buffer, column: Any = 0
) -> PaddedImage:
    """With the rows of each row of tiles in turn, through the whole batch, and likewise the columns."""
    ys, xs = (image.axis_offsets(axis, np.add.outer(at, np.arange(size))) for axis, at in enumerate(starts))
    ys = np.add.outer(arange(image.x.shape[0]) * image.x.strides[0], ys)
    return PaddedImage(
        data=Pointer(image.x, column), ys=Buffer.holding(ys), xs=Buffer.holding(xs), padding=padding
    )


def as_planes(space: Buffer) -> Planes:
    return Planes(data=space, pitch=space.strides[1], plane=space.strides[0])


def planes_for(ctx: LoweringContext, size: int, counts: Array, length: int) -> Buffer:
    """Scratch space for a task's tiles, as (size * size, tiles, length)."""
    # An odd number of cache lines apart, so that a tile's planes do not all fall in one cache set.
    rows, pitch = counts.max(), round_up(length, LANES)
    plane = round_up(rows * pitch, 32) + 16
    return scratch(ctx, size * size * plane).view((size * size, rows, length), (plane, pitch, 1))


def convolve(
    ctx: LoweringContext, source: ImageView, window: Window, w: Buffer, out: Epilogue, tile: int
) -> None:
    """w is (kernel, kernel, channels, outputs)."""
    kernel, _, channels, outputs = w.shape
    size, corners = tile + kernel - 1, tile_corners(window, tile)
    weights = _weights(ctx, w, tile)
    number = source.x.shape[0] * corners[0].size * corners[1].size
    first, count, column, width = _split(ctx, number, 4 * size * size * (channels + outputs), weights)
    tiles, zeros = (
        Tiles(first=first, number=count, across=corners[1].size),
        filled(ctx, 0, max(channels, outputs)),
    )
    v, sums = (planes_for(ctx, size, count, length) for length in (channels, width.max()))
    x = tiled(source, [at - before for at, before in zip(corners, window.before)], size, zeros)
    ending = _TileEpilogue(
        y=tiled(ImageView.whole(out.y), corners, tile, scratch(ctx, outputs), column),
        bias=Pointer(out.bias or zeros, column),
        residual=tiled(ImageView.whole(out.residual or out.y), corners, tile, zeros, column),
        has_residual=bool(out.residual),
        floor=out.floor,
    )
    tasks, steps = (0, count, column, width), (v.strides[0], sums.strides[0])
    launch(
        ctx,
        transform_input(size)(tiles=tiles, channels=channels, x=x, v=as_planes(v)),
        multiply(ctx, rows_of(ctx, v[0]), v[0, 0], weights, Epilogue(sums[0]), tasks, steps, local=True),
        transform_output(tile, kernel)(tiles=tiles, channels=width, sums=as_planes(sums), out=ending),
    )
    out.cap(ctx)
    ctx.label = f"winograd {tile}x{tile}"
