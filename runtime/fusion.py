"""Choosing which neighbouring operators each tuned kernel takes in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recaffe.operators.kernel import Kernel
from recaffe.runtime.graph import Graph, Node, Value


@dataclass(eq=False)
class Group:
    """Nodes that run as one step. The values between them are never stored."""

    anchor: Node
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [*self.before, self.anchor, *self.after]

    @property
    def inputs(self) -> list[Value]:
        inner = {node.outputs[0] for node in self.nodes[:-1]}
        return [value for node in self.nodes for value in node.inputs if value not in inner]

    @property
    def outputs(self) -> list[Value]:
        return [*self.nodes[-1].outputs[:1], *self.anchor.outputs[1:]]


def fuse(graph: Graph, kernels: Mapping[Node, Kernel]) -> list[Group]:
    """Groups that cover the graph, in an order in which they can run."""
    groups = {node: Group(node) for node in graph.nodes}
    taken: set[Node] = set()

    def is_free(node: Node | None, anchor: Node, names: str) -> bool:
        if node not in kernels or node in taken or node.op.type_name not in names.split("|"):
            return False
        return node.runs_with(anchor) and not groups[node].after and len(node.outputs) == 1

    # Kernels that can take in most choose first. Of two that feed one Sum, the later gets it.
    for anchor in sorted(reversed(kernels.keys()), key=lambda node: -len(kernels[node].after)):  # type: ignore[call-overload]
        # Running later would hold up the anchor's other outputs.
        movable = anchor not in taken and not any(value.uses for value in anchor.outputs[1:])
        for names in kernels[anchor].after if movable else ():
            value = groups[anchor].outputs[0]
            reader = value.sole_reader
            if reader and is_free(reader, anchor, names) and _adds_a_like_tensor(reader, value):
                groups[anchor].after.append(reader)
                taken.add(reader)
    for anchor, kernel in kernels.items():
        for names in reversed(kernel.before):
            value = groups[anchor].nodes[0].inputs[0]
            node = value.producer
            if (
                node
                and value.sole_reader
                and is_free(node, anchor, names)
                and kernel.accepts(anchor.op, node.op, len(node.inputs) - 1)
            ):
                groups[anchor].before.insert(0, node)
                taken.add(node)
    ending_at = {group.nodes[-1]: group for node, group in groups.items() if node not in taken}
    return [ending_at[node] for node in graph.nodes if node in ending_at]


def _adds_a_like_tensor(node: Node, value: Value) -> bool:
    """Whether a node after the anchor is unary, or a sum of exactly two tensors of one shape."""
    binary = node.op.type_name in ("Sum", "Add")
    return len(node.inputs) == 1 + binary and all(other.spec == value.spec for other in node.inputs)


def concat_pieces(groups: Sequence[Group], kernels: Mapping[Node, Kernel]) -> dict[Value, Node]:
    """For each value that could be written straight into a Concat's output, that Concat."""
    pieces: dict[Value, Node] = {}
    for node in (group.anchor for group in groups):
        if node in kernels and node.op.type_name == "Concat" and not node.op.arguments().get("add_axis"):
            pieces |= {value: node for value in node.inputs if value not in pieces}
    return pieces
