"""Choosing which neighbouring operators each tuned kernel takes in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recaffe.operators.backend.kernel import KernelDef
from recaffe.operators.mobile.int8 import Weighted
from recaffe.runtime.graph.ir import Graph, Node, Value, specs


@dataclass(eq=False)
class Group:
    """Nodes that run as one step. The values between them are never stored."""

    anchor: Node
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    producer: "Group | None" = None  # a whole layer in front, which is computed piece by piece as it is read

    @property
    def nodes(self) -> list[Node]:
        return [
            *(self.producer.nodes if self.producer else ()),
            *self.before,
            self.anchor,
            *self.after,
        ]

    @property
    def leader(self) -> Node:
        """The node that reports charge the step to."""
        return (self.producer or self).anchor

    @property
    def inputs(self) -> list[Value]:
        inner = {node.outputs[0] for node in self.nodes[:-1]}
        return [value for node in self.nodes for value in node.inputs if value not in inner]

    @property
    def outputs(self) -> list[Value]:
        return [*self.nodes[-1].outputs[:1], *self.anchor.outputs[1:]]


def fuse(graph: Graph, kernels: Mapping[Node, KernelDef]) -> list[Group]:
    """Groups that cover the graph, in an order in which they can run."""
    groups = {node: Group(node) for node in graph.nodes}
    position = {node: index for index, node in enumerate(graph.nodes)}

    def take(node: Node | None, anchor: Node, names: str) -> bool:
        if node not in kernels or node not in groups or node.op.type_name not in names.split("|"):
            return False
        free = (
            node.runs_with(anchor)
            and kernels[node].engine is kernels[anchor].engine
            and len(groups[node].nodes) == len(node.outputs) == 1
        )
        return free and bool(groups.pop(node))

    def extend_after(group: Group) -> None:
        # The group runs in the place of its last node, which must not hold up a reader of a side output.
        waiting = [position[node] for value in group.anchor.outputs[1:] for node in value.uses]
        for names in kernels[group.anchor].after:
            reader = group.outputs[0].sole_reader
            in_time = reader and all(position[reader] < each for each in waiting)
            if reader and in_time and _adds_a_like_tensor(reader) and take(reader, group.anchor, names):
                group.after.append(reader)

    def extend_before(group: Group) -> None:
        kernel = kernels[group.anchor]
        for names in reversed(kernel.before):
            value = group.nodes[0].inputs[0]
            node = value.producer if value.sole_reader else None
            suits = node and kernel.accepts(group.anchor.op, node.op, len(node.inputs) - 1)
            if node and suits and take(node, group.anchor, names):
                group.before.insert(0, node)

    # Layers choose before element-wise operators do. Of two that feed one Sum, the later gets it.
    anchors = list(kernels)[::-1]
    layers = [node for node in anchors if len(kernels[node].after) > 1]
    others = [node for node in anchors if len(kernels[node].after) == 1]
    for nodes, extend in ((layers, extend_after), (anchors, extend_before), (others, extend_after)):
        for node in nodes:
            if node in groups:
                extend(groups[node])
    ending_at = {group.nodes[-1]: group for group in groups.values()}
    for group in list(ending_at.values()):
        if group.anchor in kernels and (producer := _producer(group, ending_at, kernels)):
            group.producer = ending_at.pop(producer.nodes[-1])
    return [ending_at[node] for node in graph.nodes if node in ending_at]


def _producer(
    group: Group, ending_at: Mapping[Node, Group], kernels: Mapping[Node, KernelDef]
) -> Group | None:
    reader, kernel = group.anchor, kernels[group.anchor]
    if kernel.fuses_producer is None or group.before or not reader.inputs[0].sole_reader:
        return None
    producer = ending_at.get(reader.inputs[0].producer) if reader.inputs[0].producer else None
    if (
        producer is None
        or producer.producer
        or producer.anchor not in kernels
        or any(len(n.inputs) > 1 for n in producer.after)
    ):
        return None
    node = producer.anchor
    suits = node.runs_with(reader) and kernels[node].engine is kernel.engine
    return (
        producer
        if suits and kernel.fuses_producer(reader.op, specs(reader.inputs), node.op, specs(node.inputs))
        else None
    )


def _adds_a_like_tensor(node: Node) -> bool:
    """Whether a node after the anchor is unary, or a sum of exactly two tensors of one shape."""
    if isinstance(node.op, Weighted):  # its terms have one shape, but each its own scale
        return True
    binary = node.op.type_name in ("Sum", "Add")
    return len(node.inputs) == 1 + binary and all(x.spec == node.inputs[0].spec for x in node.inputs)


def concat_pieces(groups: Sequence[Group], kernels: Mapping[Node, KernelDef]) -> dict[Value, Node]:
    """For each value that could be written straight into a Concat's output, that Concat."""
    pieces: dict[Value, Node] = {}
    for node in (group.anchor for group in groups):
        if (
            node in kernels
            and not node.origin.gpu
            and node.op.type_name == "Concat"
            and not node.op.arguments().get("add_axis")
        ):
            pieces |= {value: node for value in node.inputs if value not in pieces}
    return pieces
