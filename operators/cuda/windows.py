"""A sliding window, as kernels take it."""

from typing import NamedTuple

from recaffe.operators.cuda.scalars import device_function, narrow, split, u32
from recaffe.operators.layout import Window


class Axis(NamedTuple):
    size: int = 1  # of the input
    output: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0


def axes_of(window: Window) -> tuple[Axis, Axis] | None:
    """The rows and the columns. One axis is an image of one row; three have no kernels."""
    axes = list(map(Axis, *(getattr(window, field) for field in Axis._fields)))
    rows, columns = [Axis(), *axes][-2:]
    return (rows, columns) if len(axes) <= 2 else None


@device_function
def source(axis: Axis, output: int, tap: int) -> int:
    """Where a tap of a window reads, or -1 in the padding."""
    at = output * axis.stride + tap * axis.dilation - axis.before
    return narrow(at if u32(at) < u32(axis.size) else -1)  # unsigned, so that a negative one is too large


@device_function
def reader(axis: Axis, at: int, tap: int) -> int:
    """The window that reads a position with this tap, or -1 if there is none."""
    distance = at + axis.before - tap * axis.dilation
    if distance < 0:
        return -1
    output, off = split(distance, axis.stride) if axis.stride > 1 else (distance, 0)
    return output if off == 0 and output < axis.output else -1


@device_function
def pixel_of(i: int, height: int, width: int) -> tuple[int, int, int]:
    """The plane, row and column of a flat index."""
    rest, column = split(i, width)
    plane, row = split(rest, height)
    return plane, row, column
