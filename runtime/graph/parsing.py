"""From NetDef to graph."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recaffe.operators import OPERATORS, NeedsData, Operator, Spec, operator_type, require
from recaffe.proto import DeviceOption, NetDef, OperatorDef, WorkspaceError, argument_value
from recaffe.proto.arguments import sub_nets
from recaffe.proto.files import MAX_NESTING, TOO_DEEP
from recaffe.runtime.graph.building import Nested
from recaffe.runtime.graph.devices import find_gpu
from recaffe.runtime.graph.host import ControlFlow, HostOperator
from recaffe.runtime.graph.ir import Graph, Node, Origin, Value
from recaffe.runtime.graph.placement import EnginePreferences, inherited
from recaffe.runtime.graph.scopes import with_scope_actions

TO_THE_CPU = ("CopyGPUToCPU", "EnsureCPUOutput")


class Foreign(Operator):
    """An operator that recaffe lacks. Passes leave it alone, and a net with one cannot run."""

    type_name, ports, types, has_effects = "Foreign", "inputs:any?* -> outputs?*", "any", True

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData


def foreign_type(kind: str, source: str) -> str:
    """A type for another format's operator, which will not be taken for one of ours."""
    return f"{source}.{kind}" if kind in OPERATORS else kind


class ForeignControlFlow(Foreign, ControlFlow):
    """The same for one with sub-nets, which may read and write any blob that they name."""

    bodies: dict[str, NetDef]

    def nets(self) -> dict[str, NetDef]:
        return self.bodies


def parse_operator(definition: OperatorDef) -> Operator:
    kind = operator_type(definition.type)
    arguments: dict[str, Any] = dict(kind.engine_arguments.get(definition.engine, {}))
    for argument in definition.arg:
        value = argument_value(argument)
        repeated = argument.name in arguments and not np.array_equal(arguments[argument.name], value)
        require(not repeated, f"argument {argument.name!r} is given twice, with different values")
        arguments[argument.name] = value
    is_nnpack_conv = definition.type == "Conv" and "NNPACK" in definition.engine
    if is_nnpack_conv and arguments.pop("activation", None) == b"Relu":  # how mobile nets spell ConvRelu
        kind = operator_type("ConvRelu")
    op = kind.from_arguments(arguments, len(definition.output))
    op.signature.check_counts(len(definition.input), len(definition.output))
    return op


@dataclass
class Parser:
    """Builds graphs to run. With `editing` they are for writing out again, so nothing need be runnable."""

    engines: EnginePreferences = field(default_factory=EnginePreferences)
    device: str | None = None
    editing: bool = False
    only_flow: bool = False  # when editing, take every operator but If, While and Do for a foreign one

    def parse(self, net: NetDef, parent: Origin | None = None, role: str = "", depth: int = 0) -> Graph:
        """A sub-net is the argument `role` of the operator `parent`."""
        require(depth <= MAX_NESTING, TOO_DEEP)
        net = net if parent or self.editing else with_scope_actions(net)
        graph, device = (
            Graph(net.name),
            inherited(parent.device if parent else DeviceOption(), net.device_option),
        )
        within = Origin(net.name, 0, "", "", (), (), device, parent=parent, role=role)
        latest: dict[str, Value] = {}

        def read(name: str) -> Value:
            if name not in latest:
                latest[name] = Value(name)
                graph.inputs.append(latest[name])
            return latest[name]

        last_read = {name: index for index, op in enumerate(net.op) for name in _mentions(op)}
        for index, definition in enumerate(net.op):
            op, origin, bodies = self._operator(definition, within, index, depth)
            reads, writes = list(origin.inputs), list(origin.outputs[: op.written(len(origin.outputs))])
            if self.editing and isinstance(op, HostOperator) and op.sees_workspace:
                # To a pass, it is like a sub-net that may read and write every blob that matters to this net.
                writes = list(dict.fromkeys([*writes, *latest, *read_first(net.op[index + 1 :])]))
                reads += writes
            elif isinstance(op, Nested):
                reads += op.captured
            elif bodies:
                inner_reads, inner_writes = _shared_blobs(bodies.values())
                writes = list(dict.fromkeys([*writes, *inner_writes]))
                # A blob that a body may leave alone keeps its old value, if anything will look at that.
                certain = _always_written(op, bodies)
                kept = [
                    n for n in writes if n not in certain and (n in latest or last_read.get(n, 0) > index)
                ]
                reads += inner_reads + kept
            node = graph.add(op, list(map(read, reads)), list(map(Value, writes)), origin)
            node.bodies, node.is_edited = bodies, False
            for value in (*node.inputs, *node.outputs) if bodies or isinstance(op, HostOperator) else ():
                value.is_bound = True
            for value in node.outputs:
                latest[value.name] = graph.written[value.name] = value
        return graph

    def _operator(
        self, definition: OperatorDef, within: Origin, index: int, depth: int
    ) -> tuple[Operator, Origin, dict[str, Graph]]:
        outer, names = within.device, (tuple(definition.input), tuple(definition.output))
        device = inherited(outer, definition.device_option) if definition.HasField("device_option") else outer
        origin = Origin(
            within.net,
            index,
            definition.type,
            definition.name,
            *names,
            device,
            parent=within.parent,
            role=within.role,
        )
        with origin.error_context():
            op = self._parsed(definition)
            origin = (
                replace(origin, definition=definition)
                if self.editing
                else self._placed(origin, definition, op)
            )
            bodies = {}
            if isinstance(op, ControlFlow):
                for name, body in op.nets().items():
                    bodies[name] = self.parse(body, origin, name, depth + 1)
                    bodies[name].bindings = op.bindings(*names)
            elif isinstance(op, Nested):  # whose steps all run on its device
                inner = replace(self, device=f"cuda:{origin.gpu.index}" if origin.gpu else "cpu")
                bodies = {
                    name: inner.parse(body, origin, name, depth + 1) for name, body in op.nets().items()
                }
                op = op.bound(origin, bodies)
            if self.editing and isinstance(op, HostOperator) and op.sees_workspace:
                bodies["workspace"] = Graph(within.net)
            return op, origin, bodies

    def _parsed(self, definition: OperatorDef) -> Operator:
        if self.only_flow and definition.type not in ("If", "While", "Do"):
            return Foreign()
        is_foreign = self.editing and definition.type not in OPERATORS
        return _foreign(definition) if is_foreign else parse_operator(definition)

    def _placed(self, origin: Origin, definition: OperatorDef, op: Operator) -> Origin:
        device, gpu = origin.device, find_gpu(origin.device, self.device)
        engine = self.engines.choose(definition.type, definition.engine, device.device_type)
        seed = device.random_seed if device.HasField("random_seed") else None
        return replace(
            origin,
            gpu=None if definition.type in TO_THE_CPU else gpu,
            engine=engine or (origin.parent.engine if origin.parent else None),
            rng=np.random.RandomState(seed) if op.random else None,
        )


def _foreign(definition: OperatorDef) -> Operator:
    nets = {f"{a.name}{k}": net for a in definition.arg for k, net in enumerate(sub_nets(a))}
    return ForeignControlFlow(bodies=nets) if nets else Foreign()


def _mentions(definition: OperatorDef) -> Iterable[str]:
    """Without recursion, as the depth has not been checked yet."""
    waiting = [definition]
    while waiting:
        current = waiting.pop()
        yield from current.input
        waiting += reversed([inner for a in current.arg if a.HasField("n") for inner in a.n.op])


def read_first(definitions: Iterable[OperatorDef]) -> Iterable[str]:
    """The blobs that operators read before they write them."""
    written: set[str] = set()
    for definition in definitions:
        yield from (name for name in _mentions(definition) if name not in written)
        written.update(definition.output)


def _shared_blobs(bodies: Collection[Graph]) -> tuple[list[str], list[str]]:
    """The enclosing net's blobs that sub-nets read, and those that they write."""
    reads = [name for body in bodies for name in body.shared(x.name for x in body.inputs).values()]
    return reads, [name for body in bodies for name in body.shared(body.written).values()]


def _always_written(op: Operator, bodies: dict[str, Graph]) -> set[str]:
    def written_by(node: Node) -> Iterable[str]:
        is_flow = node.bodies and not isinstance(node.op, Nested)
        return _always_written(node.op, node.bodies) if is_flow else (y.name for y in node.outputs)

    if not (isinstance(op, ControlFlow) and op.runs_one_body):
        return set()
    each = (body.shared(name for node in body.nodes for name in written_by(node)) for body in bodies.values())
    return set.intersection(*(set(names.values()) for names in each))


def declared_outputs(net: NetDef, graph: Graph) -> list[Value]:
    known = {
        *net.external_input,
        *(value.name for value in graph.inputs),
        *(n for op in net.op for n in op.output),
    }
    for name in net.external_output:
        if name not in graph.written and name not in known:
            raise WorkspaceError(f"net {net.name!r} declares the output {name!r}, but no operator writes it")
    return [graph.written[name] for name in net.external_output if name in graph.written]


def net_outputs(net: NetDef, graph: Graph) -> list[Value]:
    """What a net is for: the outputs that it declares, or if it has none those that nothing reads."""
    return declared_outputs(net, graph) if net.external_output else unread_outputs(graph)


def overwritten_inputs(graph: Graph) -> list[Value]:
    """The new values of blobs that the net also reads: its state."""
    return [graph.written[value.name] for value in graph.inputs if value.name in graph.written]


def unread_outputs(graph: Graph) -> list[Value]:
    """The main outputs that nothing reads or overwrites. An optional output is not a main one."""
    return [v for v in graph.written.values() if v.producer and not v.uses and _is_main(v.producer, v)]


def _is_main(node: Node, value: Value) -> bool:
    if node.bodies and not isinstance(node.op, Nested):
        inner = (body.written.get(value.name) for body in node.bodies.values())
        return value.name in node.origin.outputs or any(
            v and v.producer and not v.uses and _is_main(v.producer, v) for v in inner
        )
    return node.op.signature.is_main_output(node.outputs.index(value))
