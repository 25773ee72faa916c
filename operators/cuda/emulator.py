"""A GPU for tests, made of the CPU. It runs the kernels' own source, and is stricter than hardware.

Indices are bounds-checked, fresh memory holds NaN, and one device cannot read another's memory.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from recaffe.operators.cuda.shapes import SHARED_FLOATS, THREADS, Grid, Kernel, device_function
from recaffe.operators.device import Address, DeviceArray, Matrices
from recaffe.operators.spec import Array, DType, Shape
from recaffe.proto import DeviceError

DEVICE_COUNT = 2
_MOST_GRID, _MOST_THREADS = 2**31 - 1, 1024


@device_function
def _all_blocks(count: int) -> Any:
    return range(count)


@device_function
def _all_threads() -> Any:
    return range(THREADS - 1, -1, -1)  # backwards, so that nothing comes to rely on an order


@device_function
def _no_barrier() -> None:
    pass


@functools.cache
def _compiled(kernel: Kernel) -> Callable[..., None]:
    function = kernel.build(Grid(_all_blocks, _all_threads, _no_barrier))
    return numba.njit(function, boundscheck=True, error_model="numpy")  # type: ignore[no-any-return]


class _Memory:
    def __init__(self, owner: "Emulator", nbytes: int) -> None:
        self.owner, self.bytes = owner, np.full(nbytes, 0xFF, np.uint8)
        owner.used += nbytes

    def __del__(self) -> None:
        self.owner.used -= self.bytes.size


class Emulator:
    """Implements `Device`. It counts launches and the bytes that cross to and from the host."""

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"emulated cuda:{index}"
        self.capacity, self.used = 8 << 30, 0
        self.launches = self.uploaded = self.downloaded = 0

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if self.used + nbytes > self.capacity:
            raise DeviceError(
                f"{self.name} is out of memory: {nbytes} bytes were asked for, and {self.used} are in use"
            )
        return DeviceArray(self, _Memory(self, nbytes), shape, dtype)

    def upload(self, array: Array) -> DeviceArray:
        target = self.empty(array.shape, array.dtype)
        self._whole(target)[...] = array
        self.uploaded += array.nbytes
        return target

    def download(self, array: DeviceArray) -> Array:
        self.downloaded += array.nbytes
        return self._whole(array).copy()

    def copy(self, array: Any) -> DeviceArray:
        if not isinstance(array, DeviceArray) or not isinstance(array.device, Emulator):
            raise DeviceError(f"{self.name} cannot read the memory of a real GPU")
        target = self.empty(array.shape, array.dtype)
        target.memory.bytes[:] = array.memory.bytes
        return target

    def export(self, array: DeviceArray) -> Any:
        raise DeviceError(f"other libraries cannot read the memory of {self.name}")

    def synchronize(self) -> None:
        pass

    def launch(self, kernel: Kernel, blocks: int, arguments: tuple[Any, ...]) -> None:
        if not (1 <= blocks <= _MOST_GRID and THREADS <= _MOST_THREADS):
            raise DeviceError(f"{kernel.name} cannot be launched on {blocks} blocks of {THREADS} threads")
        self.launches += 1
        _compiled(kernel)(blocks, self._argument(arguments), np.full(SHARED_FLOATS, np.nan, np.float32))

    def multiply(self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool) -> None:
        batch, m, n, k = sizes
        result = self._matrices(c, batch, m, n)
        with np.errstate(all="ignore"):
            product = self._matrices(a, batch, m, k) @ self._matrices(b, batch, k, n)
            result[...] = result + product if accumulate else product
        self.launches += 1

    def timed(self, work: Callable[[], None]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def _whole(self, array: DeviceArray) -> Array:
        return self._from(Address(array.memory, 0, array.dtype)).view(array.dtype).reshape(array.shape)

    def _from(self, address: Address) -> Array:
        if address.memory.owner is not self:
            raise DeviceError(f"{self.name} was given memory of {address.memory.owner.name}")
        return np.asarray(
            address.memory.bytes.view(np.uint8 if address.dtype == bool else address.dtype)[address.offset :]
        )

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Address):
            return self._from(argument)
        return tuple(map(self._argument, argument)) if isinstance(argument, tuple) else argument

    def _matrices(self, x: Matrices, batch: int, rows: int, columns: int) -> Array:
        """With the checks that cuBLAS makes, and one that it does not."""
        values, (height, width) = self._from(x.start), (columns, rows) if x.transposed else (rows, columns)
        if x.leading < height or (batch - 1) * x.stride + (width - 1) * x.leading + height > values.size:
            raise DeviceError(
                f"{batch} matrices of {height} x {width}, {x.leading} apart, do not fit their memory"
            )
        stored = as_strided(values, (batch, height, width), (4 * x.stride, 4, 4 * x.leading))
        return stored.transpose(0, 2, 1) if x.transposed else stored
