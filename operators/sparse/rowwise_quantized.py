"""Tables with one byte for each value. A row ends with its own scale and offset, as two float32s."""

from typing import Any, ClassVar

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.quantized import UINT8
from recaffe.operators.registry import operator, operator_type, table_row
from recaffe.operators.spec import FLOAT32, Array, Spec, require
from recaffe.operators.tensor.gathering import Gather

_TAIL = 2 * FLOAT32.itemsize


@operator("x -> y")
class FloatToFused8BitRowwiseQuantized(NoGradient):
    """Round each row to 256 levels between its least and greatest value."""

    def infer(self, x: Spec) -> Spec:
        require(x.ndim and x.shape[-1], f"x needs rows of at least one value, got shape {x.shape}")
        return Spec((*x.shape[:-1], x.shape[-1] + _TAIL), UINT8)

    def reference(self, x: Array) -> Array:
        least, span = x.min(-1, keepdims=True), np.ptp(x, -1, keepdims=True)
        levels = np.rint((x - least) * (255 / (span + 1e-8)))
        tail = np.concatenate([span / 255, least], -1).astype(FLOAT32, order="C")
        return np.concatenate([levels.astype(UINT8), tail.view(UINT8)], -1)


@operator("x:int -> y")
class Fused8BitRowwiseQuantizedToFloat(NoGradient):
    """The float32 values that the rows stand for."""

    def infer(self, x: Spec) -> Spec:
        fits = x.dtype == UINT8 and x.ndim and x.shape[-1] >= _TAIL
        require(fits, f"x should be uint8 rows that end with {_TAIL} bytes of scale and offset, got {x}")
        return Spec((*x.shape[:-1], x.shape[-1] - _TAIL))

    def reference(self, x: Array) -> Array:
        tail = np.ascontiguousarray(x[..., -_TAIL:]).view(FLOAT32)
        return np.asarray(x[..., :-_TAIL] * tail[..., :1] + tail[..., 1:])


@operator("x:int indices:int -> y")
class GatherFused8BitRowwise(Operator):
    """The rows at `indices`, as float32."""

    def infer(self, x: Spec, indices: Spec) -> Spec:
        require(x.ndim == 2, f"x should be a matrix, got shape {x.shape}")
        return Fused8BitRowwiseQuantizedToFloat().infer(Gather().infer(x, indices))

    def reference(self, x: Array, indices: Array) -> Array:
        return Fused8BitRowwiseQuantizedToFloat().reference(Gather(wrap_indices=False).reference(x, indices))


class CompressedReduction(NoGradient):
    """Only the rows that are looked up become floats."""

    kind: ClassVar[str]

    def infer(self, x: Spec, *others: Spec) -> Any:
        require(x.ndim == 2, f"x should be a matrix, got shape {x.shape}")
        table = Fused8BitRowwiseQuantizedToFloat().infer(x)
        return operator_type(f"SparseLengths{self.kind}")().infer(table, *others)

    def reference(self, x: Array, *others: Array) -> Any:
        *weights, indices, lengths = others
        rows = GatherFused8BitRowwise().reference(x, indices)
        return operator_type(f"Lengths{self.kind}")().reference(rows, *weights, lengths)


for _kind, _weights in (("Sum", ""), ("Mean", ""), ("WeightedSum", "weights:float ")):
    _name, _doc = f"SparseLengths{_kind}Fused8BitRowwise", f"SparseLengths{_kind} over a table of 8-bit rows."
    _row = table_row(_name, CompressedReduction, _doc, kind=_kind)
    operator(f"x:int {_weights}indices:int lengths:int -> y")(_row)
