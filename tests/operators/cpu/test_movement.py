"""Gathering, ranking, resizing and the other operators that only move values about."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import ENGINES, net, normal, op, run, workspace_on
from kernel_checks import agree, nets_agree

from recaffe.proto import OperatorError


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gathering(threads, dtype, axis):
    indices = np.random.RandomState(0).randint(-20, 20, (9, 11)).astype("i4" if axis == 1 else "i8")
    agree("Gather", (9 * normal(20, 30, 40)).astype(dtype), indices, axis=axis, wrap_indices=1, tolerance=0)


@pytest.mark.parametrize("index", [5, -6, 2**32, 2**32 + 1, -(2**32)])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_bad_index_is_named(index, shape):
    with pytest.raises(OperatorError, match=f"is {index}, outside"):
        run("Gather", normal(5, 3), np.full(shape, index), engine="NUMBA")


@pytest.mark.parametrize("indices", [2, [[0, 2], [1, 1]]])
def test_gathering_from_a_transposed_view(indices):
    steps = op("Transpose", "x", "t", axes=[2, 0, 3, 1]), op("Gather", "t i", "y")
    nets_agree(*steps, x=normal(2, 7, 3, 5), i=np.array(indices), varying="x", tolerance=0)


@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((7, 900), 1, 40), ((30, 4, 5), 0, 30), ((3, 21, 500), 1, 1)]
)
def test_ranking_with_ties_and_nan(threads, shape, axis, k):
    x = np.round(3 * normal(*shape))  # which has both kinds of zero
    x.flat[::17], x.flat[5::91], x.flat[7::91] = np.nan, np.inf, -np.inf
    agree("TopK", x, k=k, axis=axis, outputs=3, tolerance=0)
    agree("ArgMax", x, axis=axis)
    agree("ArgMin", x, axis=axis, keepdims=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_k_that_is_fed_may_be_zero(engine):
    blobs = workspace_on(engine, x=normal(2, 5), k=np.int64([0]))
    blobs.run_net_once(net(op("TopK", "x k", "y indices")))
    assert blobs.fetch_blob("y").shape == blobs.fetch_blob("indices").shape == (2, 0)


@pytest.mark.parametrize("group", [2, 3, 4, 5, 30, 60])
def test_a_shuffle_of_channels_that_lie_last(group, monkeypatch):
    check_bounds(monkeypatch)
    agree("ChannelShuffle", normal(2, 5, 7, 120), group=group, order="NHWC", tolerance=0)


@pytest.mark.parametrize("first", [True, False])
def test_a_shuffle_goes_into_the_weights_beside_it(first):
    steps = [op("ChannelShuffle", "a", "a", group=3), op("Conv", "a w b", "a")][:: 1 if first else -1]
    steps[0].input[0] = "x"
    found = nets_agree(
        *steps, op("Relu", "a", "y"), x=normal(2, 12, 5, 5), w=normal(12, 12, 1, 1), b=normal(12)
    )
    assert sorted(found) == ["direct", "fused", "fused"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_that_is_wider_than_the_tensor(mode):
    agree(
        "OnnxPad",
        normal(2, 1, 4, 3),
        np.array([0, 2, 9, 0, 1, 0, 7, 2]),
        np.array(5, "f4"),
        mode=mode,
        tolerance=0,
    )


def test_tiles_and_broadcasts_feed_other_kernels():
    feeds = {"x": normal(1, 6, 1, 5), "shape": np.array([2, 6, 4, 5]), "w": normal(7, 6, 3, 3)}
    for last in (
        op("Conv", "e w", "y"),
        op("ReduceSum", "e", "y", axes=[0, 2]),
        op("Tile", "e", "y", tiles=3),
    ):
        nets_agree(op("Expand", "x shape", "e"), last, **feeds)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("positions", ["half_pixel", "align_corners", "asymmetric"])
def test_one_compiled_resize_serves_many_sizes(mode, positions, compiled):
    arguments = {"mode": mode, "coordinate_transformation_mode": positions}
    scales, workspace = np.float32([1, 1, 2, 1.5]), workspace_on("NUMBA")
    workspace.feed_blob("scales", scales)
    resize = workspace.create_net(net(op("OnnxResize", "x scales", "y", **arguments)), ["x"])
    images = [normal(2, 19, n, n + 2) for n in range(20, 26)]
    wanted = [run("OnnxResize", x, scales, **arguments) for x in images]
    compiled.clear()
    for x, want in zip(images, wanted):
        workspace.feed_blob("x", x)
        resize.run()
        np.testing.assert_allclose(workspace.fetch_blob("y"), want, atol=2e-6)
    assert len(compiled) == 1 and "NUMBA" in compiled[0].lowered.steps[0].kernel


@pytest.mark.parametrize(
    ("split", "axes", "joined"),
    [
        ([2, 3, 20, 5, 7], [0, 2, 1, 3, 4], [2, 60, 5, 7]),
        ([2, 15, 2, 2, 5, 7], [0, 1, 4, 2, 5, 3], [2, 15, 10, 14]),
        ([2, 2, 2, 15, 5, 7], [0, 3, 4, 1, 5, 2], [2, 15, 10, 14]),
    ],
)
def test_shuffles_of_channels_and_pixels_that_are_spelled_out(split, axes, joined):
    steps = [
        op("NHWC2NCHW", "x", "a"),
        op("Reshape", "a", "b old", shape=split),
        op("Transpose", "b", "c", axes=axes),
    ]
    steps += [op("Reshape", "c", "d old", shape=joined), op("Relu", "d", "y")]
    nets_agree(*steps, x=normal(2, 5, 7, 60), tolerance=0)
