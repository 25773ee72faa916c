"""Importing whole models: the forms that exporters write, files, and Caffe2's names for it all."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_close, kernels, net, normal, op, positive, workspace_on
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
SLIGHTLY = np.float32([1, 1, 1.1, 1.1])  # which leaves 7 x 9 as it is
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
    (model("y = Slice<starts=[1, 2], ends=[3, 99], axes=[1, 3]>(x)", 9), "Slice"),
    (model("y = Slice<starts=[2], ends=[99], axes=[-1]>(x)", 9), "OnnxCheckShape Slice"),
    (model("y = Slice(x, a, b, c)", a=ints(-3), b=ints(-1), c=ints(2)), "OnnxSlice"),
    (model("y = Slice(x, a, b, c, d)", a=ints(-99), b=ints(-100), c=ints(2), d=ints(-1)), "OnnxSlice"),
    (model("y = Slice(x, a, b, c)", a=ints(50), b=ints(60), c=ints(2)), "Slice"),
    (model("y = Upsample(x, s)", 9, s=TWICE), "ResizeNearest"),
    (model('y = Upsample<mode="linear">(x, s)', 9, s=TWICE), "OnnxResize"),
    (model("y = Resize(x, s)", 10, s=TWICE), "ResizeNearest"),
    (model("y = Resize(x, e, e, s)", 11, x=FIXED, e=np.float32([]), s=ints(2, 4, 21, 18)),
     "OnnxCheckShape ResizeNearest"),
    (model('y = Resize<nearest_mode="floor">(x, , s)', s=TWICE), "OnnxResize"),
    (model('y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s)',
           s=TWICE), "UpsampleBilinear"),
    (model("y = MaxPool<kernel_shape=[2, 3], strides=[2, 4], ceil_mode=1>(x)"), "MaxPool"),
    (model("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"), "MaxPool"),
    (model("y = AveragePool<kernel_shape=[3, 3], strides=[4, 3], pads=[1, 1, 1, 1],"
           "ceil_mode=1, count_include_pad=1>(x)", 19), None),
    (model('y = Conv<auto_pad="SAME_LOWER">(x, w)', w=normal(3, 4, 2, 2)), "Conv"),
    (model("y = PRelu(x, a)", a=normal(4, 1, 1)), "OnnxCheckShape PRelu"),
    (model("c = Conv(x, w); y = PRelu(c, a)", w=normal(4, 4, 1, 1), a=normal(4, 1, 1)), "Conv PRelu"),
    (model("f = Flatten(x); g = Gemm(f, w); y = Softmax<axis=1>(g)", x=FIXED, w=normal(252, 3)),
     "FC Softmax"),
    (model("y = Resize(x, s)", 10, s=np.float32([1, 1, 0.6, 0.7])), "OnnxResize"),
    (model("y = Resize(x, s)", 10, s=np.float32([1, 1, 1.5, 0.4])), "OnnxResize"),
    (model('y = Resize<mode="linear">(x, , s)', s=SLIGHTLY), "OnnxResize"),
    (model('y = Resize<mode="cubic">(x, , s)', s=SLIGHTLY), "OnnxResize"),
    (model("y = Upsample(x, s)", 9, s=SLIGHTLY), "OnnxResize"),
    (model('y = Resize<mode="linear">(x, , s)', s=SLIGHTLY * np.float32([1, 1, 1, 2])), "OnnxResize"),
    (model("y = BatchNormalization<spatial=0>(x, a, b, b, a)", 7,
           a=positive(4, 7, 9), b=normal(4, 7, 9)), None),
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


# Rules that could build in a size of t, for a t of shape (1, 1, 3, 3).
SIZED = {
    "y = Resize(t, , , s)": dict(s=ints(1, 1, 12, 12)),
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(t, , , s)':
        dict(s=ints(1, 1, 12, 12)),
    'y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(t, w)': dict(w=normal(1, 1, 3, 3)),
    'y = MaxPool<auto_pad="SAME_LOWER", strides=[2, 2], kernel_shape=[3, 3]>(t)': {},
    "y = ConvTranspose<output_shape=[6, 6], strides=[2, 2]>(t, w)": dict(w=normal(1, 1, 3, 3)),
}  # fmt: skip


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("body", [*SIZED, "y = Add(t, w)"])
def test_a_size_that_onnx_infers_wrongly_is_not_used(pool, body):
    weights, x = SIZED.get(body, dict(w=normal(3, 3))), normal(1, 1, 5, 5)
    pooling = f"{pool}<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"
    t = backend.run_model(model(f"y = {pooling}", 19), x).y
    alone = model(f"t = Identity(x); {body}", 19, x="float[1, 1, 3, 3]", **weights)
    (want,) = onnxruntime.InferenceSession(alone.SerializeToString()).run(None, {"x": t})
    assert_close(
        backend.run_model(model(f"t = {pooling}; {body}", 19, x="float[1, 1, 5, 5]", **weights), x).y, want
    )


@pytest.mark.parametrize("body", SIZED)
def test_a_size_that_is_built_in_is_checked(body):
    prepared = backend.prepare(model(f"t = Relu(x); {body}", x="float[1, 1, 3, 3]", **SIZED[body]))
    for _ in range(3):
        prepared.run(normal(1, 1, 3, 3))
    with pytest.raises(RecaffeError, match=r"call for \(.*3, 3\) here, not \(1, 1, 4, 4\)"):
        prepared.run(normal(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("body", "declared"),
    [
        ("y = Softmax<axis=1>(x)", "2, 3, 1"),
        ("y = Softmax<axis=1>(x)", "2, 3"),
        ("y = Unsqueeze(x, last)", "2, 3"),
        ("y = MatMul(x, x)", "3, 3"),
    ],
)
def test_a_rank_or_a_size_of_one_that_is_built_in_is_checked(body, declared):
    with pytest.raises(RecaffeError, match="the shapes that the model declares"):
        backend.run_model(model(body, x=f"float[{declared}]", last=ints(-1)), normal(2, 3, 3))


def test_a_check_is_no_part_of_the_plan():
    def plan(resize):
        body = f"a = Conv(x, w); b = {resize}; y = Conv(b, w)"
        init, predict = from_onnx(model(body, x=FIXED, w=normal(4, 4, 3, 3), s=TWICE, to=ints(2, 4, 10, 14)))
        own = workspace_on("NUMBA", x=normal(2, 4, 7, 9))
        own.run_net_once(init)
        own.create_net(predict)
        own.run_net(predict.name)
        return own, [kernel for kernel in kernels(own, "g") if kernel != "fused"]

    own, checked = plan("Resize(a, , , to)")
    assert checked == plan("Resize(a, , s)")[1] and any("NUMBA" in kernel for kernel in checked)
    own.feed_blob("x", normal(2, 4, 8, 9))
    with pytest.raises(RecaffeError, match="the shapes that the model declares"):
        own.run_net("g")


def test_a_product_with_weights_follows_the_real_rank():
    x, w = normal(2, 1, 3), normal(3, 4)
    assert_close(backend.run_model(model("y = MatMul(x, w)", x="float[2, 3]", w=w), x).y, x @ w)


@pytest.mark.parametrize(
    ("shape", "wanted", "allowzero", "result"),
    [
        ((2, 0, 4), (0, 0, 2, 2), 0, (2, 0, 2, 2)),
        ((2, 0, 4), (0, -1), 0, (2, 0)),
        ((0, 4, 7), (0, 0, 7), 0, (0, 4, 7)),
        ((0, 4, 7), (0, -1), 0, (0, 28)),
        ((0, 4, 7, 7), (0, 4, 0), 1, (0, 4, 0)),
        ((0, 4), (3, 0), 1, (3, 0)),
        ((0, 4), (3, 0), 0, None),
        ((2, 4), (0, 4), 1, None),
    ],
)
def test_zeros_in_a_new_shape(shape, wanted, allowzero, result):
    x, node = np.zeros(shape, "f4"), helper.make_node("Reshape", ["x", "s"], ["y"], allowzero=allowzero)
    source = model(f"y = Reshape<allowzero={allowzero}>(x, s)", x="float[]", s=ints(*wanted))
    for run in (lambda: backend.run_model(source, x), lambda: backend.run_node(node, [x, ints(*wanted)])):
        if result:
            assert run().y.shape == result
        else:
            with pytest.raises(RecaffeError, match="cannot reshape"):
                run()


@pytest.mark.parametrize(("opset", "dtype"), [(6, "f4"), (7, "f4"), (9, "f4"), (10, "?"), (13, "?")])
def test_the_type_of_a_dropout_mask(opset, dtype):
    mask = backend.run_model(model("z, y = Dropout(x)", opset, x="float[2]"), normal(2)).y
    np.testing.assert_array_equal(mask, np.ones(2, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_layers_keep_every_digit_of_an_integer(dtype):
    a, b = np.array([[np.iinfo(dtype).max // 64, -3], [5, 7]], dtype), np.array([[1, 2], [3, -4]], dtype)
    for kind, inputs, attributes, want in [
        ("MatMul", [a, b], {}, a @ b),
        ("MatMul", [a[0], b[0]], {}, a[0] @ b[0]),
        ("MatMul", [np.stack([a, b]), b[0]], {}, np.stack([a, b]) @ b[0]),
        ("Gemm", [a, b, b[0]], dict(transA=1, transB=1, alpha=2.0), 2 * a.T @ b.T + b[0]),
        ("Relu", [a], {}, np.maximum(a, 0)),
        ("PRelu", [a, b[0]], {}, np.where(a < 0, a * b[0], a)),
    ]:
        node = helper.make_node(kind, list("abc")[: len(inputs)], ["y"], **attributes)
        np.testing.assert_array_equal(backend.run_node(node, inputs).y, want, strict=True)


X, C = normal(2, 3, 3, 3), np.float32([1, 2, 3])
PLANES = C[:, None, None]
OLD = [
    (6, "y = Add<broadcast=1>(x, c)", X + C),
    (6, "y = Sub<broadcast=1, axis=1>(x, c)", X - PLANES),
    (1, "y = Mul<broadcast=1, axis=2, consumed_inputs=[0, 0]>(x, c)", X * C[:, None]),
    (6, "a = Abs(x); y = Pow<broadcast=1, axis=1>(a, c)", abs(X) ** PLANES),
    (6, "y = Less<broadcast=1, axis=1>(x, c)", X < PLANES),
    (1, "y = PRelu(x, c)", np.where(X < 0, X * PLANES, X)),
    (6, "y = BatchNormalization<epsilon=0.0, is_test=1>(x, c, c, c, c)", (X - PLANES) * PLANES**0.5 + PLANES),
    (8, "y = BatchNormalization<epsilon=0.0, spatial=0>(x, c, c, c, c)", (X - PLANES) * PLANES**0.5 + PLANES),
    (1, "r = Reshape<shape=[-1, 3]>(x); y = Gemm<broadcast=1>(r, w, c)", X.reshape(-1, 3) * C + C),
    (1, 'y = Cast<to="INT32">(x)', X.astype("i4")),
    (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
    (1, "y = Pad<paddings=[0, 0, 1, 1, 0, 0, 1, 1]>(x)", np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)])),
    (1, "y = GlobalLpPool<p=1.0>(x)", abs(X).sum((2, 3), keepdims=True)),
    (1, "a, y = Split<axis=0>(x)", X[1:]),
    (1, 's = Constant<value=float[2] {1, 2}>(); a, y = Split<axis=2>(x, s)', X[:, :, 1:]),
    (1, 'n = Constant<value=float {2}>(); a = Constant<value=float {1}>(); y = Tile(x, n, a)',
     np.tile(X, (1, 2, 1, 1))),
    (6, "y = AveragePool<kernel_shape=[3, 3]>(x)", X.mean((2, 3), keepdims=True)),
    (6, "y = Upsample<height_scale=2.0, width_scale=3.0>(x)", X.repeat(2, 2).repeat(3, 3)),
    (1, 'r = Relu(x); y = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[1, 1], strides=[2, 2]>(r)',
     X.clip(0)[..., ::2, ::2]),
    (1, "y = ImageScaler<scale=2.0, bias=[1.0, 2.0, 3.0]>(x)", 2 * X + PLANES),
    (9, "y = ImageScaler(x)", X),
    (7, "y = Affine<alpha=0.5, beta=2.0>(x)", X / 2 + 2),
    (7, "y = Crop<border=[1, 0, 0, 2]>(x)", X[..., :1, 1:]),
    (7, "y = Crop<border=[0, 1, 0, 0], scale=[1, 2]>(x)", X[..., 1:2, :2]),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "body", "want"), OLD, ids=[body for _, body, _ in OLD])
def test_old_forms(opset, body, want):
    y = backend.run_model(model(body, opset, x="float[2, 3, 3, 3]", c=C, w=np.diag(C)), X).y
    assert y.dtype == want.dtype
    assert_close(y, want)


def with_functions(call):
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17, "mine": 1]>
        g (float[N] x) => (float[N] y) {{ y = mine.{call} }}
        <domain: "mine", opset_import: ["": 17]> Leak <slope: float = 0.5> (a, top) => (b)
        {{ c = LeakyRelu<alpha: float = @slope>(a) b = Clip(c, , top) }}
        <domain: "mine", opset_import: ["": 17, "mine": 1]> Both <k> (a) => (b)
        {{ c = mine.Leak<slope: float = @k>(a) d = mine.Leak(a) b = Add(c, d) }}
        <domain: "mine", opset_import: ["mine": 1]> Forever (a) => (b) {{ b = mine.Forever(a) }}
        <domain: "mine", opset_import: ["": 17]> Odd (a) => (b) {{ b = Det(a) }}
    """)


@pytest.mark.parametrize(
    ("call", "want"), [("Leak(x)", [-2, 2]), ("Leak(x, x)", [-4, 2]), ("Both<k=2.0>(x)", [-10, 4])]
)
def test_a_models_functions_are_written_out(call, want):
    assert backend.run_model(with_functions(call), np.float32([-4, 2])).y.tolist() == want


@pytest.mark.parametrize(
    ("call", "fault"),
    [("Forever(x)", "call themselves"), ("Odd(x)", "no translation for Det"), ("Odd(x, x)", "has 1 inputs")],
)
def test_a_fault_in_a_function_is_explained(call, fault):
    with pytest.raises(UntranslatableError, match=fault):
        from_onnx(with_functions(call))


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
        "y = If<then_branch = t () => (float e) { e = Det(d) },"
        "else_branch = f () => (float g) { g = Relu(d) }>(on)",
        on=np.bool_(True),
    )
    with pytest.raises(UntranslatableError) as caught:
        from_onnx(source)
    assert "no translation for Det, other.Thing; Dropout at 'd': training mode" in str(caught.value)
    assert "Softmax" not in caught.value.operators and not backend.is_compatible(source)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (model("y = Relu(z)"), "reads 'z', which nothing before it gives"),
        (model("z = Relu(x)"), "output 'y'"),
        (model("y = Relu<knee=1>(x)"), "Relu at 'y': it is not valid: .*knee"),
        (model("y = MaxPool<kernel_shape=[2, 2], pads=[1]>(x)"), "MaxPool at 'y': it is not valid"),
        (model("y = Dropout<is_test=0>(x)", 6), "training mode"),
        (model("y = Crop(x)", 7), "Crop at 'y': it is not valid: .*border"),
        (model('y = Cast<to="WORD">(x)', 1), "Cast at 'y': it is not valid"),
        (model("y = Gelu(x)", 1), "Gelu at 'y': it is not valid"),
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


def test_external_data_is_read_through_the_links_of_a_cache(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(external)
    (snapshot / "weights").symlink_to(external.with_name("weights").rename(external.with_name("digest")))
    assert backend.run_model(snapshot / "model.onnx", np.float32([1, 1, 2])).y.tolist() == [5, 7, 12]
    external.with_name("digest").symlink_to(external.with_name("digest").rename(tmp_path / "elsewhere"))
    with pytest.raises(FormatError, match="outside the model's folder"):
        from_onnx(snapshot / "model.onnx")


def test_a_prepared_model_has_a_workspace_with_the_old_functions():
    prepared = backend.prepare(model("y = Mul(x, w)", x="float[N]", w=np.float32([2])))
    prepared.run(np.float32([3]))
    own, before = prepared.workspace, workspace.Workspaces()
    assert sorted(own.Blobs()) == ["w", "x", "y"] and own.HasBlob("w")
    assert own.FetchBlob("y") == own.fetch_blob("y") == 6
    own.FeedBlob("w", np.float32([5]))
    assert prepared.run(np.float32([3])).y == 15
    with pytest.raises(RecaffeError, match="missing"):
        own.FetchBlob("missing")
    assert (workspace.Blobs(), workspace.Workspaces()) == ([], before)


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
    value_info = {"x": (TensorProto.FLOAT, (1, 2)), "y": (TensorProto.FLOAT, (1, 1))}
    exported = frontend.caffe2_net_to_onnx_model(predict, init, value_info)
    assert [end.name for end in exported.graph.input] == ["x"]
    nets = backend.Caffe2Backend.onnx_graph_to_caffe2_net(exported)
    assert workspace.Predictor(*nets).run([np.float32([[1, 10]])])[0].tolist() == [[32]]


@pytest.mark.parametrize(
    "module", ["recaffe.runtime.onnx", "caffe2.python.onnx.backend", "caffe2.python.onnx.frontend"]
)
def test_without_the_package_it_says_what_to_install(module):
    script = f"import sys; sys.modules['onnx'] = None; import {module}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'recaffe[onnx]'" in done.stderr
