"""Tables with 8, 4 or 2 bits for each value, and a scale and an offset for each row.

A *fused* row ends with its own scale and offset. Narrow values share a byte, the first in the lowest bits.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from recaffe.operators.arrays import along_rows, flattened
from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import matrix_shape, row_count
from recaffe.operators.quantized import UINT8
from recaffe.operators.registry import operator, operator_type, table_row
from recaffe.operators.signature import by_name
from recaffe.operators.spec import (
    FLOAT16,
    FLOAT32,
    Array,
    DType,
    Spec,
    require,
    require_in_range,
    require_shape,
    wide,
)
from recaffe.operators.tensor.gathering import Gather

# The greedy search narrows a row's range in steps of this share of it, so many times.
_GREEDY_STEP, _GREEDY_STEPS = 1 / 200, 32


class Format(NamedTuple):
    """How a fused row is stored."""

    bits: int
    scale_type: DType

    @property
    def tail(self) -> int:
        return 2 * self.scale_type.itemsize

    def packed_spec(self, x: Spec) -> Spec:
        require(x.ndim and x.shape[-1], f"x needs rows of at least one value, got shape {x.shape}")
        require(
            x.shape[-1] * self.bits % 8 == 0, f"{x.shape[-1]} values of {self.bits} bits are not whole bytes"
        )
        return Spec((*x.shape[:-1], x.shape[-1] * self.bits // 8 + self.tail), UINT8)

    def unpacked_spec(self, x: Spec, dtype: DType = FLOAT32) -> Spec:
        fits = x.dtype == UINT8 and x.ndim and x.shape[-1] >= self.tail
        require(fits, f"x should be uint8 rows that end with {self.tail} bytes of scale and offset, got {x}")
        return Spec((*x.shape[:-1], (x.shape[-1] - self.tail) * 8 // self.bits), dtype)

    def pack(self, levels: Array, scale: Array, offset: Array) -> Array:
        grouped = levels.astype(UINT8).reshape(*levels.shape[:-1], -1, 8 // self.bits)
        tail = np.concatenate([scale, offset], -1).astype(self.scale_type, order="C")
        shifts = np.arange(0, 8, self.bits, dtype=UINT8)
        return np.concatenate([(grouped << shifts).sum(-1, UINT8), tail.view(UINT8)], -1)

    def unpack(self, x: Array) -> Array:
        tail = np.ascontiguousarray(x[..., -self.tail :]).view(self.scale_type).astype(FLOAT32)
        levels = x[..., : -self.tail, None] >> np.arange(0, 8, self.bits, dtype=UINT8) & 2**self.bits - 1
        return _restored(levels.reshape(*x.shape[:-1], math.prod(levels.shape[-2:])), tail)


BYTES = Format(8, FLOAT32)


def _restored(levels: Array, scales: Array) -> Array:
    return np.asarray(levels * scales[..., :1] + scales[..., 1:])


@operator("x -> y", aliases=["HalfFloatToFused8BitRowwiseQuantized"])
class FloatToFused8BitRowwiseQuantized(NoGradient):
    """Round each row to 256 levels between its least and greatest value. Scale and offset are float32."""

    def infer(self, x: Spec) -> Spec:
        return BYTES.packed_spec(x)

    def reference(self, x: Array) -> Array:
        least, span = x.min(-1, keepdims=True), np.ptp(x, -1, keepdims=True)
        return BYTES.pack(np.rint((x - least) * (255 / (span + 1e-8))), span / 255, least)


class Quantizing(NoGradient):
    """Rounds to `bits` bits, with a scale and an offset that float16 holds exactly."""

    bits: ClassVar[int]
    stored: ClassVar[Format]
    engine_arguments: ClassVar[Any] = {"GREEDY": {"greedy": True}}

    greedy: bool = False

    def infer(self, x: Spec) -> Spec:
        return self.stored.packed_spec(x)

    def reference(self, x: Array) -> Array:
        x = x.astype(FLOAT32, copy=False)
        low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
        return self.stored.pack(
            *self._rounded(x, *(self._narrowed(x, low, high) if self.greedy else (low, high)))
        )

    def _rounded(self, x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """The levels, the scale and the offset."""
        offset, top = low.astype(FLOAT16).astype(FLOAT32), 2**self.bits - 1
        scale = ((high - offset) / top).astype(FLOAT16).astype(FLOAT32)
        scale[scale == 0] = 1
        return np.rint((x - offset) * (1 / scale)).clip(0, top), scale, offset

    def _narrowed(self, x: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """Move in whichever end costs less, and keep the best local minimum (Guan and others, 2019)."""

        def error(low: Array, high: Array) -> Array:
            levels, scale, offset = self._rounded(x, low, high)
            return np.asarray(np.square(wide(x - (levels * scale + offset))).sum(-1, keepdims=True))

        step, now = (high - low) / np.float32(1 / _GREEDY_STEP), error(low, high)
        best, narrowest = [now, low, high], step * np.float32(1 / _GREEDY_STEP - _GREEDY_STEPS)
        for _ in range(_GREEDY_STEPS + 1):
            raised, lowered = error(low + step, high), error(low, high - step)
            is_best = (now < np.minimum(raised, lowered)) & (now < best[0]) & (low + narrowest < high)
            best = [np.where(is_best, new, old) for new, old in zip((now, low, high), best)]
            low, high = np.where(raised < lowered, [low + step, high], [low, high - step])
            now = np.minimum(raised, lowered)
        return best[1], best[2]


class Dequantizing(NoGradient):
    stored: ClassVar[Format]
    result: ClassVar[DType]

    def infer(self, x: Spec) -> Spec:
        return self.stored.unpacked_spec(x, self.result)

    def reference(self, x: Array) -> Array:
        return self.stored.unpack(x)


@operator("x:int indices:int -> y")
class GatherFused8BitRowwise(Operator):
    """The rows at `indices`, as float32."""

    def infer(self, x: Spec, indices: Spec) -> Spec:
        matrix_shape("x", x)
        return BYTES.unpacked_spec(Gather().infer(x, indices))

    def reference(self, x: Array, indices: Array) -> Array:
        return BYTES.unpack(Gather(wrap_indices=False).reference(x, indices))


@operator("x -> y scales")
class FloatToRowwiseQuantized8Bits(NoGradient):
    """Round each row to 256 levels, with the scales and offsets in a matrix of their own."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        require(math.prod(x.shape[1:]), f"x needs rows of at least one value, got shape {x.shape}")
        return Spec(x.shape, UINT8), Spec((row_count("x", x), 2))

    def reference(self, x: Array) -> tuple[Array, Array]:
        x = flattened(x, 1)
        least, span = x.min(1, keepdims=True), np.ptp(x, 1, keepdims=True)
        scale = np.where(span < 1e-10, 1, span / 255)
        return np.floor(wide((x - least) * (1 / scale)) + 0.5), np.hstack([scale, least])


@operator("x:int scales:float -> y")
class Rowwise8BitQuantizedToFloat(NoGradient):
    """The float32 values that rows stand for, given each one's scale and offset."""

    def infer(self, x: Spec, scales: Spec) -> Spec:
        require(x.dtype == UINT8, f"x should be uint8, got {x.dtype}")
        require_shape("scales", scales, (row_count("x", x), 2))
        return Spec(x.shape)

    def reference(self, x: Array, scales: Array) -> Array:
        return _restored(flattened(x, 1), scales)


class CompressedReduction(NoGradient):
    """Only the rows that are looked up become floats."""

    stored: ClassVar[Format]  # unless the scales are an input
    is_mean: ClassVar[bool]

    def infer(self, *inputs: Spec) -> Any:
        given = by_name(self.signature.inputs, inputs)
        x, scales = given.pop("x"), given.pop("scales", None)
        if scales is None:
            matrix_shape("x", x)
        table = Rowwise8BitQuantizedToFloat().infer(x, scales) if scales else self.stored.unpacked_spec(x)
        return operator_type(f"SparseLengths{'Weighted' * ('weights' in given)}Sum")().infer(
            table, *given.values()
        )

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * by_name(self.signature.inputs, inputs)["indices"].size * math.prod(outputs[0].shape[1:])

    def reference(self, *inputs: Array) -> Any:
        given = by_name(self.signature.inputs, inputs)
        x, indices = given["x"], given["indices"]
        require_in_range("indices", indices, len(x))
        rows = flattened(x[indices], 1)
        rows = _restored(rows, given["scales"][indices]) if "scales" in given else self.stored.unpack(rows)
        if "weights" in given:
            rows = rows * along_rows(given["weights"], rows)
        return operator_type("LengthsMean" if self.is_mean else "LengthsSum")().reference(
            rows, given["lengths"]
        )


def _quantizer(name: str, half_name: str, bits: int, stored: Format, how: str) -> None:
    doc = f"Round each row to {bits} bits, {how}.\n\n`greedy`, or the engine GREEDY, may clip outliers."
    row = table_row(f"FloatToFused{name}", Quantizing, doc, bits=bits, stored=stored)
    operator("x -> y", aliases=[f"{half_name}ToFused{name}"])(row)


def _dequantizers(name: str, half_name: str, stored: Format, half: DType = FLOAT16) -> None:
    for suffix, result in (("Float", FLOAT32), (half_name, half)):
        doc = f"The {result} values that rows of {stored.bits} bits, scaled in {stored.scale_type}, hold."
        operator("x:int -> y")(
            table_row(f"Fused{name}To{suffix}", Dequantizing, doc, stored=stored, result=result)
        )


def _reductions(suffix: str, stored: Format, kinds: str, more_ports: str = "") -> None:
    for kind in kinds.split():
        doc = f"SparseLengths{kind} over a table of {stored.bits}-bit rows."
        name = f"SparseLengths{kind}{suffix}"
        row = table_row(name, CompressedReduction, doc, stored=stored, is_mean="Mean" in kind)
        operator(f"x:int {'weights:float ' * ('Weighted' in kind)}indices:int lengths:int{more_ports} -> y")(
            row
        )


def _register() -> None:
    kinds, halves, small = "Sum Mean WeightedSum", "with a float16 scale and offset", Format(8, FLOAT16)
    _dequantizers("8BitRowwiseQuantized", "HalfFloat", BYTES)
    _quantizer("8BitRowwiseQuantizedHalfScaleBias", "HalfFloat", 8, small, halves)
    _dequantizers("8BitRowwiseQuantizedHalfScaleBias", "HalfFloat", small, FLOAT32)  # as in Caffe2
    _reductions("Fused8BitRowwise", BYTES, kinds)
    _reductions("8BitsRowwise", BYTES, f"{kinds} WeightedMean", " scales:float")
    for bits in (4, 2):
        stored = Format(bits, FLOAT16)
        _quantizer(f"{bits}BitRowwiseQuantized", "Half", bits, stored, halves)
        _quantizer(f"{bits}BitFakeRowwiseQuantized", "Half", bits, BYTES, "but store it as an 8-bit row")
        _dequantizers(f"{bits}BitRowwiseQuantized", "Half", stored)
        _reductions(f"Fused{bits}BitRowwise", stored, kinds)


_register()
