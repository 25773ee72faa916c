"""A net in single-assignment form: each write of a blob name is a new value."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from recaffe.operators import Array, Operator, Spec
from recaffe.operators.backend.device import Device
from recaffe.operators.signature import InputTypeError
from recaffe.operators.spec import DType
from recaffe.proto import DeviceOption, OperatorDef, OperatorError, RecaffeError
from recaffe.runtime.graph.constants import Constant, Derived, array_of, output_of, sources
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.tensor import Tensor

# A longer chain of operators on weights is left to run, which also bounds the recursion here.
_FOLDING_DEPTH = 8
# For the wrong types that people feed most, by how the fault ends.
_HINTS = {
    "got strings": "; if that is a file's name, read the file and feed its array",
    "got uint8": "; convert it with astype(np.float32), and scale it as the model expects",
}


@dataclass(frozen=True, eq=False)
class Origin:
    """The OperatorDef that a node came from, and how it is to run."""

    net: str
    index: int
    type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    device: DeviceOption
    gpu: Device | None = None  # where its outputs live, and where it runs if it can
    engine: str | None = None
    rng: np.random.RandomState | None = None
    definition: OperatorDef | None = None  # kept only by those who will write the net out again
    parent: "Origin | None" = None  # the operator whose body it is in
    role: str = ""  # which of that one's arguments the body is

    @property
    def layer(self) -> str:
        """What reports call it."""
        return self.name or next(iter(self.outputs), "")

    @property
    def within(self) -> str:
        """The operator and the argument that hold it, such as "#1 step_net"."""
        return f"{self.parent.label} {self.role}" if self.parent else ""

    @property
    def label(self) -> str:
        return f"{self.within} #{self.index}".lstrip()

    def __str__(self) -> str:
        blobs = f"{_listed(self.inputs)} -> {_listed(self.outputs)}".strip()
        layer = f" of layer {self.name!r}" if self.name else ""
        return f"net {self.net!r}, operator #{self.index} {self.type} ({blobs}){layer}"

    def fail(self, cause: Exception) -> NoReturn:
        """Raise the same fault, saying where it happened."""
        if not isinstance(cause, RecaffeError):
            raise OperatorError(f"{self}: {type(cause).__name__}: {cause}") from cause
        if isinstance(cause, InputTypeError) and cause.position < len(self.inputs):
            hint = next((hint for ending, hint in _HINTS.items() if str(cause).endswith(ending)), "")
            fault = f"blob {self.inputs[cause.position]!r} has the wrong type: {cause}{hint}"
            raise OperatorError(f"{self}: {fault}") from None
        raise type(cause)(f"{self}: {cause}") from None

    @contextmanager
    def error_context(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            self.fail(cause)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


@dataclass(eq=False, repr=False)
class Value:
    name: str
    producer: "Node | None" = None
    uses: dict["Node", None] = field(default_factory=dict)  # an ordered set
    spec: Spec | None = None
    dtype: DType | None = None  # for a value whose type is known but not its shape
    constant: Constant | None = None
    is_result: bool = False
    is_bound: bool = False  # a sub-net or a file refers to it by name

    @property
    def element_type(self) -> DType | None:
        return self.spec.dtype if self.spec else self.dtype

    @property
    def is_needed(self) -> bool:
        return self.is_result or bool(self.uses)

    @property
    def sole_reader(self) -> "Node | None":
        """The node that reads it, if nothing else can tell whether it exists."""
        if self.is_result or self.is_bound or len(self.uses) != 1:
            return None
        (node,) = self.uses
        return node if node.inputs.count(self) == 1 else None

    def __repr__(self) -> str:
        return f"Value({self.name!r})"


def specs(values: Sequence[Value]) -> list[Spec]:
    known = [value.spec for value in values if value.spec is not None]
    assert len(known) == len(values)
    return known


@dataclass(eq=False, repr=False)
class Node:
    op: Operator
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    bodies: dict[str, "Graph"] = field(default_factory=dict)  # sub-nets, by argument name
    absorbed: list[Origin] = field(default_factory=list)  # operators whose work it has taken over
    inferred: tuple[Spec, ...] = ()  # for all that the operator gives, whether the net names it or not
    is_edited: bool = False  # it was not parsed from its origin's OperatorDef
    is_helper: bool = False  # the compiler added it for the sake of its origin
    part: int = 0  # which part of the batch it computes, where that has been split
    is_removed: bool = False
    original_op: Operator = field(init=False)  # to tell whether a pass has replaced `op`

    def __post_init__(self) -> None:
        self.original_op = self.op

    @property
    def is_pure(self) -> bool:
        """Whether its outputs follow from its inputs, and computing them is all that it does."""
        inner = (node for body in self.bodies.values() for node in body.nodes)
        return not (self.op.random or self.op.has_effects) and all(node.is_pure for node in inner)

    def runs_with(self, other: "Node") -> bool:
        """Whether the two may be merged: they share a device, and neither is pinned to the reference."""
        a, b = self.origin, other.origin
        same_device = (a.device.device_type, a.device.device_id) == (b.device.device_type, b.device.device_id)
        return same_device and a.gpu is b.gpu and REFERENCE not in (a.engine, b.engine)

    def __repr__(self) -> str:
        return f"{self.op.type_name}({[v.name for v in self.inputs]} -> {[v.name for v in self.outputs]})"


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run."""

    name: str
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # The last value of each blob that the net writes, as it was built. Passes do not keep this up.
    written: dict[str, Value] = field(default_factory=dict)
    # Names that two fixed values share. Writing one of those any earlier could destroy the other.
    contested: frozenset[str] = frozenset()
    # The tensors whose values have gone into its shapes, arguments or packed weights.
    assumed: set[Tensor] = field(default_factory=set)
    # For a sub-net with blobs of its own, the enclosing net's names for the others.
    bindings: dict[str, str] | None = None
    removed: list[Node] = field(default_factory=list)
    # Values that follow from shapes, but that could be worked out only by pinning sizes.
    withheld: dict[Value, None] = field(default_factory=dict)

    def shared(self, names: Iterable[str]) -> dict[str, str]:
        """Those of a sub-net's `names` that the enclosing net sees, each with the name that it has there."""
        if self.bindings is None:
            return {name: name for name in names}
        return {name: self.bindings[name] for name in names if name in self.bindings}

    def dissolve(self) -> None:
        """Break its cycles, so that the weights which it refers to are freed as soon as it is dropped."""
        for node in (*self.nodes, *self.removed):
            for body in node.bodies.values():
                body.dissolve()
            for value in (*node.inputs, *node.outputs):
                value.producer, value.uses = None, {}

    def set_results(self, values: Iterable[Value]) -> None:
        self.results = list(dict.fromkeys(values))
        for value in self.results:
            value.is_result = True

    def add(self, op: Operator, inputs: Sequence[Value], outputs: Sequence[Value], origin: Origin) -> Node:
        """Append a node. During `sweep`, that puts it just before the node in hand."""
        node = Node(op, [], list(outputs), origin, is_edited=True)
        self.set_inputs(node, inputs)
        for value in outputs:
            value.producer = node
        self.nodes.append(node)
        return node

    def remove(self, node: Node, heir: Node | None = None) -> None:
        """Take a node out. `heir` is the node that now does its work."""
        self.set_inputs(node, [])
        node.is_removed = True
        self.removed.append(node)
        if heir is not None:
            heir.absorbed += [node.origin, *node.absorbed]

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        for value in node.inputs:
            value.uses.pop(node, None)
        node.inputs = list(inputs)
        for value in inputs:
            value.uses[node] = None

    def replace_uses(self, old: Value, new: Value) -> None:
        for node in list(old.uses):
            self.set_inputs(node, [new if value is old else value for value in node.inputs])

    def take_over(self, old: Value, new: Value) -> None:
        """Have the producer of `old` write `new` in its place."""
        assert old.producer is not None
        old.producer.outputs[old.producer.outputs.index(old)] = new
        new.producer = old.producer

    def can_write_early(self, value: Value) -> bool:
        return value.name not in self.contested or not (value.is_result or value.is_bound)

    def sweep(self, rule: Callable[["Graph", Node], bool]) -> int:
        """Offer each node to `rule`, in order, and count the times that it fired."""
        waiting, self.nodes, fired = self.nodes, [], 0
        for node in waiting:
            fired += not node.is_removed and rule(self, node)
            self.nodes.append(node)
        self.nodes = [node for node in self.nodes if not node.is_removed]
        return fired

    def constant(self, value: Value, depth: int = _FOLDING_DEPTH) -> Constant | None:
        """What a value is if it follows from weights by cheap steps.

        Its producer is then no longer needed.
        """
        node = value.producer
        if (
            value.constant is None
            and node
            and node.op.foldable
            and node.is_pure
            and depth
            and not value.is_result
        ):
            inputs = [self.constant(x, depth - 1) for x in node.inputs]
            if None not in inputs:
                value.constant = Derived(output_of, (node.op, node.outputs.index(value), *inputs))
        return value.constant

    def read(self, constant: Constant) -> Array:
        """A constant's values, for a decision that holds only while they do."""
        self.assumed.update(sources(constant))
        return array_of(constant)

    def spec_of(self, value: Value) -> Spec | None:
        """A value's spec. That of a constant is known even if shapes were not inferred."""
        if value.spec is None and value.constant is not None:
            value.spec = Spec.of(array_of(value.constant)).like()
        return value.spec

    def copy(self, inputs: Sequence[Value], nodes: Iterable[Node], results: Sequence[Value]) -> "Graph":
        """A new graph made of some of these nodes. Its values match `inputs` and `results` by position."""
        twin = {value: Value(value.name) for value in inputs}
        graph = Graph(self.name, list(twin.values()))
        for node in nodes:
            outputs = [Value(value.name) for value in node.outputs]
            graph.add(
                node.op, [twin[value] for value in node.inputs], outputs, node.origin
            ).bodies = node.bodies
            twin |= {old: new for old, new in zip(node.outputs, outputs) if old not in twin}
        graph.set_results(twin[value] for value in results)
        return graph

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that reach one as the first input of every operator on the way: data, not
        weights.
        """
        flowing = set(values)
        for node in reversed(self.nodes):
            if node.inputs and not flowing.isdisjoint(node.outputs):
                flowing.add(node.inputs[0])
        return flowing

    def verify(self) -> None:
        """Check that a pass has left the graph whole."""
        defined = set(self.inputs)
        for node in self.nodes:
            for value in node.inputs:
                assert value in defined or value.constant is not None, (
                    f"{node} reads {value} before it is written"
                )
                assert node in value.uses, f"{value} does not list {node} as a use"
            assert all(value.producer is node for value in node.outputs), f"{node} does not own its outputs"
            defined.update(node.outputs)
        assert defined.issuperset(self.results), "a result is no longer computed"
