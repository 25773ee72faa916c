"""Changing a few rows of a large table in place, while its earlier tensors keep their values."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import address_of
from recaffe.runtime.graph.tensor import Tensor

_RECORD_BYTES = 1024  # roughly what an undo record takes, besides its rows

_handing_on = threading.RLock()  # so that no thread meets a table between two states
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_handing_on.acquire, after_in_parent=_handing_on.release, after_in_child=_handing_on.release
    )


@dataclass(eq=False)
class _Undo:
    later: "Table"
    rows: Array
    values: Array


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
            undos, latest = [], self
            while latest._undo is not None:
                undos.append(latest._undo)
                latest = latest._undo.later
            array = latest.storage.copy()
            for undo in reversed(undos):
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
        if (len(self._records) + 1) * (values.nbytes + _RECORD_BYTES) > array.nbytes:
            return Table(array.copy(), self.owner)  # the records of an early tensor must not pile up
        later = Table(array, self.owner, self._records)
        with _handing_on:
            self._undo = _Undo(later, rows, values)
            self._records.add(self._undo)
        return later
