"""A stretch of a graph's nodes, and its plans for the inputs that it has met."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from recaffe.operators import Spec
from recaffe.proto import WorkspaceError
from recaffe.runtime.compile.lowering import Lowerer
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.compile.weight_cache import WeightCache
from recaffe.runtime.execute.buffer_pool import BufferPool
from recaffe.runtime.execute.executable import Executable
from recaffe.runtime.execute.frame import Arena
from recaffe.runtime.execute.interpreter import needs_no_plan
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace

T = TypeVar("T")

_PLANS_KEPT = 16
# A weight that changes this many times, each within a few runs of the last, is an input from then on.
_INVALIDATIONS, _FEW_RUNS = 2, 8
_NEW_SHAPES = 4  # in a row, after which the shapes are taken never to repeat


@dataclass
class Resources:
    """What the programs of one net share."""

    workspace: "Workspace"
    weights: WeightCache
    least_work: float  # below this, compiling would not repay itself
    arena: Arena = field(default_factory=Arena)


def lru_get(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T], most: int) -> T:
    """A least-recently-used cache look-up."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > most:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


@dataclass(frozen=True)
class _Planned:
    plan: Executable
    stop: int  # the first node whose shapes could not be told, or the number of nodes
    results: list[Value]
    pools: list[BufferPool]
    input_specs: list[list[Spec]]  # of each node


class Partition:
    """The nodes in `span`, as far as their shapes can be told from the inputs."""

    def __init__(self, graph: Graph, span: range, resources: Resources) -> None:
        self._graph, self._span, self._resources = graph, span, resources
        self._nodes = graph.nodes[span.start : span.stop]
        own = set(self._nodes)
        reads = (value for node in self._nodes for value in node.inputs if value.producer not in own)
        self._inputs = list(dict.fromkeys(reads))
        # Nodes that had better run without a plan: their shapes keep changing, and they lose nothing by it.
        self.dynamic: set[Node] = set()
        self._plans: OrderedDict[Hashable, _Planned] = OrderedDict()
        self._packed: dict[Hashable, Any] = {}  # keeps weights packed after their plans have been dropped
        self._pools: dict[Value, BufferPool] = {}
        self._current: _Planned | None = None
        self._last = [UNWRITTEN] * len(self._inputs)
        self._assumed: set[int] = set()  # the inputs whose values are built into plans
        data, state = graph.upstream(graph.results), {value.name for value in graph.results}
        self._varying = {k for k, x in enumerate(self._inputs) if x.producer or x in data or x.name in state}
        self._invalidations: dict[int, tuple[int, int]] = {}  # how many, and the run of the last
        self._runs = self._new_shapes = 0

    def run(self, known: dict[Value, Tensor], observe: Observer | None) -> int:
        """Add what is needed later to `known`, and give the index of the first node that did not run."""
        if not self._nodes:
            return self._span.stop
        tensors = [known[value] for value in self._inputs]
        planned = self._planned(tensors)
        known.update(
            zip(planned.results, planned.plan.run(tensors, self._resources.arena, planned.pools, observe))
        )
        return planned.stop

    def _planned(self, tensors: list[Tensor]) -> _Planned:
        self._runs += 1
        last, current = self._last, self._current
        changed = [] if tensors == last else [k for k, tensor in enumerate(tensors) if tensor is not last[k]]
        if current is None or any(k in self._assumed or tensors[k].key != last[k].key for k in changed):
            # `current` keeps the packed weights that did not change alive until the new plan has them.
            self._current, self._last = None, tensors
            self._forget(self._assumed.intersection(changed))
            key, before = tuple(tensor.key for tensor in tensors), current
            self._new_shapes = self._new_shapes + 1 if self._plans and key not in self._plans else 0
            current = lru_get(self._plans, key, lambda: self._plan(tensors), _PLANS_KEPT)
            if before and self._new_shapes >= _NEW_SHAPES and current.plan.is_compiled:
                pairs = zip(self._nodes, before.input_specs, current.input_specs)
                moved = {node for node, old, new in pairs if old != new}
                self.dynamic = moved if all(map(needs_no_plan, moved)) else set()
        self._current, self._last = current, tensors
        return current

    def _forget(self, changed: set[int]) -> None:
        if changed:
            self._plans.clear()
            self._assumed.clear()
            self._packed.clear()
        for k in changed:
            invalidations, when = self._invalidations.get(k, (0, 0))
            self._invalidations[k] = (invalidations + 1 if self._runs - when <= _FEW_RUNS else 1), self._runs
            if self._invalidations[k][0] >= _INVALIDATIONS:
                self._varying.add(k)

    def _plan(self, tensors: list[Tensor]) -> _Planned:
        nodes = self._nodes
        graph = self._graph.copy(self._inputs, nodes, [])
        for k, (value, tensor) in enumerate(zip(graph.inputs, tensors)):
            value.spec, value.constant = tensor.spec, None if k in self._varying else tensor
        require_fed(graph.inputs, tensors)
        known = 0
        while known < len(nodes) and infer_node(graph, graph.nodes[known]):
            known += 1
        stop, input_specs = self._span.start + known, [specs(node.inputs) for node in graph.nodes[:known]]
        later = set(self._graph.nodes[stop:])
        pairs = [
            pair for old, new in zip(nodes[:known], graph.nodes) for pair in zip(old.outputs, new.outputs)
        ]
        results = {old: new for old, new in pairs if old.is_result or not later.isdisjoint(old.uses)}
        for node in graph.nodes[known:]:
            graph.remove(node)
        del graph.nodes[known:]
        graph.set_results(results.values())
        for value in graph.results:
            value.constant = None
        lowerer = Lowerer(graph, self._resources.weights, self._resources.least_work)
        plan = Executable(*lowerer.plan([tensor.gpu for tensor in tensors]))
        self._packed |= lowerer.packed
        self._assumed.update(k for k, tensor in enumerate(tensors) if tensor in graph.assumed)
        pools = [self._pools.setdefault(value, BufferPool()) for value in results]
        return _Planned(plan, stop, list(results), pools, input_specs)


def require_fed(values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
    """A sub-net may never read what it names, so its turn comes when it runs."""
    unfed = [value for value, tensor in zip(values, tensors) if tensor is UNWRITTEN]
    missing = [(value.name, node) for value in unfed for node in value.uses if not node.bodies]
    if missing:
        (name, node), others = missing[0], list(dict.fromkeys(name for name, _ in missing))[1:]
        fault = f"blob {name!r} has no value; feed it, or run the net that fills it"
        more = (
            f" (nor have {len(others)} more: {', '.join(others[:4])}{', ...' * (len(others) > 4)})"
            if others
            else ""
        )
        node.origin.fail(WorkspaceError(fault + more))
