"""Operators that save blobs to a database and load them again."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators import Spec, operator, require
from recaffe.operators.spec import INT64
from recaffe.proto import BlobProto, FormatError, OperatorError
from recaffe.proto.caffe2_pb2 import SerializationOptions
from recaffe.proto.databases import database_exists, read_records, write_records
from recaffe.proto.errors import suggestion
from recaffe.proto.files import parse_binary
from recaffe.proto.sniffing import DATUM, is_datum
from recaffe.runtime.graph.devices import find_gpu
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor, placed
from recaffe.runtime.host_ops.readers import reader_in
from recaffe.runtime.host_ops.serialization import assemble, blob_name, blob_records

_CHUNK_SIZE = 1_000_000


class DatabaseAction(HostOperator):
    """Without `absolute_path`, a database's name is taken to be inside the workspace's root folder."""

    db_type: str = ""
    absolute_path: bool = False

    @property
    def touches_files(self) -> bool:
        return True


@operator("blobs:any* ->")
class Save(DatabaseAction):
    """Write blobs to the database `db`, which is replaced in one step.

    Each is saved under its name after `strip_prefix`, or under one of `blob_name_overrides`. A tensor is
    split into records of `chunk_size` values: 0 for one record, and -1 for a million each.
    """

    db: str = ""
    strip_prefix: str = ""
    blob_name_overrides: tuple[str, ...] = ()
    chunk_size: int = -1
    options: bytes = b""  # a SerializationOptions message
    db_options: bytes = b""  # neither kind of database has any

    def __post_init__(self) -> None:
        require(self.db and self.db_type, "needs `db` and `db_type` arguments")
        require(not (self.strip_prefix and self.blob_name_overrides), "takes a prefix or overrides, not both")
        require(self.chunk_size >= -1, f"chunk_size must be -1 or more, got {self.chunk_size}")

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        self.save(call, self.db)
        return {}

    def save(self, call: HostCall, db: str) -> None:
        names = self.blob_name_overrides or [_after(self.strip_prefix, name) for name in call.origin.inputs]
        require(len(names) == len(call.inputs), f"has {len(names)} overrides for {len(call.inputs)} blobs")
        _require_distinct(names)
        size = _CHUNK_SIZE if self.chunk_size < 0 else self.chunk_size
        records = (
            record
            for name, tensor in zip(names, call.inputs)
            for record in blob_records(name, tensor, _chunk_size(name, self.options, size))
        )
        write_records(self.db_type, call.path(db, self.absolute_path), records)


@operator("iteration:int blobs:any?* ->", aliases=["Snapshot"])
class Checkpoint(Save):
    """Save, when the first input is a multiple of `every`. That number goes in place of a `%d` in `db`."""

    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.every > 0, f"every must be positive, got {self.every}")

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        counter = call.inputs[0].spec
        is_count = counter.size == 1 and counter.dtype.kind in "iu"
        require(is_count, f"the first input should be one iteration count, got {counter}")
        iteration = call.inputs[0].array.item()
        if iteration % self.every == 0:
            self.save(call, re.sub(r"(%\d{0,2})l{0,2}[diu]", lambda m: f"{m[1]}d" % iteration, self.db))
        return {}


@operator("readers:any?* -> blobs?*")
class Load(DatabaseAction):
    """Read blobs from the database `db`, from several `dbs`, or from those of the readers given.

    It loads its outputs, from `source_blob_names` if there are any, or with `load_all` every blob. A saved
    name loses all up to `strip_prefix` and gains `add_prefix`. With `keep_device` a tensor goes to the device
    that it was saved from. Unless `allow_incomplete`, a missing blob is an error, and then none is loaded.
    """

    db: str = ""
    dbs: tuple[str, ...] = ()
    add_prefix: str = ""
    strip_prefix: str = ""
    source_blob_names: tuple[str, ...] = ()
    load_all: bool = False
    allow_incomplete: bool = False
    keep_device: bool = False
    db_options: bytes = b""

    def __post_init__(self) -> None:
        require(
            not (self.source_blob_names and (self.load_all or self.strip_prefix)),
            "source_blob_names cannot go with load_all or strip_prefix",
        )

    @property
    def sees_workspace(self) -> bool:
        return self.load_all or self.allow_incomplete

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        outputs = call.origin.outputs
        sources = self.source_blob_names or outputs
        require(len(sources) == len(outputs), f"has {len(sources)} sources for {len(outputs)} outputs")
        _require_distinct(sources)
        databases, targets = self._databases(call), dict(zip(sources, outputs))
        loaded: dict[str, Tensor] = {}
        seen: set[str] = set()
        for db_type, path in databases:
            for name, pieces in self._read(db_type, path, targets, seen).items():
                require(targets.get(name, name) not in loaded, f"blob {name!r} is in two of the databases")
                loaded[targets.get(name, name)] = self._tensor(call, path, pieces)
        missing = [source for source, target in targets.items() if target not in loaded]
        if missing and not self.allow_incomplete:
            paths, more = ", ".join(path for _, path in databases), len(missing) - 1
            fault = f"{paths} has no blob {missing[0]!r}{suggestion(missing[0], seen)}"
            raise FormatError(fault + (f", and lacks {more} more" if more else ""))
        return loaded

    def _databases(self, call: HostCall) -> list[tuple[str, str]]:
        if call.inputs:
            return [(reader.db_type, reader.path) for reader in map(reader_in, call.inputs)]
        require((self.db or self.dbs) and self.db_type, "needs a reader, or `db` and `db_type` arguments")
        return [(self.db_type, call.path(db, self.absolute_path)) for db in self.dbs or [self.db]]

    def _read(
        self, db_type: str, path: str, wanted: Mapping[str, str], seen: set[str]
    ) -> dict[str, list[BlobProto]]:
        """It reads to the end even when it has all that it wants, so a truncated file is always refused."""
        pieces, is_empty = defaultdict(list), True
        for key, value in read_records(db_type, path):
            name, is_empty = self.add_prefix + _after(self.strip_prefix, blob_name(key)), False
            seen.add(name)
            if self.load_all or name in wanted:
                pieces[name].append(parse_binary(BlobProto, value, f"blob {name!r} in {path}"))
                if not pieces[name][-1].type and is_datum(value):
                    raise FormatError(f"record {name!r} in {path} {DATUM}")
        if is_empty:
            raise FormatError(f"{path} is empty; copy or download it again")
        return pieces

    def _tensor(self, call: HostCall, path: str, pieces: list[BlobProto]) -> Tensor:
        try:
            array = assemble(pieces)
        except FormatError as error:
            raise FormatError(f"{path} is damaged, or holds no saved blobs: {error}") from None
        saved_on = pieces[0].tensor.device_detail
        pieces.clear()  # so that a large model is not in memory twice
        return placed(array, find_gpu(saved_on, call.store.device) if self.keep_device else call.origin.gpu)


@operator("-> exists")
class DBExists(DatabaseAction):
    """Whether there is a database called `db_name`."""

    db_name: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        exists = database_exists(self.db_type, call.path(self.db_name, self.absolute_path))
        return {call.origin.outputs[0]: Tensor(np.array(exists))}


@operator("-> names sizes")
class EstimateAllBlobSizes(HostOperator):
    """The name of every blob, these two included, and about how many bytes Save would write for it."""

    include_shared: bool = True  # the blobs of a parent workspace
    options: bytes = b""

    @property
    def sees_workspace(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        store, (names_blob, sizes_blob) = call.store, call.origin.outputs
        names = store.names() if self.include_shared else list(reversed(store.own))
        blobs = filter(None, map(store.find, names))
        specs = {blob.name: blob.spec() for blob in blobs if blob.content is not UNWRITTEN}
        specs |= {names_blob: Spec((len(names),), np.dtype(object)), sizes_blob: Spec((len(names),), INT64)}
        sizes = [self._estimate(name, specs[name]) if name in specs else 0 for name in names]
        return {
            names_blob: Tensor(np.array([name.encode() for name in names], object)),
            sizes_blob: Tensor(np.array(sizes, INT64)),
        }

    def _estimate(self, name: str, spec: Spec) -> int:
        """Caffe2's figures: 50 bytes for a record's fields or for a string, and a byte more for a varint."""
        is_varint = spec.dtype.itemsize < 4 and spec.dtype != bool
        each = 50 if spec.dtype.hasobject else spec.dtype.itemsize + is_varint
        chunk = _chunk_size(name, self.options, _CHUNK_SIZE)
        records = max(math.ceil(spec.size / chunk), 1) if chunk else 1
        return records * (len(name) + 50) + spec.size * each


def _after(prefix: str, name: str) -> str:
    """As in Caffe2, the prefix may be anywhere in the name, and what is before it goes too."""
    return name.partition(prefix)[2] if prefix and prefix in name else name


def _require_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        require(count == 1, f"names the blob {name!r} {count} times")


def _chunk_size(name: str, options: bytes, default: int) -> int:
    """The values in each of a blob's records, or 0 for all."""
    for option in parse_binary(SerializationOptions, options, "argument 'options'").options:
        try:
            if re.fullmatch(option.blob_name_regex or ".*", name):
                return max(option.chunk_size, 0) if option.chunk_size else default
        except re.error as error:
            raise OperatorError(f"blob_name_regex {option.blob_name_regex!r} is wrong: {error}") from None
    return default
