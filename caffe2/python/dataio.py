"""Readers and writers, which add to nets the operators that move a batch of records.

A subclass defines `read` or `write`, which take one net, or else the `_ex` form, which gives nets of its own.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffe2.python import core
from caffe2.python.schema import Field, Struct, from_blob_list

__all__ = [
    "CompositeReader",
    "CompositeReaderBuilder",
    "CountUntil",
    "CounterReader",
    "Pipe",
    "PipedReaderBuilder",
    "Reader",
    "ReaderBuilder",
    "ReaderWithDelay",
    "ReaderWithLimit",
    "ReaderWithLimitBase",
    "ReaderWithTimeLimit",
    "Writer",
]

# The nets to run for each batch, the blob that says to stop, and the batch's blobs.
Reading = tuple[list[Any], Any, Any]


class Reader:
    _schema: Any = None

    def __init__(self, schema: Field | None = None) -> None:
        self._schema = schema

    def schema(self) -> Any:
        assert self._schema is not None, f"this {type(self).__name__} has no schema"
        return self._schema

    def _set_schema(self, schema: Field | None) -> None:
        self._schema = schema

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        """Add what runs once before all threads read, and once after."""

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        """The blob that is true when the data has run out, and the batch's blobs."""
        raise NotImplementedError(f"{type(self).__name__} has no `read`")

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        """The two nets run before and after one thread's reading."""
        net = core.Net("reader_body")
        return [net], *self.read(net)

    def read_record(self, read_net: core.Net) -> tuple[Any, Any]:
        should_stop, fields = self.read(read_net)
        return should_stop, self._as_record(fields)

    def read_record_ex(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        nets, should_stop, fields = self.read_ex(local_init_net, local_finish_net)
        return nets, should_stop, self._as_record(fields)

    def _as_record(self, fields: Any) -> Any:
        return fields if self._schema is None or fields is None else from_blob_list(self._schema, fields)

    def reset(self, net: core.Net) -> None:
        raise NotImplementedError(f"a {type(self).__name__} cannot go back to its start")

    def execution_step(
        self, reader_net_name: str | None = None, external_should_stop: Any = None
    ) -> tuple[core.ExecutionStep, Any]:
        """A step that reads until the data runs out, and the record that it reads into."""
        net = core.Net(reader_net_name or "reader")
        should_stop, record = self.read_record(net)
        if external_should_stop is not None:
            should_stop = net.Or([external_should_stop, should_stop])
        return core.execution_step(f"{net.Name()}_step", net, should_stop_blob=should_stop), record


class Writer:
    _schema: Any = None

    def schema(self) -> Any:
        return self._schema

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        """Add what runs once before all threads write, and once after."""
        self.commit(finish_net)

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no `write`")

    def write_ex(
        self, fields: Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any
    ) -> list[Any]:
        """The nets to run for each batch. They may set `stop_blob`."""
        net = core.Net("write_net")
        self.write(net, fields)
        return [net]

    def write_record(self, writer_net: core.Net, fields: Any) -> None:
        self.write(writer_net, self._blobs(fields))

    def write_record_ex(
        self, fields: Any, local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any = None
    ) -> tuple[list[Any], Any]:
        stop_blob = stop_blob or local_init_net.Const(False)
        return self.write_ex(self._blobs(fields), local_init_net, local_finish_net, stop_blob), stop_blob

    def _blobs(self, fields: Any) -> Any:
        if isinstance(fields, Field):
            self._schema = fields
            return fields.field_blobs()
        return fields

    def commit(self, finish_net: core.Net) -> None:
        """Add what ends the writing."""


class Pipe:
    """Something with a reader and a writer. Its `setup` runs before any task of the group that uses it."""

    def __init__(self, schema: Field | None = None, obj_key: Any = None) -> None:
        self._schema, self._obj_key = schema, obj_key
        self._num_readers = self._num_writers = 0

    def schema(self) -> Any:
        return self._schema

    def setup(self, global_init_net: core.Net) -> None:
        """Add what creates it."""

    def reader(self) -> Reader:
        raise NotImplementedError

    def writer(self) -> Writer:
        raise NotImplementedError

    def num_readers(self) -> int:
        return self._num_readers

    def num_writers(self) -> int:
        return self._num_writers

    def _new_reader(self, reader_init_net: core.Net) -> None:
        self._num_readers += 1
        self._attach(reader_init_net)

    def _new_writer(self, writer_schema: Field | None, writer_init_net: core.Net) -> None:
        self._num_writers += 1
        self._schema = writer_schema if self._schema is None else self._schema
        self._attach(writer_init_net)

    def _attach(self, net: core.Net) -> None:
        if self._obj_key is not None:
            net.add_attribute(self._obj_key, self)


class CounterReader(Reader):
    """Gives 0, 1, 2 and so on, as the field `iter`."""

    def __init__(self) -> None:
        super().__init__(Struct(("iter", np.int64)))

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        self.counter = global_init_net.CreateCounter([], init_count=0)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        return read_net.Const(False), [read_net.CountUp(self.counter)]


class _Wrapper(Reader):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader._schema)
        self.reader = reader

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        self.reader.setup_ex(global_init_net, global_finish_net)

    def _read_inner(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        reading = self.reader.read_ex(local_init_net, local_finish_net)
        self._schema = self.reader._schema  # which a processor may have only just settled
        return reading


class ReaderWithLimitBase(_Wrapper):
    """Stops when its reader does, or when `check_limiter_condition` gives true."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.net = core.Net("reader_with_limit")
        self._data_finished = self.net.NextBlob(self.net.NextName("data_finished"))

    def data_finished(self) -> core.BlobReference:
        """A blob that says whether the data ran out before the limit."""
        return self._data_finished

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        raise NotImplementedError

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        raise NotImplementedError

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        global_init_net.Const(False, self._data_finished)
        super().setup_ex(global_init_net, global_finish_net)
        self.setup_limiter(global_init_net, global_finish_net)

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        before, after, finish = (core.Net(f"limited_reader_{part}") for part in ("condition", "post", "end"))
        should_stop = self.check_limiter_condition(before)
        nets, ran_out, fields = self._read_inner(local_init_net, local_finish_net)
        local_init_net.Const(False, ran_out)
        after.Copy(ran_out, should_stop)
        finish.Const(True, self._data_finished)
        after.If(ran_out, [], then_net=finish.Proto())  # so that no thread ever writes false
        read = core.execution_step("read", nets, should_stop_blob=ran_out, only_once=True)
        return [before, read, after], should_stop, fields


class ReaderWithLimit(ReaderWithLimitBase):
    """At most `num_iter` batches, over all threads. None is no limit."""

    def __init__(self, reader: Reader, num_iter: int | None = 1) -> None:
        super().__init__(reader)
        self.num_iter = num_iter

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        if self.num_iter is not None:
            self.counter = global_init_net.CreateCounter([], init_count=int(self.num_iter))

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        net = stop_condition_net
        return net.Const(False) if self.num_iter is None else net.CountDown(self.counter)


def CountUntil(num_iter: int) -> ReaderWithLimit:
    return ReaderWithLimit(CounterReader(), num_iter)


class ReaderWithTimeLimit(ReaderWithLimitBase):
    """Reads for `duration` seconds. 0 or None is no limit."""

    def __init__(self, reader: Reader, duration: float | None = 0) -> None:
        super().__init__(reader)
        self.duration = duration

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net) -> None:
        self.timer = global_init_net.TimerBegin([])

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        net = stop_condition_net
        if not self.duration or self.duration < 0:
            return net.Const(False)
        return net.GE([net.TimerGet(self.timer), net.Const(int(self.duration * 1e9), dtype=np.int64)])


class ReaderWithDelay(_Wrapper):
    """Sleeps `delay` seconds before each batch."""

    def __init__(self, reader: Reader, delay: float) -> None:
        super().__init__(reader)
        self.delay = delay

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        pause = core.Net("reader_delay")
        pause.Python(lambda *_: time.sleep(self.delay))([], [])
        nets, should_stop, fields = self._read_inner(local_init_net, local_finish_net)
        return [pause, *nets], should_stop, fields


class CompositeReader(Reader):
    """A Struct of a batch from each reader, until any of them runs out."""

    def __init__(self, names: Sequence[str], readers: Sequence[Reader]) -> None:
        assert len(names) == len(readers), "needs a name for each reader"
        super().__init__(Struct(*((name, reader.schema()) for name, reader in zip(names, readers))))
        self._readers = readers

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        for reader in self._readers:
            reader.setup_ex(init_net, finish_net)

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net) -> Reading:
        should_stop, parts, blobs = local_init_net.Const(False), [], []
        for reader in self._readers:
            nets, ran_out, record = reader.read_record_ex(local_init_net, local_finish_net)
            local_init_net.Const(False, ran_out)
            after = core.Net("composite_reader_post")
            after.Copy(ran_out, should_stop)
            parts += [core.execution_step("read", nets, should_stop_blob=ran_out, only_once=True), after]
            blobs += record.field_blobs()
        return parts, should_stop, blobs

    def reset(self, net: core.Net) -> None:
        for reader in self._readers:
            reader.reset(net)


class ReaderBuilder:
    """Makes a reader for each node or shard."""

    def schema(self) -> Any:
        raise NotImplementedError

    def setup(self, **kwargs: Any) -> Any:
        raise NotImplementedError

    def new_reader(self, **kwargs: Any) -> Any:
        raise NotImplementedError


class PipedReaderBuilder(ReaderBuilder):
    """Passes each reader through `piper(reader=..., **kwargs)`."""

    def __init__(self, builder: ReaderBuilder, piper: Callable[..., Any]) -> None:
        self._builder, self._piper = builder, piper

    def schema(self) -> Any:
        return self._builder.schema()

    def setup(self, **kwargs: Any) -> Any:
        return self._builder.setup(**kwargs)

    def new_reader(self, **kwargs: Any) -> Any:
        return as_reader(self._piper(reader=self._builder.new_reader(**kwargs), **kwargs))


class CompositeReaderBuilder(ReaderBuilder):
    def __init__(self, names: Sequence[str], reader_builders: Sequence[ReaderBuilder]) -> None:
        self._names, self._builders = names, reader_builders

    def schema(self) -> Any:
        return Struct(*((name, builder.schema()) for name, builder in zip(self._names, self._builders)))

    def setup(self, **kwargs: Any) -> dict[Any, Any]:
        """What the builders' own give, merged. Only the last gets a `limiter`."""
        unlimited, merged = (
            {key: value for key, value in kwargs.items() if key != "limiter"},
            dict[Any, Any](),
        )
        for number, builder in enumerate(self._builders, 1):
            merged.update(builder.setup(**(kwargs if number == len(self._builders) else unlimited)) or {})
        return merged

    def new_reader(self, **kwargs: Any) -> CompositeReader:
        return CompositeReader(self._names, [as_reader(each.new_reader(**kwargs)) for each in self._builders])


def as_reader(source: Any) -> Reader:
    if not isinstance(source, Reader) and not hasattr(source, "reader"):
        raise ValueError(f"expected a reader, a queue or a dataset, got {type(source).__name__}")
    return source if isinstance(source, Reader) else source.reader()
