"""From graph to NetDef."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array, Operator
from recaffe.operators.quantized import UINT8, integers, quantization_of
from recaffe.proto import OperatorDef, OperatorError, make_argument
from recaffe.proto.tensors import data_type
from recaffe.runtime.graph.ir import Graph, Node, Value

_FILLS = {"f4": "", "f8": "Double", "i2": "Int16", "i4": "Int", "i8": "Int64", "b1": "Bool", "O": "String"}
_DOUBLE_DIGITS, _FLOAT_EXPONENT = 53, 126


def operator_def(
    kind: str, inputs: str | Sequence[str], outputs: str | Sequence[str], **arguments: Any
) -> OperatorDef:
    """An OperatorDef. Several blob names may be given in one string, with spaces between."""
    reads, writes = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return OperatorDef(
        type=kind, input=reads, output=writes, arg=[make_argument(*item) for item in arguments.items()]
    )


def definition_of(
    op: Operator, inputs: Sequence[str], outputs: Sequence[str], like: OperatorDef | None
) -> OperatorDef:
    """An OperatorDef for `op`, with the device and engine of `like`."""
    definition = operator_def(op.type_name, inputs, outputs, **op.arguments())
    if like is not None and like.HasField("device_option"):
        definition.device_option.CopyFrom(like.device_option)
    if like is not None and like.HasField("engine"):
        definition.engine = like.engine
    return definition


def can_be_filled(array: Array) -> bool:
    """Whether a fill can hold the array exactly. Arguments have no doubles."""
    with np.errstate(all="ignore"):
        return array.dtype.str[1:] in _FILLS and (
            array.dtype != "f8" or bool((array.astype("f4") == array).all())
        )


def fill_for(name: str, array: Array) -> OperatorDef:
    """An operator that writes `array` to a blob."""
    if array.dtype.str[1:] not in _FILLS:
        raise OperatorError(f"no fill can write blob {name!r}, which is {array.dtype}")
    kind = f"GivenTensor{_FILLS[array.dtype.str[1:]]}Fill"
    return operator_def(kind, [], [name], shape=array.shape, values=array)


def exact_fills(name: str, array: Array) -> list[OperatorDef]:
    """Operators that write `array` to a blob exactly, whatever its type. They may write `NAME/part` too."""
    part = f"{name}/part"
    if can_be_filled(array):
        return [fill_for(name, array)]
    if found := quantization_of(array.dtype):
        is_bytes, settings = (
            found.storage == UINT8,
            {"Y_scale": found.scale, "Y_zero_point": found.zero_point},
        )
        kind = "Int8GivenTensorFill" if is_bytes else "Int8GivenIntTensorFill"
        values = array.tobytes() if is_bytes else integers(array)
        return [operator_def(kind, [], [name], shape=array.shape, values=values, **settings)]
    if array.dtype == np.int8:  # as bytes, since a list of integers would be ten times the size
        return [
            *exact_fills(part, array.view(UINT8)),
            operator_def("Cast", [part], [name], to=data_type(array.dtype)),
        ]
    if array.dtype == np.uint8:
        kind = "GivenTensorByteStringToUInt8Fill"
        return [operator_def(kind, [], [name], shape=array.shape, values=[array.tobytes()])]
    if array.dtype in (np.uint32, np.uint64):
        arguments = {"shape": array.shape, "values": array.astype(np.int64), "dtype": array.dtype.name}
        return [operator_def("GivenTensorInt64Fill", [], [name], **arguments)]
    if array.dtype == np.float16:
        return [fill_for(part, array.astype(np.float32)), operator_def("FloatToHalf", [part], [name])]
    mantissas, factors = _factorize(array) if array.dtype == np.float64 else (array.astype(np.int32), [])
    fills = [fill_for(part, mantissas), operator_def("Cast", [part], [name], to=data_type(array.dtype))]
    for factor in factors:
        fills += [fill_for(part, factor), operator_def("Mul", [name, part], [name])]
    return fills


def _factorize(doubles: Array) -> tuple[Array, list[Array]]:
    """Integers, and the powers of two that scale them to `doubles`, each in the range of a float32."""
    is_ordinary = np.isfinite(doubles) & (doubles != 0)
    fractions, exponents = np.frexp(np.where(is_ordinary, doubles, 1))
    left = np.where(is_ordinary, exponents - _DOUBLE_DIGITS, 0)
    factors: list[Array] = []
    while left.any() or not factors:
        step = left.clip(-_FLOAT_EXPONENT, _FLOAT_EXPONENT)
        factors.append(np.asarray(np.ldexp(1.0, step)))
        left = left - step
    factors[0] = np.where(is_ordinary, factors[0], doubles)  # a float32 holds zeros, infinities and NaN
    return np.where(is_ordinary, np.ldexp(fractions, _DOUBLE_DIGITS), 1).astype(np.int64), factors


def write_operators(graph: Graph, reserved: Collection[str]) -> list[OperatorDef]:
    """The graph's operators. Values keep their names where they can; a new name avoids `reserved`."""
    _settle_names(graph, reserved)
    return list(map(_definition, graph.nodes))


def _definition(node: Node) -> OperatorDef:
    inputs, outputs = [value.name for value in node.inputs], [value.name for value in node.outputs]
    if node.is_edited or node.origin.definition is None:
        return definition_of(node.op, inputs, outputs, node.origin.definition)
    definition = OperatorDef()
    definition.CopyFrom(node.origin.definition)
    if node.op is not node.original_op:
        del definition.arg[:]
        definition.MergeFrom(operator_def(node.op.type_name, [], [], **node.op.arguments()))
    if not node.bodies:  # whose blobs cannot have been renamed
        # The net may name outputs that are never written, such as test-mode Dropout's mask.
        unwritten = definition.output[len(outputs) :] if _is_as_parsed(node) else []
        definition.input[:], definition.output[:] = inputs, [*outputs, *unwritten]
    return definition


def _is_as_parsed(node: Node) -> bool:
    """Whether it has the type of operator that the net gave it."""
    return not node.is_edited and type(node.op) is type(node.original_op)


def _settle_names(graph: Graph, reserved: Collection[str]) -> None:
    """Rename each value that would be overwritten while it is needed, or would overwrite another."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    constants = [v for node in graph.nodes for v in node.inputs if v.producer is None]
    values = list(
        dict.fromkeys([*graph.inputs, *constants, *(v for node in graph.nodes for v in node.outputs)])
    )
    taken = {*reserved, *(value.name for value in values)}
    inputs, rewritten = set(graph.inputs), {value.name for value in graph.results}
    holders: dict[str, list[Value]] = defaultdict(list)

    def start(value: Value) -> float:
        return position[value.producer] if value.producer else -1

    def end(value: Value) -> float:
        outlives_run = value.is_result or (value.producer is None and value.name not in rewritten)
        return (
            math.inf if outlives_run else max((position[node] for node in value.uses), default=start(value))
        )

    def clash(first: Value, second: Value) -> bool:
        if second.producer and end(first) == start(second) and first in second.producer.inputs:
            return not _works_in_place(second.producer, first, second)
        return end(first) >= start(second)

    for value in sorted(values, key=lambda v: not (v in inputs or v.is_result or v.is_bound)):
        free = value not in inputs and not value.is_result and not value.is_bound
        others = holders[value.name]
        at = bisect.bisect(others, start(value), key=start)
        neighbours = [(other, value) for other in others[max(at - 1, 0) : at]] + [
            (value, other) for other in others[at : at + 1]
        ]
        new_weight = value.producer is None and value.name in reserved
        if free and (not value.name or new_weight or any(clash(*pair) for pair in neighbours)):
            stem = value.name or "part"
            value.name = next(
                name for k in itertools.count(len(taken)) if (name := f"{stem}_{k}") not in taken
            )
            taken.add(value.name)
        else:
            others.insert(at, value)


def _works_in_place(node: Node, x: Value, y: Value) -> bool:
    """Whether Caffe2 lets this operator write y over x: it did so before, or it is of a kind that can."""
    before = node.origin
    ports = node.inputs.index(x), node.outputs.index(y)
    if _is_as_parsed(node) and before.inputs[ports[0] :][:1] == before.outputs[ports[1] :][:1]:
        return True
    return bool(node.bodies) or (
        ports == (0, 0) and node.op.type_name in ("Relu", "Sigmoid", "Tanh", "Scale", "Sum")
    )
