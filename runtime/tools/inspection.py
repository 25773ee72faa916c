"""What a model is, told without running it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recaffe.operators import Operator, Spec
from recaffe.operators.arrays import count_not_finite
from recaffe.operators.spec import DType
from recaffe.operators.tensor.permutations import Permutation
from recaffe.operators.tensor.shapes import Joint, View
from recaffe.operators.tensor.slicing import Slice
from recaffe.proto import DeviceOption, NetDef, RecaffeError, WorkspaceError
from recaffe.proto.errors import suggestion
from recaffe.runtime.graph.constants import Constant, array_of
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Foreign, Parser, unread_outputs
from recaffe.runtime.graph.placement import device_name
from recaffe.runtime.loading import ModelFiles, Sizes
from recaffe.runtime.predictor import input_names

# With no init net, a blob that is read only through these ports is taken for a parameter.
_PARAMETER_PORTS = {"w", "b", "scale", "bias", "mean", "var", "slope", "anchors"}
# Free sizes are tried as multiples of this, which nets that halve an image five times accept.
_PROBE_STEP = 32


class Sketch(NamedTuple):
    """A tensor's shape and type. A size that is free has its name, or None if it only follows from one."""

    shape: Sizes
    dtype: DType


@dataclass(frozen=True)
class LayerSummary:
    """Whatever depends on data, or on a shape that was not given, is None."""

    index: int
    name: str
    type: str
    output: Sketch | None
    parameters: int | None
    flops: int | None


@dataclass(frozen=True)
class ModelSummary:
    name: str
    inputs: dict[str, Sketch | None]
    outputs: dict[str, Sketch | None]
    parameters: dict[str, Spec | None]
    layers: list[LayerSummary]
    operators: dict[str, int]  # how many of each type, sub-nets included
    devices: dict[str, int]  # how many operators name each
    missing: dict[str, int]  # the types that recaffe lacks, in either net
    free_sizes: list[str]  # the FLOPs are for 1 of each
    not_finite: dict[str, int]  # the parameters that hold NaN or infinity, and how many


class Inspection:
    """A model's graph. Its init net may be large, so that is parsed only when a weight is asked about."""

    def __init__(self, model: ModelFiles) -> None:
        self.model, self.graph = model, Parser(editing=True).parse(model.predict)
        filled = (
            {name for op in model.init.op for name in op.output}
            if model.init
            else {x.name for x in self.graph.inputs if _looks_like_a_parameter(x)}
        )
        self.inputs = input_names(model.predict, self.graph, filled)
        self.outputs = list(model.predict.external_output) or [y.name for y in unread_outputs(self.graph)]
        self.weights = [value for value in self.graph.inputs if value.name not in self.inputs]

    @functools.cached_property
    def _filling(self) -> Graph:
        filling = Parser(editing=True).parse(self.model.init or NetDef())
        infer_what_is_known(filling)
        return filling

    @functools.cached_property
    def filled(self) -> dict[str, Spec]:
        """The weights, and any dummy inputs."""
        return {name: y.spec.like() for name, y in self._filling.written.items() if y.spec}

    def _constant(self, name: str) -> Constant | None:
        value = self._filling.written.get(name)
        return self._filling.constant(value) if value and value.spec else None

    def check_inputs(self, names: Sequence[str]) -> None:
        known = {*self.model.predict.external_input, *(value.name for value in self.graph.inputs)}
        for name in names:
            if name not in known:
                raise WorkspaceError(f"the net has no input {name!r}{suggestion(name, self.inputs)}")

    def infer(self, inputs: Mapping[str, Spec], strict: bool = False) -> dict[Value, Spec]:
        """The specs that follow from these. Shape rules may read the weights, such as a Slice's bounds."""
        self.check_inputs(list(inputs))
        for value in self.weights:
            value.constant = None if value.name in inputs else self._constant(value.name)
        return infer_afresh(self.graph, self.filled | dict(inputs), strict)

    def sketches(self, given: Mapping[str, Spec]) -> dict[Value, Sketch]:
        """For the inputs given, and the others as declared. It leaves the graph with 1 for each free size."""
        free, trials = self.model.free_sizes(given), []
        for factor in (1, 2) if free else ():
            sizes = {name: factor * _PROBE_STEP * (k + 2) for k, name in enumerate(free)}
            trials.append((sizes, self.infer(self.model.completed(given, sizes))))
        specs = self.infer(self.model.completed(given), strict=bool(given) and not free)
        trials.append((dict.fromkeys(free, 1), specs))
        values = {value for _, found in trials for value in found}
        return {
            value: _sketch([(sizes, found[value]) for sizes, found in trials if value in found])
            for value in values
        }

    def not_finite(self) -> dict[str, int]:
        """Of the weights that the init net is sure to give: not those that it draws at random or loads."""
        counts = {}
        for name in (value.name for value in self.weights):
            if (constant := self._constant(name)) is not None and self.filled[name].dtype.kind == "f":
                with contextlib.suppress(RecaffeError):  # one that is too large for the memory
                    counts[name] = count_not_finite(array_of(constant))
        return {name: count for name, count in counts.items() if count}

    def summary(self, given: Mapping[str, Spec]) -> ModelSummary:
        """An input that is neither given nor declared has the shape of the init net's dummy, if any."""
        graph, sketches, weights = self.graph, self.sketches(given), set(self.weights)
        reads = {value.name: sketches.get(value) for value in graph.inputs}
        writes = reads | {name: sketches.get(value) for name, value in graph.written.items()}
        nodes = list(_all_nodes(graph))
        lacking = (n for n in (*_all_nodes(self._filling), *nodes) if isinstance(n.op, Foreign))
        return ModelSummary(
            name=graph.name,
            inputs={name: reads[name] for name in self.inputs},
            outputs={name: writes.get(name) or self._declared(name, given) for name in self.outputs},
            parameters={value.name: value.spec for value in self.weights},
            layers=[_layer(node, weights, sketches) for node in graph.nodes],
            operators=dict(Counter(node.origin.type for node in nodes).most_common()),
            devices=Counter(_device_name(node.origin.device) for node in nodes),
            missing=self.model.lacking or Counter(node.origin.type for node in lacking),
            free_sizes=self.model.free_sizes(given),
            not_finite=self.not_finite(),
        )

    def _declared(self, name: str, given: Mapping[str, Spec]) -> Sketch | None:
        """For an output whose shape depends on data, what an ONNX file says of it."""
        model, bound = self.model, self.model.bound_sizes(given)
        if name not in model.sizes or not (dtype := model.types[name].dtype):
            return None
        if any(spec != model.completed({}, bound).get(key) for key, spec in given.items()):
            return None  # it was said of other inputs
        return Sketch(tuple(bound.get(str(n), n) for n in model.sizes[name]), dtype)


def infer_afresh(graph: Graph, inputs: Mapping[str, Spec], strict: bool = False) -> dict[Value, Spec]:
    """The specs that follow from these inputs, whatever was inferred before."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    for value in values:
        value.spec = None if value.producer else inputs.get(value.name)
        value.constant = None if value.producer else value.constant
    infer_what_is_known(graph, strict)
    return {value: value.spec for value in values if value.spec}


def _sketch(trials: Sequence[tuple[Mapping[str, int], Spec]]) -> Sketch:
    """From a tensor's spec for each choice of the free sizes."""
    first = trials[0][1]
    trials = [(sizes, spec) for sizes, spec in trials if spec.ndim == first.ndim]
    names = {tuple(sizes[name] for sizes, _ in trials): name for name in trials[0][0]}
    axes = zip(*(spec.shape for _, spec in trials))
    return Sketch(tuple(n[0] if len(set(n)) == 1 else names.get(n) for n in axes), first.dtype)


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


def _layer(node: Node, weights: set[Value], sketches: Mapping[Value, Sketch]) -> LayerSummary:
    def known(values: list[Value]) -> list[Spec] | None:
        specs = [value.spec for value in values if value.spec]
        return specs if len(specs) == len(values) else None

    origin, own = node.origin, known([value for value in node.inputs if value in weights])
    reads, writes = known(node.inputs), known(node.outputs)
    follows_from_shapes = writes and all(spec.data is not None for spec in writes)
    is_free = only_moves(node.op) or not node.inputs or follows_from_shapes
    return LayerSummary(
        index=origin.index,
        name=origin.layer,
        type=origin.type,
        output=sketches.get(node.outputs[0]) if node.outputs else None,
        parameters=None if own is None else sum(spec.size for spec in own),
        flops=0 if is_free else node.op.flops(reads, writes) if reads and writes else None,
    )


def _device_name(option: DeviceOption) -> str:
    kind = device_name(option.device_type)
    return f"{kind}:{option.device_id}" if kind in ("CUDA", "HIP") else kind
