"""Limits on processors and memory, as containers, systemd and Slurm lay them out."""

import os

import pytest

from recaffe.operators import machine

UNIFIED = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
DISK = "25 1 8:1 / / rw - ext4 /dev/sda1 rw"


def version_1(top):
    names = "cpu,cpuacct", "cpuset", "memory"
    return "\n".join(f"31 1 0:27 {top} /sys/fs/cgroup/{n} rw - cgroup cgroup rw,{n}" for n in names)


LAYOUTS = {
    "a container": ("0::/", UNIFIED, {"cpu.max": "250000 100000", "memory.max": "5000"}),
    "a systemd slice": (
        "0::/batch.slice/a:b.service",
        UNIFIED,
        {
            "batch.slice/cpu.max": "300000 100000",
            "batch.slice/memory.max": "9000",
            "batch.slice/a:b.service/cpu.max": "max 100000",
            "batch.slice/a:b.service/memory.max": "5000",
            "other.slice/memory.max": "1",
        },
    ),
    "slurm on version 1": (
        "5:cpuset:/elsewhere\n4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n0::/",
        version_1("/"),
        {
            "memory/slurm/job/memory.limit_in_bytes": "5000",
            "memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
            "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/slurm/job/cpu.cfs_period_us": "50000",
            "cpu,cpuacct/slurm/job/step/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/slurm/job/step/cpu.cfs_period_us": "100000",
        },
    ),
    "a container on version 1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        version_1("/docker/abc"),
        {
            "memory/memory.limit_in_bytes": "5000",
            "cpu,cpuacct/cpu.cfs_quota_us": "300000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return tmp_path


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_lowest_limit_of_its_groups_binds(root, name):
    groups, mounts, limits = LAYOUTS[name]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": f"{DISK}\n{mounts}"}
    for path, text in (files | {f"sys/fs/cgroup/{path}": text for path, text in limits.items()}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text + "\n")
    assert (machine.usable_cpus(), machine.available_bytes()) == (3, 5000)


def test_without_groups_it_has_the_machine(root):
    assert machine.usable_cpus() == 64 and machine.available_bytes() > 10**6


@pytest.mark.parametrize(("ranks", "bound_to", "expected"), [(4, 16, 4), (2, 1, 1), (32, 16, 1)])
def test_the_ranks_on_a_machine_share_its_processors(monkeypatch, tmp_path, ranks, bound_to, expected):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine.os, "cpu_count", lambda: 16)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(bound_to), raising=False)
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", str(ranks))
    assert machine.usable_cpus() == expected
