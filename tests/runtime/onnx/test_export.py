"""Exported models give recaffe's results in ONNX Runtime, and again once they are imported."""

import json

import numpy as np
import onnx
import pytest
from helpers import assert_close, kernels, net, normal, op, positive, workspace_on
from onnx_checks import check, dimensions, exported, fills, in_onnx_runtime, loaded, results, session
from samples import sample, samples

from recaffe.operators import OPERATORS, Spec
from recaffe.operators.math.reductions import Reduction
from recaffe.proto import NetDef, RecaffeError, save_net
from recaffe.runtime.cli import main
from recaffe.runtime.graph.parsing import parse_operator
from recaffe.runtime.onnx import UntranslatableError, declared_inputs, from_onnx, to_onnx, workspace_to_onnx
from recaffe.runtime.onnx.writer import RULES


def more_samples():
    x = normal(2, 4, 7, 8)
    yield sample("MaxPool", x, kernel=3, stride=2, legacy_pad=3)
    yield sample("AveragePool", x, kernel=3, stride=3, pad=1, legacy_pad=3, count_include_pad=1)
    yield sample("AveragePool", x, kernel=2, stride=3, legacy_pad=2)
    yield sample("Conv", x, normal(3, 4, 2, 3), stride=2, legacy_pad=2)
    yield sample("Conv", x, normal(3, 4, 2, 3), pad=1, legacy_pad=1)
    yield sample("Sub", x, normal(4, 7), broadcast=1, axis=1)
    yield sample("Div", x, positive(8), broadcast=1, axis_str="W")
    yield sample("FC", x, normal(5, 7, 8), normal(1, 5), axis=2)
    yield sample("FC", x, normal(5, 8), normal(5), axis=3)
    yield sample("FCTransposed", x, normal(8, 5), axis=-1)
    yield sample("Softmax", x, axis=2)
    yield sample("OnnxCumulative", x, np.int64(-2), reducer="Prod")
    yield sample("OnnxCumulative", x, np.int64([0]), reducer="Prod", exclusive=1, reverse=1)
    for direction in ("LEFT", "RIGHT"):
        yield sample(
            "OnnxBitShift", np.int16([[-9], [300], [-1]]), np.int16([0, 2, 9, 70]), direction=direction
        )
    yield sample("OnnxQuantize", x, positive(4, 1, 8) / 50, np.full((4, 1, 8), 9, "u1"))
    yield sample("OnnxDequantize", np.int8(9 * x), positive(7, 1), np.full((7, 1), -3, "i1"))
    yield sample("RoIPool", x, np.float32([[1, 0, 1, 5, 6], [0, 2, 2, 3, 7]]), pooled_h=2, pooled_w=3)


SAMPLES = [s for s in (*samples(3), *more_samples()) if OPERATORS[s.definition.type].type_name in RULES]
QUANTIZED = {s.definition.type for s in SAMPLES if "Int8" in s.definition.type}  # in their own file
RANDOM = {"UniformFill", "GaussianFill"}
SAMPLES = [s for s in SAMPLES if s.definition.type not in QUANTIZED | RANDOM]
NAMES = [f"{each.definition.type}-{index}" for index, each in enumerate(SAMPLES)]


def refusal(each):
    """The reason to expect, for a sample whose arguments ONNX cannot express."""
    op, inputs = parse_operator(each.definition), list(each.feeds.values())
    kind, given = op.type_name, op.arguments()
    reasons = {
        "it is training": kind in ("Dropout", "SpatialBN") and not op.is_test,
        "take no lengths": isinstance(op, Reduction) and len(inputs) > 1,
        "rotated boxes": given.get("rotated") or (kind == "GenerateProposals" and inputs[3].shape[1] == 5),
        "give no indices": kind == "MaxPoolWithIndex" and op.global_pooling,
        "no match_outer": given.get("match_outer"),
        "a spatial axis": kind == "InstanceNorm" and inputs[0].ndim == 2,
        "max mode": kind == "RoIAlign" and op.mode == "max",
        "one sampling ratio": "sampling_ratio_h" in given,
        "own convention": kind == "RoIPool" and "rounding" in given,
        "type string": any(x.dtype == object for x in inputs),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@pytest.mark.parametrize("each", SAMPLES, ids=NAMES)
def test_each_operator_goes_there_and_back(each):
    arrays = {name: x.astype("i8") if x.dtype == "u4" else x for name, x in each.feeds.items()}
    feeds = {name: arrays.pop(name) for name in list(arrays)[:1]}
    if issubclass(OPERATORS[each.definition.type], Reduction):
        feeds["x0"] = feeds["x0"] + 1  # or else the sum of all is 0
    predict = net(each.definition, outputs=["y0"])
    if reason := refusal(each):
        with pytest.raises(UntranslatableError, match=f"at 'y0': .*{reason}"):
            check(fills(**arrays), predict, feeds)
    else:
        check(fills(**arrays), predict, feeds)


def test_every_rule_is_tried():
    """Those for loops are tried in test_loops.py and test_export_control.py."""
    tried = {OPERATORS[s.definition.type].type_name for s in SAMPLES if not refusal(s)}
    assert {kind for kind in RULES if kind in OPERATORS} == tried | {"RecurrentNetwork", *QUANTIZED, *RANDOM}


@pytest.mark.parametrize(
    ("kind", "arguments", "mean", "deviation"),
    [("UniformFill", dict(min=2.0, max=8.0), 5, 3**0.5), ("GaussianFill", dict(mean=-1.0, std=3.0), -1, 3)],
)
def test_random_values_are_drawn_in_each_run(kind, arguments, mean, deviation):
    predict = net(
        op(kind, "x", "y", extra_shape=[100], **arguments), op(kind, "", "z", shape=[2]), outputs=["y", "z"]
    )
    predict.op[0].device_option.random_seed = 7
    model = exported(NetDef(), predict, {"x": normal(1, 2)})
    runtime, feeds = session(model), {"x": normal(50, 2)}
    (y, z), (second, _) = (runtime.run(None, feeds) for _ in range(2))
    assert (y.shape, z.shape) == ((50, 2, 100), (2,)) and (y != second).any()
    limit = 5 * deviation / 100  # five standard errors of 10,000 draws
    assert abs(y.mean() - mean) < limit and abs(y.std() - deviation) < limit
    again = exported(*from_onnx(model), feeds)
    assert np.array_equal(in_onnx_runtime(again, feeds)[0], y)


@pytest.mark.parametrize(("kind", "function"), [("Log1p", np.log1p), ("OnnxExpm1", np.expm1)])
def test_functions_that_are_spelled_out_keep_their_digits(kind, function):
    x = np.float32([0, 1e-20, -3e-8, 2e-5, -0.3, -1, 7, 80, np.inf])
    (y,) = in_onnx_runtime(exported(NetDef(), net(op(kind, "x", "y")), {"x": x}), {"x": x})
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(y, function(x), 1e-6)


def classifier():
    """It reuses names, works in place, and has the legacy forms of padding and broadcasting."""
    weights = dict(
        w1=normal(8, 3, 3, 3), b1=normal(8), w2=normal(8, 8, 1, 1), w3=normal(5, 256), b3=normal(5)
    )
    weights |= dict(
        gain=positive(8), shift=normal(8, seed=1), mean=normal(8, seed=2), var=positive(8, seed=3)
    )
    predict = net(
        op("PadImage", "data", "x", pad=1, mode="reflect"),
        op("Conv", "x w1 b1", "x", kernel=3),
        op("SpatialBN", "x gain shift mean var", "x", is_test=1),
        op("Mul", "x gain", "x", broadcast=1, axis=1),
        op("Relu", "x", "x"),
        op("MaxPool", "x", "pool", kernel=3, stride=2, legacy_pad=3),
        op("Conv", "pool w2", "x", kernel=1),
        op("Sum", "x pool", "x"),
        op("Relu", "x", "x"),
        op("Concat", "x pool", "x sizes"),
        op("Dropout", "x", "x mask", is_test=1),
        op("FC", "x w3 b3", "scores"),
        op("Softmax", "scores", "prob"),
        outputs=["prob", "scores"],
    )
    return fills(data=normal(1), **weights), predict


def test_the_batch_is_left_free():
    model = check(*classifier(), {"data": normal(1, 3, 8, 8)}, {"data": normal(5, 3, 8, 8)})
    assert dimensions(model.graph.input) == {"data": ["batch", 3, 8, 8]}
    assert dimensions(model.graph.output) == {"prob": ["batch", 5], "scores": ["batch", 5]}
    assert declared_inputs(model) == {"data": Spec((1, 3, 8, 8))}


def test_a_net_with_a_fixed_batch_declares_it():
    model = check(
        NetDef(), net(op("Reshape", "x", "y old", shape=[3, 4]), outputs=["y"]), {"x": normal(2, 6)}
    )
    assert dimensions(model.graph.input) == {"x": [2, 6]}


@pytest.mark.parametrize("shape", [[-1, 2], [0, -1], [-1]])
@pytest.mark.parametrize("batch", [4, 9])
def test_a_slice_that_hides_the_batch_does_not_fix_later_sizes(shape, batch):
    predict = net(
        op("Slice", "x", "t", starts=[0, 0], ends=[4, -1]),
        op("Reshape", "t", "y old", shape=shape),
        outputs=["y"],
    )
    model = check(NetDef(), predict, *({"x": normal(n, 6)} for n in (batch, 1, 2, 20)))
    assert dimensions(model.graph.output)["y"][0] == 0  # neither a number nor the batch


@pytest.mark.parametrize(
    "last",
    [
        op("MaxPool", "t", "y", kernel=2, stride=2, legacy_pad=2),
        op("ChannelShuffle", "t", "y", group=2),
        op("LayerNorm", "t", "y mean std", axis=2),
        op("TopK", "t", "y places", k=3),
    ],
    ids=lambda last: last.type,
)
def test_a_free_size_may_be_on_any_axis(last):
    predict = net(op("Transpose", "x", "t", axes=[3, 1, 2, 0]), last, outputs=["y"])
    model = check(NetDef(), predict, *({"x": normal(n, 2, 4, 1)} for n in (4, 2, 7)))
    assert dimensions(model.graph.input) == {"x": ["batch", 2, 4, 1]}


def test_a_batch_that_the_nodes_depend_on_is_fixed():
    last = op("MaxPool", "t", "y", kernel=2, stride=2, dilation=2, legacy_pad=2)
    predict = net(op("Transpose", "x", "t", axes=[3, 1, 2, 0]), last, outputs=["y"])
    assert dimensions(check(NetDef(), predict, {"x": normal(4, 2, 4, 1)}).graph.input) == {"x": [4, 2, 4, 1]}
    with pytest.raises(UntranslatableError, match="MaxPool at 'y': it needs a size that is free"):
        to_onnx(NetDef(), predict, {"x": Spec((4, 2, 4, 1))}, {"x": ["n", 2, 4, 1]})


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("MaxPool", dict(kernel=3, stride=2, legacy_pad=3)),
        ("MaxPool", dict(kernel=2, stride=2, pad=1, legacy_pad=3)),
        ("AveragePool", dict(kernel=3, stride=3, pad=1, legacy_pad=3)),
        ("AveragePool", dict(kernel=3, stride=2, pad=1, legacy_pad=3, count_include_pad=1)),
        ("AveragePool", dict(kernel=3, stride=2, legacy_pad=2)),
        ("Conv", dict(stride=2, legacy_pad=2)),
        ("Conv", dict(dilation=2, legacy_pad=2)),
        ("Conv", dict(stride=2, legacy_pad=1)),
        ("ChannelShuffle", dict(group=2)),
    ],
)
def test_the_sizes_that_are_named_are_free(kind, arguments, order):
    def laid_out(*shape):
        return shape if order == "NCHW" else (shape[0], *shape[2:], shape[1])

    predict = net(op(kind, "x w" if kind == "Conv" else "x", "y", order=order, **arguments), outputs=["y"])
    feeds = ({"x": normal(*laid_out(n, 4, 5 + n, 12 - n))} for n in (1, 2, 3))
    dims = {"x": list(laid_out("n", 4, "h", "w"))}
    model = check(fills(w=normal(*laid_out(2, 4, 3, 3))), predict, *feeds, dims=dims)
    assert dimensions(model.graph.input) == dims and dimensions(model.graph.output)["y"][0] == "n"


@pytest.mark.parametrize(
    ("dims", "fault"),
    [
        ({"date": ["n", 3, 8, 8]}, "not an input .did you mean 'data'"),
        ({"data": ["n", 3, 8]}, "do not fit its shape"),
        ({"data": ["n", 3, 8, 9]}, "do not fit its shape"),
    ],
)
def test_wrong_dims_are_explained(dims, fault):
    with pytest.raises(RecaffeError, match=fault):
        to_onnx(*classifier(), {"data": Spec((1, 3, 8, 8))}, dims)


def test_transposes_between_nhwc_layers_cancel():
    predict = net(
        op("Conv", "x w", "a", kernel=3, pad=1, order="NHWC"),
        op("Relu", "a", "a"),
        op("Conv", "a w", "b", kernel=3, pad=1, order="NHWC"),
        op("Sum", "a b", "b"),
        op("Concat", "a b", "c sizes", order="NHWC"),
        op("MaxPool", "c", "y", kernel=2, order="NHWC"),
        outputs=["y"],
    )
    model = check(fills(w=normal(3, 3, 3, 3)), predict, {"x": normal(2, 5, 6, 3)})
    assert [node.op_type for node in model.graph.node].count("Transpose") == 2
    inner = dimensions(onnx.shape_inference.infer_shapes(model).graph.value_info)
    assert all(inner[name][1:3] == [5, 6] for name in inner.keys() & set("abc"))  # or it is not that blob


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ("Mul Add", []),
        ("Add Mul", ["Mul"]),
        ("Mul Mul", ["Mul"]),
        ("Add Add", ["Add"]),
        ("Mul Add Mul", ["Mul"]),
    ],
)
def test_a_layer_norm_takes_over_one_scale_and_then_one_shift(steps, left):
    predict = net(
        op("LayerNorm", "x", "y mean std"), *(op(kind, "y w", "y") for kind in steps.split()), outputs=["y"]
    )
    model = check(fills(w=normal(4)), predict, {"x": normal(2, 4)})
    assert [node.op_type for node in model.graph.node] == ["LayerNormalization", *left]


def test_a_shared_weight_is_stored_once():
    layers = (op("FC", f"x {w}", "x", axis=2) for w in "wvw")
    predict = net(*layers, op("Relu", "x", "y"), outputs=["y"])
    model = check(fills(w=normal(20, 20), v=normal(20, 20, seed=1)), predict, {"x": normal(2, 3, 20)})
    assert len(model.graph.initializer) == 2


def test_a_large_constant_is_computed_and_not_stored():
    predict = net(op("Expand", "w shape", "mask"), op("Add", "x mask", "y"), outputs=["y"])
    model = check(fills(w=normal(1), shape=np.int64([300, 300])), predict, {"x": normal(1, 1, 1)})
    assert model.ByteSize() < 1000


def test_weights_that_are_fed_keep_their_size():
    feeds = {"x": normal(2, 3, 4), "w": normal(5, 4)}
    model = check(
        NetDef(), net(op("FC", "x w", "y", axis=2), outputs=["y"]), feeds, feeds | {"x": normal(3, 3, 4)}
    )
    assert dimensions(model.graph.input) == {"x": ["batch", 3, 4], "w": [5, 4]}


def test_an_empty_tensor_takes_a_zero_for_a_size():
    check(NetDef(), net(op("Reshape", "x", "y old", shape=[0, 3]), outputs=["y"]), {"x": normal(2, 0)})


def test_inputs_and_weights_may_be_outputs():
    predict = net(op("Mul", "x w", "y"), outputs=["x", "y", "w", "z"])
    predict.external_input[:] = ["x", "z", "w"]
    model = check(fills(w=normal(3)), predict, {"x": normal(2, 3), "z": normal(4)})
    assert list(dimensions(model.graph.output)) == ["x", "y", "w", "z"]


def test_an_imported_copy_has_the_same_plan():
    nets, feeds = classifier(), {"data": normal(2, 3, 8, 8)}
    again = from_onnx(to_onnx(*nets, {"data": Spec((1, 3, 8, 8))}))
    original, copy = (kernels(loaded(*pair, feeds, "NUMBA")) for pair in (nets, again))
    assert copy == original
    assert any("NUMBA" in kernel for kernel in copy)


def test_arithmetic_on_shapes_follows_the_batch():
    predict = net(
        op("Shape", "x", "shape"),
        op("Slice", "shape", "rows", starts=[0], ends=[1]),
        op("GivenTensorInt64Fill", "", "rest", shape=[1], values=[-1]),
        op("Concat", "rows rest", "flat sizes", axis=0),
        op("Reshape", "x flat", "y old"),
        op("Reshape", "y old", "z other"),
        outputs=["y", "z", "sizes"],
    )
    check(NetDef(), predict, {"x": normal(1, 2, 3)}, {"x": normal(4, 2, 3)})


def test_what_follows_from_the_batch_size_is_not_built_in():
    check(NetDef(), net(op("IsEmpty", "x", "y"), outputs=["y"]), {"x": normal(1, 3)}, {"x": normal(0, 3)})


def test_a_batch_of_one_is_not_taken_for_a_scalar():
    predict = net(op("ReduceBackMean", "x", "m"), op("Sub", "x m", "y", broadcast=1, axis=0), outputs=["y"])
    check(NetDef(), predict, {"x": normal(1, 3)}, {"x": normal(3, 3)})


def test_outputs_that_copy_an_input_or_each_other():
    predict = net(op("Copy", "x", "a"), op("Relu", "x", "b"), op("Alias", "b", "c"), outputs=["c", "a", "b"])
    assert list(dimensions(check(NetDef(), predict, {"x": normal(2, 3)}).graph.output)) == ["c", "a", "b"]


def test_an_output_that_overwrites_the_input_is_renamed():
    model = to_onnx(NetDef(), net(op("Relu", "x", "x"), outputs=["x"]), {"x": Spec((2,))})
    assert model.graph.output[0].name != "x"
    assert in_onnx_runtime(model, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]


def test_the_weights_may_come_from_a_workspace():
    predict = net(op("Mul", "x w", "y"), outputs=["y"])
    model = workspace_to_onnx(workspace_on("REFERENCE", w=np.float32([2, 3])), predict, {"x": Spec((1, 2))})
    assert in_onnx_runtime(model, {"x": np.float32([[1, 10]])})[0].tolist() == [[2, 30]]


def test_all_obstacles_are_listed_at_once():
    predict = net(
        op("Dropout", "x", "a mask"),
        op("Mystery", "a", "b"),
        op("Softmax", "b", "c"),
        op("If", "c", "d", then_net=net(op("Riddle", "c", "d"))),
        op("Enigma", "x", "unused"),
        outputs=["d"],
    )
    with pytest.raises(UntranslatableError) as caught:
        to_onnx(NetDef(), predict, {"x": Spec((1, 2))})
    assert "no translation for Enigma, Mystery, Riddle; Dropout at 'a': it is training" in str(caught.value)
    assert "Softmax" not in caught.value.operators


@pytest.mark.parametrize(
    ("inputs", "fault"),
    [
        ({"date": Spec((1, 3, 8, 8))}, "no input 'date' .did you mean 'data'"),
        ({"data": Spec((1, 4, 8, 8))}, "#1 Conv .* x has 4 channels"),
    ],
)
def test_wrong_inputs_are_explained(inputs, fault):
    with pytest.raises(RecaffeError, match=fault):
        to_onnx(*classifier(), inputs)


def test_an_input_without_a_shape_is_named():
    with pytest.raises(RecaffeError, match="does not fill b; give the shape"):
        to_onnx(NetDef(), net(op("Add", "a b", "y")), {"a": Spec((1,))})


@pytest.fixture
def export(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("init.pb", "predict.pb")]
    for definition, path in zip(classifier(), paths):
        save_net(definition, path)

    def run(*options, output="model.onnx", status=0):
        assert main(["export", *paths, "--output", str(tmp_path / output), "--force", *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_the_command_checks_an_input_that_is_also_an_output(export, tmp_path):
    predict = classifier()[1]
    predict.external_output[:] = ["data", predict.op[-1].output[0]]
    save_net(predict, tmp_path / "predict.pb")
    assert '"data"' in export("--shape", "data=1,3,8,8", "--json")


def test_the_command_writes_and_checks(export, tmp_path):
    report = json.loads(export("--shape", "data=1,3,8,8", "--json"))
    assert report["inputs"] == {"data": ["batch", 3, 8, 8]}
    assert list(report["errors"]) == ["prob", "scores"] and max(report["errors"].values()) < 1e-4
    onnx.checker.check_model(tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", normal(2, 3, 8, 8))
    assert "ONNX Runtime differs from recaffe by" in export("--input", str(tmp_path / "x.npy"))


def test_the_command_fails_when_onnx_runtime_disagrees(export, monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", RULES["Sigmoid"])
    assert "ONNX Runtime's prob is off by more than 0.0001" in export("--shape", "1,3,8,8", status=1)
    assert '"errors": null' in export("--shape", "1,3,8,8", "--no-check", "--json")


@pytest.mark.parametrize(("shift", "status"), [(1.0, 0), (9.0, 1)])
def test_the_command_lets_a_byte_be_rounded_the_other_way(export, tmp_path, monkeypatch, shift, status):
    scale = RULES["Scale"]
    monkeypatch.setitem(RULES, "Scale", lambda g, op, x: g("Add", scale(g, op, x), shift))
    predict = net(op("Scale", "data", "x", scale=240.0), op("Cast", "x", "y", to=6), outputs=["y"])
    save_net(predict, tmp_path / "predict.pb")
    assert ("off by more than 0.01" if status else "by 0.004") in export("--shape", "1,99", status=status)


def test_the_command_explains_mistakes(export):
    assert "as in --shape data=" in export(status=1)
    assert "would replace the model" in export("--shape", "1,3,8,8", output="init.pb", status=1)


def test_optimize_writes_an_onnx_file(export, tmp_path):
    first, second = str(tmp_path / "first.onnx"), str(tmp_path / "second.ONNX")
    nets = [str(tmp_path / name) for name in ("init.pb", "predict.pb")]
    assert main(["optimize", *nets, "--shape", "1,3,8,8", "--output", first]) == 0
    assert main(["optimize", first, "--output", second]) == 0
    assert (
        main(["optimize", first, "--output", second])
        == main(["optimize", first, "--output", first, "--force"])
        == 1
    )
    feeds = {"data": normal(3, 3, 8, 8)}
    for model in (onnx.load(path, "protobuf") for path in (first, second)):
        assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
        assert dimensions(model.graph.input) == {"data": ["batch", 3, 8, 8]}
        for got, want in zip(in_onnx_runtime(model, feeds), results(*classifier(), feeds), strict=True):
            assert_close(got, want, 1e-4)


def test_the_command_keeps_what_an_onnx_file_leaves_free(tmp_path, capsys):
    dims = {"x": ["n", 2, "h", "w"]}
    predict = net(op("MaxPool", "x", "y", kernel=3), outputs=["y"])
    onnx.save(to_onnx(NetDef(), predict, {"x": Spec((1, 2, 4, 4))}, dims), tmp_path / "a.onnx")
    command = ["export", str(tmp_path / "a.onnx"), "--output", str(tmp_path / "b.onnx"), "--force"]
    for more, note in (([], "does not run with 1 for n and h and w"), (["--shape", "3,2,5,6"], "by 0 of")):
        assert main([*command, *more]) == 0 and note in capsys.readouterr().out
        assert dimensions(onnx.load(tmp_path / "b.onnx").graph.input) == dims


def test_the_command_keeps_a_rank_that_only_the_file_tells(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (float[6] x, int64[n] shape) => (float[a, b] y) { y = Reshape(x, shape) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a.onnx")
    assert main(["export", str(tmp_path / "a.onnx"), "--output", str(tmp_path / "b.onnx"), "--no-check"]) == 0
    assert dimensions(onnx.load(tmp_path / "b.onnx").graph.output) == {"y": [0, 0]}
