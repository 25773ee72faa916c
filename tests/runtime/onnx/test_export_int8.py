"""Int8 nets, exported with QuantizeLinear and DequantizeLinear."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import net, normal, op, workspace_on
from onnx_checks import exported, in_onnx_runtime
from samples import int8, onnx_forms

from recaffe.operators import Spec
from recaffe.operators.quantized import integers, quantized_type
from recaffe.runtime.onnx import from_onnx, workspace_to_onnx
from recaffe.runtime.onnx.writer import RULES


def both_ways(predict, weights, feeds):
    """The model, and the first output in ONNX Runtime and in recaffe."""
    workspace = workspace_on("REFERENCE", **weights)
    model = workspace_to_onnx(workspace, predict, {name: Spec.of(x) for name, x in feeds.items()})
    onnx.checker.check_model(model, full_check=True)
    for name, x in feeds.items():
        workspace.feed_blob(name, x)
    workspace.run_net_once(predict)
    got = in_onnx_runtime(model, {name: stored(x) for name, x in feeds.items()})[0]
    return model, got, stored(workspace.fetch_blob(predict.external_output[0]))


def stored(x):
    return integers(x) if x.dtype.names else x


def samples(batch):
    return [s for module in (int8, onnx_forms) for s in module.samples(batch) if "Int8" in s.definition.type]


@pytest.mark.parametrize("batch", [3, 0])
@pytest.mark.parametrize("index", range(len(samples(1))))
def test_each_operator_is_within_a_rounding(index, batch):
    definition, arrays, *_ = samples(batch)[index]
    assert definition.type in RULES or not arrays
    feeds = {name: arrays.pop(name) for name in list(arrays)[:1]}
    _, got, want = both_ways(net(definition, outputs=["y0"]), arrays, feeds)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    # Only a value at or next to a half may go the other way. The means of a pool are often halves.
    steps = np.abs(got.astype(float) - want)
    assert steps.max(initial=0) <= (got.dtype == np.uint8) and steps.sum() <= 0.02 * steps.size


def classifier(spread):
    def weights(*shape):
        values = 128 + np.clip(normal(*shape) * spread / 2, -spread, spread - 1)
        return values.astype("u1").view(quantized_type("u1", 0.3 / spread, 128))

    def layer(kind, inputs, y, scale=0.05, zero_point=0, **arguments):
        return op(f"Int8{kind}", inputs, y, Y_scale=scale, Y_zero_point=zero_point, order="NHWC", **arguments)

    predict = net(
        op("NCHW2NHWC", "x", "pixels"),
        layer("Quantize", "pixels", "q", 0.03, 128),
        layer("ConvRelu", "q w1 b1", "a", kernel=3, pad=1),
        layer("Conv", "a w2 b1", "b", zero_point=120, kernel=1),
        layer("SumRelu", "a b", "c"),
        layer("Concat", "a c", "d"),
        layer("MaxPool", "d", "e", kernel=2, stride=2),
        layer("FC", "e w3", "f", 0.2, 128),
        op("Int8Dequantize", "f", "y"),
        outputs=["y"],
    )
    return predict, dict(
        w1=weights(8, 3, 3, 3), b1=int8.bias(8), w2=weights(8, 1, 1, 8), w3=weights(5, 3, 3, 16)
    )


@pytest.mark.parametrize(
    ("spread", "stored_as"), [(64, onnx.TensorProto.INT8), (128, onnx.TensorProto.UINT8)]
)
def test_a_whole_net_runs_on_onnx_runtimes_integer_kernels(spread, stored_as, tmp_path):
    model, got, want = both_ways(*classifier(spread), {"x": normal(2, 3, 6, 6)})
    assert np.ptp(want) > 10 * 0.2 and np.abs(got - want).max() < 1.5 * 0.2  # a step of the output is 0.2
    assert [node.op_type for node in model.graph.node].count("Transpose") == 1  # as the FC's weights are NHWC
    assert {w.data_type for w in model.graph.initializer if len(w.dims) > 1} == {stored_as}

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert fused >= {"QLinearConv", "QLinearAdd", "QGemm"} and not fused & {"Conv", "Add", "Gemm"}


@pytest.mark.parametrize("layer", ["Conv<pads = [1, 1, 1, 1]>", "MatMul"])
@pytest.mark.parametrize("last", ["QuantizeLinear(c, s, z)", "Identity(c)"])
def test_imported_weights_stay_in_8_bits_with_a_scale_for_each_channel(layer, last):
    shape, axis = ((4, 3, 3, 3), 0) if "Conv" in layer else ((5, 4), 1)
    source = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 3, 5, 5] x) => (float[n, ?, 5, ?] y) <float s = {{0.05}}, uint8 z = {{128}}> {{
            q = QuantizeLinear(x, s, z)
            a = DequantizeLinear(q, s, z)
            b = DequantizeLinear<axis = {axis}>(w, scales)
            c = {layer}(a, b)
            d = {last}
            y = {"DequantizeLinear(d, s, z)" if "Quantize" in last else "Identity(d)"}
        }}""")
    weights = dict(w=np.int8(15 * normal(*shape)), scales=np.float32([0.01, 0.02, 0.005, 0.013]))
    source.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    feeds = {"x": normal(2, 3, 5, 5)}
    model = exported(*from_onnx(source), feeds)
    assert [w.data_type for w in model.graph.initializer if len(w.dims) > 1] == [onnx.TensorProto.INT8]
    (got,), (want,) = in_onnx_runtime(model, feeds), in_onnx_runtime(source, feeds)
    assert np.ptp(want) > 1 and np.abs(got - want).max() < 1.5 * 0.05  # a step of the output
