"""Running the layers with large activations a few samples at a time, so that those stay in cache."""

import itertools
import math
from collections.abc import Sequence

from recaffe.operators.spec import FLOAT32
from recaffe.operators.symbolic import greatest, least, typical
from recaffe.operators.tensor.shapes import Concat, Split
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value, specs

_MOST_PARTS = 64  # each is lowered separately


def _batched(node: Node) -> list[Value]:
    """Its inputs that have a batch axis, if it treats each sample on its own. Otherwise none."""
    op, y = node.op, specs(node.outputs)[0] if node.outputs else None
    if y is None or y.ndim < 3 or y.dtype != FLOAT32 or any(value.is_needed for value in node.outputs[1:]):
        return []
    if node.origin.gpu or not node.runs_with(node):
        return []
    count = op.batched_inputs(specs(node.inputs), y)
    return node.inputs[:count] if all(x.constant is not None for x in node.inputs[count:]) else []


def _largest(nodes: Sequence[Node]) -> int:
    """The bytes of their largest tensor, for typical sizes."""
    tensors = (spec for node in nodes for spec in specs([*_batched(node), node.outputs[0]]))
    return greatest(*(4 * math.prod(map(typical, spec.shape)) for spec in tensors))  # type: ignore[no-any-return]


def split_batches(graph: Graph, cache_bytes: int) -> None:
    """Later layers, whose images are small and weights large, still take the whole batch."""
    waiting, graph.nodes = graph.nodes, []
    for batch, group in itertools.groupby(
        waiting, lambda n: specs(n.outputs)[0].shape[0] if _batched(n) else 0
    ):
        nodes = list(group)
        layers = [k for k, node in enumerate(nodes) if node.op.is_layer]
        can_split = len(layers) > 1 and batch > 1
        large = [k for k, node in enumerate(nodes) if can_split and _largest([node]) > cache_bytes / 2]
        # The run ends just before a layer, so that it does not part one from its Relu.
        stop = next((k for k in layers if k > large[-1]), len(nodes)) if large else 0
        if sum(k < stop for k in layers) > 1:
            parts = int(least(batch, _MOST_PARTS, -(-4 * _largest(nodes[:stop]) // cache_bytes)))
            _repeat(graph, nodes[:stop], [(batch + k) // parts for k in range(parts)])
            nodes = nodes[stop:]
        graph.nodes += nodes


def _repeat(graph: Graph, nodes: Sequence[Node], sizes: list[int]) -> None:
    """Replace the nodes by a copy for each part of the batch.

    Split and Concat copy nothing.
    """
    inside, pieces = set(nodes), dict[Value, list[Value]]()

    def add(node: Node, like: Node, part: int | None = None) -> None:
        node.absorbed, node.is_helper, node.part = like.absorbed, part is None, part or 0
        infer_node(graph, node)

    for node in nodes:
        for value in _batched(node):
            if value.producer not in inside and value not in pieces:
                pieces[value] = [Value(value.name) for _ in sizes]
                split = Split(axis=0, split=tuple(sizes), parts=len(sizes))
                add(graph.add(split, [value], pieces[value], node.origin), node)
        pieces[node.outputs[0]] = [Value(node.outputs[0].name) for _ in sizes]
    for part, node in itertools.product(range(len(sizes)), nodes):
        count = len(_batched(node))
        inputs = [*(pieces[x][part] for x in node.inputs[:count]), *node.inputs[count:]]
        add(graph.add(node.op, inputs, [pieces[node.outputs[0]][part]], node.origin), node, part)
    for node in nodes:
        graph.remove(node)
    for node in nodes:
        if node.outputs[0].is_needed:
            add(graph.add(Concat(axis=0), pieces[node.outputs[0]], node.outputs[:1], node.origin), node)
