"""Operators on 8-bit quantized tensors. Each takes its arguments and shape rule from its float twin."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from recaffe.operators.base import Backward, Operator, as_tuple
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.math.binary import Sum
from recaffe.operators.math.matrix import FC
from recaffe.operators.math.unary import LeakyRelu, Sigmoid, Unary
from recaffe.operators.nn.convolution import Conv, ConvTranspose
from recaffe.operators.nn.pooling import AveragePool, MaxPool, Pool
from recaffe.operators.nn.resampling import ResizeNearest
from recaffe.operators.nn.softmax import Softmax
from recaffe.operators.quantized import (
    UINT8,
    Rescale,
    centred,
    dequantize,
    integers,
    quantization,
    quantization_of,
    quantize,
    quantized_type,
)
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import FLOAT32, INT32, Array, DType, Spec, require, require_in_range
from recaffe.operators.tensor.permutations import ChannelShuffle, Transpose
from recaffe.operators.tensor.shapes import Concat, Flatten, Reshape
from recaffe.operators.tensor.slicing import Slice
from recaffe.proto import OperatorError

_UNARY = "x:quantized -> y"
_LAYER = "x:quantized w:quantized b:quantized32? -> y"
# The bits of a Sum's larger factor. With 8 for the values, two terms fit in an int32.
_SUM_BITS = 22


def _require_usable(name: str, dtype: DType) -> None:
    found = quantization_of(dtype)
    if found and found.storage == UINT8:
        require(0 < found.scale < math.inf, f"the scale of {name} must be positive, got {found.scale}")
        require(
            0 <= found.zero_point < 256, f"the zero point of {name} is {found.zero_point}, outside [0, 256)"
        )


def _scale(dtype: DType) -> np.float32:
    """Caffe2 works out its factors in float32."""
    return np.float32(quantization(dtype).scale)


class Int8(Operator):
    """The output is quantized with `Y_scale` and `Y_zero_point`.

    It goes first among a class's bases, so that it can wrap the float twin's methods.
    """

    keeps_type = False
    types = "quantized"
    foldable = False
    rectified: ClassVar[bool] = False  # whether a Relu follows

    Y_scale: float | None = None
    Y_zero_point: int | None = None

    def default_quantization(self, *inputs: DType) -> tuple[float, int]:
        return 1.0, 0

    def output_type(self, *inputs: DType, storage: DType = UINT8) -> DType:
        scale, zero_point = self.default_quantization(*inputs)
        scale = scale if self.Y_scale is None else self.Y_scale
        return quantized_type(storage, scale, zero_point if self.Y_zero_point is None else self.Y_zero_point)

    def infer(self, *inputs: Any, **_: Any) -> Any:
        y, *others = as_tuple(super().infer(*inputs))
        y = Spec(y.shape, self.output_type(*(x.dtype for x in inputs)))
        for name, spec in [("the output", y), *((f"input {k}", x) for k, x in enumerate(inputs))]:
            _require_usable(name, spec.dtype)
        return y, *others

    def reference(self, x: Array, *others: Any, **_: Any) -> Any:
        """By default, the float twin on real values."""
        y = as_tuple(super().reference(dequantize(x), *others))[0]
        return quantize(y, self.output_type(x.dtype))

    def is_identity(self, *inputs: Spec | None) -> bool:
        return False

    @property
    def is_composite(self) -> bool:
        return False

    def gradient(self, g: Backward) -> Sequence[None]:
        raise OperatorError("it has no gradient")


@operator("x:float -> y")
class Int8Quantize(Int8, Unary):
    """round(x / Y_scale) + Y_zero_point, kept between 0 and 255. NaN gives 0."""

    def reference(self, x: Array) -> Array:
        return quantize(x, self.output_type())


@operator(_UNARY)
class Int8Dequantize(Operator):
    """scale * (x - zero_point), as float32."""

    def infer(self, x: Spec) -> Spec:
        _require_usable("x", x.dtype)
        return Spec(x.shape, FLOAT32)

    def reference(self, x: Array) -> Array:
        return dequantize(x)


@operator("-> y")
class Int8GivenTensorFill(Int8):
    """Fill a quantized tensor with `values`, a string with a byte for each."""

    storage: ClassVar[DType] = UINT8

    shape: tuple[int, ...] = ()
    values: bytes = b""

    def stored(self) -> Array:
        return np.frombuffer(self.values, UINT8)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y, count = Spec(self.shape, self.output_type(storage=self.storage)), self.stored().size
        _require_usable("the output", y.dtype)
        require(count == y.size, f"has {count} values for shape {y.shape}")
        return (y,)

    def reference(self, *inputs: Array) -> Array:
        return self.stored().view(self.output_type(storage=self.storage))


@operator("-> y")
class Int8GivenIntTensorFill(Int8GivenTensorFill):
    """Fill a quantized tensor of 32-bit integers, such as a bias, with the listed `values`."""

    storage = INT32

    values: Array | None = None  # type: ignore[assignment]

    def stored(self) -> Array:
        values = np.empty(0) if self.values is None else self.values
        require(not values.size or values.dtype.kind in "iu", "values must be integers")
        require_in_range("values", values, 1 << 31, -(1 << 31))
        return values.astype(INT32)


class Product(Int8):
    """Sums of products of x and w. As in Caffe2, b is taken to be in their units, whatever its own scale."""

    def rescale(self, x: DType, w: DType) -> Rescale:
        y = self.output_type()
        with np.errstate(all="ignore"):
            return Rescale.to(y, float(_scale(x) * _scale(w) / _scale(y)), self.rectified, twice=True)

    def reference(self, x: Array, w: Array, *b: Array) -> Array:
        sums: Any = super(Int8, self).reference(centred(x), centred(w), *map(integers, b))
        return self.rescale(x.dtype, w.dtype).apply(sums).view(self.output_type())


class Weighted(Int8):
    """A sum of two tensors, each times a whole number that stands for its scale."""

    def weights(self, *terms: DType) -> tuple[list[int], Rescale]:
        y = self.output_type()
        with np.errstate(all="ignore"):
            ratios = [float(_scale(term) / _scale(y)) for term in terms]
        require(max(ratios) < math.inf, "its scales are too far apart")
        unit = 2.0 ** (math.frexp(max(ratios))[1] - _SUM_BITS)
        return [round(ratio / unit) for ratio in ratios], Rescale.to(y, unit, self.rectified)

    def reference(self, *terms: Array) -> Array:
        (a, b), rescale = self.weights(*(term.dtype for term in terms))
        return rescale.apply(a * centred(terms[0]) + b * centred(terms[1])).view(self.output_type())


@operator(_UNARY)
class Int8AveragePool(Int8, Pool):
    """The mean of each window. Padding always counts."""

    def rescale(self, x: DType, taps: int) -> Rescale:
        y = self.output_type()
        with np.errstate(all="ignore"):
            return Rescale.to(y, float(_scale(x) / (_scale(y) * np.float32(taps))), self.rectified)

    def reference(self, x: Array) -> Array:
        taps = self.geometry(self.split(Spec.of(x))[2]).taps
        arguments = {name: value for name, value in self.arguments().items() if not name.startswith("Y_")}
        means = AveragePool(**arguments, count_include_pad=True).reference(centred(x))
        return self.rescale(x.dtype, taps).apply(np.rint(means * taps)).view(self.output_type())


class Selecting(Int8):
    """An operator that only picks among its input's values, so that the output is quantized as that is."""

    def default_quantization(self, *inputs: DType) -> tuple[float, int]:
        return quantization(inputs[0])[1:]

    def infer(self, *inputs: Any, **_: Any) -> Any:
        outputs, (scale, zero_point) = super().infer(*inputs), self.default_quantization(inputs[0].dtype)
        fault = f"Y_scale and Y_zero_point must be those of its input, {scale:g} and {zero_point}"
        require(outputs[0].dtype == inputs[0].dtype, fault)
        return outputs

    def reference(self, x: Array, *others: Any, **_: Any) -> Any:
        y, *rest = as_tuple(super(Int8, self).reference(integers(x), *others))
        return np.asarray(y).view(x.dtype), *rest


@operator(_UNARY)
class Int8Relu(Selecting, Unary):
    """max(x, 0)."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.maximum(integers(x), quantization(x.dtype).zero_point)).view(x.dtype)


@operator(_UNARY)
class Int8MaxPool(Selecting, MaxPool):
    """The largest value in each window."""

    def reference(self, x: Array) -> Array:
        least = quantization(x.dtype).zero_point if self.rectified else 0
        largest = MaxPool.reference(self, integers(x).astype(FLOAT32))  # which pads with -inf
        return np.asarray(np.maximum(largest, least), UINT8).view(x.dtype)


@operator(_UNARY)
class Int8ResizeNearest(Selecting, ResizeNearest):
    """Resize by repeating or dropping pixels."""

    order: Literal["NCHW", "NHWC"] = "NHWC"


@operator("parts:quantized* -> y sizes?")
class Int8Concat(Int8, Concat):
    """Join tensors along `axis`, or else the channels if there is an `order`, or else the first axis.

    By default the output is quantized as the first part is. Parts that differ from it are converted.
    """

    order: Literal["NCHW", "NHWC"] | None = None  # type: ignore[assignment]

    def default_quantization(self, *inputs: DType) -> tuple[float, int]:
        return quantization(inputs[0])[1:]

    def joint_axis(self, ndim: int) -> int:
        plain = self.axis is None and self.order is None
        return self.replace(axis=0).joint_axis(ndim) if plain else super().joint_axis(ndim)

    def reference(self, *parts: Array) -> tuple[Array, Array]:
        dtype = self.output_type(parts[0].dtype)
        alike = (part if part.dtype == dtype else quantize(dequantize(part), dtype) for part in parts)
        y, sizes = Concat.reference(self, *map(integers, alike))
        return y.view(dtype), sizes


@operator("x:quantized rois:float -> y")
class Int8RoIAlign(Int8, RoIAlign):
    """RoIAlign of the real values, rounded once at the end."""

    order: Literal["NCHW", "NHWC"] = "NHWC"


def _row(name: str, ports: str, bases: tuple[type[Int8], type[Operator]], doc: str) -> Any:
    return operator(ports)(type(name, bases, {"__doc__": doc, "__module__": __name__}))


Int8Conv = _row("Int8Conv", _LAYER, (Product, Conv), "Conv, with exact sums.")
_row("Int8ConvTranspose", _LAYER, (Product, ConvTranspose), "ConvTranspose, with exact sums.")
Int8FC = _row("Int8FC", _LAYER, (Product, FC), "FC, with exact sums.")
Int8Add = _row("Int8Add", "a:quantized b:quantized -> y", (Weighted, Sum), "Add two tensors of one shape.")
Int8Sum = _row("Int8Sum", "a:quantized b:quantized -> y", (Weighted, Sum), "Add two tensors of one shape.")
_row("Int8Softmax", _UNARY, (Int8, Softmax), "Softmax of the real values.")
_row("Int8Sigmoid", _UNARY, (Int8, Sigmoid), "Sigmoid of the real values.")
_row("Int8LeakyRelu", _UNARY, (Int8, LeakyRelu), "LeakyRelu of the real values.")
_row("Int8ChannelShuffle", _UNARY, (Selecting, ChannelShuffle), "Interleave `group` groups of channels.")
_row("Int8Flatten", _UNARY, (Selecting, Flatten), "x as a matrix.")
_row("Int8Transpose", _UNARY, (Selecting, Transpose), "Put the axes in the order `axes`.")
_row("Int8Slice", "x:quantized starts:int? ends:int? -> y", (Selecting, Slice), "From `starts` up to `ends`.")
_row("Int8Reshape", "x:quantized new_shape:int? -> y old_shape?", (Selecting, Reshape), "x in a new shape.")

for _plain in (Int8Conv, Int8FC, Int8Add, Int8Sum, Int8AveragePool, Int8MaxPool):
    _doc = f"{_plain.type_name}, then Relu."
    operator(_plain.ports)(table_row(f"{_plain.type_name}Relu", _plain, _doc, rectified=True))
