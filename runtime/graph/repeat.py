"""A While as a Scan, so that its steps need not come back to Python."""

from collections.abc import Callable, Iterator, Sequence

from recaffe.operators import Spec
from recaffe.operators.spec import BOOL
from recaffe.runtime.graph.building import Blobs, Builder, Composite, Loop
from recaffe.runtime.graph.host import ControlFlow, HostOperator
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.tensor import UNWRITTEN

_STEP = ("loop_net", "cond_net")


class Repeat(Composite):
    """All the steps of a While whose condition, the first input, has been found true."""

    type_name = "Repeat"

    step: Sequence[Node]
    reads: Sequence[str]
    writes: Sequence[str]

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        loop, given = Loop(g, g.origin.net, None), dict(zip(self.reads, inputs))
        states = {
            name: loop.state(x, name) for name, x in given.items() if name in (*self.writes, self.reads[0])
        }
        blobs = Blobs(lambda name: states.get(name) or loop.shared(given[name]))
        blobs.run(self.step, loop.copy)
        for name, state in states.items():
            loop.carry(state, blobs[name])
        loop.close(states[self.reads[0]], is_entered=True)
        return [loop.last(states.get(name) or blobs[name]) for name in self.writes]

    def suits(self, inputs: Sequence[Spec]) -> bool:
        """Whether every step has the same shapes. A fault is left for the step that meets it to report."""
        if any(spec.dtype.kind not in "fiub" or spec == UNWRITTEN.spec for spec in inputs):
            return False
        try:
            return inputs[0].dtype == BOOL and self.regular_specs(inputs) is not None
        except RuntimeError:
            return False


def as_repeat(node: Node) -> Node | None:
    """For a While that only computes, on the CPU."""
    if "loop_net" not in node.bodies or not node.is_pure:
        return None
    step = [inner for key in _STEP if key in node.bodies for inner in _flattened(node.bodies[key], str, key)]
    if any(isinstance(n.op, ControlFlow | HostOperator) or n.origin.gpu for n in step):
        return None
    if REFERENCE in (n.origin.engine for n in (node, *step)):
        return None
    reads, writes = {node.origin.inputs[0]: None}, dict[str, None]()
    for inner in step:
        reads |= {value.name: None for value in inner.inputs if value.name not in writes}
        writes |= {value.name: None for value in inner.outputs}
    shared = {value.name for value in node.outputs}
    op = Repeat(step=step, reads=list(reads), writes=[name for name in writes if name in shared])
    if not op.writes or not {value.name for value in node.inputs}.issuperset(reads):
        return None
    return Graph("").add(op, list(map(Value, op.reads)), list(map(Value, op.writes)), node.origin)


def _flattened(body: Graph, outer: Callable[[str], str], path: str) -> Iterator[Node]:
    """Its nodes with those of each Do in its place. A Do's own blobs get names that no net would have."""

    def rename(name: str) -> str:
        shared = body.shared([name])
        return outer(shared[name]) if shared else f"{name} in {path}"

    for node in body.nodes:
        if isinstance(node.op, ControlFlow) and node.op.type_name == "Do" and not node.op.scope_effect:
            yield from _flattened(node.bodies["net"], rename, f"{path} #{node.origin.index}")
        else:
            inputs, outputs = ([Value(rename(x.name)) for x in side] for side in (node.inputs, node.outputs))
            yield Node(node.op, inputs, outputs, node.origin)
