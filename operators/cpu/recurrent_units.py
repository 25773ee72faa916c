"""All the gates of an LSTM or a GRU in one pass, and their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights, multiply, split_product
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES, LINE, PANEL
from recaffe.operators.cpu.jit.vector import (
    MANY,
    Floats,
    TaskInt,
    Vector,
    advance,
    load,
    load_many,
    prefetch,
    splat,
    store,
)
from recaffe.operators.cpu.jit.vector_math import exp, tanh
from recaffe.operators.cpu.launch import NUMBA, launch, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Matrix, rows_of
from recaffe.operators.cpu.scan import WholeNumbers, number_at
from recaffe.operators.sequence.stepping import LSTMStep
from recaffe.operators.sequence.units import Unit
from recaffe.operators.spec import as_matrix

_GATE_CYCLES = 40  # for a vector
_ROWS_AT_ONCE = 96  # whose gates stay in cache


class _Batch(NamedTuple):
    """A task's rows and columns, and what says which rows are still running."""

    start: TaskInt
    stop: TaskInt
    column: TaskInt
    width: TaskInt
    size: int  # of a whole row of a state
    lengths: WholeNumbers
    step: WholeNumbers
    has_lengths: bool
    drops: bool
    forget_bias: float


@inline
def _is_running(batch: _Batch, row: int) -> bool:
    return not batch.has_lengths or bool(number_at(batch.step, 0) < number_at(batch.lengths, row))


@inline
def _row(x: Matrix, row: int) -> Floats:
    return advance(x.data, row * x.pitch)


@inline
def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@inline
def _hand_on(x: Floats, y: Floats, size: int, drops: bool) -> None:
    for k in range(0, size, LANES):
        store(y, k, splat(0) if drops else load(x, k, size - k), size - k)


class _Addend(NamedTuple):
    """The input's share of the gates, where the sums do not have that yet."""

    rows: Matrix
    is_given: bool


@inline
def _gate(sums: Floats, more: _Addend, row: int, at: int, count: int) -> Vector:
    """The addend has left the cache since it was made. Sending for it here hides that behind arithmetic."""
    total = load_many(sums, at, count)
    if more.is_given:
        for line in range(0, MANY, LINE):
            prefetch(_row(more.rows, row + 2), at + line)
        total += load_many(_row(more.rows, row), at, count)
        store(sums, at, total, count)
    return total


@Microkernel
def _lstm(
    batch: _Batch, h_prev: Matrix, c_prev: Matrix, gates: Matrix, h: Matrix, c: Matrix, more: _Addend
) -> None:
    """Of the four, only this one is given less than whole rows."""
    size, first, end = batch.size, batch.column, batch.column + batch.width
    for row in range(batch.start, batch.stop):
        sums, before, hidden, cell = _row(gates, row), _row(c_prev, row), _row(h, row), _row(c, row)
        # Two short loops overlap their iterations better than one long one.
        for k in range(first, end, MANY):
            n = end - k
            kept = _sigmoid(_gate(sums, more, row, size + k, n) + batch.forget_bias) * load_many(before, k, n)
            new = _sigmoid(_gate(sums, more, row, k, n)) * tanh(_gate(sums, more, row, 3 * size + k, n))
            store(cell, k, kept + new, n)
        for k in range(first, end, MANY):
            n = end - k
            store(
                hidden, k, _sigmoid(_gate(sums, more, row, 2 * size + k, n)) * tanh(load_many(cell, k, n)), n
            )
        if not _is_running(batch, row):
            _hand_on(advance(_row(h_prev, row), first), advance(hidden, first), batch.width, batch.drops)
            _hand_on(advance(before, first), advance(cell, first), batch.width, batch.drops)


@Microkernel
def _lstm_gradient(
    batch: _Batch, c_prev: Matrix, gates: Matrix, c: Matrix, dh: Matrix, dc: Matrix, dh_prev: Matrix,
    dc_prev: Matrix, dgates: Matrix,
) -> None:  # fmt: skip
    size = batch.size
    for row in range(batch.start, batch.stop):
        sums, slopes, earlier, is_running = (
            _row(gates, row),
            _row(dgates, row),
            _row(dc_prev, row),
            _is_running(batch, row),
        )
        _hand_on(_row(dh, row), _row(dh_prev, row), size, is_running or batch.drops)
        if not is_running:
            _hand_on(_row(dc, row), earlier, size, batch.drops)
            _hand_on(sums, slopes, 4 * size, True)
            continue
        for k in range(0, size, MANY):
            n = size - k
            o, squashed = _sigmoid(load_many(sums, 2 * size + k, n)), tanh(load_many(_row(c, row), k, n))
            hidden = load_many(_row(dh, row), k, n) * o
            store(slopes, 2 * size + k, hidden * squashed * (1 - o), n)
            store(earlier, k, load_many(_row(dc, row), k, n) + hidden * (1 - squashed * squashed), n)
        for k in range(0, size, MANY):
            n = size - k
            i, g = _sigmoid(load_many(sums, k, n)), tanh(load_many(sums, 3 * size + k, n))
            f, cell = _sigmoid(load_many(sums, size + k, n) + batch.forget_bias), load_many(earlier, k, n)
            store(slopes, k, cell * g * i * (1 - i), n)
            store(slopes, size + k, cell * load_many(_row(c_prev, row), k, n) * f * (1 - f), n)
            store(slopes, 3 * size + k, cell * i * (1 - g * g), n)
            store(earlier, k, cell * f, n)


@Microkernel
def _gru(batch: _Batch, h_prev: Matrix, gates: Matrix, h: Matrix) -> None:
    size = batch.size
    for row in range(batch.start, batch.stop):
        sums, before, hidden = _row(gates, row), _row(h_prev, row), _row(h, row)
        if not _is_running(batch, row):
            _hand_on(before, hidden, size, batch.drops)
            continue
        for k in range(0, size, MANY):
            n = size - k
            u = _sigmoid(load_many(sums, size + k, n))
            store(
                hidden, k, load_many(before, k, n) * u + tanh(load_many(sums, 2 * size + k, n)) * (1 - u), n
            )


@Microkernel
def _gru_gradient(
    batch: _Batch, h_prev: Matrix, gates: Matrix, dh: Matrix, dh_prev: Matrix, dgates: Matrix
) -> None:
    size = batch.size
    for row in range(batch.start, batch.stop):
        sums, slopes, is_running = _row(gates, row), _row(dgates, row), _is_running(batch, row)
        _hand_on(sums, slopes, size if is_running else 3 * size, True)
        if not is_running:
            _hand_on(_row(dh, row), _row(dh_prev, row), size, batch.drops)
            continue
        for k in range(0, size, MANY):
            n = size - k
            u, new = _sigmoid(load_many(sums, size + k, n)), tanh(load_many(sums, 2 * size + k, n))
            hidden = load_many(_row(dh, row), k, n)
            store(_row(dh_prev, row), k, hidden * u, n)
            store(slopes, size + k, hidden * (load_many(_row(h_prev, row), k, n) - new) * u * (1 - u), n)
            store(slopes, 2 * size + k, hidden * (1 - u) * (1 - new * new), n)


# Each operator's microkernel, and the inputs that it reads.
_KERNELS = {
    "LSTMUnit": (_lstm, "h_prev c_prev gates"),
    "LSTMUnitGradient": (_lstm_gradient, "c_prev gates c dh dc"),
    "GRUUnit": (_gru, "h_prev gates"),
    "GRUUnitGradient": (_gru_gradient, "h_prev gates dh"),
}


def _as_matrix(ctx: LoweringContext, x: Buffer) -> Buffer:
    return in_rows(ctx, reshaped(ctx, x, *as_matrix(x.shape, -1)))


def _rows(ctx: LoweringContext, x: Buffer) -> Matrix:
    x = _as_matrix(ctx, x)
    return Matrix(data=x, pitch=x.strides[0])


def _call(
    op: Unit, ctx: LoweringContext, kind: str, given: Mapping[str, Buffer], outputs: Sequence[Buffer],
    tasks: Sequence[Any] = (),
) -> Invocation:  # fmt: skip
    """`tasks` are first rows, row counts, first columns and column counts. By default they are whole rows."""
    (microkernel, names), (rows, size) = _KERNELS[kind], as_matrix(given["h_prev"].shape, -1)
    cycles = rows * -(-size // LANES) * op.gate_count * _GATE_CYCLES
    row, count, column, width = tasks or (*split_range(rows, task_count(ctx, cycles)), 0, size)
    clock = (WholeNumbers.of(given.get(name, given["t"])) for name in ("lengths", "t"))
    lengths, step = filter(None, clock)
    batch = _Batch(
        row,
        row + count,
        column,
        width,
        size,
        lengths,
        step,
        op.sequence_lengths,
        op.drop_states,
        op.forget_bias,
    )
    records: list[Any] = [_rows(ctx, x) for x in (*map(given.__getitem__, names.split()), *outputs)]
    if microkernel is _lstm:
        records.append(
            _Addend(_rows(ctx, given["added"]) if "added" in given else records[0], "added" in given)
        )
    return microkernel(batch, *records)


def _can_read(given: Mapping[str, Buffer]) -> bool:
    return all(WholeNumbers.of(given[name]) for name in ("lengths", "t") if name in given)


@NUMBA.kernel(*_KERNELS)
def unit(op: Unit, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given, outputs = op.named(ctx.inputs), [Buffer.new(spec.shape) for spec in ctx.outputs]
    if not _can_read(given):
        return None
    launch(ctx, _call(op, ctx, op.type_name, given, outputs))
    return outputs


@NUMBA.kernel(LSTMStep)
def lstm_step(op: LSTMStep, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """A task has some columns of the state: it sums all four gates for those, and applies them."""
    given, (*states, sums) = op.named(ctx.inputs), (Buffer.new(spec.shape) for spec in ctx.outputs)
    if not _can_read(given):
        return None
    x, w, (rows, size) = _as_matrix(ctx, given["x"]), given["w"], as_matrix(states[0].shape, -1)
    weights = PackedWeights.pack(ctx, w.reshaped(1, *w.shape).transpose((0, 2, 1)))
    bias = in_rows(ctx, reshaped(ctx, given["b"], 4 * size)) if "b" in given else None
    out, threads = (
        Epilogue(_as_matrix(ctx, sums), bias),
        ctx.compiler.threads,
    )
    given["added"], given["gates"], ctx.label = given["gates"], sums, "gemm and gates"

    def products(*tasks: Any) -> list[Invocation]:
        return multiply(ctx, rows_of(ctx, x, tasks[0]), x[0], weights, out, tasks)

    if size % (PANEL * threads):
        launch(ctx, *products(*split_product(ctx, rows, 4 * x.shape[1], weights)))
        launch(ctx, _call(op, ctx, "LSTMUnit", given, states))
    else:
        blocks = split_range(rows, -(-rows // _ROWS_AT_ONCE))
        column, width, row, count = task_grid(split_range(size, threads, PANEL), blocks)
        calls = [call for gate in range(4) for call in products(row, count, gate * size + column, width)]
        launch(ctx, *calls, _call(op, ctx, "LSTMUnit", given, states, (row, count, column, width)))
    return [*states, sums]
