"""The tuned kernels of training, at sizes that reach their blocking and their threads."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import ENGINES, assert_close, kernels, net, normal, op, positive, run, workspace_on

from caffe2.python import core
from recaffe.operators.cpu.conv import winograd, winograd_gradient


def gradients_agree(kind, *inputs, outputs="y", **arguments):
    """Run an operator and its gradient on both engines, and give the tuned kernels' names."""
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    built = core.Net(net(op(kind, list(feeds), outputs, **arguments)))
    grads = built.AddGradientOperators({"y": "dy"})
    results = [*outputs.split(), *(str(grads[name]) for name in feeds if name in grads)]
    shape = run(kind, *inputs, outputs=1, **arguments).shape
    plain, tuned = both = [workspace_on(engine, dy=normal(*shape, seed=7), **feeds) for engine in ENGINES]
    for workspace in both:
        workspace.create_net(net(*built.Proto().op, outputs=results)).run()
    for name in results:
        assert_close(tuned.fetch_blob(name), plain.fetch_blob(name), 3e-5, name)
    assert all(kernel.startswith("NUMBA") for kernel in kernels(tuned))
    return kernels(tuned)


@pytest.mark.parametrize(
    ("x", "w", "arguments", "method"),
    [
        ((9, 1, 28, 28), (20, 1, 5, 5), {}, "few outputs"),
        ((8, 40, 19, 21), (70, 40, 3, 3), {"pad": 1}, "winograd"),
        ((5, 16, 33, 32), (32, 16, 3, 3), {"stride": 2, "pad": 1}, ""),
        ((3, 150, 7, 7), (200, 150, 1, 1), {"stride": 2}, "direct"),
        ((1, 130, 3, 3), (260, 130, 3, 3), {}, ""),
        ((4, 12, 15, 15), (210, 4, 3, 2), {"group": 3, "dilation": 2, "pads": [0, 1, 2, 3]}, "direct"),
        ((6, 37, 20, 17), (37, 1, 3, 3), {"group": 37, "pad": 1, "stride": 2}, "depthwise"),
        ((2, 5, 6, 7, 8), (9, 5, 3, 2, 3), {"pads": [1] * 6}, ""),
        ((7, 6, 900), (17, 6, 4), {"strides": [3]}, ""),
    ],
)
def test_convolution_gradients(threads, x, w, arguments, method):
    assert method in gradients_agree("Conv", normal(*x), normal(*w), normal(w[0]), **arguments)[1]


@pytest.mark.parametrize(
    ("kernel", "tile"), [(k, tile) for k, tiles in winograd.TILES.items() for tile in tiles]
)
def test_each_winograd_tile_of_the_filters_gradient(monkeypatch, kernel, tile):
    monkeypatch.setattr(winograd_gradient, "best_tile", lambda *_: tile)
    x, w = normal(9, 21, 13, 18), normal(83, 21, kernel, kernel)
    with monkeypatch.context() as patch:
        check_bounds(patch)
        gradients_agree("Conv", x, w, pads=[0, 1, 2, 3])
    x[4, 5, 0, 7] = np.nan  # which only the first row of taps meets
    gradients_agree("Conv", x, w)


def test_the_gradients_of_random_convolutions():
    rng = np.random.RandomState(0)
    for _ in range(40):
        group, (depth, outputs), kernel = rng.randint(1, 4), rng.choice([1, 3, 20], 2), rng.randint(1, 4, 2)
        arguments = {"strides": rng.randint(1, 4, 2), "pads": rng.randint(0, 2, 4), "group": group}
        kind = rng.choice(["Conv", "ConvTranspose"])
        w = (group * outputs, depth) if kind == "Conv" else (group * depth, outputs)
        tensors = [normal(rng.randint(1, 4), group * depth, *rng.randint(4, 12, 2)), normal(*w, *kernel)]
        if rng.rand() < 0.5:
            tensors, arguments["order"] = [np.moveaxis(x, 1, -1) for x in tensors], "NHWC"
        gradients_agree(str(kind), *tensors, **arguments)


def test_other_layers(threads):
    x, vector = normal(5, 37, 21, 18), normal(37)
    gradients_agree("FC", normal(70, 8, 90), normal(130, 720), normal(130))
    gradients_agree("MaxPool", x.round(), kernel=3, stride=2, legacy_pad=3)  # with ties
    gradients_agree("MaxPool", x[:1], global_pooling=1)
    gradients_agree("AveragePool", x, kernel=3, pad=1)
    gradients_agree("AveragePool", x, global_pooling=1)
    for image, order in ((x + 30, "NCHW"), (normal(900, 37), "NCHW"), (normal(4, 9, 9, 37), "NHWC")):
        parameters = vector, normal(37, seed=1), normal(37, seed=2), positive(37)
        gradients_agree("SpatialBN", image, *parameters, outputs="y mean var sm siv", order=order)


def test_a_nan_in_a_window_gets_no_gradient():
    x = normal(2, 3, 8, 8)
    x[1, 2, 3, 3] = np.nan
    gradients_agree("MaxPool", x, kernel=2, stride=2)


@pytest.mark.parametrize("kernel", [3, 5])
def test_a_layer_in_training_rounds_as_little_as_the_direct_method(kernel):
    """Addition k of a plain sum rounds a value sqrt(k) terms large, evenly within 2 ** -24 of it at most.

    In the root mean square n terms are then off by 2 ** -24 * sqrt(n / 6) of their sum, or less. Every
    Winograd tile but the smallest is off by more.
    """
    x, w = normal(16, 32, 20, 20), normal(64, 32, kernel, kernel)
    workspace = workspace_on("NUMBA", x=x, w=w)
    workspace.run_net_once(net(op("Conv", "x w", "y"), op("Negative", "w", "w")))
    exact = run("Conv", x.astype("f8"), w.astype("f8"))
    error = np.linalg.norm(workspace.fetch_blob("y") - exact) / np.linalg.norm(exact)
    assert error < 2**-24 * np.sqrt(w[0].size / 6)
