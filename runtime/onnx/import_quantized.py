"""Import rules for quantized operators.

A QLinear operator is its float twin between DequantizeLinear and QuantizeLinear, so it is defined as that.
`int8_layers` then finds such layers, however the model spelled them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto

from recaffe.operators import require
from recaffe.operators.quantized import UINT8
from recaffe.operators.spec import FLOAT32, DType
from recaffe.runtime.onnx.files import numpy_type
from recaffe.runtime.onnx.functions import DEFINITIONS, Body, definition
from recaffe.runtime.onnx.import_layers import sliding_arguments
from recaffe.runtime.onnx.reader import RULES, Known, Reader, constant, rule

RULES["DynamicQuantizeLinear"] = lambda g, x: g.several("OnnxDynamicQuantize", 3, x)


def _zeros(g: Reader, scale: Known, dtype: DType) -> Known:
    return g.full(scale, 0, dtype) if scale.array is None else constant(np.zeros_like(scale.array, dtype))


@rule("QuantizeLinear")
def _quantize(
    g: Reader, x: Known, scale: Known, zero: Known | None = None, *, output_dtype: int = 0, saturate: int = 1,
    axis: int = 1, block_size: int = 0,
) -> Known:  # fmt: skip
    zero = zero or _zeros(g, scale, numpy_type(output_dtype) if output_dtype else UINT8)
    x, scale = (each if each.is_float else g.cast(each, FLOAT32) for each in (x, scale))
    return g("OnnxQuantize", x, scale, zero, axis=axis, block_size=block_size)


@rule("DequantizeLinear")
def _dequantize(
    g: Reader, x: Known, scale: Known, zero: Known | None = None, *, output_dtype: int = 0, axis: int = 1,
    block_size: int = 0,
) -> Known:  # fmt: skip
    scale = g.cast(scale, numpy_type(output_dtype)) if output_dtype else scale
    return g(
        "OnnxDequantize", x, scale, zero or _zeros(g, scale, x.element), axis=axis, block_size=block_size
    )


def _zero_point(x: Known, zero: Known | None) -> Known:
    """One value, if all are the same."""
    values = set(zero.values() or ()) if zero else {0}
    return zero if zero and len(values) != 1 else constant(values.pop(), x.element)


@rule("MatMulInteger")
def _integer_product(
    g: Reader, a: Known, b: Known, a_zero: Known | None = None, b_zero: Known | None = None
) -> Known:
    a_zero, b_zero = _zero_point(a, a_zero), _zero_point(b, b_zero)
    if b.array is None or b.rank != 2 or b_zero.array is None or b_zero.array.size == 1:
        return g("OnnxMatMulInteger", a, b, a_zero, b_zero)
    # The kernel takes one zero point. The columns' own come off afterwards, times each row's sum.
    ones, none = constant(np.ones_like(b.array[:, :1])), constant(0, b.element)
    y, sums = (g("OnnxMatMulInteger", a, w, a_zero, none) for w in (b, ones))
    return g("Sub", y, g("Mul", sums, g.cast(b_zero, np.int32)))


@rule("ConvInteger")
def _integer_convolution(
    g: Reader, x: Known, w: Known, x_zero: Known | None = None, w_zero: Known | None = None, **window: Any
) -> Known:
    zeros = _zero_point(x, x_zero), _zero_point(w, w_zero)
    x, settings = sliding_arguments(g, x, w, **window)
    return g("OnnxConvInteger", x, w, *zeros, **settings)


class _Body(Body):
    def real(self, first: int, axis: int = 1) -> str:
        """The tensor at this position, by the scale and zero point after it."""
        return self("DequantizeLinear", *self.inputs[first : first + 3], axis=axis)

    def bias(self, position: int) -> Sequence[str]:
        """If there is one. It is in the units of the first two tensors' products."""
        if not self.inputs[position]:
            return []
        unit = self("Mul", self.inputs[1], self.inputs[4])
        return [self("DequantizeLinear", self.inputs[position], unit, axis=-1)]

    def quantized(self, y: str, first: int) -> FunctionProto:
        """The definition. It quantizes y by the scale and zero point at `first`, if there are any."""
        settings = self.inputs[first : first + 2]
        return self.giving(self("QuantizeLinear", y, *settings) if settings[0] else y)


@definition("QLinearConv")
def _linear_convolution(node: NodeProto) -> FunctionProto:
    f = _Body(node, 9)
    return f.quantized(f("Conv", f.real(0), f.real(3, 0), *f.bias(8), **f.attributes), 6)


@definition("QLinearMatMul")
def _linear_product(node: NodeProto) -> FunctionProto:
    f = _Body(node, 8)
    return f.quantized(f("MatMul", f.real(0, -2), f.real(3, -1)), 6)


# The rest are ONNX Runtime's own, which its quantizer writes.


@definition("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def _standard(node: NodeProto) -> FunctionProto:
    """They took 16 bits before ONNX's own did."""
    f = Body(node, 3)
    return f.giving(f(node.op_type, *f.inputs, **f.attributes))


@definition("com.microsoft.QGemm")
def _linear_gemm(node: NodeProto) -> FunctionProto:
    f = _Body(node, 9)
    operands = f.real(0), f.real(3, 0 if f.attributes.get("transB") else 1), *f.bias(6)
    return f.quantized(f("Gemm", *operands, beta=f.attributes.get("alpha"), **f.attributes), 7)


@definition("com.microsoft.QLinearConcat")
def _linear_concat(node: NodeProto) -> FunctionProto:
    f = _Body(node)
    return f.quantized(f("Concat", *map(f.real, range(2, len(f.inputs), 3)), **f.attributes), 0)


def _rescaled(f: Body, a: str, b: str, *settings: str) -> FunctionProto:
    a_scale, b_scale, a_zero, b_zero, bias = settings
    sums = f("Cast", f("MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    return f.giving(f.plus(f("Mul", sums, f("Mul", a_scale, b_scale)), bias))


@definition("com.microsoft.MatMulIntegerToFloat")
def _product_to_float(node: NodeProto) -> FunctionProto:
    f = Body(node, 7)
    return _rescaled(f, *f.inputs)


@definition("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(node: NodeProto) -> FunctionProto:
    f = Body(node, 5)
    x, b, b_scale, b_zero, bias = f.inputs
    a, a_scale, a_zero = f.several("DynamicQuantizeLinear", 3, x)
    return _rescaled(f, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@definition("com.microsoft.DynamicQuantizeLSTM")
def _dynamic_lstm(node: NodeProto) -> FunctionProto:
    """Only the weights have been rounded. ONNX Runtime rounds the input and each state too."""
    f = Body(node, 12)

    def weights(integers: str, scale: str, zero: str) -> str:
        real = f("Cast", f("Transpose", integers, perm=[0, 2, 1]), to=TensorProto.FLOAT)
        shape = f("Constant", value_ints=[0, -1, 1])
        scale, zero = (f("Reshape", f("CastLike", each, real), shape) for each in (scale, zero))
        return f("Mul", f("Sub", real, zero), scale)

    x, w, r, *rest = f.inputs
    inputs = x, weights(w, *rest[5:7]), weights(r, *rest[7:]), *rest[:5]
    return f.giving(*f.several("LSTM", 3, *inputs, **f.attributes))


def _linear(kind: str, operands: int, node: NodeProto) -> FunctionProto:
    f = _Body(node, 3 * operands + 2)
    require(not f.attributes.pop("channels_last", 0), "channels_last is not translated")
    if f.attributes.pop("opset", 13) < 13:  # whose Softmax flattens
        f.function.opset_import[0].version = 12
    reals = [f("DequantizeLinear", *f.inputs[k : k + 3]) for k in range(0, 3 * operands, 3)]
    return f.quantized(f(kind, *reals, **f.attributes), 3 * operands)


_OPERANDS = dict(Add=2, Mul=2, AveragePool=1, GlobalAveragePool=1, LeakyRelu=1, Sigmoid=1, Softmax=1)
DEFINITIONS |= {
    f"com.microsoft.QLinear{kind}": functools.partial(_linear, kind, n) for kind, n in _OPERANDS.items()
}
