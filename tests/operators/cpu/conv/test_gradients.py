"""The gradients of convolutions, at sizes that reach their blocking and their threads."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import normal
from kernel_checks import gradients_agree

from recaffe.operators.cpu.conv import winograd, winograd_gradient


@pytest.mark.parametrize(
    ("x", "w", "arguments", "method"),
    [
        ((9, 1, 28, 28), (20, 1, 5, 5), {}, "few outputs"),
        ((8, 40, 19, 21), (70, 40, 3, 3), {"pad": 1}, "winograd"),
        ((5, 16, 33, 32), (32, 16, 3, 3), {"stride": 2, "pad": 1}, ""),
        ((3, 150, 7, 7), (200, 150, 1, 1), {"stride": 2}, "direct"),
        ((1, 130, 3, 3), (260, 130, 3, 3), {}, ""),
        ((4, 12, 15, 15), (210, 4, 3, 2), {"group": 3, "dilation": 2, "pads": [0, 1, 2, 3]}, ""),
        ((6, 37, 20, 17), (37, 1, 3, 3), {"group": 37, "pad": 1, "stride": 2}, "depthwise"),
        ((2, 5, 6, 7, 8), (9, 5, 3, 2, 3), {"pads": [1] * 6}, ""),
        ((7, 6, 900), (17, 6, 4), {"strides": [3]}, ""),
    ],
)
def test_convolution_gradients(threads, x, w, arguments, method):
    assert method in gradients_agree("Conv", normal(*x), normal(*w), normal(w[0]), **arguments)[1]


@pytest.mark.parametrize(("kernel", "tile"), [(3, 2), (3, 3), (3, 4), (5, 2), (5, 4)])
def test_each_winograd_tile_of_the_filters_gradient(monkeypatch, kernel, tile):
    monkeypatch.setattr(
        winograd_gradient, "best_tiling", lambda ctx, window, *_: winograd.Tiling(window, (0, 1), tile)
    )
    x, w = normal(9, 21, 13, 18), normal(83, 21, kernel, kernel)
    with monkeypatch.context() as patch:
        check_bounds(patch)
        gradients_agree("Conv", x, w, pads=[0, 1, 2, 3], dilations=[2, 1])
    x[4, 5, 0, 7] = np.nan  # which only the first row of taps meets
    gradients_agree("Conv", x, w, declines=True)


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
