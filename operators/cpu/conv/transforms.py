"""The microkernels that take tiles of pixels to Winograd's planes, and back.

Each has a method for the tiles' rows and one for their columns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv.toom_cook import Method
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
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
from recaffe.operators.cpu.launch import Pointer, launch, split_range, task_count
from recaffe.operators.cpu.records import Clamp, Matrix, PaddedImage
from recaffe.operators.spec import Array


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


class TileEpilogue(NamedTuple):
    """y = clamp(sums + bias + residual). What falls outside the image is written to y's padding."""

    y: PaddedImage
    bias: Floats
    residual: PaddedImage
    has_residual: bool
    clamp: Clamp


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
    simd: Simd,
    left: Array,
    right: Array,
    read: Callable[[int, int], Any],
    write: Callable[[int, int, Any], None],
) -> None:
    """left @ tile @ right.T, where each entry of the tile is a vector of channels."""
    columns = [[read(i, j) for i in range(left.shape[1])] for j in range(right.shape[1])]
    half = [[_combine(simd, row, column) for row in left] for column in columns]
    for i in range(len(left)):
        for j, row in enumerate(right):
            write(i, j, _combine(simd, row, [column[i] for column in half]))


def _pixel_pointers(simd: Simd, image: PaddedImage, height: int, width: int) -> list[list[Any]]:
    b, (x, ys, xs, padding) = simd.builder, image
    at = [[b.add(simd.read(ys, i), simd.read(xs, j)) for j in range(width)] for i in range(height)]
    return [[b.select(b.icmp_signed("<", k, I64(0)), padding, simd.at(x, k)) for k in row] for row in at]


@inline
def _from_pixel(image: PaddedImage, i: int, j: int) -> PaddedImage:
    return PaddedImage(
        data=image.data, ys=advance(image.ys, i), xs=advance(image.xs, j), padding=image.padding
    )


@functools.cache
def transform_input(down: Method, across: Method) -> Microkernel:
    return _transform(down.transforms.inputs, across.transforms.inputs, down, across)


@functools.cache
def transform_gradient(down: Method, across: Method) -> Microkernel:
    """The adjoint of `transform_output`."""
    return _transform(down.transforms.outputs.T, across.transforms.outputs.T, down, across, "adjoint")


def _transform(left: Array, right: Array, *variant: object) -> Microkernel:
    """From tiles of pixels to planes."""
    height, width = left.shape[1], right.shape[1]

    @instruction("void")
    def one_tile(simd: Simd, x: PaddedImage, channels: Any, v: Any, plane: Any) -> None:
        b, sources = simd.builder, _pixel_pointers(simd, x, height, width)
        with simd.loop(I64(0), channels, LANES) as c:
            count, target = b.sub(channels, c), simd.at(v, c)
            _transform_2d(
                simd,
                left,
                right,
                lambda i, j: simd.load(simd.at(sources[i][j], c), count),
                lambda i, j, value: simd.store(simd.at(target, b.mul(plane, I64(i * len(right) + j))), value),
            )

    def inputs(tiles: Tiles, channels: int, x: PaddedImage, v: Planes) -> None:
        for index in range(tiles.number):
            row, column = divmod(tiles.first + index, tiles.across)
            tile = _from_pixel(x, row * height, column * width)
            one_tile(tile, channels, advance(v.data, index * v.pitch), v.plane)

    return Microkernel(inputs, *variant)


@functools.cache
def transform_output(down: Method, across: Method) -> Microkernel:
    left, right, height, width = down.transforms.outputs, across.transforms.outputs, down.tile, across.tile

    @instruction("boolean")
    def one_tile(simd: Simd, sums: Any, plane: Any, channels: Any, out: TileEpilogue) -> Any:
        b, (y, bias, residual, has_residual, clamp) = simd.builder, out
        targets, residuals = (_pixel_pointers(simd, image, height, width) for image in (y, residual))
        poison = simd.variable(simd.splat(0.0))  # turns NaN if any output is not finite
        with simd.loop(I64(0), channels, LANES) as c:
            count, source, values = b.sub(channels, c), simd.at(sums, c), {}
            start = simd.load(simd.at(bias, c), count)
            _transform_2d(
                simd,
                left,
                right,
                lambda i, j: simd.load(simd.at(source, b.mul(plane, I64(i * right.shape[1] + j))), count),
                lambda i, j, value: values.update({(i, j): value}),
            )
            everything = functools.reduce(b.fadd, values.values())
            b.store(simd.fma(everything, simd.splat(0.0), b.load(poison)), poison)
            with b.if_else(b.icmp_signed("==", has_residual, I64(0))) as branches:
                for adding, branch in enumerate(branches):
                    with branch:
                        for (i, j), value in values.items():
                            value = b.fadd(value, start)
                            if adding:
                                value = b.fadd(value, simd.load(simd.at(residuals[i][j], c), count))
                            simd.store(simd.at(targets[i][j], c), simd.clamped(value, clamp), count)
        return simd.any_nan([b.load(poison)])

    def outputs(tiles: Tiles, channels: int, sums: Planes, out: TileEpilogue) -> bool:
        for index in range(tiles.number):
            row, column = divmod(tiles.first + index, tiles.across)
            i, j = row * height, column * width
            own = TileEpilogue(
                y=_from_pixel(out.y, i, j), bias=out.bias, residual=_from_pixel(out.residual, i, j),
                has_residual=out.has_residual, clamp=out.clamp,
            )  # fmt: skip
            if one_tile(advance(sums.data, index * sums.pitch), sums.plane, channels, own):
                return True  # the transforms would spread a NaN or infinity over the whole tile
        return False

    return Microkernel(outputs, down, across)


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
