"""From a Caffe2 model to an ONNX one."""

from collections.abc import Iterator, Mapping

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
from recaffe.runtime.onnx import export_layers, export_rules  # noqa: F401  (they fill RULES)
from recaffe.runtime.onnx.obstacles import Obstacles
from recaffe.runtime.onnx.writer import RULES, Sizes, Writer, constant, spec
from recaffe.runtime.predictor import load_pair
from recaffe.runtime.version import VERSION
from recaffe.runtime.workspace import Workspace

OPSET, _IR_VERSION = 21, 10
_SHAPE_SIZE = 256  # no larger tensor is taken to be a shape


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
    sizes = _find_sizes(graph, fed)
    writer, obstacles = Writer(sizes), Obstacles()
    for node in graph.nodes:
        _translate(writer, node, obstacles)
    for value in graph.results:
        with obstacles.noted(value.producer.origin.type if value.producer else "", value.name):
            spec(value)  # ONNX must be told each output's rank
    obstacles.check(f"cannot export net {net.name!r} to ONNX")

    model = ModelProto(ir_version=_IR_VERSION, producer_name="recaffe", producer_version=VERSION)
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.graph.name = net.name or "net"
    writer.write(model.graph, *_declarations(fed, graph.results, sizes))
    return model


def _graph(net: NetDef) -> Graph:
    graph = Parser(editing=True).parse(net)
    graph.set_results(net_outputs(net, graph))
    require(graph.results, f"net {net.name!r} computes no outputs")
    graph.sweep(lambda graph, node: node.op.type_name not in RULES and decompose(graph, node))
    remove_dead_operators(graph)
    return graph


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
        if name not in inputs and value.uses:
            array = weights.fetch_blob(name) if weights.has_blob(name) else None
            if isinstance(array, np.ndarray):
                value.spec, value.constant = Spec.of(array), Tensor(array)
            elif any(node.op.type_name in RULES for node in value.uses):
                unknown.append(name)
    if unknown:
        listed = ", ".join(unknown[:8]) + ", ..." * (len(unknown) > 8)
        raise WorkspaceError(f"the init net does not fill {listed}; give the shape of each input")
    return {read.get(name, Value(name)): given.like() for name, given in inputs.items()}


def _find_sizes(graph: Graph, fed: Mapping[Value, Spec]) -> dict[Value, Sizes]:
    """Tell which sizes follow the batch, by comparing the shapes for two batches.

    Values keep the specs of the larger, in which no batch axis can be mistaken for a broadcast one.
    """
    given = probed = _infer(graph, fed)
    for free in (list(fed), list(fed)[:1], []):
        doubled = {
            x: fed[x].like([2 * max(n, 1) for n in fed[x].shape[:1]] + [*fed[x].shape[1:]]) for x in free
        }
        try:
            probed = _infer(graph, {**fed, **doubled})
            break
        except RecaffeError:
            continue
    # A side output such as Concat's sizes has no counterpart, but may be the same for any batch.
    for value in (side for node in graph.nodes for side in node.outputs[1:] if side in given):
        first, second = given[value].data, probed[value].data
        if first is not None and second is not None and np.array_equal(first, second):
            value.constant = Tensor(first)
    pairs = ((value, zip(given[value].shape, probed[value].shape)) for value in given)
    return {value: tuple(n if n == other else None for n, other in pair) for value, pair in pairs}


def _infer(graph: Graph, fed: Mapping[Value, Spec]) -> dict[Value, Spec]:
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
    fed: Mapping[Value, Spec], results: list[Value], sizes: Mapping[Value, Sizes]
) -> tuple[Dimensions, Dimensions]:
    """Free inputs get a symbol each, as nothing says that they share a batch."""
    free = [value for value in fed if None in sizes[value]]
    symbols = {value: f"{value.name}_batch" if k else "batch" for k, value in enumerate(free)}
    batch = spec(free[0]).shape[0] if len(free) == 1 else None
    return (
        {value: [symbols[value] if n is None else n for n in sizes[value]] for value in fed},
        {
            y: ["batch" if n is None and m == batch else n for n, m in zip(sizes[y], spec(y).shape)]
            for y in results
        },
    )
