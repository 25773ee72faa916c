"""The gated recurrent unit."""

import functools
from collections.abc import Sequence
from typing import Any

from caffe2.python import brew
from caffe2.python._cells import Blob, Extras
from caffe2.python._gated_cells import _LSTM, ProjectingCell
from caffe2.python.model_helper import ModelHelper

__all__ = ["GRU", "GRUCell"]


class GRUCell(ProjectingCell):
    """The reset gate scales the state before its product, or with `linear_before_reset` after."""

    gate_count = 3

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float, memory_optimization: bool,
        drop_states: bool = False, linear_before_reset: bool = False, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.linear_before_reset = linear_before_reset

    def apply_override(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        net, (hidden,) = model.net, states

        def product(state: Blob, gate: str) -> Blob:
            return brew.fc(model, state, f"{gate}_gate_t", self.hidden_size, self.hidden_size, axis=2)

        parts = net.Split(input_t, [f"input_t_{gate}" for gate in ("reset", "update", "output")], axis=2)
        reset, update = product(hidden, "reset"), product(hidden, "update")
        reset, update = (net.Sum([gate, part], gate) for gate, part in zip((reset, update), parts))
        opened = net.Sigmoid(reset, "reset_gate_t_sigmoid")
        if self.linear_before_reset:
            output = net.Mul([opened, product(hidden, "output")], "output_gate_t_mul")
        else:
            output = product(net.Mul([opened, hidden], "modified_hidden_t_prev"), "output")
        output = net.Sum([output, parts[2]], "output_gate_t_summed")
        gates = brew.concat(model, [reset, update, output], "gates_t", axis=2)
        return [self.unit(model, "GRUUnit", [hidden, gates, seq_lengths, timestep], "hidden_t")]


GRU = functools.partial(_LSTM, GRUCell)
