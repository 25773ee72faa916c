import json
import re

import numpy as np
import pytest
from helpers import net, normal, op, workspace_on

from recaffe.operators.cpu.jit import target


@pytest.fixture
def workspace():
    vector = np.ones(16, "f4")
    made = workspace_on(
        "NUMBA", x=normal(2, 8, 10, 10), w=normal(16, 8, 1, 1), a=vector, b=vector, c=vector, d=vector
    )
    layers = (
        op("Conv", "x w", "conv"),
        op("SpatialBN", "conv a b c d", "conv", is_test=1),
        op("Relu", "conv", "relu"),
    )
    made.create_net(net(*layers, op("MaxPool", "relu", "y", kernel=2, stride=2)))
    return made


def test_benchmark_net_prints_and_returns_what_caffe2_did(workspace, capsys):
    times, printed = workspace.benchmark_net("net", 1, 3, True), capsys.readouterr().out
    assert [ms > 0 for ms in times] == [True, True, False, False, True]
    whole = re.search(
        r"^Main run finished\. Milliseconds per iter: (\S+)\. Iters per second: (\S+)$", printed, re.M
    )
    assert float(whole[1]) == pytest.approx(times[0], 1e-4) == pytest.approx(1e3 / float(whole[2]), 1e-4)
    listed = re.findall(r"^Operator #(\d) \((\w+), (\w+)\) \S+ ms/iter", printed, re.M)
    assert listed == [
        ("0", "conv", "Conv"),
        ("1", "conv", "SpatialBN"),
        ("2", "relu", "Relu"),
        ("3", "y", "MaxPool"),
    ]
    assert printed.count(" per operator type:") == printed.count(" in Total") == 5
    assert "Fused into #0 Conv: #1 SpatialBN, #2 Relu" in printed
    assert workspace.benchmark_net("net", 0, 1, False)[1:] == [0.0] * 4


def test_the_report_describes_each_layer(workspace):
    report = workspace.benchmark("net", 1, 5)
    conv = report.layers[0]
    assert (conv.kernel, conv.output_shapes, conv.input_shapes[0]) == (
        "NUMBA direct",
        [(2, 16, 10, 10)],
        (2, 8, 10, 10),
    )
    assert (conv.flops, conv.bytes_written, conv.parameter_bytes) == (
        (2 * 8 + 1) * 3200,
        4 * 3200,
        4 * (16 * 8 + 16),
    )
    assert conv.gflops == pytest.approx(conv.flops / conv.ms.median / 1e6)
    assert sum(layer.share for layer in report.layers) == pytest.approx(1)
    assert report.by_type()["Conv"] == conv.ms.median
    assert json.loads(json.dumps(report.to_json()))["device"] == "cpu"


def test_the_report_has_the_tail_of_the_times_and_the_shape_of_the_data(workspace, monkeypatch):
    seconds = iter(np.random.RandomState(0).permutation(101) / 1e3)
    monkeypatch.setattr("recaffe.runtime.benchmark._timed", lambda run: float(next(seconds)))
    report = workspace.benchmark("net", 0, 101, per_layer=False)
    assert (report.ms.median, report.p95_ms, report.p99_ms) == pytest.approx((50, 95, 99))
    assert report.input_shapes == {"x": (2, 8, 10, 10)}


def test_an_empty_batch_can_be_timed(workspace):
    workspace.feed_blob("x", normal(0, 8, 10, 10))
    report = workspace.benchmark("net", 1, 2)
    assert report.layers[-1].output_shapes == [(0, 16, 5, 5)] and report.layers[0].gflops == 0


@pytest.mark.parametrize(("warmup", "per_layer", "runs"), [(0, False, 3), (2, False, 5), (2, True, 8)])
def test_the_net_runs_as_often_as_it_did_in_caffe2(warmup, per_layer, runs):
    workspace = workspace_on("NUMBA", count=np.float32([0]))
    workspace.create_net(net(op("Scale", "count", "count", bias=1.0)))
    workspace.benchmark("net", warmup, 3, per_layer)
    assert workspace.fetch_blob("count").item() == runs


def test_a_batch_that_goes_a_part_at_a_time_is_reported_whole(workspace, monkeypatch):
    workspace.feed_blob("x", normal(5, 8, 10, 10))
    whole = workspace.benchmark("net", 0, 1, per_layer=False).layers
    monkeypatch.setattr(target, "SHARED_CACHE_BYTES", 40_000)
    workspace.feed_blob("w", normal(16, 8, 1, 1))  # which has it compiled again
    steps = []
    workspace.net("net").run(lambda step, seconds: steps.append(step))
    assert sum(step.work.origin.type == "Conv" and not step.work.is_helper for step in steps) == 5
    assert workspace.benchmark("net", 0, 1, per_layer=False).layers == whole
