"""Images, labels and shapes in the forms that a model takes, and what `run` says of its outputs."""

import json
import re

import numpy as np
import onnx
import pytest
from commands import MODEL, W, X
from helpers import net, op
from PIL import Image

from recaffe.proto import FormatError, save_net
from recaffe.runtime.cli import main
from recaffe.runtime.jobs import read_labels
from recaffe.runtime.writing import fill_for

PIXELS = np.random.RandomState(0).randint(0, 256, (1, 4, 6, 4), np.uint8)
RGB = PIXELS[..., :3]


@pytest.fixture
def fed(recaffe):
    """The array that the input `data` gets from an image, which must be the same in a job."""
    Image.fromarray(PIXELS[0]).save("photo.png")

    def call(line):
        recaffe(f"run {line} --input photo.png --fetch data --output fed.npz --force")
        array = np.load("fed.npz")["data"]
        assert json.loads(recaffe(f"run {line} photo.png --fetch data"))["outputs"]["data"] == array.tolist()
        return array

    return call


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def test_options_give_an_image_its_order_type_and_alpha(fed):
    save_net(net(op("Copy", "data", "y")), "predict.pbtxt")
    assert_same(fed(f"{MODEL} --uint8"), RGB.transpose(0, 3, 1, 2))
    assert_same(fed(f"{MODEL} --nhwc --bgr --mean 1,2,3"), RGB[..., ::-1] - np.float32([1, 2, 3]))
    assert_same(fed(f"{MODEL} --nhwc --uint8 --alpha"), PIXELS)


def test_a_net_shows_how_it_takes_an_image(fed, recaffe):
    save_net(net(op("Scale", "data", "a"), op("NHWC2NCHW", "a", "y")), "predict.pbtxt")
    assert_same(fed(MODEL), np.float32(RGB))
    save_net(net(fill_for("mean", np.zeros(3, "f4"))), "init.pb")
    save_net(net(op("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", "data mean", "y")), "predict.pbtxt")
    assert_same(fed(MODEL), PIXELS[..., [2, 1, 0, 3]])
    assert "takes no mean" in recaffe(f"run {MODEL} --input photo.png --mean 128", 1)
    save_net(net(fill_for("mean", np.zeros(3, "f4")), op("ConstantFill", [], "data", shape=[1])), "init.pb")
    assert re.search(r"data +\?x\?x\?x4 +uint8", recaffe(f"inspect {MODEL}"))
    assert "dummy, so give it a value, as in --shape data=" in recaffe(f"bench {MODEL}", 1)
    assert "1x3x8x8" in recaffe(f"inspect {MODEL} --shape 1,8,8,4")


def test_an_image_is_fed_at_the_declared_size(fed, recaffe):
    text = '<ir_version: 8, opset_import: ["": 17]> g (uint8[n, 2, 3, 3] data) => (float[n, 2, 3, 3] y) {%s}'
    onnx.save(onnx.parser.parse_model(text % "y = Cast<to=1>(data)"), "m.onnx")
    array = fed("m.onnx --size model")
    assert (array.shape, array.dtype) == ((1, 2, 3, 3), np.uint8)
    assert "declares no image size" in recaffe(f"run {MODEL} --input photo.png --size model", 1)
    dummy = op("ConstantFill", [], "data", shape=[1, 3, 5, 7])
    save_net(net(fill_for("w", W), fill_for("v", np.ones(4, "f4")), dummy), "init.pb")
    assert fed(f"{MODEL} --size model").shape == (1, 3, 5, 7)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('{"1": "dog", "0": "café"}', ["café", "dog"]),
        ('{"0": ["n01", "cat"], "2": ["n02", "dog"]}', ["cat", "", "dog"]),
        ('{"dog": 1, "7": 0}', ["7", "dog"]),
        ('{"size": 3, "id2label": {"0": "cat"}}', ["cat"]),
        ('["cat", "dog"]', ["cat", "dog"]),
        ("{0: 'cat, tabby',\n 1: \"dog's\"}", ["cat, tabby", "dog's"]),
        ("[PAD]\n[1]", ["[PAD]", "[1]"]),
    ],
)
def test_labels_as_a_map_or_a_list(tmp_path, text, labels):
    (tmp_path / "labels").write_text(text, "utf-8")
    assert read_labels(tmp_path / "labels") == labels


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"0": "cat",', "not valid JSON"),
        ("{}", "has no labels"),
        ("null", "has no labels"),
        ('{"n01": "cat"}', "but has 'n01': 'cat'"),
        ('{"99999999999": "cat"}', "each index below"),
        ('{"cat": 0, "dog": 0}', "both 'cat' and 'dog'"),
        ('{"0": "cat", "0": "dog"}', "both 'cat' and 'dog'"),
    ],
)
def test_a_faulty_map_of_labels_is_refused(tmp_path, text, cause):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(FormatError, match=cause):
        read_labels(tmp_path / "labels.json")


def test_fetch_takes_patterns(recaffe):
    def fetched(patterns):
        return list(json.loads(recaffe(f"run {MODEL} --input x.npy --json {patterns}")))[1:]

    layers = [
        op("Conv", "data w", "a/1"),
        op("Relu", "a/1", "a[1]"),
        op("Abs", "a[1]", "b"),
        op("Negative", "b", "y"),
    ]
    layers[2].name = "magnitude"
    save_net(net(*layers), "predict.pbtxt")
    assert fetched("--fetch 'a*'") == ["a/1", "a[1]"]
    assert fetched("--fetch 'a[1]' --fetch 'mag*' --fetch '[vw]'") == ["a[1]", "b", "w"]
    assert "no blob or layer matches 'z*'" in recaffe(f"run {MODEL} --input x.npy --fetch 'z*'", 1)


def test_an_output_that_is_not_finite_gets_a_warning_that_points_to_compare(recaffe, capsys):
    np.save("nan.npy", X * np.nan)
    for options, count in (("--input x.npy", 0), ("--input nan.npy", 1), ("x.npy nan.npy --top 1", 1)):
        assert main(f"run {MODEL} {options}".split()) == 0
        printed = capsys.readouterr()
        assert printed.err.count("`recaffe compare`") == count
    assert ["not_finite" in json.loads(line) for line in printed.out.splitlines()] == [False, True]
