"""Work grows in step with a net. It is counted in lines of Python, which no clock's noise can move."""

import sys

import numpy as np
import pytest
from helpers import net, normal, op

from caffe2.python import core, workspace
from recaffe.runtime import Workspace


def lines_run(work):
    count, tracer = [0], sys.gettrace()

    def trace(frame, event, _):
        count[0] += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(tracer)
    return count[0]


def shared_weight(built, n, folder):
    for k in range(n):
        built.Tanh(built.FC([f"b{k}", "w", "v"], f"a{k}"), f"b{k + 1}")
    built.AddGradientOperators([built.AveragedLoss(f"b{n}", "loss")])


def many_partitions(built, n, folder):
    for k in range(n):
        built.Reshape(
            [built.Relu(f"b{k}", f"a{k}"), built.Negative("dims", f"d{k}")], [f"b{k + 1}", f"old{k}"]
        )


def many_segments(built, n, folder):
    for k in range(n):
        built.Summarize(built.Relu(f"b{k}", f"b{k + 1}"), f"s{k}")


def many_branches(built, n, folder):
    for k in range(n):
        built.If(["flag"], [], then_net=net(op("Relu", f"b{k}", f"b{k + 1}")))


def many_inputs_and_outputs(built, n, folder):
    parts = [built.Scale("b0", f"a{k}", scale=float(k)) for k in range(n)]
    pieces = built.Split(
        built.Concat(parts, ["whole", "sizes"], axis=0)[0], [f"p{k}" for k in range(n)], axis=0
    )
    built.AddGradientOperators([built.AveragedLoss(built.Sum(list(pieces), "total"), "loss")])


def saved_and_loaded(built, n, folder):
    names, database = (
        [f"a{k}" for k in range(n)],
        dict(db=str(folder / "db"), db_type="minidb", absolute_path=1),
    )
    built.Save([built.Relu("b0", name) for name in names], [], **database)
    built.Load([], names, **database)


@pytest.mark.parametrize(
    "build",
    [shared_weight, many_partitions, many_segments, many_branches, many_inputs_and_outputs, saved_and_loaded],
)
def test_ten_times_the_net_is_about_ten_times_the_work(build, tmp_path):
    def work(n):
        workspace.ResetWorkspace()
        feeds = {
            "b0": normal(4, 8),
            "w": normal(8, 8),
            "v": normal(8),
            "dims": np.int64([-4, -8]),
            "flag": np.array(True),
        }
        for name, value in feeds.items():
            workspace.FeedBlob(name, value)
        build(built := core.Net("net"), n, tmp_path)
        workspace.CreateNet(built)
        workspace.RunNet(built, 2)
        list(map(workspace.FetchBlob, workspace.Blobs()))

    work(8)
    assert lines_run(lambda: work(200)) < 11.5 * lines_run(lambda: work(20))


def test_a_run_does_nothing_for_each_weight_or_deferred_blob():
    def lines(depth):
        ws = Workspace()
        for k in range(depth):
            ws.feed_blob(f"w{k}", normal(4, 4))
        created = ws.create_net(net(*(op("FC", f"b{k} w{k}", f"b{k + 1}") for k in range(depth))))
        for _ in range(6):
            ws.feed_blob("b0", normal(2, 4))
            count = lines_run(created.run)
        return count

    assert lines(2) == lines(60) < 100
