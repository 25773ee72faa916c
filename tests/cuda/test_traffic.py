"""The bytes that kernels move on the emulator, and their results at sizes that change the method."""

import numpy as np
import pytest
from helpers import ROOT, assert_close, net, normal, op, workspace_on
from samples import last

from recaffe.operators.backend.device import Address
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.spec import FLOAT32
from recaffe.runtime import Workspace

ORDERS = ["NCHW", "NHWC"]


@PerElement
def _gather(i, x, step, y):
    y[i] = x[i * step]


def gather(emulator, count, step):
    x, y = (Address(emulator.empty((size,), FLOAT32), 0, FLOAT32) for size in (8 * count, count))
    launch = emulator.pack_launch(_gather, -(-count // 256), 256, (np.int32(count), (x, np.int32(step), y)))
    with emulator.counting() as launches:
        emulator.submit([launch], ())
    return launches[0]


@pytest.mark.parametrize(("step", "values", "sectors"), [(1, 32, 4), (2, 32, 8), (8, 32, 32), (0, 1, 1)])
def test_the_counts_of_a_known_pattern(emulator, step, values, sectors):
    """`values` and `sectors` are for one warp's load. There are more warps than the recorder's log holds."""
    warps = 7001
    traffic = gather(emulator, 32 * warps, step)
    assert (traffic.read, traffic.written) == (4 * values * warps, 4 * 32 * warps)
    assert traffic.in_sectors == 32 * (sectors + 4) * warps


def test_a_negative_index_is_out_of_bounds(emulator):
    with pytest.raises(IndexError):
        gather(emulator, 2, -1)


@pytest.fixture
def count(emulator):
    def count(*operators, tolerance=3e-5, **feeds):
        """The launches of a net's first run, whose results must be the reference's."""
        on_gpu, plain = Workspace(device="cuda"), workspace_on("REFERENCE", **feeds)
        definition = net(*operators, outputs=operators[-1].output)
        for name, value in feeds.items():
            on_gpu.feed_blob(name, value)
        with emulator.counting() as launches:
            on_gpu.create_net(definition).run()
        plain.run_net_once(definition)
        for name in definition.external_output:
            assert_close(on_gpu.fetch_blob(name), plain.fetch_blob(name), tolerance, name)
        return launches

    return count


def assert_within(launches, least, moved, in_sectors):
    assert least <= sum(each.moved for each in launches) <= moved * least
    assert sum(each.in_sectors for each in launches) <= in_sectors * least


def norms(count, shape, order):
    """The launches of InstanceNorm and of its gradient, each with the least bytes possible."""
    x, dy = (
        (last if order == "NHWC" else np.asarray)(normal(*shape, seed=k) + np.float32(3)) for k in (0, 1)
    )
    feeds, vector = dict(x=x, dy=dy, scale=normal(shape[1]), bias=normal(shape[1], seed=1)), 4 * shape[1]
    forward = count(op("InstanceNorm", "x scale bias", "y", order=order), **feeds)
    backward = count(op("InstanceNormGradient", "x scale bias dy", "dx ds db", order=order), **feeds)
    return (forward, 2 * x.nbytes + 2 * vector), (backward, 3 * x.nbytes + 3 * vector)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "shape",
    [(9, 40, 7, 7), (3, 19, 13, 11), (2, 16, 32, 64), (1, 3, 201, 203), (1, 67, 41, 43), (1, 1, 600, 701)],
    ids=str,
)
def test_instance_norm_reads_a_plane_once_even_if_one_block_cannot_hold_it(count, shape, order):
    for launches, least in norms(count, shape, order):
        assert_within(launches, least, 1.1, 1.5)


@pytest.mark.parametrize("order", ORDERS)
def test_instance_norm_of_tiny_planes(count, order):
    for launches, least in norms(count, (50, 33, 2, 2), order):
        assert_within(launches, least, 1.5, 2)


@pytest.mark.parametrize(("order", "shape"), [("NCHW", (1, 2, 300, 301)), ("NHWC", (2, 16, 100, 111))])
def test_instance_norm_reads_twice_only_what_the_whole_gpu_cannot_hold(
    count, emulator, monkeypatch, order, shape
):
    """Six blocks hold over half of what is normalized together, and over a quarter with dy.

    Their summaries add up to 2%, and a warp that starts within a sector touches five in place of four.
    """
    monkeypatch.setattr(emulator, "resident_blocks", 6)
    for counted, moved in zip(norms(count, shape, order), ((2 + 1 / 2) / 2, (3 + 2 * 3 / 4) / 3)):
        assert_within(*counted, 1.02 * moved, 1.02 * moved * 5 / 4)


@pytest.mark.parametrize("order", ORDERS)
def test_instance_norm_adds_and_clamps_as_it_writes(count, order):
    x, v = normal(2, 40, 40, 40), normal(40)
    layers = op("InstanceNorm", "x v v", "a", order=order), op("Sum", "a z", "b"), op("Relu", "b", "y")
    assert_within(count(*layers, x=x, v=v, z=normal(*x.shape, seed=1)), 3 * x.nbytes, 1.05, 1.2)


@pytest.mark.parametrize("place", [0, 50_000, slice(None, None, 25_000), slice(300)])
def test_instance_norm_is_accurate_wherever_the_outliers_are(count, place):
    x = normal(100_000) + np.float32(1000)
    x[place] = -1e4
    count(
        op("InstanceNorm", "x v v", "y mean rstd"), x=x.reshape(1, 1, 200, 500), v=normal(1), tolerance=2e-6
    )


@pytest.mark.parametrize("kind", ["ReduceFrontSum", "ReduceBackMean"])
@pytest.mark.parametrize(
    "shape", [(2, 30_001), (30_001, 3), (9, 7001), (5001, 49), (257, 1025), (20_000, 12), (300_001,)], ids=str
)
def test_a_sum_reads_each_value_once_and_its_gradient_only_writes(count, kind, shape):
    x = normal(*shape) + np.float32(1)
    dy = normal(*(shape[1:] if "Front" in kind else shape[:-1]))
    for operator in (op(kind, "x", "y"), op(f"{kind}Gradient", "dy x", "dx")):
        assert_within(count(operator, x=x, dy=dy, tolerance=3e-7), x.nbytes + dy.nbytes, 1.1, 1.5)


@pytest.mark.parametrize("shape", [(600_000,), (50_000, 12), (5000, 130)], ids=str)
def test_a_sum_with_a_small_result_fills_the_gpu(count, shape):
    first, *later = count(op("ReduceFrontSum", "x", "y"), x=normal(*shape) + np.float32(1))
    assert first.blocks >= 2 * 132 and len(later) == 1  # an H100 has 132 multiprocessors


@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMin", "ReduceL2", "ReduceMean"])
@pytest.mark.parametrize("axes", [[0, 2, 3], [1, 3], [0, 2]], ids=str)
def test_axes_that_are_apart_are_reduced_with_no_transposition(count, kind, axes):
    x = normal(11, 13, 17, 19) + np.float32(1)
    assert_within(count(op(kind, "x", "y", axes=axes), x=x), x.nbytes, 1.2, 1.5)


@pytest.mark.parametrize("kind", ["ReduceFrontMean", "ReduceFrontMax"])
def test_lengths_hold_across_the_blocks_that_share_a_sum(count, kind):
    x, lengths = normal(9000, 5), np.int32([0, 1, 409, 8999, 9000])
    x[np.arange(9000)[:, None] >= lengths] = np.nan
    inputs = "y x y lengths" if "Max" in kind else "y x lengths"
    count(op(kind, "x lengths", "y"), x=x, lengths=lengths)
    count(op(kind, "x lengths", "y"), op(f"{kind}Gradient", inputs, "dx"), x=x, lengths=lengths)


def align(count, shape, order, box, **arguments):
    x = (last if order == "NHWC" else np.asarray)(normal(*shape) + np.float32(1))
    return count(op("RoIAlign", "x rois", "y", order=order, **arguments), x=x, rois=np.float32([box]))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("shape", "bins"), [((1, 8, 300, 301), 1), ((1, 70, 90, 91), 2), ((1, 16, 1, 9000), 1)]
)
@pytest.mark.parametrize("ratio", [0, 200])
def test_a_large_box_is_read_about_once_whatever_its_samples(count, order, shape, bins, ratio):
    box, ratios = [0, 0, 0, shape[3], shape[2]], dict(sampling_ratio_h=ratio, sampling_ratio_w=0)
    launches = align(count, shape, order, box, pooled_h=bins, pooled_w=bins, aligned=1, **ratios)
    assert_within(launches, 4 * np.prod(shape), 1.5, 2)
    assert max(each.blocks for each in launches) >= np.prod(shape) / 16384


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("side", "ratio"), [(20, 0), (20, 64), (250, 2)])
def test_roi_align_costs_what_its_box_reads_and_not_what_the_image_holds(count, order, side, ratio):
    """Each of the 7 rows of bins covers up to 5 rows of pixels, which are up to 28 long."""
    box, arguments = [0, 3.3, 4.4, 3 + side, 4 + side], dict(pooled_h=7, pooled_w=7, sampling_ratio=ratio)
    launches = align(count, (1, 32, 256, 256), order, box, **arguments)
    assert sum(each.moved for each in launches) <= 1.25 * 4 * 32 * 7 * 5 * 28


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("channels", "bins", "waste"), [(70, (7, 7), 2), (64, (40, 3), 2), (17, (2, 300), 4)]
)
def test_roi_align_and_its_gradient_coalesce(count, order, channels, bins, waste):
    """A sector's worth of neighbours may straddle two. The gradient of 17 channels reads only half of one."""
    x = (last if order == "NHWC" else np.asarray)(normal(2, channels, 30, 41))
    rois = np.float32([[1, 2, 3, 35, 20], [0, -9, 9, 60, 25]])
    arguments = dict(pooled_h=bins[0], pooled_w=bins[1])
    forward = op("RoIAlign", "x rois", "y", order=order, **arguments)
    backward = op("RoIAlignGradient", "x rois y", "dx", order=order, **arguments)
    for each in count(forward, backward, x=x, rois=rois):
        assert each.in_sectors <= waste * each.moved or each.moved < x.nbytes / 4, each


@pytest.mark.parametrize("name", ["norm_7x7_planes", "norm_2_mb", "norm_4_mb_plane", "sum_tall"])
def test_the_manual_has_the_benchmarks_counts(emulator, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_traffic

    row = gpu_traffic.row(name, gpu_traffic.jobs()[name], "NCHW")
    assert row in (ROOT / "docs/cuda.md").read_text()
    assert all(1 <= float(cell) <= 1.5 for cell in row.split("|")[4:-1])
