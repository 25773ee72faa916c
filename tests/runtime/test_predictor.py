"""Predictor as a server uses it."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, run, workspace_on

from recaffe.proto import OperatorError
from recaffe.runtime import Predictor
from recaffe.runtime.file_access import require_no_files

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
