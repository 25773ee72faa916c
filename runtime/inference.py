"""Working out the shapes and types in a graph, without running it."""

from collections.abc import Callable, Iterable, Mapping

from recaffe.operators import NeedsData, Spec, require
from recaffe.proto import NetDef, RecaffeError
from recaffe.runtime.constants import Constant, array_of
from recaffe.runtime.graph import Graph, Node
from recaffe.runtime.parsing import Parser

# Only a tensor this small can be a shape, a size or a scale that a shape rule reads.
_SETTING_SIZE = 256


def infer_node(graph: Graph, node: Node, assume: Callable[[Constant], object] = id) -> bool:
    """Set the specs of a node's outputs. False if they depend on something unknown.

    `assume` is told of each constant whose values went into the answer.
    """
    specs = [spec for spec in map(graph.spec_of, node.inputs) if spec is not None]
    if len(specs) < len(node.inputs) or node.bodies:
        return False
    with node.origin.blamed():
        try:
            outputs = node.op.output_specs(specs)
        except NeedsData:
            small = {
                k: graph.constant(x) for k, x in enumerate(node.inputs) if specs[k].size <= _SETTING_SIZE
            }
            known = {k: constant for k, constant in small.items() if constant is not None}
            try:
                outputs = node.op.output_specs(
                    [Spec.of(array_of(known[k])) if k in known else s for k, s in enumerate(specs)]
                )
            except NeedsData:
                return False
            for constant in known.values():
                assume(constant)
        require(
            len(node.outputs) <= len(outputs), f"has {len(node.outputs)} outputs but gives {len(outputs)}"
        )
    for value, spec in zip(node.outputs, outputs):
        value.spec = spec
    return True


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


def infer_what_is_known(graph: Graph) -> None:
    """Go on past any node whose inputs are unknown or unsuitable."""
    for node in graph.nodes:
        try:
            infer_node(graph, node)
        except RecaffeError:
            continue
