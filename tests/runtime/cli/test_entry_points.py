"""Files and arrays as people really have them, through each way of running a model."""

import codecs
import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import assert_close, net, normal, op, run

from caffe2.python import workspace
from recaffe.proto import NetDef, RecaffeError, save_net
from recaffe.runtime import Predictor, Workspace, optimize_model
from recaffe.runtime.cli import main
from recaffe.runtime.graph.writing import fill_for
from recaffe.runtime.onnx import to_onnx

X, W = normal(1, 3, 6, 7), normal(4, 3, 3, 3)
INIT, PREDICT = net(fill_for("w", W), name="init"), net(op("Conv", "data w", "y"), outputs=["y"])
PAIR = "réseau init.pb", "predict net.pbtxt"


def text(definition):
    return text_format.MessageToString(definition)


def old_text(definition):
    plural = re.sub(r"\b(input|output|arg)\b", r"\1s", text(definition)).replace("op {", "operators {")
    return f"{plural} device_option {{ device_type: CPU cuda_gpu_id: 0 }}"


FORMS = {
    "binary": NetDef.SerializeToString,
    "text": lambda n: text(n).encode(),
    "byte-order mark": lambda n: codecs.BOM_UTF8 + text(n).encode(),
    "UTF-16": lambda n: text(n).encode("utf-16"),
    "CRLF and comments": lambda n: f"# café\n{text(n)}".replace("\n", " # note\r\n").encode(),
    "old spellings": lambda n: old_text(n).encode(),
    "unnamed": lambda n: NetDef(op=n.op).SerializeToString(),
    "spare inputs": lambda n: NetDef(op=n.op, external_input=["old", "w", "data", "w"]).SerializeToString(),
    "unknown field": lambda n: n.SerializeToString() + bytes.fromhex("9806 07"),
}


def by_command(x, capsys):
    np.save("x.npy", x)
    if main(["run", *PAIR, "--input", "x.npy", "--output", "y.npz"]):
        raise RecaffeError(capsys.readouterr().err)
    return np.load("y.npz")["y"]


def by_workspace(x, _):
    own = Workspace()
    own.run_net_once(PAIR[0])
    own.feed_blob("data", x)
    own.run_net(own.create_net(Path(PAIR[1])).name)
    return own.fetch_blob("y")


def by_old_workspace(x, _):
    workspace.RunNetOnce(Path(PAIR[0]).read_bytes())
    workspace.FeedBlob("data", x)
    workspace.RunNetOnce(Path(PAIR[1]).read_bytes())
    return workspace.FetchBlob("y")


def by_predictor(x, _):
    return Predictor(*PAIR).run([x])[0]


def by_old_predictor(x, _):
    return workspace.Predictor(*(Path(path).read_bytes() for path in PAIR)).run([x])[0]


@pytest.fixture(autouse=True)
def model_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for definition, path in zip((INIT, PREDICT), PAIR):
        save_net(definition, path)


@pytest.fixture(params=[by_command, by_workspace, by_old_workspace, by_predictor, by_old_predictor])
def predict(request, capsys):
    return lambda x: request.param(x, capsys)


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_net_runs_like_a_clean_one(predict, form):
    for definition, path in zip((INIT, PREDICT), PAIR):
        Path(path).write_bytes(FORMS[form](definition))
    assert_close(predict(X), run("Conv", X, W))


@pytest.mark.parametrize(
    "x",
    [
        X.astype(">f4"),
        np.asfortranarray(X),
        X.repeat(2, -1)[..., ::-2][..., ::-1],
        np.broadcast_to(X, X.shape),
    ],
    ids=["big-endian", "Fortran", "strided", "read-only"],
)
def test_any_layout_of_an_array_runs_like_a_plain_one(predict, x):
    assert_close(predict(x), run("Conv", X, W))


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page.*download the raw file"),
        (INIT.SerializeToString()[:-9], "truncated.*download it again"),
        (bytes.fromhex("0a016e a206 03 0a0163"), "Caffe 1.*convert it"),
    ],
    ids=["pointer", "web page", "truncated", "caffemodel"],
)
def test_a_wrong_file_comes_with_its_cure(predict, data, hint):
    Path(PAIR[0]).write_bytes(data)
    with pytest.raises(RecaffeError, match=hint):
        predict(X)


def test_an_empty_file_is_named_or_shows_in_the_blobs_that_it_did_not_fill(predict):
    """Its bytes alone are a valid net with no operators."""
    Path(PAIR[0]).write_bytes(b"")
    with pytest.raises(
        RecaffeError, match=r"is empty.*download it again|'w' has no value.*net that fills it"
    ):
        predict(X)


@pytest.mark.parametrize(
    ("x", "hint"),
    [
        (X[0], r"batch axis.*feed x\[None\]"),
        (X[0].transpose(1, 2, 0), r"HWC.*x\.transpose\(2, 0, 1\)\[None\]"),
        (X.transpose(0, 2, 3, 1), "transpose it from NHWC"),
        (np.zeros(X.shape, np.uint8), r"blob 'data' .*astype\(np.float32\)"),
        ("cat.jpg", "blob 'data' .*read the file"),
    ],
    ids=["no batch axis", "HWC", "NHWC", "uint8", "file name"],
)
def test_a_wrong_input_comes_with_its_cure(predict, x, hint):
    with pytest.raises(RecaffeError, match=hint):
        predict(x)


@pytest.mark.parametrize(
    "taker", [Predictor, workspace.Predictor, optimize_model, lambda *nets: to_onnx(*nets, {})]
)
def test_swapped_nets_are_refused(taker):
    init = net(*INIT.op, op("ConstantFill", "w", "momentum"))
    with pytest.raises(RecaffeError, match=r"swapped: the init net.* comes first"):
        taker(PREDICT, init)


@pytest.mark.parametrize(
    "command",
    ["run", "bench", "inspect", "draw --output a.dot", "export --output a.onnx", "optimize --output a"],
)
def test_each_command_names_swapped_nets_and_a_wrong_onnx_file(command, capsys):
    Path("page.onnx").write_text("<html>")
    Path("empty.onnx").touch()
    for model, cause in ((PAIR[::-1], "swapped"), (["page.onnx"], "web page"), (["empty.onnx"], "is empty")):
        assert main([*command.split(), *model]) == 1
        assert cause in capsys.readouterr().err
