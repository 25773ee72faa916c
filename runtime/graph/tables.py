"""Changing a few rows of a large table in place, while its earlier tensors keep their values."""

import os
import threading
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import address_of
from recaffe.operators.backend.device import DeviceArray
from recaffe.runtime.graph.tensor import DeviceTensor, Tensor

_RECORD_BYTES = 1024  # roughly what an undo record takes, besides its rows

_handing_on = threading.RLock()  # so that no thread meets a table between two states
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_handing_on.acquire, after_in_parent=_handing_on.release, after_in_child=_handing_on.release
    )


@dataclass(eq=False)
class _Undo:
    later: Any  # a table of the same kind
    rows: Any  # arrays on its device
    values: Any


def _history(table: Any) -> tuple[Any, list[_Undo]]:
    """The table that has the memory now, and the records that lead back from that."""
    undos = []
    while table._undo is not None:
        undos.append(table._undo)
        table = table._undo.later
    return table, undos[::-1]


def _pile_up(records: Sized, saved: int, whole: int) -> bool:
    """Whether the records of an early tensor would come to more bytes than a copy."""
    return (len(records) + 1) * (saved + _RECORD_BYTES) > whole


class Table(Tensor):
    """A tensor that hands its memory on to its next value, and keeps only the rows that change.

    If it is read after that, as by a deferred blob or after a failed run, it makes itself a copy.
    """

    __slots__ = ("_memory", "_records", "_undo", "owner")

    def __init__(
        self, array: Array, owner: Callable[[], object], records: "weakref.WeakSet[_Undo] | None" = None
    ) -> None:
        self.storage, self.key = array, (array.shape, array.dtype, None)
        self.owner = owner  # a weak reference to the one blob or workspace that may change it in place
        self._memory = array  # another thread's run may be reading it by address, and sees the new rows
        self._undo: _Undo | None = None
        self._records = weakref.WeakSet() if records is None else records  # all that lead to this memory

    @property
    def array(self) -> Array:
        with _handing_on:
            return self._rebuilt()

    def _rebuilt(self) -> Array:
        if self._undo is not None:
            latest, undos = _history(self)
            array = latest.storage.copy()
            for undo in undos:
                array[undo.rows] = undo.values
            self.storage, self._undo, self._records = array, None, weakref.WeakSet()
        return self.storage  # type: ignore[no-any-return]

    @property
    def address(self) -> int:  # type: ignore[override]
        return address_of(self.array)

    def successor(self, indices: Array) -> "Table":
        """A tensor of the same values, in which the caller may change the rows at `indices`."""
        array = self.array
        rows = indices.ravel().astype(np.intp).clip(0, len(array) - 1)
        values = array[rows]
        if _pile_up(self._records, values.nbytes, array.nbytes):
            return Table(array.copy(), self.owner)
        later = Table(array, self.owner, self._records)
        with _handing_on:
            self._undo = _Undo(later, rows, values)
            self._records.add(self._undo)
        return later


class DeviceTable(DeviceTensor):
    """A Table on a GPU. Its records stay there too, but it makes its copy by way of the host."""

    __slots__ = ("_memory", "_records", "_undo", "owner")

    def __init__(
        self, array: DeviceArray, owner: Callable[[], object], records: "weakref.WeakSet[_Undo] | None" = None
    ) -> None:
        self._memory, self.key, self.address = array, (array.shape, array.dtype, array.device), -1
        self.owner = owner
        self._undo: _Undo | None = None
        self._records = weakref.WeakSet() if records is None else records

    @property
    def storage(self) -> DeviceArray:
        with _handing_on:
            if self._undo is not None:
                (latest, undos), gpu = _history(self), self._memory.device
                array = gpu.download(latest._memory)
                for undo in undos:
                    array[gpu.download(undo.rows)] = gpu.download(undo.values)
                self._memory, self._undo, self._records = gpu.upload(array), None, weakref.WeakSet()
            return self._memory

    def successor(self, rows: DeviceArray, values: DeviceArray) -> "DeviceTable":
        """A tensor of the same values, in which the caller may change `rows`. Those now hold `values`."""
        array = self.storage
        if _pile_up(self._records, values.nbytes, array.nbytes):
            return DeviceTable(array.device.copy(array), self.owner)
        later = DeviceTable(array, self.owner, self._records)
        with _handing_on:
            self._undo = _Undo(later, rows, values)
            self._records.add(self._undo)
        return later
