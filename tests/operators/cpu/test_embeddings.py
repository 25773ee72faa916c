"""Sums of rows that are looked up."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import assert_close, kernels, net, normal, op, run, workspace_on
from kernel_checks import agree, kernels_only, tuned
from samples.rowwise_quantized import table
from samples.segments import ragged


@pytest.mark.parametrize(
    ("kind", "row", "dtype"),
    [("Sum", (64,), "i8"), ("Sum", (), "i4"), ("Mean", (3, 7), "i4"), ("WeightedSum", (131,), "i8")],
)
def test_the_look_up_agrees(threads, kind, row, dtype):
    rows, (indices, lengths) = normal(1000, *row), ragged(1000, dtype)
    rows[indices[50]] = np.nan
    inputs = [rows, *[normal(indices.size)] * (kind == "WeightedSum"), indices, lengths]
    agree(f"SparseLengths{kind}", *inputs)


@pytest.mark.parametrize(("name", "value"), [("indices", 1000), ("lengths", -(10**9)), ("lengths", 10**9)])
@pytest.mark.parametrize("position", [0, 150, 299])
def test_any_task_can_decline_and_the_next_run_is_right(threads, name, value, position):
    feeds = dict(zip(("indices", "lengths"), ragged(1000, "i4"))) | {"table": normal(1000, 64)}
    workspace, spoiled = workspace_on("NUMBA", **feeds), feeds[name].copy()
    created = workspace.create_net(net(op("SparseLengthsSum", "table indices lengths", "y")))
    spoiled[position] = value
    workspace.feed_blob(name, spoiled)
    with pytest.raises(RuntimeError, match=rf"{name}\[{position}\] is {value}"):
        created.run()
    workspace.feed_blob(name, feeds[name])
    with kernels_only():
        created.run()
    expected = run("SparseLengthsSum", feeds["table"], feeds["indices"], feeds["lengths"])
    assert_close(workspace.fetch_blob("y"), expected)


@pytest.mark.parametrize("kind", ["SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum"])
def test_a_kernel_serves_lists_whose_lengths_never_repeat(kind):
    names = ["table", *["weights"] * ("Weighted" in kind), "indices", "lengths"]
    workspace = workspace_on("NUMBA")
    for count in range(20):
        feeds = {
            "table": normal(50, 70),
            "weights": normal(count + 3),
            "indices": np.arange(count + 3),
            "lengths": np.int32([count, 0, 2, 1]),
        }
        for name in names:
            workspace.feed_blob(name, feeds[name])
        if not count:
            workspace.create_net(net(op(kind, names, "y")))
        with kernels_only():
            workspace.run_net("net")
        assert_close(workspace.fetch_blob("y"), run(kind, *map(feeds.get, names)))
    assert kernels(workspace) == ["NUMBA prefetched rows"]


@pytest.mark.parametrize(("bits", "kind"), [(8, "WeightedSum"), (4, "Mean"), (2, "Sum")])
@pytest.mark.parametrize("size", [3, 16, 20, 40, 70, 100, 150, 300])
def test_quantized_rows_of_any_size_agree(bits, kind, size, monkeypatch):
    check_bounds(monkeypatch)
    indices, lengths = ragged(50, "i8" if size % 20 else "i4")
    weights = [normal(indices.size)] * (kind == "WeightedSum")
    agree(f"SparseLengths{kind}Fused{bits}BitRowwise", table(50, size, bits), *weights, indices, lengths)


def test_every_float16_scale_is_read_as_it_is():
    rows = np.zeros((2**16, 5), np.uint8)
    rows[:, 0], rows[:, 1:3] = 0x11, np.arange(2**16, dtype="u2").view("u1").reshape(-1, 2)
    sums = tuned("SparseLengthsSumFused4BitRowwise", rows, np.arange(2**16), np.ones(2**16, "i4"))
    np.testing.assert_array_equal(sums[:, 0], np.arange(2**16, dtype="u2").view("f2"))


@pytest.mark.parametrize("index", [-1, 50, 2**32])
def test_a_quantized_sum_refuses_an_index_outside_its_table(threads, index):
    (indices, lengths), scales = ragged(50, "i8"), normal(50, 2)
    agree("SparseLengthsMean8BitsRowwise", table(50, 64), indices, lengths, scales)
    indices[-9] = index
    with pytest.raises(RuntimeError, match=rf"indices\[{indices.size - 9}\] is {index}"):
        run("SparseLengthsMean8BitsRowwise", table(50, 64), indices, lengths, scales, engine="NUMBA")
