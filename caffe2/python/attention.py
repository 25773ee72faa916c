"""One step of a decoder's attention to an encoder's outputs.

`encoder_outputs_transposed` is (batch, size, steps), `weighted_encoder_outputs` (steps, batch, size), and a
state (1, batch, size). Each function gives the context, the weights as (batch, steps, 1), and a list of the
large blobs on the way.
"""

from typing import Any

from caffe2.python import brew
from caffe2.python.model_helper import ModelHelper

__all__ = [
    "AttentionType",
    "apply_dot_attention",
    "apply_recurrent_attention",
    "apply_regular_attention",
    "apply_soft_coverage_attention",
]

Blob = Any


class AttentionType:
    """How a step of the encoder is scored."""

    Regular, Recurrent, Dot, SoftCoverage = range(4)


def _projected(model: ModelHelper, state: Blob, dim_in: int, dim_out: int, name: str) -> Blob:
    """A state's product, as (batch, size)."""
    product = brew.fc(model, state, name, dim_in, dim_out, axis=2)
    return model.net.Squeeze(product, f"{name}_2d", dims=[0])


def _attended(
    model: ModelHelper, size: int, outputs: Blob, logits: Blob, lengths: Blob, scope: str
) -> tuple[Blob, Blob]:
    """The context and the weights, for logits of (batch, steps, 1)."""
    net, name = model.net, f"{scope}/attention_weighted_encoder_context"
    if lengths is not None:
        logits = net.SequenceMask([logits, lengths], f"{scope}/masked_attention_logits", mode="sequence")
    weights = net.Softmax(logits, f"{scope}/attention_weights_3d", axis=1)
    context = net.BatchMatMul([outputs, weights], f"{name}_3d")
    return net.Reshape(context, [name, f"{name}_old_shape"], shape=[1, -1, size])[0], weights


def _additive(
    model: ModelHelper, size: int, outputs: Blob, keys: Blob, query: Blob, lengths: Blob, scope: str
) -> tuple[Blob, Blob, list[Blob]]:
    """Bahdanau's scores: a vector times tanh(keys + query)."""
    total = model.net.Add([keys, query], f"{scope}/decoder_hidden_encoder_outputs_sum", broadcast=1)
    logits = brew.fc(
        model, model.net.Tanh(total, total), f"{scope}/attention_logits", size, 1, axis=2, freeze_bias=True
    )
    logits = model.net.Transpose(logits, f"{scope}/attention_logits_transposed", axes=[1, 0, 2])
    return *_attended(model, size, outputs, logits, lengths, scope), [total]


def apply_regular_attention(
    model: ModelHelper, encoder_output_dim: int, encoder_outputs_transposed: Blob,
    weighted_encoder_outputs: Blob, decoder_hidden_state_t: Blob, decoder_hidden_state_dim: int, scope: str,
    encoder_lengths: Blob = None,
) -> tuple[Blob, Blob, list[Blob]]:  # fmt: skip
    """Additive attention, led by the decoder's state."""
    size, name = encoder_output_dim, f"{scope}/weighted_decoder_hidden_state"
    query = _projected(model, decoder_hidden_state_t, decoder_hidden_state_dim, size, name)
    return _additive(
        model, size, encoder_outputs_transposed, weighted_encoder_outputs, query, encoder_lengths, scope
    )


def apply_recurrent_attention(
    model: ModelHelper, encoder_output_dim: int, encoder_outputs_transposed: Blob,
    weighted_encoder_outputs: Blob, decoder_hidden_state_t: Blob, decoder_hidden_state_dim: int,
    attention_weighted_encoder_context_t_prev: Blob, scope: str, encoder_lengths: Blob = None,
) -> tuple[Blob, Blob, list[Blob]]:  # fmt: skip
    """Additive attention, led by the last context too."""
    size, context = encoder_output_dim, attention_weighted_encoder_context_t_prev
    terms = [
        _projected(model, context, size, size, f"{scope}/weighted_prev_attention_context"),
        _projected(
            model,
            decoder_hidden_state_t,
            decoder_hidden_state_dim,
            size,
            f"{scope}/weighted_decoder_hidden_state",
        ),
    ]
    query = model.net.Add(terms, f"{scope}/attention_query")
    return _additive(
        model, size, encoder_outputs_transposed, weighted_encoder_outputs, query, encoder_lengths, scope
    )


def apply_dot_attention(
    model: ModelHelper, encoder_output_dim: int, encoder_outputs_transposed: Blob,
    decoder_hidden_state_t: Blob, decoder_hidden_state_dim: int, scope: str, encoder_lengths: Blob = None,
) -> tuple[Blob, Blob, list[Blob]]:  # fmt: skip
    """Luong's scores: dot products with the decoder's state, which is projected if it has another size."""
    size, state, name = encoder_output_dim, decoder_hidden_state_t, f"{scope}/weighted_decoder_hidden_state"
    if decoder_hidden_state_dim != size:
        state = brew.fc(model, state, name, decoder_hidden_state_dim, size, axis=2)
    query = model.net.Transpose(state, f"{scope}/attention_query", axes=[1, 2, 0])
    logits = model.net.BatchMatMul(
        [encoder_outputs_transposed, query], f"{scope}/attention_logits", trans_a=1
    )
    return *_attended(model, size, encoder_outputs_transposed, logits, encoder_lengths, scope), []


def apply_soft_coverage_attention(
    model: ModelHelper, encoder_output_dim: int, encoder_outputs_transposed: Blob,
    weighted_encoder_outputs: Blob, decoder_hidden_state_t: Blob, decoder_hidden_state_dim: int, scope: str,
    encoder_lengths: Blob, coverage_t_prev: Blob, coverage_weights: Blob,
) -> tuple[Blob, Blob, list[Blob], Blob]:  # fmt: skip
    """Additive attention that knows the weights so far, as (1, batch, steps). It gives their new sum last."""
    net, size, name = model.net, encoder_output_dim, f"{scope}/weighted_decoder_hidden_state"
    query = _projected(model, decoder_hidden_state_t, decoder_hidden_state_dim, size, name)
    keys = net.Add([weighted_encoder_outputs, query], f"{scope}/queried_encoder_outputs", broadcast=1)
    covered = net.Transpose(coverage_t_prev, f"{scope}/coverage_t_prev_transposed", axes=[2, 1, 0])
    scaled = net.Mul([coverage_weights, covered], f"{scope}/scaled_coverage_weights")
    context, weights, large = _additive(
        model, size, encoder_outputs_transposed, keys, scaled, encoder_lengths, scope
    )
    added = net.Transpose(weights, f"{scope}/attention_weights_by_step", axes=[2, 0, 1])
    return context, weights, large, net.Add([coverage_t_prev, added], f"{scope}/coverage_t")
