"""Replacing a file in one step, so that a reader or a crash never meets half of it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recaffe.proto.errors import FormatError

FilePath = str | os.PathLike[str]


@contextmanager
def file_errors(verb: str, path: FilePath) -> Iterator[None]:
    """Turn the system's refusal into a FormatError that names the file."""
    try:
        yield
    except (OSError, ValueError) as error:  # a ValueError is a null in the name
        raise FormatError(
            f"cannot {verb} {path!s:.500}: {getattr(error, 'strerror', None) or error}"
        ) from None


class AtomicFile:
    """A file that is written under another name, and takes the place of `path` when it is published."""

    def __init__(self, path: FilePath) -> None:
        self._target = Path(os.path.realpath(path))  # a link stays a link
        is_special = os.path.exists(path) and not os.path.isfile(path)  # /dev/null must not be replaced
        hidden = self._target.with_name(f".{self._target.name[:40]}.{uuid.uuid4().hex}")
        self._pending = None if is_special else hidden
        self.file = open(self._pending or path, "wb")  # noqa: SIM115 (`close` closes it)

    def publish(self) -> None:
        """Make what was written so far the file. Later writes add to it."""
        self.file.flush()
        if self._pending:
            os.fsync(self.file.fileno())
            self.file.close()  # Windows cannot rename an open file
            with suppress(FileNotFoundError):
                shutil.copymode(self._target, self._pending)
            self._pending.replace(self._target)
            self._pending, self.file = None, open(self._target, "ab")  # noqa: SIM115

    def close(self) -> None:
        """A file that was never published is dropped."""
        try:
            self.file.close()
        finally:
            if self._pending:
                self._pending.unlink(missing_ok=True)
