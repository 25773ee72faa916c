"""Caffe2's databases, which are sequences of records: a key and a value, both bytes.

A minidb is one file. Each record is two little-endian int32 lengths, then the key, then the value.
An LMDB is a folder, and gives its records in the order of their keys.
"""

import os
import struct
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO, Protocol

from recaffe.proto.atomic_write import AtomicFile, FilePath, file_errors
from recaffe.proto.errors import FormatError, optional_module
from recaffe.proto.sniffing import other_format

Record = tuple[bytes, bytes]

DB_TYPES = ("minidb", "lmdb")
_LENGTHS = struct.Struct("<ii")
_LMDB_BATCH_BYTES = 2**26  # of a new database, held in memory at once

# A process may open an LMDB only once, so its readers share one environment, by the file's identity.
_lmdbs: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_lmdbs_lock = threading.Lock()


class Writer(Protocol):
    """A new database takes the place of an old one at its first commit, and not before."""

    def put(self, key: bytes, value: bytes) -> None: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...


def read_records(db_type: str, path: FilePath) -> Iterator[Record]:
    """A database's records. It is opened when the first is asked for."""
    return _lmdb_records(path) if _is_lmdb(db_type) else _minidb_records(path)


def open_writer(db_type: str, path: FilePath, append: bool = False) -> Writer:
    return _LmdbWriter(path, append) if _is_lmdb(db_type) else _MinidbWriter(path, append)


def write_records(db_type: str, path: FilePath, records: Iterable[Record]) -> None:
    """Replace a database in one step."""
    with closing(open_writer(db_type, path)) as writer:
        for key, value in records:
            writer.put(key, value)
        writer.commit()


def database_exists(db_type: str, path: FilePath) -> bool:
    return os.path.isfile(_lmdb_file(path) if _is_lmdb(db_type) else path)


def _is_lmdb(db_type: str) -> bool:
    if db_type.lower() not in DB_TYPES:
        raise FormatError(f"db_type {db_type!r} is not supported; use {' or '.join(map(repr, DB_TYPES))}")
    return db_type.lower() == "lmdb"


def _minidb_records(path: FilePath) -> Iterator[Record]:
    if database_exists("lmdb", path):
        raise FormatError(f"{path} is an LMDB, not a minidb; pass db_type='lmdb'")
    with file_errors("read", path), open(path, "rb") as file:
        while lengths := file.read(_LENGTHS.size):
            start = file.tell() - len(lengths)
            key_size, value_size = _LENGTHS.unpack(lengths) if len(lengths) == _LENGTHS.size else (0, 0)
            # The lengths are checked before they are used, as a damaged one could ask for 2 GB.
            left = os.fstat(file.fileno()).st_size - file.tell()
            if key_size <= 0 or value_size < 0 or key_size + value_size > left:
                raise FormatError(f"{path} {_minidb_fault(file, start)}")
            yield file.read(key_size), file.read(value_size)


def _minidb_fault(file: BinaryIO, start: int) -> str:
    file.seek(0)
    known = None if start else other_format(file.read(1024))
    return known or f"is truncated, damaged or not a minidb: the record at byte {start} is not whole"


class _MinidbWriter:
    def __init__(self, path: FilePath, append: bool) -> None:
        self._path = path
        with file_errors("write", path):
            self._pending = AtomicFile(path)
            if append and os.path.isfile(path):
                try:
                    for record in _minidb_records(path):
                        self.put(*record)
                except BaseException:
                    self.close()
                    raise

    def put(self, key: bytes, value: bytes) -> None:
        if not key or max(len(key), len(value)) >= 2**31:
            raise FormatError(f"cannot write {self._path}: a record needs a key, and must be under 2 GiB")
        with file_errors("write", self._path):
            self._pending.file.writelines([_LENGTHS.pack(len(key), len(value)), key, value])

    def commit(self) -> None:
        with file_errors("write", self._path):
            self._pending.publish()

    def close(self) -> None:
        with file_errors("write", self._path):
            self._pending.close()


def _lmdb_file(path: FilePath) -> str:
    return os.path.join(path, "data.mdb")


@contextmanager
def _lmdb_errors(verb: str, path: FilePath) -> Iterator[Any]:
    lmdb = optional_module("lmdb", "lmdb")
    try:
        with file_errors(verb, path):
            yield lmdb
    except lmdb.Error as error:
        hint = " Close it first." if "already open" in str(error) else ""
        raise FormatError(f"cannot {verb} the LMDB {path}: {error}{hint}") from None


def _lmdb_records(path: FilePath) -> Iterator[Record]:
    if os.path.isfile(path):
        raise FormatError(f"{path} is a file, and an LMDB is a folder; name the folder, or pass 'minidb'")
    with _lmdb_errors("read", path) as lmdb:
        status = os.stat(_lmdb_file(path))
        if not status.st_size:
            raise FormatError(f"{_lmdb_file(path)} is empty (0 bytes); copy or download it again")
        with _lmdbs_lock:
            environment = _lmdbs.get((status.st_dev, status.st_ino))
            if environment is None:
                environment = lmdb.open(_lmdb_file(path), subdir=False, readonly=True, lock=False)
                _lmdbs[status.st_dev, status.st_ino] = environment
        # The file is mapped into memory, so reading past its end would kill the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > status.st_size:
            raise FormatError(f"{_lmdb_file(path)} is truncated ({status.st_size} bytes)")
        yield from _snapshot(environment, path)


def _snapshot(environment: Any, path: FilePath) -> Iterator[Record]:
    """Readers take no lock, so a writer that works in place reuses their pages from its second commit on."""
    version = environment.info()["last_txnid"]

    def require_unchanged() -> None:
        if environment.info()["last_txnid"] != version:
            raise FormatError(f"the LMDB {path} was changed while it was being read; open it again")

    with environment.begin() as transaction:
        for record in transaction.cursor():
            require_unchanged()
            yield record
            require_unchanged()


class _LmdbWriter:
    """A new database is written to a file of its own, so that those who read the old one can finish."""

    def __init__(self, path: FilePath, append: bool) -> None:
        self._path, self._records, self._size = path, list[Record](), 0
        self._pending: AtomicFile | None = None
        with _lmdb_errors("write", path) as lmdb:
            if append:
                self._environment = lmdb.open(os.fspath(path))
                return
            with suppress(FileExistsError):
                os.mkdir(path)
            self._pending = AtomicFile(_lmdb_file(path))
            try:
                self._environment = lmdb.open(os.fspath(self._pending.file.name), subdir=False, lock=False)
            except BaseException:
                self._pending.close()
                raise

    def put(self, key: bytes, value: bytes) -> None:
        with _lmdb_errors("write", self._path):
            most = self._environment.max_key_size()
            if not 0 < len(key) <= most:
                raise ValueError(f"a record needs a key of 1 to {most} bytes")
        self._records.append((key, value))
        self._size += len(key) + len(value)
        if self._pending and self._size > _LMDB_BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        """The map grows as it is needed, because address space may be limited."""
        with _lmdb_errors("write", self._path) as lmdb:
            while self._records:
                try:
                    with self._environment.begin(write=True) as transaction:
                        transaction.cursor().putmulti(self._records)
                    self._records, self._size = [], 0
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    size = self._environment.info()["map_size"]
                    self._environment.set_mapsize(size + max(size // 4, 2 * self._size))

    def commit(self) -> None:
        self._flush()
        if not self._pending:
            return
        with _lmdb_errors("write", self._path) as lmdb:
            self._environment.close()
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._path, "lock.mdb"))  # it describes the old file
            with closing(self._pending):
                self._pending.publish()
            self._pending, self._environment = None, lmdb.open(os.fspath(self._path))

    def close(self) -> None:
        self._environment.close()
        if self._pending:
            self._pending.close()


class Reader:
    """Goes round and round a database. Of `shards` readers, each takes its share of the records in turn."""

    def __init__(
        self, db_type: str, path: str, shards: int = 1, shard: int = 0, first_key: bytes = b""
    ) -> None:
        self.db_type, self.path, self._shards, self._shard = db_type, path, shards, shard
        self._first_key = first_key
        self._records: Iterator[tuple[int, Record]] | None = None
        self._ahead: list[tuple[int, Record]] = []  # read and not yet taken, each with its number
        self._next = 0  # the number after that of the last that was taken
        self.taken = 0  # how many have been, in all
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.db_type, self.path, self._shards, self._shard, self.peek()[0])

    def peek(self) -> Record:
        """The record that comes next."""
        with self._lock:
            self._read_ahead(1)
            return self._ahead[0][1]

    def look(self, after: int, count: int) -> list[Record]:
        """The records that will come once `after` have been taken in all. None if it is past that."""
        with self._lock:
            if (start := after - self.taken) < 0:
                return []
            self._read_ahead(start + count)
            return [record for _, record in self._ahead[start : start + count]]

    def take(self, count: int) -> list[Record]:
        """All of them or, if it is interrupted, none."""
        with self._lock:
            self._read_ahead(count)
            numbers, records = zip(*self._ahead[:count])
            self._ahead, self._next, taken = self._ahead[count:], numbers[-1] + 1, list(records)
            self.taken += count
        return taken

    def _read_ahead(self, count: int) -> None:
        # An interrupt ends a generator. This one is put back only if none came, and otherwise opened again.
        records, self._records = self._records, None
        while len(self._ahead) < count:
            records = records or self._records_from(self._ahead[-1][0] + 1 if self._ahead else self._next)
            self._ahead.append(next(records))
        self._records = records

    def _records_from(self, start: int) -> Iterator[tuple[int, Record]]:
        """Without end. The very first is the one with `first_key`, if there is one."""
        wanted = b"" if start else self._first_key
        while True:
            is_whole, found = not (start or wanted), False
            for number, record in enumerate(read_records(self.db_type, self.path)):
                if number >= start and number % self._shards == self._shard and wanted in (b"", record[0]):
                    wanted, found = b"", True
                    yield number, record
            if is_whole and not found:
                share = f" for shard {self._shard} of {self._shards}" if self._shards > 1 else ""
                raise FormatError(f"{self.path} has no records{share}")
            start, wanted = 0, b""
