"""A real GPU. The driver launches kernels, and CuPy supplies the memory pool and DLPack."""

import ctypes
import functools
import hashlib
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

from recaffe.operators.backend.code_cache import cache_folder, cached_code
from recaffe.operators.backend.device import Address, Command, Device, DeviceArray, Matrices, leaves
from recaffe.operators.cuda import cublas
from recaffe.operators.cuda.templates import Kernel
from recaffe.operators.spec import INT32, Array, DType, Shape
from recaffe.proto import DeviceError

with warnings.catch_warnings(action="ignore"):  # CuPy warns if it finds no driver
    import cupy

_DEFAULT_STREAM = driver.CUstream(0)
_NO_DEVICE = 100  # cudaErrorNoDevice

T = TypeVar("T")


def _checked(result: tuple[Any, ...]) -> Any:
    """What a driver call gave, which comes after its status."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("CUDA could not allocate")
    if result[0]:
        text = driver.cuGetErrorString(result[0])[1]  # none if the driver does not know the status
        raise DeviceError(f"CUDA failed: {text.decode() if text else repr(result[0])}")
    return result[-1]


@functools.cache
def census() -> tuple[int, str]:
    """The number of GPUs and, if there are none, why. A driver that cannot be used is an error."""
    runtime = cupy.cuda.runtime
    try:
        return int(runtime.getDeviceCount()), ""
    except runtime.CUDARuntimeError as error:
        if not (supported := runtime.driverGetVersion()):
            return 0, "no NVIDIA driver is installed"  # which CUDA reports as one that is too old
        if error.status == _NO_DEVICE:
            return 0, str(error)
        versions = (
            f"the driver is for CUDA {supported // 1000}.{supported % 1000 // 10}, and recaffe needs 13.0"
        )
        raise DeviceError(
            f"CUDA does not start: {error} ({versions}); RECAFFE_GPU=cpu uses the CPU"
        ) from None


class _Context:
    """Makes a GPU the calling thread's for a while, and leaves other libraries' choice as it was.

    Whatever the driver, CuPy or cuBLAS raise meanwhile becomes a DeviceError.
    """

    def __init__(self, index: int) -> None:
        self._name = f"cuda:{index}"
        try:
            _checked(driver.cuInit(0))
            self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        except MemoryError as error:  # other processes have filled it
            self._report(error)

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        driver.cuCtxPopCurrent()
        self._report(error)

    def _report(self, error: BaseException | None) -> None:
        if isinstance(error, MemoryError):
            raise DeviceError(f"{self._name} is out of memory: {error}") from None
        if isinstance(error, cupy.cuda.runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError):
            raise DeviceError(f"CUDA failed: {error}") from None


_context = functools.cache(_Context)


def _pointer(address: Address, arrays: Sequence[Any] = ()) -> int:
    array = arrays[address.array] if isinstance(address.array, int) else address.array
    return int(array.memory.ptr + address.offset * address.dtype.itemsize)


class _Launch:
    """A kernel's parameters, a word each. A run fills in only those that change."""

    def __init__(self, head: tuple[Any, ...], parameters: list[Any], cooperative: bool) -> None:
        self._parameters = parameters  # which keeps their memory
        self._words, self._slots, self._drawn = (ctypes.c_uint64 * len(parameters))(), [], []
        for k, leaf in enumerate(parameters):
            if callable(leaf):
                self._drawn.append((k, leaf))
            elif not isinstance(leaf, Address):
                self._words[k] = int.from_bytes(leaf.tobytes(), "little")
            elif isinstance(leaf.array, int):
                self._slots.append((k, leaf.array, leaf.offset * leaf.dtype.itemsize))
            else:
                self._words[k] = _pointer(leaf)
        self._table = ctypes.addressof(self._words) + 8 * np.arange(len(parameters), dtype=np.int64)
        self._launch = driver.cuLaunchCooperativeKernel if cooperative else driver.cuLaunchKernel
        self._arguments = *head, _DEFAULT_STREAM, self._table.ctypes.data, *[0] * (not cooperative)

    def __call__(self, arrays: Sequence[Any]) -> None:
        words = self._words
        for k, slot, offset in self._slots:
            words[k] = arrays[slot].memory.ptr + offset
        for k, draw in self._drawn:
            words[k] = int(draw())
        _checked(self._launch(*self._arguments))


class Hardware(Device):
    """Works on the default stream. A command is a function of a run's arrays."""

    def __init__(self, index: int) -> None:
        self.index, self._current = index, _context(index)
        with self._current:
            properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.name = f"cuda:{index} ({properties['name'].decode()})"
        self._capability = properties["major"], properties["minor"]
        self._processors = properties["multiProcessorCount"]
        self._pool = cupy.cuda.MemoryPool()
        self._functions: dict[str, Any] = {}
        self._submitting = threading.Lock()  # threads share a launch's words, and cuBLAS's handle

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        with self._current:
            return DeviceArray(self, self._pool.malloc(math.prod(shape) * dtype.itemsize), shape, dtype)

    def _with_room(self, work: Callable[..., T], *arguments: Any) -> T:
        """For what allocates outside the pool, which may be keeping the memory that it needs."""
        try:
            return work(*arguments)
        except MemoryError:
            self._pool.free_all_blocks()
        return work(*arguments)

    def piece(self, array: DeviceArray, start: int, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(self, array.memory + start if start else array.memory, shape, dtype)

    def new_flag(self) -> tuple[DeviceArray, Array]:
        with self._current:
            pinned = cupy.cuda.alloc_pinned_memory(INT32.itemsize)
        seen = np.frombuffer(pinned, INT32, 1)
        seen.fill(0)
        return DeviceArray(self, pinned, (1,), INT32), seen

    def overwrite(self, target: DeviceArray, array: Array) -> None:
        array = np.ascontiguousarray(array)
        if array.size:
            with self._current:
                _checked(driver.cuMemcpyHtoD(target.memory.ptr, array.ctypes.data, array.nbytes))

    def memory_in_use(self) -> tuple[int, int]:
        return self._pool.used_bytes(), self._pool.total_bytes()

    def download(self, array: DeviceArray) -> Array:
        target = np.empty(array.shape, array.dtype)
        if target.size:
            with self._current:
                _checked(driver.cuMemcpyDtoH(target.ctypes.data, array.memory.ptr, target.nbytes))
        return target

    def copy(self, array: Any) -> DeviceArray:
        source = array.device.export(array) if isinstance(array, DeviceArray) else cupy.from_dlpack(array)
        with _context(source.device.id):
            source = cupy.asarray(source, order="C")
            source.device.synchronize()
        target = self.empty(source.shape, source.dtype)
        if source.size:
            with self._current:
                _checked(driver.cuMemcpy(target.memory.ptr, source.data.ptr, source.nbytes))
            self.synchronize()  # the caller may write to its own array next
        return target

    def export(self, array: DeviceArray) -> Any:
        with self._current:
            return cupy.ndarray(array.shape, array.dtype, array.memory)

    def submit(self, commands: Sequence[Command], arrays: Sequence[Any]) -> None:
        with self._submitting, self._current:
            for command in commands:
                self._with_room(command, arrays)  # one that finds no memory has queued nothing

    def synchronize(self) -> None:
        with self._current:
            _checked(driver.cuStreamSynchronize(_DEFAULT_STREAM))

    def pack_launch(self, kernel: Kernel, blocks: int, threads: int, arguments: tuple[Any, ...]) -> Command:
        function, shared = self._function(kernel, arguments), 4 * threads * kernel.shared_floats
        if kernel.cooperative:
            with self._current:
                each = _checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
            blocks = min(blocks, each * self._processors)
        head = function, blocks, 1, 1, threads, 1, 1, shared
        return _Launch(head, [np.int32(blocks), *leaves(arguments)], kernel.cooperative)

    def _function(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        kinds = "".join("f" if callable(leaf) else leaf.dtype.str for leaf in leaves(arguments))
        name = f"{kernel.name}_{hashlib.sha256(kinds.encode()).hexdigest()[:8]}"

        def compile_() -> bytes:
            from recaffe.operators.cuda.compiler import assemble, compile_ptx  # slow to import

            return assemble(compile_ptx(kernel, arguments, self._capability), self._capability)[0]

        if name not in self._functions:
            folder = cache_folder("cuda", version("numba"), version("numba-cuda"), str(self._capability))
            code = cached_code(folder / f"{name}.cubin", compile_)
            with self._current:
                module = self._with_room(lambda: _checked(driver.cuModuleLoadData(code)))
                # The driver may put off loading the code until now.
                self._functions[name] = self._with_room(
                    lambda: _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
                )
        return self._functions[name]

    def pack_product(
        self, sizes: Sequence[int], a: Matrices, b: Matrices, c: Matrices, accumulate: bool
    ) -> Command:
        (batch, *mnk), beta = sizes, cublas.ONE if accumulate else cublas.ZERO
        head, multiply = (a.transposed, b.transposed, *mnk), cublas.library().cublasSgemmStridedBatched

        def product(arrays: Sequence[Any]) -> None:
            first, second, result = [(_pointer(x.start, arrays), x.leading, x.stride) for x in (a, b, c)]
            multiply(self._handle, *head, cublas.ONE, *first, *second, beta, *result, batch)

        return product

    @functools.cached_property
    def _handle(self) -> Any:
        """cuBLAS's, which belongs to the GPU that is current when it is made."""
        return cublas.new_handle()

    def timed(self, work: Callable[[], object]) -> float:
        with self._current, cupy.cuda.Stream.null:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            work()
            end.record()
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3
