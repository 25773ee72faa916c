"""Softmax and its logarithm, row by row."""

import functools
from collections.abc import Sequence

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    MANY,
    Floats,
    Vector,
    advance,
    at_least,
    keep,
    largest,
    load,
    load_many,
    splat,
    splat_many,
    store,
    total,
    where_positive,
)
from recaffe.operators.cpu.jit.vector_math import exp, log1p
from recaffe.operators.cpu.launch import NUMBA, last_axis_order, launch, scratch, split_range, task_count
from recaffe.operators.cpu.records import Rows, rows_of
from recaffe.operators.onnx.forms import OnnxLogSoftmax
from recaffe.operators.spec import Array

# Each pass goes over several rows before the next begins, so that none waits for the one before.
_BLOCK_ROWS, _BLOCK_VALUES = 16, 4096
_RUN = 32 * MANY  # values summed in float32 before the total moves to float64


@inline
def _largest(x: Floats, size: int) -> float:
    """It may miss a NaN, which then turns up in the sum."""
    many, rest, whole = splat_many(-np.inf), splat(-np.inf), size - size % MANY
    for i in range(0, whole, MANY):
        many = at_least(many, load_many(x, i))
    for i in range(whole, size, LANES):
        rest = at_least(rest, keep(load(x, i, size - i), size - i, -np.inf))
    return max(largest(many), largest(rest))  # type: ignore[no-any-return]


@functools.cache
def softmax_microkernel(is_log: bool) -> Microkernel:
    @inline
    def term(shifted: Vector, y: Floats, i: int, count: int) -> tuple[Vector, Vector]:
        """For a logarithm, the terms that are 1 are counted apart, which keeps the digits of the others."""
        power = exp(shifted)
        store(y, i, shifted if is_log else power, count)
        ones = where_positive(shifted + 1e-30, 1.0, 0.0) if is_log else where_positive(shifted, 0.0, 0.0)
        return power - ones, ones

    @inline
    def exponentials(x: Floats, y: Floats, size: int, top: float) -> float:
        """Gives their sum, or for a logarithm that less 1."""
        whole, others, ones = size - size % MANY, 0.0, 0.0
        for first in range(0, whole, _RUN):
            sums = tops = splat_many(0.0)
            for i in range(first, min(first + _RUN, whole), MANY):
                small, one = term(load_many(x, i) - top, y, i, MANY)
                sums, tops = sums + small, tops + one
            others, ones = others + total(sums), ones + total(tops)
        rest = last_tops = splat(0.0)
        for i in range(whole, size, LANES):
            few, last = term(load(x, i, size - i) - top, y, i, size - i)
            rest, last_tops = rest + keep(few, size - i, 0.0), last_tops + keep(last, size - i, 0.0)
        return others + total(rest) + (ones + total(last_tops) - 1 if is_log else 0.0)  # type: ignore[no-any-return]

    def rows(count: int, size: int, x: Rows, y: Rows, spare: Floats) -> None:
        block = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // size))
        for first in range(0, count, block):
            number, sources, targets = (
                min(block, count - first),
                advance(x.offsets, first),
                advance(y.offsets, first),
            )
            for k in range(number):
                spare[k] = _largest(advance(x.data, sources[k]), size)
            for k in range(number):
                spare[k] = exponentials(
                    advance(x.data, sources[k]), advance(y.data, targets[k]), size, spare[k]
                )
            for k in range(number):
                row, change = (
                    advance(y.data, targets[k]),
                    log1p(splat(spare[k])) if is_log else splat(1 / spare[k]),
                )
                for i in range(0, size, LANES):
                    value = load(row, i, size - i)
                    store(row, i, value - change if is_log else value * change, size - i)

    return Microkernel(rows, is_log)


def softmax_call(
    ctx: LoweringContext, x: Buffer, y: Buffer, row: Array, count: Array, is_log: bool = False
) -> Invocation:
    """Along the last axis. y may be x."""
    source, target = rows_of(ctx, in_rows(ctx, x), row), rows_of(ctx, y, row)
    return softmax_microkernel(is_log)(count, y.shape[-1], source, target, scratch(ctx, _BLOCK_ROWS))


def softmax_rows(ctx: LoweringContext, x: Buffer, y: Buffer, is_log: bool = False) -> None:
    row, count = split_range(y.size // y.shape[-1], task_count(ctx, 2 * y.size))
    launch(ctx, softmax_call(ctx, x, y, row, count, is_log))


@NUMBA.kernel("OnnxLogSoftmax")
def log_softmax(op: OnnxLogSoftmax, ctx: LoweringContext) -> Sequence[Buffer]:
    order = last_axis_order(ctx.inputs[0].ndim, op.axis)
    y = ctx.output(order)
    softmax_rows(ctx, ctx.inputs[0].transpose(order), y.transpose(order), is_log=True)
    return [y]
