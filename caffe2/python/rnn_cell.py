"""Recurrent cells, and layers of them: `rnn_cell.LSTM(model, x, lengths, None, 64, 256, scope="lstm")`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from caffe2.python._attention_cells import (
    AttentionCell,
    LSTMWithAttention,
    LSTMWithAttentionCell,
    MILSTMWithAttentionCell,
)
from caffe2.python._cells import (
    Blob,
    DropoutCell,
    MultiRNNCell,
    MultiRNNCellInitializer,
    RNNCell,
    UnrolledCell,
)
from caffe2.python._cudnn_lstm import GetLSTMParamNames, InitFromLSTMParams, cudnn_LSTM
from caffe2.python._gated_cells import (
    _LSTM,
    BasicRNNCell,
    LayerNormLSTMCell,
    LayerNormMILSTMCell,
    LSTMCell,
    LSTMInitializer,
    MILSTMCell,
)
from caffe2.python.attention import AttentionType
from caffe2.python.model_helper import ModelHelper

__all__ = [
    "LSTM",
    "MILSTM",
    "AttentionCell",
    "AttentionType",
    "BasicRNN",
    "BasicRNNCell",
    "DropoutCell",
    "GetLSTMParamNames",
    "InitFromLSTMParams",
    "LSTMCell",
    "LSTMInitializer",
    "LSTMWithAttention",
    "LSTMWithAttentionCell",
    "LayerNormLSTM",
    "LayerNormLSTMCell",
    "LayerNormMILSTM",
    "LayerNormMILSTMCell",
    "MILSTMCell",
    "MILSTMWithAttentionCell",
    "MultiRNNCell",
    "MultiRNNCellInitializer",
    "RNNCell",
    "UnrolledCell",
    "cudnn_LSTM",
    "layered_LSTM",
]

LSTM = functools.partial(_LSTM, LSTMCell)
BasicRNN = functools.partial(_LSTM, BasicRNNCell)
MILSTM = functools.partial(_LSTM, MILSTMCell)
LayerNormLSTM = functools.partial(_LSTM, LayerNormLSTMCell)
LayerNormMILSTM = functools.partial(_LSTM, LayerNormMILSTMCell)


def layered_LSTM(
    model: ModelHelper, input_blob: Blob, seq_lengths: Blob, initial_states: Sequence[Blob] | None,
    dim_in: int, dim_out: int | Sequence[int], scope: str, outputs_with_grads: Iterable[int] = (0,),
    *args: Any, create_lstm: Callable[..., tuple[Any, ...]] = LSTM, **kwargs: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """An LSTM for each of `dim_out`. Each starts from the last states of the one below."""
    outputs, sizes = (input_blob,), list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    for k, (below, size) in enumerate(zip([dim_in, *sizes], sizes)):
        name = f"{scope}_layer_{k}" if k else scope
        graded = outputs_with_grads if k + 1 == len(sizes) else (0, 1, 3)  # all that the next one reads
        outputs = create_lstm(
            model, outputs[0], seq_lengths, initial_states, below, size, name, graded, *args, **kwargs
        )
        initial_states = outputs[1:4:2]
    return outputs
