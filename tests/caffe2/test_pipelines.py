"""Records, readers, pipelines and the threads that feed a net."""

import itertools
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from caffe2.python import control, core, data_workers, dataio, parallel_workers, schema, workspace
from caffe2.python.dataset import Dataset
from caffe2.python.experiment_util import ModelTrainerLog
from caffe2.python.net_builder import ops
from caffe2.python.pipeline import pipe
from caffe2.python.record_queue import RecordQueue
from caffe2.python.session import LocalSession
from caffe2.python.task import Task, TaskGroup, WorkspaceType, final_output
from caffe2.python.text_file_reader import TextFileReader

RECORD = schema.Struct(
    ("id", np.int64), ("tags", schema.Map(str, schema.Scalar((np.float32, 2)))), ("more:flag", bool)
)


def test_a_schema_is_a_tree_of_flat_fields():
    names = ["id", "tags:lengths", "tags:values:keys", "tags:values:values", "more:flag"]
    assert RECORD.field_names() == names and RECORD.tags.keys.id() == 2 and "tags:values:keys" in RECORD
    assert (
        schema.from_column_list(names, RECORD.field_types()) == RECORD == pickle.loads(pickle.dumps(RECORD))
    )
    wider = RECORD + schema.Struct(("more:weight", float))
    assert wider.field_names()[-2:] == ["more:flag", "more:weight"] and (wider - RECORD).field_names() == [
        "more:weight"
    ]
    with pytest.raises(TypeError, match="two fields called 'id'"):
        RECORD + RECORD


def test_a_record_goes_through_blobs_with_its_text():
    net = core.Net("fill")
    given = schema.from_blob_list(RECORD, [[1], [1], ["größe"], [[1, 2]], [True]])
    blobs = schema.ConstRecord(net, given)
    workspace.RunNetOnce(net)
    assert [x.tolist() for x in schema.FetchRecord(blobs).field_blobs()] == [
        x.tolist() for x in given.field_blobs()
    ]


def numbers(name, count):
    net, dataset = core.Net(name), Dataset(schema.Struct(("n", np.int64)))
    with core.NameScope(name):
        dataset.init_empty(net)
    workspace.RunNetOnce(net)
    schema.FeedRecord(dataset.content(), [np.arange(count)])
    return dataset


def contents(dataset):
    return sorted(schema.FetchRecord(dataset.content()).n().tolist())


def doubling_net():
    net = core.Net("double")
    record = net.set_input_record(schema.Struct(("n", np.int64)))
    net.set_output_record(schema.Struct(("n", net.Add([record.n(), record.n()]))))
    return net


@pytest.mark.parametrize("threads", ["num_threads", "num_runtime_threads"])
def test_a_pipeline_takes_every_record_through_every_stage_once(threads):
    source, target = numbers("source", 40), numbers("target", 0)
    with TaskGroup() as group:
        doubled = pipe(source.reader(batch_size=3), processor=doubling_net(), capacity=2, **{threads: 3})
        negated = pipe(
            doubled, processor=lambda rec: schema.Struct(("n", ops.Negative(rec.n()))), num_threads=0
        )
        pipe(negated, target, **{threads: 2})
    session, blobs = LocalSession(), set(workspace.Blobs())
    for runs in (1, 2):
        session.run(group)
        assert contents(target) == sorted(list(range(0, -80, -2)) * runs)
    assert set(workspace.Blobs()) == blobs


@pytest.mark.parametrize(
    ("limit", "count", "ran_out"), [(0, 0, False), (4, 4, False), (9, 6, True), (None, 6, True)]
)
def test_a_limit_holds_over_all_threads(limit, count, ran_out):
    reader, target = dataio.ReaderWithLimit(numbers("source", 6).reader(), limit), numbers("target", 0)
    with TaskGroup(WorkspaceType.GLOBAL) as group:
        pipe(reader, target, num_threads=3)
    LocalSession().run(group)
    assert contents(target) == list(range(count)) and workspace.FetchBlob(reader.data_finished()) == ran_out


def test_a_composite_reader_ends_with_its_shortest():
    reader = dataio.CompositeReader("ab", [numbers("a", 3).reader(), dataio.CountUntil(9)])
    seen = []

    def note(record):
        ops.Python(lambda inputs, _: seen.append([x.data.item() for x in inputs]))(record.field_blobs(), [])

    with TaskGroup() as group:
        assert pipe(reader, processor=note) is None
    LocalSession().run(group)
    assert seen == [[0, 0], [1, 1], [2, 2]]


def test_each_instance_of_a_task_has_its_own_blobs_and_python_functions():
    calls = []

    def counting():
        own = itertools.count()
        return lambda *_: calls.append(next(own))

    with Task(num_instances=3) as task:
        with ops.task_init():
            counter = ops.CreateCounter([])
        with ops.loop(2):
            ops.CountUp(counter)
            ops.Python((counting, (), {}))([], [])
        with ops.task_exit():
            total = final_output(ops.RetrieveCount(counter))
    LocalSession().run(task)
    assert total.fetch() == 6 and sorted(calls) == [0, 0, 0, 1, 1, 1]


def test_a_record_queue_feeds_a_plan():
    source, target, start, net = (
        numbers("source", 20),
        numbers("target", 0),
        core.Net("start"),
        core.Net("take"),
    )
    reader, fill, close, _ = RecordQueue(source.schema.clone_schema(), num_threads=2).build(
        source.reader(start)
    )
    stop, record = reader.read_record(net)
    target.writer(start).write_record(write := core.Net("write"), record)
    take = core.execution_step("take", [net, write], should_stop_blob=stop)
    workspace.RunPlan(
        control.Do("all", start, control.DoParallel("both", control.Do("fill", fill, close), take))
    )
    assert contents(target) == list(range(20))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda test, add: control.While("w", test, add), 3),
        (lambda test, add: control.Until("u", test, add), 0),
        (lambda test, add: control.DoUntil("u", test, add), 1),
        (lambda test, add: control.For("f", control.DoWhile("w", test, add), 2), 4),
        (lambda test, add: control.If("i", test, [add] * 5, add), 5),
        (lambda test, add: control.IfNot("i", test, [add] * 5, add), 1),
        (lambda test, add: control.Switch("s", (test, [add] * 2), (test, [add] * 2), (test, add)), 4),
    ],
)
def test_steps_that_loop_and_branch(build, expected):
    workspace.FeedBlob("n", np.array(0))
    test, add = core.Net("test"), core.Net("add")
    test.AddExternalOutput(test.LT(["n", test.Const(3)]))
    add.Add(["n", add.Const(1)], "n")
    workspace.RunPlan(build(test, add))
    assert workspace.FetchBlob("n") == expected


def test_data_workers_rebatch_chunks_and_a_failed_fetcher_stops_the_net(caplog):
    net, sizes, start = core.Net("fed"), iter([3, 1, 7, 1]), itertools.count()
    failing = threading.Event()

    def fetch(worker, batch_size):
        if (size := next(sizes, None)) is None:
            failing.wait()
            raise OSError("the disk is gone")
        rows = np.fromiter(start, int, size)
        return [rows, np.stack([rows, -rows])]

    workers = data_workers.init_data_input_workers(net, ["x", "y"], fetch, 4, 1, batch_columns=[0, 1])
    workers.start()
    workspace.CreateNet(net)
    for first in (0, 4, 8):
        workspace.RunNet(net)
        assert (
            workspace.FetchBlob("x").tolist() == [*range(first, first + 4)] == [*-workspace.FetchBlob("y")[1]]
        )
    failing.set()
    with pytest.raises(RuntimeError, match="the queue is closed"):
        workspace.RunNet(net)
    assert workers.stop() and "the disk is gone" in caplog.text


def test_parallel_workers_run_between_their_init_and_their_shutdown():
    events, meeting = [], threading.Barrier(3)

    def work(worker):
        if worker not in events:
            events.append(worker)
            meeting.wait()

    workers = parallel_workers.init_workers(
        work, 2, init_fun=lambda *_: events.append("init"), shutdown_fun=lambda: events.append("end")
    )
    workers.start()
    meeting.wait()
    assert workers.stop() and (events[0], len(events), events[-1]) == ("init", 4, "end")


def test_a_text_file_is_piped_into_a_dataset(tmp_path):
    (tmp_path / "rows.tsv").write_text("5\n3\n4\n")
    start, target = core.Net("start"), numbers("target", 0)
    reader = TextFileReader(start, tmp_path / "rows.tsv", schema.Struct(("n", np.int64)), batch_size=2)
    with TaskGroup() as group:
        pipe(reader, target, num_threads=2)
    LocalSession().run(start)
    LocalSession().run(group)
    assert contents(target) == [3, 4, 5]


def test_a_training_log_has_a_row_for_each_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = ModelTrainerLog("run", {"rate": 0.1})
    for batches in (1, 3):
        log.log(10 * batches, batches, {"loss": 1 / batches})
    rows = np.genfromtxt(log.filename, delimiter=",", skip_header=1, names=True)
    assert rows["input_count"].tolist() == [10, 20] and rows["loss"].tolist() == [1, 1 / 3]


def test_a_timeout_guard_ends_only_a_block_that_overruns():
    script = """if True:
        import time
        from caffe2.python.timeout_guard import CompleteInTimeOrDie
        with CompleteInTimeOrDie(30): print("first")
        with CompleteInTimeOrDie(0.05): time.sleep(30); print("second")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and done.stdout == "first\n" and "Not finished after 0.05 seconds" in done.stderr
