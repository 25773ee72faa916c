"""Where a plan's blocks live on one GPU, and the launches that are bound to those places."""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block
from recaffe.operators.backend.device import GPU_ALIGNMENT, Device, DeviceArray
from recaffe.operators.cuda.queue import Queue
from recaffe.proto import DeviceError
from recaffe.runtime.compile.memory_plan import Lifetimes, assign_offsets
from recaffe.runtime.compile.steps import Step

# Launches are bound to an input as if it were a weight, until it has been replaced this often.
_CHANGES_OF_A_WEIGHT = 2


class GpuArena:
    """A net's plans share it, so it grows to the largest."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._memory: DeviceArray | None = None
        self._tenants: weakref.WeakSet[GpuFrame] = weakref.WeakSet()

    def reserve(self, nbytes: int, tenant: "GpuFrame") -> DeviceArray:
        if self._memory is None or nbytes > self._memory.nbytes:
            for other in self._tenants:  # so that the old memory is freed first
                other.leave_arena()
            self._memory = None
            self._memory = self._gpu.empty((nbytes,), np.dtype(np.uint8))
        self._tenants.add(tenant)
        return self._memory


def _flat(block: Block) -> tuple[tuple[int], Any]:
    return (block.nbytes // block.dtype.itemsize,), block.dtype


class GpuFrame:
    """Of the blocks that kernels write, results are allocated for each run, and the rest share an arena."""

    def __init__(
        self,
        gpu: Device,
        steps: Sequence[Step],
        slots: dict[Block, int],
        inputs: set[Block],
        written: Lifetimes,
        results: set[Block],
    ) -> None:
        self.gpu, self._slots, self._inputs = gpu, slots, inputs
        self._origins = {block: steps[first].group.anchor.origin for block, (first, _) in written.items()}
        inner = {block: span for block, span in written.items() if block not in results}
        self._offsets, self._nbytes = assign_offsets(inner, GPU_ALIGNMENT)
        self._results = [(slots[b], _flat(b), self._origins[b]) for b in written if b in results]
        self._pieces: dict[Block, DeviceArray] = {}
        self._queues: dict[Hashable, Queue] = {}
        self._pinned: dict[int, weakref.ref[DeviceArray]] = {}  # the inputs that queues are bound to, by slot
        self._changes: Counter[int] = Counter()

    def open(self, arrays: list[Any], arenas: dict[Device, GpuArena]) -> None:
        """Get ready for a run whose inputs are in `arrays`, and add the arrays for its results."""
        if self._offsets and not self._pieces:
            with self._origins[max(self._offsets, key=lambda block: block.nbytes)].error_context():
                memory = arenas.setdefault(self.gpu, GpuArena(self.gpu)).reserve(self._nbytes, self)
            self._pieces = {b: self.gpu.piece(memory, start, *_flat(b)) for b, start in self._offsets.items()}
        if changed := [slot for slot, pinned in self._pinned.items() if pinned() is not arrays[slot]]:
            self._changes.update(changed)
            self._queues, self._pinned = {}, {}
        for slot, spec, origin in self._results:
            try:
                arrays[slot] = self.gpu.empty(*spec)
            except DeviceError as cause:
                origin.fail(cause)

    def leave_arena(self) -> None:
        self._queues, self._pieces = {}, {}

    def array(self, arrays: list[Any], block: Block) -> DeviceArray:
        return self._pieces.get(block) or arrays[self._slots[block]]

    def queue(self, arrays: list[Any], key: Hashable, steps: Sequence[Step]) -> Queue:
        if key not in self._queues:
            queue = Queue(self.gpu)
            for step in steps:
                with step.group.anchor.origin.error_context():
                    queue.extend(step.launches, partial(self._locate, arrays))
            self._queues[key] = queue
        return self._queues[key]

    def _locate(self, arrays: list[Any], block: Block) -> DeviceArray | int:
        slot = self._slots[block]
        if block in self._inputs and self._changes[slot] < _CHANGES_OF_A_WEIGHT:
            self._pinned[slot] = weakref.ref(arrays[slot])
            return weakref.proxy(arrays[slot])  # type: ignore[return-value]
        return self.array(arrays, block) if block in self._pieces or block.array is not None else slot
