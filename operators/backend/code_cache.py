"""The cache of compiled kernels on disk.

numba's own cache misses edits to helpers in other files, and takes longer to load than small nets take to
run. This one is keyed on the sources of all operators and kernels, and holds plain machine code.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from recaffe.proto import FormatError
from recaffe.proto.files import write_file


@functools.cache
def cache_folder(back_end: str, *versions: str) -> Path:
    """Where code from these sources and tools is kept. RECAFFE_CACHE_DIR moves it."""
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("RECAFFE_CACHE_DIR") or Path(caches, "recaffe")
    return Path(root, f"{back_end}-{digest.hexdigest()[:16]}")


def cached_code(path: Path, make: Callable[[], bytes], most_files: int | None = None) -> bytes:
    """The code at `path`, made afresh if it is missing or damaged.

    `most_files` is for code that is quick to make, and of which there is no end: the oldest gives way.
    """
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return data[32:]
    if most_files is None:
        _announce(path.parent)
    code = make()
    with contextlib.suppress(OSError, FormatError):  # with nowhere to write, each process compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, hashlib.sha256(code).digest() + code)
        if most_files and len(files := list(path.parent.iterdir())) > most_files:
            for old in sorted(files, key=os.path.getmtime)[: len(files) - most_files * 3 // 4]:
                old.unlink()
    return code


@functools.cache
def _announce(folder: Path) -> None:
    print(f"recaffe: compiling kernels for this machine; later runs load them from {folder}", file=sys.stderr)
