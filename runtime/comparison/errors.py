"""How far one value is from another."""

import numpy as np

from recaffe.operators import Array
from recaffe.operators.quantized import dequantize, integers, quantization_of
from recaffe.operators.spec import FLOAT16
from recaffe.runtime.cases.comparison import largest_finite, relative_error

# For float32, and for what has passed through float16 or 8 bits, where a last bit can become a whole step.
TOLERANCE, COARSE_TOLERANCE = 1e-4, 1e-2
_STEPS = 255


def error_of(got: Array, want: Array) -> float:
    """The largest difference as a share of the largest value, or for 8 bits of their whole range.

    For indices, flags and strings, it is the share of them that differ.
    """
    if got.shape != want.shape:
        return np.inf
    if quantization_of(got.dtype) and want.dtype.kind in "iu":
        got = integers(got)
    least_scale = max(map(_range, (got, want)))
    got, want = (dequantize(x) if quantization_of(x.dtype) else x for x in (got, want))
    if not {got.dtype.kind, want.dtype.kind} <= set("fiub"):
        got, want = _as_bytes(got), _as_bytes(want)
    elif least_scale or "f" in (got.dtype.kind, want.dtype.kind):
        own_scale = largest_finite(got) if got.dtype.kind == "f" else 0.0
        return relative_error(got, want, max(least_scale, own_scale))
    return np.count_nonzero(got != want) / max(got.size, 1)


def is_coarse(array: Array) -> bool:
    return array.dtype == FLOAT16 or bool(_range(array))


def _range(array: Array) -> float:
    """Of a type with 8 bits. Otherwise 0."""
    if array.dtype.itemsize > 1 or array.dtype.kind not in "iuV":
        return 0.0
    return _STEPS * (found.scale if (found := quantization_of(array.dtype)) else 1.0)


def _as_bytes(array: Array) -> Array:
    return np.array([x if isinstance(x, bytes) else str(x).encode() for x in array.ravel().tolist()], object)
