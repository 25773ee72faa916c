"""The gates of one step of an LSTM or a GRU."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_one_value, require_per_row
from recaffe.operators.registry import operator
from recaffe.operators.signature import Signature, by_name
from recaffe.operators.spec import Array, Spec, as_matrix, require, require_shape
from recaffe.operators.tensor.shapes import grads_or_zeros


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


class Unit(Operator):
    """A sequence that has ended keeps its state, or with `drop_states` loses it."""

    gate_count: ClassVar[int]
    state_count: ClassVar[int]

    forget_bias: float = 0.0
    drop_states: bool = False
    sequence_lengths: bool = True

    @property
    def signature(self) -> Signature:
        return Signature.parse(self.ports.replace("lengths:int?", "lengths:int" * self.sequence_lengths))

    def named(self, inputs: Sequence[Handle]) -> dict[str, Handle]:
        return by_name(self.signature.inputs, inputs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        given = self.named(inputs)
        state, gates = given.pop("h_prev"), given.pop("gates")
        require_one_value(timestep=given.pop("t"))
        require(state.ndim >= 2, f"h_prev should be (1, batch, size), got shape {state.shape}")
        require_per_row(as_matrix(state.shape, -1)[0], lengths=given.pop("lengths", None))
        require_shape("gates", gates, (*state.shape[:-1], self.gate_count * state.shape[-1]))
        for name, spec in given.items():
            require_shape(name, spec, state.shape)
        return (*[state.like()] * self.state_count, gates.like())[: len(self.signature.outputs)]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 4 * self.gate_count * inputs[0].size

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        given = self.named(inputs)
        lengths, t, gates = given.pop("lengths", None), given.pop("t").item(), given.pop("gates")
        is_active = True if lengths is None else t < lengths.reshape(*gates.shape[:-1], 1)
        pieces = self.pieces(is_active, np.split(gates, self.gate_count, -1), given)
        pieces = [np.broadcast_to(y, given["h_prev"].shape).astype(gates.dtype) for y in pieces]
        states, slopes = pieces[: self.state_count], pieces[self.state_count :]
        return (*states, np.concatenate(slopes, -1)) if slopes else tuple(states)

    def pieces(self, is_active: Any, gates: list[Array], given: Mapping[str, Array]) -> list[Any]:
        """The states, and then for a gradient that of each gate. It works on expressions too."""
        active, ended = self.outcomes(gates, **given)
        kept: list[Any] = [*([] if self.drop_states else ended), *[0] * len(active)]
        return [np.where(is_active, y, x) for y, x in zip(active, kept)]

    def outcomes(self, gates: list[Array], **given: Array) -> tuple[Sequence[Array | int], Sequence[Array]]:
        """The pieces for a sequence that goes on, and the states for one that has ended."""
        raise NotImplementedError


class _LSTMGates(Unit):
    gate_count, state_count = 4, 2

    def opened(self, gates: list[Array]) -> tuple[Array, ...]:
        i, f, o, g = gates
        return sigmoid(i), sigmoid(f + f.dtype.type(self.forget_bias)), sigmoid(o), np.tanh(g)


@operator("h_prev c_prev gates lengths:int? t:int -> h c")
class LSTMUnit(_LSTMGates):
    """One step of an LSTM, from the sums of its input, forget, output and cell gates, side by side.

    `lengths` is given unless `sequence_lengths` is 0. A sequence that has ended by step t keeps its state,
    or with `drop_states` loses it.
    """

    def outcomes(self, gates: list[Array], **given: Array) -> tuple[Sequence[Array], Sequence[Array]]:
        i, f, o, g = self.opened(gates)
        c = f * given["c_prev"] + i * g
        return (o * np.tanh(c), c), (given["h_prev"], given["c_prev"])

    def gradient(self, g: Backward) -> Sequence[Handle]:
        inputs = [*g.inputs, *g.outputs, *grads_or_zeros(g)]
        return g.emitter.emit(LSTMUnitGradient(**self.arguments()), *inputs, outputs=3)


@operator("h_prev c_prev gates lengths:int? t:int h c dh dc -> dh_prev dc_prev dgates")
class LSTMUnitGradient(_LSTMGates):
    """The gradient of LSTMUnit."""

    def outcomes(self, gates: list[Array], **given: Array) -> tuple[Sequence[Array | int], Sequence[Array]]:
        (i, f, o, g), squashed, dh = self.opened(gates), np.tanh(given["c"]), given["dh"]
        dc = given["dc"] + dh * o * (1 - squashed**2)
        slopes = [dc * g * i * (1 - i), dc * given["c_prev"] * f * (1 - f), dh * squashed * o * (1 - o)]
        return (0, dc * f, *slopes, dc * i * (1 - g**2)), (dh, given["dc"])


@operator("h_prev gates lengths:int? t:int -> h")
class GRUUnit(Unit):
    """One step of a GRU, from the sums of its reset, update and output gates. The first is not read.

    Lengths are as for LSTMUnit, and `forget_bias` has no effect.
    """

    gate_count, state_count = 3, 1

    def outcomes(self, gates: list[Array], **given: Array) -> tuple[Sequence[Array], Sequence[Array]]:
        update = sigmoid(gates[1])
        return [given["h_prev"] * update + np.tanh(gates[2]) * (1 - update)], [given["h_prev"]]

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return g.emitter.emit(GRUUnitGradient(**self.arguments()), *g.inputs, *g.outputs, g.dy, outputs=2)


@operator("h_prev gates lengths:int? t:int h dh -> dh_prev dgates")
class GRUUnitGradient(Unit):
    """The gradient of GRUUnit."""

    gate_count, state_count = 3, 1

    def outcomes(self, gates: list[Array], **given: Array) -> tuple[Sequence[Array | int], Sequence[Array]]:
        u, new, dh = sigmoid(gates[1]), np.tanh(gates[2]), given["dh"]
        slopes = [dh * (given["h_prev"] - new) * u * (1 - u), dh * (1 - u) * (1 - new**2)]
        return (dh * u, 0, *slopes), [dh]
