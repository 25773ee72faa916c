"""Compiling kernels with numba-cuda, which no other module imports.

It needs no driver, so the code that is checked without a GPU is the code that runs on one.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.cuda import dispatcher
from numba.cuda.np.numpy_support import carray

from recaffe.operators.backend.device import Address
from recaffe.operators.cuda.cooperative import BLOCKS_AT_ONCE, Teamwork
from recaffe.operators.cuda.scalars import Pointer, device_function, narrow
from recaffe.operators.cuda.templates import Grid, Kernel

Capability = tuple[int, int]

_compiling = threading.Lock()


@device_function
def _blocks(count: int) -> tuple[int]:
    return (narrow(cuda.blockIdx.x),)


@device_function
def _threads(count: int) -> tuple[int]:
    return (narrow(cuda.threadIdx.x),)


@device_function
def _barrier() -> None:
    cuda.syncthreads()


@device_function
def _own(shared: Pointer, block: int, size: int) -> Pointer:
    return shared


@device_function
def _signal(counters: Pointer, index: int) -> None:
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        cuda.atomic.add(carray(counters, index + 1), index, 1)


@device_function
def _wait(counters: Pointer, index: int, count: int) -> None:
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(carray(counters, index + 1), index, 0) < count:  # a load could stay in a cache
            cuda.nanosleep(100)
        cuda.threadfence()
    cuda.syncthreads()


_GRID = Grid(_blocks, _threads, _barrier, Teamwork(_own, _signal, _wait))


def type_of(argument: Any) -> Any:
    """The numba type of a launch argument."""
    if isinstance(argument, Address):
        return types.CPointer(types.uint8 if argument.dtype == bool else getattr(types, argument.dtype.name))
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types(list(map(type_of, argument)), type(argument))
    return types.int64 if callable(argument) else getattr(types, argument.dtype.name)


@contextmanager
def _compiling_for(capability: Capability) -> Iterator[None]:
    """Work around two things in numba-cuda 0.30, for as long as a compilation lasts.

    It asks the driver which GPU a helper function is for, and it looks for a name that NumPy 2.5 dropped.
    Other threads may be compiling kernels of their own, and still get the driver's answer.
    """
    with _compiling:
        ask_the_driver, lacks_name = dispatcher.get_current_device, "row_stack" not in vars(np)
        target, thread = SimpleNamespace(compute_capability=capability), threading.get_ident()
        try:
            dispatcher.get_current_device = lambda: (
                target if threading.get_ident() == thread else ask_the_driver()
            )
            vars(np).setdefault("row_stack", np.vstack)
            yield
        finally:
            dispatcher.get_current_device = ask_the_driver
            if lacks_name:
                vars(np).pop("row_stack", None)


def compile_ptx(kernel: Kernel, arguments: tuple[Any, ...], capability: Capability) -> str:
    """PTX for arguments of these types. Its entry point has the kernel's name, which profilers show."""
    body = device_function(kernel.build(_GRID))

    def function(block_count: int, given: tuple[Any, ...]) -> None:
        body(block_count, given, cuda.shared.array(0, types.float32))  # the launch gives its size

    with _compiling_for(capability):
        signature = types.int32, type_of(arguments)
        bounds = (kernel.most_threads, BLOCKS_AT_ONCE) if kernel.cooperative else kernel.most_threads
        ptx, _ = cuda.compile_ptx(function, signature, cc=capability, launch_bounds=bounds)
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return re.sub(re.escape(entry) + r"(?=\b|_param_)", kernel.name, ptx)


def assemble(ptx: str, capability: Capability) -> tuple[bytes, str]:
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
