"""The two shapes of kernel. Every kernel is a small body inside one of them.

They are written against a `Grid`, so the GPU and the emulator run the same source: on the GPU the loops
over blocks and threads have one turn each, and in the emulator a barrier is the end of such a loop.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba.extending import overload

F = TypeVar("F", bound=Callable[..., Any])

THREADS = 256  # in a block
SHARED_FLOATS = 2 * THREADS
# Enough blocks to fill any GPU. More work than that is strided over them.
MOST_BLOCKS = 1 << 14
# Indices are divided in 32 bits, which is several times quicker.
MOST_ELEMENTS = 2**31 - 1

# numba works in float64 as soon as float32 meets a Python number, so kernels use these.
f32: Any = np.float32
ZERO, HALF, ONE, INFINITY = map(f32, (0, 0.5, 1, math.inf))

Pointer = Any  # to device memory; kernels only index it
Real = Any  # a float32


def device_function(function: F) -> F:
    """Let kernels call a function. In the emulator its indices are checked, which a GPU cannot do."""

    def implementation(*argument_types: Any) -> F:
        return function

    for target, checks in (("generic", {}), ("cpu", {"boundscheck": True})):
        overload(function, {"error_model": "numpy", **checks}, strict=False, target=target)(implementation)
    return function


@device_function
def split(index: int, size: int) -> tuple[int, int]:
    """divmod, for numbers that are not negative."""
    quotient = int(np.int64(np.uint32(index) // np.uint32(size)))
    return quotient, index - quotient * size


@device_function
def larger(a: Real, b: Real) -> Real:
    """As in NumPy, a NaN on either side wins."""
    return b if b > a or b != b else a


class Grid(NamedTuple):
    blocks: Callable[[int], Any]  # the blocks that this call runs, given how many there are
    threads: Callable[[], Any]
    barrier: Callable[[], None]


class Kernel:
    """A body, and the shape that runs it."""

    def __init__(self, body: Callable[..., Any], *variant: object) -> None:
        self.body = device_function(body)
        self.name = "_".join(
            [body.__module__.rpartition(".")[2], body.__name__.strip("_"), *map(str, variant)]
        )

    def build(self, grid: Grid) -> Callable[..., None]:
        """The whole kernel. It takes the number of blocks, the launch's arguments and the shared memory."""
        raise NotImplementedError


class PerElement(Kernel):
    """Calls `body(i, *arguments)` for each i. Neighbouring threads get neighbouring i."""

    def build(self, grid: Grid) -> Callable[..., None]:
        body, (blocks, threads, _) = self.body, grid

        def per_element(block_count: int, given: tuple[int, tuple[Any, ...]], shared: Pointer) -> None:
            count, arguments = given
            for block in blocks(block_count):
                for thread in threads():
                    i = block * THREADS + thread
                    while i < count:
                        body(i, *arguments)
                        i += block_count * THREADS

        return per_element


@device_function
def add_compensated(total: Real, lost: Real, term: Real) -> tuple[Real, Real]:
    """Kahan's sum, which keeps long sums accurate without float64."""
    term -= lost
    result = total + term
    return result, (result - total) - term if math.isfinite(result) else ZERO


class PerRow(Kernel):
    """Reduces the pairs `body(row, k, *arguments)` over k, with a block for each part of each row.

    Both are summed; with `maximum`, the first is the largest instead.
    """

    def __init__(self, body: Callable[..., Any], *variant: object, maximum: bool = False) -> None:
        super().__init__(body, *variant)
        self.maximum = maximum

    def build(self, grid: Grid) -> Callable[..., None]:
        body, maximum, (blocks, threads, barrier) = self.body, self.maximum, grid

        def per_row(block_count: int, given: tuple[Any, ...], pairs: Pointer) -> None:
            rows, parts, length, out, arguments = given
            for block in blocks(block_count):
                item = block
                while item < rows * parts:
                    row, part = split(item, parts)
                    for thread in threads():
                        a, a_lost, b, b_lost = -INFINITY if maximum else ZERO, ZERO, ZERO, ZERO
                        k = part * THREADS + thread
                        while k < length:
                            first, second = body(row, k, *arguments)
                            a, a_lost = (
                                (larger(a, first), ZERO) if maximum else add_compensated(a, a_lost, first)
                            )
                            b, b_lost = add_compensated(b, b_lost, second)
                            k += parts * THREADS
                        pairs[thread], pairs[THREADS + thread] = a, b
                    width = THREADS // 2
                    while width:
                        barrier()
                        for thread in threads():
                            if thread < width:
                                own, other = pairs[thread], pairs[thread + width]
                                pairs[thread] = larger(own, other) if maximum else own + other
                                pairs[THREADS + thread] += pairs[THREADS + thread + width]
                        width //= 2
                    barrier()
                    for thread in threads():
                        if thread < 2:
                            out[2 * item + thread] = pairs[thread * THREADS]
                    barrier()
                    item += block_count

        return per_row
