"""A small DLRM: embedding tables and a dense tower, whose dot products predict a click."""

import numpy as np
import pytest

from caffe2.python import core, workspace

ROWS, WIDTH, BATCH, IDS = 40, 8, 64, 128
TABLES = ["users", "items"]
LAYERS = {"bottom": (WIDTH, 4), "hidden": (16, WIDTH + 3), "top": (1, 16)}
# Every tenth of the first hundred, recorded from Caffe2 in PyTorch 1.10.2.
ORIGINAL_LOSSES = [0.12521, 0.11495, 0.11872, 0.12417, 0.10874, 0.10375, 0.10853, 0.07409, 0.02924, 0.01398]


def fully_connected(net, x, name):
    return net.FC([x, f"{name}_w", f"{name}_b"], name)


def build(engine):
    net = core.Net("dlrm")
    tower = net.Relu(fully_connected(net, "features", "bottom"), "tower")
    users = net.SparseLengthsSum(["users", "users_ids", "users_lengths"], "user")
    items = net.SparseLengthsMean(["items", "items_ids", "items_lengths"], "item")
    stack, _ = net.Concat([tower, users, items], ["stack", "stack_sizes"], axis=1, add_axis=1)
    dots = net.Flatten(net.BatchMatMul([stack, stack], "dots", trans_b=1), "flat")
    pairs = net.BatchGather([dots, "below_diagonal"], "pairs")
    joined, _ = net.Concat([tower, pairs], ["joined", "joined_sizes"], axis=1)
    hidden = net.Relu(fully_connected(net, joined, "hidden"), "active")
    click = net.Sigmoid(fully_connected(net, hidden, "top"), "click")
    loss = net.AveragedLoss(net.SquaredL2Distance([click, "labels"], "errors"), "loss")

    grads = net.AddGradientOperators([loss])
    for name in TABLES:
        net.ScatterWeightedSum([name, "one", grads[name].indices, grads[name].values, "table_rate"], name)
    for name in (f"{layer}_{part}" for layer in LAYERS for part in "wb"):
        net.WeightedSum([name, "one", grads[name], "rate"], name)
    for op in net.Proto().op:
        op.engine = engine
    return net


def feed_weights(rng):
    for name in TABLES:
        workspace.FeedBlob(name, np.float32(rng.normal(0, 0.3, (ROWS + 1, WIDTH))))
    for name, shape in LAYERS.items():
        workspace.FeedBlob(f"{name}_w", np.float32(rng.normal(0, 0.3, shape)))
        workspace.FeedBlob(f"{name}_b", np.zeros(shape[0], np.float32))
    for name, value in {"one": 1, "rate": -1, "table_rate": -10}.items():
        workspace.FeedBlob(name, np.float32([value]))
    workspace.FeedBlob("below_diagonal", np.int32([3, 6, 7]))


def feed_batch(rng):
    """Only the tables can tell a click: it is when the odd users outnumber the even ones."""
    workspace.FeedBlob("features", np.float32(rng.uniform(0, 1, (BATCH, 4))))
    for name in reversed(TABLES):
        ids, owners = rng.randint(0, ROWS, IDS), np.sort(rng.randint(0, BATCH, IDS))
        workspace.FeedBlob(f"{name}_ids", np.int64(ids))
        workspace.FeedBlob(f"{name}_lengths", np.int32(np.bincount(owners, minlength=BATCH)))
    workspace.FeedBlob("labels", np.float32(np.bincount(owners, ids % 2 - 0.5, BATCH) > 0)[:, None])


def train(net, rng, steps):
    for _ in range(steps):
        feed_batch(rng)
        workspace.RunNet(net)
        yield float(workspace.FetchBlob("loss"))


@pytest.mark.parametrize("engine", ["REFERENCE", "NUMBA"])
def test_it_trains_as_in_the_original_and_leaves_unused_rows_alone(engine):
    net, rng = build(engine), np.random.RandomState(0)
    feed_weights(rng)
    feed_batch(rng)
    before = workspace.FetchBlobs(TABLES)
    workspace.CreateNet(net)
    losses = list(train(net, rng, 200))
    np.testing.assert_allclose(losses[:100:10], ORIGINAL_LOSSES, atol=1e-4)
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 10
    for old, new in zip(before, workspace.FetchBlobs(TABLES)):
        assert (old != new).any(1).tolist() == [True] * ROWS + [False]
