import io
import json

import numpy as np
import pytest
from commands import MODEL, W, X
from helpers import ROOT, assert_close, net, op, run

from recaffe.proto import load_net, save_net
from recaffe.runtime.cli import main


def test_run_shows_and_saves_the_outputs(recaffe):
    shown = recaffe(f"run {MODEL} --input data=x.npy --fetch conv --output out.npz")
    assert "[y]\\x1b" in shown and "1x4x4x4" in shown
    assert_close(np.load("out.npz")["conv"], run("Conv", X, W))
    (summary,) = json.loads(recaffe(f"run {MODEL} --input x.npy --json")).values()
    assert summary["largest"][0][0] == run("Conv", X, W).argmax()


def test_bench_times_a_model_or_the_built_in_one(recaffe):
    report = json.loads(recaffe(f"bench {MODEL} --shape data=2,3,40,40 --runs 2 --json"))
    assert [layer["fused_into"] for layer in report["layers"]] == [None, 0, 0]
    shown = recaffe("bench --runs 2")
    assert all(word in shown for word in ("batch of 2", "empty batch", "RoIAlign", "on cpu", "0x128x7x7"))


def test_optimize_writes_a_pair_and_says_what_changed(recaffe):
    assert "SpatialBN" in recaffe(f"optimize {MODEL} --output on_gpu --set-device cuda:1")
    assert [each.type for each in load_net("on_gpu/predict_net.pb").op] == ["Conv", "Relu"]
    pair = "on_gpu/init_net.pb on_gpu/predict_net.pb"
    assert "--device cpu" in recaffe(f"run {pair} --input x.npy", 1)
    before, after = (
        json.loads(recaffe(f"run {model} --input x.npy --json --device cpu")) for model in (MODEL, pair)
    )
    np.testing.assert_allclose(*(next(iter(each.values()))["largest"] for each in (before, after)), 1e-5)
    assert "replace the model" in recaffe(f"optimize {pair} --output on_gpu", 1)


def test_cases_reports_in_text_and_json(recaffe):
    assert "cases pass" in recaffe(f"cases {ROOT}/cases/empty_batch.json")
    summary = json.loads(recaffe(f"cases {ROOT}/cases/roi_align.json --preset smoke --json"))["summary"]
    assert (summary["passed"], summary["failed"]) == (1, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"run {MODEL}", "blob 'data' has no value"),
        (f"run {MODEL} --input date=x.npy", "did you mean 'data'"),
        (f"run {MODEL} --input data=init.pb", "not a whole .npy or .npz file"),
        (f"run {MODEL} --input data=none.npy", "cannot read none.npy"),
        (f"run {MODEL} --input x.npy --input x.npy", "got 2 inputs"),
        (f"bench {MODEL} --shape data=1,6,6,3", "x has 6 channels"),
        ("run x.npy predict.pbtxt", "x.npy is a NumPy array"),
        (f"optimize {MODEL} --output out --passes fold", "no pass 'fold'"),
        ("cases init.pb", "not valid JSON"),
    ],
)
def test_a_mistake_gets_one_line(recaffe, line, cause):
    (message,) = recaffe(line, 1).splitlines()
    assert message.startswith("recaffe: error: ") and cause in message


def test_names_are_escaped_for_a_terminal_that_cannot_show_them(recaffe, monkeypatch):
    save_net(net(op("Relu", "w", "größe")), "predict.pbtxt")
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", screen)
    assert main(f"run {MODEL}".split()) == 0
    assert rb"gr\xf6\xdfe" in screen.buffer.getvalue()
