"""Workspaces, blobs, tensors and nets as the objects that Caffe2's extension module handed out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe import runtime
from recaffe.operators import Array
from recaffe.operators.quantized import quantization_of, quantized_type
from recaffe.proto import NetDef, OperatorDef, WorkspaceError
from recaffe.proto.caffe2_pb2 import PlanDef
from recaffe.proto.tensors import numpy_type
from recaffe.runtime import blob as blobs
from recaffe.runtime import net as nets
from recaffe.runtime.graph.tensor import UNWRITTEN

# Engine preferences hold for the whole process, as they did in Caffe2.
ENGINES = runtime.EnginePreferences()


def as_message(thing: Any) -> Any:
    """The message behind a builder such as core.Net. Anything else is returned as it is."""
    return thing.Proto() if hasattr(type(thing), "Proto") else thing


def as_plan(thing: Any) -> Any:
    """The same, with an ExecutionStep made into a plan."""
    return as_message(thing.as_plan() if hasattr(type(thing), "as_plan") else thing)


class Int8Tensor(NamedTuple):
    """A quantized tensor, whose values are scale * (data - zero_point). It can be fed as well as fetched."""

    data: Array
    scale: float
    zero_point: int


class TensorCPU:
    """A blob's tensor, as Python operators and `Blob.tensor` give it."""

    def __init__(self, blob: blobs.Blob) -> None:
        self._blob = blob

    @property
    def data(self) -> Array:
        """The blob's own memory: runs see what is written to it."""
        return self._blob.expose()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._blob.spec().shape

    def feed(self, array: Array) -> None:
        self._blob.feed(blobs.feedable(self._blob.name, array))

    def fetch(self) -> Any:
        return self._blob.fetch()

    def init(self, dims: Sequence[int], data_type: int) -> None:
        if numpy_type(data_type).hasobject:
            raise WorkspaceError("a tensor of strings cannot be filled in place; feed it")
        self._blob.feed(np.zeros(dims, numpy_type(data_type)))

    def reshape(self, dims: Sequence[int]) -> None:
        """As in Caffe2 the size may change, and then the values are lost. A new tensor is float32."""
        old = self._blob.read()
        if old is not UNWRITTEN and old.spec.size == math.prod(dims):
            self._blob.feed(old.array.reshape(dims))
        else:
            self._blob.feed(np.zeros(dims, np.float32 if old is UNWRITTEN else old.spec.dtype))


class Blob:
    def __init__(self, workspace: runtime.Workspace, name: str) -> None:
        self._workspace, self._blob = workspace, workspace.blob(name)

    def feed(self, arg: Any, device_option: Any = None) -> bool:
        self._workspace.feed_blob(self._blob.name, arg, device_option)
        return True

    def fetch(self) -> Any:
        return self._blob.fetch()

    def is_tensor(self) -> bool:
        return isinstance(self.fetch(), np.ndarray)

    def tensor(self) -> TensorCPU:
        return TensorCPU(self._blob)

    as_tensor = tensor

    def serialize(self, name: str) -> bytes:
        return self._workspace.serialize_blob(self._blob.name, name)

    def deserialize(self, data: bytes) -> None:
        self._workspace.deserialize_blob(self._blob.name, data)


class Net:
    def __init__(self, net: nets.Net) -> None:
        self._net = net

    def run(self) -> None:
        self._net.run()

    def cancel(self) -> None:
        self._net.cancel()


class _Current:
    """`Workspace.current`, which is read from the class."""

    def __get__(self, instance: object, owner: type) -> "Workspace":
        return NAMED.workspaces[NAMED.current]


class Workspace:
    """A workspace that is used directly, not by switching to it."""

    current = _Current()

    def __init__(self, parent: "Workspace | None" = None) -> None:
        self.inner: runtime.Workspace = runtime.Workspace(parent.inner if parent else None, engines=ENGINES)

    @classmethod
    def around(cls, inner: runtime.Workspace) -> "Workspace":
        handle = cls.__new__(cls)
        handle.inner = inner
        return handle

    @property
    def blobs(self) -> dict[str, Blob]:
        return {name: Blob(self.inner, name) for name in self.inner.blobs()}

    @property
    def nets(self) -> dict[str, Net]:
        return {name: Net(self.inner.net(name)) for name in self.inner.nets()}

    def create_blob(self, name: Any) -> Blob:
        return Blob(self.inner, self.inner.create_blob(str(name)).name)

    def has_blob(self, name: Any) -> bool:
        return self.inner.has_blob(str(name))

    def remove_blob(self, name: Any) -> bool:
        return self.inner.remove_blob(str(name))

    def feed_blob(self, name: Any, arr: Any, device_option: Any = None) -> bool:
        if isinstance(arr, Int8Tensor):
            arr = arr.data.view(quantized_type(arr.data.dtype, arr.scale, arr.zero_point))
        self.inner.feed_blob(str(name), arr, device_option)
        return True

    def fetch_blob(self, name: Any) -> Any:
        value = self.inner.fetch_blob(str(name))
        if type(value) is not bytes and value.dtype.kind == "V" and quantization_of(value.dtype):
            raise TypeError(f"blob {str(name)!r} is quantized; fetch it with FetchInt8Blob")
        return value

    def fetch_int8_blob(self, name: Any) -> Int8Tensor:
        quantization = quantization_of(self.inner.blob(str(name)).spec().dtype)
        if quantization is None:
            raise TypeError(f"blob {str(name)!r} is not quantized; fetch it with FetchBlob")
        data = self.inner.fetch_blob(str(name)).view(quantization.storage)
        return Int8Tensor(data, quantization.scale, quantization.zero_point)

    def create_net(self, net: Any, overwrite: bool = False) -> Net:
        if isinstance(net, str):
            raise TypeError("expected a net or its bytes, got a str")
        return Net(self.inner.create_net(as_message(net), overwrite))

    def run(self, obj: Any) -> None:
        """Run a plan, a step, a net or an operator once."""
        message = as_plan(obj)
        if isinstance(message, PlanDef):
            self.inner.run_plan(message)
        elif isinstance(message, OperatorDef):
            self.inner.run_operator_once(message)
        elif isinstance(message, NetDef):
            self.inner.run_net_once(message)
        else:
            raise ValueError(f"cannot run a {type(obj).__name__}")


class _Named:
    """The workspaces that scripts switch between."""

    def __init__(self) -> None:
        self.workspaces, self.current = {"default": Workspace()}, "default"


NAMED = _Named()
