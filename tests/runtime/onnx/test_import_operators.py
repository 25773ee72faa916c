"""Imported operators, in the forms that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, kernels, normal, positive
from onnx import helper, numpy_helper
from onnx_checks import in_onnx_runtime, loaded, results
from samples.onnx_forms import whole

from recaffe.proto import RecaffeError
from recaffe.runtime import Model
from recaffe.runtime.onnx import from_onnx


def model(body, feeds, opset=17, **weights):
    """Its output is y, and all its inputs' sizes are free. `ms` is ONNX Runtime's domain."""
    text = body.replace(";", "\n").replace("ms.", "com.microsoft.")
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(f"{header} g () => (y) {{ {text} }}")
    for name, x in feeds.items():
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        made.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * x.ndim))
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return made


def check(body, feeds, tolerance=1e-5, opset=17, **weights):
    source = model(body, feeds, opset, **weights)
    (got,), (want,) = results(*from_onnx(source), feeds), in_onnx_runtime(source, feeds)
    assert got.dtype == want.dtype
    assert_close(got, want, tolerance)


def small(*shape):
    """Signed weights of 7 bits, as ONNX Runtime's products of larger ones overflow without VNNI."""
    return whole(-64, 64, *shape, dtype="i1")


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("abcd,cde->eba", [(2, 3, 4, 5), (4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,k->kj", [(3, 2, 3), (4,)]),
        ("bA, Ac", [(2, 3), (3, 4)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_is_numpys(equation, shapes):
    feeds = {f"x{k}": normal(*shape, seed=k) for k, shape in enumerate(shapes)}
    source = model(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    assert_close(*results(*from_onnx(source), feeds), np.einsum(equation, *feeds.values()))


X, VECTORS = normal(2, 3, 8), dict(g=normal(8), b=normal(8, seed=1), c=normal(8, seed=2))
FUSED = [
    "y = ms.Gelu(x)",
    "y = ms.BiasGelu(x, b)",
    "y = ms.FastGelu(x)",
    "y = ms.FastGelu(x, b)",
    "y = ms.QuickGelu(x)",
    "y = ms.QuickGelu<alpha=1.0>(x)",
    "y = ms.FusedMatMul<alpha=0.5, transB=1>(x, z)",
    "y = ms.FusedMatMul<transA=1>(x, z)",
    "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)",
    "y = ms.FusedMatMul<transBatchA=1, transA=1, transBatchB=1>(x, z)",
    "y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1>(x, g)",
    "y = ms.SkipLayerNormalization(x, z, g)",
    "y = ms.SkipLayerNormalization<epsilon=0.1>(x, z, g, b, c)",
    "n, , , s = ms.SkipLayerNormalization(x, z, g, b, c); y = Mul(n, s)",
    "y = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, g, c)",
]


@pytest.mark.parametrize("body", FUSED)
def test_fused_operators(body):
    if "Simplified" in body and not onnx.defs.has("RMSNormalization"):
        pytest.skip("this release of onnx has no RMSNormalization to define it by")
    check(body, dict(x=X, z=normal(2, 3, 8, seed=1)), **VECTORS)


@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_an_extreme_over_an_axis_that_turns_out_empty(kind):
    check(f"y = Reduce{kind}<axes=[1]>(x)", dict(x=normal(2, 0)))


def test_a_signal_may_lack_its_last_axis():
    check("y = STFT(x, step, window)", dict(x=normal(2, 30)), step=np.int64(5), window=positive(8))


def test_the_quiet_bins_of_a_spectrum_keep_their_digits():
    feeds, window = dict(x=np.repeat(normal(50, 1), 8, 1)), 1 + normal(8) / 2**20
    source = model("y = STFT(x, step, window)", feeds, step=np.int64(8), window=window)
    (y,), want = results(*from_onnx(source), feeds), np.fft.rfft(feeds["x"].astype(float) * window)
    np.testing.assert_allclose(y[:, 0, :, 0] + 1j * y[:, 0, :, 1], want, 1e-6)


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("y = GatherElements(x, i)", [[2, 0]]),
        ("y = GatherND(x, i)", [[0, -4]]),
        ("y = ScatterElements<axis=1>(x, i, u)", [[0, 3]]),
        ("v = Squeeze(u); y = ScatterND(x, i, v)", [[0, 0], [-3, 0]]),
    ],
)
def test_a_kernel_refuses_an_index_out_of_range(body, indices):
    feeds = dict(x=normal(2, 3), i=np.int64(indices))
    with pytest.raises(RecaffeError, match="indices"):
        loaded(*from_onnx(model(body, feeds, u=normal(1, 2))), feeds, "NUMBA")


def test_masked_indexing_is_compiled_once_for_all_counts(compiled):
    """This is how PyTorch writes `x[x > 0] *= 2`."""
    body = "m = Greater(x, zero); n = NonZero(m); i = Transpose(n); v = GatherND(x, i); w = Add(v, v);"
    imported = Model(model(f"{body} y = ScatterND(x, i, w)", dict(x=X), zero=np.float32(0)))
    for seed in range(4):
        x = normal(2, 5 + seed, 8, seed=seed)
        assert_close(imported.run(x=x)["y"], np.where(x > 0, 2 * x, x))
    assert len(compiled) == 3  # the init net, and each side of NonZero


COUNT = 20_000
CHANCES = np.float32([0.1, 0.2, 0.7])
RANDOM = [
    # The mean and the standard deviation of what it draws.
    (f"RandomNormal<shape=[{COUNT}], mean=3.0, scale=2.0 SEED>()", "f4", 3, 2),
    (f"RandomUniform<shape=[{COUNT}], low=-1.0, high=5.0, dtype=11 SEED>()", "f8", 2, 3**0.5),
    ("RandomNormalLike<dtype=1 SEED>(x)", "f4", 0, 1),
    ("RandomUniformLike<high=12.0 SEED>(x)", "f4", 6, 12**0.5),
    ("Bernoulli<dtype=6 SEED>(x)", "i4", 0.2, 0.4),
    (f"Multinomial<sample_size={COUNT} SEED>(logs)", "i4", 1.6, 0.44**0.5),
]


@pytest.mark.parametrize(("call", "dtype", "mean", "deviation"), RANDOM)
def test_random_operators(call, dtype, mean, deviation):
    feeds = dict(x=np.full(COUNT, 0.2, "f4"))
    source = model(f"y = {call.replace('SEED', ', seed=7.0')}", feeds, logs=np.log(CHANCES)[None] + 5)
    imported = Model(source)
    first, second = (imported.run(feeds)["y"] for _ in range(2))
    assert (first.size, first.dtype) == (COUNT, dtype)
    # Five standard errors of the mean, and more than that of the deviation.
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=5 * deviation / COUNT**0.5)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(Model(source).run(feeds)["y"], first)


@pytest.mark.parametrize(
    ("layer", "w", "zero"),
    [
        ("MatMulInteger", small(6, 19), np.int8(0)),
        ("MatMulInteger", whole(0, 256, 6, 19, dtype="u1"), whole(100, 150, 19, dtype="u1")),
        (
            "ConvInteger<pads=[1, 0, 2, 1], strides=[2, 1]>",
            whole(0, 256, 5, 4, 3, 2, dtype="u1"),
            np.uint8(99),
        ),
        ("ConvInteger<pads=[1, 1, 1, 1], group=4>", whole(0, 256, 4, 1, 3, 3, dtype="u1"), np.uint8(7)),
    ],
)
def test_dynamic_quantization_is_exact_on_the_int8_kernels(layer, w, zero):
    body = f"q, s, z = DynamicQuantizeLinear(x); n = {layer}(q, w, z, zero); r = Cast<to=1>(n); y = Mul(r, s)"
    source = model(body, feeds := dict(x=normal(2, 4, 5, 6)), w=w, zero=zero)
    workspace = loaded(*from_onnx(source), feeds, "NUMBA")
    for x in (feeds["x"], positive(2, 4, 7, 6), -positive(3, 4, 5, 6), np.zeros((2, 4, 5, 6), "f4")):
        workspace.feed_blob("x", x)
        workspace.run_net("g")
        np.testing.assert_array_equal(workspace.fetch_blob("y"), *in_onnx_runtime(source, dict(x=x)))
    assert any("int8" in kernel for kernel in kernels(workspace, "g"))
    assert "REFERENCE" not in kernels(workspace, "g")


@pytest.mark.parametrize(
    "body",
    [
        "y = ms.DynamicQuantizeMatMul(x, w, scales)",
        "y = ms.DynamicQuantizeMatMul(x, w, scales, zeros, b)",
        "q, s, z = DynamicQuantizeLinear(x); y = ms.MatMulIntegerToFloat(q, w, s, scales, z, zeros, b)",
    ],
)
def test_fused_dynamic_products(body):
    check(body, dict(x=X), w=small(8, 5), scales=positive(5), zeros=small(5), b=normal(5))


@pytest.mark.parametrize("shape", [(2,), (2, 12)])
def test_a_dynamic_lstm_is_the_lstm_of_its_real_weights(shape):
    w, r = (whole(0, 128, 2, depth, 12, dtype="u1") for depth in (8, 3))
    scale, zero = positive(*shape) / 100, np.full(shape, 60, "u1")
    layer, feeds = 'LSTM<hidden_size=3, direction="bidirectional">', dict(x=X)
    source = model(
        f"y = ms.DynamicQuantize{layer}(x, w, r, b, , , , , s, z, s, z)",
        feeds, w=w, r=r, s=scale, z=zero, b=normal(2, 24),
    )  # fmt: skip
    w, r = ((np.float32(m).swapaxes(1, 2) - zero.reshape(2, -1, 1)) * scale.reshape(2, -1, 1) for m in (w, r))
    (want,) = in_onnx_runtime(model(f"y = {layer}(x, w, r, b)", feeds, w=w, r=r, b=normal(2, 24)), feeds)
    assert_close(*results(*from_onnx(source), feeds), want)
    # ONNX Runtime's own rounds the input as well, by up to 0.01 here.
    assert_close(*in_onnx_runtime(source, feeds), want, 0.05)


def requantized(x, y, zero="zero"):
    return f"{y}_q = QuantizeLinear({x}, step, {zero}); {y} = DequantizeLinear({y}_q, step, {zero});"


# Powers of two make the floats exact, so that every runtime has to round alike.
STEP, SCALES = np.float32(2**-4), np.float32([2**-8, 2**-9, 2**-7, 2**-8])
WEIGHTS = "w = DequantizeLinear<axis=0>(filters, scales); b = DequantizeLinear<axis=0>(bias, units);"
CONV = f"{WEIGHTS} c = Conv<pads=[1, 1, 1, 1]>(a, w, b);"
STATIC = [
    # Layers from a to r, and the operator that the last becomes.
    (f"{CONV} r = Identity(c)", "OnnxInt8Conv"),
    (f"{CONV} r = Relu(c)", "Int8Relu"),
    (f"{CONV} {requantized('c', 'd')} r = Add(d, d)", "OnnxInt8Add"),
    (f"{CONV} {requantized('c', 'd')} r = Concat<axis=1>(a, d)", "Int8Concat"),
    (f"{CONV} {requantized('c', 'd')} r = MaxPool<kernel_shape=[2, 3]>(d)", "Int8MaxPool"),
    (f"{CONV} {requantized('c', 'd')} r = Neg(d)", "Int8Dequantize"),
    ("w = DequantizeLinear(matrix, scales); r = MatMul(a, w)", "OnnxInt8FC"),
    ("c = QLinearConv(a_q, step, zero, filters, scales, none, step, zero, bias);"
     "r = DequantizeLinear(c, step, zero)", "OnnxInt8Conv"),
    ("c = QLinearMatMul(a_q, step, zero, matrix, scales, none, step, zero);"
     "d = ms.QLinearAdd(c, step, zero, c, step, zero, step, zero); r = DequantizeLinear(d, step, zero)",
     "OnnxInt8Add"),
]  # fmt: skip


@pytest.mark.parametrize("zero", [np.uint8(120), np.int8(-5)], ids=["uint8", "int8"])
@pytest.mark.parametrize(("layers", "kind"), STATIC, ids=[kind for _, kind in STATIC])
def test_static_quantization_stays_in_eight_bits(layers, kind, zero):
    constants = dict(step=STEP, scales=SCALES, units=STEP * SCALES, zero=zero, none=np.zeros(4, "i1"))
    constants |= dict(filters=small(4, 4, 3, 3), bias=whole(-999, 999, 4, dtype="i4"), matrix=small(6, 4))
    feeds = dict(x=normal(2, 4, 5, 6))
    source = model(f"{requantized('x', 'a')} {layers}; {requantized('r', 'y')}", feeds, **constants)
    init, predict = from_onnx(source)
    kinds = {each.type for each in predict.op}
    assert kind in kinds and not kinds & {"Conv", "FC"}
    (want,) = in_onnx_runtime(source, feeds)
    for engine in ("REFERENCE", "NUMBA"):
        np.testing.assert_array_equal(loaded(init, predict, feeds, engine).fetch_blob("y"), want)


@pytest.mark.parametrize(
    "layer",
    [
        "QGemm<transB=1, alpha=0.5>(q, step, zero, w, scales, none, bias, step, zero)",
        "QLinearConcat<axis=1>(step, zero, q, step, zero, q, unit, zero)",
        "QLinearMul(q, step, zero, q, step, zero, step, zero)",
        "QLinearLeakyRelu<alpha=0.25>(q, step, zero, step, zero)",
        "QLinearSigmoid(q, step, zero, step, zero)",
        "QLinearSoftmax<axis=0, opset=11>(q, step, zero, unit, lowest)",
        "QLinearSoftmax<axis=0, opset=13>(q, step, zero, unit, lowest)",
    ],
)
def test_onnx_runtimes_quantized_layers_are_within_a_step(layer):
    constants = dict(step=STEP, unit=np.float32(2**-8), zero=np.uint8(120), lowest=np.uint8(0), scales=SCALES)
    constants |= dict(w=small(4, 6), none=np.zeros(4, "i1"), bias=whole(-999, 999, 4, dtype="i4"))
    feeds = dict(x=normal(3, 6))
    source = model(f"q = ms.QuantizeLinear(x, step, zero); y = ms.{layer}", feeds, **constants)
    (got,), (want,) = results(*from_onnx(source), feeds), in_onnx_runtime(source, feeds)
    assert (got.shape, got.dtype) == (want.shape, want.dtype) and abs(got.astype(int) - want).max() <= 1
