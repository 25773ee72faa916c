"""A real GPU. Only this module imports numba-cuda and CuPy.

numba-cuda compiles kernels, which needs no driver, so the code that is checked without a GPU is the code
that runs on one. CuPy loads and launches it, and supplies the memory pool, events and cuBLAS.
"""

import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba import types

from recaffe.operators.code_cache import cache_folder, cached_code
from recaffe.operators.cuda.shapes import SHARED_FLOATS, THREADS, Grid, Kernel, device_function
from recaffe.operators.device import Address, DeviceArray, Matrices
from recaffe.operators.spec import Array, DType, Shape
from recaffe.proto import DeviceError

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks for this old name, which NumPy 2.5 dropped
    np.row_stack = np.vstack  # type: ignore[attr-defined, assignment, unused-ignore]

with warnings.catch_warnings(action="ignore"):  # CuPy warns if it finds no driver
    import cupy
    from cuda.bindings import nvjitlink
    from numba import cuda

_compiling = threading.Lock()


@device_function
def _blocks(count: int) -> tuple[int]:
    return (cuda.blockIdx.x + 0,)


@device_function
def _threads() -> tuple[int]:
    return (cuda.threadIdx.x + 0,)


@device_function
def _barrier() -> None:
    cuda.syncthreads()


def type_of(argument: Any) -> Any:
    """The numba type of a launch argument."""
    if isinstance(argument, Address):
        return types.CPointer(types.uint8 if argument.dtype == bool else getattr(types, argument.dtype.name))
    if isinstance(argument, tuple):
        return types.Tuple(tuple(map(type_of, argument)))
    return getattr(types, argument.dtype.name)


def flattened(argument: Any) -> list[Any]:
    """The parameters of the compiled kernel, for which tuples are taken apart."""
    if isinstance(argument, tuple) and not isinstance(argument, Address):
        return [leaf for part in argument for leaf in flattened(part)]
    return [argument]


def compile_ptx(kernel: Kernel, arguments: tuple[Any, ...], capability: tuple[int, int]) -> str:
    """PTX for arguments of these types, with one entry point, which is called `kernel`."""
    body = device_function(kernel.build(Grid(_blocks, _threads, _barrier)))

    def function(block_count: int, given: tuple[Any, ...]) -> None:
        body(block_count, given, cuda.shared.array(SHARED_FLOATS, types.float32))

    # numba-cuda asks the driver which GPU a helper function is for. It is told, so that it needs no driver.
    target = SimpleNamespace(compute_capability=capability)
    with _compiling, mock.patch("numba.cuda.dispatcher.get_current_device", lambda: target):
        ptx, _ = cuda.compile_ptx(function, (types.int64, type_of(arguments)), cc=capability)
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return re.sub(re.escape(entry) + r"(?=\b|_param_)", "kernel", ptx)


def assemble(ptx: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """Machine code, and the assembler's report on it. The driver may be too old to assemble it."""
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-verbose"]
    linker, source = nvjitlink.create(len(options), options), ptx.encode() + b"\0"
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        code, log = (
            bytearray(nvjitlink.get_linked_cubin_size(linker)),
            bytearray(nvjitlink.get_info_log_size(linker)),
        )
        nvjitlink.get_linked_cubin(linker, code)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code), log.decode(errors="replace")


@functools.cache
def device_count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:  # no driver, or no GPU
        return 0


def _pointer(address: Address) -> int:
    return int(address.memory.data.ptr) + address.offset * address.dtype.itemsize


class Hardware:
    """Implements `Device` on the default stream. An array's memory is a CuPy array."""

    def __init__(self, index: int) -> None:
        self.index = index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.name = f"cuda:{index} ({properties['name'].decode()})"
        self._capability = properties["major"], properties["minor"]
        self._functions: dict[tuple[Any, ...], Any] = {}

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self.index), cupy.cuda.Stream.null:
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(f"{self.name} is out of memory: {error}") from None

    def _wrapped(self, array: Any) -> DeviceArray:
        return DeviceArray(self, array, array.shape, array.dtype)

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        with self._current():
            return self._wrapped(cupy.empty(shape, dtype))

    def upload(self, array: Array) -> DeviceArray:
        with self._current():
            return self._wrapped(cupy.array(array, order="C", blocking=True))

    def download(self, array: DeviceArray) -> Array:
        with self._current():
            return np.asarray(self.export(array).get())

    def copy(self, array: Any) -> DeviceArray:
        source = array.device.export(array) if isinstance(array, DeviceArray) else cupy.from_dlpack(array)
        with source.device:
            source = cupy.asarray(source, order="C")
            source.device.synchronize()
        target = self.empty(source.shape, source.dtype)
        with self._current():
            target.memory.data.copy_from_device(source.data, source.nbytes)
        self.synchronize()  # the caller may write to its own array next
        return target

    def export(self, array: DeviceArray) -> Any:
        return array.memory.reshape(array.shape)

    def synchronize(self) -> None:
        with self._current():
            cupy.cuda.Stream.null.synchronize()

    def launch(self, kernel: Kernel, blocks: int, arguments: tuple[Any, ...]) -> None:
        leaves = flattened(arguments)
        key = kernel.name, *(leaf.dtype.char for leaf in leaves)
        values = [np.uint64(_pointer(leaf)) if isinstance(leaf, Address) else leaf for leaf in leaves]
        with self._current():
            if key not in self._functions:
                self._functions[key] = self._load(
                    "{}_{}".format(key[0], "".join(key[1:]).encode().hex()), kernel, arguments
                )
            self._functions[key]((blocks, 1, 1), (THREADS, 1, 1), (np.int64(blocks), *values))

    def _load(self, name: str, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        folder = cache_folder("cuda", version("numba"), version("numba-cuda"), str(self._capability))
        code = cached_code(
            folder / f"{name}.cubin",
            lambda: assemble(compile_ptx(kernel, arguments, self._capability), self._capability)[0],
        )
        module = cupy.cuda.function.Module()
        module.load(code)
        return module.get_function("kernel")

    def multiply(self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool) -> None:
        from cupy.cuda import cublas  # a large library, which compiling does not need

        (batch, *mnk), factors = sizes, np.array([1, accumulate], np.float32)
        turns = [cublas.CUBLAS_OP_T if x.transposed else cublas.CUBLAS_OP_N for x in (a, b)]
        first, second, result = ((_pointer(x.start), x.leading, x.stride) for x in (a, b, c))
        alpha, beta = factors.ctypes.data, factors.ctypes.data + 4
        with self._current():
            handle = cupy.cuda.device.get_cublas_handle()
            cublas.sgemmStridedBatched(handle, *turns, *mnk, alpha, *first, *second, beta, *result, batch)

    def timed(self, work: Callable[[], None]) -> float:
        with self._current():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            work()
            end.record()
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3
