"""Local response normalization."""

from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows
from recaffe.operators.cpu.image import from_pixels, output_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    load,
    load_wide,
    splat,
    splat_wide,
    sqrt,
    store,
)
from recaffe.operators.cpu.jit.vector_math import exp, log
from recaffe.operators.cpu.launch import NUMBA, launch, scratch, split_range, task_count
from recaffe.operators.cpu.records import Matrix, Rows, rows_of
from recaffe.operators.nn.lrn import LRN


class _LRNParams(NamedTuple):
    size: int
    alpha: float  # over the size
    beta: float
    bias: float


@Microkernel
def _lrn(count: int, channels: int, x: Rows, params: _LRNParams, space: Matrix, y: Rows) -> None:
    """Several pixels are squared before any is summed, as a load just after overlapping stores would
    stall.
    """
    (size, alpha, beta, bias), (squares, pitch) = params, space
    for i in range(0, 8 * pitch, LANES):
        store(squares, i, splat(0.0))
    for first in range(0, count, 8):
        for pixel in range(first, min(first + 8, count)):
            for c in range(0, channels, LANES):
                value = load(x.data, x.offsets[pixel] + c, channels - c)
                store(squares, (pixel - first) * pitch + (size - 1) // 2 + c, value * value)
        for pixel in range(first, min(first + 8, count)):
            for c in range(0, channels, WIDE):
                sums = splat_wide(0.0)
                for k in range(size):
                    sums += load_wide(squares, (pixel - first) * pitch + c + k)
                base, value = sums * alpha + bias, load_wide(x.data, x.offsets[pixel] + c, channels - c)
                if beta == 0.75:  # nearly every net's choice
                    value /= sqrt(base * sqrt(base))
                else:
                    value *= exp(log(base) * -beta)
                store(y.data, y.offsets[pixel] + c, value, channels - c)


@NUMBA.kernel("LRN")
def lrn(op: LRN, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if any(ctx.wanted[1:]) or not (op.bias > 1e-20 and op.alpha >= 0 and op.beta > 0) or op.size > 1024:
        return None
    x, y = in_rows(ctx, pixels(op, ctx.inputs[0])), output_pixels(op, ctx)
    channels = x.shape[-1]
    row, count = split_range(x.size // channels, task_count(ctx, x.size))
    pitch = round_up(channels, WIDE) + round_up(op.size, LANES)
    params = _LRNParams(size=op.size, alpha=op.alpha / op.size, beta=op.beta, bias=op.bias)
    space = Matrix(data=scratch(ctx, 8 * pitch), pitch=pitch)
    launch(
        ctx,
        _lrn(count, channels, x=rows_of(ctx, x, row), params=params, space=space, y=rows_of(ctx, y, row)),
    )
    return [from_pixels(op, y)]
