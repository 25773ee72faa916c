"""Element types of quantized tensors, in which an integer q stands for scale * (q - zero_point).

Such a type is a NumPy record with one integer field, whose name holds the scale and the zero point. So specs,
plans and blobs carry both wherever they carry a type, and NumPy refuses to do arithmetic on the raw integers.
"""

import functools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from recaffe.operators.spec import DType, require

_FIELD = re.compile(r"scale=(\S+) zero_point=(-?\d+)")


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
