"""Sparse updates change their tables in place, and nobody can tell."""

import tracemalloc

import numpy as np
import pytest
from helpers import ENGINES, net, normal, op, workspace_on

from recaffe.runtime import Workspace

STEP = net(
    op("Gather", "table rows", "seen"),
    op("Scale", "seen", "grad", scale=0.5),
    op("SparseAdagrad", "table moment rows grad lr", "table moment"),
    op("ScatterWeightedSum", "table half rows grad lr", "table"),
)


def training(engine="REFERENCE", height=4000):
    feeds = {"moment": np.ones((height, 8), "f4"), "lr": np.float32([-0.1]), "half": np.float32([0.5])}
    workspace = workspace_on(engine, table=normal(height, 8), rows=np.int32([1, 2]), **feeds)
    workspace.create_net(STEP)
    workspace.run_net("net", 3)
    return workspace


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_does_not_copy_its_tables(engine):
    workspace = training(engine, 500_000)
    tracemalloc.start()
    workspace.run_net("net", 300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000  # a table has 16 MB


def test_earlier_values_stay_what_they_were():
    workspace, rng = training(), np.random.RandomState(0)
    first, snapshot = workspace.fetch_blob("table"), Workspace(workspace, isolated=True)
    snapshot.create_blob("table")
    workspace.run_net_once(net(op("Scale", "table", "doubled", scale=2.0), op("Relu", "doubled", "y")))
    for _ in range(300):  # enough for the undo records to outgrow the table
        before, rows = workspace.fetch_blob("table"), rng.choice(4000, 5, replace=False)
        workspace.feed_blob("rows", rows)
        workspace.run_net("net")
        assert np.flatnonzero((workspace.fetch_blob("table") != before).any(1)).tolist() == sorted(rows)
    np.testing.assert_array_equal(workspace.fetch_blob("seen"), before[rows])
    np.testing.assert_array_equal(snapshot.fetch_blob("table"), first)
    np.testing.assert_array_equal(workspace.fetch_blob("doubled"), 2 * first)


def test_a_run_that_fails_after_an_update_changes_nothing():
    workspace = training()
    before = workspace.fetch_blob("table")
    workspace.feed_blob("bad", np.int32([4000]))
    with pytest.raises(RuntimeError, match=r"indices\[0\] is 4000"):
        workspace.run_net_once(net(*STEP.op, op("Gather", "table bad", "y")))
    np.testing.assert_array_equal(workspace.fetch_blob("table"), before)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_later_reader_of_the_old_table_sees_it(engine):
    workspace = training(engine)
    before = workspace.fetch_blob("table")
    workspace.run_net_once(net(op("Copy", "table", "old"), *STEP.op, op("Sub", "table old", "change")))
    np.testing.assert_array_equal(workspace.fetch_blob("change"), workspace.fetch_blob("table") - before)
    assert workspace.fetch_blob("change").any()


def test_another_workspace_leaves_a_tables_memory_alone():
    workspace = training()
    memory, child = workspace.blob("table").read().array, Workspace(workspace, isolated=True)
    before = memory.copy()
    child.create_net(STEP).run()
    assert (child.fetch_blob("table") != before).any()
    np.testing.assert_array_equal(memory, before)
