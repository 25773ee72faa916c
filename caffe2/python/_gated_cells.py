"""The LSTM and its kin. Their blob names are Caffe2's, because saved weights depend on them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.python import brew
from caffe2.python._cells import Blob, Extras, MultiRNNCell, RNNCell, UnrolledCell
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import ExternalInitializer, Initializer
from recaffe.proto import RecaffeError


class HiddenInitializer:
    """A state of zeros, which serves any batch."""

    states: Sequence[str] = ("hidden",)

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size

    def create_states(self, model: ModelHelper) -> list[Blob]:
        fill = functools.partial(model.param_init_net.ConstantFill, [], shape=[self.hidden_size], value=0.0)
        return [fill(f"initial_{state}_state") for state in self.states]


class LSTMInitializer(HiddenInitializer):
    """A hidden state and a cell state of zeros."""

    states = ("hidden", "cell")


class ProjectingCell(RNNCell):
    """A cell whose input is first multiplied by `i2h_w`, which gives a part for each of its gates."""

    gate_count = 1
    default_initializer = HiddenInitializer

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float, memory_optimization: bool,
        drop_states: bool = False, initializer: Any = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(initializer=initializer or self.default_initializer(hidden_size), **kwargs)
        self.input_size, self.hidden_size, self.gates_size = (
            input_size,
            hidden_size,
            self.gate_count * hidden_size,
        )
        self.forget_bias, self.drop_states = float(forget_bias), drop_states
        self.memory_optimization = memory_optimization

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        return brew.fc(model, input_blob, self.scope("i2h"), self.input_size, self.gates_size, axis=2)

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t"]

    def get_output_dim(self) -> int:
        return self.hidden_size

    def unit(self, model: ModelHelper, kind: str, inputs: Sequence[Blob], outputs: Any) -> Any:
        """The operator that applies the gates. Its last inputs are the lengths, or None, and the timestep."""
        return getattr(model.net, kind)(
            [blob for blob in inputs if blob is not None],
            outputs,
            forget_bias=self.forget_bias,
            drop_states=self.drop_states,
            sequence_lengths=inputs[-2] is not None,
        )


class BasicRNNCell(ProjectingCell):
    """An Elman cell, whose `activation` is "tanh" or "relu"."""

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float, memory_optimization: bool,
        drop_states: bool = False, initializer: Any = None, activation: str | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        if activation not in ("tanh", "relu"):
            raise RecaffeError(
                f"the activation of a BasicRNNCell should be 'tanh' or 'relu', got {activation!r}"
            )
        super().__init__(
            input_size, hidden_size, forget_bias, memory_optimization, drop_states, initializer, **kwargs
        )
        self.activation = activation

    def apply_override(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        net, size = model.net, self.hidden_size
        gates = brew.fc(model, states[0], "gates_t", size, size, axis=2)
        hidden = getattr(net, self.activation.title())(net.Sum([gates, input_t], gates), "hidden_t")
        if seq_lengths is None:
            return [hidden]

        def masked(state: Blob, comparison: str, name: str) -> Blob:
            chosen = getattr(net, comparison)([seq_lengths, timestep], f"{name}_b", broadcast=1)
            mask = net.StopGradient(mask := net.Cast(chosen, name, to="float"), mask)
            return net.Mul([state, mask], f"hidden_{name}", broadcast=1, axis=1)

        valid = masked(hidden, "GT", "valid")
        return [valid if self.drop_states else net.Add([valid, masked(states[0], "LE", "invalid")], hidden)]


class LSTMCell(ProjectingCell):
    """An LSTM, whose states are the hidden one and the cell."""

    gate_count = 4
    default_initializer = LSTMInitializer
    _outputs: Sequence[str] = ("hidden_state", "cell_state")
    _normalizes = False

    def apply_override(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        (hidden, cell), extras = states, extra_inputs or ()
        joined, size = hidden, self.hidden_size + sum(size for _, size in extras)
        if extras:
            joined = brew.concat(
                model, [hidden, *(blob for blob, _ in extras)], "gates_concatenated_input_t", axis=2
            )
        gates = self._gates(model, input_t, joined, size)
        if self._normalizes:
            gates = brew.layer_norm(model, gates, "gates_t_norm", self.gates_size, axis=-1)[0]
        return self.unit(model, "LSTMUnit", [hidden, cell, gates, seq_lengths, timestep], self._outputs)  # type: ignore[no-any-return]

    def _gates(self, model: ModelHelper, input_t: Blob, state: Blob, size: int) -> Blob:
        gates = brew.fc(model, state, "gates_t", size, self.gates_size, axis=2)
        return model.net.Sum([gates, input_t], gates)

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t", "cell_t"]

    def get_input_params(self) -> dict[str, str]:
        return {"weights": self.scope("i2h_w"), "biases": self.scope("i2h_b")}

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("gates_t_w"), "biases": self.scope("gates_t_b")}


class LayerNormLSTMCell(LSTMCell):
    """An LSTM that normalizes the sums of its gates."""

    _outputs, _normalizes = ("hidden_t", "cell_t"), True


class MILSTMCell(LSTMCell):
    """An LSTM with multiplicative integration, whose gates are alpha x h + beta1 h + beta2 x + b."""

    _outputs = ("hidden_t_intermediate", "cell_t")

    def _gates(self, model: ModelHelper, input_t: Blob, state: Blob, size: int) -> Blob:
        def parameter(name: str, value: float) -> Blob:
            fill = Initializer("ConstantFill", value=value) if model.init_params else ExternalInitializer()
            return model.create_param(name, [self.gates_size], fill)

        net, earlier = model.net, brew.fc(model, state, "prev_t", size, self.gates_size, axis=2)
        alpha, beta1, beta2, bias = map(parameter, ("alpha", "beta1", "beta2", "b"), (1.0, 1.0, 1.0, 0.0))
        factor = net.ElementwiseLinear([input_t, alpha, beta1], "state_factor", axis=2)
        direct = net.ElementwiseLinear([input_t, beta2, bias], "input_term", axis=2)
        return net.Sum([net.Mul([factor, earlier], "state_term"), direct], "gates_t")

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("prev_t_w"), "biases": self.scope("prev_t_b")}


class LayerNormMILSTMCell(MILSTMCell):
    """An MILSTM that normalizes the sums of its gates."""

    _normalizes = True


def _LSTM(
    cell_class: Any, model: ModelHelper, input_blob: Blob, seq_lengths: Blob,
    initial_states: Sequence[Blob] | None, dim_in: int, dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,), return_params: bool = False, memory_optimization: bool = False,
    forget_bias: float = 0.0, forward_only: bool = False, drop_states: bool = False,
    return_last_layer_only: bool = True, static_rnn_unroll_size: int | None = None, **cell_kwargs: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """A layer of cells for each of `dim_out`, on (steps, batch, dim_in).

    For each state of the last layer it gives the value after every step, and then the last value.
    `outputs_with_grads` says which of those the loss depends on.
    """
    sizes = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    cell_kwargs |= {"forget_bias": forget_bias, "memory_optimization": memory_optimization}
    cell_kwargs |= {
        "forward_only": forward_only,
        "drop_states": drop_states,
        "name": None if sizes[1:] else scope,
    }
    cells = [cell_class(input_size=a, hidden_size=b, **cell_kwargs) for a, b in zip([dim_in, *sizes], sizes)]
    cell = MultiRNNCell(cells, name=scope, forward_only=forward_only) if cells[1:] else cells[0]
    below = 2 * (len(cell.get_state_names()) - len(cells[-1].get_state_names()))
    runner = cell if static_rnn_unroll_size is None else UnrolledCell(cell, static_rnn_unroll_size)
    graded = [below + k for k in outputs_with_grads]
    states = runner.apply_over_sequence(model, input_blob, seq_lengths, initial_states, graded)[1]
    outputs = tuple(states[below if return_last_layer_only else 0 :])
    if not return_params:
        return outputs
    if cells[1:]:
        raise RecaffeError("return_params is for one layer; with several, see model.params")
    return *outputs, {"input": cells[0].get_input_params(), "recurrent": cells[0].get_recurrent_params()}
