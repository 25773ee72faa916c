"""The JSON Lines file that a job writes to, and resumes from."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from recaffe.proto import FormatError
from recaffe.proto.atomic_write import AtomicFile, FilePath, file_errors
from recaffe.runtime.jobs.job import Record

_OPENING = b'{"job": "'


class Journal:
    """Each line has a record and the job's `key`, so that two jobs' results never mix.

    Opening it drops a torn last line and earlier errors, whose inputs are then tried again.
    """

    def __init__(self, path: FilePath, key: str) -> None:
        self._path, self._key = Path(path), key
        self._done: set[str] = set()
        with file_errors("write", path):
            self._path.open("ab").close()
            if self._path.is_file():
                self._resume()

    def _resume(self) -> None:
        """A line at a time, as results may be larger than memory."""
        size, line = 0, b"\n"
        for line, name in self._finished():
            self._done.add(os.path.abspath(name))
            size += len(line)
        if size != self._path.stat().st_size or not line.endswith(b"\n"):
            with closing(AtomicFile(self._path)) as pending:
                pending.file.writelines(kept.rstrip() + b"\n" for kept, _ in self._finished())
                pending.publish()

    def has(self, name: str) -> bool:
        return os.path.abspath(name) in self._done

    def add(self, record: Record) -> None:
        with file_errors("write", self._path), self._path.open("ab") as file:
            file.write(json.dumps({"job": self._key, **record}).encode() + b"\n")

    def _finished(self) -> Iterator[tuple[bytes, str]]:
        """The lines to keep, and the input of each."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                record = self._parsed(line, number)
                if record is None or "error" in record:
                    continue
                if record["job"] != self._key:
                    fault = "has results of another model or other settings"
                    raise FormatError(f"{self._path} {fault}; choose another file")
                yield line, record["input"]

    def _parsed(self, line: bytes, number: int) -> Record | None:
        """None for a blank line, and for a last one that was cut short."""
        text = line.removeprefix(codecs.BOM_UTF8)
        with suppress(ValueError, RecursionError):
            record = json.loads(text)
            if isinstance(record, dict) and "job" in record and isinstance(record.get("input"), str):
                return record
        is_torn = line.splitlines() == [line] and _OPENING.startswith(text[: len(_OPENING)])
        if is_torn or not text.strip():
            return None
        raise FormatError(f"line {number} of {self._path} is not a result; choose another file")
