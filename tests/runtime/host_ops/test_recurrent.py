"""RecurrentNetwork and its gradient, on both engines."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, workspace_on
from kernel_checks import references_run

from caffe2.python import core, gru_cell, recurrent, rnn_cell, workspace
from caffe2.python.gradient_checker import check_gradients
from caffe2.python.model_helper import ExtractPredictorNet, ModelHelper
from recaffe.proto import OperatorError
from recaffe.runtime import Model, optimize
from recaffe.runtime.execute import cache

CELLS = {
    "lstm": lambda m, **k: rnn_cell.LSTM(
        m, "x", "lengths", None, 3, [20, 5], "s", (0, 3), forget_bias=0.5, **k
    ),
    "gru": lambda m, **k: gru_cell.GRU(
        m, "x", "lengths", None, 3, [20, 5], "s", (0, 1), drop_states=True, **k
    ),
    "wide": lambda m, **k: rnn_cell.LSTM(m, "x", "lengths", None, 3, [128, 5], "s", (0, 3), **k),
    "norm": lambda m, **k: rnn_cell.LayerNormMILSTM(m, "x", "lengths", None, 3, 5, "s", (0, 3), **k),
    "basic": lambda m, **k: rnn_cell.BasicRNN(
        m, "x", "lengths", None, 3, 5, "s", (0, 1), activation="tanh", **k
    ),
}


def trained(build, **arguments):
    """A model with gradients, its weights, and the blobs to compare."""
    model = ModelHelper("m")
    every, *_, last = build(model, **arguments)
    loss = model.net.Add([model.net.SumElements(model.net.Sqr(y)) for y in (every, last)], "loss")
    grads = model.AddGradientOperators([loss])
    blobs = workspace_on("REFERENCE")
    blobs.run_net_once(model.InitProto())
    weights = {name: blobs.fetch_blob(name) for name in blobs.blobs()}
    weights |= {str(name): normal(*weights[name].shape, seed=k) / 4 for k, name in enumerate(model.params)}
    model.Proto().name = "net"
    return model, weights, list(map(str, [every, last, *(grads[name] for name in ["x", *model.params])]))


def batch(steps, size):
    return {
        "x": normal(steps, size, 3),
        "lengths": np.int32([steps, 0, steps // 2, steps, 1][:size]).clip(0, steps),
    }


def results(blobs, names, **feeds):
    for name, value in feeds.items():
        blobs.feed_blob(name, value)
    blobs.run_net("net")
    return [blobs.fetch_blob(name) for name in names]


def created(engine, definition, **feeds):
    blobs = workspace_on(engine, **feeds)
    blobs.create_net(definition)
    return blobs


@pytest.mark.parametrize("cell", CELLS)
def test_compiled_loops_agree_with_the_reference_at_any_size(cell):
    model, weights, names = trained(CELLS[cell])
    plain, fast = (created(engine, model.Proto(), **weights) for engine in ENGINES)
    for size in [(4, 3), (7, 5), (1, 1), (0, 3), (4, 0)]:
        for name, got, want in zip(names, *(results(each, names, **batch(*size)) for each in (fast, plain))):
            assert_close(got, want, 5e-5, name)
            assert 0 not in size or not want.any()
    assert results(fast, names[:1], **batch(0, 3))[0].shape == (0, 3, 5)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_loop_is_its_steps_written_out(cell):
    initial = {
        f"h{k}": normal(1, 3, n, seed=k) for k, n in enumerate([20, 20, 5, 5] if cell == "lstm" else [20, 5])
    }
    layer = rnn_cell.LSTM if cell == "lstm" else gru_cell.GRU
    found, graded = [], (0, 3 if cell == "lstm" else 1)
    for unroll in (None, 4):
        model, weights, names = trained(
            lambda m, **k: layer(m, "x", "lengths", list(initial), 3, [20, 5], "s", graded, **k),
            static_rnn_unroll_size=unroll,
        )
        blobs = created("REFERENCE", model.Proto(), **weights, **initial)
        found.append(
            results(blobs, [*names, *(str(model.grad_map[name]) for name in initial)], **batch(4, 3))
        )
    for got, want in zip(*found, strict=True):
        assert_close(got, want)


def test_a_new_length_or_batch_is_only_bound_and_no_step_runs_in_python():
    model, weights, names = trained(CELLS["lstm"])
    blobs = created("NUMBA", model.Proto(), **weights)
    results(blobs, [], **batch(9, 3))
    with mock.patch.object(cache, "compile_partition") as compiling, references_run() as types:
        for size in [(12, 3), (40, 4), (100, 2)]:
            assert results(blobs, names[-1:], **batch(*size))[0].any()
    assert not compiling.called
    assert len(types) < 60 and not {"Scan", "FC", "LSTMUnit", "LSTMUnitGradient"} & set(types)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gradient_in_a_net_of_its_own_sees_the_same_dropout(engine):
    def build(model):
        cells = [rnn_cell.LSTMCell(size, 5, 0, False, name="cell") for size in (3, 5)]
        cells[0] = rnn_cell.DropoutCell(cells[0], 0.5, is_test=False)
        return rnn_cell.MultiRNNCell(cells).apply_over_sequence(model, "x", "lengths", None, (4, 7))[1][4:]

    model, weights, names = trained(build)
    model.Proto().device_option.random_seed = 3
    together, apart = (
        created(engine, model.Proto(), **weights),
        workspace_on(engine, **weights, **batch(4, 3)),
    )
    first, again = (results(together, names, **batch(4, 3)) for _ in range(2))
    for each in model.Proto().op:
        each.device_option.random_seed = 3
        apart.run_operator_once(each)
    assert not np.array_equal(first[0], again[0])
    for name, want in zip(names, first):
        assert_close(apart.fetch_blob(name), want, 5e-5, name)


def summing(*operators, inputs=(("row", "x"),), **arguments):
    """A net whose state `before` becomes `after`."""
    outer, step = core.Net("net"), core.Net(net(*operators, name="step"))
    step.Proto().name = "step"
    recurrent.recurrent_net(outer, step, inputs, [("before", "start")], {"before": "after"}, "t", **arguments)
    outer.Proto().name = "net"
    return outer.Proto()


def test_gradients_pass_overwritten_blobs_several_inputs_and_tables():
    steps = [
        op("Gather", "table ids", "found"),
        op("Mul", "row before", "after"),
        op("Mul", "after found", "after"),
    ]
    definition = summing(
        *steps, op("Mul", "after other", "after"), inputs=[("row", "x"), ("ids", "i"), ("other", "z")]
    )
    feeds = {"x": normal(3, 2, 4), "z": normal(3, 2, 4, seed=1), "start": normal(4), "table": normal(5, 4)}
    feeds = {name: x.astype("f8") for name, x in feeds.items()} | {"i": np.int32([[0, 4], [4, 4], [1, 2]])}
    assert sorted(check_gradients(definition.op, feeds, ["after_all"])) == ["start", "table", "x", "z"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_may_branch_and_have_shapes_that_depend_on_data(engine):
    late = op("If", "is_late", "row", then_net=net(op("Negative", "row", "row")))
    steps = [op("GT", "t limit", "is_late"), late, op("Add", "before row", "after")]
    blobs = workspace_on(engine, x=np.ones((5, 1, 1), "f"), start=np.zeros(1, "f"), limit=np.int32([2]))
    blobs.run_net_once(summing(*steps, forward_only=True))
    assert blobs.fetch_blob("after_all").ravel().tolist() == [1, 2, 3, 2, 1]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("cell", ["lstm", "basic"])
def test_a_length_beyond_the_input_names_the_step_net_and_the_blob(engine, cell):
    model, weights, _ = trained(CELLS[cell])
    with pytest.raises(
        OperatorError, match=r"blob 'lengths' of step net 's\w*' has the length 5, but .* 4 steps"
    ):
        results(created(engine, model.Proto(), **weights), [], x=normal(4, 2, 3), lengths=np.int32([4, 5]))


@pytest.mark.parametrize(
    ("argument", "position", "fault"),
    [
        (
            "link_external",
            2,
            "step net 'step' links 'row' to 'nothing', which is neither a state nor an input",
        ),
        ("link_internal", 0, "step net 'step' links 'nothing' to .* but has no blob 'nothing'"),
        ("alias_src", 0, "alias of 'nothing', which is no state of step net 'step'"),
    ],
)
def test_a_link_to_nothing_names_the_step_net_and_the_blob(argument, position, fault):
    definition = summing(op("Add", "before row", "after"))
    next(each for each in definition.op[0].arg if each.name == argument).strings[position] = b"nothing"
    with pytest.raises(OperatorError, match=fault):
        workspace_on("REFERENCE").create_net(definition)


def test_a_step_net_that_was_saved_as_text_runs():
    definition = summing(op("Add", "before row", "after"), forward_only=True)
    argument = next(each for each in definition.op[0].arg if each.name == "step_net")
    argument.s = str(argument.n).encode()
    argument.ClearField("n")
    blobs = created("REFERENCE", definition, start=np.float32([1]))
    assert results(blobs, ["after_last"], x=np.ones((3, 1, 1), "f"))[0].item() == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_going_forward_keeps_no_steps(engine):
    wide = [
        op("FC", "before up", "wide", axis=2),
        op("Tanh", "wide", "wide"),
        op("FC", "wide down", "next", axis=2),
    ]
    definition = summing(*wide, op("Add", "next row", "after"), forward_only=True)
    blobs = created(engine, definition, start=normal(2), up=normal(20000, 2), down=normal(2, 20000))
    results(blobs, [], x=normal(3, 1, 2))
    tracemalloc.start()
    results(blobs, [], x=normal(200, 1, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 20000 * 4 / 10


def test_a_long_input_is_multiplied_a_step_at_a_time():
    model = ModelHelper("m")
    last = rnn_cell.LSTM(model, "x", None, None, 2, [64, 64], "s", forward_only=True)[1]
    model.net.AddExternalOutput(last)
    served, x = Model(model.InitProto(), model.Proto()), normal(4000, 8, 2)
    want = served.run({"x": x[-500:]})[str(last)]  # by when it has forgotten the rest
    tracemalloc.start()
    got = served.run({"x": x})[str(last)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(got, want)
    assert peak < 4000 * 8 * 256 * 4 / 4


def test_a_loop_within_a_loop_has_gradients():
    inner, step = core.Net(net(op("Add", "b r", "s"), op("Tanh", "s", "a"))), core.Net("step")
    columns = step.Transpose("row", "columns", axes=[2, 1, 0])
    outputs = recurrent.recurrent_net(
        step, inner, [("r", columns)], [("b", "before")], {"b": "a"}, "u", "i", [1]
    )
    step.Mul([outputs[1], "w"], "after")
    feeds = {"x": normal(3, 2, 4), "start": normal(1, 2, 1), "w": normal(1)}
    feeds = {name: x.astype("f8") for name, x in feeds.items()}
    assert sorted(check_gradients(summing(*step.Proto().op).op, feeds, ["after_all"])) == ["start", "w", "x"]


def test_a_net_can_be_renamed_extracted_and_optimized():
    model, weights, names = trained(CELLS["lstm"])
    (want,) = results(created("REFERENCE", model.Proto(), **weights), names[:1], **batch(4, 3))
    renames = {"lengths": "n", "s/layer_0/gates_t_w": "w", "s/i2h": "projected", names[0]: "y"}
    feeds = {renames.get(name, name): x for name, x in (weights | batch(4, 3)).items()}
    extracted = ExtractPredictorNet(model.Proto(), ["x", "lengths"], names[:1], renames=renames)[0].Proto()
    for definition in (extracted, optimize(extracted), model.net.Clone("copy", renames).Proto()):
        blobs = workspace_on("REFERENCE", **feeds)
        blobs.run_net_once(definition)
        assert_close(blobs.fetch_blob("y"), want)


def test_each_steps_blobs_can_be_retrieved():
    outer = core.Net(summing(op("Add", "before row", "sum"), op("Scale", "sum", "after", scale=2.0)))
    workspace.FeedBlob("x", np.ones((2, 1, 1), "f"))
    workspace.FeedBlob("start", np.zeros(1, "f"))
    workspace.RunNetOnce(outer)
    assert {b"p_sum0", b"p_after1"} <= set(recurrent.retrieve_step_blobs(outer, "p"))
    assert [workspace.FetchBlob(f"p_sum{t}").item() for t in range(2)] == [1, 3]
