"""Queues, counters and atomics between threads, and the steps of a plan that run at the same time."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import net, op, workspace_on

from caffe2.python import core, workspace
from recaffe.proto import OperatorError, WorkspaceError


@pytest.fixture
def ws():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that races show
    made = workspace_on("REFERENCE", x=np.float32([[1, 2]]), count=np.int64([0]), one=np.int64([1]))
    made.do = lambda *args, **arguments: made.run_operator_once(op(*args, **arguments))
    made.do("CreateMutex", [], "mutex")
    made.do("CreateBlobsQueue", [], "queue", capacity=2)
    yield made
    sys.setswitchinterval(interval)


def together(*works):
    with ThreadPoolExecutor(len(works)) as threads:
        return [future.result() for future in list(map(threads.submit, works))]


@pytest.mark.parametrize(
    ("add", "read"),
    [
        (op("AtomicIter", ["mutex", "count"], "count"), op("Copy", "count", "total")),
        (op("AtomicFetchAdd64", ["mutex", "count", "one"], ["count", "old"]), op("Copy", "count", "total")),
        (op("CountUp", "counter", "old"), op("RetrieveCount", "counter", "total")),
        (op("AtomicAppend", ["mutex", "rows", "one"], "rows"), op("Size", "rows", "total")),
    ],
    ids=lambda definition: definition.type,
)
def test_threads_lose_no_count(ws, add, read):
    ws.do("CreateCounter", [], "counter")
    ws.feed_blob("rows", np.zeros(0))
    for name in "ab":
        ws.create_net(net(op("Relu", "x", name), add, name=name))
    together(lambda: ws.run_net("a", 300), lambda: ws.run_net("b", 300))
    ws.run_operator_once(read)
    assert ws.fetch_blob("total").item() == 600


def test_concurrent_updates_of_different_rows_all_survive(ws):
    ws.feed_blob("table", np.zeros((5000, 2), "f4"))
    ws.feed_blob("unit", np.float32([1]))
    children = [type(ws)(ws) for _ in range(2)]
    for row, child in enumerate(children):
        child.feed_blob("row", np.int32([row]))
        update = op("ScatterWeightedSum", ["table", "unit", "row", "x", "unit"], "table")
        child.create_net(net(op("Gather", ["table", "row"], "seen"), update))
    together(*(partial(child.run_net, "net", 200) for child in children))
    assert ws.fetch_blob("table")[:3].tolist() == [[200, 400], [200, 400], [0, 0]]


def test_a_backward_pass_ends_at_a_queue():
    built = core.Net("fed")
    grads = built.AddGradientOperators([built.DequeueBlobs("queue", "x").Sqr([], "y")])
    assert set(grads) == {"x", "y"}


def test_an_optimizers_counter_splits_no_segment_and_is_undone_with_its_run(ws):
    count = op("AtomicIter", ["mutex", "count"], "count")
    made = ws.create_net(net(op("Relu", "x", "y"), count, op("Add", ["y", "other"], "z")))
    assert len(list(made._parts.segments())) == 1
    with pytest.raises(WorkspaceError, match="'other' has no value"):
        made.run()
    assert ws.fetch_blob("count") == 0
    ws.run_net_once(net(op("Copy", "count", "before"), count))
    assert (ws.fetch_blob("before"), ws.fetch_blob("count")) == (0, 1)


def test_a_queue_keeps_the_order_and_the_values_that_were_enqueued(ws):
    def produce():
        for number in range(50):
            ws.feed_blob("in", np.int32([number]))
            ws.do("EnqueueBlobs", ["queue", "in"], "in")
        ws.do("CloseBlobsQueue", "queue", [])

    def consume():
        while not (ws.do("SafeDequeueBlobs", "queue", ["out", "end"], num_records=7) or ws.fetch_blob("end")):
            yield ws.fetch_blob("out").tolist()

    _, batches = together(produce, lambda: list(consume()))
    assert batches == [list(range(start, min(start + 7, 50))) for start in range(0, 50, 7)]


@pytest.mark.parametrize(
    "waiting", [op("DequeueBlobs", "queue", "y"), op("EnqueueBlobs", ["queue", "x"], "x")]
)
def test_closing_wakes_an_operator_that_waits(ws, waiting):
    ws.create_net(net(waiting))
    threading.Timer(0.05, ws.do, ["CloseBlobsQueue", "queue", []]).start()
    with pytest.raises(OperatorError, match="the queue is closed"):
        ws.run_net("net", 3)


def test_a_wait_ends_at_its_timeout_or_on_ctrl_c_and_loses_nothing(ws, interruptible):
    with pytest.raises(OperatorError, match=r"stayed empty for 0\.01 seconds"):
        ws.do("DequeueBlobs", "queue", "y", timeout_secs=0.01)
    ws.do("EnqueueBlobs", ["queue", "x"], "x")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        ws.do("SafeDequeueBlobs", "queue", ["y", "end"], num_records=2)
    ws.do("DequeueBlobs", "queue", "y", timeout_secs=5.0)
    assert ws.fetch_blob("y").tolist() == [[1, 2]]


def test_a_rebatching_queue_changes_the_batch_size(ws):
    ws.do("CreateRebatchingQueue", [], "rows", capacity=2)
    ws.feed_blob("five", np.arange(10).reshape(5, 2))
    together(
        lambda: ws.do("EnqueueRebatchingQueue", ["rows", "five"], [], enqueue_batch=True),
        lambda: ws.do("DequeueRebatchingQueue", "rows", "y", num_elements=4),
    )
    ws.do("CloseRebatchingQueue", "rows", [])
    ws.do("DequeueRebatchingQueue", "rows", "z", num_elements=4)
    assert [ws.fetch_blob(name)[:, 0].tolist() for name in "yz"] == [[0, 2, 4, 6], [8]]


def test_a_queue_of_no_weight_is_never_drawn(ws):
    ws.do("CreateBlobsQueue", [], "empty")
    ws.do("EnqueueBlobs", ["queue", "x"], "x")
    ws.do(
        "WeightedSampleDequeueBlobs", ["empty", "queue"], ["k", "end"], weights=[0.0, 2.0], table_idx_blob=0
    )
    assert ws.fetch_blob("k").tolist() == [1]


def test_a_counter_is_saved_in_caffe2s_form_and_a_queue_is_refused(ws):
    ws.deserialize_blob(
        "c", b"\n\x01c\x12!std::unique_ptr<Counter<int64_t>>\x1a\n\x08\x01\x10\n:\x01cR\x01\x05"
    )
    ws.do("CountDown", "c", "done")
    ws.deserialize_blob("copy", ws.serialize_blob("c"))
    ws.do("ResetCounter", "copy", "old")
    ws.do("CheckCounterDone", "copy", "now")
    assert [ws.fetch_blob(name).item() for name in ("done", "old", "now")] == [False, 4, True]
    with pytest.raises(WorkspaceError, match="CreateBlobsQueue, which cannot be saved"):
        ws.serialize_blob("queue")


def test_a_flag_stays_set(ws):
    ws.do("CreateAtomicBool", [], "flag")
    seen = []
    for condition in (False, True, False):
        ws.feed_blob("condition", np.array([condition]))
        ws.do("ConditionalSetAtomicBool", ["flag", "condition"], [])
        ws.do("CheckAtomicBool", "flag", "value")
        seen += ws.fetch_blob("value").tolist()
    assert seen == [False, True, True]


@pytest.mark.parametrize(
    ("operators", "cause"),
    [
        ([op("DequeueBlobs", "x", "y")], "'x' should be a queue from CreateBlobsQueue, got float32"),
        ([op("CountUp", "queue", "y")], "'queue' should be a counter, got a queue"),
        ([op("DequeueBlobs", "queue", ["y", "z"])], "made for 1 blobs at a time, not 2"),
        ([op("CreateBlobsQueue", [], "q", capacity=0)], "capacity must be positive"),
        ([op("Assert", "count", [], error_msg="too few")], "element 0: too few"),
        (
            [op("Exp", "x", "y"), op("Scale", "y", "y", scale=1e38), op("EnforceFinite", "y", [])],
            "element 1 is not",
        ),
        ([op("TimerBegin", [], "t"), op("TimerEnd", "t", []), op("TimerGet", "t", "y")], "has been stopped"),
        ([op("Free", "x", "x"), op("Relu", "x", "y")], "'x' has no value"),
    ],
)
def test_a_fault_names_its_cause(ws, operators, cause):
    with pytest.raises(RuntimeError, match=cause):
        ws.run_net_once(net(*operators))


def step_of(*operators, **arguments):
    return core.execution_step("step", core.Net(net(*operators)), **arguments)


def test_concurrent_steps_can_wait_for_each_other():
    workspace.RunOperatorOnce(op("CreateBlobsQueue", [], "queue"))
    workspace.FeedBlob("total", np.float32([0]))
    consume = step_of(op("DequeueBlobs", "queue", "y"), op("Add", ["total", "y"], "total"), num_iter=40)
    make = op("ConstantFill", [], "x", shape=[1], value=0.5), op("EnqueueBlobs", ["queue", "x"], "x")
    produce = core.execution_step(
        "four", step_of(*make, num_iter=10, create_workspace=True), num_concurrent_instances=4
    )
    workspace.RunPlan(core.execution_step("both", [consume, produce], concurrent_substeps=True))
    assert workspace.FetchBlob("total") == 20


@pytest.mark.parametrize("error", [OperatorError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_stops_the_steps_that_wait_or_loop(error, interruptible):
    def fail(*_):
        if error is OperatorError:
            raise ValueError("bad batch")
        os.kill(os.getpid(), signal.SIGINT)

    workspace.RunOperatorOnce(op("CreateBlobsQueue", [], "queue"))
    failing = core.Net("failing")
    failing.Python(fail)([], [])
    steps = [
        step_of(op("DequeueBlobs", "queue", "y")),
        step_of(op("ConstantFill", [], "x"), num_iter=2**60),
        core.execution_step("failing", failing),
    ]
    before = set(threading.enumerate())
    with pytest.raises(error, match="bad batch" if error is OperatorError else None):
        workspace.RunPlan(core.execution_step("all", steps, concurrent_substeps=True))
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_file_store_hands_a_tensor_to_one_who_waits(ws, tmp_path):
    ws.do("FileStoreHandlerCreate", [], "store", path=str(tmp_path), prefix="../run")
    together(
        lambda: ws.do("StoreGet", "store", "y", blob_name="a/b"),
        lambda: ws.do("StoreWait", "store", [], blob_names=["a/b"]),
        lambda: ws.do("StoreSet", ["store", "x"], [], blob_name="a/b"),
        *[lambda: ws.do("StoreAdd", "store", "n", blob_name="n", add_value=2)] * 3,
    )
    ws.do("StoreAdd", "store", "n", blob_name="n")
    assert ws.fetch_blob("y").tolist() == [[1, 2]] and ws.fetch_blob("n").tolist() == [7]
