"""The arithmetic that kernels are written in: float32 values, and indices of 32 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba.extending import overload

from recaffe.operators.spec import Shape
from recaffe.operators.symbolic import Symbol

F = TypeVar("F", bound=Callable[..., Any])

# Index arithmetic in 32 bits is several times quicker. The margin is for threads that look past the end.
MOST_ELEMENTS = 2**31 - 2**23
# The loads that a thread has in flight. With one, a GPU reaches about half of its bandwidth.
UNROLL = 8

# numba works in float64 as soon as float32 meets a Python number, so kernels use these.
f32: Any = np.float32
i32: Any = np.int32
u32: Any = np.uint32
ZERO, HALF, ONE, INFINITY = map(f32, (0, 0.5, 1, math.inf))

Pointer = Any  # to device memory; kernels only index it, and a lowering gives a Buffer for it
Real = Any  # a float32


def device_function(function: F) -> F:
    """Let kernels call a function. In the emulator its indices are checked, which a GPU cannot do."""

    def implementation(*argument_types: Any) -> F:
        return function

    for target, checks in (("generic", {}), ("cpu", {"boundscheck": True})):
        overload(function, {"error_model": "numpy", **checks}, strict=False, target=target)(implementation)
    return function


def unrolled(function: Callable[..., Any], count: int = UNROLL) -> Callable[[Any], Any]:
    """A function of a tuple `a` that gives `function(j, *a)` for each j, as a tuple, and so in registers."""
    f = device_function(function)
    forms: dict[int, Callable[[Any], Any]] = {
        1: lambda a: (f(0, *a),),
        2: lambda a: (f(0, *a), f(1, *a)),
        4: lambda a: (f(0, *a), f(1, *a), f(2, *a), f(3, *a)),
        6: lambda a: (f(0, *a), f(1, *a), f(2, *a), f(3, *a), f(4, *a), f(5, *a)),
        8: lambda a: (f(0, *a), f(1, *a), f(2, *a), f(3, *a), f(4, *a), f(5, *a), f(6, *a), f(7, *a)),
    }
    return device_function(forms[count])


@device_function
def narrow(index: Any) -> int:
    """numba widens all arithmetic to 64 bits. The compiler undoes that between values that have 32."""
    return i32(index)  # type: ignore[no-any-return]


@device_function
def split(index: int, size: int) -> tuple[int, int]:
    """divmod, for numbers that are not negative. It takes some twenty instructions."""
    quotient = narrow(u32(index) // u32(size))
    return quotient, narrow(index - quotient * size)


class Divisor(NamedTuple):
    """A size with its reciprocal, by Granlund and Montgomery's method, for indices below 2^31."""

    size: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, size: int) -> "Divisor":
        if isinstance(size, Symbol):  # a tape's doubles are too short for this, so it waits for real sizes
            return cls(size, 0, 0)
        shift = 31 + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size) - 2**32, shift)  # the same 32 bits, as an int32


@device_function
def divide(index: int, by: Divisor) -> tuple[int, int]:
    """`split` in three instructions, for kernels that do little else."""
    quotient = narrow(np.int64(u32(index)) * np.int64(u32(i32(by.multiplier))) >> by.shift)
    return quotient, narrow(index - quotient * by.size)


class Coordinate(NamedTuple):
    """One axis of a flat index: it moves on every `step` indices, and wraps around at `size`."""

    step: Divisor
    size: Divisor

    @classmethod
    def of(cls, step: int, size: int) -> "Coordinate":
        return cls(Divisor.of(step), Divisor.of(size))


def coordinates(shape: Shape, order: Sequence[int]) -> tuple[Coordinate, ...]:
    """One for each axis, for an index that runs through them in `order`, the last fastest."""
    steps = {axis: math.prod(shape[later] for later in order[k + 1 :]) for k, axis in enumerate(order)}
    return tuple(Coordinate.of(steps[axis], size) for axis, size in enumerate(shape))


@device_function
def along(index: int, axis: Coordinate) -> int:
    return divide(divide(index, axis.step)[0], axis.size)[1]


@device_function
def larger(a: Real, b: Real) -> Real:
    """As in NumPy, a NaN on either side wins."""
    return b if (b > a) | (b != b) else a


@device_function
def at_least(value: Real, floor: Real) -> Real:
    return floor if value < floor else value
