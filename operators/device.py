"""All that the rest of recaffe knows about a GPU. cuda/ has a real one and an emulated one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Protocol

from recaffe.operators.spec import Array, DType, Shape
from recaffe.proto import DeviceError


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array in a GPU's memory. Other libraries take it by DLPack."""

    device: "Device"
    memory: Any  # only the device knows what this is
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, shape: Shape) -> "DeviceArray":
        return replace(self, shape=shape)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DeviceError(f"this array is on {self.device.name}; the host has to copy it to read it")

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.export(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index


DLPACK_CUDA = 2


class Address(NamedTuple):
    """A kernel's pointer argument: `offset` elements into an allocation."""

    memory: Any
    offset: int
    dtype: DType


class Matrices(NamedTuple):
    """A batch of column-major matrices, as cuBLAS takes them."""

    start: Address
    transposed: bool
    leading: int
    stride: int


class Device(Protocol):
    """Work is queued in order. Running out of memory raises DeviceError and harms nothing."""

    name: str
    index: int

    def __hash__(self) -> int: ...
    def empty(self, shape: Shape, dtype: DType) -> DeviceArray: ...
    def upload(self, array: Array) -> DeviceArray: ...
    def download(self, array: DeviceArray) -> Array: ...
    def synchronize(self) -> None: ...

    def copy(self, array: Any) -> DeviceArray:
        """A copy of an array on any GPU, ours or a DLPack one, made without the host."""

    def export(self, array: DeviceArray) -> Any:
        """The same memory, as an object that speaks DLPack."""

    def launch(self, kernel: Any, blocks: int, arguments: tuple[Any, ...]) -> None:
        """Run a `cuda.shapes.Kernel`. Arguments are addresses, ints, floats and tuples of those."""

    def multiply(self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool) -> None:
        """c = a b, or c += a b. `sizes` is the batch count, then cuBLAS's m, n and k."""

    def timed(self, work: Callable[[], None]) -> float:
        """The seconds that the device spends on what `work` queues."""
