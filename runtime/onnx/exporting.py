"""From a Caffe2 model to an ONNX one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from onnx import ModelProto, helper

from recaffe.operators import Spec, require
from recaffe.operators.tensor.fills import Fill
from recaffe.proto import NetDef, NetSource, RecaffeError, WorkspaceError, load_net
from recaffe.proto.errors import suggestion
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.parsing import Parser, net_outputs
from recaffe.runtime.graph.passes import remove_dead_operators
from recaffe.runtime.graph.passes.decomposition import decompose
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.onnx import export_layers, export_recurrent, export_rules  # noqa: F401  (they fill RULES)
from recaffe.runtime.onnx.obstacles import Obstacles
from recaffe.runtime.onnx.writer import RULES, Sizes, Writer, constant, spec
from recaffe.runtime.predictor import load_pair
from recaffe.runtime.version import VERSION
from recaffe.runtime.workspace import Workspace

OPSET, _IR_VERSION = 21, 10
_SHAPE_SIZE = 256  # no larger tensor is taken to be a shape
# The batches to try besides the given one: smaller, larger, odd, and past the end of a slice.
_BATCHES: tuple[Callable[[int], int], ...] = (
    lambda n: 1,
    lambda n: max(n // 2, 1),
    lambda n: 2 * max(n, 1),
    lambda n: 2 * n + 1,
    lambda n: 1024 * max(n, 1),
)
# The spec of each value, for one batch.
Probe = dict[Value, Spec]


def to_onnx(init: NetSource, predict: NetSource, inputs: Mapping[str, Spec]) -> ModelProto:
    """A model that takes `inputs`, with any first dimension if the net allows that.

    What the init net gives becomes its weights. An UntranslatableError lists all that is in the way.
    """
    init, predict = load_pair(init, predict)
    weights = Workspace(device="cpu")
    weights.run_net_once(init)
    return workspace_to_onnx(weights, predict, inputs)


def workspace_to_onnx(weights: Workspace, predict: NetSource, inputs: Mapping[str, Spec]) -> ModelProto:
    """`to_onnx` with the weights that a workspace holds, such as one in which the net was trained."""
    net = load_net(predict)
    graph = _graph(net)
    fed = _bind_inputs(graph, net, weights, inputs)
    for free in dict.fromkeys([tuple(fed), tuple(fed)[:1], ()]):
        probes = _probes(graph, fed, free)
        writer, obstacles, serves_all = _translation(graph, probes)
        if serves_all and len(probes) > 1:
            break
    obstacles.check(f"cannot export net {net.name!r} to ONNX")

    model = ModelProto(ir_version=_IR_VERSION, producer_name="recaffe", producer_version=VERSION)
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.graph.name = net.name or "net"
    writer.write(model.graph, *_declarations(fed, graph.results, probes))
    return model


def _graph(net: NetDef) -> Graph:
    graph = Parser(editing=True).parse(net)
    graph.set_results(_outputs(net, graph))
    require(graph.results, f"net {net.name!r} computes no outputs")
    graph.sweep(lambda graph, node: node.op.type_name not in RULES and decompose(graph, node))
    remove_dead_operators(graph)
    return graph


def _outputs(net: NetDef, graph: Graph) -> list[Value]:
    """Its outputs, with any input or weight that it declares as one and leaves as it is."""
    computed, read = net_outputs(net, graph), {value.name for value in graph.inputs}
    unread = (name for name in dict.fromkeys(net.external_output) if name not in read | graph.written.keys())
    graph.inputs.extend(map(Value, unread))
    values = {value.name: value for value in (*graph.inputs, *computed)}
    return [values[name] for name in net.external_output] or computed


def _bind_inputs(
    graph: Graph, net: NetDef, weights: Workspace, inputs: Mapping[str, Spec]
) -> dict[Value, Spec]:
    """Make constants of all that the net reads but `inputs`, and give the values of those."""
    read = {value.name: value for value in graph.inputs}
    for name in inputs:
        if name not in read and name not in net.external_input:
            raise WorkspaceError(f"net {net.name!r} has no input {name!r}{suggestion(name, read)}")
    unknown = []
    for name, value in read.items():
        if name not in inputs and value.is_needed:
            array = weights.fetch_blob(name) if weights.has_blob(name) else None
            if isinstance(array, np.ndarray):
                value.spec, value.constant = Spec.of(array), Tensor(array)
            elif value.is_result or any(node.op.type_name in RULES for node in value.uses):
                unknown.append(name)
    if unknown:
        listed = ", ".join(unknown[:8]) + ", ..." * (len(unknown) > 8)
        raise WorkspaceError(f"the init net does not fill {listed}; give the shape of each input")
    return {read.get(name, Value(name)): given.like() for name, given in inputs.items()}


def _probes(graph: Graph, fed: Mapping[Value, Spec], free: Sequence[Value]) -> list[Probe]:
    """The specs for the given inputs, and then for the other batches of `free` that the net takes."""
    found = {tuple(fed.values()): _infer(graph, fed)}
    for batch in _BATCHES:
        changed = {x: fed[x].like([batch(fed[x].shape[0]), *fed[x].shape[1:]]) for x in free if fed[x].ndim}
        if (key := tuple({**fed, **changed}.values())) not in found:
            with suppress(RecaffeError):
                found[key] = _infer(graph, {**fed, **changed})
    given, *others = found.values()
    return [given, *(probe for probe in others if probe.keys() >= given.keys())]


def _sizes(probes: Sequence[Probe], value: Value) -> list[tuple[int, ...]]:
    """For each axis of a value, its size in each probe."""
    return list(zip(*(probe[value].shape for probe in probes)))


def _translation(graph: Graph, probes: Sequence[Probe]) -> tuple[Writer, Obstacles, bool]:
    """The nodes for the last probe, what is in their way, and whether they serve all the probes.

    A rule may build in a size that follows the batch. Then it writes other nodes for another batch.
    """
    sizes = {x: tuple(n[0] if len(set(n)) == 1 else None for n in _sizes(probes, x)) for x in probes[0]}
    obstacles, outlines = Obstacles(), set()
    # A batch of one is taken for a broadcast axis, which the nodes for a larger one cover.
    plural = [
        p
        for p in probes
        if all(n > 1 for x in graph.inputs if None in sizes.get(x, ()) for n in p[x].shape[:1])
    ]
    with _fixing_side_outputs(graph, probes):
        for probe in [probes[0], *(p for p in plural if p is not probes[0])]:
            for value, known in probe.items():
                value.spec = known
            writer = _written(graph, sizes, obstacles)
            if any(probe is p for p in plural):
                outlines.add(writer.outline())
            if obstacles:
                break
    return writer, obstacles, not obstacles and len(outlines) == 1


@contextmanager
def _fixing_side_outputs(graph: Graph, probes: Sequence[Probe]) -> Iterator[None]:
    """A side output such as Concat's sizes has no counterpart, but may be the same for any batch."""
    sides = [y for node in graph.nodes for y in node.outputs[1:] if y in probes[0] and y.constant is None]
    for value in sides:
        first, *others = (probe[value].data for probe in probes)
        if first is not None and all(other is not None and np.array_equal(first, other) for other in others):
            value.constant = Tensor(first)
    yield
    for value in sides:
        value.constant = None


def _written(graph: Graph, sizes: Mapping[Value, Sizes], obstacles: Obstacles) -> Writer:
    writer = Writer(sizes)
    for node in graph.nodes:
        _translate(writer, node, obstacles)
    for value in graph.results:
        with obstacles.noted(value.producer.origin.type if value.producer else "", value.name):
            spec(value)  # ONNX must be told each output's rank
    return writer


def _infer(graph: Graph, fed: Mapping[Value, Spec]) -> Probe:
    for value, given in fed.items():
        value.spec = given
    for node in graph.nodes:
        if any(value.constant is None for value in node.outputs) and infer_node(graph, node):
            _evaluate(node)
    values = [*fed, *graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    return {value: value.spec for value in values if value.spec}


def _evaluate(node: Node) -> None:
    """Work out now what follows from weights alone, and arithmetic on shapes."""
    arrays = [given.data for given in specs(node.inputs) if given.data is not None]
    if not node.is_pure or len(arrays) < len(node.inputs):
        return
    is_constant = all(value.constant is not None for value in node.inputs)
    if is_constant or all(output.size <= _SHAPE_SIZE for output in specs(node.outputs)):
        with node.origin.error_context():
            for value, array in zip(node.outputs, node.op(*arrays)):
                value.spec, value.constant = Spec.of(array), Tensor(array) if is_constant else None


def _translate(writer: Writer, node: Node, obstacles: Obstacles) -> None:
    wanted = [value for value in node.outputs if value.is_needed and value.constant is None]
    place = node.outputs[0].name if node.outputs else node.origin.name
    for value in node.outputs:
        if value.constant is not None:
            writer.bind(value, constant(array_of(value.constant)))
    if not wanted and not node.op.has_effects:
        return
    if node.op.type_name not in RULES:
        for kind in _lacking(node):
            obstacles.add(kind, place)
        return
    with obstacles.noted(node.origin.type, place):
        writer.outputs = node.outputs
        results = RULES[node.op.type_name](writer, node.op, *node.inputs)
        translated = dict(zip(node.outputs, [results] if isinstance(results, Value) else results))
        for value in wanted:
            require(value in translated, f"ONNX has nothing like its output {value.name!r}")
            writer.bind(value, translated[value])


def _lacking(node: Node) -> Iterator[str]:
    """Its type if that has no rule, and the same for the operators of its sub-nets."""
    if node.op.type_name not in RULES and not (
        isinstance(node.op, Fill) and node.is_pure and not node.inputs
    ):
        yield node.origin.type
    for body in node.bodies.values():
        for inner in body.nodes:
            yield from _lacking(inner)


Dimensions = dict[Value, list[int | str | None]]


def _declarations(
    fed: Iterable[Value], results: list[Value], probes: Sequence[Probe]
) -> tuple[Dimensions, Dimensions]:
    """Free inputs get a symbol each, as nothing says that they share a batch."""
    free = [value for value in fed if len({probe[value] for probe in probes}) > 1]
    symbols = {value: f"{value.name}_batch" if k else "batch" for k, value in enumerate(free)}
    batches = _sizes(probes, free[0])[0] if len(free) == 1 else None

    def declared(value: Value) -> list[int | str | None]:
        axes = _sizes(probes, value)
        return [
            n[0] if len(set(n)) == 1 else symbols.get(value, "batch" if n == batches else None) for n in axes
        ]

    return {x: declared(x) for x in fed}, {y: declared(y) for y in results}
