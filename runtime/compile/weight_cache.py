"""The weights and tables that are built into an executable."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import ALIGNMENT, Block, Buffer, address_of, aligned_empty
from recaffe.operators.backend.device import Device
from recaffe.operators.symbolic import fingerprint, pinned
from recaffe.runtime.graph.constants import Constant, array_of, sources
from recaffe.runtime.graph.tables import Table
from recaffe.runtime.graph.tensor import DeviceTensor, Tensor

# Packed, folded and uploaded weights by description. An entry lasts for as long as an executable has it.
WeightCache = weakref.WeakValueDictionary[Hashable, Any]


class Constants:
    """Knows which of one partition's blocks are constants. Those that are built in are added to `assumed`."""

    def __init__(self, cache: WeightCache, assumed: set[Tensor]) -> None:
        self.constants: dict[Block, Constant] = {}
        self._cache, self._assumed = cache, assumed
        self._tables: dict[Hashable, Buffer] = {}

    def prepared(self, function: Callable[..., Array], weights: Buffer, *settings: Hashable) -> Buffer:
        constant, weights, settings = self.constants[weights.block], weights.sized(int), pinned(settings)

        def make() -> Array:
            return function(weights.within(np.asarray(array_of(constant), order="C")), *settings)

        key = constant, weights.spec, weights.strides, weights.offset, function, settings
        return Buffer.holding(self._cached(key, constant, make))

    def table(self, gpu: Device | None, function: Callable[..., Array], *settings: Hashable) -> Buffer:
        if (key := (gpu, function, fingerprint(settings))) not in self._tables:
            self._tables[key] = Buffer.holding(function(*settings))
        return self._tables[key]

    def fill(self, blocks: Iterable[Block]) -> None:
        """Give an array on the right device to each block that is a constant or a table."""
        for block in blocks:
            if block in self.constants:
                constant = self.constants[block]
                block.array = self._cached(
                    (constant, block.gpu), constant, partial(array_of, constant), block.gpu
                )
            elif block.gpu and isinstance(block.array, np.ndarray):
                block.array = block.gpu.upload(block.array)

    def _cached(
        self, key: Hashable, constant: Constant, make: Callable[[], Array], gpu: Device | None = None
    ) -> Any:
        self._assumed.update(sources(constant))
        if (found := self._cache.get(key)) is not None:
            return found
        if gpu and isinstance(constant, DeviceTensor):  # from another GPU, and not by way of the host
            return self._cache.setdefault(key, gpu.copy(constant.storage))
        array = make()
        # A Table's memory will change, so a view of it would not do.
        lent = any(isinstance(source, Table) for source in sources(constant))
        if not (gpu or array.dtype.hasobject) and (
            lent or not array.flags.c_contiguous or address_of(array) % ALIGNMENT
        ):
            array, loose = aligned_empty(array.shape, array.dtype), array
            array[...] = loose
        # A view is an object of its own, so only executables keep the entry alive.
        found = self._cache[key] = gpu.upload(array) if gpu else array.view()
        return found
