"""Export rules for recurrent nets. One that is not layers of the standard cells is left to become a Loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import Array, require
from recaffe.operators.sequence.units import Unit
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.ir import Node, Value
from recaffe.runtime.host_ops.recurrent import RecurrentNetwork
from recaffe.runtime.onnx.writer import Writer, constant, ints, number, rule, spec

# For each of ONNX's gates, its place among Caffe2's.
_GATES = {"LSTM": [0, 2, 1, 3], "GRU": [1, 0, 2], "RNN": [0]}


class _Product(NamedTuple):
    w: Array
    b: Array


@dataclass
class _Layer:
    kind: str
    projected: Value  # the step net's product of its input
    recurrent: list[_Product]
    before: Sequence[Value]
    after: Sequence[Value]
    lengths: Value | None = None
    drops: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)


class _Matcher:
    """Each method takes the step net apart, and refuses if it is not as expected."""

    def __init__(self, op: RecurrentNetwork, outer: dict[str, Value]) -> None:
        self._op, self._outer = op, outer

    def expect(self, condition: object) -> None:
        require(condition, f"step net {self._op.step.name!r} is not made of plain LSTM, GRU or RNN cells")

    def made_by(self, value: Value, *kinds: str) -> Node:
        self.expect(_kind(value) in kinds)
        assert value.producer
        return value.producer

    def pair(self, value: Value, kinds: Sequence[str], is_first: Any) -> Sequence[Value]:
        """The two operands of a sum or a product, the one that passes the test first."""
        operands = sorted(self.made_by(value, *kinds).inputs, key=lambda x: not is_first(x))
        self.expect(len(operands) == 2 and is_first(operands[0]))
        return operands

    def product(self, value: Value, of: Value | None = None, inside: bool = True) -> _Product:
        node = self.made_by(value, "FC")
        self.expect(node.op.arguments() in ({"axis": 2}, {"axis": -1}) and of in (None, node.inputs[0]))
        weights = [self._outer.get(x.name, x) if inside and not x.producer else x for x in node.inputs[1:]]
        arrays = [array_of(x.constant) for x in weights if x.constant is not None]
        require(len(arrays) == len(weights), "its weights must be constants")
        return _Product(arrays[0], arrays[1].ravel() if arrays[1:] else np.zeros_like(arrays[0][:, 0]))

    def _gate(self, total: Value, state: Value) -> tuple[_Product, Value]:
        own, other = self.pair(total, ["Sum", "Add"], lambda x: _reads(x, "FC", state))
        return self.product(own), other

    def layer(self, written: Value) -> _Layer:
        node = self.made_by(written, "LSTMUnit", "GRUUnit", "Tanh", "Relu", "Mul", "Add")
        if not isinstance(unit := node.op, Unit):
            return self._basic(written)
        given = unit.named(node.inputs)
        self.expect(given["t"].name == self._op.timestep)
        layer = self._lstm(node, unit) if unit.gate_count == 4 else self._gru(node)
        layer.lengths, layer.drops = given.get("lengths"), unit.drop_states
        return layer

    def _lstm(self, node: Node, unit: Unit) -> _Layer:
        (w, b), projected = self._gate(node.inputs[2], node.inputs[0])
        forgetting = (np.arange(len(b)) // (len(b) // 4) == 1) * b.dtype.type(unit.forget_bias)
        return _Layer("LSTM", projected, [_Product(w, b + forgetting)], node.inputs[:2], node.outputs)

    def _gru(self, node: Node) -> _Layer:
        state, gates = node.inputs[0], self.made_by(node.inputs[1], "Concat").inputs
        self.expect(len(gates) == 3)
        products, parts = map(list, zip(*(self._gate(gate, state) for gate in gates[:2])))
        part, reset = self.pair(gates[2], ["Sum", "Add"], lambda x: _kind(x) == "Split")
        is_linear = _kind(reset) == "Mul"
        scaled = reset if is_linear else self.made_by(reset, "FC").inputs[0]
        other = self.pair(scaled, ["Mul"], lambda x: _reads(x, "Sigmoid", gates[0]))[1]
        split = self.made_by(part, "Split")
        self.expect(split.outputs == [*parts, part] and (is_linear or other is state))
        products.append(self.product(other, state) if is_linear else self.product(reset))
        attributes = {"linear_before_reset": int(is_linear)}
        return _Layer("GRU", split.inputs[0], products, [state], node.outputs, attributes=attributes)

    def _basic(self, written: Value) -> _Layer:
        """With lengths, the new state is masked, and unless states are dropped the old one is added."""
        new, kept, lengths = written, None, None
        if _kind(new) == "Add":
            new, kept = self.made_by(new, "Add").inputs
        if _kind(new) == "Mul":
            new, lengths = self._masked(new, "GT")
        activation = self.made_by(new, "Tanh", "Relu")
        states = (x for x in self._op.step.inputs if self.state_of(x) == self.state_of(written))
        self.expect(state := next(states, None))
        assert state
        self.expect(kept is None or self._masked(kept, "LE") == (state, lengths))
        product, projected = self._gate(activation.inputs[0], state)
        attributes = {"activations": [activation.op.type_name]}
        return _Layer("RNN", projected, [product], [state], [written], lengths, kept is None, attributes)

    def _masked(self, value: Value, comparison: str) -> tuple[Value, Value]:
        x, mask = self.made_by(value, "Mul").inputs
        lengths, step = self.made_by(_uncopied(mask), comparison).inputs
        self.expect(_uncopied(step).name == self._op.timestep)
        return x, lengths

    def state_of(self, value: Value) -> str | None:
        """The state that a value is the last row of, or the next."""
        is_end = not value.producer or self._op.step.written[value.name] is value
        links = (link for link in self._op.links if link.inner == value.name and is_end)
        return next((k.outer for k in links if (k.offset, k.window) == (bool(value.producer), 1)), None)


def _kind(value: Value) -> str:
    return value.producer.op.type_name if value.producer else ""


def _reads(value: Value, kind: str, first: Value) -> bool:
    return value.producer is not None and _kind(value) == kind and value.producer.inputs[0] is first


def _uncopied(value: Value) -> Value:
    while value.producer and _kind(value) in ("Copy", "Cast", "StopGradient"):
        value = value.producer.inputs[0]
    return value


@rule("RecurrentNetwork")
def _recurrent(g: Writer, op: RecurrentNetwork, *inputs: Value) -> list[Value]:
    outer = op.by_name(inputs)
    matcher, sequences = _Matcher(op, outer), dict[Value, Value]()
    initial = {state: inputs[k] for state, k in zip(op.recurrent_states, op.initial_recurrent_state_ids)}
    found: dict[tuple[str, int], Value] = {}
    for state in op.recurrent_states:
        if (state, -1) in found:
            continue
        layer = matcher.layer(op.step.written[op.writer(state).inner])
        states = list(map(matcher.state_of, layer.after))
        matcher.expect(set(states) <= initial.keys() and states == list(map(matcher.state_of, layer.before)))
        x, product = _input(matcher, layer.projected, outer, sequences)
        lengths = layer.lengths and outer[layer.lengths.name]
        every, *lasts = _layer(g, layer, x, product, lengths, [initial[str(name)] for name in states])
        sequences[layer.after[0]] = found[str(states[0]), 1] = every
        found |= {(str(name), -1): last for name, last in zip(states, lasts)}
    for alias, y in zip(op.aliases(), g.outputs):
        require(alias in found or not y.is_needed, "ONNX's layers give no cell state but the last")
    return [found.get(alias, y) for alias, y in zip(op.aliases(), g.outputs)]


def _input(
    matcher: _Matcher, projected: Value, outer: dict[str, Value], sequences: dict[Value, Value]
) -> tuple[Value, _Product]:
    """ONNX's layers multiply their input themselves."""
    if projected.producer:
        below = matcher.made_by(projected, "FC").inputs[0]
        matcher.expect(below in sequences)
        return sequences[below], matcher.product(projected)
    matcher.expect(matcher.state_of(projected) in outer)
    whole = outer[str(matcher.state_of(projected))]
    if (node := whole.producer) and _kind(whole) == "FC" and spec(node.inputs[0]).ndim == 3:
        return node.inputs[0], matcher.product(whole, inside=False)
    identity = np.eye(spec(whole).shape[-1], dtype=spec(whole).dtype)
    return whole, _Product(identity, 0 * identity[0])


def _layer(
    g: Writer, layer: _Layer, x: Value, product: _Product, lengths: Value | None, initial: Sequence[Value]
) -> list[Value]:
    """The hidden state after each step, and each state after the last."""
    order, (r, rb) = _GATES[layer.kind], map(np.concatenate, zip(*layer.recurrent))
    w, r, wb, rb = (
        np.concatenate([np.split(a, len(order))[k] for k in order]) for a in (product.w, r, product.b, rb)
    )
    shape = g("Concat", ints([1]), g("Shape", x, start=1, end=2), ints(r.shape[1:]), axis=0)
    first = [g("Expand", state, shape) for state in initial]
    weights = (constant(array[None]) for array in (w, r, np.concatenate([wb, rb])))
    lengths = lengths and g.cast(g.reshaped(lengths, [-1]), np.int32)
    every, *lasts = g.several(
        layer.kind, 1 + len(first), x, *weights, lengths, *first, hidden_size=r.shape[1], **layer.attributes
    )
    every = g("Squeeze", every, ints([1]))
    if lengths is None:
        return [every, *lasts]
    # Past the end of a sequence ONNX gives zeros, but its last state is from that end.
    lengths = g.reshaped(g.cast(lengths, np.int64), [1, -1, 1])
    steps, zero = g("Squeeze", g("Shape", x, end=1)), number(0, initial[0])
    if layer.drops:
        return [every, *(g("Where", g("Less", lengths, steps), zero, last) for last in lasts)]
    lasts = [g("Where", g("Equal", lengths, ints(0)), start, last) for start, last in zip(first, lasts)]
    is_within = g("Less", g.reshaped(g("Range", ints(0), steps, ints(1)), [-1, 1, 1]), lengths)
    return [g("Where", is_within, every, lasts[0]), *lasts]


@rule("LSTMUnit", "GRUUnit")
def _unit(g: Writer, op: Unit, *inputs: Value) -> list[Value]:
    given, before = op.named(inputs), inputs[: op.state_count]
    gates = g.several("Split", op.gate_count, given["gates"], axis=-1, num_outputs=op.gate_count)
    new = g("Tanh", gates[-1])
    if op.type_name == "GRUUnit":
        after = [g("Add", new, g("Mul", g("Sigmoid", gates[1]), g("Sub", before[0], new)))]
    else:
        forgetting = g("Add", gates[1], number(op.forget_bias, before[0]))
        i, f, o = (g("Sigmoid", gate) for gate in (gates[0], forgetting, gates[2]))
        cell = g("Add", g("Mul", f, before[1]), g("Mul", i, new))
        after = [g("Mul", o, g("Tanh", cell)), cell]
    if not op.sequence_lengths:
        return after
    lengths = g.reshaped_to(g.cast(given["lengths"], np.int64), g("Shape", before[0], end=-1), [1])
    is_active = g("Less", g.reshaped(g.cast(given["t"], np.int64), ()), lengths)
    return [g("Where", is_active, y, number(0, x) if op.drop_states else x) for y, x in zip(after, before)]


@rule("ReversePackedSegs", "VariableLengthSequencePadding")
def _within_lengths(g: Writer, op: Any, x: Value, lengths: Value) -> Value:
    ones = [1] * (spec(x).ndim - 2)
    lengths = g.reshaped(g.cast(lengths, np.int64), [-1, *ones])
    steps = g.reshaped(g("Range", 0, g.length(x), 1), [-1, 1, *ones])
    is_within = g("Less", steps, lengths)
    if op.type_name == "VariableLengthSequencePadding":
        return g("Where", is_within, x, number(0, x))
    sources = g("Where", is_within, g("Sub", g("Sub", lengths, 1), steps), steps)
    return g("GatherElements", x, g("Expand", sources, g("Shape", x)))
