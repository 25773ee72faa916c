"""Running ONNX models, through ONNX's backend interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caffe2.python.onnx.workspace import Workspace
from recaffe import runtime
from recaffe.proto import DeviceError, NetDef, RecaffeError, WorkspaceError
from recaffe.runtime import Predictor, set_device
from recaffe.runtime.graph.devices import parse_device
from recaffe.runtime.onnx import ModelSource, from_onnx  # before onnx, to say how to install that

from onnx import GraphProto, NodeProto, defs, helper  # isort: skip
from onnx.backend.base import Backend, BackendRep, namedtupledict  # isort: skip

__all__ = [
    "Caffe2Backend",
    "Caffe2Rep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

# What a bare graph is taken for: the last opset that Caffe2 knew.
_GRAPH_OPSET = 9


class Caffe2Rep(BackendRep):
    """A model that is ready to run. `uninitialized` names its inputs."""

    def __init__(self, init_net: NetDef, predict_net: NetDef, device: str = "CPU") -> None:
        self.init_net, self.predict_net = init_net, predict_net
        self._predictor = Predictor(init_net, predict_net, device=device.lower())
        self.workspace = Workspace(self._predictor.workspace)
        weights = {name for op in init_net.op for name in op.output}
        self.uninitialized = [name for name in predict_net.external_input if name not in weights]
        self._outputs = namedtupledict("Outputs", list(predict_net.external_output))

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of inputs, a dict of them, or one array."""
        if not isinstance(inputs, Mapping):
            inputs = _by_position(
                self.uninitialized, inputs if isinstance(inputs, list | tuple) else [inputs]
            )
        return self._outputs(*self._predictor.run({name: _array(x) for name, x in inputs.items()}))


def _by_position(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    if len(inputs) != len(names):
        raise WorkspaceError(
            f"got {len(inputs)} inputs, but the model takes {len(names)}: {', '.join(names)}"
        )
    return dict(zip(names, inputs))


def _array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.generic) else value


class Caffe2Backend(Backend):
    """A device is "CPU", "CUDA" or "CUDA:1"."""

    @classmethod
    def onnx_graph_to_caffe2_net(
        cls, model: ModelSource | GraphProto, device: str = "CPU", opset_version: int = _GRAPH_OPSET
    ) -> tuple[NetDef, NetDef]:
        """The init net and the predict net."""
        if isinstance(model, GraphProto):
            model = helper.make_model(model, opset_imports=[helper.make_opsetid("", opset_version)])
        init, predict = from_onnx(model)
        if device.upper() == "CPU":
            return init, predict
        option = parse_device(device.lower())
        return set_device(init, option), set_device(predict, option)

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **_: Any) -> Caffe2Rep:
        return Caffe2Rep(*cls.onnx_graph_to_caffe2_net(model, device), device)

    @classmethod
    def run_node(  # type: ignore[override]
        cls, node: NodeProto, inputs: Any, device: str = "CPU", opset_version: int | None = None, **_: Any
    ) -> tuple[Any, ...]:
        """Run one node, by default at the newest opset."""
        named = inputs if isinstance(inputs, Mapping) else _by_position([n for n in node.input if n], inputs)
        arrays = {name: np.asarray(x) for name, x in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", declared, outputs)
        nets = cls.onnx_graph_to_caffe2_net(graph, device, opset_version or defs.onnx_opset_version())
        return Caffe2Rep(*nets, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            runtime.Workspace(device=device.lower())
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **_: Any) -> bool:
        try:
            from_onnx(model)
        except RecaffeError:
            return False
        return cls.supports_device(device)


prepare = Caffe2Backend.prepare
run_model = Caffe2Backend.run_model
run_node = Caffe2Backend.run_node
supports_device = Caffe2Backend.supports_device
is_compatible = Caffe2Backend.is_compatible
