"""Tasks that move records from a reader, through a processor, to a queue or a writer."""

from collections.abc import Callable
from typing import Any

from caffe2.python import core
from caffe2.python.dataio import Reader, Reading, Writer, as_reader
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.queue_util import Queue
from caffe2.python.schema import Field, as_record
from caffe2.python.task import SetupNets, Task, TaskGroup

__all__ = [
    "DEFAULT_QUEUE_CAPACITY",
    "NetProcessor",
    "Output",
    "ProcessingReader",
    "make_processor",
    "normalize_processor_output",
    "pipe",
    "pipe_and_output",
    "processor_name",
]

DEFAULT_QUEUE_CAPACITY = 100


class Output:
    """What a processor gives: nets to run for each batch, the record that they make, and a stop blob."""

    def __init__(self, nets: Any = None, record: Any = None, should_stop: Any = None) -> None:
        self.nets = [] if nets is None else list(nets) if isinstance(nets, list | tuple) else [nets]
        self.record = None if record is None else as_record(record)
        self.should_stop = should_stop


def normalize_processor_output(output: Any) -> Output:
    """A processor may also give a record, (record, should_stop), (nets, record, ...), nets or nothing."""
    if isinstance(output, Field):
        return Output(record=output)
    if isinstance(output, tuple):
        return Output(None, *output) if isinstance(output[0], Field) else Output(*output)
    return output if isinstance(output, Output) else Output(output)


class NetProcessor:
    """Runs a copy of a net that has input and output records."""

    def __init__(
        self, net: core.Net, stop_signal: Any = None, thread_init_nets: Any = None, name: str | None = None
    ) -> None:
        self.net, self.name, self.thread_init_nets = net, name or str(net), thread_init_nets or []
        self._stop_signal = stop_signal
        self._blob_maps: list[dict[str, str]] = []
        self._cloned_init_nets: list[core.Net] = []

    def schema(self) -> Any:
        return self.net.output_record()

    def setup(self, init_net: core.Net) -> list[core.Net]:
        return self._cloned_init_nets

    def blob_maps(self) -> list[dict[str, str]]:
        """The new names in each copy."""
        return self._blob_maps

    def __call__(self, rec: Field) -> Output:
        prefix, names = f"{core.Net(self.name)}/", dict[str, str]()
        for net in self.thread_init_nets:
            copy, names = core.clone_and_bind_net(net, prefix + str(net), prefix, names)
            self._cloned_init_nets.append(copy)
        copy, names = core.clone_and_bind_net(self.net, prefix + str(self.net), prefix, names, rec)
        self._blob_maps.append(names)
        stop = self._stop_signal and core.BlobReference(names.get(str(self._stop_signal), self._stop_signal))
        return Output(copy, copy.output_record(), stop)


def make_processor(processor: Any, reader: Reader | None = None) -> Callable[..., Any]:
    if reader is not None and hasattr(type(processor), "schema_func"):
        processor.schema = lambda: processor.schema_func(reader)
    return NetProcessor(processor) if isinstance(processor, core.Net) else processor or (lambda rec: rec)


def processor_name(processor: Any) -> str:
    return str(getattr(processor, "name", None) or getattr(processor, "__name__", type(processor).__name__))


class ProcessingReader(Reader):
    """Applies a processor to what it reads, in the thread that reads it."""

    def __init__(self, reader: Reader, processor: Any) -> None:
        self.reader = reader
        self.processor: Any = make_processor(processor, reader)

    def schema(self) -> Any:
        return self.processor.schema() if hasattr(self.processor, "schema") else super().schema()

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        self.reader.setup_ex(init_net, finish_net)

    def read_ex(self, init_net: core.Net, exit_net: core.Net) -> Reading:
        nets, should_stop, record = self.reader.read_record_ex(init_net, exit_net)
        with NetBuilder(_stop_blob=should_stop) as built:
            result = normalize_processor_output(self.processor(record))
            for net in result.nets:
                ops.net(net)
            if result.should_stop is not None:
                ops.net(name="stop")
                ops.stop_if(result.should_stop)
        if hasattr(self.processor, "setup"):
            init_net.add_attribute(TaskGroup.LOCAL_SETUP, self.processor)
        self._schema = result.record
        return (
            [*nets, *built.get()],
            should_stop,
            None if result.record is None else result.record.field_blobs(),
        )


def pipe_and_output(
    input: Any,
    output: Any = None,
    num_threads: int = 1,
    processor: Any = None,
    name: str | None = None,
    capacity: int | None = None,
    group: TaskGroup | None = None,
    num_runtime_threads: int = 1,
    final_outputs: Any = None,
) -> tuple[Any, Any]:
    """`pipe`, and the task's outputs for the blobs in `final_outputs`."""
    assert num_threads <= 1 or num_runtime_threads <= 1, "give num_threads or num_runtime_threads, not both"
    assert output is None or capacity is None, (
        "capacity is for the queue that is made when there is no output"
    )
    reader = as_reader(input) if processor is None else ProcessingReader(as_reader(input), processor)
    if not num_threads or not num_runtime_threads:
        assert output is None, "with no threads, nothing would write to the output"
        return reader, None
    target = Queue(capacity or DEFAULT_QUEUE_CAPACITY) if output is None else output
    if not isinstance(target, Writer) and not hasattr(target, "writer"):
        raise ValueError(f"expected a writer, a queue or a dataset, got {type(target).__name__}")
    writer = target if isinstance(target, Writer) else target.writer()
    name = name or ("pipe" if processor is None else processor_name(processor))
    with Task(name=name, group=group, num_instances=num_runtime_threads) as task:
        has_records = _add_threads(reader, writer, num_threads)
    outputs = None if final_outputs is None else task.add_outputs(final_outputs)
    return target if has_records and target is not writer else None, outputs


def _add_threads(reader: Reader, writer: Writer, count: int) -> bool:
    """Says whether there is anything to write."""
    start, finish, threads, has_records = core.Net("pipe:init"), core.Net("pipe:exit"), [], False
    ops.net().add_attribute(Task.TASK_SETUP, SetupNets([start], [finish]))
    reader.setup_ex(start, finish)
    for number in range(count):
        before, after = core.Net("pipe:thread:init"), core.Net("pipe:thread:exit")
        nets, should_stop, record = reader.read_record_ex(before, after)
        before.Const(False, should_stop)
        if has_records := record is not None:
            if not number:
                writer.setup_ex(start, finish)
            nets = [*nets, *writer.write_record_ex(record, before, after, should_stop)[0]]
        loop = core.execution_step("body", nets, should_stop_blob=should_stop)
        threads.append(core.execution_step("thread", [before, loop, after], create_workspace=count > 1))
    ops.net(core.execution_step("threads", threads, concurrent_substeps=True))
    return has_records


def pipe(
    input: Any,
    output: Any = None,
    num_threads: int = 1,
    processor: Any = None,
    name: str | None = None,
    capacity: int | None = None,
    group: TaskGroup | None = None,
    num_runtime_threads: int = 1,
) -> Any:
    """Add a task that reads all of `input` and writes it to `output`, by default a new queue, which it gives.

    `processor` is a net, or a function of a record that adds operators with `ops`. It is called for each of
    `num_threads`; `num_runtime_threads` share one call. With 0 threads it adds no task, and gives a reader.
    """
    return pipe_and_output(input, output, num_threads, processor, name, capacity, group, num_runtime_threads)[
        0
    ]
