"""What a workspace holds: named blobs, and what may be fed to them."""

import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from recaffe.operators.backend.device import DLPACK_CUDA, Device, DeviceArray
from recaffe.operators.quantized import quantization_of
from recaffe.operators.spec import Array, Spec
from recaffe.proto import FormatError, TensorProto, WorkspaceError, from_tensor_proto
from recaffe.proto.tensors import plain_array
from recaffe.runtime.graph.buffer_pool import BufferPool
from recaffe.runtime.graph.tensor import UNWRITTEN, DeviceTensor, Tensor

_CONTENT = itertools.repeat("content")

# Atomic operators are short and hold the GIL, so one lock serves them all. A mutex blob is a placeholder.
ATOMIC = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=ATOMIC.acquire, after_in_parent=ATOMIC.release, after_in_child=ATOMIC.release)


class Changes:
    """A token that is replaced whenever a watched blob is written, or any blob is added or removed.

    That is done both before the change, in case Ctrl-C comes next, and after it, for other threads.
    """

    __slots__ = ("token",)

    def __enter__(self) -> None:
        self.token = object()

    def __exit__(self, *_: object) -> None:
        self.token = object()


CHANGES = Changes()
CHANGES.token = object()


class Pending(Protocol):
    """Content that becomes a tensor when it is read."""

    def resolve(self, name: str) -> Tensor: ...
    def spec(self, name: str) -> Spec: ...

    def snapshot(self) -> "Pending":
        """The same for another blob to hold, which later runs leave as it is."""


class Exposed(Pending):
    """An array that the user may write to, so each reader gets a copy."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def resolve(self, name: str) -> Tensor:
        return Tensor(self.array.copy())

    def spec(self, name: str) -> Spec:
        return Spec(self.array.shape, self.array.dtype)

    def snapshot(self) -> Pending:
        return self


class Journal(dict[Any, Any]):
    """What blobs held before a run wrote them."""

    def __init__(self) -> None:
        self.atomic: dict[Blob, tuple[Any, Any]] = {}  # before and after the run's atomic operators

    def commit(self) -> None:
        self.clear()
        self.atomic.clear()

    def roll_back(self) -> None:
        store_all(list(self), list(self.values()))
        if self.atomic:
            with ATOMIC:  # what another thread has built on has to stand
                own = {blob: old for blob, (old, new) in self.atomic.items() if blob.content is new}
                store_all(list(own), list(own.values()))


def store_all(blobs: Sequence[Any], contents: Sequence[Any], journal: Journal | None = None) -> None:
    """Write several blobs in one step. The loop is in C, where Ctrl-C cannot come between."""
    for blob in blobs:
        if journal is not None:
            journal.setdefault(blob, blob.content)
        if blob.is_watched:
            CHANGES.token = object()
    any(map(setattr, blobs, _CONTENT, contents))
    for blob in blobs:
        if blob.is_watched:
            blob.is_watched, CHANGES.token = False, object()


class Blob:
    """A named place for a tensor. A string or a resource is held as an array with no axes."""

    __slots__ = ("__weakref__", "_pool", "content", "is_watched", "name")

    def __init__(self, name: str, content: Tensor | Pending = UNWRITTEN) -> None:
        self.name, self.content = name, content
        self.is_watched = False  # some net will not look at it again until it is told of a change
        self._pool = BufferPool()

    def read(self) -> Tensor:
        content = self.content
        return content if isinstance(content, Tensor) else content.resolve(self.name)

    def spec(self) -> Spec:
        """Its shape and type. For a deferred blob that seldom takes computing it."""
        return self.content.spec if isinstance(self.content, Tensor) else self.content.spec(self.name)

    def snapshot(self) -> Tensor | Pending:
        return self.content if isinstance(self.content, Tensor) else self.content.snapshot()

    def write(self, content: Tensor | Pending) -> None:
        if self.is_watched:
            CHANGES.token = object()
        self.content = content
        if self.is_watched:
            self.is_watched, CHANGES.token = False, object()

    def clear(self) -> None:
        self.write(UNWRITTEN)
        self._pool = BufferPool()

    def feed(self, array: Array | DeviceArray) -> None:
        """Store what `feedable` gave: a copy if it is on the host, and otherwise the array itself."""
        if isinstance(array, DeviceArray):
            self.write(DeviceTensor(array))
        elif array.dtype.hasobject:
            self.write(Tensor(array))
        else:
            self.copy_in(array)

    def copy_in(self, array: Array) -> None:
        tensor = self._pool.take((array.shape, array.dtype, None))
        tensor.storage[...] = array
        self.write(tensor)

    def fetch(self) -> Any:
        """A copy of the array, or a string's bytes."""
        tensor = self.content if type(self.content) is Tensor else self.read()
        if tensor is UNWRITTEN:
            return f"{self.name}, a blob that nothing has written (uninitialized).".encode()
        array = tensor.storage if type(tensor) is Tensor else tensor.array
        if not array.ndim and array.dtype.hasobject:
            content = array.item()
            kind = getattr(content, "description", "a database reader")
            return content if isinstance(content, bytes) else f"{self.name}, {kind}.".encode()
        return array if type(tensor) is DeviceTensor else array.copy()

    def expose(self) -> Array:
        """The blob's own array. Writes to it are seen by later runs, until the blob is next written."""
        if not isinstance(self.content, Exposed):
            tensor = self.read()
            if tensor is UNWRITTEN:
                raise WorkspaceError(f"blob {self.name!r} holds no tensor yet")
            self.write(Exposed(tensor.array.copy()))
        assert isinstance(self.content, Exposed)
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
