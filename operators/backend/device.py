"""All that the rest of recaffe knows about a GPU. cuda/ has a real one and an emulated one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from recaffe.operators.machine import memory_in_use
from recaffe.operators.spec import Array, DType, Shape
from recaffe.proto import DeviceError

DLPACK_CUDA = 2
GPU_ALIGNMENT = 256  # cuBLAS chooses its kernels by this much of an address

Command = Any  # work that a device has packed, to be submitted any number of times


@dataclass(eq=False, slots=True, weakref_slot=True)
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
        return DeviceArray(self.device, self.memory, shape, self.dtype)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DeviceError(f"this array is on {self.device.name}; the host has to copy it to read it")

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.export(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index


@dataclass(frozen=True)
class Address:
    """A pointer argument: `offset` elements into an array, or into the one that a run has in that slot."""

    array: DeviceArray | int
    offset: int
    dtype: DType


class Matrices(NamedTuple):
    """A batch of column-major matrices, as cuBLAS takes them."""

    start: Address
    transposed: bool
    leading: int
    stride: int


def leaves(argument: Any) -> Iterator[Any]:
    """The parameters of a compiled kernel, for which tuples are taken apart."""
    if isinstance(argument, tuple):
        for part in argument:
            yield from leaves(part)
    else:
        yield argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return function(argument)
    return tuple.__new__(type(argument), [map_leaves(function, part) for part in argument])


class Device(Protocol):
    """Work is queued in order. Running out of memory raises DeviceError and harms nothing."""

    name: str
    index: int

    def __hash__(self) -> int:
        return id(self)

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray: ...
    def download(self, array: DeviceArray) -> Array: ...
    def overwrite(self, target: DeviceArray, array: Array) -> None: ...
    def submit(self, commands: Sequence[Command], arrays: Sequence[Any]) -> None: ...
    def synchronize(self) -> None: ...

    def memory_in_use(self) -> tuple[int, int]:
        """Bytes now, and the most that it has held. An emulated GPU has the process's memory."""
        return memory_in_use()

    def upload(self, array: Array) -> DeviceArray:
        target = self.empty(array.shape, array.dtype)
        self.overwrite(target, array)
        return target

    def piece(self, array: DeviceArray, start: int, shape: Shape, dtype: DType) -> DeviceArray:
        """A view that begins `start` bytes into an array."""

    def new_flag(self) -> tuple[DeviceArray, Array]:
        """One int32 that kernels and the host both see, with no copy. It starts as 0."""

    def copy(self, array: Any) -> DeviceArray:
        """A copy of an array on any GPU, ours or a DLPack one, made without the host."""

    def export(self, array: DeviceArray) -> Any:
        """The same memory, as an object that speaks DLPack."""

    def pack_launch(self, kernel: Any, blocks: int, threads: int, arguments: tuple[Any, ...]) -> Command:
        """Arguments are addresses, NumPy scalars, functions that give an int64, and tuples of those."""

    def pack_product(
        self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool
    ) -> Command:
        """c = a b, or c += a b. `sizes` is the batch count, then cuBLAS's m, n and k."""

    def timed(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues."""
