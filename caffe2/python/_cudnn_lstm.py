"""An LSTM whose parameters are one vector in cuDNN's layout, and moving weights between the two forms."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffe2.python import recurrent, workspace
from caffe2.python._cells import Blob
from caffe2.python._nets import Net
from caffe2.python._references import references
from caffe2.python.model_helper import ModelHelper
from caffe2.python.scope import NameScope
from recaffe.operators import Array

_UNIT_ORDER = ("input_gate", "forget_gate", "output_gate", "cell")
_CUDNN_ORDER = ("input_gate", "forget_gate", "cell", "output_gate")


def GetLSTMParamNames() -> dict[str, list[str]]:
    """The names of the gates' weights and biases, in the order in which an LSTMCell joins them."""
    return {"weights": [f"{gate}_w" for gate in _UNIT_ORDER], "biases": [f"{gate}_b" for gate in _UNIT_ORDER]}


def InitFromLSTMParams(
    lstm_pblobs: Mapping[str, Mapping[str, Any]], param_values: Mapping[str, Mapping[str, Array]]
) -> None:
    """Overwrite the blobs that `LSTM(return_params=True)` named, with each gate's values."""
    for side, values in param_values.items():
        for kind, names in GetLSTMParamNames().items():
            blob, joined = lstm_pblobs[side][kind], np.concatenate([np.ravel(values[name]) for name in names])
            workspace.FeedBlob(blob, joined.reshape(workspace.FetchBlob(blob).shape).astype(np.float32))


class _Piece(NamedTuple):
    side: str  # "input" or "recurrent"
    name: str
    layer: int
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.side}_{self.name}_{self.layer}"


def _pieces(dim_in: int, size: int, layers: int) -> list[_Piece]:
    """All layers' matrices come before any biases."""
    gates = [
        (side, gate, k) for k in range(layers) for side in ("input", "recurrent") for gate in _CUDNN_ORDER
    ]
    widths = [dim_in if (side, k) == ("input", 0) else size for side, _, k in gates]
    weights = [_Piece(side, f"{gate}_w", k, (size, width)) for (side, gate, k), width in zip(gates, widths)]
    return weights + [_Piece(side, f"{gate}_b", k, (size,)) for side, gate, k in gates]


def _cut(net: Net, vector: Blob, pieces: Sequence[_Piece]) -> dict[str, dict[str, dict[int, Blob]]]:
    """The pieces in their shapes, by side, name and layer."""
    sizes = [math.prod(piece.shape) for piece in pieces]
    found: dict[str, dict[str, dict[int, Blob]]] = {
        "input": defaultdict(dict),
        "recurrent": defaultdict(dict),
    }
    for piece, flat in zip(
        pieces, net.Split(vector, [f"lstm_{p}_flat" for p in pieces], axis=0, split=sizes)
    ):
        names = [f"lstm_{piece}", f"lstm_{piece}_old_shape"]
        found[piece.side][piece.name][piece.layer] = net.Reshape(flat, names, shape=piece.shape)[0]
    return {side: dict(blobs) for side, blobs in found.items()}


def _fill(init: Net, pieces: Sequence[_Piece], given: Mapping[str, Mapping[str, Array] | None]) -> Blob:
    parts = []
    for piece in pieces:
        values, name, size = (
            (given[piece.side] or {}).get(piece.name),
            f"lstm_init_{piece}",
            math.prod(piece.shape),
        )
        if values is None:
            parts.append(init.UniformFill([], name, shape=[size]))
        else:
            parts.append(
                init.GivenTensorFill([], name, shape=[size], values=np.asarray(values, np.float32).ravel())
            )
    return init.Concat(parts, ["lstm_weight", "lstm_weight_sizes"], axis=0)[0]


def cudnn_LSTM(
    model: ModelHelper, input_blob: Blob, initial_states: Sequence[Blob], dim_in: int, dim_out: int,
    scope: str, recurrent_params: Mapping[str, Array] | None = None,
    input_params: Mapping[str, Array] | None = None, num_layers: int = 1, return_params: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """The outputs, and the last hidden and cell states as (layers, batch, size), on any device.

    Its one parameter is `<scope>/lstm_weight`. With `return_params` it also gives a net that cuts that up,
    and that net's outputs by side, name and layer.
    """
    net, pieces = model.net, _pieces(dim_in, dim_out, num_layers)
    with NameScope(scope):
        vector = _fill(model.param_init_net, pieces, {"input": input_params, "recurrent": recurrent_params})
        model.params.append(vector)
        model.weights.append(vector)
        parts, (output,), lasts = _cut(net, vector, pieces), references(input_blob), []
        initial = [
            references(net.Split(state, [f"lstm_initial_{name}_{k}" for k in range(num_layers)], axis=0))
            for state, name in zip(initial_states, ("hidden", "cell"), strict=True)
        ]
        for k in range(num_layers):
            with NameScope(f"layer_{k}"):
                weights = [
                    net.Concat(
                        [parts[side][name][k] for name in names],
                        [f"{side}_{kind}", f"{side}_{kind}_sizes"],
                        axis=0,
                    )[0]
                    for side in parts
                    for kind, names in GetLSTMParamNames().items()
                ]
                output, hidden, _, cell = _layer(net, output, [state[k] for state in initial], weights)
                lasts.append((hidden, cell))
        outputs = [net.Copy(output, "lstm_output")]
        for name, states in zip(("lstm_hidden_output", "lstm_cell_output"), zip(*lasts)):
            outputs.append(net.Concat(states, [name, f"{name}_sizes"], axis=0)[0])
        if return_params:
            outputs.append((cutter := Net("lstm_param_extractor"), _cut(cutter, vector, pieces)))
    return tuple(outputs)


def _layer(net: Net, x: Blob, initial: Sequence[Blob], weights: Sequence[Blob]) -> Sequence[Blob]:
    step = Net("cudnn_lstm_step")
    row, timestep, *before = step.AddScopedExternalInputs(
        "input_t", "timestep", "hidden_t_prev", "cell_t_prev"
    )
    gates = step.Sum([step.FC([before[0], *weights[2:]], "gates_t", axis=2), row], "gates_t")
    after = step.LSTMUnit([*before, gates, timestep], ["hidden_t", "cell_t"], sequence_lengths=False)
    inputs, states = [(row, net.FC([x, *weights[:2]], "i2h", axis=2))], list(zip(before, initial))
    return recurrent.recurrent_net(
        net, step, inputs, states, dict(zip(before, after)), timestep, "lstm", (0, 1, 3)
    )
