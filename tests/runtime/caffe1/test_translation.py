"""Caffe 1 models: against OpenCV's recorded results, and against Caffe's formulas where OpenCV has none."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import ROOT, assert_close, normal
from PIL import Image
from recorded.caffe1 import CASES, SHAPE, caffemodel, conv, layer, pool, sample, write

from caffe2.proto import caffe2_legacy_pb2
from caffe2.python import caffe_translator, workspace
from recaffe.proto import FormatError, RecaffeError, caffe1_pb2, load_net
from recaffe.runtime import Model, Predictor
from recaffe.runtime.cli import main

RECORDED = json.loads((ROOT / "tests/recorded/caffe1.json").read_text())
X = sample()
CONV = CASES["conv"]


@pytest.fixture(autouse=True)
def _in_a_folder_on_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECAFFE_ENGINE", "REFERENCE")


def run(layers, weights=(), x=X, shape=SHAPE):
    return Model(*write(".", layers, dict(weights), shape)).run(x=x)


def translated(layers, weights=(), **options):
    net = text_format.Merge(
        Path(write(".", layers, {})[0]).read_text(), caffe_translator.caffe_pb2.NetParameter()
    )
    return caffe_translator.TranslateModel(net, caffemodel(dict(weights)), **options)


@pytest.mark.parametrize("shape", [SHAPE, ()], ids=["declared", "undeclared"])
@pytest.mark.parametrize("label", CASES)
def test_a_model_gives_what_opencv_does(label, shape):
    (y,) = run(*CASES[label], shape=shape).values()
    assert_close(y, RECORDED[label])


@pytest.mark.parametrize("label", CASES)
def test_the_declared_batch_is_not_built_in(label):
    (y,) = run(*CASES[label], x=np.concatenate([X, X])).values()
    assert_close(y, RECORDED[label] * 2)


def caffe_pool(x, is_mean, kernel, stride, pad):
    def spans(size):
        count = math.ceil((size + 2 * pad - kernel) / stride) + 1
        count -= pad > 0 and (count - 1) * stride >= size + pad
        return [(k * stride - pad, min(k * stride - pad + kernel, size + pad)) for k in range(count)]

    def value(rows, columns):
        part = x[..., max(rows[0], 0) : rows[1], max(columns[0], 0) : columns[1]]
        return part.sum((2, 3)) / (np.ptp(rows) * np.ptp(columns)) if is_mean else part.max((2, 3))

    return np.transpose([[value(r, c) for c in spans(x.shape[3])] for r in spans(x.shape[2])], (2, 3, 0, 1))


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pools_round_up_at_any_size_and_with_their_padding_written_out(method):
    x = normal(2, 4, 7, 6)
    for kernel, stride, pad in itertools.product((2, 3, 4), (1, 2, 3), (0, 1, 2)):
        if pad >= kernel or stride > kernel:
            continue
        text = pool(f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}")
        want = caffe_pool(x, method == "AVE", kernel, stride, pad)
        assert_close(run(text, x=x)["y"], want, label=text)
        net, _ = translated(text, remove_legacy_pad=True, input_dims=x.shape)
        assert "legacy_pad" not in str(net)
        assert_close(Predictor(b"", net).run({"x": x})[0], want, label=text)


W, ROWS = normal(80, 3), X.reshape(1, -1)


@pytest.mark.parametrize(
    ("layers", "weights", "want"),
    [
        (
            layer("InnerProduct", "inner_product_param { num_output: 3 transpose: true bias_term: false }"),
            {"y": [W]},
            ROWS @ W,
        ),
        (layer("BatchNorm", "batch_norm_param { eps: 4 }"), {"y": [(4,), (4,), [0.0]]}, X / 2),
        (layer("Scale", "scale_param { axis: 2 num_axes: -1 }"), {"y": [X[0, 0]]}, X * X[0, 0]),
        (layer("Scale", "scale_param { num_axes: 0 }"), {"y": [3.0]}, X * 3),
        (layer("Bias", "bias_param { axis: -1 }"), {"y": [[1, 2, 3, 4]]}, X + np.arange(1, 5)),
        (layer("PReLU", "prelu_param { channel_shared: true }"), {"y": [0.5]}, np.maximum(X, X / 2)),
        (layer("Log", "log_param { base: 10 scale: 2 shift: 5 }"), {}, np.log10(2 * X + 5)),
        (layer("Swish", "swish_param { beta: 2 }"), {}, X / (1 + np.exp(-2 * X))),
        (layer("Clip", "clip_param { min: 0 max: 1 }"), {}, X.clip(0, 1)),
        (layer("Threshold", "threshold_param { threshold: 1 }"), {}, X > 1),
        (layer("Power"), {}, X),
        (layer("Tile", "tile_param { axis: 2 tiles: 2 }"), {}, np.tile(X, (2, 1))),
        (
            layer("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 2 }"),
            {},
            2 * abs(X).sum((2, 3)),
        ),
        (layer("ArgMax", "argmax_param { axis: 1 }"), {}, X.argmax(1)[:, None]),
        (layer("ArgMax", "argmax_param { out_max_val: true }"), {}, [[[[X.argmax()]], [[X.max()]]]]),
        (
            layer("Threshold", tops="t")
            + layer("Embed", "embed_param { input_dim: 2 num_output: 3 bias_term: false }", "t"),
            {"y": [W[:2]]},
            W[(X > 0) * 1],
        ),
        (layer("Split", tops="y a") + layer("Silence", "", "a", "", "quiet"), {}, X),
        (
            layer("Power", "power_param { shift: 2 }", tops="a") + layer("EuclideanLoss", bottoms="x a"),
            {},
            160,
        ),
        (
            layer("Bias", 'param { name: "b" }', tops="a") + layer("Bias", 'param { name: "b" }', "a"),
            {"a": [np.ones(4)]},
            X + 2,
        ),
        (
            layer("ReLU", "include { phase: TRAIN }") + layer("AbsVal", 'exclude { stage: "other" }'),
            {},
            abs(X),
        ),
        (
            conv("num_output: 4 kernel_size: 1 bias_term: false", "ConvolutionDepthwise"),
            {"y": [np.full((4, 1, 1, 1), 2)]},
            2 * X,
        ),
    ],
    ids=itertools.count(),
)
def test_a_layer_follows_its_formula(layers, weights, want):
    outputs = run(layers, weights)
    assert list(outputs) == ["y"]
    assert_close(outputs["y"], want)


def test_crop_follows_the_image_and_refuses_to_reach_past_it():
    text = pool("kernel_size: 2 stride: 2", tops="p") + layer("Crop", "crop_param { offset: 2 }", "x p")
    x = normal(1, 4, 9, 8)
    assert_close(run(text, x=x)["y"], x[..., 2:7, 2:6])
    assert main(["export", "deploy.prototxt", "weights.caffemodel", "--output", "model.onnx"]) == 0
    with pytest.raises(RecaffeError, match="layer 'y'"):
        run(text, x=normal(1, 4, 3, 3))


def test_a_training_net_takes_its_data_and_labels_as_inputs():
    text = layer("Data", 'data_param { source: "lmdb" }', "", "x label") + layer(
        "SoftmaxWithLoss", "", "x label", "loss"
    )
    text += layer("Accuracy", "", "x label", "right")
    outputs = Model(text.encode(), caffemodel({}).SerializeToString()).run(
        x=np.log(np.float32([[1, 3], [1, 3]])), label=np.float32([1, 0])
    )
    assert_close(outputs["loss"], -np.log([0.75, 0.25]).mean())
    assert outputs["right"] == 0.5


@pytest.mark.parametrize(
    ("layers", "weights", "fault"),
    [
        (layer("PriorBox", "prior_box_param { min_size: 3 }"), {}, "layer 'y' has the type 'PriorBox'"),
        (layer("Relu"), {}, "layer 'y' has the type 'Relu'.*did you mean 'ReLU'"),
        (layer("IM2COL"), {}, "layer 'y' has the type 'IM2COL'"),
        (pool("torch_pooling: true"), {}, "line 6: PoolingParameter has no field 'torch_pooling'"),
        (layer("RELU", "novel: 1"), {}, "has no field 'novel'"),
        ('layers { layer { name: "y" } }', {}, "upgrade_net_proto_text"),
        (CONV[0], {"other": [(1,)]}, "layer 'y' .Convolution.: the weights have nothing for it"),
        (CONV[0], {"y": [(2, 4, 3, 3)]}, "layer 'y'.*takes 2 blobs"),
        (CONV[0], {"y": [(2, 3, 3, 3), (2,)]}, r"layer 'y'.*shape \(2, 4, 3, 3\), but has \(2, 3, 3, 3\)"),
        (CONV[0], {"y": [(2, 4, 3, 3), (3,)]}, "layer 'y'.*blob 1"),
        (CASES["inner product"][0], {"y": [(80, 3), (3,)]}, "layer 'y'.*do not fit"),
        (layer("Scale"), {"y": [(1,)]}, "layer 'y'.*do not fit"),
        (layer("ReLU", bottoms="xx"), {}, "layer 'y'.*bottom 'xx'"),
        (layer("ReLU", bottoms="x x"), {}, "layer 'y'.*cannot have 2 bottoms"),
        (layer("Slice", "slice_param { slice_point: 4 }", tops="y z"), {}, "layer 'y'.*inside axis 1"),
        (pool("kernel_size: 9"), {}, "layer 'y'.*does not fit"),
    ],
    ids=itertools.count(),
)
def test_a_fault_names_its_layer_or_line(layers, weights, fault):
    with pytest.raises(FormatError, match=fault):
        run(layers, weights)


@pytest.mark.parametrize(
    ("index", "change", "fault"),
    [
        (0, lambda data: b'net: "train.prototxt"\nbase_lr: 0.1', "not a solver's"),
        (0, lambda data: data[:-9], "deploy.prototxt is not a valid"),
        (1, lambda data: data[:-9], "weights.caffemodel is truncated"),
        (1, lambda data: b"", "0 bytes"),
        (1, lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_bad_file_is_named(index, change, fault):
    paths = write(".", *CONV)
    Path(paths[index]).write_bytes(change(Path(paths[index]).read_bytes()))
    with pytest.raises(FormatError, match=fault):
        Model(*paths)


def test_the_files_may_be_swapped_renamed_or_saved_on_windows():
    net, weights = write(".", *CONV)
    assert_close(Model(weights, net).run(x=X)["y"], RECORDED["conv"])
    Path("net.txt").write_bytes(Path(net).read_text().replace("\n", "\r\n").encode("utf-16"))
    assert_close(Model("net.txt", Path(weights).rename("weights.bin")).run(x=X)["y"], RECORDED["conv"])


def test_every_command_takes_the_two_files(capsys):
    files = write(".", *CASES["older spelling"])
    np.save("x.npy", X.astype(np.float64))
    assert main(["run", *files, "--input", "x.npy", "--output", "y.npz"]) == 0
    assert_close(np.load("y.npz")["y"], RECORDED["older spelling"])
    assert main(["optimize", *files, "--output", "new"]) == 0
    assert_close(Model("new/init_net.pb", "new/predict_net.pb").run(x=X)["y"], RECORDED["older spelling"])
    assert main(["export", *files, "--output", "model.onnx"]) == 0
    assert main(["draw", *files, "--output", "net.dot"]) == 0
    capsys.readouterr()
    assert main(["inspect", *files, "--json"]) == 0
    assert [each["name"] for each in json.loads(capsys.readouterr().out)["layers"]] == ["c", "r", "y"]


def test_the_centre_of_a_mean_image_is_subtracted(capsys):
    files, mean = write(".", layer("Power"), {}, (1, 3, 2, 2)), normal(1, 3, 4, 6)
    blob = caffe1_pb2.BlobProto(num=1, channels=3, height=4, width=6, data=mean.ravel().tolist())
    Path("mean.binaryproto").write_bytes(blob.SerializeToString())
    Image.new("RGB", (8, 8), (10, 20, 30)).save("image.png")
    command = ["run", *files, "--input", "image.png", "--bgr", "--mean", "mean.binaryproto"]
    assert main([*command, "--size", "2", "--output", "y.npz"]) == 0
    assert_close(np.load("y.npz")["y"], np.reshape([30, 20, 10], (3, 1, 1)) - mean[..., 1:3, 2:4])
    assert main([*command, "--size", "2", "--output", "y.jsonl"]) == 0
    assert main(command) == 1 and "larger than the mean image's 4x6" in capsys.readouterr().err


def test_a_script_translates_with_a_layer_of_its_own(monkeypatch):
    registry = caffe_translator.TranslatorRegistry
    monkeypatch.setattr(registry, "registry_", dict(registry.registry_))

    @registry.Register("Times")
    def times(layer, pretrained_blobs, is_test, **kwargs):
        op = caffe_translator.BaseTranslate(layer, "Scale")
        caffe_translator.AddArgument(op, "scale", pretrained_blobs[0].item())
        return op, []

    net, params = translated(CONV[0] + layer("Times", "", "y", "z"), {**CONV[1], "z": [[3.0]]}, is_test=True)
    assert [tensor.name for tensor in params.protos] == ["y_w", "y_b"]
    workspace.RunNetOnce(caffe_translator.ConvertTensorProtosToInitNet(params, "x"))
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(net)
    assert_close(workspace.FetchBlob("z"), np.multiply(RECORDED["conv"], 3))


def test_the_module_is_a_command_too():
    caffe_translator._main(write(".", *CASES["max pool"]))
    assert f"i: {caffe2_legacy_pb2.CAFFE_LEGACY_POOLING}" in str(load_net("predict_net.pb"))
    assert_close(Predictor("init_net.pb", "predict_net.pb").run([X])[0], RECORDED["max pool"])
