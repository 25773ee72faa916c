"""Counting what an emulated kernel reads from and writes to the GPU's memory.

The n-th loads that the threads of a warp make through one pointer are a *request*, and so are the n-th
stores. A request asks for the distinct values that it names, and touches whole sectors. No cache is assumed:
what two requests name is counted twice. Shared memory is not counted.
"""

# mypy: allow-untyped-decorators

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from recaffe.operators.cuda.checked_pointers import ADDRESS_BITS, RECORDER, WHOLE_BLOCK
from recaffe.operators.cuda.launch import WARP
from recaffe.operators.spec import Array

SECTOR = 32  # bytes

_PLACE_BITS = 36  # of an address, which are enough to tell one tensor's values apart
_LOG = np.zeros(1 << 18, np.int64)  # the number of events, and then those
_WHEN_FULL = ctypes.CFUNCTYPE(None)
_recording: list["_Tally"] = []


@dataclass
class Traffic:
    """One launch's, in bytes."""

    kernel: str
    blocks: int
    threads: int
    read: int = 0
    written: int = 0
    in_sectors: int = 0  # both, if every request takes whole sectors

    @property
    def moved(self) -> int:
        return self.read + self.written


def _starts(changes: Array) -> Array:
    """For each place, where its run starts. `changes` is set between two runs."""
    return np.maximum.accumulate(np.where(np.append(True, changes), np.arange(changes.size + 1), 0))


def _differs(values: Array) -> Array:
    return np.asarray(values[1:] != values[:-1])


class _Tally:
    def __init__(self, traffic: Traffic, item_sizes: Sequence[int]) -> None:
        self._traffic, self._item_sizes = traffic, np.array([0, *item_sizes])
        self._events = np.array([WHOLE_BLOCK])

    def take_log(self, is_last: bool) -> None:
        """Count the warps that have finished, and keep the events of the one that has not."""
        events = np.append(self._events, _LOG[1 : 1 + _LOG[0]])
        marks = np.flatnonzero(events < 1 << ADDRESS_BITS)
        threads = events[marks]
        new_warp = np.append(True, _differs(threads // WARP))
        stop = events.size if is_last else marks[new_warp][-1]
        self._events, _LOG[0] = events[stop:], 0
        accesses = np.flatnonzero(events[:stop] >= 1 << ADDRESS_BITS)
        if accesses.size:
            turns = np.cumsum(events < 1 << ADDRESS_BITS)[accesses] - 1
            repeats = np.where(threads == WHOLE_BLOCK, -(-self._traffic.threads // WARP), 1)
            self._count(events[accesses], turns, np.cumsum(new_warp), repeats)

    def _count(self, accesses: Array, turns: Array, warps: Array, repeats: Array) -> None:
        """Each access is in some thread's turn, and each turn has a warp and a number of repeats."""
        tags = (accesses >> ADDRESS_BITS).astype(np.uint16)
        order = np.argsort(tags, kind="stable")
        tags, turns, places = tags[order], turns[order], accesses[order] & (1 << _PLACE_BITS) - 1
        nth = np.arange(tags.size) - _starts(_differs(tags) | _differs(turns))
        requests = _starts(_differs(tags) | _differs(warps[turns])) + nth
        keys = np.sort(requests << _PLACE_BITS | places)  # which moves none to another tag or warp
        weights = repeats[turns]
        asked = np.append(True, _differs(keys)) * weights * self._item_sizes[tags >> 1]
        written = int(asked[tags & 1 == 1].sum())
        self._traffic.read += int(asked.sum()) - written
        self._traffic.written += written
        self._traffic.in_sectors += SECTOR * int(weights[np.append(True, _differs(keys // SECTOR))].sum())


@_WHEN_FULL
def _empty_the_log() -> None:
    _recording[-1].take_log(is_last=False)


@functools.cache
def _recorder() -> Any:
    log = numba.types.CPointer(numba.types.int64)
    address, size = _LOG.ctypes.data, _LOG.size

    @numba.extending.intrinsic
    def the_log(typing: Any) -> Any:
        def generate(context: Any, builder: Any, *_: Any) -> Any:
            return builder.inttoptr(context.get_constant(numba.int64, address), context.get_value_type(log))

        return log(), generate

    def record(event: int) -> None:
        events = the_log()
        events[0] += 1
        events[events[0]] = event
        if events[0] == size - 1:
            _empty_the_log()

    return numba.cfunc("void(int64)")(record)


@contextmanager
def recording(traffic: Traffic, item_sizes: Sequence[int]) -> Iterator[None]:
    """Count a launch, whose pointers are numbered from 1 and have these item sizes. No other may run."""
    _recording.append(tally := _Tally(traffic, item_sizes))
    RECORDER.value, _LOG[0] = _recorder().address, 0
    try:
        yield
        tally.take_log(is_last=True)
    finally:
        RECORDER.value = None
        _recording.clear()
