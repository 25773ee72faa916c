"""`compare`, as a function and as a command."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import MODEL, W, X
from helpers import ROOT, net, normal, op

from recaffe.operators import Spec, operator_type
from recaffe.operators.cpu import NUMBA
from recaffe.proto import RecaffeError, save_net
from recaffe.runtime import optimize_model
from recaffe.runtime.cli import main
from recaffe.runtime.comparison import compare
from recaffe.runtime.onnx import to_onnx
from recaffe.runtime.writing import fill_for

WEIGHTS = {
    "w": W,
    "b": normal(4),
    "v": np.float32([1, 2, 3, 4]),
    "w2": normal(4, 4, 1, 1),
    "b2": normal(4, seed=1),
}
LAYERS = [
    op("Conv", "data w b", "a"),
    op("SpatialBN", "a v v v v", "a", is_test=1),
    op("Relu", "a", "a"),
    op("Conv", "a w2 b2", "c"),
    op("Relu", "c", "c"),
    op("MaxPool", "c", "y", kernel=2),
]
FED = {"data": X}


def model(layers=LAYERS, **changed):
    return net(*(fill_for(*item) for item in (WEIGHTS | changed).items())), net(*layers)


def with_one(array, value):
    changed = array.copy()
    changed.flat[1] = value
    return changed


def said(comparison):
    return " ".join(comparison.findings)


def results(comparison):
    return [layer.result for layer in comparison.layers]


@pytest.mark.parametrize("against", ["reference", "cuda", "onnxruntime"])
def test_every_write_is_compared_though_it_is_fused_or_overwritten(against, monkeypatch):
    monkeypatch.setenv("RECAFFE_GPU", "emulate")
    found = compare(model(), against, FED)
    assert found.agrees and results(found) == ["agrees"] * 6
    assert max(layer.error for layer in found.layers) < 1e-5


def test_a_changed_weight_is_traced_to_its_layer():
    found = compare(model(), model(b2=with_one(WEIGHTS["b2"], 9)), FED)
    assert results(found) == ["agrees"] * 3 + ["differs"] * 3
    assert (found.agrees, found.first_difference.label, list(found.weights)) == (False, "#3", ["b2"])
    assert "Its weight 'b2' is off" in said(found)
    assert compare(model(), model(b2=with_one(WEIGHTS["b2"], 9)), FED, tolerance=2).agrees


def test_a_kernel_that_is_wrong_only_when_fused_is_found(monkeypatch):
    kind = operator_type("Conv")
    kernel = NUMBA.kernels[kind]

    def forgetful(conv, ctx):
        ctx.epilogue, ctx.after = None, ()
        return kernel.lower(conv, ctx)

    monkeypatch.setitem(NUMBA.kernels, kind, replace(kernel, lower=forgetful))
    found = compare(model([op("Conv", "data w", "a"), op("Relu", "a", "a"), *LAYERS[3:]]), "reference", FED)
    assert (found.first_difference.label, found.first_difference.type) == ("#1", "Relu")
    assert "departs from the reference" in said(found)


def renamed(pair):
    init, predict = pair
    for each in (*init.op, *predict.op):
        each.input[:], each.output[:] = ([f"{name}!" for name in side] for side in (each.input, each.output))
    return pair


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda pair: tuple(vars(optimize_model(*pair)).values())[:2],
        lambda pair: to_onnx(*pair, {"data": Spec.of(X)}),
        renamed,
    ],
    ids=["folded", "exported", "renamed"],
)
def test_a_rewritten_model_agrees_until_a_weight_changes(rewrite):
    for sides in ((model(), rewrite(model())), (rewrite(model()), model())):
        found = compare(*sides, {"data!" if sides[0] == renamed(model()) else "data": X})
        assert found.agrees and results(found).count("agrees") >= 5
    assert compare(model(), rewrite(model(b2=WEIGHTS["b2"] + 1)), FED).first_difference.label == "#3"


@pytest.mark.parametrize(
    ("layers", "label", "cause"),
    [
        ([*LAYERS[:2], *LAYERS[3:]], "#2", "has a (SpatialBN #1) in its place"),
        ([*LAYERS[:4], op("Tanh", "c", "c"), LAYERS[5]], "#4", "has c (Tanh #4) in its place"),
        ([*LAYERS[:5], op("MaxPool", "c", "y", kernel=3)], "#5", "kernel is 2 against 3"),
        ([*LAYERS, op("Softmax", "y", "prob")], "#5", "has prob (Softmax #6) in its place"),
    ],
    ids=["missing", "replaced", "argument", "added"],
)
def test_a_different_layer_is_named(layers, label, cause):
    found = compare(model(), model(layers), FED)
    assert found.first_difference.label == label and cause in said(found)


@pytest.mark.parametrize(
    ("changed", "x", "label", "cause"),
    [
        ({"w2": with_one(WEIGHTS["w2"], np.nan)}, X, "#3", "its weight 'w2' had a NaN already"),
        ({}, with_one(X, np.nan), "#0", "its input 'data' had a NaN already"),
        ({"v": -WEIGHTS["v"]}, X, "#1", "its inputs and weights are finite"),
    ],
)
def test_a_nan_is_traced_to_where_it_starts(changed, x, label, cause):
    found = compare(model(**changed), "reference", {"data": x})
    assert (found.agrees, found.first_not_finite.label) == (False, label) and cause in said(found)


def test_a_mask_of_infinities_is_no_fault_and_hides_no_nan():
    layers, mask = [op("Add", "data mask", "a"), op("Softmax", "a", "p")], np.float32([[0, -np.inf, 0]])
    assert compare(model(layers, mask=mask), inputs={"data": normal(1, 3)}).agrees
    found = compare(model([*layers, op("Log", "data", "log")], mask=mask), inputs={"data": -np.ones((1, 3))})
    assert "an infinity is a (Add #0)" in said(found) and "a NaN is log (Log #2)" in said(found)


def test_magnified_rounding_is_no_fault_unless_it_reaches_an_output():
    layers = [
        op("Scale", "data", "a", bias=1000.0),
        op("Scale", "a", "d", bias=-1000.0),
        op("Add", "a d", "y"),
    ]
    x = np.float32([0.01, 0.02])
    a = np.nextafter(x + np.float32(1000), np.float32(2000))
    saved = {"data": x, "a": a, "d": a - np.float32(1000), "y": a + (a - np.float32(1000))}
    found = compare(model(layers), saved)
    assert found.agrees and results(found) == ["agrees", "inherits", "agrees"]
    assert compare(model(layers), saved, tolerance=1e-4).first_difference.name == "d"
    assert "only magnifies" in said(found := compare(model(layers[:2]), saved)) and not found.agrees
    assert compare(model(layers), saved | {"d": x * 2}).first_difference.name == "d"


def test_the_branch_that_runs_is_compared_layer_by_layer():
    def branching(**changed):
        body = net(op("TopK", "data", "top at", k=2), op("Mul", "top b", "top"), name="then")
        init, predict = model(
            [op("If", "go", [], then_net=body, else_net=net(op("Relu", "w", "top")))], **changed
        )
        return init, net(*predict.op, op("Relu", "top", "y"))

    fed = {"go": np.array(True), "data": normal(3, 5)}
    found = compare(branching(b=np.float32([1, 2])), branching(b=np.float32([1, 3])), fed)
    assert [layer.label for layer in found.layers] == ["#0 then_net #0", "#0 then_net #1", "#1"]
    assert found.first_difference.type == "Mul"


def test_8_bits_may_be_a_step_off_but_an_index_may_not():
    layers = [op("Int8Quantize", "data", "q", Y_scale=0.1, Y_zero_point=128), op("ArgMax", "data", "best")]
    x = np.float32([[0.1, 0.2, 0.3]])
    saved = {"data": x, "q": np.uint8([[129, 130, 132]]), "best": np.int64([[2]])}
    assert compare(model(layers), saved).agrees
    assert compare(model(layers), saved | {"q": x}).layers[0].error < 1e-6
    assert compare(model(layers), saved | {"q": np.uint8([[129, 130, 140]])}).first_difference.name == "q"
    assert compare(model(layers), saved | {"best": np.int64([[1]])}).first_difference.name == "best"


def test_random_weights_an_empty_batch_and_seeded_inputs():
    pair = net(op("GaussianFill", [], "w", shape=[4, 3, 3, 3])), net(op("Conv", "data w", "y"))
    with pytest.warns(UserWarning, match="'data' is 1x3x224x224"):
        assert compare(pair).agrees
    assert "all empty" in said(compare(pair, inputs={"data": Spec((0, 3, 6, 6))}))


def test_the_manuals_lines_save_what_compare_reads(tmp_path):
    (code,) = re.findall(
        r"```python\n([^`]*def save_blobs.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S
    )
    exec(code, scope := {})
    scope["save_blobs"](*model(b=WEIGHTS["b"] + 1), FED, tmp_path / "blobs.npz")
    assert results(compare(model(b=WEIGHTS["b"] + 1), tmp_path / "blobs.npz")) == ["agrees"] * 6
    found = compare(model(), tmp_path / "blobs.npz")
    assert (found.first_difference.label, list(found.weights)) == ("#0", ["b"])


def test_last_values_alone_say_where_it_may_start(recaffe):
    for name, each in zip(("i.pb", "p.pb", "other.pb"), (*model(), model(b=WEIGHTS["b"] + 1)[0])):
        save_net(each, name)
    recaffe("run other.pb p.pb --input x.npy --fetch '*' --output blobs.npz")
    assert "lack the input 'data'" in recaffe("compare i.pb p.pb --against blobs.npz", 1)
    found = compare(model(), "blobs.npz", FED)
    assert results(found)[:3] == ["not compared", "not compared", "differs"]
    assert "a (SpatialBN #1), a (Conv #0)" in said(found)


def test_the_command_prints_each_layer_and_exits_with_1_on_a_difference(recaffe, capsys):
    assert "3 of 3 layers agree" in recaffe(f"compare {MODEL} --input x.npy")
    save_net(net(fill_for("w", with_one(W, np.inf)), fill_for("v", np.ones(4, "f4"))), "other.pb")
    line = f"compare {MODEL} --against other.pb predict.pbtxt --shape 2,3,6,6"
    assert main(line.split()) == 1
    shown = capsys.readouterr().out
    (first,) = (each for each in shown.splitlines() if "first" in each)
    assert "conv (Conv #0)" in first and "\x1b" not in shown and "[y]\\x1b" in shown
    assert main([*line.split(), "--json"]) == 1
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (found["first_difference"]["name"], found["weights"]) == ("conv", {"w": None})


def test_an_onnx_file_runs_in_onnx_runtime_with_its_external_weights(tmp_path):
    exported, path = to_onnx(*model(), {"data": Spec.of(X)}), tmp_path / "m.onnx"
    onnx.save(exported, path, save_as_external_data=True, location="m.data", size_threshold=0)
    with pytest.warns(UserWarning, match="leaves batch free"):
        assert results(compare(path, "onnxruntime")) == ["agrees"] * 6


@pytest.mark.parametrize(
    ("against", "cause"),
    [
        ("refrence", "choose reference, cuda"),
        ("cuda", "no GPU to compare against: RECAFFE_GPU=cpu"),
        ("init.pb", "two files of another model"),
        ("cut.npz", "not a whole .npz"),
        ("none.npz", "cannot read none.npz"),
        ("other.npz", "no layer's output in common"),
        ("init.pb saving.pb", "--allow-files"),
        ("init.pb needy.pb", "in the other model, "),
    ],
)
def test_a_wrong_other_side_gets_one_line(recaffe, against, cause, monkeypatch):
    monkeypatch.setenv("RECAFFE_GPU", "cpu")
    np.savez("other.npz", z=X)
    Path("cut.npz").write_bytes(Path("other.npz").read_bytes()[:-30])
    save_net(net(op("Save", "w", [], db="out", db_type="minidb")), "saving.pb")
    save_net(net(op("Add", "data more", "y")), "needy.pb")
    (message,) = recaffe(f"compare {MODEL} --input x.npy --against {against}", 1).splitlines()
    assert cause in message


@pytest.mark.parametrize(("against", "name"), [("reference", "the reference"), (MODEL, "the other model")])
def test_the_model_may_come_after_the_other_side(recaffe, against, name):
    assert f"3 of 3 layers agree with {name}" in recaffe(f"compare --input x.npy --against {against} {MODEL}")


def test_an_output_is_compared_with_its_last_saved_value_however_that_is_numbered():
    saved = {"data": X, "y#10": -X, "y#9": X}
    assert compare(model([op("Negative", "data", "y")]), saved).agrees
    assert not compare(model([op("Copy", "data", "y")]), saved).agrees


def test_the_function_refuses_a_model_that_touches_files():
    with pytest.raises(RecaffeError, match="allow_files"):
        compare(model([op("Save", "w", [], db="out", db_type="minidb")]))
