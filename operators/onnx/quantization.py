"""ONNX's quantized operators. Its tensors are plain integers, whose scales and zero points are inputs.

Where those are constants, the importer turns layers into the `OnnxInt8` operators, on quantized tensors.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_shape, require_one_value
from recaffe.operators.math.binary import Add
from recaffe.operators.math.matrix import FC
from recaffe.operators.mobile.int8 import Int8Add, Product, Weighted
from recaffe.operators.nn.convolution import Conv, Convolution, ConvTranspose
from recaffe.operators.onnx.forms import OnnxMatMul
from recaffe.operators.quantized import UINT8, quantization
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    Shape,
    Spec,
    broadcast_shapes,
    canonical_axis,
    require,
    require_shape,
)


def _rounded(x: Any, scale: Any, zero: Any) -> Any:
    """NaN gives the lowest value."""
    limits, y = np.iinfo(zero.dtype), np.rint(x / scale) + zero.astype(FLOAT32)
    return np.minimum(np.where(y > limits.min, y, float(limits.min)), float(limits.max))


class LinearQuantization(Operator):
    """There is one scale and zero point, or one for each place along `axis`, or one for each `block_size` of
    those in every row. Any other shape is broadcast.
    """

    elementwise = True
    foldable = True

    axis: int = 1
    block_size: int = 0

    def check(self, x: Spec, scale: Spec, zero: Spec) -> None:
        require(self.block_size >= 0, f"block_size cannot be negative, got {self.block_size}")
        if scale.size != 1 or zero.size != 1:
            require_one_shape(scale, zero)
        if scale.size != 1 and (self.block_size or scale.ndim == 1):
            axis, shape = canonical_axis(self.axis, x.ndim), list(x.shape)
            shape[axis] = -(-shape[axis] // max(self.block_size, 1))
            require_shape("scale", scale, tuple(shape) if self.block_size else (shape[axis],))
        elif scale.size != 1:
            require(broadcast_shapes(x.shape, scale.shape) == x.shape, f"scale is larger than x, {x.shape}")

    def spread(self, values: Array, shape: Shape) -> Array:
        if values.size == 1:
            return values.reshape(())
        if self.block_size:
            return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return values.reshape(-1, *[1] * len(shape[self.axis :][1:])) if values.ndim == 1 else values


@operator("x:float scale:float zero:int -> y")
class OnnxQuantize(LinearQuantization):
    """round(x / scale) + zero, with halves to even, kept within the range of zero's type."""

    def infer(self, x: Spec, scale: Spec, zero: Spec) -> Spec:
        self.check(x, scale, zero)
        require(zero.dtype.itemsize <= 2, f"cannot quantize to {zero.dtype}")
        return zero.like(x.shape)

    def reference(self, x: Array, scale: Array, zero: Array) -> Any:
        return _rounded(x, self.spread(scale, x.shape), self.spread(zero, x.shape))


@operator("x scale:float zero -> y")
class OnnxDequantize(LinearQuantization):
    """(x - zero) * scale."""

    types = "int"

    def infer(self, x: Spec, scale: Spec, zero: Spec) -> Spec:
        self.check(x, scale, zero)
        return scale.like(x.shape)

    def reference(self, x: Array, scale: Array, zero: Array) -> Any:
        return (x.astype(FLOAT32) - self.spread(zero, x.shape).astype(FLOAT32)) * self.spread(scale, x.shape)


@operator("x -> y scale zero")
class OnnxDynamicQuantize(Operator):
    """x as uint8, with the scale and zero point that just cover its values and 0."""

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return Spec(x.shape, UINT8), Spec((), FLOAT32), Spec((), UINT8)

    def reference(self, x: Array) -> tuple[Array, ...]:
        low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
        scale = np.float32(1) if low == high else (high - low) / np.float32(255)
        zero = _rounded(-low, scale, np.uint8(0)).astype(UINT8)
        return _rounded(x, scale, zero), np.asarray(scale), zero


def _check_bytes(**pairs: tuple[Spec, Spec]) -> None:
    for name, (x, zero) in pairs.items():
        require(x.dtype.itemsize == 1, f"{name} should be int8 or uint8, got {x.dtype}")
        require(zero.dtype == x.dtype, f"{name} is {x.dtype}, but its zero point is {zero.dtype}")


def _centred(x: Array, zero: Array) -> Array:
    """float64 holds the sums of their products exactly, and BLAS can multiply it."""
    return np.subtract(x, zero.reshape(()) if zero.size == 1 else zero, dtype=FLOAT64)


@operator("a:int b:int a_zero:int b_zero:int -> y")
class OnnxMatMulInteger(Operator):
    """The product of a - a_zero and b - b_zero, as int32. A vector of zero points is for a's rows."""

    def infer(self, a: Spec, b: Spec, a_zero: Spec, b_zero: Spec) -> Spec:
        _check_bytes(a=(a, a_zero), b=(b, b_zero))
        for x, zero in ((a, a_zero.like((a_zero.size, 1)) if a_zero.ndim == 1 else a_zero), (b, b_zero)):
            fits = zero.size == 1 or broadcast_shapes(x.shape, zero.shape) == x.shape
            require(fits, f"zero points of shape {zero.shape} do not fit a tensor of shape {x.shape}")
        return Spec(OnnxMatMul().infer(a, b).shape, INT32)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-1]

    def reference(self, a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
        rows = _centred(a, a_zero[:, None] if a_zero.ndim == 1 else a_zero)
        return np.asarray(rows @ _centred(b, b_zero)).astype(INT64)


@operator("x:int w:int x_zero:int w_zero:int -> y")
class OnnxConvInteger(Convolution):
    """Conv of x - x_zero and w - w_zero, as int32. Each filter may have its own zero point."""

    per_sample = False

    order: Literal["NCHW"] = "NCHW"

    @property
    def plain(self) -> Conv:
        return Conv(**self.arguments())

    def infer(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> Spec:
        _check_bytes(x=(x, x_zero), w=(w, w_zero))
        require_one_value(x_zero=x_zero)
        y = self.plain.infer(x, w)
        require(w_zero.size in (1, w.shape[0]), f"w_zero needs 1 or {w.shape[0]} values, got {w_zero.size}")
        return Spec(y.shape, INT32)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self.plain.flops(inputs, outputs)

    def reference(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        filters = _centred(w, w_zero.reshape(-1, *[1] * (w.ndim - 1)))
        return self.plain.reference(_centred(x, x_zero), filters).astype(INT64)


class EvenRescale(NamedTuple):
    """How ONNX's sums become 8 bits: times a factor for each channel in float32, with halves to even."""

    factors: Array
    zero: int
    least: float = 0

    def apply(self, sums: Array) -> Array:
        y = np.rint(sums.astype(FLOAT32) * self.factors) + self.zero
        return np.asarray(y.clip(self.least, 255), UINT8)


class OnnxProduct(Product):
    """It has its channels last, and rounds as ONNX does. Any `w_scales` take the place of w's one scale."""

    w_scales: tuple[float, ...] = ()

    def infer(self, x: Spec, w: Spec, *b: Spec) -> Any:
        (y,) = super().infer(x, w, *b)
        count = len(self.w_scales)
        require(count in (0, y.shape[-1]), f"w_scales needs {y.shape[-1]} values, got {count}")
        factors = self.rescale(x.dtype, w.dtype).factors
        require(((factors >= 0) & (factors < math.inf)).all(), "its scales are negative, or too far apart")
        return (y,)

    def rescale(self, x: DType, w: DType) -> EvenRescale:  # type: ignore[override]
        _, scale, zero = quantization(self.output_type())
        with np.errstate(all="ignore"):
            own = np.array(self.w_scales or [quantization(w).scale], FLOAT32)
            return EvenRescale(np.float32(quantization(x).scale) * own / np.float32(scale), zero)


_LAYER = "x:quantized w:quantized b:quantized32? -> y"


@operator(_LAYER)
class OnnxInt8Conv(OnnxProduct, Conv):  # type: ignore[misc]
    """Int8Conv as ONNX rounds it. Each output channel may have a scale of its own, in `w_scales`."""

    order: Literal["NHWC"] = "NHWC"


@operator(_LAYER)
class OnnxInt8ConvTranspose(OnnxProduct, ConvTranspose):  # type: ignore[misc]
    """The same for Int8ConvTranspose."""

    order: Literal["NHWC"] = "NHWC"


@operator(_LAYER)
class OnnxInt8FC(OnnxProduct, FC):  # type: ignore[misc]
    """The same for Int8FC."""


@operator("a:quantized b:quantized -> y")
class OnnxInt8Add(Weighted):
    """Int8Add, with NumPy's broadcasting."""

    def infer(self, a: Spec, b: Spec) -> Any:
        return Int8Add(**self.arguments()).infer(*[Spec(Add().infer(a, b).shape, x.dtype) for x in (a, b)])
