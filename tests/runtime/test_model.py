"""Model: named arrays in, named arrays out."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, net, normal, op

from recaffe.operators import Spec
from recaffe.proto import save_net
from recaffe.runtime import Model, TensorType
from recaffe.runtime.graph.writing import fill_for
from recaffe.runtime.onnx import to_onnx

F4, W, FC = np.dtype("f4"), normal(4, 3, 1, 1), normal(5, 4)
INIT = net(fill_for("w", W), fill_for("fc", FC), fill_for("calls", np.zeros(1, "f4")))
LAYERS = (
    op("Conv", "x w", "conv"),
    op("AveragePool", "conv", "pooled", global_pooling=1),
    op("FC", "pooled fc", "y"),
)
PREDICT, X = net(*LAYERS), normal(2, 3, 6, 6)


def expected(x, fc=FC):
    return x.mean((2, 3)) @ W[:, :, 0, 0].T @ fc.T


def test_it_loads_a_pair_of_nets_or_an_onnx_model_and_tells_their_types(tmp_path):
    save_net(INIT, tmp_path / "init.pb")
    save_net(PREDICT, tmp_path / "predict.pbtxt")
    exported = to_onnx(INIT, PREDICT, {"x": Spec(X.shape)})
    (tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    for sources, size in (
        ((tmp_path / "init.pb", tmp_path / "predict.pbtxt"), None),
        ((tmp_path / "model.onnx",), 6),
        ((exported,), 6),
    ):
        model = Model(*sources)
        assert model.inputs == {"x": TensorType(F4, (None, 3, size, size))}
        assert (
            model.outputs == {"y": TensorType(F4, (None, 5))} and str(model.outputs["y"]) == "float32 (?, 5)"
        )
        assert_close(model.run(x=X)["y"], expected(X))
    with pytest.raises(RuntimeError, match=r"an init net and a predict net, .*or one"):
        Model(tmp_path / "init.pb")


def test_a_size_that_a_later_layer_fixes_is_not_shown_as_free():
    init = net(*INIT.op, fill_for("wide", normal(2, 4 * 6 * 6)), fill_for("x", X))
    model = Model(init, net(LAYERS[0], op("FC", "conv wide", "y")))
    assert model.inputs["x"].shape == (None, 3, 6, 6)


def test_it_keeps_nothing_from_one_call_to_the_next():
    model = Model(INIT, net(*LAYERS, op("Scale", "calls", "calls", bias=1.0), outputs=["y", "calls"]))
    for fc in (FC, 2 * FC, FC, FC):
        outputs = model.run({"x": X} if fc is FC else {"x": X, "fc": fc})
        assert_close(outputs["y"], expected(X, fc))
        assert outputs["calls"] == 1
    with pytest.raises(RuntimeError, match="the input 'x' is missing; the model takes: x"):
        model.run()
    with pytest.raises(RuntimeError, match=r"no input 'xx'.*'x'"):
        model.run(xx=X)


def test_outputs_share_memory_with_nothing():
    model = Model(INIT, net(*LAYERS, op("Alias", "y", "same")), outputs=["y", "same", "x", "fc", "pooled"])
    x = X.copy()
    for output in (first := model.run(x=x)).values():
        output += 1
    later = [model.run(x=x) for _ in range(6)]
    assert (x == X).all() and (later[-1]["fc"] == FC).all()
    assert_close(first["same"], expected(X) + 1)
    arrays = [y for outputs in (first, *later) for y in outputs.values()]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])


def test_any_array_will_do_and_a_large_one_is_not_copied():
    model, x = Model(INIT, PREDICT), normal(1, 3, 300, 300)
    x.flags.writeable = False
    for form in (x, x[:, :, ::2], np.asfortranarray(x), x.astype(">f4")):
        assert_close(model.run(x=form)["y"], expected(form.astype("f4")), 1e-4)
    model.run(x=x)
    tracemalloc.start()
    model.run(x=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_threads_and_other_processes_get_their_own_answers():
    model, inputs = (
        pickle.loads(pickle.dumps(Model(INIT, PREDICT))),
        [normal(k % 4, 3, 5, k + 2) for k in range(40)],
    )
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(inputs, pool.map(lambda x: model.run(x=x), inputs)):
            assert_close(outputs["y"], expected(x))
