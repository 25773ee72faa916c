"""Whole training steps stay on the GPU, and give the CPU's losses."""

import functools
from unittest import mock

import numpy as np
import pytest
from gpu_checks import COUNTERS_AND_RATES, GPU, fell_back, outputs, pair
from gpu_models import (
    OPTIMIZERS,
    SPARSE_OPTIMIZERS,
    classes,
    clicks,
    images,
    language_model,
    pixels,
    recommender,
    segmenter,
    text,
    trainers,
    vision_transformer,
)
from helpers import assert_close, normal, op

from caffe2.python import brew, gru_cell, rnn_cell


def one_wait(method):
    """The rate goes up, and for Adam the count. The launches go in one list, and then the host waits."""
    return [*["overwrite"] * (1 + (method == "adam")), "submit", "synchronize"]


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_convolution_batch_norm_attention_and_layer_norm(method, emulator):
    both = trainers(vision_transformer, method, 0.003 if method == "rmsprop" else 0.02)
    losses = both.follow_each_other([images(6)] * 4)
    assert losses[-1] < losses[0]
    assert both.calls_in_a_step(emulator) == one_wait(method)
    assert fell_back(both.gpu, both.name) <= COUNTERS_AND_RATES


def test_a_rate_that_follows_the_gradients_norm():
    """The optimizer asks for that to be worked out on the CPU."""
    both = trainers(vision_transformer, "adam", max_gradient_norm=0.5)
    both.follow_each_other([images(6)] * 3)


def test_batches_of_one_class_share_an_executable(compiled):
    both = trainers(vision_transformer, "nesterov")
    both.follow_each_other(images(count, count) for count in (11, 12))
    compiled.clear()
    for count in (13, 11, 21, 40):
        for name, value in images(count, count).items():
            both.gpu.feed_blob(name, value, GPU)
        both.gpu.run_net(both.name)
    assert not compiled


def test_changing_and_empty_batches():
    both = trainers(vision_transformer, "momentum")
    both.follow_each_other(images(count, count) for count in (5, 7, 6, 0, 1, 5))
    both.have_the_same_parameters()


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_group_norm_and_a_loss_for_each_pixel(order, emulator):
    both = trainers(functools.partial(segmenter, order), "nesterov")
    both.follow_each_other(map(pixels, (2, 4, 3)))
    both.have_the_same_parameters()
    assert both.calls_in_a_step(emulator) == one_wait("nesterov")


@pytest.mark.parametrize(
    ("cell", "options", "method"),
    [
        *((rnn_cell.LSTM, {}, method) for method in ("sgd", "adam", "adagrad", "rmsprop")),
        (rnn_cell.LSTM, {"drop_states": True, "forget_bias": 1.0}, "nesterov"),
        (rnn_cell.LayerNormLSTM, {}, "momentum"),
        (rnn_cell.MILSTM, {}, "momentum"),
        (gru_cell.GRU, {}, "momentum"),
    ],
)
def test_recurrent_nets(cell, options, method, emulator):
    both = trainers(functools.partial(language_model, cell, **options), method)
    both.follow_each_other(text(*sizes) for sizes in ((5, 3), (7, 4), (6, 3), (6, 3)))
    both.have_the_same_parameters()
    assert both.calls_in_a_step(emulator) == one_wait(method)
    assert fell_back(both.gpu, both.name) <= COUNTERS_AND_RATES


def test_one_step_and_an_empty_batch_through_an_lstm():
    both = trainers(functools.partial(language_model, rnn_cell.LSTM), "momentum")
    both.follow_each_other(text(*sizes) for sizes in ((1, 3), (4, 0), (3, 1)))
    both.have_the_same_parameters()


@pytest.mark.parametrize("method", SPARSE_OPTIMIZERS)
def test_a_recommender(method, emulator):
    both = trainers(recommender, method)
    both.follow_each_other([clicks(9, 0), clicks(12, 1), clicks(4, 2, most=1), clicks(0, 3), clicks(10, 4)])
    both.have_the_same_parameters()
    # The rate goes up, and Adam's count for the dense parameters and for each of the two tables.
    before = emulator.downloaded, emulator.uploaded + 4 + 3 * 8 * (method == "adam")
    both.gpu.run_net(both.name)
    assert (emulator.downloaded, emulator.uploaded) == before
    assert fell_back(both.gpu, both.name) <= COUNTERS_AND_RATES


def with_dropout(model):
    x = brew.dropout(model, brew.fc(model, "x", "hidden", 4, 50), "dropped", ratio=0.4, is_test=False)
    return model.net.SoftmaxWithLoss([brew.fc(model, x, "logits", 50, 3), "labels"], ["chances", "loss"])[1]


def test_a_step_with_dropout_follows_the_gradient_of_its_own_mask(emulator):
    both, batch = trainers(with_dropout, "sgd", 0.5), {"x": normal(6, 4), "labels": classes(3, 6, 0)}
    both.feed(batch)
    both.gpu.run_net(both.name)
    masks = []
    for _ in range(2):
        w, b, v, c = map(both.gpu.fetch_blob, ("hidden_w", "hidden_b", "logits_w", "logits_b"))
        assert both.calls_in_a_step(emulator) == one_wait("sgd")
        masks.append(both.gpu.fetch_blob("dropped") != 0)
        chances = np.exp((batch["x"] @ w.T + b) * masks[-1] / 0.6 @ v.T + c)
        slopes = (chances / chances.sum(1, keepdims=True) - np.eye(3)[batch["labels"]]) / 6
        assert_close(both.gpu.fetch_blob("hidden_b"), b - 0.5 * (slopes @ v * masks[-1] / 0.6).sum(0))
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize(
    ("build", "batch", "name", "wrong", "cause"),
    [
        (vision_transformer, images(6), "labels", 5, r"labels\[2\] is 5"),
        (functools.partial(language_model, rnn_cell.LSTM), text(5, 3), "lengths", 6, "RecurrentNetwork .* 6"),
        (recommender, clicks(9, 0), "history", 4000, r"indices\[2\] is 4000"),
        (recommender, clicks(9, 0), "lengths", -1, "lengths"),
    ],
    ids=["label", "length", "index", "segment"],
)
def test_a_step_that_fails_changes_nothing(build, batch, name, wrong, cause):
    both = trainers(build, "adam")
    state = [blob for blob in both.gpu.blobs() if blob.startswith(tuple(both.params)) or "_r" in blob]
    both.follow_each_other([batch])
    before, bad = list(map(both.gpu.fetch_blob, state)), batch[name].copy()
    bad[2] = wrong
    both.feed({name: bad})
    for workspace in (both.gpu, both.cpu):
        with pytest.raises(RuntimeError, match=cause):
            workspace.run_net(both.name)
    for blob, value in zip(state, before):
        np.testing.assert_array_equal(both.gpu.fetch_blob(blob), value, blob)
    both.follow_each_other([batch] * 2)


def test_a_sparse_update_moves_only_its_rows_and_a_later_failure_undoes_it(emulator):
    table, rows = normal(100_000, 4), np.int64([7, 99_999, 7])
    feeds = {"table": table, "moment": 0 * table, "rows": rows, "grad": normal(3, 4), "lr": np.float32([-1])}
    update = op("SparseAdagrad", "table moment rows grad lr", "table moment")
    both = pair(update, op("Gather", "table picks", "y"), picks=np.int32([7]), **feeds)
    for _ in range(2):  # the first takes the tables over
        assert_close(*outputs(both, "y"))
    with mock.patch.object(emulator, "copy", side_effect=AssertionError):
        assert_close(*outputs(both, "y"))
    both[0].feed_blob("picks", np.int32([-5_000_000]))
    with pytest.raises(RuntimeError, match="#1 Gather"):
        both[0].run_net("net")
    for name in ("table", "moment"):
        assert_close(*(workspace.fetch_blob(name) for workspace in both))
