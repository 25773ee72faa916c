"""Element-by-element kernels, and the copies that change a tensor's layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer, merged
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    Floats,
    Vector,
    advance,
    at_least,
    load,
    magnitude,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    transpose_square,
    where_positive,
)
from recaffe.operators.cpu.jit.vector_math import erfc, exp, expm1, log, tanh
from recaffe.operators.cpu.launch import (
    NUMBA,
    Pointer,
    filled,
    launch,
    row_offsets,
    split_range,
    task_count,
    task_grid,
)
from recaffe.operators.cpu.records import Rows, StridedRows, rows_of, strided_rows_of
from recaffe.operators.layout import Ordered
from recaffe.operators.math.activations import Gelu
from recaffe.operators.math.binary import Binary
from recaffe.operators.spec import FLOAT32
from recaffe.operators.symbolic import gcd, select

# Each is a function of three vectors. The compiler drops the loads of those that it ignores.
FUNCTIONS: dict[str, Callable[[Vector, Vector, Vector], Vector]] = {
    "Copy": lambda a, b, c: a,
    "Add": lambda a, b, c: a + b,
    "Sub": lambda a, b, c: a - b,
    "Mul": lambda a, b, c: a * b,
    "Div": lambda a, b, c: a / b,
    "Affine": lambda a, b, c: a * b + c,
    "PRelu": lambda a, b, c: where_positive(a, a, a * b),
    "Sigmoid": lambda a, b, c: 1 / (1 + exp(0 - a)),
    "Tanh": lambda a, b, c: tanh(a),
    "Exp": lambda a, b, c: exp(a),
    "Log": lambda a, b, c: log(a),
    "Negative": lambda a, b, c: a * -1,
    "Reciprocal": lambda a, b, c: 1 / a,
    "Sqr": lambda a, b, c: a * a,
    "Sqrt": lambda a, b, c: sqrt(a),
    "Rsqrt": lambda a, b, c: 1 / sqrt(a),
    "Abs": lambda a, b, c: magnitude(a),
    "Max": lambda a, b, c: maximum(a, b),
    "Min": lambda a, b, c: minimum(a, b),
    "Clip": lambda a, b, c: minimum(maximum(a, b), c),
    "HardSigmoid": lambda a, b, c: minimum(at_least(a * b + c, 0), splat(1)),
    "Elu": lambda a, b, c: where_positive(a, a * b, expm1(a) * c),
    "Swish": lambda a, b, c: a / (1 + exp(0 - a)),
    "Gelu": lambda a, b, c: a * 0.5 * erfc(a * -math.sqrt(0.5)),
    "ReluGradient": lambda y, dy, c: where_positive(y, dy, 0),
    "SigmoidGradient": lambda y, dy, c: dy * y * (1 - y),
    "TanhGradient": lambda y, dy, c: dy * (1 - y * y),
}


@inline
def _operand(row: Floats, step: int, index: int, count: int) -> Vector:
    return load(row, index, count) if step else splat(row[0])


@functools.cache
def map_microkernel(name: str) -> Microkernel:
    function = inline(FUNCTIONS[name])

    def apply(
        rows: int, width: int, floor: float, y: Rows, a: StridedRows, b: StridedRows, c: StridedRows
    ) -> None:
        """Each operand's step is 1, or 0 to broadcast."""
        for row in range(rows):
            out, first = advance(y.data, y.offsets[row]), advance(a.data, a.offsets[row])
            second, third = advance(b.data, b.offsets[row]), advance(c.data, c.offsets[row])
            for i in range(0, width, LANES):
                left = width - i
                value = function(
                    _operand(first, a.step, i, left),
                    _operand(second, b.step, i, left),
                    _operand(third, c.step, i, left),
                )
                store(out, i, at_least(value, floor), left)

    return Microkernel(apply, name)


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


def apply(ctx: LoweringContext, name: str, y: Buffer, *operands: Buffer, floor: float = -np.inf) -> None:
    """y = max(FUNCTIONS[name](*operands), floor). The operands are broadcast to y's shape."""
    out, *views = merged(y, *(operand.broadcast_to(y.shape) for operand in operands))
    if not out.runs_along(-1):  # a lone column of something wider
        out, *views = (view.reshaped(*view.shape, 1) for view in (out, *views))
    rows, width = out.size // out.shape[-1], out.shape[-1]
    row, count, column, length = _grid(ctx, rows, width, 3 * rows * -(-width // LANES) * (1 + len(views)))
    sources = []
    for view in views:
        if view.strides[-1] and not view.runs_along(-1):
            view = copy(ctx, view, Buffer.new(view.shape))
        step = int(bool(view.strides[-1] and width > 1))
        sources.append(strided_rows_of(ctx, view, row, column, step))
    a, b, c = (sources * 3)[:3]
    launch(ctx, map_microkernel(name)(count, length, floor, y=rows_of(ctx, out, row, column), a=a, b=b, c=c))


def _matrices(ctx: LoweringContext, x: Buffer, first: Any, shift: Any, pitch: int) -> StridedRows:
    """The matrices in the last two axes, for `transpose`."""
    return StridedRows(
        data=Pointer(x, shift), offsets=Pointer(row_offsets(ctx, x[..., 0]), first), step=pitch
    )


def copy(ctx: LoweringContext, x: Buffer, y: Buffer) -> Buffer:
    """Copy between any two layouts."""
    target, source = merged(y, x)
    if source.strides[-1] in (0, 1) and target.runs_along(-1):
        apply(ctx, "Copy", target, source)
    elif 1 in source.strides and target.runs_along(-1):
        along = source.strides.index(1)
        axes = [*(axis for axis in range(source.ndim - 1) if axis != along), source.ndim - 1, along]
        source, target = source.transpose(axes), target.transpose(axes)
        *outer, rows, columns = source.shape
        tasks = task_count(ctx, x.size / 2)
        parts = -(-tasks // math.prod(outer))
        cuts = (
            split_range(rows, select(rows > columns, parts, 1), LANES),
            split_range(columns, select(rows > columns, 1, parts), LANES),
        )
        first, count, i, height, j, width = task_grid(split_range(math.prod(outer), tasks), *cuts)
        read = _matrices(ctx, source, first, i * source.strides[-2] + j, source.strides[-2])
        write = _matrices(ctx, target, first, j * target.strides[-1] + i, target.strides[-1])
        launch(ctx, transpose(count=count, rows=height, columns=width, x=read, y=write))
    else:
        row, count, column, length = _grid(ctx, x.size // source.shape[-1], source.shape[-1], 2 * x.size)
        read, write = (strided_rows_of(ctx, b, row, column, b.strides[-1]) for b in (source, target))
        launch(ctx, _copy_strided(rows=count, width=length, x=read, y=write))
    return y


NUMBA.copy = copy


def dense(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x laid out like a C-contiguous array, copied if it has to be."""
    return x if x.is_dense else copy(ctx, x, Buffer.new(x.shape))


def in_rows(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x with its last axis contiguous, copied if it has to be."""
    return x if x.runs_along(-1) else copy(ctx, x, Buffer.new(x.shape))


def reshaped(ctx: LoweringContext, x: Buffer, *shape: int) -> Buffer:
    return x.reshape(shape) or dense(ctx, x).reshaped(*shape)


def per_channel(ctx: LoweringContext, op: Ordered, values: Buffer, ndim: int) -> Buffer:
    """A vector, shaped to broadcast along the channels of a tensor in the operator's order."""
    return reshaped(ctx, values, *op.channel_shape(values.size, ndim))


def _finish(
    ctx: LoweringContext, name: str, *operands: Buffer, floor: float | None = None
) -> Sequence[Buffer]:
    """Compute the output, laid out like the first operand that has its shape."""
    shape = ctx.outputs[0].shape
    y = ctx.output(next((x.order for x in operands if x.shape == shape), range(len(shape))))
    apply(ctx, name, y, *operands, floor=ctx.floor(ctx.after) if floor is None else floor)
    return [y]


@NUMBA.kernel("Relu")
def relu(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, "Copy", *ctx.inputs, floor=0)


@NUMBA.kernel(
    "Sigmoid", "Tanh", "Exp", "Log", "Negative", "Reciprocal", "Sqr", "Sqrt", "Rsqrt", "Abs", "Swish"
)
@NUMBA.kernel("ReluGradient", "SigmoidGradient", "TanhGradient")
def function(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, op.type_name, *ctx.inputs)


@NUMBA.kernel("Add", "Sub", "Mul", "Div", after=["Relu"])
def arithmetic(op: Binary, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b = ctx.inputs
    return _finish(ctx, op.type_name, a, b.reshaped(*op.aligned(a.shape, b.shape)))


@NUMBA.kernel("Sum", "Max", "Min", after=["Relu"])
def combine(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (total, *terms), name = ctx.inputs, "Add" if op.type_name == "Sum" else op.type_name
    for term in terms[:-1]:
        earlier, total = total, Buffer.new(total.shape, order=total.order)
        apply(ctx, name, total, earlier, term)
    return _finish(ctx, name if terms else "Copy", total, *terms[-1:])


# The operators that are one of FUNCTIONS, given the numbers that follow from their arguments.
_WITH_NUMBERS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "Scale": lambda op: ("Affine", op.scale, op.shift),
    "LeakyRelu": lambda op: ("PRelu", op.alpha),
    "Clip": lambda op: ("Clip", *op.bounds(FLOAT32)),
    "ReluN": lambda op: ("Clip", 0, op.n),
    "HardSigmoid": lambda op: ("HardSigmoid", op.alpha, op.beta),
    "Elu": lambda op: ("Elu", 1, op.alpha),
    "Selu": lambda op: ("Elu", op.scale, op.scale * op.alpha),
}


@NUMBA.kernel(*_WITH_NUMBERS, after=["Relu"])
def with_numbers(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    name, *numbers = _WITH_NUMBERS[op.type_name](op)
    return _finish(ctx, name, ctx.inputs[0], *(filled(ctx, number, 1).reshaped() for number in numbers))


@NUMBA.kernel("Gelu")
def gelu(op: Gelu, ctx: LoweringContext) -> Sequence[Buffer] | None:
    return None if op.fast_gelu else _finish(ctx, "Gelu", *ctx.inputs)


@NUMBA.kernel("AffineChannel", after=["Relu"])
def affine_channel(op: Ordered, ctx: LoweringContext) -> Sequence[Buffer]:
    x, *parameters = ctx.inputs
    return _finish(ctx, "Affine", x, *(per_channel(ctx, op, values, x.ndim) for values in parameters))


@NUMBA.kernel("PRelu")
def prelu(op: Ordered, ctx: LoweringContext) -> Sequence[Buffer]:
    x, slope = ctx.inputs
    return _finish(
        ctx, "PRelu", x, slope.reshaped() if slope.size == 1 else per_channel(ctx, op, slope, x.ndim)
    )
