"""Values worked out by hand, and the places where recaffe is meant to be more right than Caffe2."""

import numpy as np
import pytest
from helpers import ENGINES, assert_close, normal, run

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("kind", "shape", "arguments"),
    [
        ("ReduceFrontSum", (200_000,), {}),
        ("ReduceFrontSum", (200_000, 3), {}),
        ("ReduceFrontSum", (1000, 200, 40), {"num_reduce_dim": 2}),
        ("ReduceBackSum", (9, 200_000), {}),
        ("ReduceSum", (2, 200_000, 2), {"axes": [1]}),
    ],
)
def test_long_sums_stay_accurate(engine, kind, shape, arguments):
    assert (run(kind, np.full(shape, 0.1, np.float32), engine=engine, **arguments) == 20_000).all()


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_instance_norm_is_accurate_at_a_large_mean(engine, order):
    x, axes = normal(2, 20, 50, 20) + np.float32(1000), (2, 3) if order == "NCHW" else (1, 2)
    exact = x.astype(np.float64)
    y, mean, rstd = run(
        "InstanceNorm", x, np.ones(20, "f4"), np.zeros(20, "f4"), outputs=3, order=order, engine=engine
    )
    assert (
        np.abs(
            y - (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
        ).max()
        < 1e-5
    )
    assert_close(mean, exact.mean(axes), 1e-7)
    assert_close(rstd, 1 / np.sqrt(exact.var(axes) + 1e-5), 1e-6)


def test_lengths_shorten_each_run(engine):
    x, lengths = ramp(2, 3) + 1, np.int32([0, 1, 2])
    for kind, expected in {"Sum": [0, 2, 9], "Mean": [0, 2, 4.5], "Max": [0, 2, 6]}.items():
        assert run(f"ReduceFront{kind}", x, lengths, engine=engine).tolist() == expected
    with pytest.raises(RuntimeError, match=r"lengths\[1\] is 3"):
        run("ReduceFrontSum", x, np.int32([0, 3, 2]), engine=engine)


def test_a_sum_gradient_takes_the_old_shape_vector(engine):
    assert run("ReduceFrontSumGradient", ramp(3), np.int64([2, 3]), engine=engine).tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"legacy_pad": 1}, [3, 5]),
        ({"legacy_pad": 2}, [3, 5, 6.5]),
        ({"legacy_pad": 3, "count_include_pad": 1}, [3, 5, 3.25]),
        ({"legacy_pad": 3, "count_include_pad": 1, "pad": 1}, [0, 0.75, 1.75]),
    ],
)
def test_legacy_padding(engine, arguments, expected):
    y = run("AveragePool", ramp(1, 1, 5, 5), kernel=2, stride=2, engine=engine, **arguments)
    assert y[0, 0, 0].tolist() == expected


def test_convolution_and_its_transpose(engine):
    assert run(
        "Conv", ramp(1, 1, 3, 3), ramp(1, 1, 2, 2), np.float32([1]), engine=engine
    ).ravel().tolist() == [20, 26, 38, 44]
    y = run(
        "ConvTranspose", ramp(1, 1, 2, 2), ramp(1, 1, 3, 3), kernel=3, stride=2, adj=1, pad=1, engine=engine
    )
    assert y[0, 0, :2].tolist() == [[0, 3, 4, 5], [2, 10, 10, 14]]


def test_max_pooling_with_indices_is_undone_by_unpooling(engine):
    x = np.float32([[[[1, 9, 2, 2], [3, 4, 2, 1]]]])
    y, index = run("MaxPoolWithIndex", x, outputs=2, kernel=2, stride=2, engine=engine)
    assert (y.ravel().tolist(), index.ravel().tolist()) == ([9, 2], [1, 2])
    assert run("MaxUnpool", y, index, kernel=2, stride=2, engine=engine).ravel().tolist() == [
        0,
        9,
        2,
        0,
        0,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("shape", "wanted", "expected"),
    [
        ((2, 4, 6), [0, -1], (2, 24)),
        ((0, 4, 6, 6), [0, -1], (0, 144)),
        ((0, 4, 6), [-1, 2, 0], (0, 2, 6)),
        ((4, 0), [0, -1], (0, 0)),
        ((0, 4), [2, 0], (2, 0)),
    ],
)
def test_reshape(engine, shape, wanted, expected):
    y, old = run("Reshape", ramp(*shape), outputs=2, shape=wanted, engine=engine)
    assert (y.shape, tuple(old)) == (expected, shape)


def test_integer_division_rounds_towards_zero(engine):
    assert run("Div", np.int32([-7, 7]), np.int32([2, -2]), engine=engine).tolist() == [-3, -3]


@pytest.mark.parametrize(
    "kind",
    ["Relu", "Sigmoid", "Tanh", "Exp", "Log", "LeakyRelu", "Softmax", "ReduceBackMax", "ReduceFrontMax"],
)
def test_nan_infinity_and_extremes_behave_as_in_numpy(engine, kind):
    x = np.float32(
        [[np.nan, 1, 2], [np.inf, -1, 1e-6], [-np.inf, 88, -88], [-200, 200, 0], [0.1, -0.2, 1e-42]]
    )
    exact = run(kind, x.astype(np.float64))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(run(kind, x, engine=engine), exact.astype(np.float32), 2e-6, 1e-38)
    assert np.isnan(exact.flat[0])


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling_a_whole_image_of_no_pixels_gives_zero(engine, kind):
    assert run(kind, np.ones((1, 1, 0, 2), "f4"), engine=engine, global_pooling=1).tolist() == [[[[0]]]]
