"""Ranges, running totals, and the reductions of imported models, which are often of whole numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense, evaluate
from recaffe.operators.cpu.indexing import as_int64
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import Floats, Ints, advance
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, split_range, task_count
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.math.reductions import REDUCERS
from recaffe.operators.onnx.arithmetic import OnnxCumulative
from recaffe.operators.onnx.forms import OnnxReduce
from recaffe.operators.spec import FLOAT32, INT32, INT64, DType
from recaffe.operators.symbolic import arange
from recaffe.operators.tensor.fills import Range

_WHOLE = ("Sum", "Prod", "Max", "Min")


@NUMBA.kernel("Range", any_type=True)
def count(op: Range, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """Its inputs are known, or else it would have no shape. So it is a table."""
    (y,), settings = ctx.outputs, list(map(ctx.setting, range(len(ctx.inputs))))
    start, _, step = op.bounds([each.values()[0] for each in settings])
    if y.dtype not in (FLOAT32, INT32, INT64) or max(abs(start), abs(step) * y.size) > 2**52:
        return None
    return [Buffer.holding((start + step * arange(y.size)).astype(y.dtype))]


def _whole(ctx: LoweringContext, y: Buffer, dtype: DType) -> Buffer:
    """From the int64 in which all whole numbers are worked out."""
    return y if y.dtype == dtype else evaluate(ctx, Buffer.new(y.shape, dtype), tensor(y).astype(dtype))


@functools.cache
def running_microkernel(dtype: DType) -> Microkernel:
    Values: Any = Floats if dtype == FLOAT32 else Ints

    def running_sums(count: int, length: int, width: int, step: int, lag: int, x: Values, y: Values) -> None:
        """Down each of `count` matrices, with rows `step` apart. A `lag` leaves a row out of its sum."""
        for index in range(count):
            source, target = advance(x, index * length * width), advance(y, index * length * width)
            for i in range(width):
                target[i] = 0 if lag else source[i]
            for _ in range(1, length):
                source, last, target = advance(source, step), target, advance(target, step)
                for i in range(width):
                    target[i] = last[i] + source[i - lag]

    return Microkernel(running_sums, dtype)


@NUMBA.kernel("OnnxCumulative", any_type=True)
def cumulative(op: OnnxCumulative, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, axis = ctx.inputs[0], op.along(ctx.inputs[0].ndim, ctx.setting(1))
    if op.reducer != "Sum" or (x.dtype.kind == "f" and x.dtype != FLOAT32):
        return None
    x = dense(ctx, x) if x.dtype == FLOAT32 else as_int64(ctx, x)
    y, length, width = Buffer.new(x.shape, x.dtype), x.shape[axis], math.prod(x.shape[axis + 1 :])
    first, number = split_range(math.prod(x.shape[:axis]), task_count(ctx, 2 * x.size))
    start, step = (first * length + op.reverse * (length - 1)) * width, -width if op.reverse else width
    sums = running_microkernel(x.dtype)
    launch(ctx, sums(number, length, width, step, op.exclusive * step, Pointer(x, start), Pointer(y, start)))
    return [_whole(ctx, y, ctx.outputs[0].dtype)]


@Microkernel
def _reduce_rows(kind: int, count: int, width: int, x: Ints, y: Ints) -> None:
    """`kind` is a place in `_WHOLE`."""
    for row in range(count):
        total = x[row * width]
        for at in range(row * width + 1, (row + 1) * width):
            total = (total + x[at], total * x[at], max(total, x[at]), min(total, x[at]))[kind]
        y[row] = total


@NUMBA.kernel("OnnxReduce", any_type=True, prologue=True)
def reduce(op: OnnxReduce, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, (spec,) = ctx.inputs[0], ctx.outputs
    axes = op.reduced(x.ndim, *map(ctx.setting, range(1, len(ctx.inputs))))
    if x.dtype == FLOAT32 and axes and op.reducer in (*REDUCERS, "SumSquare"):
        values = ctx.expression(x)
        terms = values * values if op.reducer == "SumSquare" else values
        return [reduce_axes(ctx, op.reducer.removesuffix("Square"), terms, axes).reshaped(*spec.shape)]
    if x.dtype.kind == "f" or x.dtype == np.uint64 or op.reducer not in _WHOLE:
        return None
    x = as_int64(ctx, x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes]))
    y, width = Buffer.new(spec.shape, INT64), x.size // spec.size
    row, number = split_range(y.size, task_count(ctx, x.size))
    launch(
        ctx, _reduce_rows(_WHOLE.index(op.reducer), number, width, Pointer(x, row * width), Pointer(y, row))
    )
    return [_whole(ctx, y, spec.dtype)]
