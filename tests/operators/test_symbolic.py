"""Symbols against plain numbers: whatever sizes pass the guards must give what the plain code gives."""

import math

import numpy as np
import pytest

from recaffe.operators import Spec
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.cpu.binding import Binder
from recaffe.operators.symbolic import (
    Tape,
    arange,
    cheapest,
    gcd,
    greatest,
    least,
    offsets,
    select,
    take,
    typical,
)

FUNCTIONS = {
    "arithmetic": lambda a, b: (
        (a + 3) * b - a // 2 + -a % 5 + abs(a - b) + math.ceil(a / 3) + math.floor(7 / b)
    ),
    "choices": lambda a, b: (
        select((a > b) | (b != 7), least(a, 9, b), greatest(a, 2 * b)) + gcd(a, b) + typical(a)
    ),
    "outer": lambda a, b: np.add.outer(arange(a) * 5, arange(b) - 1),
    "broadcast": lambda a, b: arange(a)[:, None] * np.arange(3) + arange(b)[:, None, None],
    "where": lambda a, b: np.where((arange(a) >= 2) & (arange(a) < b), arange(a).clip(3, b), -1),
    "take": lambda a, b: take(offsets((a, 1, b), (1, 9, a)), arange(b) * 2) + arange(a)[-1],
    "extremes": lambda a, b: (arange(a) % b).max() - (b - arange(a)).min() + (arange(a) > b).any() * 2,
}
GUARDED = {
    "branch": lambda a, b: a if a > b else 2 * b,
    "range": lambda a, b: sum(range(a)) + b,
    "set": lambda a, b: len({a, b, 5}) * a,
    "numpy": lambda a, b: np.cumsum(arange(a)) + b,
    "equal": lambda a, b: a * b if a == 6 else 0 * b,
    "cheapest": lambda a, b: cheapest({1: a * a, 2: 5 * b, 3: 40}) * b,
    "out of range": lambda a, b: take(arange(a), least(b, 7)),
}


def traced(function, *sizes):
    """A function of other sizes that gives the same as a flat list, or None if a guard fails."""
    tape, addresses = Tape(), np.zeros(2, np.int64)
    result, binder = function(*map(tape.input, sizes)), Binder(tape)
    table = result + np.zeros(1, np.int64)
    binder.add_table(1, table, np.dtype(np.int64))
    binder.add_place(0, table.size)
    binder.finish([table.size, 0])
    binding = binder.binding(addresses, np.zeros(3, np.int64), np.zeros(1, np.int64))

    def call(*others):
        if not binding.bind(others):
            return None
        return binding.memory.view(np.int64)[(addresses[1] - binding.address) // 8 :][: addresses[0]].tolist()

    return call


@pytest.mark.parametrize("name", FUNCTIONS)
def test_code_without_branches_serves_all_sizes(name):
    bound = traced(FUNCTIONS[name], 6, 4)
    for sizes in [(6, 4), (2, 2), (300, 41), *np.random.RandomState(0).randint(2, 20, (50, 2)).tolist()]:
        assert bound(*sizes) == np.ravel(FUNCTIONS[name](*sizes)).tolist()


@pytest.mark.parametrize("name", GUARDED)
def test_other_code_serves_some_sizes_and_refuses_the_rest(name):
    bound = traced(GUARDED[name], 6, 4)
    results = {(a, b): bound(a, b) for a in range(1, 12) for b in range(1, 12)}
    assert results[6, 4] and None in results.values()
    for sizes, result in results.items():
        assert result is None or result == np.ravel(GUARDED[name](*sizes)).tolist()


def test_a_symbol_cannot_be_used_after_compiling():
    tape = Tape()
    size = tape.input(5)
    tape.seal()
    with pytest.raises(AssertionError, match="after compiling"):
        range(size)


def test_views_and_shapes_keep_their_symbols():
    tape = Tape()
    n = tape.input(10)
    view = Buffer.new((n, 4, 6)).transpose((0, 2, 1))[1:, ::2].reshaped(n - 1, 3, 2, 2)
    assert Spec.of_sizes(view.shape).values()[0] is view.shape[0] and not n.is_pinned
