"""Passes that remove operators which change nothing."""

from collections.abc import Container, Hashable

import numpy as np

from recaffe.operators import Operator
from recaffe.operators.math.casts import Conversion
from recaffe.operators.spec import DType
from recaffe.runtime.graph.ir import Graph, Node, Value

_BETWEEN_DEVICES = ("CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput", "CopyOnDeviceLike")


def remove_dead_operators(graph: Graph, spared: Container[Node] = ()) -> int:
    """Remove operators whose outputs nothing needs."""
    count = len(graph.nodes)
    for node in reversed(graph.nodes):
        removable = node not in spared and not node.op.has_effects and (node.is_pure or not node.bodies)
        if removable and not any(value.is_needed for value in node.outputs):
            graph.remove(node)
    graph.nodes = [node for node in graph.nodes if not node.is_removed]
    return count - len(graph.nodes)


def _can_bypass(graph: Graph, x: Value, node: Node, y: Value) -> bool:
    """Whether x's producer could write y in its place, so that y's name survives.

    x must be seen by `node` alone, and not come from a feed, a weight or a sub-net.
    """
    if x.producer is None or x.sole_reader is not node or x.constant is not None:
        return False
    return node.runs_with(x.producer) and not x.producer.op.has_effects and graph.can_write_early(y)


def drop_identity(graph: Graph, node: Node) -> bool:
    """Remove an operator that passes its input on unchanged."""
    if not node.inputs or not node.outputs or any(value.is_needed for value in node.outputs[1:]):
        return False
    x, y = node.inputs[0], node.outputs[0]
    same_type = isinstance(node.op, Conversion) and _has_type(x, node.op.target)
    if node.origin.type in _BETWEEN_DEVICES or not (
        same_type or node.op.is_identity(*(v.spec for v in node.inputs))
    ):
        return False
    if not _can_bypass(graph, x, node, y):
        return False
    graph.take_over(x, y)
    graph.remove(node, x.producer)
    return True


def drop_cast_pair(graph: Graph, node: Node, lossy: bool = False) -> bool:
    """Remove a cast and the cast back, if the type between holds every value or, with `lossy`, is a float."""
    first = node.inputs[0].producer if isinstance(node.op, Conversion) else None
    if first is None or not isinstance(first.op, Conversion) or first.outputs[0].sole_reader is not node:
        return False
    assert isinstance(node.op, Conversion)
    x, y, start, middle = first.inputs[0], node.outputs[0], node.op.target, first.op.target
    harmless = _holds(middle, start) or (lossy and start.kind == middle.kind == "f")
    if (
        not harmless
        or not _has_type(x, start)
        or not node.runs_with(first)
        or not _can_bypass(graph, x, first, y)
    ):
        return False
    graph.take_over(x, y)
    graph.remove(first, x.producer)
    graph.remove(node, x.producer)
    return True


def _has_type(value: Value, dtype: DType) -> bool:
    return value.element_type is not None and value.element_type == dtype


def _holds(wide: DType, narrow: DType) -> bool:
    exact = narrow.kind not in "iu" or wide.kind != "f" or wide.itemsize > narrow.itemsize
    return wide.kind != "O" and exact and bool(np.can_cast(narrow, wide))


def merge_common_subexpressions(graph: Graph) -> int:
    """Where two operators do the same thing to the same values, keep the first."""
    seen: dict[Hashable, Node] = {}

    def merge(graph: Graph, node: Node) -> bool:
        if not node.is_pure or node.bodies:
            return False
        twin = seen.setdefault((_fingerprint(node.op), *node.inputs, len(node.outputs)), node)
        if twin is node or not node.runs_with(twin) or any(y.is_result or y.is_bound for y in node.outputs):
            return False
        # Reading a value for longer must not reach past another write to a name that cannot change.
        if not all(map(graph.can_write_early, twin.outputs)):
            return False
        for old, new in zip(node.outputs, twin.outputs):
            graph.replace_uses(old, new)
        graph.remove(node, twin)
        return True

    return graph.sweep(merge)


def _fingerprint(op: Operator) -> Hashable:
    arguments = op.arguments().items()
    return op.type_name, *(
        (k, (v.dtype, v.tobytes()) if isinstance(v, np.ndarray) else repr(v)) for k, v in arguments
    )
