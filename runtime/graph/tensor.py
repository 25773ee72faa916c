"""The values that blobs hold and that nets pass about."""

from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import address_of
from recaffe.operators.backend.device import Device, DeviceArray
from recaffe.operators.spec import Array, DType, Shape, Spec

Key = tuple[Shape, DType, Device | None]


class Tensor:
    """A C-contiguous array that is never written again. A new value is always a new Tensor.

    That is why an executable can tell by identity whether its weights changed, and why a run can put off
    computing a blob and still give the value that belongs to that run.
    """

    __slots__ = ("address", "key", "origin", "storage")
    origin: int  # for one from a pool, the address of its allocation

    def __init__(self, array: Array, address: int = 0) -> None:
        self.storage: Any = array
        self.key: Key = (array.shape, array.dtype, None)
        self.address = address or address_of(array)

    @property
    def array(self) -> Array:
        return self.storage  # type: ignore[no-any-return]

    @property
    def spec(self) -> Spec:
        return Spec(*self.key[:2])

    @property
    def held(self) -> object:
        """The string or resource that it stands for, or None."""
        return self.array.item() if self.key[1].hasobject and not self.key[0] else None

    @property
    def is_pooled(self) -> bool:
        return hasattr(self, "origin")

    @property
    def gpu(self) -> Device | None:
        return self.key[2]


class DeviceTensor(Tensor):
    """A tensor in a GPU's memory."""

    __slots__ = ()

    def __init__(self, array: DeviceArray) -> None:
        self.storage, self.key, self.address = array, (array.shape, array.dtype, array.device), -1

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
