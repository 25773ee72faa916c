"""Bounds checks for compiled kernels. They work on raw pointers, which numba's own checks do not cover."""

import ctypes
import functools
import itertools
import mmap

import numpy as np

from recaffe.operators.backend.buffer import address_of, round_up
from recaffe.operators.cpu.threads import Launcher
from recaffe.runtime.execute.frame import Frame

_libc = ctypes.CDLL(None)
_turns = itertools.count()


def fenced(nbytes, at_the_end):
    """Bytes that start or end at a page which may not be touched."""
    inner = round_up(nbytes, mmap.PAGESIZE)
    region = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert _libc.mprotect(ctypes.c_void_p(address_of(region) + offset), mmap.PAGESIZE, 0) == 0
    return region[mmap.PAGESIZE + (inner - nbytes) * at_the_end :][:nbytes]


def check_bounds(monkeypatch):
    """Run each launch on fenced copies of its blocks, so that a stray access ends the process."""
    resize = Frame.resize

    def resize_fenced(frame, *arguments):
        is_bound = resize(frame, *arguments)
        if is_bound and frame._launcher:
            frame._launcher.run = functools.partial(run_fenced, frame)
            frame._launcher.run_all = functools.partial(run_fenced, frame, 0, len(frame._launches))
        return is_bound

    monkeypatch.setattr(Frame, "resize", resize_fenced)


def run_fenced(frame, start, stop):
    executable = frame.executable
    for index in range(start, stop):
        step, addresses, at_the_end = (
            executable.steps[executable.owners[index]],
            frame._table.copy(),
            next(_turns) % 3 > 0,
        )
        blocks = {block for launch in step.launches for block in launch.blocks() if not block.per_thread}
        copies = {
            executable.slots[block]: fenced(frame._size_of(block.nbytes), at_the_end) for block in blocks
        }
        homes = {slot: int(addresses[slot]) for slot in copies}
        for slot, copy in copies.items():
            addresses[slot] = address_of(copy)
            ctypes.memmove(address_of(copy), homes[slot], copy.size)
        scratch, launcher = (
            fenced(frame._size_of(step.scratch_bytes), at_the_end),
            Launcher(frame._launches, addresses, 1),
        )
        launcher.prepare(address_of(scratch), 0, 1)
        if launcher.run(index, index + 1) == index:
            return index
        for slot, copy in copies.items():
            ctypes.memmove(homes[slot], address_of(copy), copy.size)
    return stop
