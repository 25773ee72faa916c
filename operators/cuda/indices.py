"""Checking, sorting and counting indices. What a kernel derives from them is in range, whatever they are."""

from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import decline_where, stored
from recaffe.operators.cuda.launch import per_element
from recaffe.operators.cuda.scalars import Pointer, device_function, narrow
from recaffe.operators.cuda.source import positions, take
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.spec import INT32, INT64, Shape

# One launch merges 2^4 sorted runs, or adds up 2^5 running totals.
_MERGED_BITS, _TERMS = 4, 32


def along(shape: Shape, axis: int) -> Any:
    """Each element's position along one axis, in a shape that broadcasts to `shape`."""
    return positions((shape[axis], *[1] * (len(shape) - axis - 1)), (1, *[0] * (len(shape) - axis - 1)))


def clamped(indices: Any, count: int) -> Any:
    return np.clip(indices.astype(INT64), 0, count - 1).astype(INT32)


def checked_indices(ctx: LoweringContext, indices: Any, count: int) -> Buffer:
    """As int32. If any is not below `count`, the kernel declines."""
    wide = indices.astype(INT64)
    return stored(ctx, clamped(wide, count), [(wide < 0) | (wide >= count)])


def picked(x: Buffer, indices: Any) -> Any:
    """For a dense x of (outer, length, inner), the elements at `indices` along its middle axis."""
    outer, length, inner = x.shape
    return take(x, positions((outer, 1, inner), (length * inner, 0, 1)) + indices * inner)


def rows_at(table: Buffer, rows: Any) -> Any:
    """For a vector of them, as a matrix."""
    width = table.size // table.shape[0]
    return take(table, rows.reshape(rows.size, 1) * width + along((width,), 0))


@device_function
def _first_at_least(keys: Pointer, low: int, high: int, key: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@PerElement
def _merge(
    i: int, keys: Pointer, places: Pointer, count: int, bits: int, out: tuple[Pointer, Pointer]
) -> None:
    """A key goes after the smaller ones in each run of 2^bits, and after its equals in the earlier runs."""
    start, own, key = i >> (bits + _MERGED_BITS) << (bits + _MERGED_BITS), i >> bits << bits, keys[i]
    at = start + i - own
    for run in range(start, min(start + (1 << (bits + _MERGED_BITS)), count), 1 << bits):
        if run != own:
            at += _first_at_least(keys, run, min(run + (1 << bits), count), key + (run < own)) - run
    out[0][at], out[1][at] = key, places[i] if bits else i


class Sorted(NamedTuple):
    keys: Buffer
    places: Buffer  # where each was. Equal keys keep their order.


def sort(ctx: LoweringContext, keys: Buffer) -> Sorted:
    """A merge sort of int32. With it, rows are added in a fixed order, and so without atomics."""
    result, bits, count = Sorted(keys, keys), 0, keys.size
    while not bits or count > 1 << bits:
        given, result = result, Sorted(Buffer.new((count,), INT32), Buffer.new((count,), INT32))
        per_element(ctx, _merge, count, *given, count, bits, tuple(result))
        bits += _MERGED_BITS
    return result


@PerElement
def _search(i: int, keys: Pointer, count: int, first: int, y: Pointer) -> None:
    y[i] = _first_at_least(keys, 0, count, first + i)


def ranks(ctx: LoweringContext, keys: Buffer, first: int, count: int) -> Buffer:
    """For `count` numbers from `first` on, how many of the sorted keys are below each."""
    per_element(ctx, _search, count, keys, keys.size, first, y := Buffer.new((count,), INT32))
    return y


@PerElement
def _add_earlier(i: int, x: Pointer, lag: int, step: int, most: int, y: Pointer) -> None:
    total = 0
    for k in range(i - lag, max(i - lag - _TERMS * step, -1), -step):
        total += x[narrow(k)]
    y[i] = min(total, most)


def starts_of(ctx: LoweringContext, lengths: Buffer, total: int) -> Buffer:
    """Where each segment starts, and then where the last ends. It declines unless that is at `total`."""
    sums, step, count = checked_indices(ctx, tensor(lengths), total + 1), 1, lengths.size
    while step == 1 or count > step:
        terms, sums = sums, Buffer.new((count + 1,), INT32)
        per_element(ctx, _add_earlier, count + 1, terms, int(step == 1), step, total + 1, sums)
        step *= _TERMS
    decline_where(ctx, tensor(sums[count]) != total)
    return sums
