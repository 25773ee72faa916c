"""Working out the shapes and types of a net's blobs, without running it."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from recaffe.operators import Spec
from recaffe.operators.spec import BOOL, INT32, INT64, DType
from recaffe.proto import NetDef, RecaffeError
from recaffe.runtime.graph.inference import infer_node, infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.parsing import Parser

_TYPE_OF_KIND = {"int": INT32, "bool": BOOL}
_OTHER_TYPES = (INT32, INT64, BOOL, np.dtype(np.uint8), np.dtype(np.float16), np.dtype(np.float64))


def infer_shapes(
    nets: Iterable[NetDef], known: Mapping[str, Spec], untyped: Collection[str] = ()
) -> dict[str, Spec]:
    """The spec of each blob after the nets have run in turn, leaving out those that cannot be told.

    The types of the blobs in `untyped` are guesses, so each operator takes them as the types that it needs.
    """
    found, untyped = dict(known), set(untyped)
    for net in nets:
        graph = Parser(editing=True).parse(net)
        for value in graph.inputs:
            value.spec = found.get(value.name)
        infer_what_is_known(graph)
        guessed = _infer_past_guesses(graph, {value for value in graph.inputs if value.name in untyped})
        for name, value in graph.written.items():
            found.pop(name, None)
            found |= {name: value.spec} if value.spec else {}
        untyped = (untyped - graph.written.keys()) | {n for n, y in graph.written.items() if y in guessed}
    return found


def _infer_past_guesses(graph: Graph, guessed: set[Value]) -> set[Value]:
    """Gives `guessed` and all that follows from it."""
    for node in graph.nodes:
        if not guessed.isdisjoint(node.inputs):
            if all(x.spec for x in node.inputs) and not all(y.spec for y in node.outputs):
                any(_infer_as(graph, node, types) for types in _typings(node, guessed))
            guessed.update(node.outputs)
    return guessed


def _typings(node: Node, guessed: set[Value]) -> Iterator[dict[Value, DType]]:
    """Types to try for a node's guessed inputs: those that its signature asks for, then others as well."""
    ports = node.op.signature.inputs
    kinds = {x: ports[min(k, len(ports) - 1)].kind for k, x in enumerate(node.inputs) if x in guessed}
    asked = {x: _TYPE_OF_KIND[kind] for x, kind in kinds.items() if kind in _TYPE_OF_KIND}
    yield asked
    shared = [x for x, kind in kinds.items() if kind is None]
    for group in (*([x] for x in kinds), shared, kinds):
        yield from (asked | dict.fromkeys(group, dtype) for dtype in _OTHER_TYPES)


def _infer_as(graph: Graph, node: Node, types: Mapping[Value, DType]) -> bool:
    """Infer one node as if some inputs had other types. Its other readers see no change."""
    before, inferred = dict(zip(types, specs(list(types)))), False
    for value, dtype in types.items():
        value.spec = Spec(before[value].shape, dtype)
    with contextlib.suppress(RecaffeError):
        inferred = infer_node(graph, node)
    for value, spec in before.items():
        value.spec = spec
    return inferred
