"""Predictor as a server uses it."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, run, workspace_on

from recaffe.proto import NetDef, OperatorError, WorkspaceError
from recaffe.runtime import Predictor
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.writing import fill_for

INIT = net(op("XavierFill", "", "w", shape=[4, 3, 3, 3]), op("GaussianFill", "", "b", shape=[4]))
PREDICT = net(op("Conv", "data w b", "h", kernel=3), op("Relu", "h", "y"), outputs=["y"])
DB = dict(db="db", db_type="minidb")


@pytest.mark.parametrize("engine", ENGINES)
def test_eight_threads_get_their_own_answers(engine, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    w, b = normal(4, 3, 3, 3), normal(4)
    predictor = Predictor(net(), PREDICT, workspace_on(engine, w=w, b=b))
    images = [normal(1, 3, 8 + k % 3, 8, seed=k) for k in range(8)]
    together = threading.Barrier(8, timeout=60)

    def serve(image):
        together.wait()
        return [predictor.run([image])[0] for _ in range(30)]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(serve, images))
    monkeypatch.delenv("RECAFFE_ENGINE")
    for image, ys in zip(images, answers):
        assert_close(np.stack(ys), [np.maximum(run("Conv", image, w, b, kernel=3), 0)] * 30)


def test_a_pickled_predictor_has_the_same_random_weights_and_its_parents():
    predictor = Predictor(net(INIT.op[0]), PREDICT, workspace_on("REFERENCE", b=normal(4)))
    copy, x = pickle.loads(pickle.dumps(predictor)), normal(2, 3, 5, 5)
    assert (copy.inputs, copy.outputs) == (predictor.inputs, predictor.outputs)
    assert_close(copy.run([x])[0], predictor.run([x])[0])
    assert copy.run([x])[0].any()


@pytest.mark.parametrize(
    "touching",
    [
        op("Save", "w", "", **DB),
        op("Checkpoint", "i w", "", **DB),
        op("Snapshot", "i w", "", **DB),
        op("Load", "", "w", **DB),
        op("CreateDB", "", "reader", **DB),
        op("TensorProtosDBInput", "reader", "x"),
        op("DBExists", "", "found", db_name="db", db_type="minidb"),
        op("Print", "w", "", to_file=True),
        op("Summarize", "w", "", to_file=True),
    ],
    ids=lambda definition: definition.type,
)
def test_a_model_that_touches_files_is_refused_before_anything_runs(touching, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hidden = op("If", "c", "", then_net=net(op("While", "c", "", loop_net=net(touching))))
    for init, predict in [(net(*INIT.op, touching), PREDICT), (INIT, net(*PREDICT.op, hidden))]:
        with pytest.raises(OperatorError, match=f"{touching.type} .*files.*allow_files=True"):
            Predictor(init, predict)
    assert not list(tmp_path.iterdir())


def test_files_can_be_allowed_and_printing_needs_no_leave(tmp_path):
    db = dict(db=str(tmp_path / "db"), db_type="minidb", absolute_path=True)
    require_no_files(net(op("Print", "w", ""), op("Summarize", "w", "s"), op("NoSuchOperator", "", "")))
    saver = Predictor(net(*INIT.op, op("Save", "w b", "", **db)), PREDICT, allow_files=True)
    loader, x = (
        Predictor(net(op("Load", "", "", load_all=True, **db)), PREDICT, allow_files=True),
        normal(1, 3, 4, 4),
    )
    assert_close(loader.run([x])[0], saver.run([x])[0])


def predictor_of(operator, declared, filled, held):
    init = net(*(fill_for(name, np.float32(values)) for name, values in filled.items()))
    parent = workspace_on("REFERENCE", **{name: np.float32(values) for name, values in held.items()})
    return Predictor(
        init, NetDef(op=[operator], external_input=declared.split(), external_output=["y"]), parent
    )


def answers(predictor, *calls):
    return [predictor.run(list(map(np.float32, call)))[0].tolist() for call in calls]


@pytest.mark.parametrize(
    ("declared", "filled", "held", "calls", "expected"),
    [
        ("a b", {"a": [0]}, {"b": [1]}, [[[10]]], [[9]]),
        ("b a", {"b": [0]}, {"a": [1]}, [[[10]]], [[-9]]),
        ("b a", {"b": [3, 4]}, {"a": [1]}, [[[10, 20]]], [[-9, -19]]),
        ("a b", {}, {"a": [5]}, [[[10], [1]], [[20]]], [[9], [19]]),
        ("a b", {"a": [0]}, {}, [[[10], [1]], [[20]]], [[9], [19]]),
        ("a b", {"b": [1]}, {}, [[[10]], [[10], [2]], [[20]]], [[9], [8], [18]]),
        ("unread a b", {}, {}, [[[0], [10], [1]]], [[9]]),
    ],
)
def test_a_list_goes_to_the_declared_inputs_as_in_caffe2(declared, filled, held, calls, expected):
    assert answers(predictor_of(op("Sub", "a b", "y"), declared, filled, held), *calls) == expected


def test_a_list_goes_to_the_unfilled_input_each_time_if_that_would_stay_unfed():
    predictor = predictor_of(op("Sub", "a b", "y"), "a b", {"a": [5]}, {})
    assert answers(predictor, [[1]], [[2]]) == [[4], [3]]


@pytest.mark.parametrize(("kind", "expected"), [("FC", [[5, 11]]), ("Mul", [[1, 4], [3, 8]])])
@pytest.mark.parametrize(("filled", "held"), [({}, {"x": [[7, 7]]}), ({"x": [0]}, {})])
def test_a_list_spares_a_weight_that_is_declared_first(kind, expected, filled, held):
    predictor = predictor_of(op(kind, "x w", "y"), "w x", {"w": [[1, 2], [3, 4]], **filled}, held)
    for each in (predictor, pickle.loads(pickle.dumps(predictor))):
        assert answers(each, [[[1, 2]]]) == [expected]


def test_a_list_spares_a_weight_that_the_parent_holds():
    predictor = predictor_of(op("FC", "x w", "y"), "w x", {}, {"w": [[1, 2]], "x": [[7, 7]]})
    assert answers(predictor, [[[3, 4]]]) == [[[11]]]


def test_an_empty_predict_net_is_refused():
    with pytest.raises(WorkspaceError, match="predict net is empty"):
        Predictor(INIT, net())
