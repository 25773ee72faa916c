"""The few calls to cuBLAS. CuPy's bindings to them are private."""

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
            raise DeviceError(f"cuBLAS failed: {cublas.cublasGetStatusString(status).decode()}")

    for name, parameters in _SIGNATURES.items():
        function = getattr(cublas, name)
        function.argtypes, function.errcheck = parameters, check
    return cublas


def new_handle() -> c_void_p:
    handle = c_void_p()
    library().cublasCreate_v2(ctypes.byref(handle))
    return handle
