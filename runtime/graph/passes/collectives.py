"""Putting sums and copies between GPUs in the place of the collectives among replicas."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from recaffe.operators.backend.device import Device
from recaffe.operators.tensor.shapes import Copy
from recaffe.operators.training.replicas import AmongReplicas, NCCLReduce
from recaffe.runtime.graph.building import Builder
from recaffe.runtime.graph.ir import Graph, Node, Value, specs


def spread_collectives(graph: Graph, places: Mapping[Value, Device | None]) -> None:
    """`places` says where the graph's inputs are."""
    graph.sweep(partial(_spread, places))


def _spread(places: Mapping[Value, Device | None], graph: Graph, node: Node) -> bool:
    """Each output goes to the GPU of its replica's input. The root's does the arithmetic."""
    if not isinstance(op := node.op, AmongReplicas) or not node.origin.gpu:
        return False
    gpus = [(x.producer.origin.gpu if x.producer else places[x]) or node.origin.gpu for x in node.inputs]
    origins, root = [replace(node.origin, gpu=gpu) for gpu in gpus], getattr(op, "root", 0)
    results = op.shares(Builder(graph, origins[root]), node.inputs)
    for new, old, origin in zip(
        results, node.outputs, origins[root:] if isinstance(op, NCCLReduce) else origins
    ):
        graph.add(Copy(), [new], [old], origin).inferred = tuple(specs([old]))
    graph.remove(node)
    return True
