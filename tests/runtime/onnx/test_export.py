"""Exported models give recaffe's results in ONNX Runtime, and again once they are imported."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_close, kernels, net, normal, op, positive, workspace_on
from onnx import helper
from samples import sample, samples

from recaffe.operators import OPERATORS, Spec
from recaffe.operators.math.reductions import Reduction
from recaffe.proto import NetDef, RecaffeError, save_net
from recaffe.runtime.cli import main
from recaffe.runtime.graph.parsing import parse_operator
from recaffe.runtime.graph.writing import fill_for
from recaffe.runtime.onnx import UntranslatableError, declared_inputs, from_onnx, to_onnx, workspace_to_onnx
from recaffe.runtime.onnx.writer import RULES


def in_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def loaded(init, predict, feeds, engine="REFERENCE"):
    workspace = workspace_on(engine)
    workspace.run_net_once(init)
    for name, x in feeds.items():
        workspace.feed_blob(name, x)
    workspace.create_net(predict)
    workspace.run_net(predict.name)
    return workspace


def results(init, predict, feeds):
    return list(map(loaded(init, predict, feeds).fetch_blob, predict.external_output))


def fills(**weights):
    return net(*map(fill_for, weights, weights.values()), name="init")


def check(init, predict, feeds, *other_feeds):
    model = to_onnx(init, predict, {name: Spec.of(x) for name, x in feeds.items()})
    onnx.checker.check_model(model, full_check=True)
    runners = [lambda given: results(*from_onnx(model), given), lambda given: in_onnx_runtime(model, given)]
    if any(n.op_type == "LRN" and helper.get_node_attr_value(n, "size") % 2 == 0 for n in model.graph.node):
        runners.pop()  # ONNX Runtime has only odd sizes
    for given in (feeds, *other_feeds):
        expected = results(init, predict, given)
        for outputs in (run(given) for run in runners):
            for got, want in zip(outputs, expected, strict=True):
                assert got.dtype == want.dtype
                assert_close(got, want, 1e-4)
    return model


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
    yield sample("Softmax", x, axis=2)
    yield sample("RoIPool", x, np.float32([[1, 0, 1, 5, 6], [0, 2, 2, 3, 7]]), pooled_h=2, pooled_w=3)


SAMPLES = [s for s in (*samples(3), *more_samples()) if OPERATORS[s.definition.type].type_name in RULES]
NAMES = [f"{each.definition.type}-{index}" for index, each in enumerate(SAMPLES)]


def refusal(each):
    """The reason to expect, for a sample whose arguments ONNX cannot express."""
    op, inputs = parse_operator(each.definition), list(each.feeds.values())
    kind, given = op.type_name, op.arguments()
    reasons = {
        "it is training": kind in ("Dropout", "SpatialBN") and not op.is_test,
        "take no lengths": isinstance(op, Reduction) and len(inputs) > 1,
        "depend on the data": given.get("input_as_shape"),
        "no match_outer": given.get("match_outer"),
        "a spatial axis": kind == "InstanceNorm" and inputs[0].ndim == 2,
        "max mode": kind == "RoIAlign" and op.mode == "max",
        "one sampling ratio": "sampling_ratio_h" in given,
        "own convention": kind == "RoIPool" and "rounding" in given,
        "larger than the axis": kind == "TopK" and (op.k or inputs[1].item()) > inputs[0].shape[op.axis],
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
    assert set(RULES) == {OPERATORS[s.definition.type].type_name for s in SAMPLES if not refusal(s)}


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


def dimensions(declared):
    return {
        end.name: [d.dim_param or d.dim_value for d in end.type.tensor_type.shape.dim] for end in declared
    }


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
def test_a_batch_that_the_nodes_depend_on_is_fixed(last):
    predict = net(op("Transpose", "x", "t", axes=[3, 1, 2, 0]), last, outputs=["y"])
    assert dimensions(check(NetDef(), predict, {"x": normal(4, 2, 4, 1)}).graph.input) == {"x": [4, 2, 4, 1]}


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
    assert "no translation for Enigma, If, Mystery, Riddle; Dropout at 'a': it is training" in str(
        caught.value
    )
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


def test_the_command_explains_mistakes(export):
    assert "as in --shape data=" in export(status=1)
    assert "would replace the model" in export("--shape", "1,3,8,8", output="init.pb", status=1)
