"""Running a graph: planning it for the inputs in hand, in stages where shapes depend on data."""

import time

from recaffe.operators import require
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.runtime.compile.fusion import Group
from recaffe.runtime.compile.steps import Observer, Step
from recaffe.runtime.execute.interpreter import run_unplanned
from recaffe.runtime.execute.partition import Partition, Resources, require_fed
from recaffe.runtime.graph.host import ControlFlow, HostCall, HostOperator, truth
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor


class Program:
    """Computes a graph's results from its inputs."""

    def __init__(self, graph: Graph, resources: Resources) -> None:
        self._graph, self._resources = graph, resources
        self._dynamic: set[Node] = set()
        self._partitions: dict[int, Partition] = {}
        self._bodies: dict[Graph, tuple[Program, list[str]]] = {}
        self._untouched: set[str] = set()
        self.unnamed: dict[str, Tensor] = {}  # what the last run wrote to blobs that the graph does not name

    def run(self, tensors: list[Tensor], observe: Observer | None = None) -> list[Tensor]:
        graph, start, self._untouched, self.unnamed = self._graph, 0, set(), {}
        known = dict(zip(graph.inputs, tensors))
        while True:
            partition = self._partitions.get(start) or self._new_partition(start)
            stop = partition.run(known, observe)
            if partition.dynamic:
                self._dynamic |= partition.dynamic
                self._partitions = {}
            if stop == len(graph.nodes):
                return [known[value] for value in graph.results]
            self._run_unplanned(graph.nodes[stop], known, observe)
            start = stop + 1

    def _new_partition(self, start: int) -> Partition:
        nodes = self._graph.nodes
        # An update in place has to see its tables as tensors, so it runs between plans too.
        alone = (
            k
            for k in range(start, len(nodes))
            if nodes[k] in self._dynamic or isinstance(nodes[k].op, RowUpdate)
        )
        stop = next(alone, len(nodes))
        self._partitions[start] = Partition(self._graph, range(start, stop), self._resources)
        return self._partitions[start]

    def left_alone(self, graph: Graph) -> set[str]:
        """The blobs of its graph that the last run did not write, because a sub-net did not run."""
        return {name for name in self._untouched if (last := graph.written[name].producer) and last.bodies}

    def _run_unplanned(self, node: Node, known: dict[Value, Tensor], observe: Observer | None) -> None:
        began, kernel = time.perf_counter(), REFERENCE
        if isinstance(node.op, ControlFlow):
            known.update(zip(node.outputs, self._run_control(node, node.op, [known[x] for x in node.inputs])))
        elif isinstance(node.op, HostOperator):
            with node.origin.error_context():
                known.update(zip(node.outputs, self._perform(node, node.op, [known[x] for x in node.inputs])))
        else:
            inputs = [known[value] for value in node.inputs]
            require_fed(node.inputs, inputs)
            outputs, kernel = run_unplanned(node, inputs, self._resources.workspace, node in self._dynamic)
            known.update(zip(node.outputs, outputs))
        if observe:
            reads, writes = (
                [Value(v.name, spec=known[v].spec) for v in side] for side in (node.inputs, node.outputs)
            )
            seen = Node(node.op, reads, writes, node.origin, node.bodies)
            observe(Step(Group(seen), [], [], kernel=kernel), time.perf_counter() - began)

    def _perform(self, node: Node, op: HostOperator, inputs: list[Tensor]) -> list[Tensor]:
        origin, workspace = node.origin, self._resources.workspace
        named = inputs[: len(origin.inputs)]
        for name, tensor in zip(origin.inputs, named):
            require(tensor is not UNWRITTEN, f"blob {name!r} has no value")
        if op.sees_workspace:
            workspace = workspace.child(self.unnamed | {x.name: t for x, t in zip(node.inputs, inputs)})
        written = op.perform(HostCall(origin, named, next(origin.runs), workspace))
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

        with node.origin.error_context():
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
