"""Reusing the memory of tensors that are no longer needed."""

import sys

from recaffe.operators.backend.buffer import address_of, aligned_empty
from recaffe.operators.spec import Array, DType, Shape
from recaffe.runtime.graph.tensor import Tensor


class BufferPool:
    """Hands out arrays again once nothing refers to them. Fresh memory would cost a page fault per page."""

    _MOST = 3  # the blob's, the one that deferred blobs still need, and the one being written

    def __init__(self) -> None:
        self._key: tuple[Shape, DType] | None = None
        self._arrays: list[tuple[Array, int]] = []
        self._unshared = (0, 0)

    def take(self, shape: Shape, dtype: DType) -> Tensor:
        """An uninitialized tensor, for the caller to fill before anyone else sees it."""
        if self._key != (shape, dtype):
            self._key, self._arrays = (shape, dtype), []
        for entry in self._arrays:
            if _references(entry) == self._unshared:
                return Tensor(*entry)
        array = aligned_empty(shape, dtype)
        entry = (array, address_of(array))
        del array
        self._unshared = _references(entry)
        self._arrays = [*self._arrays, entry][-self._MOST :]
        return Tensor(*entry)


def _references(entry: tuple[Array, int]) -> tuple[int, int]:
    """Views refer to the allocation, not to the array, so both are counted."""
    return sys.getrefcount(entry[0]), sys.getrefcount(entry[0].base)
