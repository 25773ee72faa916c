"""Taking a graph's operators through their export rules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from recaffe.operators import NeedsData, require
from recaffe.operators.tensor.fills import Fill
from recaffe.proto import RecaffeError
from recaffe.runtime.graph.building import Builder, Composite
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.passes import remove_dead_operators
from recaffe.runtime.graph.passes.decomposition import decompose
from recaffe.runtime.onnx.obstacles import Obstacles
from recaffe.runtime.onnx.probes import DISTINCT, FIRST_VARIATION, ROUND, Axis, Probes
from recaffe.runtime.onnx.rules import registering
from recaffe.runtime.onnx.steps import Body, Dims, End, Step, inferred, outline
from recaffe.runtime.onnx.writer import RULES, Writer, constant

# The rule for an operator with sub-nets takes the translator and the node, and binds the node's outputs.
FLOW_RULES: dict[str, Callable[["Translator", Node], None]] = {}
flow_rule = registering(FLOW_RULES)


def has_rule(node: Node) -> bool:
    return node.op.type_name in RULES or node.op.type_name in FLOW_RULES or isinstance(node.op, Composite)


def prepare(graph: Graph, results: Sequence[Value]) -> None:
    """Leave the operators that these values need, decomposed where they have no rule."""
    graph.set_results(results)
    graph.sweep(lambda graph, node: not has_rule(node) and decompose(graph, node))
    remove_dead_operators(graph)
    for node in graph.nodes:  # a sub-net may have been translated before, with other inputs
        for value in node.outputs:
            value.constant = None


class Translator:
    def __init__(self, variations: int) -> None:
        self.g, self.obstacles = Writer(), Obstacles()
        self.probes = Probes(variations, self.g.sizes)
        self.unserved: set[int] = set()  # the variations for which some rule would write other nodes
        self.scope: Mapping[str, Value] = {}  # the blobs that the sub-net in hand started with
        self.highest_ranks: dict[Value, int] = {}  # of values whose rank depends on the branch taken

    def add_all(self, graph: Graph) -> None:
        for node in graph.nodes:
            for value in node.inputs:
                if value.constant is not None and value not in self.probes.specs:
                    self.probes.record_constant(value)
            self._add(node)

    def alias(self, value: Value, source: Value) -> None:
        """Make one value stand for another, as a sub-net's input does for a blob of the enclosing net."""
        self.g.bind(value, source)
        self.probes.copy(value, source)
        value.constant = source.constant
        if source in self.highest_ranks:
            self.highest_ranks[value] = self.highest_ranks[source]

    def _add(self, node: Node) -> None:
        kind, place = node.op.type_name, node.outputs[0].name if node.outputs else node.origin.name
        is_folded = bool(node.outputs) and all(y.constant is not None for y in node.outputs)
        if not is_folded and (kind in RULES or not has_rule(node)):
            self.probes.infer(node)
        if not self._bind_constants(node) and not node.op.has_effects:
            return
        for lacking in () if has_rule(node) else _lacking(node):
            self.obstacles.add(lacking, place)
        with self.obstacles.noted(node.origin.type, place):
            if kind in FLOW_RULES:
                FLOW_RULES[kind](self, node)
            elif isinstance(node.op, Composite):
                self._add_composite(node, node.op)
            elif kind in RULES:
                self._apply_rule(node)

    def _bind_constants(self, node: Node) -> list[Value]:
        """Give the outputs that are left to compute."""
        for value in node.outputs:
            if value.constant is not None:
                self.probes.record_constant(value)
                self.g.bind(value, constant(array_of(value.constant)))
        return [value for value in node.outputs if value.is_needed and value.constant is None]

    def _add_composite(self, node: Node, op: Composite) -> None:
        """A rule may know a layer of ONNX's for it. If not, it is the loops that define it."""
        if op.type_name in RULES:
            with suppress(RecaffeError, NeedsData):
                self._apply_rule(node)
                return
        graph = Graph("", [Value(x.name) for x in node.inputs])
        outputs = op.expand(Builder(graph, node.origin), graph.inputs)
        wanted = {y: inner for y, inner in zip(node.outputs, outputs) if y.is_needed}
        prepare(graph, list(wanted.values()))
        for inner, x in zip(graph.inputs, node.inputs):
            self.alias(inner, x)
        self.add_all(graph)
        for y, inner in wanted.items():
            self.alias(y, inner)

    def _apply_rule(self, node: Node) -> None:
        steps, results = self._written(node)
        self.g.steps += steps
        translated = dict(zip(node.outputs, results))
        wanted = [value for value in node.outputs if value.is_needed and value.constant is None]
        for value in wanted:
            translated[value] = translated.get(value) or self._fixed_side_output(value)
        unknown = {y: translated[y] for y in wanted if y not in self.probes.specs}
        if unknown:
            self._infer_in_onnx(node, steps, unknown)
        for value in wanted:
            self.g.bind(value, translated[value])

    def _written(self, node: Node) -> tuple[list[Step], Sequence[Value]]:
        """A rule may build in a size. Then it writes other nodes for a probe in which that differs."""
        values, self.g.outputs = [*node.inputs, *node.outputs], node.outputs
        versions: dict[tuple[int, ...], tuple[list[Step], Sequence[Value]]] = {}
        keys = {}
        for probe in (*(k for k in self.probes.taken() if k >= FIRST_VARIATION), DISTINCT, ROUND):
            keys[probe] = key = self.probes.select(values, probe)
            if key not in versions:
                with self.g.apart() as steps:
                    results = RULES[node.op.type_name](self.g, node.op, *node.inputs)
                versions[key] = steps, [results] if isinstance(results, Value) else results
        if len(versions) > 1:
            outlines = {key: outline(steps) for key, (steps, _) in versions.items()}
            differing = {probe for probe, key in keys.items() if outlines[key] != outlines[keys[ROUND]]}
            require(DISTINCT not in differing, "it needs a size that is free or depends on the data")
            self.unserved |= differing
        return versions[keys[ROUND]]

    def _fixed_side_output(self, value: Value) -> Value:
        """One such as Concat's sizes has no counterpart, but may be the same in every probe."""
        first, *others = self.probes.specs.get(value, [None])
        is_fixed = first and first.data is not None and all(other is first for other in others)
        require(is_fixed, f"ONNX has nothing like its output {value.name!r}")
        return constant(first and first.data)

    def _infer_in_onnx(self, node: Node, steps: list[Step], outputs: Mapping[Value, Value]) -> None:
        """Where a shape rule needs data, the export rule or else ONNX can tell the rank and some sizes."""
        given = {x: self.probes.axes(x) for x in node.inputs if x.constant is None}
        named = {f"size_{hash(axis)}": axis for axes in given.values() for axis in axes or ()}

        def dims(axes: list[Axis] | None) -> Dims | None:
            if axes is None:
                return None
            return [axis[0] if len(set(axis)) == 1 else f"size_{hash(axis)}" for axis in axes]

        inputs = {self.g.stand_in(x): (x.element_type, dims(axes)) for x, axes in given.items()}
        ends = [self.g.end(y) for y in outputs.values()]
        if any(end.dims is None for end in ends) and all(dtype is not None for dtype, _ in inputs.values()):
            with self.g.apart() as copies:
                results = [End(self.g("Identity", end.value)) for end in ends]
            found = inferred(Body([End(x, *known) for x, known in inputs.items()], steps + copies, results))
            ends = [new if own.dims is None else own for own, new in zip(ends, found)]
        for (value, y), (_, dtype, sizes) in zip(outputs.items(), ends):
            axes = [self.probes.fixed(n) if isinstance(n, int) else named.get(n or "") for n in sizes or ()]
            if dtype is None and value is node.outputs[0] and node.inputs:
                dtype = node.op.guess_type(node.inputs[0].element_type)
            self.probes.assume(value, dtype if y.dtype is None else y.dtype, None if sizes is None else axes)
            if y in self.highest_ranks:  # the rule passed an input on
                self.highest_ranks[value] = self.highest_ranks[y]


def _lacking(node: Node) -> Iterator[str]:
    """Its type if that has no rule, and the same for the operators of its sub-nets."""
    if not has_rule(node) and not (isinstance(node.op, Fill) and node.is_pure and not node.inputs):
        yield node.origin.type
    for body in node.bodies.values():
        for inner in body.nodes:
            yield from _lacking(inner)
