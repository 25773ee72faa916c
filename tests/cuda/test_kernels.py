"""Every GPU kernel against the reference."""

import numba
import numpy as np
import pytest
from helpers import assert_close, net, normal, op, run, workspace_on
from samples import last, samples, with_gradients

from recaffe.operators import OPERATORS
from recaffe.operators.cuda import CUDA, convolution
from recaffe.operators.cuda.scalars import Divisor, divide
from recaffe.operators.symbolic import hint
from recaffe.runtime import Workspace

FULL, EMPTY = samples(3), samples(0)
# What runs on the CPU although its type has a kernel.
EXCEPTIONS = ("RoIAlign", "RoiAlign", "Conv", "MaxPool", "AveragePool")


def on_gpu(definition, feeds):
    workspace = Workspace(device="cuda")
    for name, value in feeds.items():
        workspace.feed_blob(name, value)
    definition.external_output[:] = {name for each in definition.op for name in each.output}
    workspace.create_net(definition).run()
    return workspace


def compare(definition, feeds, tolerance=3e-5):
    """Check every blob, and give the benchmark's layers."""
    workspace, plain = on_gpu(definition, feeds), workspace_on("REFERENCE", **feeds)
    plain.run_net_once(definition)
    for name in definition.external_output:
        assert_close(*(each.blob(name).read().array for each in (workspace, plain)), tolerance, name)
    return workspace.benchmark("net", 0, 1, per_layer=False).layers


def is_left_to_the_cpu(sample):
    arguments = {argument.name: argument for argument in sample.definition.arg}
    three_axes = any(x.ndim == 5 for x in sample.feeds.values())
    other_mode = "mode" in arguments and arguments["mode"].s == b"max"
    kind, count = sample.definition.type, len(sample.feeds)
    data_gives_shape = (
        "input_as_shape" in arguments
        or ("UnsortedSegment" in kind and "num_segments" not in arguments)
        or (kind == "SparseToDense" and count == 2 and "output_first_dim" not in arguments)
    )
    strings = any(x.dtype == object for x in sample.feeds.values())
    return strings or data_gives_shape or (kind in EXCEPTIONS and (three_axes or other_mode))


for each in FULL + EMPTY:
    each.definition.device_option.random_seed = 1
# A GPU draws its own masks, so random Dropout has a test of its own.
PAIRS = [
    pair
    for pair in zip(FULL, EMPTY)
    if (pair[0].definition.type, len(pair[0].definition.output)) != ("Dropout", 2)
]


@pytest.mark.parametrize(("full", "empty"), PAIRS, ids=[full.definition.type for full, _ in PAIRS])
def test_every_sample_and_its_gradients(full, empty):
    layers = compare(with_gradients(full), full.feeds)
    compare(with_gradients(empty), empty.feeds)
    unexpected = [layer.type for layer in layers if layer.fell_back and OPERATORS[layer.type] in CUDA.kernels]
    assert not unexpected or is_left_to_the_cpu(full)


def test_dropout_draws_a_new_mask_that_its_gradient_uses():
    x = normal(100, 100)
    operators = op("Dropout", "x", "y mask", ratio=0.25), op("DropoutGrad", "x mask", "dx", ratio=0.25)
    workspace = on_gpu(net(*operators), {"x": x})
    y, mask, dx = map(workspace.fetch_blob, ("y", "mask", "dx"))
    assert_close(y, x * mask / 0.75)
    assert (y == dx).all() and abs(mask.mean() - 0.75) < 0.03
    workspace.run_net("net")
    assert abs((workspace.fetch_blob("mask") & mask).mean() - 0.75**2) < 0.03


@pytest.mark.parametrize("shape", [(200_000,), (200_000, 3), (3, 200_000), (700, 700)])
@pytest.mark.parametrize("kind", ["ReduceFrontSum", "ReduceBackMean", "ReduceFrontMax", "ReduceBackMax"])
def test_long_reductions(kind, shape):
    for x in (normal(*shape), np.full(shape, 0.1, "f4")):
        compare(net(op(kind, "x", "y")), {"x": x + np.float32(1)}, 3e-7)


def test_dividing_by_multiplying_is_exact():
    compiled = numba.njit(lambda index, by: divide(index, by))
    rng, top = np.random.RandomState(0), 2**31 - 1
    for size in [1, 2, 3, 7, 2**16, 2**30 + 1, top, *(2 ** rng.uniform(0, 31, 300)).astype(int).tolist()]:
        for index in (0, size - 1, size, top, top // size * size, top // size * size - 1, rng.randint(top)):
            assert compiled(index, Divisor.of(size)) == divmod(index, size)


@pytest.mark.parametrize("seed", range(30))
def test_reductions_and_norms_of_any_shape(seed):
    """Which threads share a group, and whether blocks do, follows from the sizes."""
    rng = np.random.RandomState(seed)
    sizes = np.exp(rng.dirichlet([0.7] * 3) * np.log(rng.choice([3e3, 4e5]))).astype(int) + np.array(
        [0, 0, 7]
    )
    x, order = normal(*sizes) + np.float32(3), ["NCHW", "NHWC"][seed % 2]
    feeds = {"x": last(x) if seed % 2 else x, "v": normal(sizes[1]), "mean": normal(sizes[1])}
    feeds |= {"dy": normal(*feeds["x"].shape, seed=1), "var": abs(feeds["v"])}
    operators = [
        op("ReduceSum", "x", "sum", axes=[seed % 3]),
        op("ReduceMin", "x", "min", axes=[(seed + 1) % 3]),
        op("InstanceNorm", "x v v", "y y_mean y_rstd", order=order),
        op("InstanceNormGradient", "x v v dy", "dx ds db", order=order),
        op("SpatialBN", "x v v mean var", "fixed", order=order, is_test=1),
        op("SpatialBN", "x v v mean var", "z new_mean new_var z_mean z_rstd", order=order),
        op("SpatialBNGradient", "x v dy z_mean z_rstd", "dz dzs dzb", order=order),
    ]
    assert not any(layer.fell_back for layer in compare(net(*operators), feeds))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_box_takes_no_nan_from_pixels_that_it_does_not_touch(order):
    x, arguments = np.full((1, 9, 12, 12), np.nan, "f4"), dict(order=order, pooled_h=2, sampling_ratio=1)
    x[..., [3, 7], 5] = 1  # the samples fall exactly on these
    feeds = {"x": last(x) if order == "NHWC" else x, "rois": np.float32([[0, 1, 1, 9, 9]])}
    assert (on_gpu(net(op("RoIAlign", "x rois", "y", **arguments)), feeds).fetch_blob("y") == 1).all()


def test_a_box_is_scaled_and_shifted_in_two_roundings():
    """A fused multiply-add would give some of these boxes another number of samples."""
    starts = np.arange(1, 200, dtype="f4")
    rois = np.column_stack([0 * starts, starts, starts, starts + 20, starts + 30])
    arguments = dict(spatial_scale=0.1, aligned=1, sampling_ratio=0)
    compare(net(op("RoIAlign", "x rois", "y", **arguments)), {"x": normal(1, 2, 24, 24), "rois": rois})


def test_instance_norm_is_accurate_at_a_large_mean():
    x = normal(2, 3, 150, 150) + np.float32(1000)
    x[0, 0, 0, 0] = 0
    operators = op("InstanceNorm", "x v v", "y mean rstd"), op("InstanceNormGradient", "x v v dy", "dx ds db")
    compare(net(*operators), {"x": x, "v": normal(3), "dy": normal(*x.shape, seed=1)})


def test_one_huge_box_is_spread_over_many_blocks():
    feeds = {"x": normal(1, 2, 512, 512) + 1, "rois": np.float32([[0, 0, 0, 511, 511]])}
    workspace, steps = on_gpu(net(op("RoIAlign", "x rois", "y", aligned=1)), feeds), []
    workspace.net("net").run(lambda step, seconds: steps.append(step))
    threads = max(hint(launch.grid) * hint(launch.threads) for launch in steps[0].launches)
    assert 512 * 512 / threads <= 16  # pixels for each
    assert_close(workspace.fetch_blob("y"), run("RoIAlign", *feeds.values(), aligned=1))


@pytest.mark.parametrize("seed", range(24))
def test_random_boxes(seed):
    rng = np.random.RandomState(seed)
    size, count = rng.randint(1, 90, 2), rng.choice([1, 9, 70])
    corners, sides = (
        rng.uniform(-20, size.max(), (count, 2)),
        rng.uniform(0, rng.choice([0, 3, 40, 1e9]), (count, 2)),
    )
    feeds = {
        "x": (last if seed % 3 == 0 else np.asarray)(normal(2, rng.choice([3, 8, 19]), *size)),
        "rois": np.column_stack([rng.randint(2, size=count), corners, corners + sides]).astype("f4"),
    }
    arguments = dict(
        pooled_h=rng.randint(1, 4),
        pooled_w=rng.randint(1, 4),
        aligned=seed % 2,
        order="NHWC" if seed % 3 == 0 else "NCHW",
        sampling_ratio=rng.choice([0, 0, 2, 5]),
    )
    compare(
        net(
            op("RoIAlign", "x rois", "y", **arguments), op("RoIAlignGradient", "x rois y", "dx", **arguments)
        ),
        feeds,
        1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "second", "cause"),
    [
        ("RoIAlign", np.float32([[0, 1, 1, 2, 2], [1e6, 1, 1, 2, 2]]), "RoI 1, .*batch index"),
        ("RoIAlign", np.float32([[0, np.nan, 1, 2, 2]]), "RoI 0, .*not finite"),
        ("RoIAlign", np.float32([[0, 3, 1, 2, 2]]), "RoI 0, .*inverted"),
        ("LabelCrossEntropy", np.int64([0, 10**9]), r"labels\[1\] is 1000000000"),
        ("ReduceFrontSum", np.int32([1] * 17 + [3]), r"lengths\[17\] is 3"),
        ("ReduceFrontSum", np.int32([1] * 17 + [-(2**27)]), r"lengths\[17\] is -"),  # times 18, it wraps
    ],
)
def test_a_bad_index_is_the_same_error_as_on_the_cpu(kind, second, cause):
    with pytest.raises(RuntimeError, match=cause):
        on_gpu(
            net(op(kind, "x i", "y", **{"aligned": 1} if kind == "RoIAlign" else {})),
            {"x": normal(2, 2, 3, 3), "i": second},
        )


def test_a_large_batch_is_convolved_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_UNFOLDED", 2 * 36 * 49)
    layers = op("Conv", "x w b", "c", pad=1), op("Sum", "c x", "s"), op("Relu", "s", "y")
    feeds = {"x": normal(5, 4, 7, 7), "w": normal(4, 4, 3, 3), "b": normal(4)}
    compare(net(*layers, op("ConvGradient", "x w y", "dw db dx", pad=1)), feeds)
    workspace = on_gpu(net(), feeds)
    workspace.run_net_once(net(*layers))  # fused, since only y is a result
    assert_close(workspace.fetch_blob("y"), np.maximum(run("Conv", *feeds.values(), pad=1) + feeds["x"], 0))


@pytest.mark.parametrize("kind", ["Relu", "Softmax", "ReduceBackMax", "ReduceBackSum", "MaxPool"])
def test_nan_and_infinity_pass_through(kind):
    x = normal(3, 1, 100)
    x[0, 0, 5], x[1, 0, 7] = np.nan, np.inf
    compare(net(op(kind, "x", "y", **{"kernel": 3} if kind == "MaxPool" else {})), {"x": x})
