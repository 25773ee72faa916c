"""The types of a model's inputs and outputs, where its files do not state them."""

from collections.abc import Collection, Mapping
from typing import Any

from recaffe.operators import Spec
from recaffe.operators.layout import Ordered
from recaffe.operators.math.matrix import FC
from recaffe.operators.nn.convolution import Conv
from recaffe.operators.quantized import UINT8
from recaffe.operators.spec import as_matrix
from recaffe.proto import NetDef, RecaffeError
from recaffe.runtime.graph.ir import Graph, Value
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.loading import TensorType
from recaffe.runtime.tools.inspection import infer_afresh

_USUAL_SIDE = 224
# The first operator of a mobile net that takes a camera's pixels.
CAMERA_INPUT = "PackedInt8BGRANHWCToNCHWCStylizerPreprocess"


def infer_types(net: NetDef, known: Mapping[str, Spec], inputs: Collection[str]) -> dict[str, TensorType]:
    """`known` has the weights and any dummy inputs. A size is free if the net also works with another."""
    graph = Parser(editing=True).parse(net)
    guessed = {
        x.name: spec for x in graph.inputs if x.name in inputs and (spec := taken_by_its_layer(x, known))
    }
    dummies = {name: known[name].like() for name in inputs if name in known}
    for example in (guessed | dummies, guessed):
        if example and (
            specs := _inferred(graph, {**{k: known[k] for k in known if k not in inputs}, **example})
        ):
            break
    else:
        return {
            name: TensorType(spec.dtype, _with_free_sizes(graph, name, spec))
            for name, spec in guessed.items()
        }
    shapes: dict[str, list[Any]] = {name: list(spec.shape) for name, spec in specs.items()}
    for axis, size in {pair for spec in example.values() for pair in enumerate(spec.shape)}:
        grown = {name: _resized(spec, axis, size) for name, spec in example.items()}
        for name, spec in (_inferred(graph, {**known, **grown}) or {}).items():
            if name in specs and spec.ndim == specs[name].ndim:
                shapes[name] = [n if n == new else None for n, new in zip(shapes[name], spec.shape)]
    return {name: TensorType(specs[name].dtype, tuple(shape)) for name, shape in shapes.items()}


def _resized(spec: Spec, axis: int, size: int) -> Spec:
    """Inputs that have the same size along the same axis, such as the batch, grow together."""
    return spec.like(2 * n if (k, n) == (axis, size) else n for k, n in enumerate(spec.shape))


def _inferred(graph: Graph, given: Mapping[str, Spec]) -> dict[str, Spec] | None:
    """None if the net does not work with these inputs."""
    try:
        infer_afresh(graph, given, strict=True)
    except RecaffeError:
        return None
    return {value.name: value.spec for value in (*graph.written.values(), *graph.inputs) if value.spec}


def taken_by_its_layer(x: Value, known: Mapping[str, Spec], side: int = _USUAL_SIDE) -> Spec | None:
    """An example of what the layer that reads x takes."""
    for node in x.uses:
        op, w = node.op, known.get(node.inputs[1].name) if len(node.inputs) > 1 else None
        if op.type_name == CAMERA_INPUT and node.inputs[0] is x:
            return Spec((1, side, side, 4), UINT8)
        if isinstance(op, Conv) and w and w.ndim > 2 and node.inputs[0] is x:
            return w.like(op.join(1, op.split(w)[1] * op.group, (side,) * (w.ndim - 2)))
        if isinstance(op, FC) and w and w.ndim >= op.axis_w and op.axis >= 1 and node.inputs[0] is x:
            return w.like((*[1] * op.axis, as_matrix(w.shape, op.axis_w)[1]))
    return None


def _with_free_sizes(graph: Graph, name: str, example: Spec) -> tuple[int | None, ...]:
    """Where the example does not suit the later layers, all that is known is its rank and its channels."""
    first = next(node.op for x in graph.inputs if x.name == name for node in x.uses)
    channels = 1 if isinstance(first, Ordered) and first.order == "NCHW" else example.ndim - 1
    return tuple(size if axis == channels else None for axis, size in enumerate(example.shape))
