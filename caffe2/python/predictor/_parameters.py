"""Which blobs an export must hold."""

from collections.abc import Iterable, Iterator
from typing import Any

from recaffe.runtime.graph.ir import Graph


def with_running_statistics(graph: Graph, params: Iterable[Any]) -> list[str]:
    """`params`, then the batch norms' means and variances, which `model.params` leaves out."""
    return list(dict.fromkeys([*map(str, params), *_running_statistics(graph)]))


def _running_statistics(graph: Graph) -> Iterator[str]:
    given = {value.name for value in graph.inputs}
    for node in graph.nodes:
        if node.op.type_name == "SpatialBN":
            yield from (value.name for value in node.inputs[3:5] if value.producer is None)
        for body in node.bodies.values():
            yield from (name for name in body.shared(_running_statistics(body)).values() if name in given)
