"""An ONNX graph while it is being written: its nodes refer to values, which get their names last."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper, shape_inference

from recaffe.operators import Array
from recaffe.operators.quantized import quantization_of
from recaffe.operators.spec import MOST_AXES, DType
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.ir import Value

OPSET, _IR_VERSION = 21, 10

# A shape as ONNX declares it: a size is a number, a name or unknown.
Dims = Sequence[int | str | None]


class End(NamedTuple):
    """An input or an output of a graph, with what is known of it."""

    value: Value
    dtype: DType | None = None
    dims: Dims | None = None


class Step(NamedTuple):
    kind: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]  # a subgraph is a Body

    @property
    def bodies(self) -> dict[str, "Body"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Body)}


class Body(NamedTuple):
    inputs: list[End]
    steps: list[Step]
    outputs: list[End]

    def nested(self) -> Iterator["Body"]:
        """Itself and all its subgraphs."""
        yield self
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.nested()

    def reads(self) -> dict[Value, None]:
        """The values that it gives or that its own nodes read, in order."""
        read = (x for step in self.steps for x in step.inputs if x)
        return dict.fromkeys([*(end.value for end in self.outputs), *read])

    def pruned(self) -> "Body":
        """Without the nodes that its outputs do not need."""
        needed: set[Value | None] = {end.value for end in self.outputs}
        steps = []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                bodies = {name: body.pruned() for name, body in step.bodies.items()}
                needed.update(step.inputs, *(b.reads() for body in bodies.values() for b in body.nested()))
                steps.append(step._replace(attributes=step.attributes | bodies))
        return self._replace(steps=steps[::-1])


def stored_type(dtype: Any) -> DType:
    """A quantized tensor is its integers."""
    found = quantization_of(np.dtype(dtype))
    return found.storage if found else np.dtype(dtype)


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(stored_type(dtype)))


def stored(value: Value) -> Array:
    assert value.constant is not None
    array = np.asarray(array_of(value.constant))
    return array.view(stored_type(array.dtype)) if array.dtype.names else array


def outline(steps: Iterable[Step]) -> list[Any]:
    """The nodes in brief, with all that a rule could have built a size into."""

    def brief(x: Value | None) -> Any:
        if x is None or x.constant is None:
            return None
        array = stored(x)
        return array.shape, array.tobytes() if array.size <= MOST_AXES else None

    def settings(step: Step) -> str:
        return repr(step.attributes | {name: outline(body.steps) for name, body in step.bodies.items()})

    return [(step.kind, settings(step), *map(brief, step.inputs)) for step in steps]


def as_model(main: Body, name: str) -> ModelProto:
    model = ModelProto(ir_version=_IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
    main = main.pruned()
    bodies = list(main.nested())
    own = [end.value for body in bodies for end in body.inputs]
    reads = Counter(x for body in bodies for x in body.reads())
    written = (y for body in bodies for step in body.steps for y in step.outputs)
    names = _unique_names([*(end.value for end in (*main.inputs, *main.outputs)), *own, *reads, *written])
    # A runtime makes the most of a constant that is in the graph which reads it.
    weights = {x: count > 1 for x, count in reads.items() if x.constant is not None and x not in own}
    model.graph.initializer.extend(_tensor(x, names) for x, is_shared in weights.items() if is_shared)
    _write(model.graph, name, main, names, {x for x, is_shared in weights.items() if not is_shared})
    return model


def _tensor(value: Value, names: Mapping[Value, str]) -> Any:
    return numpy_helper.from_array(np.asarray(stored(value), order="C"), names[value])


def _write(graph: GraphProto, name: str, body: Body, names: Mapping[Value, str], local: set[Value]) -> None:
    graph.name = name
    graph.initializer.extend(_tensor(x, names) for x in body.reads() if x in local)
    for step in body.steps:
        reading, writing = ([names[v] if v else "" for v in side] for side in (step.inputs, step.outputs))
        plain = step.attributes | dict.fromkeys(step.bodies)
        graph.node.append(helper.make_node(step.kind, reading, writing, writing[0], **plain))
        for role, inner in step.bodies.items():
            entry = graph.node[-1].attribute.add(name=role, type="GRAPH")
            _write(entry.g, f"{writing[0]}_{role}", inner, names, local)
    for declared, ends in ((graph.input, body.inputs), (graph.output, body.outputs)):
        declared.extend(
            ValueInfoProto(name=names[value])
            if dtype is None
            else helper.make_tensor_value_info(names[value], element_type(dtype), dims)
            for value, dtype, dims in ends
        )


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


def inferred(body: Body) -> list[End]:
    """Its outputs, with what ONNX's shape inference makes of them."""
    graph, ends = shape_inference.infer_shapes(as_model(body, "part")).graph, []
    for end, found in zip(body.outputs, graph.output):
        tensor = found.type.tensor_type
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else None
        ends.append(End(end.value, dtype, dims_of(found)))
    return ends


def dims_of(end: ValueInfoProto) -> Dims | None:
    tensor = end.type.tensor_type
    sizes = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    return sizes if tensor.HasField("shape") else None
