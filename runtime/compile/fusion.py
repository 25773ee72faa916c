"""Choosing which neighbouring operators each tuned kernel takes in.

Element-wise operators first join into chains. A layer then takes the chain that follows it as its epilogue,
or the one in front as its prologue, and each chain that is left becomes one loop.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from recaffe.operators.backend.kernel import KernelDef
from recaffe.operators.spec import FLOAT32
from recaffe.runtime.graph.ir import Graph, Node, Value, specs

_MOST_OPERANDS = 40  # of a chain's operators together, which bounds the time to compile it


@dataclass(eq=False)
class Group:
    """Nodes that run as one step. The values between them are never stored."""

    anchor: Node
    prologue: list[Node] = field(default_factory=list)
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    epilogue: list[Node] = field(default_factory=list)
    producer: "Group | None" = None  # a whole layer in front, which is computed piece by piece as it is read
    is_chain: bool = False  # its nodes are all element-wise, and its anchor is the last

    @property
    def nodes(self) -> list[Node]:
        earlier = self.producer.nodes if self.producer else ()
        return [*earlier, *self.prologue, *self.before, self.anchor, *self.after, *self.epilogue]

    @property
    def leader(self) -> Node:
        """The node that reports charge the step to."""
        return self.producer.leader if self.producer else self.nodes[0] if self.is_chain else self.anchor

    @property
    def source(self) -> Value:
        """What the anchor's kernel takes for its first input."""
        return (self.before or [self.anchor])[0].inputs[0]

    @property
    def inputs(self) -> list[Value]:
        inner = {node.outputs[0] for node in self.nodes[:-1]}
        return [value for node in self.nodes for value in node.inputs if value not in inner]

    @property
    def outputs(self) -> list[Value]:
        return [*self.nodes[-1].outputs[:1], *self.anchor.outputs[1:]]


def fuse(
    graph: Graph, kernels: Mapping[Node, KernelDef], fusible: Mapping[Node, Container[int]]
) -> list[Group]:
    """Groups that cover the graph, in an order in which they can run.

    `fusible` has the element-wise nodes, each with the inputs that need not be stored.
    """
    fuser = _Fuser(graph, kernels, fusible)
    # Layers choose before lone operators do. Of two that feed one Sum, the later gets it.
    anchors = [node for node in reversed(list(kernels)) if node not in fusible]
    layers = [node for node in anchors if kernels[node].epilogue or len(kernels[node].after) > 1]
    others = [node for node in anchors if len(kernels[node].after) == 1]
    for nodes, extend in (
        (layers, fuser.extend_after),
        (anchors, fuser.extend_before),
        (others, fuser.extend_after),
    ):
        for node in nodes:
            if node in fuser.groups:
                extend(fuser.groups[node])
    ending_at = {group.nodes[-1]: group for group in fuser.groups.values()}
    for node in graph.nodes:
        group = ending_at.get(node)
        if group and group.anchor in kernels and (producer := _producer(group, ending_at, kernels)):
            group.producer = ending_at.pop(producer.nodes[-1])
    return [ending_at[node] for node in graph.nodes if node in ending_at]


class _Fuser:
    def __init__(
        self, graph: Graph, kernels: Mapping[Node, KernelDef], fusible: Mapping[Node, Container[int]]
    ) -> None:
        self._kernels, self._fusible = kernels, fusible
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._chains: dict[Node, Group] = {}
        self.groups: dict[Node, Group] = {}  # by anchor
        for node in reversed(graph.nodes):
            chain = self._reading_chain(node) if fusible.get(node) and len(node.outputs) == 1 else None
            if chain and sum(len(each.inputs) for each in (node, *chain.nodes)) <= _MOST_OPERANDS:
                chain.prologue.insert(0, node)
            else:
                chain = self.groups[node] = Group(node, is_chain=node in fusible)
            if node in fusible:
                self._chains[node] = chain

    def _goes_with(self, node: Node, other: Node) -> bool:
        return node.runs_with(other) and self._kernels[node].engine is self._kernels[other].engine

    def _reading_chain(self, node: Node) -> Group | None:
        """The one chain that reads its first output, if nothing else can tell whether that exists."""
        value = node.outputs[0]
        chains = {self._chains.get(reader) for reader in value.uses}
        if value.is_result or value.is_bound or len(chains) != 1 or (chain := chains.pop()) is None:
            return None
        for reader in value.uses:
            places = (k for k, x in enumerate(reader.inputs) if x is value)
            if len(reader.inputs) > _MOST_OPERANDS or any(k not in self._fusible[reader] for k in places):
                return None
        return chain if self._goes_with(node, chain.anchor) else None

    def _take_chain(self, chain: Group | None, anchor: Node) -> list[Node]:
        """Its nodes, if it is still free and gives one tensor of floats."""
        if chain is None or chain.anchor not in self.groups or not self._fusible[chain.anchor]:
            return []
        is_short = sum(len(node.inputs) for node in chain.nodes) <= _MOST_OPERANDS
        gives_floats = [y.dtype for y in specs(chain.outputs)] == [FLOAT32]
        suits = is_short and gives_floats and self._goes_with(anchor, chain.anchor)
        return self.groups.pop(chain.anchor).nodes if suits else []

    def _take(self, node: Node | None, anchor: Node, names: str) -> bool:
        if node is None or node not in self._kernels or node.op.type_name not in names.split("|"):
            return False
        if len(node.outputs) > 1 or not self._goes_with(node, anchor):
            return False
        if node in self.groups:
            return len(self.groups[node].nodes) == 1 and bool(self.groups.pop(node))
        return self._take_from_chain(node)

    def _take_from_chain(self, node: Node) -> bool:
        """Leave a chain to start after one of its first nodes."""
        chain = self._chains.get(node)
        if (
            chain is None
            or chain.anchor not in self.groups
            or any(x.producer in chain.prologue for x in node.inputs)
        ):
            return False
        chain.prologue.remove(node)
        del self._chains[node]
        return True

    def extend_after(self, group: Group) -> None:
        anchor, kernel = group.anchor, self._kernels[group.anchor]

        def is_in_time(last: Node) -> bool:
            """The group runs in the place of its last node, which must not hold up a side output's reader."""
            waiting = (node for value in anchor.outputs[1:] for node in value.uses)
            return all(self._position[last] < self._position[node] for node in waiting)

        if kernel.epilogue and (chain := self._reading_chain(anchor)) and is_in_time(chain.anchor):
            group.epilogue = self._take_chain(chain, anchor)
        for names in kernel.after:
            reader = group.outputs[0].sole_reader
            if (
                reader
                and is_in_time(reader)
                and _adds_a_like_tensor(reader)
                and self._take(reader, anchor, names)
            ):
                group.after.append(reader)

    def extend_before(self, group: Group) -> None:
        anchor, kernel = group.anchor, self._kernels[group.anchor]
        for names in reversed(kernel.before):
            node = group.source.producer if group.source.sole_reader else None
            suits = node and node.op.type_name in names.split("|")
            if node and suits and kernel.accepts(anchor.op, node.op, len(node.inputs) - 1):
                group.before[:0] = [node] * self._take(node, anchor, names)
        if kernel.prologue and group.source.sole_reader and group.source.producer:
            group.prologue = self._take_chain(self._chains.get(group.source.producer), anchor)


def _producer(
    group: Group, ending_at: Mapping[Node, Group], kernels: Mapping[Node, KernelDef]
) -> Group | None:
    reader, kernel = group.anchor, kernels[group.anchor]
    if kernel.fuses_producer is None or group.before or group.prologue or not group.source.sole_reader:
        return None
    producer = ending_at.get(group.source.producer) if group.source.producer else None
    if producer is None or producer.anchor not in kernels or any(len(n.inputs) > 1 for n in producer.after):
        return None
    if producer.producer and producer.producer.producer:  # attention, which has three, is the longest
        return None
    node = producer.anchor
    suits = node.runs_with(reader) and kernels[node].engine is kernel.engine
    fits = suits and kernel.fuses_producer(reader.op, specs(reader.inputs), node.op, specs(node.inputs))
    return producer if fits else None


def _adds_a_like_tensor(node: Node) -> bool:
    """Whether a node after the anchor is unary, or a sum of exactly two tensors of one shape."""
    from recaffe.operators.mobile.int8 import Weighted  # which would bring in most families at start-up

    if isinstance(node.op, Weighted):  # each of its terms has its own scale
        return bool(specs(node.inputs)[0].shape == specs(node.inputs)[1].shape)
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
            and specs(node.outputs)[0].dtype == FLOAT32  # kernels take indices and lengths to be dense
        ):
            pieces |= {value: node for value in node.inputs if value not in pieces}
    return pieces
