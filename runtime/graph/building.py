"""Building graphs with loops in them, and the operators that stand for such graphs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

from recaffe.operators import Array, Emitter, NeedsData, Operator, Spec
from recaffe.operators.base import Rng, SelfChecking
from recaffe.operators.math.binary import Sum
from recaffe.operators.sequence.seeding import Seeded
from recaffe.operators.tensor.shapes import Concat, ExpandDims, ResizeLike, ZerosLike
from recaffe.operators.tensor.slicing import Slice
from recaffe.proto import DeviceOption, NetDef, OperatorError
from recaffe.runtime.graph.host import ControlFlow, HostOperator
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Origin, Value, specs
from recaffe.runtime.graph.scan import Hosted, Role, Scan, evaluate
from recaffe.runtime.graph.tensor import Tensor


class Builder(Emitter):
    """Adds nodes to a graph on behalf of `origin`, and infers as much of their shapes as it can."""

    def __init__(self, graph: Graph, origin: Origin) -> None:
        self.graph, self.origin = graph, origin

    def emit(self, op: Operator, *inputs: Value, outputs: int = 1) -> Sequence[Value]:
        return self.add(op, inputs, [""] * outputs, self.origin)

    def copy(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """Do what a node of another graph does."""
        op = Hosted(node=node) if isinstance(node.op, HostOperator | ControlFlow) else node.op
        return self.add(op, inputs, [value.name for value in node.outputs], node.origin)

    def add(
        self, op: Operator, inputs: Sequence[Value], names: Sequence[str], origin: Origin
    ) -> Sequence[Value]:
        if isinstance(op, Composite):
            with origin.error_context():
                return op.expand(self, inputs)[: len(names)]
        node = self.graph.add(op, inputs, list(map(Value, names)), origin)
        infer_node(self.graph, node)
        node.bodies = {"body": op.body} if isinstance(op, Scan) else {}
        return node.outputs

    def shaped(self, x: Value, like: Value, find: Callable[[Value], Value] | None = None) -> Value:
        """x in the shape of `like`. If that belongs to another graph, `find` gives it in this one."""
        if x.spec and like.spec and x.spec.shape == like.spec.shape:
            return x
        return self(ResizeLike(), x, find(like) if find else like)  # type: ignore[no-any-return]

    def summed(self, terms: Sequence[Value]) -> Value:
        return terms[0] if len(terms) == 1 else self(Sum(), *terms)

    def rows(self, x: Value, start: int, end: int = -1) -> Value:
        """As for Slice, -1 is the end."""
        return self(Slice(starts=(start,), ends=(end,)), x)  # type: ignore[no-any-return]

    def joined(self, *parts: Value) -> Value:
        return self(Concat(axis=0), *parts)  # type: ignore[no-any-return]


class Loop(Builder):
    """Builds the body of a Scan. Declare its inputs and add its nodes, `close` it, and then ask for outputs.

    A node that would give the same in every step is put before the loop.
    """

    def __init__(
        self, outer: Builder, name: str, steps: Value | None, reverse: bool = False, seed: Value | None = None
    ) -> None:
        super().__init__(Graph(name, assumed=outer.graph.assumed), outer.origin)
        self.outer, self.steps, self._seed = outer, steps, seed
        self._scan = Scan(body=self.graph, reverse=reverse)
        self.sources: dict[Value, tuple[Role, Value]] = {}  # of the body's inputs
        self._known: dict[tuple[Role, Value], Value] = {}  # inputs by their sources, and outputs
        self._node: Node
        if steps is not None:
            self.step = self.slice(steps)

    def state(self, initial: Value, name: str = "") -> Value:
        return self._input(Role.STATE, initial, name, initial.spec and initial.spec.like())

    def slice(self, sequence: Value) -> Value:
        if (Role.SLICE, sequence) not in self._known:
            self._input(Role.SLICE, sequence, sequence.name, sequence.spec and sequence.spec.without([0]))
        return self._known[Role.SLICE, sequence]

    def shared(self, value: Value) -> Value:
        if (Role.SHARED, value) not in self._known:
            inner = self._input(Role.SHARED, value, value.name, self.outer.graph.spec_of(value))
            if inner.spec and inner.spec.dtype.kind != "f":  # a shape rule may read it
                inner.constant = self.outer.graph.constant(value)
        return self._known[Role.SHARED, value]

    def _input(self, role: Role, source: Value, name: str, spec: Spec | None) -> Value:
        value = self._known[role, source] = Value(name, spec=spec)
        self.graph.inputs.append(value)
        self._scan.reads.append(role)
        self.sources[value] = role, source
        return value

    def outside(self, value: Value) -> Value | None:
        """The enclosing graph's value, for one that all steps share."""
        role, source = self.sources.get(value, (None, None))
        return source if role is Role.SHARED else None

    def add(
        self, op: Operator, inputs: Sequence[Value], names: Sequence[str], origin: Origin
    ) -> Sequence[Value]:
        if op.random and self._seed:
            op, inputs = Seeded(op=op, stream=origin.index), [self.shared(self._seed), self.step, *inputs]
        sources = [source for source in map(self.outside, inputs) if source]
        if len(sources) < len(inputs) or op.random or op.has_effects or isinstance(op, Composite | Scan):
            return super().add(op, inputs, names, origin)
        return list(map(self.shared, self.outer.add(op, sources, names, origin)))

    def carry(self, state: Value, following: Value) -> None:
        self._scan.following[state] = following

    def add_up(self, term: Value, like: Value) -> Value:
        """A state that sums `term` over the steps. `like` is a value outside that has its shape."""
        total = self.state(self.outer(ZerosLike(), like))
        self.carry(total, self.summed([total, self.shaped(term, total)]))
        return total

    def close(self, condition: Value | None = None, is_entered: bool = False) -> None:
        self._scan = self._scan.replace(condition=condition, is_entered=is_entered)
        inputs = [source for _, source in self.sources.values()]
        self._node = self.outer.graph.add(self._scan, inputs, [], self.origin)
        self._node.bodies = {"body": self.graph}

    def last(self, value: Value) -> Value:
        return self.outside(value) or self._output(Role.LAST, value)

    def stack(self, value: Value) -> Value:
        role, source = self.sources.get(value, (None, value))
        if role is Role.SLICE:
            return source
        if role is Role.STATE and (Role.STACK, value) not in self._known:
            self._known[Role.STACK, value] = self._shifted(
                source, self._output(Role.STACK, self._scan.following[value])
            )
        return self._output(Role.STACK, value)

    def _shifted(self, initial: Value, later: Value) -> Value:
        """A state as each step finds it, from the state as each leaves it."""
        g, first = self.outer, self.outer(ExpandDims(dims=(0,)), initial)
        return (
            g.rows(g.joined(later, first), 1) if self._scan.reverse else g.rows(g.joined(first, later), 0, -2)
        )

    def _output(self, role: Role, value: Value) -> Value:
        if (role, value) not in self._known:
            node, output = self._node, Value(value.name, self._node)
            self._scan.writes.append((role, value))
            node.outputs.append(output)
            self._known[role, value] = output
            try:
                output.spec = self._scan.infer(*specs(node.inputs[:1]))[-1] if node.inputs[0].spec else None
            except NeedsData:
                output.spec = None
        return self._known[role, value]


@dataclass(frozen=True, eq=False)
class _Unnamed(Origin):
    """For the nodes of an operator that is being run or inferred whole, as its caller names it."""

    def fail(self, cause: Exception) -> NoReturn:
        raise OperatorError(str(cause)) if isinstance(cause, OperatorError) else cause from None


_UNNAMED = _Unnamed("", 0, "", "", (), (), DeviceOption())


class Composite(SelfChecking):
    """An operator that is defined by a graph with loops. The compiler puts that in its place."""

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        """Add the nodes that give its outputs. The inputs' shapes may be unknown."""
        raise NotImplementedError

    def regular_specs(self, inputs: Sequence[Spec]) -> list[Spec] | None:
        """The outputs' specs, if those follow from the inputs'."""
        graph = Graph("", [Value("", spec=spec) for spec in inputs])
        for value, spec in zip(graph.inputs, inputs):
            value.constant = None if spec.data is None or spec.is_symbolic else Tensor(spec.data)
        try:
            outputs = self.expand(Builder(graph, _UNNAMED), graph.inputs)
            return [spec.like() for spec in specs(outputs)] if is_inferred(graph.nodes) else None
        finally:
            graph.dissolve()

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if (found := self.regular_specs(inputs)) is not None:
            return tuple(found)
        return tuple(map(Spec.of, self(*(spec.array() for spec in inputs))))

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        graph = Graph("", [Value("") for _ in inputs])
        outputs, known = self.expand(Builder(graph, _UNNAMED), graph.inputs), dict(zip(graph.inputs, inputs))
        evaluate(graph.nodes, known)
        graph.dissolve()
        return tuple(known[value] for value in outputs)


def is_inferred(nodes: Sequence[Node]) -> bool:
    return all(value.spec for node in nodes for value in node.outputs)


class Nested(Composite):
    """One whose arguments hold nets. Those have blobs of their own, but can read the enclosing net's."""

    # The parser sets these.
    origin: ClassVar[Origin]
    bodies: ClassVar[Mapping[str, Graph]]
    captured: ClassVar[Sequence[str]]  # blobs that it reads but does not list, which follow its inputs

    def nets(self) -> dict[str, NetDef]:
        """Those that it runs."""
        return {name: value for name, value in vars(self).items() if isinstance(value, NetDef)}

    def outer_names(self) -> list[str]:
        """Check the bodies, and give the blobs of the enclosing net that they read."""
        raise NotImplementedError

    def listed_names(self) -> Sequence[str]:
        """The bodies' names for its inputs."""
        return self.origin.inputs

    def bound(self, origin: Origin, bodies: Mapping[str, Graph]) -> Self:
        op: Any = copy.copy(self)
        vars(op).update(origin=origin, bodies=bodies)
        names = dict.fromkeys(op.outer_names())
        vars(op).update(captured=[name for name in names if name not in op.listed_names()])
        for body in bodies.values():
            body.bindings = {x.name: x.name for x in body.inputs if x.name in names}
        return op  # type: ignore[no-any-return]

    def by_name(self, inputs: Sequence[Value]) -> dict[str, Value]:
        return dict(zip([*self.listed_names(), *self.captured], inputs))


class Blobs(dict[str, Value]):
    """The values of a body's blobs while it is being copied. `find` gives one that it has not written."""

    def __init__(self, find: Callable[[str], Value]) -> None:
        self._find = find

    def __missing__(self, name: str) -> Value:
        value = self[name] = self._find(name)
        return value

    def run(self, nodes: Sequence[Node], copy: Callable[[Node, list[Value]], Sequence[Value]]) -> None:
        for node in nodes:
            outputs = copy(node, [self[value.name] for value in node.inputs])
            self.update(zip((value.name for value in node.outputs), outputs))
