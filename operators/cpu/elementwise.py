"""Evaluating expressions over whole tensors, and the copies that change a tensor's layout."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer, merged
from recaffe.operators.backend.expression import Expression, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import I64, Floats, Simd, advance, instruction, transpose_square
from recaffe.operators.cpu.launch import (
    NUMBA,
    Pointer,
    launch,
    row_offsets,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.cpu.records import StridedRows, strided_rows_of
from recaffe.operators.spec import FLOAT32
from recaffe.operators.symbolic import gcd, select

NARROW = 4  # a side of a matrix that is transposed in registers, with no lanes to spare


@inline
def transpose_matrix(x: Floats, x_pitch: int, y: Floats, y_pitch: int, rows: int, columns: int) -> None:
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            source, target = advance(x, i * x_pitch + j), advance(y, j * y_pitch + i)
            transpose_square(source, x_pitch, target, y_pitch, rows - i, columns - j)


@Microkernel
def transpose(count: int, rows: int, columns: int, x: StridedRows, y: StridedRows) -> None:
    """`count` matrices, which start at the offsets, and whose rows are a step apart."""
    for index in range(count):
        for j in range(0, columns, 4 * LANES):  # a strip at a time, so that y is written in order
            source, target = (
                advance(x.data, x.offsets[index] + j),
                advance(y.data, y.offsets[index] + j * y.step),
            )
            transpose_matrix(source, x.step, target, y.step, rows, min(columns - j, 4 * LANES))


@functools.cache
def interleaver(ways: int, undo: bool) -> Callable[..., None]:
    """An instruction that puts `count` values of rows a `pitch` apart side by side; or with `undo`, apart."""
    picks = np.arange(ways * LANES).reshape((LANES, ways) if undo else (ways, LANES)).T.reshape(ways, LANES)

    @instruction("void")
    def one_vector(simd: Simd, x: Any, y: Any, pitch: Any, count: Any) -> None:
        b, total = simd.builder, simd.builder.mul(count, I64(ways))
        apart = [(b.mul(pitch, I64(k)), count) for k in range(ways)]
        together = [(I64(at), b.sub(total, I64(at))) for at in range(0, ways * LANES, LANES)]
        read, written = (together, apart) if undo else (apart, together)
        vectors = [simd.load(simd.at(x, at), left) for at, left in read]
        whole = simd.joined((vectors * 2)[: 1 << (ways - 1).bit_length()])
        for (at, left), lanes in zip(written, picks.tolist()):
            simd.store(simd.at(y, at), simd.shuffle(whole, whole, lanes), left)

    return one_vector


@functools.cache
def interleaving(ways: int, undo: bool) -> Microkernel:
    """`transpose`, where y's rows have `ways` values and lie end to end; or with `undo`, x's."""
    one_vector = interleaver(ways, undo)
    x_step, y_step = (ways, 1) if undo else (1, ways)

    def interleave(count: int, rows: int, columns: int, x: StridedRows, y: StridedRows) -> None:
        length, pitch = (rows, y.step) if undo else (columns, x.step)
        for index in range(count):
            source, target = advance(x.data, x.offsets[index]), advance(y.data, y.offsets[index])
            for i in range(0, length, LANES):
                one_vector(advance(source, i * x_step), advance(target, i * y_step), pitch, length - i)

    return Microkernel(interleave, ways, undo)


@Microkernel
def _copy_strided(rows: int, width: int, x: StridedRows, y: StridedRows) -> None:
    for row in range(rows):
        for i in range(width):
            y.data[y.offsets[row] + i * y.step] = x.data[x.offsets[row] + i * x.step]


def _grid(ctx: LoweringContext, rows: int, width: int, cycles: float) -> list[Any]:
    """Tasks over rows, which are cut as well if there are too few of them."""
    tasks = task_count(ctx, cycles)
    return task_grid(
        split_range(rows, tasks),
        split_range(width, select(rows >= 2 * tasks, 1, -(-tasks // gcd(rows, tasks))), LANES),
    )


def evaluate(ctx: LoweringContext, y: Buffer, value: Expression) -> Buffer:
    """Write an expression, which is broadcast to y's shape."""
    evaluate_all(ctx, [y], [value])
    return y


def evaluate_all(ctx: LoweringContext, targets: Sequence[Buffer], values: Sequence[Expression]) -> None:
    run_loop(ctx, Loop.of(targets, values))


def run_loop(ctx: LoweringContext, loop: Loop) -> None:
    """In a launch of its own, in the order in which its first target lies in memory."""
    views, count = merged(*loop.targets, *loop.tensors), len(loop.targets)
    if not all(y.runs_along(-1) for y in views[:count]):  # a lone column of something wider
        views = [view.reshaped(*view.shape, 1) for view in views]
    loop = replace(loop, targets=views[:count], tensors=[vectorizable(ctx, x) for x in views[count:]])
    rows, width = math.prod(views[0].shape[:-1]), views[0].shape[-1]
    launch(ctx, loop.call(ctx, _grid(ctx, rows, width, rows * -(-width // LANES) * loop.cycles)))


def vectorizable(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x, or a copy if transposing it is quicker than gathering along its last axis."""
    is_turned = x.dtype == FLOAT32 and x.strides[-1] and not x.runs_along(-1) and not x.is_broadcast
    return copy(ctx, x, Buffer.new(x.shape)) if is_turned and _transposing_pays(x) else x


def _transposing_pays(x: Buffer) -> bool:
    """Whether it runs along some axis that is long, or whose rows lie end to end along the last."""
    length = x.shape[x.strides.index(1)] if 1 in x.strides else 0
    return bool(length > NARROW or length == x.strides[-1])


def _matrices(ctx: LoweringContext, x: Buffer, first: Any, shift: Any, pitch: int) -> StridedRows:
    """The matrices in the last two axes, for `transpose`."""
    return StridedRows(
        data=Pointer(x, shift), offsets=Pointer(row_offsets(ctx, x[..., 0]), first), step=pitch
    )


def copy(ctx: LoweringContext, x: Buffer, y: Buffer) -> Buffer:
    """Copy between any two layouts."""
    target, source = merged(y, x)
    if x.dtype != FLOAT32:
        bits = np.dtype(f"u{x.dtype.itemsize}")
        evaluate(ctx, replace(target, dtype=bits), tensor(replace(source, dtype=bits)))
    elif not target.runs_along(-1):
        row, count, column, length = _grid(ctx, x.size // source.shape[-1], source.shape[-1], 2 * x.size)
        read, write = (strided_rows_of(ctx, b, row, column, b.strides[-1]) for b in (source, target))
        launch(ctx, _copy_strided(rows=count, width=length, x=read, y=write))
    elif source.strides[-1] in (0, 1) or not _transposing_pays(source):
        evaluate(ctx, target, tensor(source))
    else:
        along = source.strides.index(1)
        axes = [*(axis for axis in range(source.ndim - 1) if axis != along), source.ndim - 1, along]
        _transpose_all(ctx, source.transpose(axes), target.transpose(axes))
    return y


def _transpose_all(ctx: LoweringContext, source: Buffer, target: Buffer) -> None:
    """The source runs along its last axis, and the target along the one before."""
    *outer, rows, columns = source.shape
    microkernel, tasks = transpose, task_count(ctx, source.size / 2)
    if rows <= NARROW and target.strides[-1] == rows:
        microkernel = interleaving(int(rows), False)
    elif columns <= NARROW and source.strides[-2] == columns:
        microkernel = interleaving(int(columns), True)
    parts = -(-tasks // math.prod(outer))
    cuts = (
        split_range(rows, select(rows > columns, parts, 1), LANES),
        split_range(columns, select(rows > columns, 1, parts), LANES),
    )
    first, count, i, height, j, width = task_grid(split_range(math.prod(outer), tasks), *cuts)
    read = _matrices(ctx, source, first, i * source.strides[-2] + j, source.strides[-2])
    write = _matrices(ctx, target, first, j * target.strides[-1] + i, target.strides[-1])
    launch(ctx, microkernel(count=count, rows=height, columns=width, x=read, y=write))


NUMBA.copy = copy


def dense(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x laid out like a C-contiguous array, copied if it has to be."""
    return x if x.is_dense else copy(ctx, x, Buffer.new(x.shape, x.dtype))


def in_rows(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x with its last axis contiguous, copied if it has to be."""
    return x if x.runs_along(-1) else copy(ctx, x, Buffer.new(x.shape, x.dtype))


def reshaped(ctx: LoweringContext, x: Buffer, *shape: int) -> Buffer:
    return x.reshape(shape) or dense(ctx, x).reshaped(*shape)
