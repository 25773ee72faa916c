"""A GPU for tests, made of the CPU. It runs the kernels' own source, and is stricter than hardware.

Indices are bounds-checked, fresh memory holds NaN, and one device cannot read another's memory.
"""

import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from recaffe.operators.backend.device import Address, Command, Device, DeviceArray, Matrices, map_leaves
from recaffe.operators.cuda.scalars import device_function
from recaffe.operators.cuda.templates import Grid, Kernel
from recaffe.operators.spec import INT32, Array, DType, Shape
from recaffe.proto import DeviceError

DEVICE_COUNT = 2
_MOST_BLOCKS = 2**31 - 1


@device_function
def _all_blocks(count: int) -> Any:
    return range(count)


@device_function
def _all_threads(count: int) -> Any:
    return range(count - 1, -1, -1)  # backwards, so that nothing comes to rely on an order


@device_function
def _no_barrier() -> None:
    pass


@functools.cache
def _compiled(kernel: Kernel) -> Callable[..., None]:
    function = kernel.build(Grid(_all_blocks, _all_threads, _no_barrier))
    return numba.njit(function, boundscheck=True, error_model="numpy")  # type: ignore[no-any-return]


class Emulator(Device):
    """An array's memory is a NumPy array of bytes, and a command is a function of a run's arrays.

    It counts allocations, launches, and the bytes to and from the host.
    """

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"emulated cuda:{index}"
        self.capacity, self.used = 8 << 30, 0
        self.allocations = self.launches = self.uploaded = self.downloaded = 0

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if self.used + nbytes > self.capacity:
            raise DeviceError(
                f"{self.name} is out of memory: {nbytes} bytes were asked for, and {self.used} are in use"
            )
        memory = np.full(nbytes, 0xFF, np.uint8)
        self.used, self.allocations = self.used + nbytes, self.allocations + 1
        weakref.finalize(memory, self._release, nbytes)
        return DeviceArray(self, memory, shape, dtype)

    def _release(self, nbytes: int) -> None:
        self.used -= nbytes

    def piece(self, array: DeviceArray, start: int, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(
            self, array.memory[start : start + math.prod(shape) * dtype.itemsize], shape, dtype
        )

    def new_flag(self) -> tuple[DeviceArray, Array]:
        flag = self.empty((1,), INT32)
        return flag, self._whole(flag)

    def overwrite(self, target: DeviceArray, array: Array) -> None:
        self._whole(target)[...] = array.reshape(target.shape)
        self.uploaded += array.nbytes

    def download(self, array: DeviceArray) -> Array:
        self.downloaded += array.nbytes
        return self._whole(array).copy()

    def copy(self, array: Any) -> DeviceArray:
        if not isinstance(array, DeviceArray) or not isinstance(array.device, Emulator):
            raise DeviceError(f"{self.name} cannot read the memory of a real GPU")
        target = self.empty(array.shape, array.dtype)
        target.memory[:] = array.memory
        return target

    def export(self, array: DeviceArray) -> Any:
        raise DeviceError(f"other libraries cannot read the memory of {self.name}")

    def submit(self, commands: Sequence[Command], arrays: Sequence[Any]) -> None:
        for command in commands:
            command(arrays)

    def synchronize(self) -> None:
        pass

    def pack_launch(self, kernel: Kernel, blocks: int, threads: int, arguments: tuple[Any, ...]) -> Command:
        if not (1 <= blocks <= _MOST_BLOCKS and 1 <= threads <= kernel.most_threads):
            raise DeviceError(f"{kernel.name} cannot be launched on {blocks} blocks of {threads} threads")

        def launch(arrays: Sequence[Any]) -> None:
            given = map_leaves(functools.partial(self._argument, arrays), arguments)
            self.launches += 1
            _compiled(kernel)(blocks, given, np.full(threads * kernel.shared_floats, np.nan, np.float32))

        return launch

    def pack_product(
        self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool
    ) -> Command:
        batch, m, n, k = sizes

        def multiply(arrays: Sequence[Any]) -> None:
            left, right, result = (
                _matrices(x, self._argument(arrays, x.start), batch, *shape)
                for x, shape in ((a, (m, k)), (b, (k, n)), (c, (m, n)))
            )
            with np.errstate(all="ignore"):
                result[...] = result + left @ right if accumulate else left @ right
            self.launches += 1

        return multiply

    def timed(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def _whole(self, array: DeviceArray) -> Array:
        return np.asarray(
            self._argument((), Address(array, 0, array.dtype)).view(array.dtype).reshape(array.shape)
        )

    def _argument(self, arrays: Sequence[Any], leaf: Any) -> Any:
        if not isinstance(leaf, Address):
            return leaf() if callable(leaf) else leaf
        array = arrays[leaf.array] if isinstance(leaf.array, int) else leaf.array
        if array.device is not self:
            raise DeviceError(f"{self.name} was given memory of {array.device.name}")
        return array.memory.view(np.uint8 if leaf.dtype == bool else leaf.dtype)[leaf.offset :]


def _matrices(x: Matrices, values: Array, batch: int, rows: int, columns: int) -> Array:
    """With the checks that cuBLAS makes, and one that it does not."""
    height, width = (columns, rows) if x.transposed else (rows, columns)
    if x.leading < height or (batch - 1) * x.stride + (width - 1) * x.leading + height > values.size:
        raise DeviceError(
            f"{batch} matrices of {height} x {width}, {x.leading} apart, do not fit their memory"
        )
    stored = as_strided(values, (batch, height, width), (4 * x.stride, 4, 4 * x.leading))
    return stored.transpose(0, 2, 1) if x.transposed else stored
