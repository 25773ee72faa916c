"""What a user can observe of a run, whatever was fetched, fed or interrupted, and on however many threads."""

import gc
import linecache
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, net, normal, op, workspace_on

from caffe2.python import core
from caffe2.python import workspace as old
from recaffe.proto import NetDef
from recaffe.proto.databases import Reader, write_records
from recaffe.runtime import Predictor
from recaffe.runtime.execute import session
from recaffe.runtime.graph.writing import fill_for

WEIGHTS = {"w": normal(8, 8, 3, 3) / 8, "gain": normal(8), "shift": normal(8), "fc": normal(5, 8)}
STATE = {
    "total": np.zeros(5, "f4"),
    "count": np.zeros(1, "f4"),
    "one": np.ones(1, "f4"),
    "flag": np.array(True),
}
LAYERS = [
    op("Conv", "x w", "conv", pad=1),
    op("AffineChannel", "conv gain shift", "scaled"),
    op("Relu", "scaled", "relu"),
    op("AveragePool", "relu", "pooled", global_pooling=1),
    op("FC", "pooled fc", "scores"),
    op("ArgMax", "scores", "best", axis=1),
    op("Cast", "best", "y", to=1),
    op("ReduceFrontSum", "scores", "sums"),
    op("Add", "total sums", "total"),
]
BRANCH = op("If", "flag", "", then_net=net(op("Tanh", "scores", "inner"), op("Sqr", "inner", "branch")))
NETS = {
    "plain": [*LAYERS, op("Add", "count one", "count")],
    "branching": [*LAYERS, BRANCH, op("Add", "count one", "count")],
}
BLOBS = ["conv", "scaled", "relu", "pooled", "scores", "y", "total", "count"]


def created(kind="plain", engine="NUMBA"):
    workspace = workspace_on(engine, x=normal(2, 8, 6, 6), **WEIGHTS, **STATE)
    workspace.create_net(net(*NETS[kind]))
    return workspace


def interrupt(work, after):
    """Raise KeyboardInterrupt at that many lines into recaffe's code. False if the work ends first."""
    left = [after]

    def trace(frame, event, _):
        if (
            not frame.f_globals.get("__name__", "").startswith("recaffe")
            or frame.f_code.co_name == "dissolve"
        ):
            return None
        # Python has no moment between the end of a `with` block and its exit, or between `finally` and a
        # call.
        line = source_line(frame)
        left[0] -= event == "line" and not line.startswith(("with ", "finally", "journal.roll_back"))
        if left[0] == 0:
            left[0] = -1
            raise KeyboardInterrupt
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


def source_line(frame):

    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_feeds_runs_fetches_and_interrupts_follows_the_reference(seed, kind):
    rng, (ours, plain) = (
        np.random.RandomState(seed),
        (created(kind, engine) for engine in ("NUMBA", "REFERENCE")),
    )

    def feed(name, value):
        for workspace in (ours, plain):
            workspace.feed_blob(name, value)

    def run(how=lambda work: work()):
        how(lambda: ours.run_net("net"))
        if ours.fetch_blob("count") > plain.fetch_blob(
            "count"
        ):  # an interrupted run is all there, or not at all
            plain.run_net("net")

    def check(names):
        for name in names:
            assert_close(ours.fetch_blob(name), plain.fetch_blob(name), 1e-4, name)

    run()
    with ThreadPoolExecutor(2) as pool:
        actions = [
            run,
            run,
            lambda: run(lambda work: interrupt(work, int(np.exp(rng.uniform(0, 9))))),
            lambda: run(lambda work: interrupt(work, rng.randint(1, 150))),
            lambda: run(lambda work: pool.submit(work).result()),
            lambda: feed(
                "x", normal(rng.choice([0, 1, 2, 5]), 8, *rng.randint(3, 12, 2), seed=rng.randint(99))
            ),
            lambda: feed(
                name := rng.choice(list(WEIGHTS)), WEIGHTS[name] * np.float32(rng.uniform(0.5, 1.5))
            ),
            lambda: feed(rng.choice(BLOBS[:5]), normal(3)),
            lambda: feed("flag", np.array(rng.rand() < 0.5)),
            lambda: check(rng.choice(BLOBS, 2)),
            lambda: list(pool.map(check, [BLOBS, BLOBS[::-1]])),
        ]
        for _ in range(120):
            actions[rng.randint(len(actions))]()
            check(["y", "total", "count"])
    check(BLOBS + ["inner", "branch"] * (kind == "branching"))


@pytest.mark.parametrize("kind", NETS)
def test_a_run_after_new_weights_can_be_interrupted_at_any_line(kind):
    ours, plain = created(kind), created(kind, "REFERENCE")
    for moment in range(1, 2000):
        for workspace in (ours, plain):
            workspace.feed_blob("fc", normal(5, 8, seed=moment))
        was_interrupted = interrupt(lambda: ours.run_net("net"), moment)
        plain.run_net("net", int(ours.fetch_blob("count")[0] - plain.fetch_blob("count")[0]) + 1)
        ours.run_net("net")
        assert_close(ours.fetch_blob("total"), plain.fetch_blob("total"), 1e-4)
        if not was_interrupted:
            break
    assert 50 < moment < 2000 - 1


def test_a_reader_gives_each_record_once_wherever_it_is_interrupted(tmp_path):
    write_records("minidb", tmp_path / "db", [(b"%d" % k, b"value") for k in range(7)])
    reader, keys = Reader("minidb", str(tmp_path / "db")), []

    def take():
        keys.extend(int(key) for key, _ in reader.take(3))

    for moment in range(1, 150):
        before = int(reader.peek()[0])
        if interrupt(take, moment):
            keys += [(before + k) % 7 for k in range((int(reader.peek()[0]) - before) % 7)]
            assert int(reader.peek()[0]) in (before, (before + 3) % 7)
    assert len(keys) > 30 and keys == [k % 7 for k in range(len(keys))]


def test_outputs_keep_their_bits_whatever_is_fetched_and_whatever_ran_before():
    expected = created()
    expected.run_net("net")
    workspace = created()
    for names in ([], ["conv"], ["conv"], BLOBS, BLOBS, ["pooled"], []):
        workspace.feed_blob("x", normal(3, 8, 9, 5))
        workspace.run_net("net")
        workspace.feed_blob("x", normal(2, 8, 6, 6))
        workspace.feed_blob("total", STATE["total"])
        workspace.run_net("net")
        assert (workspace.fetch_blob("total") == expected.fetch_blob("total")).all()
        list(map(workspace.fetch_blob, names))


@pytest.fixture
def programs_run(monkeypatch):
    """For each program that runs, the types of its operators."""
    runs, run = [], session.Session.run

    def noted(self, *arguments):
        runs.append([node.op.type_name for node in self.program.source.nodes])
        run(self, *arguments)

    monkeypatch.setattr(session.Session, "run", noted)
    return runs


@pytest.mark.parametrize("period", [1, 10])
def test_a_blob_that_is_read_again_and_again_comes_from_the_run_itself(period, programs_run, compiled):
    workspace = created()
    for turn in range(5):
        workspace.run_net("net", period)
        programs_run.clear()
        compiled.clear()
        workspace.fetch_blob("pooled")
        assert turn < 2 or programs_run == compiled == []


def test_a_blob_that_was_fused_away_is_computed_from_its_neighbours(programs_run):
    workspace = created()
    workspace.create_net(
        net(op("Softmax", "x", "t"), op("Conv", "t w", "c"), op("Relu", "c", "y")), overwrite=True
    )
    for _ in range(2):
        workspace.run_net("net")
        workspace.fetch_blob("c")
    assert programs_run[1::2] == [["Softmax", "Conv"], ["Conv"]]


def test_a_choice_and_a_shape_take_no_computing(programs_run):
    workspace = created()
    workspace.run_net("net")
    assert (workspace.fetch_blob("best") == workspace.fetch_blob("y")).all()
    assert workspace.blob("relu").spec().shape == (2, 8, 6, 6) and len(programs_run) == 1


def test_a_child_keeps_the_deferred_blob_that_it_started_with():
    workspace = created()
    workspace.run_net("net")
    child, expected = workspace.child({}), created()
    child.create_blob("relu")
    workspace.feed_blob("x", normal(1, 8, 3, 3))
    workspace.run_net("net")
    expected.run_net("net")
    assert_close(child.fetch_blob("relu"), expected.fetch_blob("relu"))


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_python_function_sees_the_workspace_as_it_is_at_that_point(in_a_loop):
    batches, seen, body = iter(range(5, 99)), [], core.Net("body")
    body.Python(lambda inputs, outputs: old.FeedBlob("x", np.float32([next(batches)])))([], [])
    body.Relu("x", "y").Sqr([], "z")
    body.Python(lambda inputs, outputs: seen.append(float(old.FetchBlob("y")[0])))([], [])
    body.LT(["y", "last"], "going")
    old.FeedBlob("last", np.float32([7]))
    old.FeedBlob("going", np.array([True]))
    old.CreateNet(net(op("While", "going", "", loop_net=body.Proto()), name="body") if in_a_loop else body)
    old.RunNet("body" if in_a_loop else body, 1 if in_a_loop else 3)
    assert seen == [5, 6, 7] and old.FetchBlob("z") == 49


def test_a_failed_run_goes_back_to_its_last_commit_point():
    steps = core.Net("steps")
    steps.Add(["a", "one"], "a")
    steps.Python(lambda inputs, outputs: None)([], [])
    steps.Add(["b", "one"], "b")
    steps.Print("b", [])
    steps.Add(["one", "wrong"], "c")
    for name in ("a", "b", "one"):
        old.FeedBlob(name, np.ones(2, "f4"))
    old.FeedBlob("wrong", np.ones(3, "f4"))
    with pytest.raises(RuntimeError, match="#4 Add"):
        old.RunNetOnce(steps)
    assert (old.FetchBlob("a")[0], old.FetchBlob("b")[0]) == (2, 1)


def test_a_second_caller_compiles_and_packs_nothing(compiled):
    predictor = Predictor(NetDef(op=[fill_for(*item) for item in WEIGHTS.items()]), net(*LAYERS[:5]))
    (first,), packed = predictor.run([normal(2, 8, 6, 6)]), set(predictor.workspace._weights)
    compiled.clear()
    predictor._idle.clear()  # as if the first were still at work
    assert (predictor.run([normal(2, 8, 6, 6)])[0] == first).all()
    assert compiled == [] and set(predictor.workspace._weights) == packed


@pytest.mark.parametrize("kind", NETS)
def test_a_dropped_workspace_frees_its_memory_at_once(kind):
    gc.disable()
    try:
        workspace = created(kind)
        for _ in range(3):
            workspace.run_net("net")
            workspace.fetch_blob("conv")
        arrays = [*workspace._weights.values(), workspace.net("net")._context.arena.memory]
        held = list(
            map(weakref.ref, arrays + [workspace.blob(name).read().array for name in ("w", "x", "total")])
        )
        del workspace, arrays
        assert len(held) > 5 and not any(each() is not None for each in held)
    finally:
        gc.enable()
