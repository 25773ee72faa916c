"""The JSON Lines file that a job writes to, and resumes from."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from recaffe.proto import FormatError
from recaffe.proto.atomic_write import AtomicFile, FilePath, file_errors
from recaffe.runtime.jobs.job import Record

_OPENING = '{"job": "'


class Journal:
    """Each line has a record and the job's `key`, so that two jobs' results never mix.

    Opening it drops a torn last line and earlier errors, whose inputs are then tried again.
    `accepts` says whether a line with another key is of this job all the same.
    """

    def __init__(self, path: FilePath, key: str, accepts: Callable[[str], bool] = lambda key: False) -> None:
        self._path, self._key, self._accepts = Path(path), key, accepts
        self._done: set[str] = set()
        with file_errors("write", path):
            self._path.open("ab").close()
            if self._path.is_file():
                self._resume()

    def _resume(self) -> None:
        """A line at a time, as results may be larger than memory."""
        is_tidy = True
        with self._path.open("rb") as stored:
            for line, name in self._finished():
                self._done.add(os.path.abspath(name))
                is_tidy = is_tidy and stored.read(len(line)) == line
            is_tidy = is_tidy and not stored.read(1)
        if not is_tidy:
            with closing(AtomicFile(self._path)) as pending:
                pending.file.writelines(kept for kept, _ in self._finished())
                pending.publish()

    def has(self, name: str) -> bool:
        """Whether this input had a result when the file was opened."""
        return os.path.abspath(name) in self._done

    def add(self, record: Record) -> None:
        """Append a line, at once."""
        with file_errors("write", self._path), self._path.open("ab") as file:
            file.write(json.dumps({"job": self._key, **record}).encode() + b"\n")

    def _finished(self) -> Iterator[tuple[bytes, str]]:
        """The lines to keep, in UTF-8, and the input of each."""
        keys = {self._key}
        for number, line in enumerate(self._lines(), 1):
            record = self._parsed(line, number)
            if record is None or "error" in record:
                continue
            if record["job"] not in keys and (len(keys) > 1 or not self._accepts(record["job"])):
                fault = "has results of another model or other settings"
                raise FormatError(f"{self._path} {fault}; choose another file")
            keys.add(record["job"])
            yield line.rstrip().encode() + b"\n", record["input"]

    def _lines(self) -> Iterator[str]:
        with self._path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        try:
            with self._path.open(encoding=encoding) as file:
                yield from file
        except UnicodeError:
            fault = "is not a file of results, or its encoding was changed"
            raise FormatError(f"{self._path} {fault}; choose another file, or save it as UTF-8") from None

    def _parsed(self, line: str, number: int) -> Record | None:
        """None for a blank line, and for a last one that was cut short."""
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
            if isinstance(record, dict) and all(isinstance(record.get(key), str) for key in ("job", "input")):
                return record
        is_torn = not line.endswith("\n") and _OPENING.startswith(line[: len(_OPENING)])
        if is_torn or not line.strip():
            return None
        raise FormatError(f"line {number} of {self._path} is not a result; choose another file")
