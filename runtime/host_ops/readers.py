"""Operators that read training data from a database."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import is_

import numpy as np

from recaffe.operators import Array, Spec, operator, require
from recaffe.operators.base import NoGradient
from recaffe.proto import FormatError, OperatorError, from_tensor_proto
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.databases import Reader, Record
from recaffe.proto.files import parse_binary
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import Tensor, holding
from recaffe.runtime.host_ops.queues import QueueReader

_MOST_RECORDS = 2**24  # in a batch
# A smaller batch is decoded sooner than a thread is started. To look further ahead would take much memory.
_LEAST_BYTES, _FURTHEST_BATCH = 2**14, 16

Decode = Callable[[Sequence[Record], int], Sequence[Array]]


def reader_in(tensor: Tensor) -> Reader:
    if not isinstance(tensor.held, Reader):
        raise OperatorError(f"expected a database reader from CreateDB, got {tensor.spec}")
    return tensor.held


class OpensDatabase(HostOperator):
    db: str = ""
    db_type: str = "leveldb"
    num_shards: int = 1
    shard_id: int = 0

    def __post_init__(self) -> None:
        require(
            0 <= self.shard_id < self.num_shards, f"there is no shard {self.shard_id} of {self.num_shards}"
        )

    @property
    def touches_files(self) -> bool:
        return True

    def open(self) -> Reader:
        require(self.db, "needs a `db` argument")
        reader = Reader(self.db_type, os.path.abspath(self.db), self.num_shards, self.shard_id)
        reader.peek()  # so that a missing database is found now
        return reader


@operator("-> reader")
class CreateDB(OpensDatabase):
    """Open the database `db` for reading: every `num_shards`-th record, from `shard_id` on."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(holding(self.open()))


class _Prefetch:
    """Decodes the records that an operator will probably take next. They stay with the reader meanwhile.

    So its position is always true: for a checkpoint, and for others who read from it.
    """

    def __init__(self, look: Callable[[], list[Record]], decode: Decode, number: int) -> None:
        self._records: list[Record] = []
        self._batch: Sequence[Array] | None = None
        self._thread = threading.Thread(target=self._run, args=(look, decode, number))
        self._thread.start()

    def _run(self, look: Callable[[], list[Record]], decode: Decode, number: int) -> None:
        with contextlib.suppress(Exception):  # the run that takes these records will meet the same fault
            self._records = look()
            self._batch = decode(self._records, number)

    def finish(self) -> None:
        self._thread.join()

    def batch_of(self, records: Sequence[Record]) -> Sequence[Array] | None:
        is_same = len(records) == len(self._records) and all(map(is_, records, self._records))
        return self._batch if is_same else None


class ReadsBatches(HostOperator, NoGradient):
    """While the net runs, a thread decodes the next batch."""

    batch_size: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.batch_size <= _MOST_RECORDS, f"batch_size {self.batch_size} is out of range")

    @property
    def touches_files(self) -> bool:
        return True

    def decode(
        self, path: str, names: Sequence[str], records: Sequence[Record], seed: int
    ) -> Sequence[Array]:
        raise NotImplementedError

    def read(self, reader: Reader | QueueReader, call: HostCall) -> Mapping[str, Tensor]:
        count, state = self.batch_size or 1, call.state
        decode = partial(self.decode, reader.path, call.origin.outputs)
        if "seed" not in state:
            state["seed"] = call.rng.randint(2**31) << 32 if self.random else 0
        seed, ahead = state["seed"] + call.number, state.pop("prefetch", None)
        if isinstance(reader, QueueReader):
            return call.results(*decode(reader.take(count), seed))
        if ahead:
            ahead.finish()  # it must have looked before they are taken
        records = reader.take(count)
        batch = (ahead and ahead.batch_of(records)) or decode(records, seed)
        # Replicas share a reader, and each expects its turn to come round as it did last time.
        others, state["taken"] = reader.taken - count - state.get("taken", -np.inf), reader.taken
        if 0 <= others < _FURTHEST_BATCH * count and sum(len(value) for _, value in records) >= _LEAST_BYTES:
            state["prefetch"] = _Prefetch(
                partial(reader.look, reader.taken + others, count), decode, seed + 1
            )
        return call.results(*batch)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        held = call.inputs[0].held
        return self.read(held if isinstance(held, QueueReader) else reader_in(call.inputs[0]), call)


@contextlib.contextmanager
def naming(record: Record, path: str) -> Iterator[None]:
    """Add the record's key to a fault."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"record {record[0].decode(errors='replace')!r:.80} of {path}: {error}") from None


def stacked(
    path: str, names: Sequence[str], records: Sequence[Record], rows: Sequence[Sequence[Array]]
) -> list[Array]:
    """One batch for each output, from each record's tensors."""
    for record, row in zip(records, rows):
        for name, first, other in zip(names, rows[0], row):
            if (first.shape, first.dtype) != (other.shape, other.dtype):
                with naming(record, path):
                    raise FormatError(
                        f"{name!r} is {Spec.of(other)}, but {Spec.of(first)} at the start of the batch"
                    )
    return list(map(np.stack, zip(*rows)))


@operator("reader:any -> tensors*")
class TensorProtosDBInput(ReadsBatches):
    """Stack the next `batch_size` records, each a TensorProtos with one tensor for each output.

    After the last record comes the first again. A batch_size of 0 gives one record, with no batch axis.
    """

    def decode(
        self, path: str, names: Sequence[str], records: Sequence[Record], seed: int
    ) -> Sequence[Array]:
        rows = []
        for record in records:
            with naming(record, path):
                protos = parse_binary(TensorProtos, record[1], "it").protos
                if len(protos) != len(names):
                    raise FormatError(
                        f"it holds {len(protos)} tensors, and the operator has {len(names)} outputs"
                    )
                rows.append(list(map(from_tensor_proto, protos)))
        return stacked(path, names, records, rows) if self.batch_size else rows[0]
