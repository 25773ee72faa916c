"""Export rules for quantized operators. A layer is its float twin, on dequantized inputs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import Operator, Spec, operator_type, require
from recaffe.operators.mobile.int8 import Product
from recaffe.operators.nn.convolution import ConvTranspose
from recaffe.operators.quantized import quantization, quantization_of
from recaffe.operators.spec import FLOAT32, INT32, DType
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.steps import stored
from recaffe.runtime.onnx.writer import RULES, Writer, constant, dtype_of, floats, rule, spec

_RECTIFIABLE = ("Add", "AveragePool", "Conv", "FC", "MaxPool", "Sum")
_OTHERS = """
    ChannelShuffle Concat ConvTranspose Flatten LeakyRelu Relu Reshape ResizeNearest RoIAlign Sigmoid Slice
    Softmax Transpose
"""
# x86 without VNNI adds two products of a byte and a signed weight in 16 bits, which larger weights overflow.
_LARGEST_SIGNED = 64


def _settings(storage: DType, scale: Any, zero_point: int) -> tuple[Value, Value]:
    return floats(scale), constant(np.full(np.shape(scale), zero_point, storage))


def _real(g: Writer, x: Value, operands: Sequence[Value] = (), axis: int | None = None) -> Value:
    """x dequantized, with its shape for the twin's rule to look at."""
    y = g("DequantizeLinear", *operands or (x, *_settings(*quantization(dtype_of(x)))), axis=axis)
    y.dtype = FLOAT32
    if x.spec:
        y.spec, g.sizes[y] = Spec(x.spec.shape), g.sizes[x]
    return y


def _quantized(g: Writer, y: Value, dtype: DType) -> Value:
    result = g("QuantizeLinear", y, *_settings(*quantization(dtype)))
    result.dtype = dtype
    return result


def _weights(g: Writer, w: Value, scale: Any, axis: int | None) -> Value:
    """Signed weights are the quicker kind, and are used where that is safe."""
    storage, _, zero_point = quantization(dtype_of(w))
    if w.constant is not None and np.all(abs(stored(w).astype(np.int16) - zero_point) <= _LARGEST_SIGNED):
        signed = (stored(w) - np.uint8(zero_point)).view(np.int8)
        return _real(g, w, [constant(signed, w.name), *_settings(signed.dtype, scale, 0)], axis)
    return _real(g, w, [w, *_settings(storage, scale, zero_point)], axis)


def _operands(g: Writer, op: Operator, inputs: Sequence[Value]) -> list[Value]:
    if not isinstance(op, Product):
        return [_real(g, x) if quantization_of(dtype_of(x)) else x for x in inputs]
    x, w, *bias = inputs
    scale = np.array(getattr(op, "w_scales", ()) or quantization(dtype_of(w)).scale, FLOAT32)
    axis = None if not np.ndim(scale) else spec(w).ndim - 1 if isinstance(op, ConvTranspose) else 0
    require(axis is None or spec(w).shape[axis] == scale.size, "its w_scales lie along no one axis of w")
    units = _settings(INT32, np.float32(quantization(dtype_of(x)).scale) * scale, 0)  # whatever b's own say
    biases = (_real(g, b, [g.reshaped(b, [-1]), *units], axis and 0) for b in bias)
    return [_real(g, x), _weights(g, w, scale, axis), *biases]


def _twin(kind: str, op: Any, first: Value) -> Operator:
    twin: Any = operator_type(kind)
    shared = {f.name: getattr(op, f.name) for f in dataclasses.fields(twin) if hasattr(op, f.name)}
    if kind == "AveragePool":
        shared["count_include_pad"] = True
    if kind == "Concat":
        shared |= {"axis": op.joint_axis(spec(first).ndim + op.add_axis), "order": "NCHW"}
    return twin(**shared)  # type: ignore[no-any-return]


def _through_floats(kind: str, g: Writer, op: Any, *inputs: Value) -> Sequence[Value]:
    results = RULES[kind](g, _twin(kind, op, inputs[0]), *_operands(g, op, inputs))
    y, *others = [results] if isinstance(results, Value) else results
    dtype = op.output_type(*map(dtype_of, inputs))
    needs_relu = op.rectified and quantization(dtype).zero_point  # or else QuantizeLinear saturates there
    return _quantized(g, g("Relu", y) if needs_relu else y, dtype), *others


RULES |= {
    f"Int8{kind}": functools.partial(_through_floats, kind) for kind in (*_RECTIFIABLE, *_OTHERS.split())
}
RULES |= {f"Int8{kind}Relu": RULES[f"Int8{kind}"] for kind in _RECTIFIABLE}
RULES |= {f"OnnxInt8{kind}": RULES[f"Int8{kind}"] for kind in ("Conv", "ConvTranspose", "FC", "Add")}


@rule("Int8Quantize")
def _quantize(g: Writer, op: Any, x: Value) -> Value:
    return _quantized(g, g.cast(x, FLOAT32), op.output_type())


@rule("Int8Dequantize")
def _dequantize(g: Writer, op: Any, x: Value) -> Value:
    return _real(g, x)


@rule("OnnxDynamicQuantize")
def _quantize_to_fit(g: Writer, op: Any, x: Value) -> Sequence[Value]:
    return g.several("DynamicQuantizeLinear", 3, g.cast(x, FLOAT32))


def _layout(g: Writer, op: Any, scale: Value) -> dict[str, int] | None:
    """The attributes that spread the scales over a tensor, or None if they are broadcast."""
    if set(g.sizes[scale]) <= {1}:
        return {}
    return dict(axis=op.axis, block_size=op.block_size) if op.block_size or spec(scale).ndim == 1 else None


@rule("OnnxQuantize")
def _quantize_linearly(g: Writer, op: Any, x: Value, scale: Value, zero: Value) -> Value:
    floats = g.cast(x, FLOAT32), g.cast(g.single(scale), FLOAT32)
    if (layout := _layout(g, op, scale)) is not None:
        return g("QuantizeLinear", *floats, g.single(zero), **layout)
    steps, limits = g("Add", g("Round", g("Div", *floats)), g.cast(zero, FLOAT32)), np.iinfo(dtype_of(zero))
    return g.cast(g("Clip", steps, float(limits.min), float(limits.max)), dtype_of(zero))


@rule("OnnxDequantize")
def _dequantize_linearly(g: Writer, op: Any, x: Value, scale: Value, zero: Value) -> Value:
    factor = g.cast(g.single(scale), FLOAT32)
    if (layout := _layout(g, op, scale)) is not None:
        y = g("DequantizeLinear", x, factor, g.single(zero), **layout)
    else:
        y = g("Mul", g("Sub", g.cast(x, FLOAT32), g.cast(zero, FLOAT32)), factor)
    y.dtype = FLOAT32
    return g.cast(y, dtype_of(scale))
