"""Decoder cells that attend to an encoder's outputs. Scripts reach them through `rnn_cell`."""

from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.python import attention, brew
from caffe2.python._cells import Blob, Extras, RNNCell
from caffe2.python._gated_cells import LSTMCell, MILSTMCell
from caffe2.python.attention import AttentionType
from caffe2.python.model_helper import ModelHelper
from recaffe.proto import RecaffeError


class AttentionCell(RNNCell):
    """Its states are the decoder cell's, the context, and for SoftCoverage the coverage.

    Its output is the decoder's and the context, side by side.
    """

    def __init__(
        self, encoder_output_dim: int, encoder_outputs: Blob, encoder_lengths: Blob, decoder_cell: RNNCell,
        decoder_state_dim: int, attention_type: int, weighted_encoder_outputs: Blob,
        attention_memory_optimization: bool, **kwargs: Any,
    ) -> None:  # fmt: skip
        if attention_type not in range(4):
            raise RecaffeError(f"attention_type should be one of AttentionType's, got {attention_type!r}")
        super().__init__(**kwargs)
        self.encoder_output_dim, self.encoder_outputs = encoder_output_dim, encoder_outputs
        self.encoder_lengths, self.weighted_encoder_outputs = encoder_lengths, weighted_encoder_outputs
        self.decoder_cell, self.decoder_state_dim = decoder_cell, decoder_state_dim
        self.attention_type, self.attention_memory_optimization = (
            attention_type,
            attention_memory_optimization,
        )
        self.encoder_outputs_transposed: Blob = None
        self.coverage_weights: Blob = None
        self._has_coverage = attention_type == AttentionType.SoftCoverage

    def _weighted(self, model: ModelHelper, name: str) -> Blob:
        size = self.encoder_output_dim
        return brew.fc(model, self.encoder_outputs, self.scope(name), size, size, axis=2)

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        if self.encoder_outputs_transposed is None:
            name = self.scope("encoder_outputs_transposed")
            self.encoder_outputs_transposed = model.net.Transpose(self.encoder_outputs, name, axes=[1, 2, 0])
        if self.weighted_encoder_outputs is None and self.attention_type != AttentionType.Dot:
            self.weighted_encoder_outputs = self._weighted(model, "weighted_encoder_outputs")
        if self.coverage_weights is None and self._has_coverage:
            self.coverage_weights = self._weighted(model, "coverage_weights")
        return self.decoder_cell.prepare_input(model, input_blob)

    def build_initial_coverage(self, model: ModelHelper) -> Blob:
        """A zero for each of the encoder's steps, which serves any batch."""
        assert self._has_coverage, "only SoftCoverage attention has a coverage"
        self.coverage_weights = self._weighted(model, "coverage_weights")
        steps = model.net.Slice(model.net.Shape(self.encoder_outputs), starts=[0], ends=[1])
        return model.net.ConstantFill(steps, self.scope("initial_coverage"), value=0.0, input_as_shape=1)

    def _apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        assert extra_inputs is None, "an attention cell takes no extra inputs"
        count, decoder = len(states) - 1 - self._has_coverage, self.decoder_cell
        extras = [(states[count], self.encoder_output_dim)]
        after = list(decoder._apply(model, input_t, seq_lengths, states[:count], timestep, extras))
        self.hidden_t_intermediate = decoder._prepare_output(model, after)
        context, self.attention_weights_3d, large, *coverage = self._attend(model, states[count:])
        self.recompute_blobs += large if self.attention_memory_optimization else []
        index = decoder.get_output_state_index()
        after[index] = model.net.Copy(after[index], self.scope("hidden_t_external"))
        return [*after, context, *coverage]

    def _attend(self, model: ModelHelper, own_states: Sequence[Blob]) -> tuple[Any, ...]:
        encoder = model, self.encoder_output_dim, self.encoder_outputs_transposed
        decoder, rest = (
            (self.hidden_t_intermediate, self.decoder_state_dim),
            (str(self.name), self.encoder_lengths),
        )
        if self.attention_type == AttentionType.Dot:
            return attention.apply_dot_attention(*encoder, *decoder, *rest)
        given = *encoder, self.weighted_encoder_outputs, *decoder
        if self.attention_type == AttentionType.Recurrent:
            return attention.apply_recurrent_attention(*given, own_states[0], *rest)
        if self._has_coverage:
            return attention.apply_soft_coverage_attention(
                *given, *rest, own_states[1], self.coverage_weights
            )
        return attention.apply_regular_attention(*given, *rest)

    def get_attention_weights(self) -> Blob:
        """Those of the step that was added last, as (batch, the encoder's steps, 1)."""
        return self.attention_weights_3d

    def get_state_names(self) -> Sequence[str]:
        names = list(self.decoder_cell.get_state_names())
        names[self.get_output_state_index()] = self.scope("hidden_t_external")
        own = ["attention_weighted_encoder_context_t", *["coverage_t"] * self._has_coverage]
        return [*names, *map(self.scope, own)]

    def get_output_dim(self) -> int:
        return self.decoder_state_dim + self.encoder_output_dim

    def get_output_state_index(self) -> int:
        return self.decoder_cell.get_output_state_index()

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return self._joined(model, self.hidden_t_intermediate, states[-1 - self._has_coverage])

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: Sequence[Blob]) -> Blob:
        count = len(state_outputs) - 2 * (1 + self._has_coverage)
        decoded = self.decoder_cell._prepare_output_sequence(model, state_outputs[:count])
        return self._joined(model, decoded, state_outputs[count])

    def _joined(self, model: ModelHelper, decoded: Blob, context: Blob) -> Blob:
        return brew.concat(model, [decoded, context], self.scope("states_and_context_combination"), axis=2)


class LSTMWithAttentionCell(AttentionCell):
    """An AttentionCell around an LSTM called `<name>/decoder`."""

    _decoder_type = LSTMCell

    def __init__(
        self, encoder_output_dim: int, encoder_outputs: Blob, encoder_lengths: Blob, decoder_input_dim: int,
        decoder_state_dim: int, name: str, attention_type: int, weighted_encoder_outputs: Blob,
        forget_bias: float, lstm_memory_optimization: bool, attention_memory_optimization: bool,
        forward_only: bool = False,
    ) -> None:  # fmt: skip
        decoder = self._decoder_type(
            decoder_input_dim,
            decoder_state_dim,
            forget_bias,
            lstm_memory_optimization,
            name=f"{name}/decoder",
        )
        super().__init__(
            encoder_output_dim, encoder_outputs, encoder_lengths, decoder, decoder_state_dim, attention_type,
            weighted_encoder_outputs, attention_memory_optimization, name=name, forward_only=forward_only,
        )  # fmt: skip


class MILSTMWithAttentionCell(LSTMWithAttentionCell):
    """The same around an MILSTM. It takes no `encoder_lengths`."""

    _decoder_type = MILSTMCell

    def __init__(self, encoder_output_dim: int, encoder_outputs: Blob, *args: Any, **kwargs: Any) -> None:
        super().__init__(
            encoder_output_dim, encoder_outputs, kwargs.pop("encoder_lengths", None), *args, **kwargs
        )


def LSTMWithAttention(
    model: ModelHelper, decoder_inputs: Blob, decoder_input_lengths: Blob, initial_decoder_hidden_state: Blob,
    initial_decoder_cell_state: Blob, initial_attention_weighted_encoder_context: Blob,
    encoder_output_dim: int,
    encoder_outputs: Blob, encoder_lengths: Blob, decoder_input_dim: int, decoder_state_dim: int, scope: str,
    attention_type: int = AttentionType.Regular, outputs_with_grads: Iterable[int] = (0, 4),
    weighted_encoder_outputs: Blob = None, lstm_memory_optimization: bool = False,
    attention_memory_optimization: bool = False, forget_bias: float = 0.0, forward_only: bool = False,
) -> Sequence[Blob]:  # fmt: skip
    """For the hidden state, the cell state and the context: the value after every step, and the last."""
    cell = LSTMWithAttentionCell(
        encoder_output_dim, encoder_outputs, encoder_lengths, decoder_input_dim, decoder_state_dim, scope,
        attention_type, weighted_encoder_outputs, forget_bias, lstm_memory_optimization,
        attention_memory_optimization, forward_only,
    )  # fmt: skip
    initial = [
        initial_decoder_hidden_state,
        initial_decoder_cell_state,
        initial_attention_weighted_encoder_context,
    ]
    if attention_type == AttentionType.SoftCoverage:
        initial.append(cell.build_initial_coverage(model))
    return cell.apply_over_sequence(
        model, decoder_inputs, decoder_input_lengths, initial, outputs_with_grads
    )[1]
