"""Recurrent layers and control flow, to and from ONNX. ONNX Runtime is the judge."""

import numpy as np
import onnxruntime
import pytest
from helpers import ENGINES, assert_close, normal, workspace_on
from onnx import checker, helper, parser
from onnx_checks import dimensions, in_onnx_runtime

from caffe2.python import gru_cell, rnn_cell
from caffe2.python.model_helper import ModelHelper
from recaffe.operators import Spec
from recaffe.runtime.onnx import from_onnx, to_onnx, workspace_to_onnx

LENGTHS = np.int32([4, 1, 3])


def agrees_with_onnx_runtime(model, *feeds, engines=("REFERENCE",)):
    init, predict = from_onnx(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    specs = {name: Spec.of(x) for name, x in feeds[0].items()}
    again = to_onnx(init, predict, specs, dimensions(model.graph.input))
    checker.check_model(again, full_check=True)
    for feed in feeds:
        for got, want in zip(in_onnx_runtime(again, feed), session.run(None, feed), strict=True):
            assert_close(got, want, 2e-5)
    for engine in engines:
        blobs = workspace_on(engine)
        blobs.run_net_once(init)
        blobs.create_net(predict)
        for feed in feeds:
            for name, value in feed.items():
                blobs.feed_blob(name, value)
            blobs.run_net(predict.name)
            for name, want in zip(predict.external_output, session.run(None, feed), strict=True):
                assert_close(blobs.fetch_blob(name), want, 2e-5, name)


def parsed(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", {}),
        ("LSTM", {"activations": ["HardSigmoid", "Softsign", "Relu"] * 2,
                  "activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.6]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
    ],
)  # fmt: skip
@pytest.mark.parametrize("has_lengths", [False, True])
def test_both_directions_of_a_layer_import(kind, attributes, has_lengths):
    gates, states = {"LSTM": (4, "hc"), "GRU": (3, "h"), "RNN": (1, "h")}[kind]
    feeds = {"x": normal(4, 3, 2), "w": normal(2, gates * 5, 2), "r": normal(2, gates * 5, 5) / 2}
    feeds |= {"b": normal(2, gates * 10), "n": LENGTHS} | {s: normal(2, 3, 5, seed=ord(s)) for s in states}
    inputs = [name if has_lengths or name != "n" else "" for name in feeds]
    outputs, feeds = ["y", *(f"last_{s}" for s in states)], {k: x for k, x in feeds.items() if k in inputs}
    node = helper.make_node(kind, inputs, outputs, hidden_size=5, direction="bidirectional", **attributes)
    ends = (
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, 1, None) for name in outputs],
    )
    model = helper.make_model(
        helper.make_graph([node], "g", *ends), ir_version=9, opset_imports=[helper.make_opsetid("", 17)]
    )
    agrees_with_onnx_runtime(model, feeds, engines=ENGINES[: 1 + (not attributes)])


def test_branches_in_a_loop_see_every_enclosing_graph():
    model = parsed("""g (float[2] x, int64 n, float limit) => (float[2] y, float[N, 2] every)
    <bool yes = {1}> {
        y, every = Loop(n, yes, x) <body = b (int64 i, bool c, float[2] v)
                                   => (bool more, float[2] w, float[2] seen) {
            total = ReduceSum<keepdims = 0>(v)
            more = Less(total, limit)
            w = If(more) <then_branch = t () => (float[2] a) {
                    two = Constant<value = float {2}>()
                    big = Greater(total, two)
                    a = If(big) <then_branch = u () => (float[2] k) { k = Add(v, x) },
                                 else_branch = e () => (float[2] k) { k = Mul(v, two) }>
                }, else_branch = f () => (float[2] a) { a = Neg(v) }>
            seen = Identity(v)
        }>
    }""")
    feeds = [{"x": np.float32([0.25, 0.5]), "n": np.array(n), "limit": np.array(6, "f")} for n in (2, 50)]
    agrees_with_onnx_runtime(model, *feeds)


def test_a_scan_goes_either_way_along_any_axis():
    model = parsed("""g (float[2] s, float[2, T] x, float[T, 2] z) => (float[2] y, float[2, T] every) {
        y, every = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] v, float[2] p, float[2] q) => (float[2] w, float[2] seen) {
                scaled = Mul(v, p)
                w = Add(scaled, q)
                seen = Sub(w, s)
            }>
    }""")
    feeds = [{"s": normal(2), "x": normal(2, steps), "z": normal(steps, 2)} for steps in (3, 6, 1)]
    agrees_with_onnx_runtime(model, *feeds, engines=ENGINES)


def exported(layer, lengths, declared=slice(0, 2), **arguments):
    model = ModelHelper("net")
    outputs = layer(model, "x", lengths, None, 2, [6, 5], "s", forward_only=True, **arguments)
    model.net.AddExternalOutput(*outputs[declared], *outputs[3:])
    blobs = workspace_on("REFERENCE")
    blobs.run_net_once(model.InitProto())
    for seed, name in enumerate(blobs.blobs()):
        blobs.feed_blob(name, normal(*blobs.fetch_blob(name).shape, seed=seed) / 2)
    inputs = {"x": Spec((4, 3, 2))} | ({"n": Spec.of(LENGTHS).like()} if lengths else {})
    return model.Proto(), blobs, workspace_to_onnx(blobs, model.Proto(), inputs)


@pytest.mark.parametrize(("lengths", "drops"), [(None, False), ("n", False), ("n", True)])
@pytest.mark.parametrize(
    ("kind", "layer", "arguments"),
    [
        ("LSTM", rnn_cell.LSTM, {"forget_bias": 1.0}),
        ("GRU", gru_cell.GRU, {}),
        ("GRU", gru_cell.GRU, {"linear_before_reset": True}),
        ("RNN", rnn_cell.BasicRNN, {"activation": "relu"}),
    ],
)
def test_the_standard_cells_export_as_onnxs_layers(kind, layer, arguments, lengths, drops):
    definition, blobs, model = exported(layer, lengths, drop_states=drops, **arguments)
    assert [node.op_type for node in model.graph.node].count(kind) == 2
    gives_the_same(definition, blobs, model, lengths)


def gives_the_same(definition, blobs, model, lengths):
    feeds = {"x": normal(6, 3, 2)} | ({"n": np.int32([6, 0, 3])} if lengths else {})
    for name, value in feeds.items():
        blobs.feed_blob(name, value)
    blobs.run_net_once(definition)
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for name, got in zip(definition.external_output, found, strict=True):
        assert_close(got, blobs.fetch_blob(name), 2e-5, name)


@pytest.mark.parametrize(("lengths", "drops"), [(None, False), ("n", False), ("n", True)])
@pytest.mark.parametrize(("layer", "outputs"), [(rnn_cell.MILSTM, 2), (rnn_cell.LSTM, 3)])
def test_what_onnxs_layers_cannot_do_is_a_loop(layer, outputs, lengths, drops):
    """They have no other cells, and give no cell state but the last."""
    definition, blobs, model = exported(layer, lengths, slice(0, outputs), drop_states=drops)
    assert {"Loop", "LSTM"} & {node.op_type for node in model.graph.node} == {"Loop"}
    gives_the_same(definition, blobs, model, lengths)
