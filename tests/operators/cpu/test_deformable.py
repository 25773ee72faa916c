"""Operators that are compiled as their decompositions."""

import itertools

import numpy as np
import pytest
from guarded import check_bounds
from helpers import assert_close, kernels, net, normal, op, run, workspace_on
from kernel_checks import agree, gradients_agree, kernels_only, tuned


def by_formula(x, offsets, w, pad):
    """One image, one group and a stride of 1, a tap at a time."""
    y = np.zeros((len(w), *offsets.shape[1:]))
    for row, column, i, j in itertools.product(*map(range, (*y.shape[1:], *w.shape[2:]))):
        down, across = offsets[2 * (i * w.shape[3] + j) :, row, column][:2]
        v, u = row - pad + i + down, column - pad + j + across
        if 0 <= v < x.shape[1] and 0 <= u < x.shape[2]:
            lines = [[np.interp(u, range(len(line)), line) for line in plane] for plane in x]
            y[:, row, column] += w[:, :, i, j] @ [np.interp(v, range(len(line)), line) for line in lines]
    return y


@pytest.mark.parametrize("way", [run, tuned])
def test_deformable_convolution_follows_its_formula(way):
    x, offsets, w = normal(1, 2, 4, 5), 2 * normal(1, 12, 5, 5), normal(3, 2, 2, 3)
    y = way("DeformConv", x, offsets, w, kernels=[2, 3], pad=1)
    assert_close(y[0], by_formula(x[0], offsets[0], w, 1))


def test_without_offsets_it_is_conv():
    x, w, b = normal(2, 4, 9, 8), normal(6, 2, 3, 3), normal(6)
    window = {"kernel": 3, "stride": 2, "dilation": 2, "pad": 1, "group": 2}
    y = tuned("DeformConv", x, np.zeros((2, 36, 4, 3), "f4"), w, b, deformable_group=2, **window)
    assert_close(y, run("Conv", x, w, b, **window))


@pytest.mark.parametrize("biases", [0, 1])
def test_its_kernels_agree_forward_and_backward(threads, biases, monkeypatch):
    check_bounds(monkeypatch)
    offsets = 3 * normal(3, 36, 12, 11)
    offsets.flat[:3] = np.nan, np.inf, -1e30
    inputs = normal(3, 42, 12, 11), offsets, normal(8, 42, 3, 3), *[normal(8)] * biases
    gradients_agree("DeformConv", *inputs, kernel=3, pad=1, deformable_group=2)


def test_it_takes_images_of_changing_size():
    workspace = workspace_on("NUMBA", w=normal(4, 3, 3, 3))
    created = workspace.create_net(net(op("DeformConv", "x offsets w", "y", kernel=3, pad=1)))
    for batch, height in ((2, 9), (3, 11), (2, 10), (0, 10), (1, 5)):
        feeds = {"x": normal(batch, 3, height, 7), "offsets": normal(batch, 18, height, 7)}
        for name, value in feeds.items():
            workspace.feed_blob(name, value)
        created.run()
        expected = run("DeformConv", *feeds.values(), normal(4, 3, 3, 3), kernel=3, pad=1)
        assert_close(workspace.fetch_blob("y"), expected)


def test_conv_relu_and_sum_relu_run_as_the_fused_pairs_do():
    feeds = {"x": normal(1, 8, 9, 9), "w": normal(8, 8, 3, 3)}
    window = {"kernel": 3, "pad": 1}
    whole = net(
        op("ConvRelu", "x w", "a", **window), op("Conv", "a w", "b", **window), op("SumRelu", "b x", "y")
    )
    fast, plain = workspace_on("NUMBA", **feeds), workspace_on("REFERENCE", **feeds)
    plain.run_net_once(whole)
    with kernels_only():
        fast.create_net(whole).run()
    assert [kernel.split()[0] for kernel in kernels(fast)] == ["NUMBA", "NUMBA", "fused"]
    for name in "aby":
        assert_close(fast.fetch_blob(name), plain.fetch_blob(name))
    agree("SumRelu", *normal(3, 50))


def test_a_benchmark_counts_the_work_of_both_halves():
    workspace = workspace_on("NUMBA", x=normal(1, 2, 4, 4), offsets=normal(1, 18, 2, 2), w=normal(5, 2, 3, 3))
    workspace.create_net(net(op("DeformConv", "x offsets w", "y", kernel=3)))
    taps = 2 * 9 * 4
    assert workspace.benchmark("net", 0, 1).layers[0].flops == 8 * taps + 2 * 5 * taps
