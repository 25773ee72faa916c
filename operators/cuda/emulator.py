"""A GPU for tests, made of the CPU. It runs the kernels' own source, and is stricter than hardware.

Indices are bounds-checked, fresh memory holds NaN, and one device cannot read another's memory. It can count
the bytes that each kernel moves.
"""

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from recaffe.operators.backend.buffer import aligned_empty
from recaffe.operators.backend.device import Address, Command, Device, DeviceArray, Matrices, map_leaves
from recaffe.operators.cuda.checked_pointers import CheckedPointer, all_threads, nth_part
from recaffe.operators.cuda.cooperative import BLOCKS_AT_ONCE, Teamwork
from recaffe.operators.cuda.scalars import Pointer, device_function
from recaffe.operators.cuda.templates import Grid, Kernel
from recaffe.operators.cuda.traffic import Traffic, recording
from recaffe.operators.spec import INT32, Array, DType, Shape
from recaffe.proto import DeviceError

DEVICE_COUNT = 2
_MOST_BLOCKS = 2**31 - 1
_MOST_SHARED_FLOATS = 12 << 10  # in a block

_running = threading.Lock()  # there is one recorder


@device_function
def _all_blocks(count: int) -> Any:
    return range(count)


@device_function
def _no_barrier() -> None:
    pass


@device_function
def _signal(counters: Pointer, index: int) -> None:
    counters[index] += 1


@device_function
def _wait(counters: Pointer, index: int, count: int) -> None:
    if counters[index] < count:
        raise RuntimeError("a block waits for a signal that has not been given")


_GRID = Grid(_all_blocks, all_threads, _no_barrier, Teamwork(nth_part, _signal, _wait))


@functools.cache
def _compiled(kernel: Kernel) -> Callable[..., None]:
    function = kernel.build(_GRID)
    return numba.njit(function, boundscheck=True, error_model="numpy")  # type: ignore[no-any-return]


class Emulator(Device):
    """An array's memory is a NumPy array of bytes, and a command is a function of a run's arrays.

    It counts allocations, launches, and the bytes to and from the host.
    """

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"emulated cuda:{index}"
        self.capacity, self.used = 8 << 30, 0
        self.allocations = self.launches = self.uploaded = self.downloaded = 0
        self.resident_blocks = 108 * BLOCKS_AT_ONCE  # of a cooperative kernel, as on an A100
        self.uses_numpy = True  # for generated kernels, which are too many to compile
        self._traffic: list[Traffic] | None = None

    @contextmanager
    def counting(self) -> Iterator[list[Traffic]]:
        """A list that gets the traffic of each kernel that runs meanwhile. cuBLAS's is not known."""
        self._traffic = []
        try:
            yield self._traffic
        finally:
            self._traffic = None

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if self.used + nbytes > self.capacity:
            raise DeviceError(
                f"{self.name} is out of memory: {nbytes} bytes were asked for, and {self.used} are in use"
            )
        memory = aligned_empty((nbytes,), np.dtype(np.uint8))
        memory.fill(0xFF)
        self.used, self.allocations = self.used + nbytes, self.allocations + 1
        weakref.finalize(memory.base, self._release, nbytes)
        return DeviceArray(self, memory, shape, dtype)

    def _release(self, nbytes: int) -> None:
        self.used -= nbytes

    def piece(self, array: DeviceArray, start: int, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(
            self, array.memory[start : start + math.prod(shape) * dtype.itemsize], shape, dtype
        )

    def new_flag(self) -> tuple[DeviceArray, Array]:
        flag = self.empty((1,), INT32)
        flag.memory.fill(0)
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
        if threads * kernel.shared_floats > _MOST_SHARED_FLOATS:
            raise DeviceError(f"{kernel.name} asks for more shared memory than a block can have")
        return functools.partial(self._launch, kernel, blocks, threads, arguments)

    def _launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: tuple[Any, ...], arrays: Sequence[Any]
    ) -> None:
        item_sizes: list[int] = []

        def given(leaf: Any) -> Any:
            if not isinstance(leaf, Address):
                return leaf() if callable(leaf) else leaf
            item_sizes.append(leaf.dtype.itemsize)
            return CheckedPointer(self._memory(arrays, leaf), len(item_sizes))

        blocks = min(blocks, self.resident_blocks) if kernel.cooperative else blocks
        floats = threads * kernel.shared_floats * (blocks if kernel.cooperative else 1)
        shared, arguments = CheckedPointer(np.full(floats, np.nan, np.float32)), map_leaves(given, arguments)
        counted: AbstractContextManager[None] = nullcontext()
        if self._traffic is not None:
            self._traffic.append(traffic := Traffic(kernel.name, blocks, threads))
            counted = recording(traffic, item_sizes)
        with _running, counted:
            self.launches += 1
            if kernel.on_arrays and self.uses_numpy and self._traffic is None:
                with np.errstate(all="ignore"):
                    kernel.on_arrays(blocks, arguments)
            else:
                _compiled(kernel)(blocks, arguments, shared)

    def pack_product(
        self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool
    ) -> Command:
        batch, m, n, k = sizes

        def multiply(arrays: Sequence[Any]) -> None:
            left, right, result = (
                _matrices(x, self._memory(arrays, x.start), batch, *shape)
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
            self._memory((), Address(array, 0, array.dtype)).view(array.dtype).reshape(array.shape)
        )

    def _memory(self, arrays: Sequence[Any], leaf: Address) -> Any:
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
