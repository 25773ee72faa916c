"""What a model is, told without running it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from recaffe.operators import Operator, Spec
from recaffe.operators.tensor.permutations import Permutation
from recaffe.operators.tensor.shapes import Joint, View
from recaffe.operators.tensor.slicing import Slice
from recaffe.proto import DeviceOption, NetDef, WorkspaceError
from recaffe.proto.errors import suggestion
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Foreign, Parser, unread_outputs
from recaffe.runtime.graph.placement import device_name
from recaffe.runtime.inference import infer_shapes
from recaffe.runtime.predictor import input_names

# With no init net, a blob that is read only through these ports is taken for a parameter.
_PARAMETER_PORTS = {"w", "b", "scale", "bias", "mean", "var", "slope", "anchors"}


@dataclass(frozen=True)
class LayerSummary:
    """Whatever depends on data, or on a shape that was not given, is None."""

    index: int
    name: str
    type: str
    output: Spec | None
    parameters: int | None
    flops: int | None


@dataclass(frozen=True)
class ModelSummary:
    name: str
    inputs: dict[str, Spec | None]
    outputs: dict[str, Spec | None]
    parameters: dict[str, Spec | None]
    layers: list[LayerSummary]
    operators: dict[str, int]  # how many of each type, sub-nets included
    devices: dict[str, int]  # how many operators name each
    missing: dict[str, int]  # the types that recaffe lacks, in either net


def summarize(
    predict: NetDef, init: NetDef | None = None, inputs: Mapping[str, Spec] | None = None
) -> ModelSummary:
    """`inputs` gives the shapes to assume. Without it, those of the init net's dummy inputs are used."""
    graph, filling = Parser(editing=True).parse(predict), Parser(editing=True).parse(init or NetDef())
    filled = filling.written if init else {x.name for x in graph.inputs if _looks_like_a_parameter(x)}
    fed = input_names(predict, graph, filled)
    given = dict(inputs or {})
    if "" in given and fed:
        given[fed[0]] = given.pop("")
    for name in given.keys() - {*predict.external_input, *(value.name for value in graph.inputs)}:
        raise WorkspaceError(f"the net has no input {name!r}{suggestion(name, fed)}")
    known = infer_shapes([init or NetDef()], {}) | given
    for value in graph.inputs:
        value.spec = known.get(value.name)
    infer_what_is_known(graph, strict=bool(given))
    weights = {value for value in graph.inputs if value.name not in fed}
    outputs = predict.external_output or [value.name for value in unread_outputs(graph)]
    nodes = list(_all_nodes(graph))
    return ModelSummary(
        name=predict.name,
        inputs={name: known.get(name) for name in fed},
        outputs={name: graph.written[name].spec if name in graph.written else None for name in outputs},
        parameters={value.name: value.spec for value in graph.inputs if value in weights},
        layers=[_layer(node, weights) for node in graph.nodes],
        operators=dict(Counter(node.origin.type for node in nodes).most_common()),
        devices=Counter(_device_name(node.origin.device) for node in nodes),
        missing=Counter(n.origin.type for n in (*_all_nodes(filling), *nodes) if isinstance(n.op, Foreign)),
    )


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies.values():
            yield from _all_nodes(body)


def _looks_like_a_parameter(value: Value) -> bool:
    def is_weight_of(node: Node) -> bool:
        inner = [x for body in node.bodies.values() for x in body.inputs if x.name == value.name]
        if inner:
            return all(map(_looks_like_a_parameter, inner))
        position, ports = node.inputs.index(value), node.op.signature.inputs
        if isinstance(node.op, Foreign):
            return position > 0
        return position > 0 and ports[min(position, len(ports) - 1)].name in _PARAMETER_PORTS

    return all(map(is_weight_of, value.uses))


def only_moves(op: Operator) -> bool:
    return isinstance(op, View | Permutation | Joint | Slice)


def _layer(node: Node, weights: set[Value]) -> LayerSummary:
    def known(values: list[Value]) -> list[Spec] | None:
        specs = [value.spec for value in values if value.spec]
        return specs if len(specs) == len(values) else None

    origin, own = node.origin, known([value for value in node.inputs if value in weights])
    reads, writes = known(node.inputs), known(node.outputs)
    is_free = only_moves(node.op) or not node.inputs
    return LayerSummary(
        index=origin.index,
        name=origin.name or next(iter(origin.outputs), ""),
        type=origin.type,
        output=node.outputs[0].spec if node.outputs else None,
        parameters=None if own is None else sum(spec.size for spec in own),
        flops=0 if is_free else node.op.flops(reads, writes) if reads and writes else None,
    )


def _device_name(option: DeviceOption) -> str:
    kind = device_name(option.device_type)
    return f"{kind}:{option.device_id}" if kind in ("CUDA", "HIP") else kind
