"""Export rules for the general forms that imported models have. Most are one ONNX operator again."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import require
from recaffe.operators.spec import FLOAT32, INT64
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.export_rules import aligned
from recaffe.runtime.onnx.writer import RULES, Writer, constant, dtype_of, ints, number, rule, spec

# Adding half a pixel and rounding is another rounding without it.
_ROUNDING_FROM_HALF_PIXEL = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}

RULES |= {
    "OnnxLogSoftmax": lambda g, op, x: g("LogSoftmax", x, axis=op.axis),
    "OnnxMatMulInteger": lambda g, op, a, b, *zeros: g("MatMulInteger", a, b, *map(g.single, zeros)),
    "OnnxMatMul": lambda g, op, a, b: g("MatMul", a, b),
    "OnnxSlice": lambda g, op, x, *settings: g("Slice", x, *_vectors(g, settings)),
}


def _attributes(op: Any) -> dict[str, Any]:
    """For a form whose arguments are ONNX's attributes, with the same defaults."""
    return {name: int(value) if isinstance(value, bool) else value for name, value in op.arguments().items()}


def _vectors(g: Writer, settings: Sequence[Value]) -> list[Value]:
    return [g.cast(x if not x.spec or x.spec.ndim == 1 else g.reshaped(x, [-1]), INT64) for x in settings]


def _with_rank(g: Writer, y: Value, x: Value, axes: Sequence[Value], change: int) -> Value:
    """If axes are fed, ONNX's shape inference does not count them to find the rank."""
    count = g.sizes.get(axes[0]) if axes and axes[0].constant is None else None
    if x.spec and count and count[0]:
        g.described(y, dtype_of(x), [None] * (x.spec.ndim + change * count[0]))
    return y


@rule("OnnxSqueeze")
def _squeeze(g: Writer, op: Any, x: Value, *axes: Value) -> Value:
    if axes and g.sizes.get(axes[0]) == (0,):
        return x
    return _with_rank(g, g("Squeeze", x, *_vectors(g, axes)), x, axes, -1)


@rule("OnnxUnsqueeze")
def _unsqueeze(g: Writer, op: Any, x: Value, *axes: Value) -> Value:
    return _with_rank(g, g("Unsqueeze", x, *_vectors(g, axes)), x, axes, 1)


@rule("OnnxReduce")
def _reduce(g: Writer, op: Any, x: Value, *axes: Value) -> Value:
    axes = () if axes and g.sizes.get(axes[0]) == (0,) else axes
    settings = dict(keepdims=int(op.keepdims), noop_with_empty_axes=int(op.noop_with_empty_axes))
    y = g(f"Reduce{op.reducer}", x, *_vectors(g, axes), **settings)
    return _with_rank(g, y, x, axes, 0 if op.keepdims else -1)


@rule("OnnxPad")
def _pad(g: Writer, op: Any, x: Value, pads: Value, value: Value, *axes: Value) -> Value:
    filling = g.reshaped(value, ()) if op.mode == "constant" else None
    y = g("Pad", x, *_vectors(g, [pads]), filling, *_vectors(g, axes), mode=op.mode)
    return _with_rank(g, y, x, axes, 0)


@rule("OnnxResize")
def _resize(g: Writer, op: Any, x: Value, amounts: Value, roi: Value | None = None) -> Value:
    settings = _attributes(op)
    if op.coordinate_transformation_mode == "tf_half_pixel_for_nn":  # which ONNX has withdrawn
        rounding = _ROUNDING_FROM_HALF_PIXEL.get(op.nearest_mode) if op.mode == "nearest" else None
        require(rounding, "opset 21 has nothing like tf_half_pixel_for_nn with this mode and rounding")
        settings |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": rounding}
    if dtype_of(amounts).kind != "f":
        y = g("Resize", x, roi, None, g.cast(amounts, INT64), **settings)
    elif op.nearest_mode != "simple" or op.mode != "nearest":
        y = g("Resize", x, roi, g.cast(amounts, FLOAT32), **settings | _unrounded(op))
    else:  # it rounds up where it shrinks, and down elsewhere
        scales = g.cast(amounts, FLOAT32)
        y = g("Resize", x, roi, g("Min", scales, 1.0), **settings | {"nearest_mode": "ceil"})
        y = g("Resize", y, roi, g("Max", scales, 1.0), **settings | {"nearest_mode": "floor"})
    return _with_rank(g, y, x, [amounts], 0)


def _unrounded(op: Any) -> dict[str, None]:
    return {} if op.mode == "nearest" else {"nearest_mode": None}


@rule("OnnxPoolIndex")
def _pool_index(g: Writer, op: Any, index: Value, x: Value) -> Value:
    index, rank = g.cast(index, INT64), spec(x).ndim
    if op.storage_order:
        rest, index = index, g("Mul", index, 0)
        for size in (g.length(x, axis) for axis in reversed(range(2, rank))):
            index, rest = g("Add", g("Mul", index, size), g("Mod", rest, size)), g("Div", rest, size)
    starts = g("Range", 0, g("Size", x), g("ReduceProd", g("Shape", x, start=2), keepdims=0))
    return g("Add", index, g.reshaped_to(starts, g("Shape", x, end=2), [1] * (rank - 2)))


def _same(g: Writer, op: Any, *inputs: Value) -> Value:
    return g(op.type_name.removeprefix("Onnx"), *inputs, **_attributes(op))


RULES |= {f"Onnx{kind}": _same for kind in ("Round", "Asinh", "Acosh", "Atanh", "NonZero", "GridSample")}


@rule("OnnxGatherElements", "OnnxGatherND", "OnnxScatterElements", "OnnxScatterND")
def _indexed(g: Writer, op: Any, x: Value, indices: Value, *updates: Value) -> Value:
    require(not updates or "batch_dims" not in op.arguments(), "ONNX's ScatterND has no batch_dims")
    return _same(g, op, x, g.cast(indices, INT64), *updates)


@rule("OnnxUnique")
def _unique(g: Writer, op: Any, x: Value) -> Sequence[Value]:
    y, *places = g.several("Unique", 4, x, **_attributes(op))
    return y, *(g.described(each, INT64, [None]) for each in places)


@rule("OnnxNonMaxSuppression")
def _suppress(g: Writer, op: Any, boxes: Value, scores: Value, most: Value, *limits: Value) -> Value:
    floats = [g.cast(x, FLOAT32) for x in (boxes, scores, *limits)]
    y = _same(g, op, *floats[:2], g.cast(most, INT64), *floats[2:])
    return g.described(y, INT64, (None, 3))


@rule("OnnxDFT")
def _fourier(g: Writer, op: Any, x: Value, *settings: Value) -> Value:
    axis, *length = (g.cast(g.single(setting), INT64) for setting in settings)
    y = g("DFT", x, next(iter(length), None), axis, **_attributes(op))
    if x.spec:
        g.described(y, dtype_of(x), [*[None] * (x.spec.ndim - 1), 2 - (op.onesided and op.inverse)])
    return y


@rule("OnnxExpm1")
def _expm1(g: Writer, op: Any, x: Value) -> Value:
    """Unlike exp(x) - 1, this keeps its digits near 0."""
    return g("Mul", g("Tanh", g("Mul", x, number(0.5, x))), g("Add", g("Exp", x), number(1, x)))


@rule("OnnxBitShift")
def _shift(g: Writer, op: Any, a: Value, b: Value) -> Value:
    b, dtype = aligned(g, op, a, b), dtype_of(a)
    if dtype.kind == "u" and dtype.itemsize != 2:  # runtimes shift no other types
        return g("BitShift", a, b, direction=op.direction)
    places = g("Clip", g.cast(b, INT64), -1, 64)
    wide, powers = g.cast(a, INT64), np.left_shift(np.int64(1), np.arange(65))
    if op.direction == "LEFT":
        return g.cast(g("Mul", wide, g("Gather", constant(powers), places)), dtype)
    # A negative number moves as its complement does. Divided by the lowest int64, that leaves nothing.
    sign, divisors = g("Neg", g.cast(g("Less", wide, 0), INT64)), powers[np.arange(65).clip(max=63)]
    moved = g("Div", g("BitwiseXor", wide, sign), g("Gather", constant(divisors), places))
    return g.cast(g("BitwiseXor", moved, sign), dtype)


@rule("OnnxCumulative")
def _cumulative(g: Writer, op: Any, x: Value, axis: Value) -> Value:
    if op.reducer == "Sum":
        form = dict(exclusive=int(op.exclusive), reverse=int(op.reverse))
        return g("CumSum", x, g.cast(g.single(axis), INT64), **form)
    # This opset has no running product, so it is a Scan along the middle of three axes.
    shape = g("Shape", x)
    at = g("Mod", g.cast(g.reshaped(axis, [1]), INT64), g("Shape", shape))
    cuts = ints([0]), at, g("Add", at, 1), g("Shape", shape)
    outer, count, inner = (g("ReduceProd", g("Slice", shape, *ends)) for ends in itertools.pairwise(cuts))
    state, row = (g.described(Value(""), dtype_of(x), (None, None)) for _ in range(2))

    def step() -> list[Value]:
        product = g.described(g("Mul", state, row), dtype_of(x), (None, None))
        return [product, state if op.exclusive else product]

    ones = g("Expand", number(1, x), g("Concat", outer, inner, axis=0))
    way = {
        f"scan_{side}_{k}": [n]
        for side in ("input", "output")
        for k, n in (("axes", 1), ("directions", int(op.reverse)))
    }
    rows, body = g.reshaped_to(x, outer, count, inner), g.subgraph([state, row], step)
    y = g.shaped_as(g.several("Scan", 2, ones, rows, body=body, num_scan_inputs=1, **way)[1], x)
    return g.described(y, dtype_of(x), g.sizes[x]) if x.spec else y
