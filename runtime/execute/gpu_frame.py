"""Where a frame's blocks live on one GPU, and the launches that are bound to those places."""

import weakref
from collections.abc import Container
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block
from recaffe.operators.backend.device import GPU_ALIGNMENT, Device, DeviceArray
from recaffe.operators.cuda.queue import Queue
from recaffe.proto import DeviceError
from recaffe.runtime.compile.memory_plan import assign_offsets
from recaffe.runtime.execute.executable import Executable, Stretch
from recaffe.runtime.graph.tensor import DeviceTensor, Key


class GpuArena:
    """One caller's frames share it, so it grows to the largest."""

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


class GpuFrame:
    """Launches are packed with the addresses of the arena's pieces, and of the inputs that stay the same."""

    def __init__(self, executable: Executable, gpu: Device, arenas: dict[Device, GpuArena]) -> None:
        self._executable, self._gpu, self._arena = executable, gpu, arenas.setdefault(gpu, GpuArena(gpu))
        own = {block: span for block, span in executable.inner.items() if block.gpu is gpu}
        self._offsets, self._nbytes = assign_offsets(own, GPU_ALIGNMENT)
        self._pieces: dict[Block, DeviceArray] = {}
        self._queues: dict[range, Queue] = {}
        self._steady: dict[Block, weakref.ref[DeviceArray]] = {}

    def bind(self, values: list[Any], moving: Container[int]) -> None:
        inputs = ((k, x.block) for k, x in self._executable.inputs.items() if x.block.gpu is self._gpu)
        steady = {
            block: weakref.ref(values[number].storage) for number, block in inputs if number not in moving
        }
        if steady != self._steady:
            self._queues, self._steady = {}, steady

    def allocate(self, block: Block, key: Key) -> DeviceTensor:
        try:
            return DeviceTensor(self._gpu.empty(key[0], key[1]))
        except DeviceError as cause:
            self._executable.origins[block].fail(cause)

    def leave_arena(self) -> None:
        self._queues, self._pieces = {}, {}

    def array(self, arrays: Any, block: Block) -> DeviceArray:
        if block not in self._offsets:
            return arrays[self._executable.slots[block]]  # type: ignore[no-any-return]
        if not self._pieces:
            with self._executable.hungriest(list(self._offsets)).error_context():
                memory = self._arena.reserve(self._nbytes, self)
            self._pieces = {
                each: self._gpu.piece(memory, start, (each.nbytes // each.dtype.itemsize,), each.dtype)
                for each, start in self._offsets.items()
            }
        return self._pieces[block]

    def run(self, arrays: Any, stretch: Stretch) -> bool:
        """False if a kernel of the last step declined its data."""
        queue = self._queues.get(stretch.steps) or self.queue(arrays, stretch)
        try:
            return queue.run(arrays)
        except Exception as cause:
            self._executable.steps[stretch.steps[0]].work.origin.fail(cause)

    def queue(self, arrays: Any, stretch: Stretch) -> Queue:
        if self._offsets:
            self.array(arrays, next(iter(self._offsets)))  # which enters the arena
        if stretch.steps not in self._queues:
            queue = Queue(self._gpu)
            for step in map(self._executable.steps.__getitem__, stretch.steps):
                with step.work.origin.error_context():
                    queue.extend(step.launches, partial(self._locate, arrays))
            self._queues[stretch.steps] = queue
        return self._queues[stretch.steps]

    def _locate(self, arrays: Any, block: Block) -> DeviceArray | int:
        if block in self._steady:  # a frame that is not in use must not keep old weights alive
            return weakref.proxy(self._steady[block]())  # type: ignore[no-any-return]
        is_fixed = block in self._offsets or block.array is not None
        return self.array(arrays, block) if is_fixed else self._executable.slots[block]
