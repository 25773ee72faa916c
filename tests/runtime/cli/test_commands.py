import io
import json
from pathlib import Path

import numpy as np
import pytest
from commands import MODEL, W, X
from helpers import ROOT, assert_close, net, op, run

from recaffe.proto import load_net, save_net
from recaffe.runtime import Predictor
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
    assert "replace the model" in recaffe(f"optimize {pair} --output on_gpu --force", 1)
    assert "SpatialBN" in recaffe(f"optimize {MODEL} --output fixed --shape 1,3,6,6")


def test_cases_reports_in_text_and_json(recaffe):
    assert "cases pass" in recaffe(f"cases {ROOT}/cases/empty_batch.json")
    summary = json.loads(recaffe(f"cases {ROOT}/cases/roi_align.json --preset smoke --json"))["summary"]
    assert (summary["passed"], summary["failed"]) == (1, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"run {MODEL}", "blob 'data' has no value; give it one, as in --input data=FILE"),
        (f"bench {MODEL}", "as in --shape data="),
        (f"run {MODEL} x.npy --fetch cnov", "did you mean 'conv'"),
        (f"inspect {MODEL} --shape 1,3,6,6 --shape 1,3,6,6", "got 2 inputs"),
        (f"bench {MODEL} --input x.npy --csv nowhere/t.csv", "there is no folder nowhere"),
        (f"cases {ROOT}/cases/empty_batch.json --preset stress", "found no stress cases"),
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


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("run {} --input x.npy --output y.json", "should end in .npz"),
        ("run {} --input x.npy --mean nan", "expected something like 104"),
        ("bench {} --input x.npy --csv t --trace ./t", "a file of its own"),
    ],
)
def test_a_wrong_command_line_exits_with_2(recaffe, capsys, options, cause):
    with pytest.raises(SystemExit, match="2"):
        recaffe(options.format(MODEL))
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ("run {} --input x.npy --output out/y.npz", "out/y.npz"),
        ("bench {} --input x.npy --runs 1 --csv out/t.csv", "out/t.csv"),
        ("draw {} --output out/net.dot", "out/net.dot"),
        ("export {} --input x.npy --output out/model.onnx", "out/model.onnx"),
        ("optimize {} --output out", "out/predict_net.pb"),
    ],
)
def test_a_file_that_exists_is_replaced_only_by_force(recaffe, options, target):
    Path("out").mkdir()
    Path(target).write_bytes(b"precious")
    assert "--force" in recaffe(options.format(MODEL), 1)
    assert [path.read_bytes() for path in Path("out").iterdir()] == [b"precious"]
    recaffe(f"{options.format(MODEL)} --force")
    assert Path(target).read_bytes() != b"precious"


def test_not_even_force_replaces_an_input(recaffe):
    np.savez("x.npz", data=X)
    Path("link.npz").symlink_to("x.npz")
    assert "or an input" in recaffe(f"run {MODEL} --input x.npz --output link.npz --force", 1)
    assert_close(np.load("x.npz")["data"], X, 0)


def test_every_command_takes_an_onnx_file(recaffe):
    recaffe(f"export {MODEL} --shape 1,3,6,6 --output model.onnx")
    (want,) = Predictor(*MODEL.split()).run(X)
    recaffe("export model.onnx --output again.onnx")
    recaffe("optimize model.onnx --output pair")
    for model in ("model.onnx", "again.onnx", "pair/init_net.pb pair/predict_net.pb"):
        recaffe(f"run {model} --input x.npy --output y.npz --force")
        assert_close(*np.load("y.npz").values(), want)
    assert_close(np.float32(*json.loads(recaffe("run model.onnx x.npy"))["outputs"].values()), want)
    for option, batch in (("", "batch"), ("--shape 5,3,6,6", 5)):
        summary = json.loads(recaffe(f"inspect model.onnx --json {option}"))
        assert [spec["shape"] for spec in summary["outputs"].values()] == [[batch, 4, 4, 4]]
    report = json.loads(recaffe("bench model.onnx --runs 1 --json"))
    assert report["layers"][0]["input_shapes"][0] == [1, 3, 6, 6]
    recaffe("draw model.onnx --output net.dot")
    assert "batch x 4 x 4 x 4" in Path("net.dot").read_text()


def test_names_are_escaped_for_a_terminal_that_cannot_show_them(recaffe, monkeypatch):
    save_net(net(op("Relu", "w", "größe")), "predict.pbtxt")
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", screen)
    assert main(f"run {MODEL}".split()) == 0
    assert rb"gr\xf6\xdfe" in screen.buffer.getvalue()


def test_a_blobs_name_is_never_a_path_in_the_archive(recaffe):
    names = ["../../up", "/root", "gpu_0/y", "%2Froot", "C:\\y"]
    save_net(
        net(*(op("Scale", "data", [name], scale=float(k)) for k, name in enumerate(names))), "predict.pbtxt"
    )
    recaffe(f"run {MODEL} --input x.npy --output out.npz")
    with np.load("out.npz") as saved:
        assert saved.files == ["..%2F..%2Fup", "%2Froot_", "gpu_0/y", "%2Froot", "C%3A%5Cy"]
        np.testing.assert_array_equal(saved["%2Froot_"], np.load("x.npy"))


def test_running_out_of_memory_is_said(recaffe, monkeypatch):
    def exhausted(options, partial):
        raise MemoryError

    monkeypatch.setattr("recaffe.runtime.cli.models.read_model", exhausted)
    assert "out of memory" in recaffe(f"inspect {MODEL}", 1)


def test_a_case_file_may_be_in_any_encoding_and_spell_sizes_with_a_point(recaffe):
    x = '{"shape": [2.0], "data": {"kind": "constant", "value": 1}}'
    case = f'{{"name": "кошка", "op": "Relu", "inputs": {{"X": {x}}}, "outputs": {{"Y": {x}}}}}'
    Path("case.json").write_text(f'{{"cases": [{case}]}}', "cp1251")
    assert "кошка" in recaffe("cases case.json --encoding cp1251")
