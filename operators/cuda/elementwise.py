"""Element-by-element operators and their gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, fill, mapped
from recaffe.operators.cuda.movement import dense
from recaffe.operators.cuda.reductions import sum_to
from recaffe.operators.cuda.scalars import (
    ONE,
    ZERO,
    Coordinate,
    Pointer,
    Real,
    along,
    at_least,
    device_function,
)
from recaffe.operators.cuda.templates import Map
from recaffe.operators.layout import Ordered
from recaffe.operators.spec import Shape

# Each is a function of three values. The compiler drops the loads of those that it ignores.
FUNCTIONS: dict[str, Callable[[Real, Real, Real], Real]] = {
    "Add": lambda a, b, c: a + b,
    "Sub": lambda a, b, c: a - b,
    "Mul": lambda a, b, c: a * b,
    "Div": lambda a, b, c: a / b,
    "Affine": lambda a, b, c: a * b + c,
    "Where": lambda a, b, c: b if a > ZERO else b * c,
    "Sigmoid": lambda a, b, c: ONE / (ONE + math.exp(-a)),
    "Tanh": lambda a, b, c: math.tanh(a),
    "Exp": lambda a, b, c: math.exp(a),
    "Log": lambda a, b, c: math.log(a),
    "Sqrt": lambda a, b, c: math.sqrt(a),
    "Rsqrt": lambda a, b, c: ONE / math.sqrt(a),
    "ReluGradient": lambda y, dy, c: dy if y > ZERO else ZERO,
    "SigmoidGradient": lambda y, dy, c: dy * y * (ONE - y),
    "TanhGradient": lambda y, dy, c: dy * (ONE - y * y),
    "DivisorGradient": lambda dy, y, b: -dy * y / b,
    "SlopeGradient": lambda x, dy, c: ZERO if x > ZERO else x * dy,
}

# A tensor, and which of its values an output reads.
Operand = tuple[Pointer, Coordinate]


@functools.cache
def _mapping(name: str) -> Map:
    function = device_function(FUNCTIONS[name])

    def apply(i: int, a: Operand, b: Operand, c: Operand, floor: Real) -> tuple[int, Real]:
        return i, at_least(function(a[0][along(i, a[1])], b[0][along(i, b[1])], c[0][along(i, c[1])]), floor)

    return Map(apply, name)


def _operand(ctx: LoweringContext, x: Buffer | float, shape: Shape) -> Operand:
    x = x if isinstance(x, Buffer) else ctx.compiler.table(np.full, (), np.float32(x))
    spread = x.broadcast_to(shape)
    varying = [axis for axis, stride in enumerate(spread.strides) if stride] or [len(shape)]
    if x.size == math.prod(shape) or x.size != math.prod(shape[varying[0] : varying[-1] + 1]):
        return dense(ctx, spread), Coordinate.of(1, spread.size)
    return x, Coordinate.of(math.prod(shape[varying[-1] + 1 :]), x.size)


def apply(
    ctx: LoweringContext, name: str, shape: Shape, *operands: Buffer | float, floor: float = -math.inf
) -> Buffer:
    """max(FUNCTIONS[name](*operands), floor), with the operands broadcast to `shape`."""
    given = [_operand(ctx, x, shape) for x in operands]
    return mapped(ctx, _mapping(name), Buffer.new(shape), *(given * 3)[:3], floor)


def _finish(ctx: LoweringContext, name: str, *operands: Buffer | float) -> Sequence[Buffer]:
    return [apply(ctx, name, ctx.outputs[0].shape, *operands, floor=ctx.floor(ctx.after))]


def per_channel(op: Ordered, values: Buffer, ndim: int) -> Buffer:
    return values.reshaped() if values.size == 1 else values.reshaped(*op.channel_shape(values.size, ndim))


@CUDA.kernel(
    "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Rsqrt", "ReluGradient", "SigmoidGradient", "TanhGradient"
)
def function(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, op.type_name, *ctx.inputs)


@CUDA.kernel("Relu")
def relu(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [apply(ctx, "Mul", ctx.outputs[0].shape, ctx.inputs[0], 1.0, floor=0.0)]


@CUDA.kernel("Sqr", "Negative")
def product(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, "Mul", ctx.inputs[0], ctx.inputs[0] if op.type_name == "Sqr" else -1.0)


@CUDA.kernel("Scale", after=["Relu"])
def scale(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, "Affine", ctx.inputs[0], op.scale, op.shift)


@CUDA.kernel("AffineChannel", after=["Relu"])
def affine_channel(op: Ordered, ctx: LoweringContext) -> Sequence[Buffer]:
    x, *parameters = ctx.inputs
    return _finish(ctx, "Affine", x, *(per_channel(op, values, x.ndim) for values in parameters))


@CUDA.kernel("AffineChannelGradient")
def affine_channel_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    given = op.named(ctx.inputs)
    dy, gain = given["dy"], per_channel(op.forward, given["scale"], given["dy"].ndim)
    terms = [apply(ctx, "Mul", dy.shape, dy, given["x"]), dy] if "x" in given else []
    sums = [sum_to(ctx, term, gain.shape).reshaped(*given["scale"].shape) for term in terms]
    return [apply(ctx, "Mul", dy.shape, dy, gain), *sums]


@CUDA.kernel("LeakyRelu", "PRelu")
def leaky(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, *slope = ctx.inputs
    return _finish(ctx, "Where", x, x, per_channel(op, slope[0], x.ndim) if slope else op.alpha)


@CUDA.kernel("LeakyReluGradient")
def leaky_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _finish(ctx, "Where", *ctx.inputs, op.forward.alpha)


@CUDA.kernel("PReluGradient")
def prelu_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    _, dy, x, given = ctx.inputs
    slope = per_channel(op.forward, given, x.ndim)
    dslope = sum_to(ctx, apply(ctx, "SlopeGradient", x.shape, x, dy), slope.shape)
    return [apply(ctx, "Where", x.shape, x, dy, slope), dslope.reshaped(*given.shape)]


@CUDA.kernel("Add", "Sub", "Mul", "Div", after=["Relu"])
def arithmetic(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b = ctx.inputs
    return _finish(ctx, op.type_name, a, b.reshaped(*op.aligned(a.shape, b.shape)))


@CUDA.kernel("AddGradient", "SubGradient", "MulGradient", "DivGradient")
def arithmetic_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (dy, a, given), kind = ctx.inputs[:3], op.forward.type_name
    if kind == "Div" and len(ctx.inputs) == 3:  # the older form, which has other inputs
        return None
    b = given.reshaped(*op.forward.aligned(a.shape, given.shape))
    da = apply(ctx, kind, dy.shape, dy, b) if kind in ("Mul", "Div") else dy
    if kind == "Div":
        db = apply(ctx, "DivisorGradient", dy.shape, dy, ctx.inputs[3], b)
    else:
        db = dy if kind == "Add" else apply(ctx, "Mul", dy.shape, dy, a if kind == "Mul" else -1.0)
    return [sum_to(ctx, da, a.shape), sum_to(ctx, db, b.shape).reshaped(*given.shape)]


@CUDA.kernel("Sum", after=["Relu"])
def add_all(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    total, *terms = ctx.inputs
    for term in terms[:-1]:
        total = apply(ctx, "Add", total.shape, total, term)
    return _finish(ctx, "Add", total, terms[-1] if terms else 0.0)


@CUDA.kernel("ConstantFill", "ZerosLike")
def constant(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    value = float(getattr(op, "value", None) or 0)
    return None if len(ctx.inputs) > 1 else [fill(ctx, Buffer.new(ctx.outputs[0].shape), value)]
