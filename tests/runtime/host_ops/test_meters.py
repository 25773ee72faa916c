"""Operators that remember earlier runs, draw at random, or look at the clock."""

import time

import numpy as np
import pytest
from helpers import ENGINES, net, op, run, workspace_on


@pytest.mark.parametrize("engine", ENGINES)
def test_accumulate_starts_from_what_its_output_holds(engine):
    workspace = workspace_on(engine, x=np.float32([1, 2]))
    adding = workspace.create_net(net(op("Accumulate", "x", "y", gamma=0.5)))
    for expected in ([1, 2], [1.5, 3], [1.75, 3.5]):
        adding.run()
        assert workspace.fetch_blob("y").tolist() == expected
    workspace.run_net_once(net(op("Scale", "x", "y", scale=3.0), op("Accumulate", "x", "y")))
    assert workspace.fetch_blob("y").tolist() == [4, 8]
    workspace.feed_blob("x", np.float32([7]))
    adding.run()
    assert workspace.fetch_blob("y").tolist() == [7]


def test_the_meters_build_up_run_after_run():
    workspace = workspace_on("NUMBA")
    meters = (
        op("APMeter", "p t", "ap", buffer_size=3),
        op("AccumulateHistogram", "p", "now all", num_buckets=2),
    )
    created = workspace.create_net(net(*meters))
    for scores, labels, precision, totals in (
        ([], [], 0, [0, 0, 0, 0]),
        ([0.1, 0.9], [1, 0], 1 / 2, [0, 1, 1, 0]),
        ([0.5, 0.7], [1, 0], 1 / 3, [0, 1, 3, 0]),
        ([0.3, 0.3, 0.2, 0.8, 0.6], [0, 1, 1, 0, 1], 7 / 12, [0, 4, 5, 0]),
    ):
        workspace.feed_blob("p", np.float32(scores)[:, None])
        workspace.feed_blob("t", np.int32(labels)[:, None])
        created.run()
        assert workspace.fetch_blob("ap") == np.float32(precision)
        assert workspace.fetch_blob("all").tolist() == totals and workspace.fetch_blob("now").sum() == len(
            scores
        )


def test_a_histogram_has_buckets_for_what_is_outside():
    x = np.float32([-1, 0, 0.4, 0.5, 1, 2, np.nan])
    assert run("AccumulateHistogram", x, outputs=2, num_buckets=2)[0].tolist() == [1, 2, 1, 3]


def drawn(kind, *inputs, outputs=1, **arguments):
    feeds, names = {f"x{k}": x for k, x in enumerate(inputs)}, [f"y{k}" for k in range(outputs)]
    workspace, definition = workspace_on("NUMBA", **feeds), op(kind, list(feeds), names, **arguments)
    definition.device_option.random_seed = 1
    workspace.run_operator_once(definition)
    return [workspace.fetch_blob(name) for name in names]


# Four standard deviations of a share of this many draws are at most 0.02.
DRAWS = 10_000


def test_whole_segments_or_single_ids_are_dropped_at_the_ratio():
    lengths = np.resize(np.int32([2, 0, 3, 1]), DRAWS)
    ids, given = np.arange(lengths.sum()), {"outputs": 2, "ratio": 0.3, "replacement_value": -1}
    new_ids, new_lengths = drawn("SparseDropoutWithReplacement", ids, lengths, **given)
    old, new = (np.split(x, n.cumsum()[:-1]) for x, n in ((ids, lengths), (new_ids, new_lengths)))
    assert all(after.tolist() in ([-1], before.tolist()) for before, after in zip(old, new, strict=True))
    assert abs((new_ids == -1).sum() / DRAWS - 0.3) < 0.02
    new_ids, _ = drawn("SparseItemwiseDropoutWithReplacement", ids, lengths, **given)
    assert ((new_ids == ids) | (new_ids == -1)).all() and abs((new_ids == -1).mean() - 0.3) < 0.02
    with pytest.raises(RuntimeError, match="lengths should add up"):
        drawn("SparseDropoutWithReplacement", ids[1:], lengths, **given)


def test_samples_follow_their_weights():
    weights = np.float32([0, 1, 0, 3, 4, 0])
    indices, chosen = drawn("WeightedSample", *[np.tile(weights, (DRAWS, 1))] * 2, outputs=2)
    np.testing.assert_array_equal(chosen, weights[indices])
    for found in (indices, *drawn("WeightedMultiSampling", weights.cumsum(), num_samples=DRAWS)):
        shares = np.bincount(found.ravel(), minlength=6) / DRAWS
        assert np.abs(shares - weights / 8).max() < 0.02 and not shares[weights == 0].any()


def test_the_clock_is_read_on_every_run_and_a_failure_undoes_it():
    workspace = workspace_on("NUMBA")
    created = workspace.create_net(net(op("WallClockTime", [], "now")))
    for _ in range(2):
        before = time.time_ns()
        created.run()
        assert before <= (now := workspace.fetch_blob("now")) <= time.time_ns()
    with pytest.raises(RuntimeError, match="#1 Fail"):
        workspace.run_net_once(net(op("WallClockTime", [], "now"), op("Fail", [], [])))
    assert workspace.fetch_blob("now") == now
