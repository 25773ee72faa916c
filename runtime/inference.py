"""Working out the shapes and types of a net's blobs, without running it."""

from collections.abc import Iterable, Mapping

from recaffe.operators import Spec
from recaffe.proto import NetDef
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.parsing import Parser


def infer_shapes(nets: Iterable[NetDef], known: Mapping[str, Spec]) -> dict[str, Spec]:
    """The spec of each blob after the nets have run in turn, leaving out those that cannot be told."""
    specs = dict(known)
    for net in nets:
        graph = Parser(editing=True).parse(net)
        for value in graph.inputs:
            value.spec = specs.get(value.name)
        infer_what_is_known(graph)
        for name, value in graph.written.items():
            specs.pop(name, None)
            specs |= {name: value.spec} if value.spec else {}
    return specs
