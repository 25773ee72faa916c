"""The few calls to cuBLAS. CuPy's bindings to them are private. Lack of memory is a MemoryError here."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from recaffe.proto import DeviceError

_MATRICES = c_void_p, c_int, c_int64
_SIGNATURES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSgemmStridedBatched": [
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),
        *(c_void_p, *_MATRICES, *_MATRICES),
        *(c_void_p, *_MATRICES, c_int),
    ],
}
# ALLOC_FAILED, and NOT_INITIALIZED, which is what making a handle also gives on a full GPU.
_LACK_OF_MEMORY = 3, 1
# The addresses of 0 and 1, as factors of a product.
_FACTORS = (ctypes.c_float * 2)(0, 1)
ZERO, ONE = ctypes.addressof(_FACTORS), ctypes.addressof(_FACTORS) + 4


@functools.cache
def library() -> Any:
    try:
        cublas = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        raise DeviceError("cuBLAS was not found; install recaffe[cuda]") from None
    cublas.cublasGetStatusString.restype = c_char_p

    def check(status: Any, *_: Any) -> None:
        if status:
            failure = MemoryError if status in _LACK_OF_MEMORY else DeviceError
            raise failure(f"cuBLAS failed: {cublas.cublasGetStatusString(status).decode()}")

    for name, parameters in _SIGNATURES.items():
        function = getattr(cublas, name)
        function.argtypes, function.errcheck = parameters, check
    return cublas


def new_handle() -> c_void_p:
    handle = c_void_p()
    library().cublasCreate_v2(ctypes.byref(handle))
    return handle
