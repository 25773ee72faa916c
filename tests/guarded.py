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


def run_fenced(frame, start, stop, first=None):
    index = start if first is None else first
    while start <= index < stop:
        result = run_one(frame, index)
        if result == index:
            return index
        index += 1 if result > index else result + 2  # a loop's last launch jumps back
    return stop if index == stop else index - 1 - stop


def run_one(frame, index):
    executable, addresses, at_the_end = frame.executable, frame._table.copy(), next(_turns) % 3 > 0
    step, slots = executable.steps[executable.owners[index]], executable.slots
    if step.kernel == "NUMBA loop":  # it writes addresses into the table, for later launches
        return Launcher.run(frame._launcher, index, index + 1)
    used = {block for launch in step.launches for block in launch.blocks() if not block.per_thread}
    blocks = {holder(frame, block) for block in used}
    copies = {slots[block]: fenced(frame._size_of(block.nbytes), at_the_end) for block in blocks}
    homes = {slot: int(addresses[slot]) for slot in copies}
    for slot, copy in copies.items():
        ctypes.memmove(address_of(copy), homes[slot], copy.size)
    for block in used:
        slot = slots[holder(frame, block)]
        addresses[slots[block]] += address_of(copies[slot]) - homes[slot]
    scratch = fenced(frame._size_of(step.scratch_bytes), at_the_end)
    launcher = Launcher(frame._launches, addresses, 1)
    launcher.prepare(address_of(scratch), 0, 1)
    result = launcher.run(index, index + 1)
    for slot, copy in copies.items() if result != index else ():
        ctypes.memmove(homes[slot], address_of(copy), copy.size)
    return result


def holder(frame, block):
    """The block with the memory that a loop's window now points into. Any other holds its own."""
    start = {each: frame._table[frame.executable.slots[each]] for each in (block, *block.windows)}
    below = [each for each in block.windows if start[each] <= start[block]]
    return holder(frame, max(below, key=start.get)) if block.windows else block
