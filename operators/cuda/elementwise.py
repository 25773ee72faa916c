"""Element-by-element operators and their gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import Site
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


def _operand(site: Site, x: Buffer | float, shape: Shape) -> Operand:
    x = x if isinstance(x, Buffer) else site.plan.table(np.full, (), np.float32(x))
    spread = x.broadcast_to(shape)
    varying = [axis for axis, stride in enumerate(spread.strides) if stride] or [len(shape)]
    if x.size == math.prod(shape) or x.size != math.prod(shape[varying[0] : varying[-1] + 1]):
        return dense(site, spread), Coordinate.of(1, spread.size)
    return x, Coordinate.of(math.prod(shape[varying[-1] + 1 :]), x.size)


def apply(site: Site, name: str, shape: Shape, *operands: Buffer | float, floor: float = -math.inf) -> Buffer:
    """max(FUNCTIONS[name](*operands), floor), with the operands broadcast to `shape`."""
    given = [_operand(site, x, shape) for x in operands]
    return mapped(site, _mapping(name), Buffer.new(shape), *(given * 3)[:3], floor)


def _finish(site: Site, name: str, *operands: Buffer | float) -> Sequence[Buffer]:
    return [apply(site, name, site.outputs[0].shape, *operands, floor=site.floor(site.after))]


def per_channel(op: Ordered, values: Buffer, ndim: int) -> Buffer:
    return values.reshaped() if values.size == 1 else values.reshaped(*op.channel_shape(values.size, ndim))


@CUDA.kernel(
    "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Rsqrt", "ReluGradient", "SigmoidGradient", "TanhGradient"
)
def function(op: Any, site: Site) -> Sequence[Buffer]:
    return _finish(site, op.type_name, *site.inputs)


@CUDA.kernel("Relu")
def relu(op: Any, site: Site) -> Sequence[Buffer]:
    return [apply(site, "Mul", site.outputs[0].shape, site.inputs[0], 1.0, floor=0.0)]


@CUDA.kernel("Sqr", "Negative")
def product(op: Any, site: Site) -> Sequence[Buffer]:
    return _finish(site, "Mul", site.inputs[0], site.inputs[0] if op.type_name == "Sqr" else -1.0)


@CUDA.kernel("Scale", after=["Relu"])
def scale(op: Any, site: Site) -> Sequence[Buffer]:
    return _finish(site, "Affine", site.inputs[0], op.scale, op.shift)


@CUDA.kernel("AffineChannel", after=["Relu"])
def affine_channel(op: Ordered, site: Site) -> Sequence[Buffer]:
    x, *parameters = site.inputs
    return _finish(site, "Affine", x, *(per_channel(op, values, x.ndim) for values in parameters))


@CUDA.kernel("AffineChannelGradient")
def affine_channel_gradient(op: Any, site: Site) -> Sequence[Buffer]:
    given = op.named(site.inputs)
    dy, gain = given["dy"], per_channel(op.forward, given["scale"], given["dy"].ndim)
    terms = [apply(site, "Mul", dy.shape, dy, given["x"]), dy] if "x" in given else []
    sums = [sum_to(site, term, gain.shape).reshaped(*given["scale"].shape) for term in terms]
    return [apply(site, "Mul", dy.shape, dy, gain), *sums]


@CUDA.kernel("LeakyRelu", "PRelu")
def leaky(op: Any, site: Site) -> Sequence[Buffer]:
    x, *slope = site.inputs
    return _finish(site, "Where", x, x, per_channel(op, slope[0], x.ndim) if slope else op.alpha)


@CUDA.kernel("LeakyReluGradient")
def leaky_gradient(op: Any, site: Site) -> Sequence[Buffer]:
    return _finish(site, "Where", *site.inputs, op.forward.alpha)


@CUDA.kernel("PReluGradient")
def prelu_gradient(op: Any, site: Site) -> Sequence[Buffer]:
    _, dy, x, given = site.inputs
    slope = per_channel(op.forward, given, x.ndim)
    dslope = sum_to(site, apply(site, "SlopeGradient", x.shape, x, dy), slope.shape)
    return [apply(site, "Where", x.shape, x, dy, slope), dslope.reshaped(*given.shape)]


@CUDA.kernel("Add", "Sub", "Mul", "Div", after=["Relu"])
def arithmetic(op: Any, site: Site) -> Sequence[Buffer]:
    a, b = site.inputs
    return _finish(site, op.type_name, a, b.reshaped(*op.aligned(a.shape, b.shape)))


@CUDA.kernel("AddGradient", "SubGradient", "MulGradient", "DivGradient")
def arithmetic_gradient(op: Any, site: Site) -> Sequence[Buffer] | None:
    (dy, a, given), kind = site.inputs[:3], op.forward.type_name
    if kind == "Div" and len(site.inputs) == 3:  # the older form, which has other inputs
        return None
    b = given.reshaped(*op.forward.aligned(a.shape, given.shape))
    da = apply(site, kind, dy.shape, dy, b) if kind in ("Mul", "Div") else dy
    if kind == "Div":
        db = apply(site, "DivisorGradient", dy.shape, dy, site.inputs[3], b)
    else:
        db = dy if kind == "Add" else apply(site, "Mul", dy.shape, dy, a if kind == "Mul" else -1.0)
    return [sum_to(site, da, a.shape), sum_to(site, db, b.shape).reshaped(*given.shape)]


@CUDA.kernel("Sum", after=["Relu"])
def add_all(op: Any, site: Site) -> Sequence[Buffer]:
    total, *terms = site.inputs
    for term in terms[:-1]:
        total = apply(site, "Add", total.shape, total, term)
    return _finish(site, "Add", total, terms[-1] if terms else 0.0)


@CUDA.kernel("ConstantFill", "ZerosLike")
def constant(op: Any, site: Site) -> Sequence[Buffer] | None:
    value = float(getattr(op, "value", None) or 0)
    return None if len(site.inputs) > 1 else [fill(site, Buffer.new(site.outputs[0].shape), value)]
