"""The error function, which NumPy lacks: a table of `math`'s values, and a short series between them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from recaffe.operators.backend.expression import Expression, call
from recaffe.operators.spec import Array, wide

_STEPS = 1024  # for each unit of x
_REACH = 28  # beyond this, erfc is 0 or 2 even in float64


def erf(x: Array) -> Any:
    return _from_table(math.erf, 1, x)


def erfc(x: Array) -> Any:
    """1 - erf(x), with all its digits where that is small."""
    return _from_table(math.erfc, -1, x)


def erf_slope(x: Array) -> Any:
    return np.exp(-x * x) * (2 / math.sqrt(math.pi))


@functools.cache
def _table(function: Callable[[float], float]) -> Array:
    return np.array([function(k / _STEPS) for k in range(-_REACH * _STEPS, _REACH * _STEPS + 1)])


def _from_table(function: Callable[[float], float], sign: int, x: Any) -> Any:
    """The nearest entry, plus the slope's integral from there to x, expanded about their midpoint."""
    if isinstance(x, Expression):
        return call(function.__name__, x)
    x = np.clip(wide(x), -_REACH, _REACH)
    nearest = np.rint(x * _STEPS)
    gap = x - nearest / _STEPS
    middle = x - gap / 2
    rise = gap * erf_slope(middle) * (1 + (2 * middle * middle - 1) * gap * gap / 12)
    entry = _table(function).take(nearest.astype(np.intp) + _REACH * _STEPS, mode="clip")  # any, for NaN
    return np.asarray(entry + sign * rise)
