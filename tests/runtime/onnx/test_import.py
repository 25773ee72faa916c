"""Importing whole models: the forms that exporters write, files, and Caffe2's names for it all."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_close, net, normal, op
from onnx import TensorProto, helper, numpy_helper

from caffe2.python import workspace
from caffe2.python.onnx import backend, frontend
from recaffe.operators import Spec
from recaffe.proto import FormatError, RecaffeError
from recaffe.runtime import Predictor
from recaffe.runtime.onnx import UntranslatableError, declared_inputs, from_onnx


def model(body, opset=17, x="float[N, 4, H, W]", y="float y", **weights):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    made = onnx.parser.parse_model(f"{header} g ({x} x) => ({y}) {{ {body.replace(';', chr(10))} }}")
    for output in made.graph.output:
        output.type.tensor_type.ClearField("shape")
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return made


def ints(*values):
    return np.int64(values)


def operators(source):
    return " ".join(each.type for each in from_onnx(source)[1].op)


TWICE, FIXED = np.float32([1, 1, 2, 2]), "float[2, 4, 7, 9]"
VIEW = "s = Shape(x); n = Gather(s, zero); {} t = Concat<axis=0>(m, rest); r = Reshape(x, t);"
VIEW += "y = Softmax<axis=1>(r)"
FORMS = [
    # A model, and the operators that it should become where that matters for speed.
    (model(VIEW.format("m = Unsqueeze<axes=[0]>(n);"), 9, zero=np.int64(0), rest=ints(2, -1)), None),
    (model(VIEW.format("m = Unsqueeze(n, at);"), 13, zero=np.int64(0), rest=ints(2, -1), at=ints(0)), None),
    (model("f = Flatten(x); y = Gemm(f, w, b)", x=FIXED, w=normal(252, 3), b=normal(3)), "FC"),
    (model("p = MatMul(x, w); y = Add(b, p)", x=FIXED, w=normal(9, 3), b=normal(3)), "FC Add"),
    (model("y = Clip<min=0.0, max=1.0>(x)", 9), "Clip"),
    (model("y = Clip(x, , top)", top=np.float32(0.5)), "Clip"),
    (model("y = Max(x, floor)", floor=normal(4, 1, 1)), None),
    (model("c = Greater(x, t); y = Where(c, t, x)", t=np.float32(0.1)), None),
    (model('y = Pad<mode="reflect", pads=[0, 0, 1, 2, 0, 0, 3, 0]>(x)', 9), "PadImage"),
    (model("y = Pad<value=2.0, pads=[0, 1, 0, -2, 0, 0, 3, 0]>(x)", 9), "OnnxPad"),
    (model("t = Transpose(p); f = Reshape(t, all); y = Pad(x, f)",
           p=ints([0, 0], [0, 0], [1, 2], [3, 4]), all=ints(-1)), "PadImage"),
    (model("y = Slice<starts=[1, 2], ends=[3, 99], axes=[1, -1]>(x)", 9), "Slice"),
    (model("y = Slice(x, a, b, c)", a=ints(-3), b=ints(-1), c=ints(2)), "OnnxSlice"),
    (model("y = Slice(x, a, b, c, d)", a=ints(-99), b=ints(-100), c=ints(2), d=ints(-1)), "OnnxSlice"),
    (model("y = Slice(x, a, b, c)", a=ints(50), b=ints(60), c=ints(2)), "Slice"),
    (model("y = Upsample(x, s)", 9, s=TWICE), "ResizeNearest"),
    (model('y = Upsample<mode="linear">(x, s)', 9, s=TWICE), "OnnxResize"),
    (model("y = Resize(x, s)", 10, s=TWICE), "ResizeNearest"),
    (model("y = Resize(x, e, e, s)", 11, x=FIXED, e=np.float32([]), s=ints(2, 4, 21, 18)), "ResizeNearest"),
    (model('y = Resize<nearest_mode="floor">(x, , s)', s=TWICE), "OnnxResize"),
    (model('y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s)',
           s=TWICE), "UpsampleBilinear"),
    (model("y = MaxPool<kernel_shape=[2, 3], strides=[2, 4], ceil_mode=1>(x)"), "MaxPool"),
    (model("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"), "MaxPool"),
    (model("y = AveragePool<kernel_shape=[3, 3], strides=[4, 3], pads=[1, 1, 1, 1],"
           "ceil_mode=1, count_include_pad=1>(x)", 19), None),
    (model('y = Conv<auto_pad="SAME_LOWER">(x, w)', w=normal(3, 4, 2, 2)), "Conv"),
    (model("y = PRelu(x, a)", a=normal(4, 1, 1)), "PRelu"),
    (model("y = ReduceMean<axes=[2, 3], keepdims=0>(x)"), "ReduceMean"),
    (model("y = ReduceSum(x, a)", a=ints(-1)), "ReduceSum"),
    (model("y = LogSoftmax<axis=2>(x)", 11), None),
    (model("a, b, y = Split<axis=2, num_outputs=3>(x)", 18), None),
    (model("y = RoiAlign<output_height=2>(x, r, i)", 10,
           r=np.float32([[1, 0, 6, 5]]), i=ints(1)), "RoIAlign"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "expected"), FORMS, ids=[m.graph.node[-1].op_type for m, _ in FORMS])
def test_forms_agree_with_onnx_runtime(source, expected):
    x = normal(2, 4, 7, 9)
    (want,) = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})
    assert_close(backend.run_model(source, x).y, want)
    assert expected in (None, operators(source))


def test_an_opset_with_caffe2s_broadcasting_is_converted():
    source = model("y = Add<broadcast=1>(x, b)", 6, x=FIXED, b=normal(9))
    source.graph.input.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, [9]))
    assert_close(backend.run_model(source, normal(2, 4, 7, 9)).y, normal(2, 4, 7, 9) + normal(9))


def test_local_functions_are_written_out():
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "mine": 1]>
        g (float[N] x) => (float[N] y) { y = mine.Twice(x) }
        <domain: "mine", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }
    """)
    assert backend.run_model(source, np.float32([1, 2])).y.tolist() == [2, 4]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?"])
def test_weights_keep_their_type_and_every_digit(dtype):
    w = (np.array([0, np.pi, 1e-3 / 3, 100.7]) if dtype[0] == "f" else np.array([0, 1, 2**40 + 101])).astype(
        dtype
    )
    source = model("y = Identity(w)", w=w)
    np.testing.assert_array_equal(backend.run_model(source, normal(1, 4, 1, 1)).y, w, strict=True)


def test_the_inputs_come_first_and_free_dimensions_are_one():
    source = model("y = Add(w, x)", w=normal(1))
    source.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [1]))
    init, predict = from_onnx(source)
    assert list(predict.external_input) == ["x", "w"] and Predictor(init, predict).inputs == ["x"]
    assert declared_inputs(source) == {"x": Spec((1, 4, 1, 1))}


def test_a_large_constant_is_not_written_out():
    init, _ = from_onnx(model("z = ConstantOfShape(s); y = Add(x, z)", s=ints(10_000, 1, 10_000, 10_000)))
    assert init.ByteSize() < 1000


def test_all_obstacles_are_listed_at_once():
    source = model(
        "a = Det(x); b = Softmax<axis=1>(a); c = other.Thing(b); d = Dropout(c, , on);"
        "y = If<then_branch = t () => (float e) { e = Trilu(d) },"
        "else_branch = f () => (float g) { g = Relu(d) }>(on)",
        on=np.bool_(True),
    )
    with pytest.raises(UntranslatableError) as caught:
        from_onnx(source)
    assert "no translation for Det, If, Trilu, other.Thing; Dropout at 'd': training mode" in str(
        caught.value
    )
    assert "Softmax" not in caught.value.operators and not backend.is_compatible(source)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (model("y = Relu(z)"), "reads 'z', which nothing before it gives"),
        (model("z = Relu(x)"), "output 'y'"),
        (model("y = Relu<knee=1>(x)"), "Relu at 'y': it is not valid: .*knee"),
        (model("y = MaxPool<kernel_shape=[2, 2], pads=[1]>(x)"), "MaxPool at 'y': it is not valid"),
        (model("y = Relu(x)", 999), "opset 999"),
        (
            model('y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)', w=normal(1, 4, 2, 2)),
            "a fixed size",
        ),
        (model("y = Relu(x)").SerializeToString()[:-9], "truncated, damaged or not an ONNX model"),
        (model("y = Relu(x)").SerializeToString().replace(b"Relu", b"Rel\xff"), "damaged"),
        (b"", "is empty"),
        ("no such file.onnx", "cannot read no such file.onnx"),
        (7, "expected an ONNX ModelProto"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_faults_are_explained(source, fault):
    with pytest.raises(RecaffeError, match=fault):
        from_onnx(source)


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights are in another file."""
    (tmp_path / "model").mkdir()
    source = model(
        "a = Mul(x, v); y = Add(a, w)", x="float[3]", v=np.float32([1, 2, 3]), w=np.float32([4, 5, 6])
    )
    path = tmp_path / "model" / "model.onnx"
    onnx.save(source, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_read_from_beside_the_file(external):
    assert backend.run_model(external, np.float32([1, 1, 2])).y.tolist() == [5, 7, 12]
    with pytest.raises(FormatError, match="pass the model's path"):
        from_onnx(onnx.load(external, load_external_data=False))
    external.with_name("weights").write_bytes(bytes(20))
    with pytest.raises(FormatError, match="too short"):
        from_onnx(external)


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "link"])
def test_external_data_is_read_from_nowhere_else(external, tmp_path, location):
    external.with_name("link").symlink_to(external.with_name("weights").rename(tmp_path / "weights"))
    source = onnx.load(external, load_external_data=False)
    source.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    external.write_bytes(source.SerializeToString())
    with pytest.raises(FormatError, match="outside the model's folder"):
        from_onnx(external)


def test_the_backend_takes_and_gives_tensors_by_name_or_position():
    prepared, x = backend.prepare(model("y = Neg(x)", x="float[N]"), device="CPU"), np.float32([1, -2])
    for outputs in (prepared.run(x), prepared.run([x]), prepared.run({"x": x})):
        assert outputs[0].tolist() == outputs["y"].tolist() == [-1, 2]
    with pytest.raises(RecaffeError, match="got 2 inputs, but the model takes 1: x"):
        prepared.run([x, x])
    assert backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [x, 2 * x]).c.tolist() == [-1, 2]
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")


def test_a_script_converts_both_ways():
    init, predict = (
        net(op("GivenTensorFill", "", "w", shape=[1, 2], values=[2.0, 3.0])),
        net(op("FC", "x w", "y")),
    )
    exported = frontend.caffe2_net_to_onnx_model(predict, init, {"x": (TensorProto.FLOAT, (1, 2))})
    nets = backend.Caffe2Backend.onnx_graph_to_caffe2_net(exported)
    assert workspace.Predictor(*nets).run([np.float32([[1, 10]])])[0].tolist() == [[32]]


@pytest.mark.parametrize(
    "module", ["recaffe.runtime.onnx", "caffe2.python.onnx.backend", "caffe2.python.onnx.frontend"]
)
def test_without_the_package_it_says_what_to_install(module):
    script = f"import sys; sys.modules['onnx'] = None; import {module}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'recaffe[onnx]'" in done.stderr
