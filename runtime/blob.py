"""What a workspace holds: named blobs, and the tensors in them."""

import sys
from typing import Any, Protocol

import numpy as np

from recaffe.operators.buffer import address_of, aligned_empty
from recaffe.operators.device import DLPACK_CUDA, Device, DeviceArray
from recaffe.operators.quantized import quantization_of
from recaffe.operators.spec import Array, DType, Shape, Spec
from recaffe.proto import FormatError, TensorProto, WorkspaceError, from_tensor_proto
from recaffe.proto.tensors import plain_array


class Tensor:
    """A C-contiguous array that is never written again. A new value is always a new Tensor.

    That is why a plan can tell by identity whether its weights changed, and why a run can put off
    computing a blob and still give the value that belongs to that run.
    """

    __slots__ = ("_address", "key", "storage")

    def __init__(self, array: Array, address: int = 0) -> None:
        self.storage: Any = array
        self.key: tuple[Shape, DType, Device | None] = (array.shape, array.dtype, None)
        self._address = address

    @property
    def array(self) -> Array:
        return self.storage  # type: ignore[no-any-return]

    @property
    def address(self) -> int:
        self._address = self._address or address_of(self.array)
        return self._address

    @property
    def spec(self) -> Spec:
        return Spec(*self.key[:2])

    @property
    def gpu(self) -> Device | None:
        return self.key[2]


class DeviceTensor(Tensor):
    """A tensor in a GPU's memory."""

    __slots__ = ()

    def __init__(self, array: DeviceArray) -> None:
        self.storage, self.key, self._address = array, (array.shape, array.dtype, array.device), -1

    @property
    def array(self) -> Array:
        """A copy on the host."""
        return self.storage.device.download(self.storage)  # type: ignore[no-any-return]


# Stands for a blob that nothing has written.
UNWRITTEN = Tensor(np.empty((), "V1"))


def holding(content: object) -> Array:
    """An array of one object and no axes."""
    array = np.empty((), object)
    array[()] = content
    return array


def placed(array: Array, gpu: Device | None) -> Tensor:
    """A tensor for an array that nothing else will write. Strings stay on the host."""
    return DeviceTensor(gpu.upload(array)) if gpu and not array.dtype.hasobject else Tensor(array)


class Recycler:
    """Hands out arrays again once nothing refers to them. Fresh memory would cost a page fault per page."""

    _MOST = 3  # the blob's, the one that deferred blobs still need, and the one being written

    def __init__(self) -> None:
        self._key: tuple[Shape, DType] | None = None
        self._arrays: list[tuple[Array, int]] = []
        self._unshared = (0, 0)

    def take(self, shape: Shape, dtype: DType) -> Tensor:
        """An uninitialized tensor, for the caller to fill before anyone else sees it."""
        if self._key != (shape, dtype):
            self._key, self._arrays = (shape, dtype), []
        for entry in self._arrays:
            if _references(entry) == self._unshared:
                return Tensor(*entry)
        array = aligned_empty(shape, dtype)
        entry = (array, address_of(array))
        del array
        self._unshared = _references(entry)
        self._arrays = [*self._arrays, entry][-self._MOST :]
        return Tensor(*entry)


def _references(entry: tuple[Array, int]) -> tuple[int, int]:
    """Views refer to the allocation, not to the array, so both are counted."""
    return sys.getrefcount(entry[0]), sys.getrefcount(entry[0].base)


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

    __slots__ = ("_recycler", "content", "name")

    def __init__(self, name: str, content: Tensor | Pending = UNWRITTEN) -> None:
        self.name = name
        self.content = content
        self._recycler: Recycler | None = None

    def read(self) -> Tensor:
        content = self.content
        return content if isinstance(content, Tensor) else content.resolve(self.name)

    def clear(self) -> None:
        self.content, self._recycler = UNWRITTEN, None

    def feed(self, array: Array | DeviceArray) -> None:
        """Store what `feedable` gave: a copy if it is on the host, and otherwise the array itself."""
        if isinstance(array, DeviceArray):
            self.content = DeviceTensor(array)
        elif array.dtype.hasobject:
            self.content = Tensor(array)
        else:
            self._recycler = self._recycler or Recycler()
            tensor = self._recycler.take(array.shape, array.dtype)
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
