"""Each method of convolution, at sizes that reach its blocking, its threads and its edges."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import ENGINES, assert_close, kernels, net, normal, op, run, workspace_on
from kernel_checks import kernels_only, nets_agree, references_run

from recaffe.operators.cpu.conv import winograd
from recaffe.operators.cpu.jit.target import LANES


def convolved(x, w, declines=False, **arguments):
    """The tuned output and the method that gave it."""
    workspace = workspace_on("NUMBA", x=x, w=w, b=normal(len(w)))
    with references_run() as types:
        workspace.create_net(net(op("Conv", "x w b", "y", **arguments))).run()
    assert bool(types) == declines
    return workspace.fetch_blob("y"), kernels(workspace)[0]


@pytest.mark.parametrize(
    ("x", "w", "arguments", "method"),
    [
        ((2, 3, 61, 50), (70, 3, 7, 7), {"stride": 2, "pad": 3}, "direct"),
        ((1, 700, 7, 7), (300, 700, 1, 1), {}, "direct"),
        ((1, 300, 9, 9), (130, 300, 3, 3), {"stride": 3, "pad": 1}, "direct"),
        ((2, 48, 15, 15), (72, 16, 3, 3), {"group": 3, "pad": 1, "stride": 3}, "direct"),
        ((2, 38, 15, 17), (38, 2, 3, 5), {"group": 19, "pad": 1, "dilation": 2}, "depthwise"),
        ((2, 37, 30, 27), (37, 1, 5, 5), {"group": 37, "pad": 2, "stride": 2}, "depthwise"),
        ((2, 20, 40, 33), (2, 20, 9, 7), {"pad": 4}, "few outputs"),
        ((2, 70, 29, 31), (90, 70, 3, 3), {"pad": 1}, "winograd"),
        ((1, 130, 14, 14), (256, 130, 3, 3), {"pad": 1}, "winograd"),
        ((1, 96, 24, 24), (64, 96, 3, 3), {"pad": 6, "dilation": 6}, "winograd"),
        ((1, 128, 28, 28), (128, 64, 3, 3), {"pad": 1, "group": 2}, "winograd"),
        ((1, 128, 900), (128, 128, 3), {"pads": [1, 1]}, "winograd"),
        ((1, 64, 4, 14, 14), (96, 64, 3, 3, 3), {"pads": [1] * 6}, "winograd"),
    ],
)
def test_each_method_of_convolution(threads, x, w, arguments, method):
    y, kernel = convolved(normal(*x), normal(*w), **arguments)
    assert method in kernel
    assert_close(y, run("Conv", normal(*x), normal(*w), normal(w[0]), **arguments), 2e-5)


@pytest.mark.parametrize(
    ("size", "kernel", "tile", "arguments"),
    [
        *(((13, 18), (3, 3), tile, {"pads": [0, 1, 2, 3]}) for tile in (2, 3, 4)),
        *(((13, 18), (5, 5), tile, {"pads": [0, 1, 2, 3]}) for tile in (2, 4)),
        ((13, 18), (3, 3), 4, {"pad": 2, "dilations": [3, 2], "group": 3}),
        ((13, 18), (3, 3), 2, {"pad": 1, "stride": 2}),
        ((19, 24), (3, 3), 4, {"pad": 2, "stride": 2, "dilation": 2}),
        ((13, 18), (7, 1), 2, {"pad": 3, "strides": [1, 2]}),
        ((41,), (3,), 6, {"pads": [4, 0], "dilations": [4]}),
        ((7, 5, 6), (3, 1, 1), 6, {"pads": [1, 0, 0] * 2}),
        ((5, 9, 6), (2, 3, 3), 3, {"pads": [1] * 6, "strides": [2, 1, 1]}),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_each_winograd_tile(monkeypatch, size, kernel, tile, arguments, trained):
    def chosen(ctx, window, *_):
        return next(tiling for tiling in winograd.tilings(window, 21) if tiling.tile == tile)

    monkeypatch.setattr(winograd, "best_tiling", chosen)
    check_bounds(monkeypatch)
    group = arguments.get("group", 1)
    feeds = {"x": normal(2, 21 * group, *size), "w": normal(35 * group, 21, *kernel), "b": normal(35 * group)}
    layer = [op("Conv", "x w b", "a", **arguments), op("Softsign", "a", "s"), op("Mul", "s a", "y")]
    found = nets_agree(*layer, varying="w" * trained, tolerance=2e-5, **feeds)
    assert found[-3].startswith(f"winograd {tile}") and found[-2:] == ["fused", "fused"]


@pytest.mark.parametrize("width", [2, 4, 8])
def test_groups_that_are_narrower_than_a_vector(width):
    x, w = normal(2, 5 * width, 9, 16), normal(5 * width, width, 3, 3)
    x[0, width, 4, 4] = np.nan  # which must stay in its own group
    found = nets_agree(op("Conv", "x w", "y", group=5, pad=1, stride=2), x=x, w=w)
    assert (found == ["depthwise"]) == (width < LANES)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (5, 4)])
def test_taps_that_read_only_padding_are_left_out(size):
    x, w = normal(2, 9, *size), normal(20, 9, 3, 5)
    nets_agree(op("Conv", "x w", "y", pads=[4, 3, 4, 2], dilations=[4, 1], strides=[1, 2]), x=x, w=w)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (op("Conv", "x w", "a", stride=2, pad=1), op("MaxPool", "a", "y", kernel=3, stride=2, legacy_pad=3)),
        # Strided, as with narrow vectors even three channels would suit Winograd's method.
        (op("Conv", "x w", "a", pad=1, strides=[1, 2]), op("AveragePool", "a", "y", kernel=3, pad=1)),
        (op("Conv", "x p", "a"), op("Conv", "a d", "y", group=70, pad=1)),
        (op("Conv", "x p", "a"), op("Conv", "a d", "y", group=70, stride=2, dilation=2, pad=9)),
    ],
)
def test_a_large_image_between_two_layers_is_never_stored(threads, first, second):
    feeds = {
        "x": normal(3, 3, 130, 101),
        "w": normal(70, 3, 3, 3),
        "p": normal(70, 3, 1, 1),
        "d": normal(70, 1, 3, 3),
    }
    plain, fast = both = [workspace_on(engine, **feeds) for engine in ENGINES]
    for workspace in both:
        workspace.create_net(net(first, op("Relu", "a", "a"), second))
    for poisoned in (False, True):
        feeds["x"][1, 2, 60, 7] = np.nan if poisoned else 0
        for workspace in both:
            workspace.feed_blob("x", feeds["x"])
        plain.run_net("net")
        with references_run() as types:
            fast.run_net("net")
        assert bool(types) == (poisoned and second.type == "MaxPool")
        assert_close(fast.fetch_blob("y"), plain.fetch_blob("y"))
    assert kernels(fast)[1:] == ["fused", "fused"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_winograd_does_not_spread_a_nan_past_its_windows(value):
    x, w = normal(1, 32, 24, 24), normal(32, 32, 3, 3)
    x[0, 3, 9, 9] = value
    y, kernel = convolved(x, w, declines=True, pad=1)
    assert "winograd" in kernel and (~np.isfinite(y)).sum() == 32 * 9
    assert_close(y, run("Conv", x, w, normal(32), pad=1))


@pytest.mark.parametrize("clip", [op("ReluN", "s", "y", n=2.0), op("Clip", "s", "y", min=-1.0, max=3.0)])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("w", "group"), [((70, 600, 1, 1), 1), ((40, 1, 3, 3), 40), ((40, 40, 3, 3), 1), ((2, 9, 3, 3), 1)]
)
def test_every_method_of_convolution_takes_in_a_clip(w, group, adds, clip):
    feeds = {"x": normal(1, w[1] * group, 20, 20), "w": normal(*w), "r": normal(1, w[0], 20, 20)}
    feeds["x"][0, 0, 0, 0] = np.nan if w[2] == 1 else 0
    layer = op("Conv", "x w", "s", group=group, pad=w[2] // 2)
    plain, fast = (workspace_on(engine, **feeds) for engine in ENGINES)
    definition = net(layer, *[op("Sum", "s r", "s")] * adds, clip)
    plain.run_net_once(definition)
    with kernels_only():
        fast.create_net(definition).run()
    assert_close(fast.fetch_blob("y"), plain.fetch_blob("y"), 1e-4)
    assert kernels(fast)[-1] == "fused"


@pytest.mark.parametrize("kernel", [3, 5])
def test_a_layer_in_training_rounds_as_little_as_the_direct_method(kernel):
    """Addition k of a plain sum rounds a value sqrt(k) terms large, evenly within 2 ** -24 of it at most.

    In the root mean square n terms are then off by 2 ** -24 * sqrt(n / 6) of their sum, or less. Every
    Winograd tile but the smallest is off by more.
    """
    x, w = normal(16, 32, 20, 20), normal(64, 32, kernel, kernel)
    workspace = workspace_on("NUMBA", x=x, w=w)
    with kernels_only():
        workspace.run_net_once(net(op("Conv", "x w", "y"), op("Negative", "w", "w")))
    exact = run("Conv", x.astype("f8"), w.astype("f8"))
    error = np.linalg.norm(workspace.fetch_blob("y") - exact) / np.linalg.norm(exact)
    assert error < 2**-24 * np.sqrt(w[0].size / 6)
