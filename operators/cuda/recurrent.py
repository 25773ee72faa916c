"""The gates of an LSTM or a GRU in one pass, and what the compiler puts around a loop."""

from collections.abc import Sequence
from typing import Any

from recaffe.operators.arrays import sum_to
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import number, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.base import Operator
from recaffe.operators.cuda.elementwise import decline_where, evaluate_all, stored
from recaffe.operators.cuda.indices import along
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.cuda.movement import dense, expand, view
from recaffe.operators.cuda.products import matrix, product
from recaffe.operators.math.moments import SumReduceLike
from recaffe.operators.sequence.stepping import (
    CheckedLengths,
    EndToEnd,
    InitialState,
    LSTMStep,
    Timesteps,
    Trips,
    Windows,
)
from recaffe.operators.sequence.units import Unit
from recaffe.operators.spec import BOOL, FLOAT32, INT64


def _whole(x: Buffer) -> Any:
    return tensor(x).astype(INT64)


def _columns(x: Buffer, size: int) -> list[Buffer]:
    """A state as one matrix, or the gates as one for each."""
    rows = matrix(x, -1)
    return [rows[:, k * size : (k + 1) * size] for k in range(rows.shape[1] // size)]


@CUDA.kernel("LSTMUnit", "LSTMUnitGradient", "GRUUnit", "GRUUnitGradient", LSTMStep)
def unit(op: Unit, ctx: LoweringContext) -> Sequence[Buffer]:
    given, outputs = op.named(ctx.inputs), [Buffer.new(spec.shape) for spec in ctx.outputs]
    size, t, lengths = given["h_prev"].shape[-1], given.pop("t"), given.pop("lengths", None)
    terms = [given.pop("gates"), *(_product(ctx, given) if isinstance(op, LSTMStep) else ())]
    parts = zip(*(map(tensor, _columns(term, size)) for term in terms))
    gates = [sum(others, first) for first, *others in parts]
    is_active = (
        _whole(t.reshaped()) < _whole(lengths.reshaped(lengths.size, 1)) if lengths else number(1, BOOL)
    )
    values = op.pieces(is_active, gates, {name: tensor(matrix(x, -1)) for name, x in given.items()})
    wanted = [
        (piece, k < len(ctx.wanted) and ctx.wanted[k])
        for k, y in enumerate(outputs)
        for piece in _columns(y, size)
    ]
    evaluate_all(
        ctx,
        [(y, value.astype(FLOAT32)) for (y, is_wanted), value in zip(wanted, [*values, *gates]) if is_wanted],
    )
    return outputs


def _product(ctx: LoweringContext, given: dict[str, Buffer]) -> list[Buffer]:
    """The terms that an LSTMStep adds to its gates. This takes their inputs from `given`."""
    x, w, bias = given.pop("x"), given.pop("w"), given.pop("b", None)
    return [product(ctx, matrix(x, -1), matrix(w, 1, True)), *([bias.reshaped(1, bias.size)] if bias else [])]


CUDA.kernel(EndToEnd, any_type=True)(view)
CUDA.kernel(InitialState, any_type=True)(expand)


@CUDA.kernel(Timesteps, Trips, any_type=True)
def timesteps(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    (spec,) = ctx.outputs
    return [stored(ctx, along(spec.shape, 0).astype(spec.dtype))]


@CUDA.kernel("SumReduceLike")
def initial_state_gradient(op: SumReduceLike, ctx: LoweringContext) -> Sequence[Buffer]:
    x, like = ctx.inputs
    total: Any = sum_to(tensor(x), op.aligned(x.shape, like.shape))
    return [stored(ctx, total).reshaped(*like.shape)]


@CUDA.kernel(Windows, any_type=True)
def windows(op: Windows, ctx: LoweringContext) -> Sequence[Buffer]:
    x = ctx.inputs[0]
    pitch = x.size // x.shape[0]
    return [dense(ctx, x.view(ctx.outputs[0].shape, (pitch, pitch, *x.strides[1:]), op.offset * pitch))]


@CUDA.kernel(CheckedLengths, any_type=True)
def checked_lengths(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    lengths, steps = ctx.inputs
    wide = _whole(lengths)
    decline_where(ctx, (wide < 0) | (wide > steps.shape[0]))
    return [lengths]
