"""What a workspace holds: named blobs, and what may be fed to them."""

from typing import Any, Protocol

import numpy as np

from recaffe.operators.backend.device import DLPACK_CUDA, Device, DeviceArray
from recaffe.operators.quantized import quantization_of
from recaffe.operators.spec import Array
from recaffe.proto import FormatError, TensorProto, WorkspaceError, from_tensor_proto
from recaffe.proto.tensors import plain_array
from recaffe.runtime.execute.buffer_pool import BufferPool
from recaffe.runtime.graph.tensor import UNWRITTEN, DeviceTensor, Tensor


class Pending(Protocol):
    """Content that becomes a tensor when it is read."""

    def resolve(self, name: str) -> Tensor: ...


class Exposed:
    """An array that the user may write to, so each reader gets a copy."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def resolve(self, name: str) -> Tensor:
        return Tensor(self.array.copy())


class Blob:
    """A named place for a tensor. A string or a database reader is held as an array with no axes."""

    __slots__ = ("_pool", "content", "name")

    def __init__(self, name: str, content: Tensor | Pending = UNWRITTEN) -> None:
        self.name = name
        self.content = content
        self._pool: BufferPool | None = None

    def read(self) -> Tensor:
        content = self.content
        return content if isinstance(content, Tensor) else content.resolve(self.name)

    def clear(self) -> None:
        self.content, self._pool = UNWRITTEN, None

    def feed(self, array: Array | DeviceArray) -> None:
        """Store what `feedable` gave: a copy if it is on the host, and otherwise the array itself."""
        if isinstance(array, DeviceArray):
            self.content = DeviceTensor(array)
        elif array.dtype.hasobject:
            self.content = Tensor(array)
        else:
            self._pool = self._pool or BufferPool()
            tensor = self._pool.take(array.shape, array.dtype)
            np.copyto(tensor.array, array)
            self.content = tensor

    def fetch(self) -> Any:
        """A copy of the array, or a string's bytes."""
        tensor = self.read()
        if tensor is UNWRITTEN:
            return f"{self.name}, a blob that nothing has written (uninitialized).".encode()
        array = tensor.array
        if array.dtype.hasobject and not array.ndim:
            content = array.item()
            return content if isinstance(content, bytes) else f"{self.name}, a database reader.".encode()
        return array if tensor.gpu else array.copy()

    def expose(self) -> Array:
        """The blob's own array. Writes to it are seen by later runs, until the blob is next written."""
        if not isinstance(self.content, Exposed):
            tensor = self.read()
            if tensor is UNWRITTEN:
                raise WorkspaceError(f"blob {self.name!r} holds no tensor yet")
            self.content = Exposed(tensor.array.copy())
        return self.content.array


def is_on_a_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA


def feedable(name: str, value: Any, gpu: Device | None = None) -> Array | DeviceArray:
    """`value` in a type that a blob can hold. On a GPU it is a copy. Strings stay on the host."""
    if gpu and is_on_a_gpu(value):
        return gpu.copy(value)
    array = _on_the_host(name, value)
    return gpu.upload(array) if gpu and not array.dtype.hasobject else array


def _on_the_host(name: str, value: Any) -> Array:
    if isinstance(value, DeviceArray):
        return value.device.download(value)
    if is_on_a_gpu(value):
        raise WorkspaceError(
            f"cannot feed a GPU array to blob {name!r} on the CPU; copy it to the host first"
        )
    if isinstance(value, TensorProto):
        return from_tensor_proto(value)
    if isinstance(value, str | bytes):
        value = np.array(value, object)
    elif not isinstance(value, np.ndarray):
        is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
        if isinstance(value, np.generic) or not (is_array or hasattr(value, "__dlpack__")):
            raise WorkspaceError(
                f"cannot feed a {type(value).__name__} to blob {name!r}; make it a NumPy array"
            )
        value = np.asarray(value) if is_array else np.from_dlpack(value)
    if quantization_of(value.dtype):
        return value  # type: ignore[no-any-return]
    if value.dtype.kind not in "fiubSUO" or (value.dtype.kind == "f" and value.dtype.itemsize > 8):
        raise WorkspaceError(f"cannot feed an array of {value.dtype} to blob {name!r}")
    try:
        return plain_array(value)
    except FormatError as error:
        raise WorkspaceError(f"cannot feed blob {name!r}: {error}") from None
