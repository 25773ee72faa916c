"""The records that microkernels share.

Each is built with buffers and per-task arrays while lowering, and holds pointers and numbers in
compiled code.
"""

from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.jit.vector import Floats, Ints, TaskInt
from recaffe.operators.cpu.launch import Pointer, row_offsets


class Matrix(NamedTuple):
    """Row i starts at `data[i * pitch]`."""

    data: Floats
    pitch: int


class Rows(NamedTuple):
    """Row i starts at `data[offsets[i]]`."""

    data: Floats
    offsets: Ints


class StridedRows(NamedTuple):
    """Value j of row i is `data[offsets[i] + j * step]`."""

    data: Floats
    offsets: Ints
    step: int


class PaddedImage(NamedTuple):
    """Pixel (i, j) starts at `data[ys[i] + xs[j]]`, or at `padding` if that index is negative."""

    data: Floats
    ys: Ints
    xs: Ints
    padding: Floats


class TapTable(NamedTuple):
    """Tap t of window i is at `offsets[i * taps + t]`, which is negative in the padding."""

    offsets: Ints
    taps: int


class Groups(NamedTuple):
    """Matrix products side by side, and how far apart their operands lie.

    In x and y they may come in sets of `parts`. The steps are then between the sets.
    """

    number: TaskInt
    x_step: int
    w_step: TaskInt
    y_step: int
    parts: int = 1
    x_part: int = 0
    y_part: int = 0


class Clamp(NamedTuple):
    floor: float
    ceiling: float


class EpilogueParams(NamedTuple):
    """y = clamp(sums + bias + residual). A part that is absent points at other memory."""

    y: Rows
    bias: Floats
    has_bias: bool
    residual: Rows
    has_residual: bool
    clamp: Clamp


class Affine(NamedTuple):
    """x * scale + bias, with a value of each for every channel."""

    scale: Floats
    bias: Floats


class Statistics(NamedTuple):
    means: Floats
    rstds: Floats  # 1 / sqrt(variance + epsilon)


class Output(NamedTuple):
    data: Floats
    streaming: bool  # whether to write it past the cache


def rows_of(ctx: LoweringContext, buffer: Buffer, row: Any = 0, column: Any = 0) -> Rows:
    """From each task's first row and column on. The last axis runs along a row."""
    return Rows(data=Pointer(buffer, column), offsets=Pointer(row_offsets(ctx, buffer), row))


def strided_rows_of(ctx: LoweringContext, buffer: Buffer, row: Any, column: Any, step: int) -> StridedRows:
    data, offsets = rows_of(ctx, buffer, row, column * step)
    return StridedRows(data=data, offsets=offsets, step=step)
