"""Reusing the memory of tensors that are no longer needed. Fresh memory would cost a page fault per page."""

import math
from sys import getrefcount

import numpy as np

from recaffe.operators.backend.buffer import ALIGNMENT, address_of
from recaffe.runtime.graph.tensor import Key, Tensor

# The blob's, one that deferred blobs need, one that a failed run restores, and the one being written.
_MOST = 4
# Memory serves tensors of down to this fraction of its size, and small memory serves any.
_MOST_WASTE, _SMALL = 8, 1 << 18


class BufferPool:
    __slots__ = ("_tensors",)

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def take(self, key: Key) -> Tensor:
        """An uninitialized tensor on the host, for the caller to fill before anyone else sees it."""
        for tensor in self._tensors:
            # Views refer to the allocation, not to the array, so that is counted too.
            if (
                getrefcount(tensor) == _TENSOR
                and getrefcount(tensor.storage) + getrefcount(tensor.storage.base) == _ARRAY
            ):
                return tensor if tensor.key == key else self._replace(tensor, key)
        return self._replace(None, key)

    def _replace(self, old: Tensor | None, key: Key) -> Tensor:
        nbytes = math.prod(key[0]) * key[1].itemsize + ALIGNMENT
        if old is not None and nbytes <= old.storage.base.size <= _MOST_WASTE * nbytes + _SMALL:
            memory, start = old.storage.base, old.origin
        else:
            memory = np.empty(nbytes if old is None else 2 * nbytes, np.uint8)  # the next may be larger again
            start = address_of(memory)
        tensor = Tensor(np.ndarray(key[0], key[1], memory, -start % ALIGNMENT), start + -start % ALIGNMENT)
        tensor.origin = start
        if old is None:
            self._tensors = [tensor, *self._tensors[: _MOST - 1]]
        else:
            self._tensors[self._tensors.index(old)] = tensor
        return tensor


def _count_unshared() -> tuple[int, int]:
    """As `take` would count for a tensor that only the pool has. That differs between versions of Python."""
    tensors = [Tensor(np.empty(2)[1:])]
    for tensor in tensors:
        counts = getrefcount(tensor), getrefcount(tensor.storage) + getrefcount(tensor.storage.base)
    return counts


_TENSOR, _ARRAY = _count_unshared()
