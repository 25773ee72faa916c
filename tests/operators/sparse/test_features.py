"""What the recorded cases cannot show: refusals, sizes, and where recaffe differs from Caffe2."""

import numpy as np
import pytest
from helpers import assert_close, net, normal, op, run, workspace_on

from recaffe.operators.nn import ranking_losses

f4, i4 = np.float32, np.int32


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "cause"),
    [
        (
            "BatchSparseToDense",
            [i4([2]), i4([0, 3]), f4([1, 2])],
            {"dense_last_dim": 3},
            r"indices\[1\] is 3",
        ),
        ("BatchDenseToSparse", [i4([3]), i4([0, 1]), f4([[1, 2]])], {}, "lengths should add up to 2"),
        ("BatchBucketize", [f4([[1]]), i4([1]), f4([0]), i4([1])], {}, r"columns\[0\] is 1"),
        ("GatherRanges", [f4([1, 2]), i4([[[1, 2]]])], {"outputs": 2}, r"ends\[0\] is 3"),
        (
            "GatherRangesToDense",
            [f4([1, 2]), i4([[[0, 1]], [[0, 2]]])],
            {"lengths": [2], "min_observation": 1},
            "1 of feature 0's 2 ranges are of another length",
        ),
        (
            "SparseToDenseMask",
            [i4([-1, -1, -1]), f4([1, 2, 3]), np.zeros((), f4), i4([2, 1])],
            {"mask": [1], "max_skipped_indices": 2},
            "2 rows have a negative index",
        ),
        ("GatherByKey", [i4([0, 2]), f4([1]), f4([2])], {}, "shard 0 has 1 rows for 2 keys"),
        ("KeySplit", [i4([2])], {"outputs": 2, "categorical_limit": 2}, r"keys\[0\] is 2"),
        ("FlexibleTopK", [f4([[1, 2]]), i4([3])], {"outputs": 2}, r"k\[0\] is 3"),
        ("Scatter", [f4([[1, 2]]), i4([[-1]]), f4([[3]])], {}, r"indices\[0\] is -1"),
        ("SparseNormalize", [f4([[1, 2]]), i4([1])], {}, r"indices\[0\] is 1"),
        ("Percentile", [f4([[1]]), f4([[2, 0], [1, 1]]), i4([2])], {}, "rising order"),
        ("Histogram", [f4([1])], {"bin_edges": [1.0, 1.0]}, "strictly increasing"),
        ("FloatToFused4BitRowwiseQuantized", [f4([[1, 2, 3]])], {}, "3 values of 4 bits"),
    ],
)
def test_a_bad_index_or_length_is_named(kind, inputs, arguments, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, **arguments)


@pytest.mark.parametrize(("kind", "outputs"), [("PairWiseLoss", 1), ("LambdaRankNdcg", 2)])
def test_a_long_session_is_the_same_in_blocks(kind, outputs, monkeypatch):
    inputs = normal(50), np.round(normal(50, seed=1)), i4([43, 7])
    whole = run(kind, *inputs, outputs=outputs)
    monkeypatch.setattr(ranking_losses, "_PAIRS_AT_ONCE", 200)
    assert_close(np.hstack(run(kind, *inputs, outputs=outputs)), np.hstack(whole))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_constraint_changes_its_table_in_place(dtype):
    workspace = workspace_on("NUMBA", table=np.full((10_000, 4), 2, dtype), rows=i4([5]))
    created, addresses = workspace.create_net(net(op("SparseNormalize", "table rows", "table"))), set()
    for _ in range(3):
        created.run()
        addresses.add(workspace.blob("table").read().address)
    assert len(addresses) == 1
    assert workspace.fetch_blob("table")[4:6].tolist() == [[2] * 4, [0.5] * 4]


def test_space_to_batch_obeys_each_sides_padding():
    x = normal(1, 1, 3, 3)
    y = run("SpaceToBatch", x, pad_b=1, pad_l=1)
    np.testing.assert_array_equal(y, run("SpaceToBatch", np.pad(x, [(0, 0), (0, 0), (0, 1), (1, 0)])))
    np.testing.assert_array_equal(run("BatchToSpace", y, pad_b=1, pad_l=1), x)


def test_the_sparse_maximum_is_that_of_the_gathered_rows():
    y = run("SparseLengthsMax", f4([[1, 5], [3, 2], [9, 9]]), i4([1, 0, 1]), i4([2, 0, 1]))
    assert y.tolist() == [[3, 5], [0, 0], [3, 2]]
