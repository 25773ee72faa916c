"""The cells, by their parameters' names and their results, against what Caffe2 gave."""

import json

import numpy as np
import pytest
from helpers import ROOT, assert_close, normal
from recorded import sequences

from caffe2.python import crf, crf_predict, rnn_cell, workspace
from caffe2.python.model_helper import ModelHelper

RECORDED = json.loads((ROOT / "tests" / "recorded" / "sequences.json").read_text())


@pytest.mark.parametrize("name", [*sequences.MODELS, *sequences.OPERATORS])
def test_names_and_results_are_the_originals(name):
    found = sequences.results(name)
    assert sorted(found) == sorted(RECORDED[name])
    for blob, want in RECORDED[name].items():
        np.testing.assert_allclose(found[blob], want, rtol=1e-4, atol=1e-5, err_msg=blob)


def test_cudnns_lstm_is_an_lstm_with_its_weights_in_one_vector():
    model = ModelHelper("model")
    x, h, c = model.net.AddExternalInputs("x", "h", "c")
    *packed, (cutter, pieces) = rnn_cell.cudnn_LSTM(model, x, (h, c), 3, 2, "packed", return_params=True)
    every, last_h, _, last_c, blobs = rnn_cell.LSTM(model, x, None, (h, c), 3, 2, "plain", return_params=True)
    grads = model.AddGradientOperators([model.net.SumElements(packed[2])])
    workspace.RunNetOnce(model.param_init_net)
    vector = normal(56)
    for name, value in {
        "packed/lstm_weight": vector,
        x: normal(4, 5, 3),
        h: normal(1, 5, 2),
        c: normal(1, 5, 2),
    }.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(cutter)
    values = {
        side: {k: workspace.FetchBlob(v[0]) for k, v in named.items()} for side, named in pieces.items()
    }
    assert_close(values["input"]["cell_w"], vector[12:18].reshape(2, 3))  # cuDNN's third gate
    rnn_cell.InitFromLSTMParams(blobs, values)
    workspace.RunNetOnce(model.net)
    for got, want in zip(packed, (every, last_h, last_c)):
        assert_close(workspace.FetchBlob(got), workspace.FetchBlob(want))
    assert workspace.FetchBlob(grads["packed/lstm_weight"]).all()


def test_a_crf_puts_the_best_path_first():
    model, transitions = ModelHelper("model"), np.zeros((4, 4), "f")
    transitions[0, 1] = transitions[1, 0] = -10  # so the best path never changes its class
    layer = crf.CRFWithLoss(model, 2, "transitions")
    outputs = layer.update_predictions("scores"), crf_predict.crf_update_predictions(model, layer, "scores")
    workspace.FeedBlob("transitions", transitions)
    workspace.FeedBlob("scores", np.float32([[1, 2], [5, 0], [3, 4]]))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert [workspace.FetchBlob(y).tolist() for y in outputs] == [[[2, 1], [5, 0], [4, 3]]] * 2
