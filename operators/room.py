"""Refusing a tensor that will not fit. The system would grant it, and kill the process when it was used."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from recaffe.operators.spec import Spec, require

_SMALL = 8 << 20  # not worth asking the system about


def available_bytes() -> int:
    """What the machine can free, within its container's limit. Elsewhere than on Linux, all it has."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        words = Path("/proc/meminfo").read_text().split()
        limits.append(1024 * int(words[words.index("MemAvailable:") + 1]))
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_room(specs: Iterable[Spec]) -> None:
    for spec in specs:
        if spec.nbytes > _SMALL and spec.nbytes > (free := available_bytes()):
            sizes = f"needs {spec.nbytes / 1e9:.3g} GB, but {free / 1e9:.3g} GB of memory is available"
            require(False, f"a tensor of {spec} {sizes}")
