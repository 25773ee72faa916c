import codecs
import gzip
import os
import pickle

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import net, op

from caffe2.proto import caffe2_pb2
from recaffe.proto import (
    DeviceOption,
    FormatError,
    NetDef,
    RecaffeError,
    argument_value,
    from_tensor_proto,
    load_net,
    make_argument,
    save_net,
    to_tensor_proto,
)
from recaffe.proto.files import parse_binary
from recaffe.runtime import Workspace

MODEL = net(op("Conv", "x w", "y", kernel=3, order="NCHW"), op("Scale", "y", "é", scale=0.5), outputs=["é"])
TEXT = text_format.MessageToString(MODEL, as_utf8=True)


def test_the_wire_format_has_caffe2s_field_numbers():
    definition = NetDef(
        name="n", op=[op("R", "x", "y", k=3)], device_option=DeviceOption(device_type=1, device_id=2)
    )
    assert definition.SerializeToString() == bytes.fromhex(
        "0a016e 1210 0a0178 120179 220152 2a05 0a016b 1803 2a04 0801 1002"
    )
    assert pickle.loads(pickle.dumps(definition)) == definition


@pytest.mark.parametrize(
    "data",
    [
        MODEL.SerializeToString(),
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        ("# a comment\n" + TEXT).replace("\n", "\r\n").encode(),
        ("# a comment\n" + TEXT).replace("\n", "\r").encode(),
        ("# modèle entraîné\n" + TEXT).encode("cp1252"),
    ],
    ids=["binary", "text", "byte-order mark", "UTF-16", "CRLF", "CR", "cp1252"],
)
def test_the_content_decides_how_a_file_is_read(tmp_path, data):
    for name in ("a model.pb", "modèle.pbtxt"):
        (tmp_path / name).write_bytes(data)
        assert load_net(tmp_path / name) == MODEL


@pytest.mark.parametrize("name", ["net.pb", "net.pbtxt"])
def test_a_saved_net_loads_again(tmp_path, name):
    save_net(MODEL, tmp_path / name)
    assert load_net(tmp_path / name) == MODEL
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (MODEL.SerializeToString()[:-9], "truncated.*download it again"),
        (TEXT.encode()[:60], "not a valid text NetDef"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (gzip.compress(MODEL.SerializeToString(), mtime=0), "unpack"),
        (pickle.dumps({"blobs": {}}, 2), "pickle"),
        (bytes.fromhex("0a016e a206 03 0a0163"), "Caffe 1"),
        (bytes.fromhex("0a016e 1205 220163 2804"), "Caffe 1"),
        (b'name: "n"\ninput: "data"\nlayer { type: "ReLU" }', "Caffe 1"),
        (bytes.fromhex("0807 3a03 120167"), "ONNX.*from_onnx"),
        (b"\x93NUMPY\x01\x00", "NumPy array"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF", "an image"),
        (bytes.fromhex("1203 0a01ff"), "damaged"),
        (b"title: 'notes'", "not a valid text NetDef"),
        (b"op { arg { n { " * 5000, "nested more than 24 deep"),
        ("# домашняя собака и рыжая кошка\nname: 'сеть'".encode("cp1251"), "--encoding"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "net.pb").write_bytes(data)
    with pytest.raises(FormatError, match=f"net.pb .*{cause}"):
        load_net(tmp_path / "net.pb")


def test_a_deep_net_gets_the_limits_message():
    top = inner = NetDef(name="n")
    for depth in range(5000):
        inner = inner.op.add(type="If", input=["c"]).arg.add(name="then_net").n
        inner.name = "n"
        if depth == 50:
            data = top.SerializeToString()
    for source in (top, data):
        with pytest.raises(RecaffeError, match="nested more than 24 deep"):
            Workspace().create_net(source)
    with pytest.raises(RecaffeError, match="nested more than 24 deep"):
        Workspace().run_operator_once(top.op[0])


@pytest.mark.parametrize(
    "data", ["0801 1001 1802 2202 0709 2805", "2203 ffd8ff 2805 3801", "0801 35 0000803f"]
)
def test_a_caffe_1_datum_is_named(data):
    with pytest.raises(FormatError, match="Caffe 1 Datum"):
        parse_binary(caffe2_pb2.TensorProtos, bytes.fromhex(data), "it")


def test_unknown_fields_are_kept_in_binary_and_left_out_of_text(tmp_path):
    newer = MODEL.SerializeToString() + bytes.fromhex("9806 07")
    save_net(load_net(newer), tmp_path / "net.pb")
    assert (tmp_path / "net.pb").read_bytes() == newer
    with pytest.warns(UserWarning, match="the first is 'novelty'"):
        assert load_net(f"novelty {{ size: 1 }} {TEXT}".encode()) == MODEL


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "net.pb").touch()
    os.truncate(tmp_path / "net.pb", 2**31)
    with pytest.raises(FormatError, match=r"net\.pb is over the limit of 2 GiB"):
        load_net(tmp_path / "net.pb")


def test_a_missing_file_is_a_format_error(tmp_path):
    with pytest.raises(FormatError, match=r"cannot read .*nothing\.pb"):
        load_net(tmp_path / "nothing.pb")


def test_old_spellings_load_but_strings_are_left_alone():
    old = b"""net_type: "dag" operators { inputs: "inputs" outputs: "device_type: CUDA" type: "Relu"
              args { name: "args" } device_option { device_type: CUDA cuda_gpu_id: 2 hip_gpu_id: 1 } }"""
    loaded = load_net(old)
    (only,) = loaded.op
    assert (loaded.type, only.input, only.output, only.arg[0].name) == (
        "dag",
        ["inputs"],
        ["device_type: CUDA"],
        "args",
    )
    assert only.device_option == DeviceOption(device_type=caffe2_pb2.CUDA, device_id=2, hip_gpu_id=1)


def test_cuda_gpu_id_is_device_id_everywhere():
    assigned = caffe2_pb2.NetDef().device_option
    assigned.cuda_gpu_id = 3
    for option in (
        assigned,
        DeviceOption(cuda_gpu_id=3),
        text_format.Parse("cuda_gpu_id: 3", DeviceOption()),
    ):
        assert option.SerializeToString() == b"\x10\x03"
        assert option.cuda_gpu_id == 3 and option.HasField("cuda_gpu_id")


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_tensors_round_trip(dtype, shape):
    array = np.asarray(np.arange(np.prod(shape)).reshape(shape) * 1.5, dtype)
    back = from_tensor_proto(to_tensor_proto(array))
    assert back.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(back, array)


def test_a_tensor_with_too_few_values_is_refused():
    with pytest.raises(FormatError, match=r"shape \(2, 2\) but holds 1"):
        from_tensor_proto(caffe2_pb2.TensorProto(dims=[2, 2], float_data=[1]))


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (True, "i"),
        (np.int8(3), "i"),
        (0.5, "f"),
        ("a", "s"),
        ([1, 2], "ints"),
        ([1, 2.5], "floats"),
        (["a"], "strings"),
        (MODEL, "n"),
    ],
)
def test_an_argument_goes_in_the_field_for_its_type(value, field):
    assert [descriptor.name for descriptor, _ in make_argument("a", value).ListFields()] == ["name", field]


def test_weights_read_from_the_wire_are_exact():
    values = np.float32([1.5, -0.0, np.inf, 1e-42, 3e38])
    assert list(make_argument("values", values).floats) == values.tolist()
    assert (
        argument_value(caffe2_pb2.Argument(name="values", floats=values.tolist())).tobytes()
        == values.tobytes()
    )
