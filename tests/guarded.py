"""Bounds checks for compiled kernels. They work on raw pointers, which numba's own checks do not cover."""

import ctypes
import itertools
import mmap

import numpy as np

from recaffe.operators.backend.buffer import address_of, round_up
from recaffe.operators.cpu.threads import pool
from recaffe.runtime.execute.executable import Executable

_libc = ctypes.CDLL(None)
_turns = itertools.count()


def fenced(nbytes, at_the_end):
    """Bytes that start or end at a page which may not be touched."""
    inner = round_up(nbytes, mmap.PAGESIZE)
    region = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert _libc.mprotect(ctypes.c_void_p(address_of(region) + offset), mmap.PAGESIZE, 0) == 0
    return region[mmap.PAGESIZE + (inner - nbytes) * at_the_end :][:nbytes]


class FencedPool:
    """Runs each launch on fenced copies of its blocks, so that a stray access ends the process."""

    def __init__(self, plan):
        self.plan = plan

    def run(self, launches, count, _table, _scratch, pitch, _threads):
        plan, row = self.plan, self.plan._launches.strides[0]
        for done in range(count):
            step = plan._owners[(launches - plan._launch_table) // row + done]
            addresses, at_the_end = plan.memory._addresses.copy(), next(_turns) % 3 > 0
            blocks = {block for launch in step.launches for block in launch.blocks() if not block.per_thread}
            copies = {plan.memory.slots[block]: fenced(block.nbytes, at_the_end) for block in blocks}
            homes = {slot: int(addresses[slot]) for slot in copies}
            for slot, copy in copies.items():
                addresses[slot] = ctypes.memmove(address_of(copy), homes[slot], copy.size)
            scratch = fenced(step.scratch_bytes, at_the_end)
            if not pool().run(launches + done * row, 1, address_of(addresses), address_of(scratch), pitch, 1):
                return done
            for slot, copy in copies.items():
                ctypes.memmove(homes[slot], address_of(copy), copy.size)
        return count


def check_bounds(monkeypatch):
    plain = Executable._run_compiled

    def run_compiled(plan, start, stop):
        plan._pool = lambda: FencedPool(plan)
        plain(plan, start, stop)

    monkeypatch.setattr(Executable, "_run_compiled", run_compiled)
