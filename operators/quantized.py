"""Element types of quantized tensors, in which an integer q stands for scale * (q - zero_point).

Such a type is a NumPy record with one integer field, whose name holds the scale and the zero point. So specs,
specs and blobs carry both wherever they carry a type, and NumPy refuses to do arithmetic on the raw integers.
"""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from recaffe.operators.spec import FLOAT32, FLOAT64, Array, DType, require

UINT8 = np.dtype("uint8")

_FIELD = re.compile(r"scale=(\S+) zero_point=(-?\d+)")
# Too little to matter, except that it decides which way a half goes.
_TIE_BREAK = 2.0**-43


class Quantization(NamedTuple):
    storage: DType
    scale: float
    zero_point: int


def quantized_type(storage: DTypeLike, scale: float, zero_point: int) -> DType:
    """The type for integers of type `storage`, which become a quantized tensor by `array.view(type)`."""
    storage = np.dtype(storage)
    require(storage.kind in "iu", f"a quantized tensor holds integers, got {storage}")
    with np.errstate(over="ignore"):
        return np.dtype([(f"scale={np.float32(scale)!s} zero_point={int(zero_point)}", storage)])


@functools.lru_cache(maxsize=1024)
def quantization_of(dtype: DType) -> Quantization | None:
    """What `quantized_type` was given, with the scale rounded to float32. None for any other type."""
    found = _FIELD.fullmatch(dtype.names[0]) if dtype.names and len(dtype.names) == 1 else None
    return Quantization(dtype[0], float(np.float32(found[1])), int(found[2])) if found else None


def quantization(dtype: DType) -> Quantization:
    """For a type that is known to be quantized."""
    found = quantization_of(dtype)
    assert found is not None, f"{dtype} is not quantized"
    return found


def describe_dtype(dtype: DType) -> str:
    if found := quantization_of(dtype):
        return f"quantized {found.storage} ({dtype.names and dtype.names[0]})"
    return "strings" if dtype.kind == "O" else str(dtype)


def integers(x: Array) -> Array:
    """The stored integers, as a view."""
    return x.view(quantization(x.dtype).storage)


def centred(x: Array) -> Array:
    """q - zero_point, in float64. That holds sums of products exactly, and BLAS can multiply it."""
    return np.asarray(integers(x).astype(FLOAT64) - quantization(x.dtype).zero_point)


def dequantize(x: Array) -> Array:
    return np.asarray(centred(x).astype(FLOAT32) * np.float32(quantization(x.dtype).scale))


def quantize(values: Array, dtype: DType) -> Array:
    """The nearest 8-bit values, with halves to even. The division is in float32, as in Caffe2."""
    _, scale, zero_point = quantization(dtype)
    return _saturated(np.rint(values.astype(FLOAT32) / np.float32(scale)) + zero_point, 0).view(dtype)


def _saturated(values: Array, least: float) -> Array:
    """fmax turns NaN into the least value."""
    return np.asarray(np.minimum(np.fmax(values, least), 255).astype(UINT8))


class Rescale(NamedTuple):
    """How exact integer sums become 8 bits: floor(sum * factor + offset), kept between `least` and 255.

    The offset holds the zero point and the rounding. In float64 this equals Caffe2's fixed-point arithmetic.
    """

    factor: float
    offset: float
    negative_offset: float  # for sums below 0
    least: float

    @classmethod
    def to(cls, dtype: DType, factor: float, rectified: bool, twice: bool = False) -> "Rescale":
        """Halves go away from zero. With `twice`, sums are first rounded to the factor's power of two.

        Caffe2's products do that, and copying it keeps whole nets the same to the last bit.
        """
        require(0 < factor < math.inf, f"its scales are too far apart: their ratio is {factor}")
        zero_point, exponent = quantization(dtype).zero_point, math.frexp(factor)[1]
        nudges = (0.0, _TIE_BREAK)
        if twice:
            nudges = (2.0 ** (exponent - 1),) * 2 if exponent < 0 else (0.0, 0.0)
        middle = zero_point + 0.5
        return cls(factor, middle + nudges[0], middle - nudges[1], zero_point if rectified else 0)

    def apply(self, sums: Array) -> Array:
        return _saturated(
            sums * self.factor + np.where(sums < 0, self.negative_offset, self.offset), self.least
        )
