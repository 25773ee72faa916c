"""Compiling one partition: every phase, in order."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recaffe.operators import Spec
from recaffe.operators.backend.device import Device
from recaffe.operators.checks import require_memory
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import DType
from recaffe.operators.symbolic import Tape
from recaffe.runtime.compile.batch_tiling import split_batches
from recaffe.runtime.compile.loop_lowering import LoopLowerer
from recaffe.runtime.compile.scheduling import host_steps_first
from recaffe.runtime.compile.selection import Selector
from recaffe.runtime.compile.steps import Lowered
from recaffe.runtime.compile.weight_cache import WeightCache
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.passes import prepare_for_kernels, remove_dead_operators
from recaffe.runtime.graph.passes.collectives import spread_collectives
from recaffe.runtime.graph.passes.loops import expand_composite, split_loops
from recaffe.runtime.graph.tensor import Key, Tensor


@dataclass(eq=False)
class Settings:
    """What holds for all of a net's partitions."""

    weights: WeightCache
    least_work: float  # below this, compiling would not repay itself
    # For a net that is used as a function, the blobs that every call feeds. It then gives only what it
    # declares.
    inputs: Container[str] | None = None


class Source(NamedTuple):
    """Nodes to run in order. A run keeps its tensors in a list, and `numbers` says where."""

    name: str
    nodes: Sequence[Node]
    numbers: Mapping[Value, int]
    needed_until: Mapping[Value, float]  # the position of a value's last reader, or infinity for a result


class Assumptions(NamedTuple):
    """What to build in of the inputs in hand. Both are by number."""

    varying: Container[int]  # those whose values may not be
    free: Container[int]  # those whose sizes are to be symbols


Form = tuple[int, DType, Device | None]  # a key with only the rank of the shape


class Partition(NamedTuple):
    """The nodes from some position on, as far as their shapes follow from those of the inputs."""

    lowered: Lowered
    stop: int
    tape: Tape | None
    keys: dict[int, Key]  # of the inputs whose sizes are built in
    forms: dict[int, Form]  # of the others, whose sizes are the tape's inputs, in this order
    assumed: dict[int, Tensor]  # the inputs whose values are built in
    covered: frozenset[int]  # the values that its nodes write, whether or not it computes them


def compile_partition(
    source: Source, start: int, values: Sequence[Any], assumptions: Assumptions, settings: Settings
) -> Partition:
    tracer = _Tracer(source, values, assumptions)
    graph = tracer.graph
    try:
        stop = tracer.take_nodes(start)
        remove_dead_operators(graph)
        spread_collectives(graph, {x: values[tracer.numbers[x]].gpu for x in graph.inputs})
        if graph.sweep(expand_composite):
            remove_dead_operators(graph)
        for node in (node for node in graph.nodes if not node.origin.gpu):
            with node.origin.error_context():
                require_memory(specs(node.outputs))
        selector = Selector(graph, settings.least_work)
        split_loops(graph, hoists=bool(selector.cpu or selector.gpu))
        if selector.cpu or selector.gpu:
            prepare_for_kernels(graph)
        if selector.cpu:
            split_batches(graph, selector.cache_bytes)
        places = [values[tracer.numbers[value]].gpu for value in graph.inputs]
        lowered = LoopLowerer(graph, selector, settings.weights).lower(places, tracer.numbers)
        lowered = host_steps_first(lowered)
        assumed = {k: values[k] for k in (*tracer.keys, *tracer.forms) if values[k] in graph.assumed}
        covered = frozenset(source.numbers[y] for node in source.nodes[start:stop] for y in node.outputs)
        tape = tracer.tape if tracer.forms else None
        return Partition(lowered, stop, tape, tracer.keys, tracer.forms, assumed, covered)
    finally:
        graph.dissolve()


class _Tracer:
    """Copies nodes into a graph of their own, inferring shapes as it goes."""

    def __init__(self, source: Source, values: Sequence[Any], assumptions: Assumptions) -> None:
        self._source, self._values, self._assumptions = source, values, assumptions
        self.graph, self.tape = Graph(source.name), Tape()
        self.keys: dict[int, Key] = {}
        self.forms: dict[int, Form] = {}
        self.numbers: dict[Value, int] = {}
        self._twins: dict[Value, Value] = {}

    def take_nodes(self, start: int) -> int:
        """Gives the position of the first that has to be interpreted, or the end."""
        graph, nodes, stop = self.graph, self._source.nodes, start
        # On the CPU, an update in place has to see its tables as tensors.
        while stop < len(nodes) and (nodes[stop].origin.gpu or not isinstance(nodes[stop].op, RowUpdate)):
            old = nodes[stop]
            node = graph.add(
                old.op, list(map(self._read, old.inputs)), list(map(self._twin, old.outputs)), old.origin
            )
            if not infer_node(graph, node):
                graph.remove(graph.nodes.pop())
                break
            stop += 1
        written = (value for node in nodes[start:stop] for value in node.outputs)
        graph.set_results(self._twins[y] for y in written if self._source.needed_until.get(y, -1) >= stop)
        for value in graph.results:
            value.constant = None
        return stop

    def _twin(self, value: Value) -> Value:
        twin = self._twins[value] = Value(value.name)
        self.numbers[twin] = self._source.numbers[value]
        return twin

    def _read(self, value: Value) -> Value:
        if value not in self._twins:
            twin, number = self._twin(value), self._source.numbers[value]
            shape, dtype, gpu = key = (tensor := self._values[number]).key
            # Sizes of 0 and 1 lead to other code anyway.
            if number in self._assumptions.free and any(n > 1 for n in shape):
                self.forms[number] = len(shape), dtype, gpu
                shape = tuple(size if size.value > 1 else size.pin() for size in map(self.tape.input, shape))
            else:
                self.keys[number] = key
            twin.spec = Spec(shape, dtype)
            twin.constant = None if number in self._assumptions.varying else tensor
            self.graph.inputs.append(twin)
        return self._twins[value]
