"""Binding: working a tape out for new sizes, in compiled code, into the tables that launches read."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import address_of
from recaffe.operators.checks import require_memory
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import Doubles, Floats, Int32s, Ints, advance
from recaffe.operators.spec import FLOAT32, FLOAT64, INT32, INT64, Array, DType, Spec
from recaffe.operators.symbolic import Op, Tape, Traced, greatest

_GUARD, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _FLOOR_DIVIDE, _MINIMUM, _MAXIMUM = range(Op.GUARD, Op.LESS)
_LESS, _LESS_EQUAL, _EQUAL, _GCD, _ROUND_TO_POWER, _SELECT, _ARANGE, _TAKE, _OUTER_SUM, _LEAST, _GREATEST = (
    range(Op.LESS, len(Op))
)
# The instructions that write what a run reads.
_TABLE, _PLACE, _ROWS, _WORD = range(len(Op), len(Op) + 4)
_TABLE_TYPES = (INT64, INT32, FLOAT32, FLOAT64)
_BOUND, _REFUSED = 0, -1  # any other result is how many words the heap needs at least


class _Heap(NamedTuple):
    """One piece of memory, as each type. It starts with a double for each register, and the constants."""

    doubles: Doubles
    ints: Ints
    int32s: Int32s
    floats: Floats
    address: int
    free: int
    size: int
    starts: Ints  # where each register's values are, and how many
    lengths: Ints


class _Targets(NamedTuple):
    addresses: Ints  # of blocks, by slot
    launches: Ints
    templates: Ints
    arena: Ints  # its address


@inline
def _calculate(op: int, a: float, b: float, c: float) -> Any:
    if op <= _MULTIPLY:
        return a + b if op == _ADD else a - b if op == _SUBTRACT else a * b
    if op <= _FLOOR_DIVIDE:
        return a / b if op == _DIVIDE else np.floor(a / b)
    if op <= _MAXIMUM:
        return min(a, b) if op == _MINIMUM else max(a, b)
    if op <= _EQUAL:
        return 1.0 if (a < b if op == _LESS else a <= b if op == _LESS_EQUAL else a == b) else 0.0
    if op == _SELECT:
        return b if a else c
    if op == _GCD:
        return float(math.gcd(int(a), int(b)))
    power = 1.0
    while power < a:
        power *= 2
    return power


@inline
def _length_of(op: int, a: int, b: int, c: int, heap: _Heap) -> int:
    lengths = heap.lengths
    if op == _ARANGE:
        return max(int(heap.doubles[heap.starts[a]]), 0)
    if op == _TAKE or op == _OUTER_SUM:  # noqa: SIM109
        return int(lengths[b] if op == _TAKE else lengths[a] * lengths[b])
    if op >= _LEAST:
        return 1
    return int(lengths[a] if lengths[a] != 1 else lengths[b] if lengths[b] != 1 else lengths[c])


@inline
def _evaluate(op: int, a: int, b: int, c: int, y: Doubles, count: int, heap: _Heap) -> bool:
    """False where Python would have raised."""
    starts, lengths = heap.starts, heap.lengths
    x, z, w = (
        advance(heap.doubles, starts[a]),
        advance(heap.doubles, starts[b]),
        advance(heap.doubles, starts[c]),
    )
    if op <= _SELECT:
        if (lengths[b] != 1 and lengths[b] != count) or (lengths[c] != 1 and lengths[c] != count):
            return False
        i_step, j_step, k_step = int(lengths[a] != 1), int(lengths[b] != 1), int(lengths[c] != 1)
        for i in range(count):
            if _DIVIDE <= op <= _FLOOR_DIVIDE and z[i * j_step] == 0:
                return False
            y[i] = _calculate(op, x[i * i_step], z[i * j_step], w[i * k_step])
    elif op == _ARANGE:
        for i in range(count):
            y[i] = i
    elif op == _TAKE:
        for i in range(count):
            if not 0 <= z[i] < lengths[a]:
                return False
            y[i] = x[int(z[i])]
    elif op == _OUTER_SUM:
        width = lengths[b]
        for i in range(lengths[a]):
            row, first = advance(y, i * width), x[i]
            for j in range(width):
                row[j] = first + z[j]
    else:
        y[0] = x[0]
        for i in range(lengths[a]):
            y[0] = min(y[0], x[i]) if op == _LEAST else max(y[0], x[i])
        return bool(lengths[a] > 0)
    return True


@inline
def _write_table(x: Doubles, count: int, kind: int, at: int, heap: _Heap) -> None:
    for i in range(count):
        if kind == 0:
            heap.ints[at + i] = int(x[i])
        elif kind == 1:
            heap.int32s[2 * at + i] = int(x[i])
        elif kind == 2:
            heap.floats[2 * at + i] = x[i]
        else:
            heap.doubles[at + i] = x[i]


@Microkernel
def _bind(count: int, code: Ints, heap: _Heap, targets: _Targets) -> int:
    """An instruction is five words: what it does, its register, and three operands."""
    free, rows, tasks, width = heap.free, 0, 0, 0
    for index in range(count):
        words = advance(code, 5 * index)
        op, register, a, b, c = words[0], words[1], words[2], words[3], words[4]
        x, length = advance(heap.doubles, heap.starts[a]), heap.lengths[a]
        if op == _GUARD:
            if x[0] != heap.doubles[b]:
                return _REFUSED
        elif op < _TABLE:
            length = _length_of(op, a, b, c, heap)
            at, free = (register, free) if length == 1 else (free, free + length)
            if free > heap.size:
                return int(free)
            heap.starts[register], heap.lengths[register] = at, length
            if not _evaluate(op, a, b, c, advance(heap.doubles, at), length, heap):
                return _REFUSED
        elif op == _PLACE:
            targets.addresses[b] = targets.arena[0] + int(x[0])
        elif op == _TABLE:
            at, free = free, free + length
            if free > heap.size:
                return int(free)
            _write_table(x, length, c, at, heap)
            targets.addresses[b] = heap.address + 8 * at
        elif op == _ROWS:  # of launch b, each a copy of the template at c
            rows, tasks, width = free, int(x[0]), targets.launches[3 * b + 2]
            free += tasks * width
            if free > heap.size:
                return int(free)
            targets.launches[3 * b], targets.launches[3 * b + 1] = heap.address + 8 * rows, tasks
            for task in range(tasks):
                for i in range(width):
                    heap.ints[rows + task * width + i] = targets.templates[c + i]
        else:  # word b of those rows gains c times the value, or without c is that value as a double
            if length != 1 and length != tasks:
                return _REFUSED
            for task in range(tasks):
                if c:
                    heap.ints[rows + task * width + b] += c * int(x[task * (length != 1)])
                else:
                    heap.doubles[rows + task * width + b] = x[task * (length != 1)]
    return _BOUND


class Word(NamedTuple):
    """One word of a launch's rows: `base + scale * value`, or with no scale a float."""

    value: Any  # a number, or an array with one for each task
    scale: int = 1
    base: int = 0


class Binder:
    """A tape, with where its results go. Once it is finished it never changes, and threads can share it."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._outputs: list[tuple[int, ...]] = []
        self._templates: list[int] = []

    def add_table(self, slot: int, values: Any, dtype: DType) -> None:
        self._add(_TABLE, values, slot, _TABLE_TYPES.index(dtype))

    def add_place(self, slot: int, offset: Any) -> None:
        self._add(_PLACE, offset, slot, 0)

    def add_launch(self, index: int, words: Sequence[Word]) -> Any:
        """Gives its number of tasks."""
        sizes = (word.value.size for word in words if getattr(word.value, "ndim", 0))
        tasks = greatest(1, *{id(size): size for size in sizes}.values())
        self._add(_ROWS, tasks, index, len(self._templates))
        for column, (value, scale, base) in enumerate(words):
            if isinstance(value, Traced | np.ndarray):
                self._add(_WORD, value, column, scale)
                self._templates.append(base)
            else:
                self._templates.append(int(encoded(Word(value, scale, base))))
        return tasks

    def _add(self, op: int, value: Any, *operands: int) -> None:
        self._outputs.append((op, 0, self._tape.register(value), *operands))

    def finish(self, measures: Sequence[Any]) -> None:
        """`measures` are the two or more whole numbers that a binding is to give back."""
        tape = self._tape
        self._measures = operator.itemgetter(*map(tape.register, measures))
        tape.seal()
        computed = (pair for pair in enumerate(tape.instructions) if pair[1].op > Op.CONSTANT)
        code = [(op, register, *(*operands, *operands[-1:] * 2)[:3]) for register, (op, operands) in computed]
        self._code, self._rows = np.array([*code, *self._outputs], INT64), np.array(self._templates, INT64)
        count = len(tape.instructions)
        self._starts, self._lengths = np.arange(count, dtype=INT64), np.ones(count, INT64)
        pieces = [np.zeros(count)]
        for register, value in tape.constants.items():
            if np.ndim(value):
                self._starts[register], self._lengths[register], count = count, value.size, count + value.size
                pieces.append(value.ravel())
            else:
                pieces[0][register] = value
        self._constants = np.concatenate(pieces, dtype=FLOAT64)
        tape.instructions, tape.constants, self._outputs = [], {}, []

    def binding(self, addresses: Array, launches: Array, arena: Array) -> "Binding":
        return Binding(self, addresses, launches, arena)


def encoded(word: Word) -> Any:
    return word.base + word.scale * word.value if word.scale else np.float64(word.value).view(np.int64)


class Binding:
    """One caller's memory for a binder's work. `addresses`, `launches` and `arena` are the caller's words."""

    def __init__(self, binder: Binder, addresses: Array, launches: Array, arena: Array) -> None:
        self._binder, self._targets = binder, _Targets(addresses, launches, binder._rows, arena)
        self._starts, self._lengths = binder._starts.copy(), binder._lengths.copy()
        self._grow(2 * len(binder._constants))

    def bind(self, sizes: Sequence[int]) -> list[int] | None:
        """The measures for these inputs of the tape, or None if they fail a guard."""
        while True:
            for register, size in zip(self._binder._tape.inputs, sizes):
                self.registers[register] = size
            if (result := self._call()) <= _BOUND:
                return None if result else [*map(int, self._binder._measures(self.registers))]
            self._grow(2 * result)

    def _grow(self, size: int) -> None:
        require_memory([Spec((size,), FLOAT64)])
        binder, heap = self._binder, np.empty(size, FLOAT64)
        heap[: len(binder._constants)] = binder._constants
        address, free = address_of(heap), len(binder._constants)
        views = _Heap(heap, heap, heap, heap, address, free, size, self._starts, self._lengths)
        call: Callable[[], int] = _bind.bound(len(binder._code), binder._code, views, self._targets)
        self.memory, self.address, self.registers, self._call = heap, address, heap.data, call
