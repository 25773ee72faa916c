"""Rewriting composite operators in primitive ones, by the rules that they define."""

from collections.abc import Sequence

from recaffe.operators import Emitter, Operator
from recaffe.operators.math.casts import FloatToHalf, HalfToFloat
from recaffe.operators.spec import FLOAT16
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value


class GraphEmitter(Emitter):
    """Adds nodes that stand in for `node`, just before it."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node = graph, node

    def emit(self, op: Operator, *inputs: Value, outputs: int = 1) -> Sequence[Value]:
        stem = f"{self._node.outputs[0].name}_{op.type_name.lower()}"
        values = [Value(f"{stem}_{len(self._graph.nodes)}_{k}") for k in range(outputs)]
        infer_node(self._graph, self._graph.add(op, inputs, values, self._node.origin))
        return values

    def replace(self, results: Sequence[Value]) -> None:
        """Have the new nodes write the old one's outputs, and remove it."""
        for new, old in zip(results, self._node.outputs):
            self._graph.replace_uses(new, old)
            self._graph.take_over(new, old)
        self._graph.remove(self._node, self._node.outputs[0].producer)


def decompose(graph: Graph, node: Node) -> bool:
    if not node.op.is_composite or not all(map(graph.can_write_early, node.outputs[1:])):
        return False
    g, inputs = GraphEmitter(graph, node), node.inputs
    # Like the operator itself, the rule should compute float16 in float32.
    half = inputs[0].element_type is not None and inputs[0].element_type == FLOAT16
    results = node.op.decompose(g, *(g(HalfToFloat(), x) if half else x for x in inputs))[: len(node.outputs)]
    g.replace([g(FloatToHalf(), y) if half else y for y in results])
    return True


def decompose_for_kernels(graph: Graph, node: Node) -> bool:
    return node.op.runs_decomposed and decompose(graph, node)
