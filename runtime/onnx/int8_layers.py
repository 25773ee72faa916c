"""Finding the layers of a quantized model that can stay in 8 bits.

ONNX writes such a layer in floats, with DequantizeLinear before it and QuantizeLinear after. The same layer
on quantized tensors is added beside it, and the floats are left for the removal of dead operators.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import Array, operator_type
from recaffe.operators.quantized import UINT8, quantization, quantized_type
from recaffe.operators.spec import FLOAT32, INT32, DType
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.onnx.reader import Known, Reader, constant


class _Stored(NamedTuple):
    """A quantized tensor."""

    value: Known
    dtype: DType
    rank: int = 0  # if its channels have been moved last


class _Weights(NamedTuple):
    integers: Array  # as uint8
    scales: Array  # one, or one for each output channel
    zero: int


def use_int8_layers(g: Reader) -> None:
    finder = _Finder(g)
    if g.graph.sweep(finder.add_twin):
        g.graph.sweep(finder.read_twin)


def _made_by(value: Value, *kinds: str) -> Any:
    node = value.producer
    return node if node and node.op.type_name in kinds and node.outputs[0] is value else None


def _arrays(values: Sequence[Any]) -> list[Array] | None:
    return None if any(x.array is None for x in values) else [x.array for x in values]


def _unsigned(integers: Array) -> Array:
    """int8 is uint8 with another zero point."""
    return integers if integers.dtype == UINT8 else integers.view(UINT8) ^ np.uint8(128)


def _type_of(node: Node) -> DType | None:
    """For an OnnxQuantize or OnnxDequantize, the quantized type that its integers amount to."""
    if (settings := _arrays(node.inputs[1:])) is None:
        return None
    scale, zero = settings
    if scale.size != 1 or scale.dtype != FLOAT32 or zero.nbytes != 1 or not 0 < scale.item() < np.inf:
        return None
    return quantized_type(UINT8, scale.item(), _unsigned(zero).item())


def _weights(w: Value, axis: int) -> _Weights | None:
    """If they are constant bytes with one zero point, and a scale for at most each place along `axis`."""
    turn = _made_by(w, "Transpose")
    node = _made_by(turn.inputs[0] if turn else w, "OnnxDequantize")
    if not node or node.op.block_size or (arrays := _arrays(node.inputs)) is None:
        return None
    integers, scales, zeros = arrays
    order = turn.op.permutation(integers.ndim) if turn else range(integers.ndim)
    is_along = scales.size == 1 or (scales.ndim == 1 and node.op.axis % integers.ndim == order[axis])
    is_usable = scales.dtype == FLOAT32 and ((scales > 0) & (scales < np.inf)).all()
    if not (integers.itemsize == len(np.unique(zeros)) == 1 and is_along and is_usable):
        return None
    return _Weights(_unsigned(integers).transpose(order), scales.ravel(), int(_unsigned(zeros).max()))


def _bias(b: Any, units: Array) -> Array | None:
    """In whole `units`, if it is constant and fits."""
    if (node := _made_by(b, "OnnxDequantize")) and (arrays := _arrays(node.inputs)):
        integers, scales, zeros = (x.ravel().astype(float) for x in arrays)
        steps = np.rint((integers - zeros) * scales / units)
    else:
        steps = np.rint(np.ravel(np.nan if b.array is None else b.array).astype(float) / units)
    return steps.astype(INT32) if (abs(steps) < 2**30).all() else None


def _output(dtype: DType) -> dict[str, Any]:
    return dict(zip(("Y_scale", "Y_zero_point"), quantization(dtype)[1:]))


def _last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


class _Finder:
    def __init__(self, g: Reader) -> None:
        self._g = g
        self._twins: dict[Value, _Stored] = {}  # of the model's own integers
        self._inputs: dict[tuple[Value, DType, int], _Stored] = {}

    def add_twin(self, graph: Graph, node: Node) -> bool:
        twin = None
        if node.op.type_name == "OnnxQuantize" and (dtype := _type_of(node)) is not None:
            twin = self._computed(node.inputs[0], dtype)
        elif node.op.type_name == "Cast" and (pool := _made_by(node.inputs[0], "MaxPool")):
            cast = _made_by(pool.inputs[0], "Cast")  # a pool of integers is imported between two casts
            if cast and cast.inputs[0] in self._twins and node.outputs[0].dtype == cast.inputs[0].dtype:
                twin = self._pooled(pool, self._twins[cast.inputs[0]], {})
        if twin:
            self._twins[node.outputs[0]] = twin
        return twin is not None

    def read_twin(self, graph: Graph, node: Node) -> bool:
        """Have whatever still wants floats or plain integers get them from a twin."""
        kind = node.op.type_name
        if kind == "OnnxQuantize" and (twin := self._twins.get(node.outputs[0])):
            graph.set_inputs(node, [self._real(twin), *node.inputs[1:]])
        elif kind == "OnnxDequantize" and (twin := self._twin(node.outputs[0])):
            graph.take_over(self._real(twin), node.outputs[0])
            graph.remove(node)
        return True

    def _real(self, x: _Stored) -> Known:
        y = self._g("Int8Dequantize", x.value)
        return self._g("Transpose", y, axes=_first(x.rank)) if x.rank else y

    def _twin(self, x: Value) -> _Stored | None:
        """For floats that were dequantized from a tensor that has one."""
        node = _made_by(x, "OnnxDequantize")
        twin = self._twins.get(node.inputs[0]) if node else None
        return twin if twin and (dtype := _type_of(node)) is not None and dtype == twin.dtype else None

    def _moved(self, x: _Stored, rank: int) -> _Stored:
        if x.rank == rank:
            return x
        return _Stored(
            self._g("Int8Transpose", x.value, axes=_last(rank) if rank else _first(x.rank)), x.dtype, rank
        )

    def _stored(self, x: Any, rank: int) -> _Stored | None:
        """Dequantized floats as a quantized tensor, with its channels last unless `rank` is 0."""
        node = _made_by(x, "OnnxDequantize")
        if not node or (dtype := _type_of(node)) is None or x.is_weight:
            return None
        if (key := (node.inputs[0], dtype, rank)) not in self._inputs:
            if twin := self._twin(x):
                self._inputs[key] = self._moved(twin, rank)
            else:
                first = _made_by(node.inputs[0], "OnnxQuantize")
                is_undone = first and (own := _type_of(first)) is not None and own == dtype
                source = first.inputs[0] if is_undone else x
                source = self._g("Transpose", source, axes=_last(rank)) if rank else source
                self._inputs[key] = _Stored(self._g("Int8Quantize", source, **_output(dtype)), dtype, rank)
        return self._inputs[key]

    def _computed(self, x: Any, dtype: DType) -> _Stored | None:
        """x in this type, if it can be worked out from quantized tensors."""
        if node := _made_by(x, "Relu", "Clip"):
            return self._clamped(node, dtype)
        if node := _made_by(x, "Conv", "ConvTranspose", "FC"):
            return self._layer(node, dtype)
        if node := _made_by(x, "Add", "Concat"):
            return self._joined(node, dtype)
        node = _made_by(x, "MaxPool", "AveragePool")
        if not node or not (source := self._twin(node.inputs[0])):
            return None
        is_exact = node.op.type_name == "AveragePool" or source.dtype == dtype
        return self._pooled(node, source, _output(dtype)) if is_exact else None

    def _clamped(self, node: Any, dtype: DType) -> _Stored | None:
        """Most bounds are where quantizing saturates anyway."""
        _, scale, zero = quantization(dtype)
        bounds = (0, None) if node.op.type_name == "Relu" else (node.op.min, node.op.max)
        low, high = (
            end if bound is None else np.rint(np.float32(bound) / np.float32(scale)) + zero
            for bound, end in zip(bounds, (0, 255))
        )
        if not (high >= 255 and (low <= 0 or low == zero)) or not (
            y := self._computed(node.inputs[0], dtype)
        ):
            return None
        return y if low <= 0 else y._replace(value=self._g("Int8Relu", y.value))

    def _layer(self, node: Any, dtype: DType) -> _Stored | None:
        kind, (x, w, *b) = node.op.type_name, node.inputs
        weights = _weights(w, int(kind == "ConvTranspose"))
        if weights is None or (kind == "ConvTranspose" and weights.scales.size > 1 < node.op.group):
            return None
        rank = 0 if kind == "FC" else weights.integers.ndim
        if (source := self._stored(x, rank)) is None:
            return None
        units = np.float32(quantization(source.dtype).scale) * weights.scales
        biases = [_bias(each, units) for each in b]
        if any(steps is None for steps in biases):
            return None
        filters = weights.integers.transpose(_last(rank)) if rank else weights.integers
        parameters = [
            np.array(filters, order="C").view(quantized_type(UINT8, weights.scales[0], weights.zero))
        ]
        parameters += [np.asarray(steps).view(quantized_type(INT32, units[0], 0)) for steps in biases]
        settings = node.op.arguments() | _output(dtype)
        settings["w_scales"] = weights.scales.tolist() if weights.scales.size > 1 else None
        return _Stored(
            self._g(f"OnnxInt8{kind}", source.value, *map(constant, parameters), **settings), dtype, rank
        )

    def _pooled(self, node: Any, x: _Stored, output: dict[str, Any]) -> _Stored | None:
        settings, kind = node.op.arguments(), f"Int8{node.op.type_name}"
        # Int8AveragePool always counts the padding.
        counts_padding = kind == "Int8MaxPool" or settings.pop("count_include_pad", False)
        if not x.rank or not (counts_padding or not (any(node.op.pads) or node.op.legacy_pad)):
            return None
        op: Any = operator_type(kind)(**settings, **output, order="NHWC")
        return _Stored(self._g.add(op, [x.value], 1)[0], op.output_type(x.dtype), x.rank)

    def _joined(self, node: Any, dtype: DType) -> _Stored | None:
        shapes, twins = [x.sizes for x in node.inputs], list(map(self._twin, node.inputs))
        if not any(twins) or None in shapes or len(set(map(len, shapes))) > 1:
            return None
        is_sum, rank = node.op.type_name == "Add", max(twin.rank for twin in twins if twin)
        # The sum's kernel does not broadcast.
        if is_sum and any((m == 1) != (n == 1) for m, n in zip(*shapes)):
            return None
        parts = [part.value for x in node.inputs if (part := self._stored(x, rank))]
        if len(parts) < len(node.inputs):
            return None
        if is_sum:
            return _Stored(self._g("OnnxInt8Add", *parts, **_output(dtype)), dtype, rank)
        axis = _first(rank)[node.op.axis] if rank else node.op.axis
        return _Stored(self._g("Int8Concat", *parts, axis=axis, **_output(dtype)), dtype, rank)
