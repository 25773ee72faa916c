"""Import rules for LSTM, GRU and RNN. Each direction of a layer becomes a RecurrentNetwork."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import require
from recaffe.operators.spec import INT32
from recaffe.runtime.host_ops.recurrent import RecurrentNetwork
from recaffe.runtime.onnx.import_control import backwards
from recaffe.runtime.onnx.reader import RULES, Known, Reader, constant, fixed_size

Activation = Callable[[Reader, Known], Known]
# Those with an alpha, or an alpha and a beta, and their defaults.
_PARAMETERS = {
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
}
_TYPES = "Relu Tanh Sigmoid Softsign Softplus HardSigmoid LeakyRelu ThresholdedRelu Elu"


def _activation(name: str, alphas: Iterator[float], betas: Iterator[float], clip: float | None) -> Activation:
    kinds, name = {kind.lower(): kind for kind in _TYPES.split()}, name.lower()
    require(name in kinds or name in _PARAMETERS, f"there is no activation {name!r}")
    numbers = [next(given, default) for given, default in zip((alphas, betas), _PARAMETERS.get(name, ()))]

    def apply(g: Reader, x: Known) -> Known:
        x = x if clip is None else g("Clip", x, min=-clip, max=clip)
        if name == "affine":
            return g("Scale", x, scale=numbers[0], bias=numbers[1])
        if name == "scaledtanh":
            return g.scaled(g("Tanh", g.scaled(x, numbers[1])), numbers[0])
        return g(kinds[name], x, **dict(zip(("alpha", "beta"), numbers)))

    return apply


class _Step(NamedTuple):
    """What a cell's step is built from. `functions` is None for the usual activations, which have a unit."""

    g: Reader
    share: Callable[[Known], Known]  # gives a value of the enclosing graph in this one
    row: Known  # the input's product
    states: Sequence[Known]
    clock: Sequence[Known]  # the lengths, if there are any, and the step's number
    functions: Sequence[Activation] | None

    def product(self, x: Known, w: Known, b: Known | None) -> Known:
        return self.g("FC", x, self.share(w), b and self.share(b), axis=2)

    def unit(self, kind: str, gates: Known) -> list[Known]:
        inputs = *self.states, gates, *self.clock
        return self.g.several(kind, len(self.states), *inputs, sequence_lengths=len(self.clock) > 1)

    def masked(self, *after: Known) -> list[Known]:
        """A sequence that has ended keeps its states."""
        if len(self.clock) == 1:
            return list(after)

        def chosen(x: Known, comparison: str) -> Known:
            mask = self.g.cast(self.g(comparison, *self.clock), self.row.element)
            return self.g("Mul", x, mask, broadcast=True, axis=1)

        return [self.g("Add", chosen(new, "GT"), chosen(old, "LE")) for new, old in zip(after, self.states)]


def _rnn(outer: Reader, step: _Step, r: Known, b: Known | None, peepholes: None) -> list[Known]:
    g, (function,) = step.g, step.functions or [lambda g, x: g("Tanh", x)]
    return step.masked(function(g, g("Sum", step.product(step.states[0], r, b), step.row)))


def _gru(
    outer: Reader, step: _Step, r: Known, b: Known | None, peepholes: None, *, linear_before_reset: int = 0
) -> list[Known]:
    g, (h,), parts = step.g, step.states, step.g.several("Split", 3, step.row, axis=2)
    weights = list(zip(_cut(outer, r, 3), _cut(outer, b, 3) if b else [None] * 3))
    reset, update = (g("Sum", step.product(h, *pair), part) for pair, part in zip(weights[:2], parts))
    opened = step.functions[0](g, reset) if step.functions else g("Sigmoid", reset)
    if linear_before_reset:
        new = g("Sum", g("Mul", opened, step.product(h, *weights[2])), parts[2])
    else:
        new = g("Sum", step.product(g("Mul", opened, h), *weights[2]), parts[2])
    if not step.functions:
        return step.unit("GRUUnit", g("Concat", reset, update, new, axis=2))
    kept, new = step.functions[0](g, update), step.functions[1](g, new)
    return step.masked(g("Add", new, g("Mul", kept, g("Sub", h, new))))


def _lstm(
    outer: Reader, step: _Step, r: Known, b: Known | None, peepholes: Known | None, *, input_forget: int = 0
) -> list[Known]:
    g, (h, c) = step.g, step.states
    gates = g("Sum", step.product(h, r, b), step.row)
    if not (step.functions or peepholes or input_forget):
        return step.unit("LSTMUnit", gates)
    gate, cell, output = step.functions or [_activation(f, iter(()), iter(()), None) for f in _USUAL["LSTM"]]
    (i, f, o, new), holes = (
        g.several("Split", 4, gates, axis=2),
        _cut(outer, peepholes, 3) if peepholes else [],
    )

    def opened(total: Known, hole: int, seen: Known) -> Known:
        return gate(g, g("Add", total, g("Mul", seen, step.share(holes[hole]))) if holes else total)

    i = opened(i, 0, c)
    f = g("Scale", i, scale=-1.0, bias=1.0) if input_forget else opened(f, 2, c)
    c = g("Add", g("Mul", f, c), g("Mul", i, cell(g, new)))
    return step.masked(g("Mul", opened(o, 1, c), output(g, c)), c)


_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Each cell's step, and for each of Caffe2's gates its place among ONNX's.
_CELLS: dict[str, tuple[Any, list[int]]] = {
    "LSTM": (_lstm, [0, 2, 1, 3]),
    "GRU": (_gru, [1, 0, 2]),
    "RNN": (_rnn, [0]),
}


def _cut(g: Reader, x: Known, count: int) -> list[Known]:
    return g.several("Split", count, x, axis=0) if count > 1 else [x]


def _layer(
    kind: str, g: Reader, x: Known, w: Known, r: Known, b: Known | None = None, lengths: Known | None = None,
    h: Known | None = None, c: Known | None = None, peepholes: Known | None = None, *,
    hidden_size: int | None = None, direction: str = "forward", layout: int = 0, clip: float | None = None,
    activations: Sequence[bytes] = (), activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (), output_sequence: int = 0, **options: int,
) -> list[Known]:  # fmt: skip
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(direction)
    require(ways, f"there is no direction {direction!r}")
    assert ways
    (cell, order), usual, dtype = _CELLS[kind], _USUAL[kind], x.element
    names = [name.decode().lower() for name in activations] or usual * len(ways)
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, alphas, betas, clip) for name in names]
    zeros = constant(np.zeros(hidden_size or fixed_size(r, -1, "its state"), dtype))

    def turned(value: Known) -> Known:
        return g("Transpose", value, axes=(1, 0, 2)) if layout else value

    def own(value: Known, k: int) -> Known:
        return g("Squeeze", _cut(g, value, len(ways))[k], dims=[0])

    def in_order(value: Known) -> Known:
        gates = _cut(g, value, len(order))
        return g("Concat", *(gates[k] for k in order), axis=0) if order[1:] else value

    def reversed_(value: Known) -> Known:
        return g("ReversePackedSegs", value, lengths) if lengths else backwards(g, value)

    x, sides = turned(x), []
    for k, is_reversed in enumerate(ways):
        wb, rb = map(in_order, _cut(g, own(b, k), 2)) if b else (None, None)
        rows = g("FC", reversed_(x) if is_reversed else x, in_order(own(w, k)), wb, axis=2)
        rows.dtype, part = dtype, slice(k * len(usual), (k + 1) * len(usual))
        initial = [own(turned(state), k) if state else zeros for state in (h, c)[: 1 + (kind == "LSTM")]]
        weights = {"r": in_order(own(r, k)), "b": rb, "peepholes": peepholes and own(peepholes, k)}
        special = None if names[part] == usual and clip is None else functions[part]
        every, *lasts = _over_time(
            g, rows, initial, lengths, special, functools.partial(cell, **weights, **options)
        )
        every = g("VariableLengthSequencePadding", every, lengths) if lengths else every
        sides.append([g("ExpandDims", reversed_(every) if is_reversed else every, dims=[1]), *lasts])
    every, *lasts = (g("Concat", *each, axis=int(not k)) for k, each in enumerate(zip(*sides)))
    return [g("Transpose", every, axes=(2, 0, 1, 3)) if layout else every, *map(turned, lasts)]


def _over_time(
    g: Reader, rows: Known, initial: Sequence[Known], lengths: Known | None,
    functions: Sequence[Activation] | None, cell: Callable[[Reader, _Step], list[Known]],
) -> list[Known]:  # fmt: skip
    """The hidden state after each step, and each state after the last."""
    body = g.inner("step")
    sequence, *states = (body.prefix + name for name in ("rows", "hidden", "cell")[: 1 + len(initial)])
    row, step = Known(f"{body.prefix}row", dtype=rows.dtype), Known(f"{body.prefix}timestep", dtype=INT32)
    before, after = [Known(f"{state}_before") for state in states], [f"{state}_after" for state in states]
    body.graph.inputs += [row, step, *before]
    share = functools.partial(body.capture, owner=g)
    clock = [share(lengths), step] if lengths else [step]
    net = body.as_net(cell(g, _Step(body, share, row, before, clock, functions)), after)
    aliases = [(states[0], 1), *((state, -1) for state in states)]
    op = RecurrentNetwork(
        step_net=net,
        timestep=step.name,
        input_names=(sequence, *(f"{state}_first" for state in states), *(x.name for x in body.captured)),
        recurrent_states=tuple(states),
        initial_recurrent_state_ids=tuple(range(1, 1 + len(states))),
        link_internal=(row.name, *(x.name for x in before), *after),
        link_external=(sequence, *states, *states),
        link_offset=(0, *[0] * len(states), *[1] * len(states)),
        alias_src=tuple(state for state, _ in aliases),
        alias_dst=tuple(f"{net.name}/output_{k}" for k in range(len(aliases))),
        alias_offset=tuple(offset for _, offset in aliases),
    )
    return g.add(op, [rows, *initial, *body.captured], len(aliases) + 1)[:-1]


RULES |= {kind: functools.partial(_layer, kind) for kind in _CELLS}
