"""Running a graph: planning it for the inputs in hand, in stages where shapes depend on data."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from recaffe.operators import require
from recaffe.proto import WorkspaceError
from recaffe.runtime.actions import Action, Call
from recaffe.runtime.blob import UNWRITTEN, Recycler, Tensor
from recaffe.runtime.control import ControlFlow, truth
from recaffe.runtime.fusion import Group
from recaffe.runtime.graph import Graph, Node, Value
from recaffe.runtime.inference import infer_node
from recaffe.runtime.memory import Arena
from recaffe.runtime.plan import Plan
from recaffe.runtime.planner import Planner
from recaffe.runtime.steps import Observer, Step, owned, run_reference
from recaffe.runtime.weights import WeightCache

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace

T = TypeVar("T")

_PLANS_KEPT = 16
# A weight that changes this many times, each within a few runs of the last, is an input from then on.
_STRIKES, _FEW_RUNS = 2, 8


@dataclass
class Resources:
    """What the programs of one net share."""

    workspace: "Workspace"
    weights: WeightCache
    least_work: float  # below this, compiling would not repay itself
    arena: Arena = field(default_factory=Arena)


def remembered(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T], most: int) -> T:
    """A least-recently-used cache look-up."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > most:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


@dataclass(frozen=True)
class _Planned:
    plan: Plan
    stop: int  # the first node whose shapes could not be told, or the number of nodes
    results: list[Value]
    recyclers: list[Recycler]


class _Stage:
    """The nodes from `start` on, as far as their shapes can be told from the inputs."""

    def __init__(self, graph: Graph, start: int, resources: Resources) -> None:
        self._graph, self._start, self._resources = graph, start, resources
        later = set(graph.nodes[start:])
        reads = (
            value for node in graph.nodes[start:] for value in node.inputs if value.producer not in later
        )
        self.inputs = list(dict.fromkeys(reads)) if start else graph.inputs
        self._plans: OrderedDict[Hashable, _Planned] = OrderedDict()
        self._recyclers: dict[Value, Recycler] = {}
        self._current: _Planned | None = None
        self._last = [UNWRITTEN] * len(self.inputs)
        self._assumed: set[int] = set()  # the inputs whose values are built into plans
        data, state = graph.upstream(graph.results), {value.name for value in graph.results}
        self._varying = {k for k, x in enumerate(self.inputs) if x.producer or x in data or x.name in state}
        self._strikes: dict[int, tuple[int, int]] = {}  # how many, and the run of the last
        self._runs = 0

    def planned(self, tensors: list[Tensor]) -> _Planned:
        self._runs += 1
        last, current = self._last, self._current
        changed = [] if tensors == last else [k for k, tensor in enumerate(tensors) if tensor is not last[k]]
        if current is None or any(k in self._assumed or tensors[k].key != last[k].key for k in changed):
            # `current` keeps the packed weights that did not change alive until the new plan has them.
            self._current, self._last = None, tensors
            self._forget(self._assumed.intersection(changed))
            current = remembered(
                self._plans, tuple(t.key for t in tensors), lambda: self._plan(tensors), _PLANS_KEPT
            )
        self._current, self._last = current, tensors
        return current

    def _forget(self, changed: set[int]) -> None:
        if changed:
            self._plans.clear()
            self._assumed.clear()
        for k in changed:
            strikes, when = self._strikes.get(k, (0, 0))
            self._strikes[k] = (strikes + 1 if self._runs - when <= _FEW_RUNS else 1), self._runs
            if self._strikes[k][0] >= _STRIKES:
                self._varying.add(k)

    def _plan(self, tensors: list[Tensor]) -> _Planned:
        template = self._graph
        nodes = template.nodes[self._start :]
        graph = template.copy(self.inputs, nodes, [])
        for k, (value, tensor) in enumerate(zip(graph.inputs, tensors)):
            value.spec, value.constant = tensor.spec, None if k in self._varying else tensor
        _require_fed(graph, tensors)
        known = 0
        while known < len(nodes) and infer_node(graph, graph.nodes[known]):
            known += 1
        later = set(nodes[known:])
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
        planner = Planner(graph, self._resources.weights, self._resources.least_work)
        plan = planner.plan([tensor.gpu for tensor in tensors])
        self._assumed.update(k for k, tensor in enumerate(tensors) if tensor in graph.assumed)
        recyclers = [self._recyclers.setdefault(value, Recycler()) for value in results]
        return _Planned(plan, self._start + known, list(results), recyclers)


def _require_fed(graph: Graph, tensors: Sequence[Tensor]) -> None:
    """A sub-net may never read what it names, so its turn comes when it runs."""
    unfed = [value for value, tensor in zip(graph.inputs, tensors) if tensor is UNWRITTEN]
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


class Program:
    """Computes a graph's results from its inputs."""

    def __init__(self, graph: Graph, resources: Resources) -> None:
        self._graph, self._resources = graph, resources
        self._stages = {0: _Stage(graph, 0, resources)}
        self._bodies: dict[Graph, tuple[Program, list[str]]] = {}
        self._untouched: set[str] = set()
        self.unnamed: dict[str, Tensor] = {}  # what the last run wrote to blobs that the graph does not name

    def run(self, tensors: list[Tensor], observe: Observer | None = None) -> list[Tensor]:
        graph, start, self._untouched, self.unnamed = self._graph, 0, set(), {}
        known: dict[Value, Tensor] = {}
        while True:
            planned = self._stages[start].planned(tensors)
            known.update(
                zip(
                    planned.results,
                    planned.plan.run(tensors, self._resources.arena, planned.recyclers, observe),
                )
            )
            if planned.stop == len(graph.nodes):
                return [known[value] for value in graph.results]
            known.update(() if start else zip(graph.inputs, tensors))
            self._run_unplanned(graph.nodes[planned.stop], known, observe)
            start = planned.stop + 1
            if start not in self._stages:
                self._stages[start] = _Stage(graph, start, self._resources)
            tensors = [known[value] for value in self._stages[start].inputs]

    def left_alone(self, graph: Graph) -> set[str]:
        """The blobs of its graph that the last run did not write, because a sub-net did not run."""
        return {name for name in self._untouched if (last := graph.written[name].producer) and last.bodies}

    def _run_unplanned(self, node: Node, known: dict[Value, Tensor], observe: Observer | None) -> None:
        began = time.perf_counter()
        if isinstance(node.op, ControlFlow):
            known.update(zip(node.outputs, self._run_control(node, node.op, [known[x] for x in node.inputs])))
        elif isinstance(node.op, Action):
            with node.origin.blamed():
                known.update(zip(node.outputs, self._perform(node, node.op, [known[x] for x in node.inputs])))
        else:
            arrays = [known[value].array for value in node.inputs]
            known.update(zip(node.outputs, (Tensor(owned(y, arrays)) for y in run_reference(node, arrays))))
        if observe:
            reads, writes = (
                [Value(v.name, spec=known[v].spec) for v in side] for side in (node.inputs, node.outputs)
            )
            seen = Node(node.op, reads, writes, node.origin, node.bodies)
            observe(Step(Group(seen), [], []), time.perf_counter() - began)

    def _perform(self, node: Node, op: Action, inputs: list[Tensor]) -> list[Tensor]:
        origin, workspace = node.origin, self._resources.workspace
        named = inputs[: len(origin.inputs)]
        for name, tensor in zip(origin.inputs, named):
            require(tensor is not UNWRITTEN, f"blob {name!r} has no value")
        if op.sees_workspace:
            workspace = workspace.child(self.unnamed | {x.name: t for x, t in zip(node.inputs, inputs)})
        written = op.perform(Call(origin, named, next(origin.runs), workspace))
        if op.sees_workspace:
            written = {name: workspace.blob(name).read() for name in workspace.local_blobs()} | dict(written)
            mentioned = {value.name for value in node.outputs}
            self.unnamed = {name: tensor for name, tensor in written.items() if name not in mentioned}
        return [written[value.name] for value in node.outputs]

    def _run_control(self, node: Node, op: ControlFlow, inputs: list[Tensor]) -> list[Tensor]:
        blobs, touched = {value.name: tensor for value, tensor in zip(node.inputs, inputs)}, set[str]()

        def run(name: str) -> None:
            if name in node.bodies:
                touched.update(self._run_body(node, node.bodies[name], blobs))

        with node.origin.blamed():
            op.execute(lambda: truth(blobs, node.inputs[0].name), run)
        touched.update(
            x.name
            for x in node.inputs
            if x.producer and not (x.producer.bodies and x.name in self._untouched)
        )
        self._untouched = (self._untouched | {value.name for value in node.outputs}) - touched
        return [blobs.get(value.name, UNWRITTEN) for value in node.outputs]

    def _run_body(self, node: Node, body: Graph, blobs: dict[str, Tensor]) -> set[str]:
        """Update those of `blobs` that are needed, and give the names of all that the body wrote."""
        reads, writes = body.shared(x.name for x in body.inputs), body.shared(body.written)
        if body not in self._bodies:
            wanted = {y.name for y in node.outputs if y.is_needed} | {x.name for x in node.inputs}
            names = [inner for inner, outer in writes.items() if outer in wanted]
            graph = body.copy(body.inputs, body.nodes, [body.written[name] for name in names])
            self._bodies[body] = Program(graph, self._resources), names
        program, names = self._bodies[body]
        given = {inner: blobs[outer] for inner, outer in reads.items() if outer in blobs}
        tensors = program.run([given.get(value.name, UNWRITTEN) for value in body.inputs])
        blobs.update((writes[name], y) for name, y in zip(names, tensors) if y is not UNWRITTEN)
        skipped = program.left_alone(body)
        return {outer for inner, outer in writes.items() if inner not in skipped}
