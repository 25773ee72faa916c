"""The mean and the spread of runs of values that lie side by side."""

import math

import numpy as np

from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    advance,
    keep,
    load,
    load_wide,
    magnitude,
    prefetch,
    splat_wide,
    sqrt,
    store,
    total,
)
from recaffe.operators.cpu.records import Rows

RUN = 32 * WIDE  # values summed in float32 before the total moves to float64


@inline
def moments(x: Floats, size: int, epsilon: float) -> tuple[float, float]:
    """The mean and 1 / sqrt(variance + epsilon), in one pass over memory.

    Each run is centred on its own mean while it is in cache, and the runs are merged in float64.
    """
    mean = squares = 0.0
    for first in range(0, size, RUN):
        count, run = min(RUN, size - first), advance(x, first)
        sums = splat_wide(0.0)
        for i in range(0, count, WIDE):
            sums += load_wide(run, i, count - i)
        centre = np.float32(total(sums) / count)
        sums = spread = splat_wide(0.0)
        for i in range(0, count, WIDE):
            prefetch(run, i + RUN)
            prefetch(run, i + RUN + LANES)
            offset = keep(load_wide(run, i, count - i) - centre, count - i, 0.0)
            sums, spread = sums + offset, spread + offset * offset
        drift = np.float64(total(sums)) / count
        gap, share = centre + drift - mean, count / (first + count)
        mean += gap * share
        squares += total(spread) - drift * drift * count + gap * gap * first * share
    return mean, 1 / math.sqrt(abs(squares) / size + epsilon)


@inline
def _sums_about(x: Floats, size: int, centre: float) -> tuple[float, float]:
    """Of the distances from the centre, and of their squares."""
    whole = size - size % WIDE
    sums = keep(load_wide(x, whole, size - whole) - centre, size - whole, 0.0)
    squares = sums * sums
    for i in range(0, whole, WIDE):
        offset = load_wide(x, i) - centre
        sums, squares = sums + offset, squares + offset * offset
    return total(sums), total(squares)


@inline
def block_size(size: int) -> int:
    """How many runs of this size to give `block_moments` at once, so that they stay in the nearest cache."""
    return max(1, min(LANES, 4 * RUN // size))


@inline
def block_moments(x: Rows, count: int, size: int, epsilon: float, found: Floats) -> None:
    """`found` gets three vectors: the rough means, what those left out, and 1 / sqrt(variance + epsilon).

    Short runs go through each step together, as one alone would mostly wait for its sums.
    """
    if size > RUN:
        for k in range(count):
            mean, found[2 * LANES + k] = moments(advance(x.data, x.offsets[k]), size, epsilon)
            found[k], found[LANES + k] = mean, mean - np.float32(mean)
        return
    share, whole = np.float32(1 / size), size - size % WIDE
    for k in range(count):
        run = advance(x.data, x.offsets[k])
        sums = load_wide(run, whole, size - whole)
        for i in range(0, whole, WIDE):
            sums += load_wide(run, i)
        found[k] = total(sums) * share
    for k in range(count):
        found[LANES + k], found[2 * LANES + k] = _sums_about(advance(x.data, x.offsets[k]), size, found[k])
    rest = load(found, LANES, count) * share
    store(found, LANES, rest)
    store(
        found, 2 * LANES, 1 / sqrt(magnitude(load(found, 2 * LANES, count) * share - rest * rest) + epsilon)
    )
