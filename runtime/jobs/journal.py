"""The JSON Lines file that a job writes to, and resumes from."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from recaffe.proto import FormatError
from recaffe.proto.files import FilePath, read_file, write_file
from recaffe.runtime.jobs.job import Record


class Journal:
    """Each line has a record and the job's `key`, so that two jobs' results never mix.

    Opening it drops a torn last line and earlier errors, whose inputs are then tried again.
    """

    def __init__(self, path: FilePath, key: str) -> None:
        self._path, self._key = Path(path), key
        data = read_file(path) if self._path.exists() else b""
        kept = dict(self._finished(data))
        self._done = {os.path.abspath(name) for name in kept.values()}
        if b"".join(kept) != data or not data:
            write_file(path, b"".join(kept))

    def has(self, name: str) -> bool:
        return os.path.abspath(name) in self._done

    def add(self, record: Record) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(json.dumps({"job": self._key, **record}).encode() + b"\n")
        except OSError as error:
            raise FormatError(f"cannot write {self._path}: {error.strerror}") from None

    def _finished(self, data: bytes) -> Iterator[tuple[bytes, str]]:
        """The lines to keep, and the input of each."""
        lines, opening = data.removeprefix(b"\xef\xbb\xbf").split(b"\n"), b'{"job": "'
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                key, name = record["job"], os.fspath(record["input"])
            except (ValueError, LookupError, TypeError, RecursionError):
                if not line.strip() or (number == len(lines) and opening.startswith(line[: len(opening)])):
                    continue
                raise FormatError(
                    f"line {number} of {self._path} is not a result; choose another file"
                ) from None
            if "error" in record:
                continue
            if key != self._key:
                raise FormatError(
                    f"{self._path} has results of another model or other settings; choose another file"
                )
            yield line + b"\n", name
