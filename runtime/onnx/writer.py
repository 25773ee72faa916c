"""What export rules write ONNX nodes with."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from recaffe.operators import Array, NeedsData, Spec
from recaffe.operators.spec import MOST_AXES
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.onnx.rules import registering

# A shape with None for each size that is not fixed.
Sizes = tuple[int | None, ...]


class _Step(NamedTuple):
    kind: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]


def constant(array: Any, name: str = "") -> Value:
    array = np.asarray(array)
    return Value(name, spec=Spec.of(array), constant=Tensor(array))


def ints(values: Any) -> Value:
    return constant(np.array(values, np.int64))


def spec(value: Value) -> Spec:
    if value.spec is None:
        raise NeedsData
    return value.spec


def number(value: float, like: Value) -> Value:
    return constant(np.array(value, spec(like).dtype))


class Writer:
    """A list of ONNX nodes. Only the net's own values have specs, so a rule asks before it transforms."""

    def __init__(self, sizes: Mapping[Value, Sizes]) -> None:
        self.sizes = sizes
        self.outputs: Sequence[Value] = ()  # of the operator in hand
        self._steps: list[_Step] = []
        self._stand_ins: dict[Value, Value] = {}

    def __call__(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, *inputs: Value | None, **attributes: Any) -> list[Value]:
        outputs = [Value("") for _ in range(count)]
        self._steps.append(
            _Step(kind, [x and self._stand_ins.get(x, x) for x in inputs], outputs, attributes)
        )
        return outputs

    def bind(self, original: Value, translated: Value) -> None:
        translated = self._stand_ins.get(translated, translated)
        if original.is_result and (translated.name or translated.constant is not None):
            translated = self("Identity", translated)
        translated.name = translated.name or original.name
        self._stand_ins[original] = translated

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        """x in a shape that may hold a -1."""
        if x.constant is not None:
            array = array_of(x.constant)
            return x if array.shape == tuple(shape) else constant(array.reshape(shape), x.name)
        return self("Reshape", x, ints(shape), allowzero=int(0 in shape) or None)

    def transposed(self, x: Value, axes: Sequence[int]) -> Value:
        if list(axes) == sorted(axes):
            return x
        if x.constant is not None:
            return constant(array_of(x.constant).transpose(axes), x.name)
        return self("Transpose", x, perm=axes)

    def matrix(self, x: Value, axis: int) -> Value:
        """x flattened to two axes, as FC and Softmax see it."""
        shape = spec(x).shape
        if len(shape) == 2 and axis in (1, -1):
            return x
        if x.constant is not None:
            return self.reshaped(x, [int(np.prod(part)) for part in (shape[:axis], shape[axis:])])
        return self("Flatten", x, axis=axis)

    def shaped_as(self, x: Value, like: Value) -> Value:
        return self("Reshape", x, self("Shape", like), allowzero=1)

    def outline(self) -> str:
        """The nodes in brief, with all that a rule could have built a size into."""

        def brief(x: Value | None) -> Any:
            if x is None or x.constant is None:
                return None
            array = array_of(x.constant)
            return (
                array.shape,
                array.tolist() if array.dtype == np.int64 and array.size <= MOST_AXES else None,
            )

        return repr([(step.kind, step.attributes, *map(brief, step.inputs)) for step in self._steps])

    def write(self, graph: GraphProto, inputs: Mapping[Value, Any], outputs: Mapping[Value, Any]) -> None:
        """Fill in a graph. Each input and output comes with the dimensions to declare for it."""
        results = [self._stand_ins.get(value, value) for value in outputs]
        steps = self._needed(results)
        reads = [x for step in steps for x in step.inputs if x]
        names = _unique_names([*inputs, *results, *reads, *(y for step in steps for y in step.outputs)])
        for value in names:
            if value.constant is not None:
                graph.initializer.append(numpy_helper.from_array(_plain(value), names[value]))
        for step in steps:
            reading, writing = ([names[v] if v else "" for v in side] for side in (step.inputs, step.outputs))
            graph.node.append(helper.make_node(step.kind, reading, writing, writing[0], **step.attributes))
        for declared, ends in ((graph.input, inputs), (graph.output, outputs)):
            for value, dimensions in ends.items():
                name, element = names[self._stand_ins.get(value, value)], element_type(spec(value).dtype)
                declared.append(helper.make_tensor_value_info(name, element, dimensions))

    def _needed(self, results: Iterable[Value]) -> list[_Step]:
        needed: set[Value | None] = set(results)
        steps = []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        return steps[::-1]


# A rule takes the writer, the operator and its inputs, and gives its outputs. It refuses with `require`.
Rule = Callable[..., Value | Sequence[Value]]
RULES: dict[str, Rule] = {}
rule = registering(RULES)


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _plain(value: Value) -> Array:
    assert value.constant is not None
    return np.asarray(array_of(value.constant), order="C")


def _unique_names(values: Iterable[Value]) -> dict[Value, str]:
    """Of values that share a blob name, the first keeps it."""
    names = {value: value.name for value in values}
    taken, kept = set(names.values()), {""}
    numbers: Iterator[int] = itertools.count(1)
    for value, name in names.items():
        if name in kept:
            names[value] = next(new for k in numbers if (new := f"{name or 'value'}_{k}") not in taken)
        kept.add(name)
    return names
