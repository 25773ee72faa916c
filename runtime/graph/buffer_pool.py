"""Reusing the memory of tensors that are no longer needed. Fresh memory would cost a page fault per page."""

import math
from sys import getrefcount

import numpy as np

from recaffe.operators.backend.buffer import ALIGNMENT, address_of
from recaffe.runtime.graph.tensor import Key, Tensor

_MOST = (
    4  # the blob's, one that deferred blobs need, one that a failed run restores, and the one being written
)
_MOST_WASTE = 4  # memory serves tensors of down to this fraction of its size


def _references(tensor: Tensor) -> int:
    """Views refer to the allocation, not to the array, so that is counted too."""
    return getrefcount(tensor) + getrefcount(tensor.storage) + getrefcount(tensor.storage.base)


class BufferPool:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def take(self, key: Key) -> Tensor:
        """An uninitialized tensor on the host, for the caller to fill before anyone else sees it."""
        for tensor in self._tensors:
            if _references(tensor) == _UNSHARED:
                return tensor if tensor.key == key else self._replace(tensor, key)
        return self._replace(None, key)

    def _replace(self, old: Tensor | None, key: Key) -> Tensor:
        nbytes = math.prod(key[0]) * key[1].itemsize + ALIGNMENT
        if old is not None and nbytes <= old.storage.base.size <= _MOST_WASTE * nbytes + 4096:
            memory, start = old.storage.base, old.origin
        else:
            memory = np.empty(nbytes, np.uint8)
            start = address_of(memory)
        tensor = Tensor(np.ndarray(key[0], key[1], memory, -start % ALIGNMENT), start + -start % ALIGNMENT)
        tensor.origin = start
        self._tensors = [*(each for each in self._tensors if each is not old), tensor][-_MOST:]
        return tensor


def _count_unshared() -> int:
    """As `take` would count for a tensor that only the pool has. That differs between versions of Python."""
    tensors = [Tensor(np.empty(2)[1:])]
    for tensor in tensors:
        count = _references(tensor)
    return count


_UNSHARED = _count_unshared()
