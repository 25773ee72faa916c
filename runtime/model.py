"""Model: a function from named arrays to named arrays, which keeps nothing from one call to the next."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.proto import DeviceOption, NetDef, NetSource, WorkspaceError
from recaffe.proto.errors import suggestion
from recaffe.runtime.blob import Blob, feedable
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.graph.devices import find_gpu
from recaffe.runtime.graph.parsing import Parser, unread_outputs
from recaffe.runtime.graph.tensor import UNWRITTEN, DeviceTensor, Tensor
from recaffe.runtime.loading import ModelFiles, TensorType, read_model
from recaffe.runtime.net import Net
from recaffe.runtime.predictor import input_names
from recaffe.runtime.tools.signature import infer_types
from recaffe.runtime.workspace import Workspace


class Model:
    """Loads an init net and a predict net, a Caffe 1 .prototxt and .caffemodel, or one ONNX model.

    Any number of threads may call `run` at once.
    `outputs` names the blobs to give, in place of the net's own outputs. A `device` of "cpu", "cuda" or
    "cuda:1" runs it there, whatever its options say. A model that reads or writes files needs `allow_files`.
    """

    def __init__(
        self,
        model: Any,
        predict_net: NetSource | None = None,
        *,
        outputs: Sequence[str] | None = None,
        device: str | None = None,
        allow_files: bool = False,
    ) -> None:
        files = model if isinstance(model, ModelFiles) else read_model(model, predict_net)
        self._definition, self._declared, init = NetDef(), files.types, files.init or NetDef()
        self._definition.CopyFrom(files.predict)
        for net in () if allow_files else (init, self._definition):
            require_no_files(net)
        self._weights = Workspace(device=device)
        self._weights.run_net_once(init)
        graph = Parser(editing=True).parse(self._definition)
        self._needed = input_names(self._definition, graph, set(self._weights.blobs()))
        if files.onnx is not None:  # none of its weights stands in for an input
            self._needed = [name for name in self._needed if name in files.inputs]
        self._accepted = {*self._definition.external_input, *(value.name for value in graph.inputs)}
        self._input_names = list(dict.fromkeys([*files.inputs, *self._needed]))
        own = self._definition.external_output or [value.name for value in unread_outputs(graph)]
        self._definition.external_output[:] = list(dict.fromkeys(own if outputs is None else outputs))
        for name in set(self._definition.external_output) - self._accepted - graph.written.keys():
            raise WorkspaceError(f"there is no blob {name!r}{suggestion(name, graph.written)}")
        self._start()

    def _start(self) -> None:
        self._code = self._weights._compile(self._definition, inputs=self._input_names)
        self._gpu = find_gpu(DeviceOption(), self._weights.device)
        self._output_names, self._idle = list(self._definition.external_output), list[tuple[Workspace, Net]]()

    def __getstate__(self) -> dict[str, Any]:
        """It carries its weights, so its init net does not run again."""
        blobs = filter(None, map(self._weights.find_blob, self._accepted))
        arrays = {blob.name: tensor.array for blob in blobs if (tensor := blob.read()) is not UNWRITTEN}
        state = {key: value for key, value in vars(self).items() if key not in ("_code", "_gpu", "_idle")}
        return state | {"_weights": (arrays, self._weights.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        arrays, device = state["_weights"]
        self._weights = Workspace(device=device).child({name: Tensor(x) for name, x in arrays.items()})
        self._start()

    @functools.cached_property
    def _types(self) -> dict[str, TensorType]:
        blobs = (self._weights.blob(name) for name in self._weights.blobs())
        known = {blob.name: blob.spec() for blob in blobs if blob.content is not UNWRITTEN}
        return self._declared or infer_types(self._definition, known, self._input_names)

    @functools.cached_property
    def inputs(self) -> dict[str, TensorType]:
        """The type and shape of each input, by name."""
        return {name: self._types.get(name, TensorType()) for name in self._input_names}

    @functools.cached_property
    def outputs(self) -> dict[str, TensorType]:
        """The same for each output."""
        return {name: self._types.get(name, TensorType()) for name in self._output_names}

    def run(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        """The outputs by name. Inputs are read where they are, so they must not change during the call."""
        feeds = self._feeds({**(inputs or {}), **named})
        try:
            workspace, net = session = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._weights, isolated=True)
            workspace, net = session = workspace, workspace._share(self._code, defers=False)
        try:
            with net.trial(list(map(workspace.create_blob, feeds)), list(feeds.values())) as written:
                taken = set(feeds.values())
                return {
                    name: _given_away(workspace.blob(name), written, taken) for name in self._output_names
                }
        finally:
            self._idle.append(session)

    def _feeds(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        for name in inputs.keys() - self._accepted:
            raise WorkspaceError(f"the model has no input {name!r}{suggestion(name, self._accepted)}")
        for name in self._needed:
            if name not in inputs:
                raise WorkspaceError(
                    f"the input {name!r} is missing; the model takes: {', '.join(self._input_names)}"
                )
        arrays = {name: feedable(name, value, self._gpu) for name, value in inputs.items()}
        return {
            name: Tensor(np.require(x, requirements=["C", "A", "E"]))
            if isinstance(x, np.ndarray)
            else DeviceTensor(x)
            for name, x in arrays.items()
        }


def _given_away(blob: Blob, written: Mapping[Blob, Any], taken: set[Tensor]) -> Array:
    """An output's own array if this run made it for that output alone, and otherwise a copy."""
    tensor = blob.read()
    if tensor is UNWRITTEN:
        raise WorkspaceError(f"the run did not write its output {blob.name!r}")
    is_own = tensor.is_pooled and written.get(blob, tensor) is not tensor and tensor not in taken
    taken.add(tensor)
    return tensor.array if is_own or tensor.gpu else tensor.array.copy()
