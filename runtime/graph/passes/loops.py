"""Putting Scans in the place of the operators that stand for them, and moving work out of those."""

import itertools
from collections.abc import Callable, Iterable

from recaffe.operators.math.matrix import FC
from recaffe.operators.sequence.stepping import InitialState, LSTMStep, Timesteps, Windows
from recaffe.operators.sequence.units import LSTMUnit
from recaffe.operators.tensor.shapes import Copy
from recaffe.runtime.graph.building import Builder, Composite, Loop, is_inferred
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.passes.cleanup import remove_dead_operators
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.scan import Role, Scan

# A product that would take more than this for all steps stays in its loop, so that memory does not grow.
_MOST_HOISTED_BYTES = 16 << 20


def expand_composite(graph: Graph, node: Node) -> bool:
    if not isinstance(node.op, Composite):
        return False
    start = len(graph.nodes)
    outputs = node.op.expand(Builder(graph, node.origin), node.inputs)
    if not is_inferred(graph.nodes[start:]):
        for added in graph.nodes[start:]:
            graph.remove(added)
        return False
    for new, old in zip(outputs, node.outputs):
        _hand_over(graph, node, new, old)
    graph.remove(node)
    return True


def _hand_over(graph: Graph, node: Node, new: Value, old: Value) -> None:
    graph.add(Copy(), [new], [old], node.origin).inferred = tuple(specs([old]))


def split_loops(graph: Graph, hoists: bool) -> None:
    """Drop what nothing needs of each loop. With `hoists`, do products for all steps at once.

    So each of several layers gets a loop, whose weights stay in the cache, and one large product before it.
    """
    for node in [node for node in reversed(graph.nodes) if isinstance(node.op, Scan)]:
        if not node.is_removed:
            at = graph.nodes.index(node)
            graph.nodes, later = graph.nodes[:at], graph.nodes[at + 1 :]
            _take_in_products(graph, node)
            _Splitter(graph, node).run(hoists and node.origin.engine != REFERENCE)
            graph.remove(node)
            graph.nodes += later
            remove_dead_operators(graph)


def _take_in_products(graph: Graph, node: Node) -> None:
    """Move an FC that gives a sequence into the loop, if its result for all steps is too large to hoist."""
    scan = node.op
    assert isinstance(scan, Scan)
    for k, sequence in enumerate(list(node.inputs)):
        view = sequence.producer
        layer = view.inputs[0].producer if view and isinstance(view.op, Windows) else None
        if not (view and layer and type(layer.op) is FC and layer.op.axis == 2 and layer.runs_with(node)):
            continue
        (x, *weights), (y,) = layer.inputs, layer.outputs
        measuring = [use for use in y.uses if isinstance(use.op, Timesteps | InitialState)]
        is_private = not y.is_result and {*y.uses} == {view, *measuring} and sequence.sole_reader
        if not is_private or any(use.inputs[0] is y for use in measuring if use.inputs[1:]):
            continue
        if specs([y])[0].nbytes > _MOST_HOISTED_BYTES:
            for use in measuring:
                graph.set_inputs(use, [x if value is y else value for value in use.inputs])
            rows = Builder(graph, node.origin)(view.op, x, view.inputs[1])
            inner = [
                Value(x.name, spec=specs([rows])[0].without([0])),
                *(Value(w.name, spec=w.spec) for w in weights),
            ]
            scan.body.add(layer.op, inner, [scan.body.inputs[k]], layer.origin)
            scan.body.nodes.insert(0, scan.body.nodes.pop())
            scan.body.inputs[k] = inner[0]
            scan.body.inputs += inner[1:]
            scan.reads.extend([Role.SHARED] * len(weights))
            graph.set_inputs(node, [*node.inputs[:k], rows, *node.inputs[k + 1 :], *weights])


def fuse_lstm_step(graph: Graph, node: Node) -> bool:
    """Join an LSTMUnit with the product that gives its gates, so that the threads meet once in each step."""
    total = node.inputs[2].producer if type(node.op) is LSTMUnit else None
    if total is None or total.op.type_name != "Sum" or list(node.inputs[2].uses) != [node]:
        return False
    for product, other in itertools.permutations(total.inputs, 2) if len(total.inputs) == 2 else ():
        layer = product.producer
        if layer and type(layer.op) is FC and product.sole_reader and node.runs_with(layer):
            x, w, *_ = specs(layer.inputs)
            if w.ndim == 2 and layer.op.axis_w == 1 and layer.op.axis in (-1, x.ndim - 1):
                inputs = [*node.inputs[:2], other, *node.inputs[3:], *layer.inputs]
                step = graph.add(
                    LSTMStep(**node.op.arguments()), inputs, [*node.outputs, *total.outputs], layer.origin
                )
                step.inferred = tuple(specs(step.outputs))
                for old in (node, total, layer):
                    graph.remove(old, step)
                return True
    return False


class _Splitter:
    """Builds a Scan again, as one or more."""

    def __init__(self, graph: Graph, node: Node) -> None:
        assert isinstance(node.op, Scan)
        self._g, self._node, self._scan = Builder(graph, node.origin), node, node.op
        self._given = dict(zip(node.op.body.inputs, node.inputs))
        self._shared = {x: self._given[x] for x in node.op.inputs_of(Role.SHARED)}
        self._sequences = {x: self._given[x] for x in node.op.inputs_of(Role.SLICE)}
        self._computed: dict[Value, tuple[Loop, Value]] = {}  # by the loops so far
        self._wanted = [(*write, y) for write, y in zip(node.op.writes, node.outputs) if y.is_needed]

    def run(self, hoists: bool) -> None:
        scan = self._scan
        impure = [y for node in scan.body.nodes if not node.is_pure for y in node.outputs]
        ends = [*(value for _, value, _ in self._wanted), *filter(None, [scan.condition]), *impure]
        live = self._ancestors(ends)
        for node in scan.body.nodes if hoists and not scan.condition else ():
            if not live.isdisjoint(node.outputs) and self._can_hoist(node):
                self._hoist(node)
        self._add_loop(self._ancestors(ends))
        for role, value, output in self._wanted:
            found = self._stack(value) if role is Role.STACK else self._computed_by(value, Loop.last)
            _hand_over(self._g.graph, self._node, found, output)

    def _ancestors(self, ends: Iterable[Value]) -> set[Value]:
        """The values that are still to be computed for `ends`, in this step or in earlier ones."""
        found, waiting = set[Value](), list(ends)
        while waiting:
            value = waiting.pop()
            if not any(value in known for known in (found, self._shared, self._sequences, self._computed)):
                found.add(value)
                waiting += value.producer.inputs if value.producer else [self._scan.following[value]]
        return found

    def _can_hoist(self, node: Node) -> bool:
        if not isinstance(node.op, FC) or not all(x in self._shared for x in node.inputs[1:]):
            return False
        if node.outputs[0] in self._computed or node.outputs[0] in self._ancestors(node.inputs[:1]):
            return False
        (y,), steps = specs(node.outputs), specs(self._node.inputs)[0].shape[0]
        kept = specs([value for role, value, _ in self._wanted if role is Role.STACK])
        return any(y.nbytes <= spec.nbytes for spec in kept) or bool(steps * y.nbytes <= _MOST_HOISTED_BYTES)

    def _hoist(self, node: Node) -> None:
        assert isinstance(node.op, FC)
        (x, *weights), (y,) = node.inputs, node.outputs
        self._add_loop(self._ancestors([x]))
        inputs = [self._stack(x), *(self._shared[value] for value in weights)]
        whole = node.op.replace(axis=node.op.axis + (node.op.axis >= 0))
        (self._sequences[y],) = self._g.add(whole, inputs, [y.name], node.origin)

    def _add_loop(self, values: set[Value]) -> None:
        if not values:
            return
        scan, steps = self._scan, None if self._scan.condition else self._node.inputs[0]
        loop = Loop(self._g, scan.body.name, steps, scan.reverse)
        states = [state for state in scan.following if state in values]
        twins = {state: loop.state(self._given[state], state.name) for state in states}

        def read(x: Value) -> Value:
            return twins.get(x) or (
                loop.shared(self._shared[x]) if x in self._shared else loop.slice(self._stack(x))
            )

        for node in scan.body.nodes:
            if not values.isdisjoint(node.outputs):
                twins |= zip(node.outputs, loop.copy(node, list(map(read, node.inputs))))
        for state in states:
            loop.carry(twins[state], read(scan.following[state]))
        loop.close(scan.condition and twins[scan.condition], scan.is_entered)
        self._computed |= {value: (loop, twin) for value, twin in twins.items()}

    def _stack(self, value: Value) -> Value:
        return self._sequences.get(value) or self._computed_by(value, Loop.stack)

    def _computed_by(self, value: Value, output: Callable[[Loop, Value], Value]) -> Value:
        if value not in self._computed:  # it is shared, so a loop of no nodes repeats it
            loop = Loop(self._g, self._scan.body.name, self._node.inputs[0])
            self._computed[value] = loop, loop.shared(self._shared[value])
            loop.close()
        return output(*self._computed[value])
