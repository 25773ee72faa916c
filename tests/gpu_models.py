"""Small models to train on a GPU, and batches for them."""

import functools

import numpy as np
from gpu_checks import GPU, Trainers
from helpers import normal

from caffe2.python import brew, core, optimizer
from caffe2.python.model_helper import ModelHelper

OPTIMIZERS = {
    "sgd": optimizer.build_sgd,
    "momentum": functools.partial(optimizer.build_sgd, momentum=0.9, nesterov=False),
    "nesterov": functools.partial(optimizer.build_sgd, momentum=0.9, nesterov=True),
    "adam": optimizer.build_adam,
    "adagrad": optimizer.build_adagrad,
    "rmsprop": optimizer.build_rms_prop,
    "adadelta": optimizer.build_adadelta,
    "lars": functools.partial(optimizer.build_sgd, momentum=0.9, lars=0.5),
}
SPARSE_OPTIMIZERS = ["sgd", "nesterov", "adam", "adagrad", "adadelta"]


def trainers(build, method, rate=0.02, **options):
    model = ModelHelper("train")
    with core.DeviceScope(GPU):
        model.AddGradientOperators([build(model)])
        OPTIMIZERS[method](model, rate, **options)
    return Trainers(model)


def classes(count, shape, seed):
    return np.random.RandomState(seed).randint(count, size=shape).astype("i4")


def vision_transformer(model):
    net, x = model.net, brew.conv(model, "images", "conv", 3, 8, kernel=3, pad=1, stride=2, no_bias=True)
    x = brew.relu(model, brew.spatial_bn(model, x, "bn", 8, is_test=False), "relu")
    x = net.Reshape(net.NCHW2NHWC(x), 2, shape=[0, 9, 8])[0]

    def heads(name):
        """Without the Tanh, the gradient of the keys' bias would be nothing but rounding error."""
        rows = brew.fc(model, x, name, 8, 8, axis=2)
        rows = net.Reshape(net.Tanh(rows) if name == "k" else rows, 2, shape=[0, 9, 2, 4])[0]
        return net.Transpose(rows, axes=[0, 2, 1, 3])

    scores = net.Scale(net.BatchMatMul([heads("q"), heads("k")], trans_b=1), scale=0.5)
    mixed = net.Transpose(net.BatchMatMul([net.Softmax(scores, axis=3), heads("v")]), axes=[0, 2, 1, 3])
    x = net.Add([x, net.Reshape(mixed, 2, shape=[0, 9, 8])[0]])
    x = net.Gelu(brew.fc(model, brew.layer_norm(model, x, "norm", [8], axis=2)[0], "mlp", 8, 8, axis=2))
    return net.SoftmaxWithLoss([brew.fc(model, x, "logits", 72, 5), "labels"], ["chances", "loss"])[1]


def images(count, seed=0):
    return {"images": normal(count, 3, 6, 6, seed=seed), "labels": classes(5, count, seed)}


def segmenter(order, model):
    x = brew.conv(model, "images", "conv", 3, 6, kernel=3, pad=1, order=order)
    x = model.net.Swish(brew.spatial_gn(model, x, "gn", 6, group=2, order=order, is_test=False))
    x = brew.conv(model, x, "scores", 6, 4, kernel=1, order=order)
    x = x if order == "NCHW" else model.net.NHWC2NCHW(x)
    return model.net.SpatialSoftmaxWithLoss([x, "labels"], ["chances", "loss"])[1]


def pixels(count):
    return {"images": normal(count, 3, 3, 3), "labels": classes(5, (count, 3, 3), count) - 1}


def language_model(cell, model, **options):
    table = model.param_init_net.UniformFill([], "table", shape=[11, 4], min=-1.0, max=1.0)
    model.AddParameter(table)
    x = model.net.Gather([table, "tokens"], "x", dense_gradient=1)
    y = cell(model, x, "lengths", None, 4, [6, 6], "rnn", **options)[0]
    logits = brew.fc(model, y, "logits", 6, 11, axis=2)
    return model.net.SoftmaxWithLoss([logits, "labels"], ["chances", "loss"], axis=2)[1]


def text(steps, count):
    tokens, lengths = classes(11, (steps, count), steps), classes(steps + 1, count, count)
    return {"tokens": tokens, "labels": (tokens.ravel() + 1) % 11, "lengths": lengths}


def recommender(model):
    net = model.net
    users, items = (
        model.param_init_net.UniformFill([], name, shape=[rows, 4], min=-0.5, max=0.5)
        for name, rows in (("users", 30), ("items", 4000))
    )
    for table in (users, items):
        model.AddParameter(table)
    features = [
        net.Gather([users, "user"], "who"),
        net.SparseLengthsSum([items, "history", "lengths"], "seen"),
        brew.relu(model, brew.fc(model, "dense", "bottom", 3, 4), "context"),
    ]
    rows = net.Concat(features, 2, axis=1, add_axis=1)[0]
    pairs = net.BatchGather([net.Flatten(net.BatchMatMul([rows, rows], trans_b=1)), "below"])
    logits = brew.fc(model, net.Concat([pairs, features[2]], 2, axis=1)[0], "logits", 7, 1)
    return net.AveragedLoss(net.SigmoidCrossEntropyWithLogits([logits, "clicks"]), "loss")


def clicks(count, seed, most=6):
    lengths = classes(most, count, seed)
    return {
        "user": classes(5, count, seed),
        "history": classes(12, lengths.sum(), seed).astype("i8") * 333,  # so that many are repeated
        "lengths": lengths,
        "dense": normal(count, 3, seed=seed),
        "below": np.int32([3, 6, 7]),
        "clicks": classes(2, (count, 1), seed).astype("f4"),
    }
