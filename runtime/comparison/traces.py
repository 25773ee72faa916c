"""One run of a model, with the value of every write to every blob."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from recaffe.operators import Array, Operator
from recaffe.proto import NetDef
from recaffe.runtime.execute.tracing import Traced
from recaffe.runtime.graph.ir import Origin
from recaffe.runtime.graph.placement import REFERENCE, EnginePreferences
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.workspace import Workspace


@dataclass(eq=False)
class Write:
    """One value of a blob. An input or a weight has no layer."""

    name: str
    array: Array
    layer: "Layer | None" = None
    is_weight: bool = False


@dataclass(eq=False)
class Layer:
    origin: Origin
    op: Operator
    is_pure: bool  # its reference can give its outputs again
    inputs: list[Write]
    outputs: dict[int, Write] = field(default_factory=dict)  # by position

    def __str__(self) -> str:
        return f"{self.origin.layer} ({self.origin.type} {self.origin.label})"

    @property
    def outermost(self) -> int:
        """Its index in the net, or that of the If that it is in."""
        origin = self.origin
        while origin.parent:
            origin = origin.parent
        return origin.index


class _ReferenceOnly(EnginePreferences):
    def choose(self, type_name: str, listed: str, device_type: int) -> str | None:
        return REFERENCE


class Trace:
    """`engine` is a device, "reference", or None for the devices that the nets name.

    The layers of an If are among the others. A loop is one layer.
    """

    def __init__(self, inspection: Inspection, inputs: Mapping[str, Array], engine: str | None) -> None:
        self.inspection, self.fed = inspection, inputs
        self.layers: list[Layer] = []
        self.sources: dict[str, Write] = {}  # the inputs and weights that were read
        self.latest: dict[str, Write] = {}
        model, is_reference = inspection.model, engine == "reference"
        self.weights = Workspace(
            device="cpu" if is_reference else engine, engines=_ReferenceOnly() if is_reference else None
        )
        self.weights.run_net_once(_seeded(model.init or NetDef()))
        workspace = Workspace(self.weights, isolated=True)
        for name, array in inputs.items():
            workspace.feed_blob(name, array)
        for traced in workspace._traced(_seeded(model.predict)):
            self._add(traced)
        self.outputs = [self.latest[name] for name in inspection.outputs if name in self.latest]

    def _add(self, traced: Traced) -> None:
        node = traced.node
        for value, tensor in zip(node.inputs, traced.inputs):
            if value.name not in self.latest and _has_values(tensor):
                source = Write(value.name, tensor.array, is_weight=value.name not in self.fed)
                self.sources[value.name] = self.latest[value.name] = source
        inputs = [self.latest[value.name] for value in node.inputs if value.name in self.latest]
        is_pure = node.is_pure and not node.bodies and len(inputs) == len(node.inputs)
        self.layers.append(layer := Layer(node.origin, node.op, is_pure, inputs))
        for position, (value, written) in enumerate(zip(node.outputs, traced.outputs)):
            self.latest.pop(value.name, None)
            if written and _has_values(written):
                layer.outputs[position] = self.latest[value.name] = Write(value.name, written.array, layer)


def _has_values(tensor: Tensor) -> bool:
    """Unlike a queue or a mutex."""
    return tensor is not UNWRITTEN and isinstance(tensor.held, bytes | None)


def _seeded(net: NetDef) -> NetDef:
    """So that two runs draw the same random weights and masks."""
    if net.device_option.HasField("random_seed"):
        return net
    copy = NetDef()
    copy.CopyFrom(net)
    copy.device_option.random_seed = 0
    return copy
