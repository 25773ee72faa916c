"""Recurrent models and sequence operators that run under any Caffe2.

`python sequences.py > sequences.json`, under Caffe2, records their parameters' names and their results.
"""

import json
import zlib

import numpy as np

from caffe2.python import core, crf, gru_cell, model_helper, rnn_cell, workspace


def values(name, *shape):
    return (np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) / 2).astype("f4")


def stacked(model):
    cells = [rnn_cell.LSTMCell(size, 3, 0.0, False, name="cell") for size in (2, 3, 3)]
    cells[1] = rnn_cell.DropoutCell(cells[1], 0.5, is_test=True)
    layers = rnn_cell.MultiRNNCell(cells, residual_output_layers=[1, 2], name="s")
    return layers.apply_over_sequence(model, "x", "n", ["h", "c", "h1", "c1", "h2", "c2"], (0, 4, 8))[0]


def attending(kind):
    given = "x", "n", "h", "c", "context", 4, "encoded", "n", 2, 3, "s", kind
    return lambda model: rnn_cell.LSTMWithAttention(model, *given, outputs_with_grads=[4])[4]


def layer(kind, states=("h", "c"), lengths="n", **options):
    return lambda model: kind(model, "x", lengths, states, 2, 3, "s", **options)[0]


MODELS = {
    "LSTM": layer(rnn_cell.LSTM, forget_bias=1.0),
    "MILSTM": layer(rnn_cell.MILSTM, drop_states=True),
    "LayerNormLSTM": layer(rnn_cell.LayerNormLSTM),
    "BasicRNN": layer(rnn_cell.BasicRNN, ["h"], None, activation="tanh"),  # Caffe2 trains it only so
    "GRU": layer(gru_cell.GRU, ["h"]),
    "GRU, linear before reset": layer(gru_cell.GRU, ["h"], linear_before_reset=True),
    "residual": stacked,
    **{f"attention {kind}": attending(kind) for kind in range(4)},
    "CRF": lambda model: crf.CRFWithLoss(model, 3).crf_loss("scores", "labels"),
}
SHAPES = {"x": (4, 2, 2), "encoded": (4, 2, 4), "context": (1, 2, 4), "scores": (4, 3)}
SHAPES.update(dict.fromkeys(["h", "c", "h1", "c1", "h2", "c2"], (1, 2, 3)))
CHANCES = np.exp(3 * values("chances", 7, 2, 4))
WEIGHTS = [values(f"w{k}", *shape) for k, shape in enumerate([(8, 4), (8, 2), (8,), (8,)] * 4)]
OPERATORS = {
    "CTCBeamSearchDecoder": (
        [CHANCES / CHANCES.sum(2, keepdims=True), np.int32([7, 5])],
        {"beam_width": 3, "num_candidates": 2, "prune_threshold": 0.05},
    ),
    "InferenceLSTM": (
        [values("x", 1, 3, 4), values("h", 4, 1, 2), values("c", 4, 1, 2), *WEIGHTS],
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
    ),
    "ViterbiPath": ([values("scores", 9, 4), values("transitions", 4, 4)], {}),
}


def results(name):
    """For a model, its loss and the length of each parameter's gradient."""
    workspace.ResetWorkspace()
    if name in OPERATORS:
        (inputs, arguments), outputs = OPERATORS[name], ["a", "b", "c"][: 1 if name == "ViterbiPath" else 3]
        for k, array in enumerate(inputs):
            workspace.FeedBlob(str(k), array)
        workspace.RunOperatorOnce(
            core.CreateOperator(name, list(map(str, range(len(inputs)))), outputs, **arguments)
        )
        return {output: workspace.FetchBlob(output).ravel().tolist() for output in outputs}
    model = model_helper.ModelHelper("model")
    grads = model.AddGradientOperators(
        [model.net.SumElements(model.net.Sqr(MODELS[name](model), "y"), "loss")]
    )
    workspace.RunNetOnce(model.param_init_net)
    for blob, shape in {**SHAPES, **{str(p): workspace.FetchBlob(p).shape for p in model.params}}.items():
        workspace.FeedBlob(blob, values(blob, *shape))
    workspace.FeedBlob("n", np.int32([4, 2])), workspace.FeedBlob("labels", np.int64([2, 0, 0, 1]))
    workspace.RunNetOnce(model.net)
    lengths = {str(p): [float(np.linalg.norm(workspace.FetchBlob(grads[p])))] for p in model.params}
    return {"loss": [workspace.FetchBlob("loss").item()], **lengths}


if __name__ == "__main__":
    print("{" + ",\n".join(f'"{name}": {json.dumps(results(name))}' for name in [*MODELS, *OPERATORS]) + "}")
