"""`workspace.C.create_db` and the objects that it hands out."""

import enum
import os
import weakref

from recaffe.proto import FormatError
from recaffe.proto.databases import Record, Writer, open_writer, read_records
from recaffe.proto.files import FilePath


class Mode(enum.Enum):
    read = 0
    write = 1  # add to what is there
    new = 2


class Cursor:
    def __init__(self, db_type: str, path: str) -> None:
        self._source = db_type, path
        self.seek_to_first()

    def supports_seek(self) -> bool:
        return False

    def seek_to_first(self) -> None:
        self._records = read_records(*self._source)
        self.next()

    def next(self) -> None:
        self._record = next(self._records, None)

    def valid(self) -> bool:
        return self._record is not None

    def key(self) -> bytes:
        return self._current()[0]

    def value(self) -> bytes:
        return self._current()[1]

    def _current(self) -> Record:
        if self._record is None:
            raise FormatError(f"the cursor is past the last record of {self._source[1]}")
        return self._record


class Transaction:
    """As in Caffe2, it commits when it is deleted, too."""

    def __init__(self, db: "DB") -> None:
        self._db = db

    def put(self, key: str | bytes, value: str | bytes) -> None:
        self._db.writer().put(*(text.encode() if isinstance(text, str) else text for text in (key, value)))

    def commit(self) -> None:
        self._db.writer().commit()

    def __del__(self) -> None:
        if self._db.is_writing:
            self.commit()


class DB:
    """One that is open for writing is closed when it is deleted, and at exit."""

    def __init__(self, db_type: str, name: FilePath, mode: Mode) -> None:
        self._source = db_type, os.path.abspath(name)
        self._writer = None if mode == Mode.read else open_writer(*self._source, append=mode == Mode.write)
        self._finish = weakref.finalize(self, _finish, self._writer, os.getpid())
        if mode == Mode.read:
            self.new_cursor()  # so that a missing database is found now

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._finish.alive

    def writer(self) -> Writer:
        if self._writer is None or not self.is_writing:
            raise FormatError(f"{self._source[1]} is not open for writing")
        return self._writer

    def new_cursor(self) -> Cursor:
        return Cursor(*self._source)

    def new_transaction(self) -> Transaction:
        self.writer()
        return Transaction(self)

    def close(self) -> None:
        self._finish()


def _finish(writer: Writer | None, process: int) -> None:
    if writer is not None and process == os.getpid():  # not in a forked child
        try:
            writer.commit()
        finally:
            writer.close()
