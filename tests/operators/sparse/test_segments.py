"""Gathers, scatters and segments: known answers and bad indices."""

import tracemalloc

import numpy as np
import pytest
from helpers import ENGINES, assert_close, kernels, net, normal, op, run, workspace_on
from samples.segments import ragged

from recaffe.operators import OPERATORS
from recaffe.operators.cpu import set_thread_count

f4, i4 = np.float32, np.int32
X, LENGTHS = f4([[0, 1], [2, 3], [4, 5]]), i4([2, 0, 1])
CUBE = np.arange(24, dtype=f4).reshape(2, 3, 4)


# Recorded from Caffe2 in PyTorch 1.10.2.
@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("Gather", [X, i4([-1])], {}, f4([[4, 5]])),
        ("Gather", [X, i4([1])], {"axis": -1}, f4([[1], [3], [5]])),
        ("Gather", [X, np.array(1, i4)], {}, f4([2, 3])),
        ("Gather", [X[:0], i4([1, 2])], {}, X[:0]),
        ("Gather", [X, i4([1, 0, 1])], {"axis": 1, "match_outer": 1}, f4([1, 2, 5])),
        ("SparseToDense", [i4([2, 2, 0]), X], {}, f4([[4, 5], [0, 0], [2, 4]])),
        ("Unique", [i4([5, 1, 5, 3, 1])], {}, i4([1, 3, 5])),
        ("ScatterAssign", [X, i4([[1, 1]]), X[1:] + 5], {}, f4([[0, 1], [9, 10], [4, 5]])),
        (
            "ScatterWeightedSum",
            [X, f4([2]), i4([1, 1]), X[1:] + 5, f4([1])],
            {},
            f4([[0, 1], [24, 30], [4, 5]]),
        ),
        ("LengthsToRanges", [LENGTHS], {}, i4([[0, 2], [2, 0], [2, 1]])),
        ("LengthsToSegmentIds", [LENGTHS], {}, i4([0, 0, 2])),
        ("LengthsRangeFill", [LENGTHS], {}, i4([0, 1, 0])),
        ("LengthsToShape", [i4([2, 2])], {}, i4([2, 2])),
        ("LengthsToOffsets", [LENGTHS], {"include_last_offset": 1}, i4([0, 2, 2, 3])),
        ("LengthsToWeights", [LENGTHS], {}, f4([0.70710677, 0.70710677, 1])),
        ("SegmentIdsToLengths", [i4([0, 0, 2]), np.zeros(5)], {}, i4([2, 0, 1, 0, 0])),
        (
            "SegmentIdsToRanges",
            [i4([0, 0, 2]), np.zeros(5)],
            {},
            i4([[0, 2], [2, 0], [2, 1], [0, 0], [0, 0]]),
        ),
        ("LengthsTile", [X, LENGTHS], {}, f4([[0, 1], [0, 1], [4, 5]])),
        ("LengthsGather", [X, LENGTHS, i4([2, 0])], {}, f4([[4, 5], [0, 1], [2, 3]])),
        ("LengthsPad", [X[:, 0], LENGTHS], {"target_length": 2, "padding_value": 7}, f4([0, 2, 7, 7, 4, 7])),
        ("LengthsMax", [-X, LENGTHS], {}, f4([[0, -1], [0, 0], [-4, -5]])),
        ("LengthsMean", [X, LENGTHS], {}, f4([[1, 2], [0, 0], [4, 5]])),
        ("SparseLengthsSum", [X.astype("f2"), i4([0, 1, 2]), LENGTHS], {}, f4([[2, 4], [0, 0], [4, 5]])),
        (
            "UnsortedSegmentMean",
            [X, i4([0, 2, 2])],
            {"num_segments": 4},
            f4([[0, 1], [0, 0], [3, 4], [0, 0]]),
        ),
        (
            "FloatToFused8BitRowwiseQuantized",
            [f4([[1, 2, 4, -3, 0.3], [5] * 5])],
            {},
            np.uint8([[146, 182, 255, 0, 120, 225, 224, 224, 60, 0, 0, 64, 192], [0] * 11 + [160, 64]]),
        ),
        ("ArgMax", [X], {}, np.int64([[1], [1], [1]])),
        ("ArgMin", [X], {"axis": 0, "keepdims": 0}, np.int64([0, 0])),
        ("LpNorm", [X], {}, f4([55])),
        ("LpNorm", [X], {"p": 1, "average": 1}, f4([2.5])),
        ("SumElements", [X], {"average": 1}, f4(2.5)),
        ("SumSqrElements", [X], {}, f4(55)),
        ("SumElementsInt", [i4(X)], {}, i4(15)),
        ("RowwiseMax", [X[None]], {}, f4([[1, 3, 5]])),
        ("ColwiseMax", [X[None]], {}, f4([[4, 5]])),
        ("SumReduceLike", [CUBE, f4([0])], {}, f4([276])),
        ("SumReduceLike", [CUBE, X[:, 0]], {"axis_str": "C"}, f4([60, 92, 124])),
    ],
)
def test_known_answers(kind, inputs, arguments, expected):
    y = run(kind, *inputs, **arguments)
    assert y.dtype == expected.dtype
    assert_close(y, expected, 1e-7)


def test_second_outputs():
    assert run("Unique", i4([5, 1, 5, 3, 1]), outputs=2)[1].tolist() == [2, 0, 2, 1, 0]
    inputs = f4([1, 2]), f4([[1, 2]]), i4([2]), f4([[1, 2], [4, 8]]), i4([1, 0])
    assert run("SparseLengthsWeightedSumWithMainInputGradient", *inputs, outputs=2)[1].tolist() == [20, 5]
    mean, variance = run("Moments", X + 10_000, outputs=2, axes=[0], keepdims=0)
    assert mean.tolist() == [10_002, 10_003] and variance.tolist() == [f4(8 / 3)] * 2


def test_segments_of_exponentials_do_not_overflow():
    x, ids = f4([1000, 1000, -1000]), i4([0, 0, 1])
    assert_close(run("SortedSegmentRangeLogSumExp", x, ids), [1000 + np.log(2), -1000], 1e-7)
    assert_close(run("SortedSegmentRangeLogMeanExp", x, ids), [1000, -1000], 1e-7)


def test_weights_by_position():
    y = run("SparseLengthsPositionalWeightedSum", X, f4([1, 10]), i4([2, 1, 1]), LENGTHS)
    assert y.tolist() == [[24, 35], [0, 0], [2, 3]]


def test_a_compressed_table_is_within_half_a_level():
    table = normal(7, 30)
    packed, level = run("FloatToFused8BitRowwiseQuantized", table), np.ptp(table, 1, keepdims=True) / 255
    restored = run("Fused8BitRowwiseQuantizedToFloat", packed)
    assert (abs(restored - table) <= 0.501 * level).all()
    np.testing.assert_array_equal(run("GatherFused8BitRowwise", packed, i4([6, 0])), restored[[6, 0]])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "inputs", "cause"),
    [
        ("Gather", [X, i4([0, -4])], r"indices\[1\] is -4, outside \[-3, 3\)"),
        ("BatchGather", [X, i4([0, -1])], r"indices\[1\] is -1, outside \[0, 2\)"),
        ("SparseToDense", [i4([0, 1, 3]), X, X], r"indices\[2\] is 3"),
        ("ScatterAssign", [X, i4([3]), X[:1]], r"indices\[0\] is 3"),
        ("SparseLengthsSum", [X, i4([0, 3, 1]), LENGTHS], r"indices\[1\] is 3, outside \[0, 3\)"),
        ("SparseLengthsSum", [X, i4([0, 1, -1]), LENGTHS], r"indices\[2\] is -1"),
        ("SparseLengthsMean", [X, np.int64([0, 1, 2**62]), LENGTHS], rf"indices\[2\] is {2**62}"),
        (
            "SparseLengthsSum",
            [X, i4([0, 1, 2]), i4([2, 2, 0])],
            r"to 3, but lengths\[1\] is 2 and brings them to 4",
        ),
        (
            "SparseLengthsSum",
            [X, i4([0, 1, 2]), i4([1, 1])],
            r"to 3, but lengths\[1\] is 1 and brings them to 2",
        ),
        ("SparseLengthsSum", [X, i4([0, 1, 2]), i4([-1, 4])], r"lengths\[0\] is -1"),
        ("SparseLengthsSum", [X, i4([0]), i4([])], "no segments"),
        ("SparseLengthsWeightedSum", [X, f4([1]), i4([0, 1, 2]), LENGTHS], "indices has 3, weights has 1"),
        ("SortedSegmentSum", [X, i4([0, 2, 1])], r"segment_ids\[2\] is 1, after 2"),
        ("UnsortedSegmentSum", [X, i4([0, -2, 1])], r"segment_ids\[1\] is -2"),
        ("LengthsGather", [X, LENGTHS, i4([3])], r"indices\[0\] is 3"),
        ("LengthsToShape", [LENGTHS], r"lengths\[1\] is 0, but lengths\[0\] is 2"),
        ("LengthsRangeFill", [i4([2**30] * 4)], "more than int32 can count"),
    ],
)
def test_bad_data_is_named_with_its_position(engine, kind, inputs, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, engine=engine)


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("ScatterAssign", [], []), ("ScatterWeightedSum", [f4([0])], [f4([1])])]
)
def test_an_update_edits_in_place_or_not_at_all(kind, before, after):
    table, rows = X.copy(), f4([[7, 7], [8, 8]])
    with pytest.raises(RuntimeError, match=r"indices\[1\] is 3"):
        OPERATORS[kind]().update(table, *before, i4([0, 3]), rows, *after)
    (copy,) = OPERATORS[kind]()(table, *before, i4([2, 0]), rows, *after)
    np.testing.assert_array_equal(table, X)
    OPERATORS[kind]().update(table, *before, i4([2, 0]), rows, *after)
    assert table.tolist() == copy.tolist() == [[8, 8], [2, 3], [7, 7]]


@pytest.fixture(params=[1, 3])
def threads(request):
    set_thread_count(request.param)
    yield
    set_thread_count(None)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_look_up_does_not_copy_the_table(engine):
    table, (indices, lengths) = np.ones((1_000_000, 8), f4), ragged(1_000_000, "i8")
    workspace = workspace_on(
        engine, table=table, indices=indices, lengths=lengths, w=normal(2, 8), b=normal(2)
    )
    layers = op("SparseLengthsSum", "table indices lengths", "rows"), op("FC", "rows w b", "y")
    workspace.run_net_once(net(*layers))  # compiling takes memory too
    tracemalloc.start()
    try:
        workspace.create_net(net(*layers)).run()
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 8
    finally:
        tracemalloc.stop()
    assert kernels(workspace)[0].startswith(engine)
    np.testing.assert_array_equal(workspace.fetch_blob("rows")[:, 0], lengths)


@pytest.mark.parametrize(
    ("kind", "weights", "recorded"),
    [
        ("Sum", [], [[4, 5, 11], [0, 0, 0], [2, -1, 0.5058824]]),
        ("Mean", [], [[2, 2.5, 5.5], [0, 0, 0], [2, -1, 0.5058824]]),
        ("WeightedSum", [f4([2, 0.5, -1])], [[2, 4, 10], [0, 0, 0], [-2, 1, -0.5058824]]),
    ],
)
def test_segments_of_an_8_bit_table(kind, weights, recorded):
    table = run("FloatToFused8BitRowwiseQuantized", f4([[0, 1, 3], [2, -1, 0.5], [4, 4, 8]]))
    name = f"SparseLengths{kind}Fused8BitRowwise"
    assert_close(run(name, table, *weights, i4([0, 2, 1]), LENGTHS), f4(recorded))
    with pytest.raises(RuntimeError, match=r"indices\[1\] is 3"):
        run(name, table, *weights, i4([0, 3, 1]), LENGTHS)
    with pytest.raises(RuntimeError, match=r"lengths\[1\] is 2"):
        run(name, table, *weights, i4([0, 2, 1]), i4([2, 2]))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("kind", "inputs"), [("Gather", "x i"), ("SparseLengthsSum", "x i n")])
def test_a_float16_table_is_not_converted_whole(kind, inputs, engine):
    table = np.ones((100_000, 32), np.float16)
    workspace = workspace_on(engine, x=table, i=i4([7, 0, 7]), n=i4([1, 1, 1]))
    workspace.create_net(net(op(kind, inputs, "y")))
    workspace.run_net("net")
    tracemalloc.start()
    workspace.run_net("net")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 10 and (workspace.fetch_blob("y") == np.ones((3, 32))).all()
