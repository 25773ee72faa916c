"""Whole training steps stay on the GPU, and give the CPU's losses."""

import functools

import pytest
from gpu_checks import COUNTERS_AND_RATES, GPU, fell_back
from gpu_models import (
    OPTIMIZERS,
    SPARSE_OPTIMIZERS,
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

from caffe2.python import gru_cell, rnn_cell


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
