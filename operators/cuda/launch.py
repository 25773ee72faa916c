"""What a GPU kernel's lowering can queue.

On the GPU every value is a dense buffer in its operator's order.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.buffer import Block, Buffer
from recaffe.operators.cuda.shapes import (
    MOST_BLOCKS,
    MOST_ELEMENTS,
    THREADS,
    Kernel,
    PerElement,
    PerRow,
    Pointer,
    Real,
)
from recaffe.operators.device import Address, Device, DeviceArray, Matrices
from recaffe.operators.kernel import Engine, Site
from recaffe.operators.spec import INT32

CUDA = Engine("CUDA", MOST_ELEMENTS)

# Rows are cut into parts until there are about this many blocks, or a thread would have little to do.
_ENOUGH_BLOCKS, _LEAST_PER_THREAD = 2048, 8

Arrays = Callable[[Block], DeviceArray]


def _address(buffer: Buffer, arrays: Arrays) -> Address:
    return Address(arrays(buffer.block).memory, buffer.offset, buffer.dtype)


def _buffers(argument: Any) -> Iterator[Buffer]:
    if isinstance(argument, Buffer):
        yield argument
    elif isinstance(argument, tuple):
        for part in argument:
            yield from _buffers(part)


def _resolved(argument: Any, arrays: Arrays) -> Any:
    if isinstance(argument, Buffer):
        return _address(argument, arrays)
    if isinstance(argument, tuple):
        return tuple(_resolved(part, arrays) for part in argument)
    if callable(argument):  # something that differs from run to run
        return argument()
    return np.float32(argument) if isinstance(argument, float) else np.int64(argument)


class Launch(NamedTuple):
    kernel: Kernel
    grid: int
    arguments: tuple[Any, ...]

    def blocks(self) -> Iterator[Block]:
        return (buffer.block for buffer in _buffers(self.arguments))

    def run(self, device: Device, arrays: Arrays) -> bool:
        device.launch(self.kernel, self.grid, _resolved(self.arguments, arrays))
        return True


class Product(NamedTuple):
    """c = a b for batches of matrices, each of which is contiguous along its rows or its columns."""

    a: Buffer
    b: Buffer
    c: Buffer
    accumulate: bool = False

    def blocks(self) -> Iterator[Block]:
        return (buffer.block for buffer in self[:3])

    def run(self, device: Device, arrays: Arrays) -> bool:
        def seen(x: Buffer) -> Matrices:
            """cuBLAS sees a row-major matrix as its transpose, so it is asked for c' = b' a'."""
            by_rows = x.runs_along(2)
            leading = max(x.strides[1], x.shape[2]) if by_rows else max(x.strides[2], x.shape[1])
            return Matrices(_address(x, arrays), not by_rows, leading, x.strides[0])

        (batch, rows, columns), depth = self.c.shape, self.a.shape[2]
        device.multiply(
            (batch, columns, rows, depth), seen(self.b), seen(self.a), seen(self.c), self.accumulate
        )
        return True


class Check(NamedTuple):
    """Waits for a flag that kernels raise on data which they cannot use. The reference then takes over."""

    flag: Buffer

    def blocks(self) -> Iterator[Block]:
        yield self.flag.block

    def run(self, device: Device, arrays: Arrays) -> bool:
        return not device.download(arrays(self.flag.block)).any()


def per_element(site: Site, kernel: PerElement, count: int, *arguments: Any) -> None:
    if count:
        site.launches.append(Launch(kernel, min(-(-count // THREADS), MOST_BLOCKS), (count, arguments)))


@functools.cache
def _merging(maximum: bool) -> PerRow:
    def merge(row: int, part: int, pairs: Pointer, parts: int) -> tuple[Real, Real]:
        return pairs[2 * (row * parts + part)], pairs[2 * (row * parts + part) + 1]

    return PerRow(merge, "max" if maximum else "sum", maximum=maximum)


def per_row(site: Site, kernel: PerRow, rows: int, length: int, *arguments: Any) -> Buffer:
    """The pair of results for each row. A few long rows are still spread over the whole GPU."""
    parts = max(1, min(_ENOUGH_BLOCKS // rows, length // (THREADS * _LEAST_PER_THREAD)))
    pairs = Buffer.new((rows, 2 * parts))
    site.launches.append(
        Launch(kernel, min(rows * parts, MOST_BLOCKS), (rows, parts, length, pairs, arguments))
    )
    return pairs if parts == 1 else per_row(site, _merging(kernel.maximum), rows, parts, pairs, parts)


@PerElement
def _fill(i: int, y: Pointer, value: Any) -> None:
    y[i] = value


def fill(site: Site, y: Buffer, value: float) -> Buffer:
    per_element(site, _fill, y.size, y, value)
    return y


def lowered_flag(site: Site) -> Buffer:
    """A flag for a `Check`."""
    return fill(site, Buffer.new((1,), INT32), 0)
