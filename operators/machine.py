"""The processors and memory that this process may use, within the limits of its control groups."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def usable_cpus() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        share = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        counts += [-(-share[0] // share[1])] if share else []
    # The ranks that mpiexec starts on one machine share its processors.
    ranks = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS")
    if ranks:
        counts = [max(count // int(ranks), 1) for count in (os.cpu_count() or 1, *counts[1:])] + counts[:1]
    return min(counts)


def processor_name() -> str:
    named = re.search(r"(?m)^model name\s*:\s*(.+)", _text(_ROOT / "proc/cpuinfo"))
    return " ".join((named[1] if named else platform.processor() or platform.machine()).split())


def available_bytes() -> int:
    """What the machine can free, if no limit is lower."""
    import psutil  # only large tensors ask

    files = "memory.max", "memory.limit_in_bytes"
    limits = (limit for group in _groups("memory") for name in files for limit in _numbers(group, name))
    return min([int(psutil.virtual_memory().available), *limits])


def memory_in_use() -> tuple[int, int]:
    """This process's resident bytes, and the most that it has had."""
    import psutil

    now = int(psutil.Process().memory_info().rss)
    peak = re.search(r"VmHWM:\s*(\d+) kB", _text(_ROOT / "proc/self/status"))
    return now, max(now, 1024 * int(peak[1]) if peak else 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups, of either version, and of their ancestors, which bind too."""
    memberships = [line.split(":", 2) for line in _text(_ROOT / "proc/self/cgroup").splitlines()]
    for mount in map(str.split, _text(_ROOT / "proc/self/mountinfo").splitlines()):
        top, folder, kind, options = mount[3], _ROOT / mount[4][1:], mount[-3], mount[-1].split(",")
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options):
            continue
        for _, controllers, path in memberships:
            if controller in controllers.split(",") if kind == "cgroup" else not controllers:
                # A container may have only its own part of the tree mounted.
                own = PurePosixPath(path)
                own = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
                yield from (folder / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty for no limit, which is written "max" or -1."""
    words = [word for name in names for word in _text(group / name).split()]
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
