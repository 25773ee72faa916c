"""A sliding window, as kernels take it."""

from recaffe.operators.cuda.shapes import device_function, split
from recaffe.operators.layout import Window

# The input size, output size, kernel, stride, dilation and padding along one axis.
Axis = tuple[int, int, int, int, int, int]
SIZE, OUTPUT, KERNEL = range(3)


def axes_of(window: Window) -> tuple[Axis, Axis] | None:
    """The rows and the columns. One axis is an image of one row; three have no kernels."""
    axes = list(zip(window.size, window.output, window.kernel, window.stride, window.dilation, window.before))
    rows, columns = [(1, 1, 1, 1, 1, 0), *axes][-2:]
    return (rows, columns) if len(axes) <= 2 else None


@device_function
def source(axis: Axis, output: int, tap: int) -> int:
    """Where a tap of a window reads, or -1 in the padding."""
    size, _, _, stride, dilation, before = axis
    at = output * stride + tap * dilation - before
    return at if 0 <= at < size else -1


@device_function
def reader(axis: Axis, at: int, tap: int) -> int:
    """The window that reads a position with this tap, or -1 if there is none."""
    _, outputs, _, stride, dilation, before = axis
    distance = at + before - tap * dilation
    if distance < 0:
        return -1
    output, off = split(distance, stride)
    return output if off == 0 and output < outputs else -1


@device_function
def pixel_of(i: int, height: int, width: int) -> tuple[int, int, int]:
    """The plane, row and column of a flat index."""
    rest, column = split(i, width)
    plane, row = split(rest, height)
    return plane, row, column
