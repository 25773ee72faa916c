"""What a long-lived process needs: other threads, other processes, flat memory and Ctrl-C."""

import _thread
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, kernels, net, normal, op, run, workspace_on

from caffe2.python import brew, model_helper, optimizer, workspace
from recaffe.operators.cpu.jit import compiler
from recaffe.operators.cpu.threads import Launcher
from recaffe.runtime import Predictor
from recaffe.runtime.compile import weight_cache as weights
from recaffe.runtime.demo import detector_head, detector_inputs
from recaffe.runtime.graph.writing import fill_for

W = normal(8, 3, 3, 3)
INIT = net(fill_for("w", W))
PREDICT = net(op("Conv", "x w", "conv", pad=1), op("Relu", "conv", "y"))


@pytest.fixture(autouse=True)
def tuned_engine(clean_slate, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", "NUMBA")


@pytest.fixture
def deep():
    """A workspace with a net that is several calls into compiled code, and that counts its runs."""
    own = workspace_on("NUMBA", x=normal(1, 128, 64, 64), w=normal(128, 128, 3, 3) / 34, runs=np.float32([0]))
    layers = [op("Conv", f"h{k - 1} w" if k else "x w", f"h{k}", pad=1) for k in range(40)]
    own.create_net(net(op("ConstantFill", "runs", "one", value=1.0), op("Add", "runs one", "runs"), *layers))
    own.run_net("net")
    return own


def test_another_thread_runs_while_a_kernel_does(deep, monkeypatch):
    """With switching off, Python moves to another thread only when this one lets go of the GIL."""
    ticks, seen, run_kernels, done = [0], [], Launcher.run, threading.Event()

    def tick():
        while not done.wait(1e-4):
            ticks[0] += 1

    def watched(*arguments):
        before, completed = ticks[0], run_kernels(*arguments)
        seen.append(ticks[0] - before)
        return completed

    monkeypatch.setattr(Launcher, "run", watched)
    other, interval = threading.Thread(target=tick), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        deep.run_net("net", 2)
    finally:
        sys.setswitchinterval(interval)
        done.set()
        other.join()
    assert max(seen) > 0


def test_ctrl_c_stops_a_run_part_of_the_way_and_changes_no_blob(deep, monkeypatch, interruptible):
    expected, calls, run_kernels = deep.fetch_blob("h39"), [], Launcher.run

    def interrupted(launcher, start, stop):
        calls.append(stop - start)
        if len(calls) == 1:
            _thread.interrupt_main()
        return run_kernels(launcher, start, stop)

    monkeypatch.setattr(Launcher, "run", interrupted)
    deep.feed_blob("x", 2 * deep.fetch_blob("x"))
    with pytest.raises(KeyboardInterrupt):
        deep.run_net("net", 10**9)
    assert deep.fetch_blob("runs") == 1
    assert_close(deep.fetch_blob("h39"), expected, 0)
    deep.run_net("net")
    assert deep.fetch_blob("runs") == 2
    assert_close(deep.fetch_blob("h39"), 2 * expected)
    assert max(calls) < sum(calls[1:]) / 2, "Python must get control back during a long run"


def test_a_spawned_child_can_run_a_predictor():
    predictor, x = Predictor(INIT, PREDICT), normal(2, 3, 20, 20)
    predictor.run(x)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (y,) = pool.submit(predictor.run, x).result(120)
    assert_close(y, np.maximum(run("Conv", x, W, pad=1), 0))


CHILD = """
import numpy as np
from recaffe.operators.cpu import thread_count
from recaffe.proto import NetDef
from recaffe.runtime import Predictor
from recaffe.runtime.graph.writing import operator_def
predictor = Predictor(NetDef(), NetDef(op=[operator_def("Relu", "x", "y")]))
print(flush=True)
input()
print(predictor.run(np.arange(-50, 50, dtype="f4"))[0].sum())
"""


def test_processes_can_start_together_on_a_cold_kernel_cache(tmp_path):
    def start_together(count):
        """What each said on stderr."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        settings = os.environ | {"RECAFFE_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", CHILD]
        children = [subprocess.Popen(command, env=settings, text=True, **pipes) for _ in range(count)]
        for child in children:
            child.stdout.readline()
        for child in children:
            print(file=child.stdin, flush=True)
        printed, said = zip(*(child.communicate(timeout=300) for child in children))
        assert printed == ("1225.0\n",) * count, said
        return said

    assert any("compiling" in said for said in start_together(3))
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".o"}
    assert start_together(1) == ("",)


def growth(step, settle, count):
    """The bytes of Python's and NumPy's memory that `count` steps keep, after `settle` steps."""
    tracemalloc.start()
    try:
        used = []
        for steps in (range(settle), range(settle, settle + count)):
            for k in steps:
                step(k)
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return used[1] - used[0]


def test_memory_is_flat_over_a_thousand_image_sizes():
    predictor, image = Predictor(INIT, PREDICT), normal(1, 3, 48, 48)
    sizes = np.random.RandomState(0).permutation([(h, w) for h in range(16, 49) for w in range(16, 49)])
    predictor.run(image)
    assert growth(lambda k: predictor.run(image[..., : sizes[k, 0], : sizes[k, 1]]), 80, 1000) < 300_000


def test_memory_is_flat_over_ten_thousand_runs():
    predictor, image = Predictor(INIT, PREDICT), normal(1, 3, 16, 16)
    predictor.run(image)
    assert growth(lambda _: predictor.run(image), 10, 10_000) < 50_000


def test_memory_is_flat_over_two_thousand_training_steps():
    model = model_helper.ModelHelper("small")
    scores = brew.fc(model, brew.relu(model, brew.fc(model, "x", "h", 8, 16), "h"), "scores", 16, 2)
    model.AddGradientOperators([model.SoftmaxWithLoss([scores, "label"], ["p", "loss"])[1]])
    optimizer.build_sgd(model, 0.1, momentum=0.9)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    x = normal(32, 8)

    def step(_):
        workspace.FeedBlob("x", x)
        workspace.FeedBlob("label", np.int32(x[:, 0] > 0))
        workspace.RunNet(model.net)

    for k in range(10):
        step(k)
    assert growth(step, 10, 2000) < 50_000
    assert workspace.FetchBlob("loss") < 0.01


def test_a_box_head_is_not_compiled_or_packed_again(monkeypatch):
    init, predict = detector_head()
    init.op.extend([fill_for("fc_w", normal(32, 128 * 49)), fill_for("scores_w", normal(5, 32))])
    init.op.append(fill_for("head_w", normal(128, 128, 3, 3)))
    predict.op.extend(
        [
            op("Conv", "boxes head_w", "head", pad=1),
            op("FC", "head fc_w", "fc"),
            op("FC", "fc scores_w", "scores"),
        ]
    )
    predict.external_output[:] = ["scores"]
    predictor, inputs = Predictor(init, predict), detector_inputs(1)
    packed, prepare, loaded, load = [], weights.Constants._cached, [], compiler.cached_code

    def watched(self, key, constant, make, *rest):
        return prepare(self, key, constant, lambda: packed.append(key) or make(), *rest)

    monkeypatch.setattr(weights.Constants, "_cached", watched)
    (every,) = predictor.run(inputs)
    assert packed and "REFERENCE" not in " ".join(kernels(predictor.workspace, predict.name))
    packed.clear()
    monkeypatch.setattr(
        compiler, "cached_code", lambda path, make: loaded.append(path.name) or load(path, make)
    )
    for count in np.random.RandomState(0).permutation(100):
        (scores,) = predictor.run(inputs | {"rois": inputs["rois"][:count]})
        assert_close(scores, every[:count], 1e-4)
    assert (loaded, packed) == ([], [])


def test_lists_of_indices_that_never_repeat_are_only_bound(compiled):
    layers = [
        op("FC", "x w", "dense"),
        op("SparseLengthsWeightedSum", "table weights indices lengths", "sparse"),
        op("Sum", "dense sparse", "y"),
    ]
    feeds = {"x": normal(4, 9), "w": normal(70, 9), "table": normal(50, 70)}
    plain, tuned = both = [workspace_on(engine, **feeds) for engine in ("REFERENCE", "NUMBA")]
    created = [each.create_net(net(*layers)) for each in both]
    for count in range(30):
        for each in both:
            each.feed_blob("lengths", np.int32([count, 0, 2, 1]))
            each.feed_blob("indices", np.arange(count + 3))
            each.feed_blob("weights", normal(count + 3))
        created[0].run()
        compiled.clear()
        created[1].run()
        assert_close(tuned.fetch_blob("y"), plain.fetch_blob("y"))
        assert count < 2 or not compiled
    assert kernels(tuned) == ["NUMBA gemm", "NUMBA prefetched rows", "fused"]
    tuned.feed_blob("indices", np.arange(32) + 19)
    with pytest.raises(RuntimeError, match=r"indices\[31\] is 50"):
        created[1].run()
