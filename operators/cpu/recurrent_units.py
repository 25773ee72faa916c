"""All the gates of an LSTM or a GRU in one pass, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import Floats, TaskInt, Vector, advance, load, splat, store
from recaffe.operators.cpu.jit.vector_math import exp, tanh
from recaffe.operators.cpu.launch import NUMBA, launch, split_range, task_count
from recaffe.operators.cpu.records import Matrix
from recaffe.operators.cpu.scan import WholeNumbers, number_at
from recaffe.operators.sequence.units import Unit
from recaffe.operators.spec import as_matrix

_GATE_CYCLES = 40  # for a vector


class _Batch(NamedTuple):
    """A task's rows, and what says which of them are still running."""

    start: TaskInt
    stop: TaskInt
    size: int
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


@Microkernel
def _lstm(batch: _Batch, h_prev: Matrix, c_prev: Matrix, gates: Matrix, h: Matrix, c: Matrix) -> None:
    size = batch.size
    for row in range(batch.start, batch.stop):
        sums, before, hidden, cell = _row(gates, row), _row(c_prev, row), _row(h, row), _row(c, row)
        if not _is_running(batch, row):
            _hand_on(_row(h_prev, row), hidden, size, batch.drops)
            _hand_on(before, cell, size, batch.drops)
            continue
        # Two short loops overlap their iterations better than one long one.
        for k in range(0, size, LANES):
            n = size - k
            kept = _sigmoid(load(sums, size + k, n) + batch.forget_bias) * load(before, k, n)
            store(cell, k, kept + _sigmoid(load(sums, k, n)) * tanh(load(sums, 3 * size + k, n)), n)
        for k in range(0, size, LANES):
            n = size - k
            store(hidden, k, _sigmoid(load(sums, 2 * size + k, n)) * tanh(load(cell, k, n)), n)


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
        for k in range(0, size, LANES):
            n = size - k
            o, squashed = _sigmoid(load(sums, 2 * size + k, n)), tanh(load(_row(c, row), k, n))
            hidden = load(_row(dh, row), k, n) * o
            store(slopes, 2 * size + k, hidden * squashed * (1 - o), n)
            store(earlier, k, load(_row(dc, row), k, n) + hidden * (1 - squashed * squashed), n)
        for k in range(0, size, LANES):
            n = size - k
            i, g = _sigmoid(load(sums, k, n)), tanh(load(sums, 3 * size + k, n))
            f, cell = _sigmoid(load(sums, size + k, n) + batch.forget_bias), load(earlier, k, n)
            store(slopes, k, cell * g * i * (1 - i), n)
            store(slopes, size + k, cell * load(_row(c_prev, row), k, n) * f * (1 - f), n)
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
        for k in range(0, size, LANES):
            n = size - k
            u = _sigmoid(load(sums, size + k, n))
            store(hidden, k, load(before, k, n) * u + tanh(load(sums, 2 * size + k, n)) * (1 - u), n)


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
        for k in range(0, size, LANES):
            n = size - k
            u, new = _sigmoid(load(sums, size + k, n)), tanh(load(sums, 2 * size + k, n))
            hidden = load(_row(dh, row), k, n)
            store(_row(dh_prev, row), k, hidden * u, n)
            store(slopes, size + k, hidden * (load(_row(h_prev, row), k, n) - new) * u * (1 - u), n)
            store(slopes, 2 * size + k, hidden * (1 - u) * (1 - new * new), n)


# Each operator's microkernel, and the inputs that it reads.
_KERNELS = {
    "LSTMUnit": (_lstm, "h_prev c_prev gates"),
    "LSTMUnitGradient": (_lstm_gradient, "c_prev gates c dh dc"),
    "GRUUnit": (_gru, "h_prev gates"),
    "GRUUnitGradient": (_gru_gradient, "h_prev gates dh"),
}


@NUMBA.kernel(*_KERNELS)
def unit(op: Unit, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given, (microkernel, names) = op.named(ctx.inputs), _KERNELS[op.type_name]
    step, lengths = WholeNumbers.of(given["t"]), WholeNumbers.of(given.get("lengths", given["t"]))
    if step is None or lengths is None:
        return None

    def matrix(x: Buffer) -> Matrix:
        rows = in_rows(ctx, reshaped(ctx, x, *as_matrix(x.shape, -1)))
        return Matrix(data=rows, pitch=rows.strides[0])

    rows, size = as_matrix(given["h_prev"].shape, -1)
    start, count = split_range(rows, task_count(ctx, rows * -(-size // LANES) * op.gate_count * _GATE_CYCLES))
    batch = _Batch(
        start, start + count, size, lengths, step, op.sequence_lengths, op.drop_states, op.forget_bias
    )
    outputs = [Buffer.new(spec.shape) for spec in ctx.outputs]
    launch(ctx, microkernel(batch, *(matrix(given[name]) for name in names.split()), *map(matrix, outputs)))
    return outputs
