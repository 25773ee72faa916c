"""Where a plan's blocks live while it runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import ALIGNMENT, Block, Buffer, address_of, aligned_empty, round_up
from recaffe.operators.backend.device import Device, DeviceArray
from recaffe.runtime.compile.memory_plan import Lifetimes, assign_offsets
from recaffe.runtime.compile.steps import Mode, Step
from recaffe.runtime.execute.buffer_pool import BufferPool
from recaffe.runtime.graph.tensor import DeviceTensor, Tensor

if TYPE_CHECKING:
    from recaffe.runtime.execute.gpu_frame import GpuArena, GpuFrame


class Arena:
    """The memory for values between compiled steps. A net's plans share it, so it grows to the largest."""

    def __init__(self) -> None:
        self.memory = aligned_empty((0,), np.dtype(np.uint8))
        self.address = address_of(self.memory)
        self.on_gpus: dict[Device, GpuArena] = {}

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.memory.size:
            self.memory = aligned_empty((nbytes,), self.memory.dtype)
            self.address = address_of(self.memory)


class Frame:
    """Gives each block a slot, which holds its address for compiled code and its array for the rest.

    A block is one of: an input; a weight or table, which comes with its array; a result; a piece of its
    device's arena; or an array that its step makes, and which is dropped after its last use.
    """

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Buffer], results: Sequence[Buffer], threads: int
    ) -> None:
        lifetimes: Lifetimes = {}
        for index, step in enumerate(steps):
            blocks = (block for block in step.blocks() if not block.per_thread)
            lifetimes |= {block: (lifetimes.get(block, (index,))[0], index) for block in blocks}
        kept = {buffer.block: None for buffer in results}
        # Slot 0 stands for each thread's scratch space.
        self.slots = {block: slot for slot, block in enumerate({**lifetimes, **kept}, 1)}
        self._fixed = [None, *(block.array for block in self.slots)]
        self._addresses = np.array([address_of(a) if isinstance(a, np.ndarray) else 0 for a in self._fixed])
        self.address_table = address_of(self._addresses)

        given = {buffer.block: index for index, buffer in enumerate(inputs) if buffer.block in self.slots}
        self._inputs = [(self.slots[block], index) for block, index in given.items()]
        own = {block for block in lifetimes if block.array is None and block not in given}
        in_python = (step for step in steps if step.mode in (Mode.NUMPY, Mode.TRANSFER))
        made = own & {buffer.block for step in in_python for buffer in step.outputs}
        written = {block: span for block, span in lifetimes.items() if block in own and block not in made}
        self._results = results
        self._fresh = [
            (self.slots[b.block], k) for k, b in enumerate(results) if b.block in written and not b.block.gpu
        ]
        self.dropped_after: list[list[int]] = [[] for _ in steps]
        for block in made.difference(kept):
            self.dropped_after[lifetimes[block][1]].append(self.slots[block])

        self.on_gpus: dict[Device, GpuFrame] = {}
        for gpu in dict.fromkeys(block.gpu for block in self.slots if block.gpu):
            from recaffe.runtime.execute import gpu_frame as gpu_memory  # it imports numba

            spans = {block: span for block, span in written.items() if block.gpu is gpu}
            self.on_gpus[gpu] = gpu_memory.GpuFrame(gpu, steps, self.slots, set(given), spans, set(kept))
        offsets, self.activation_bytes = assign_offsets(
            {block: span for block, span in written.items() if not block.gpu and block not in kept}
        )
        self._offsets = {self.slots[block]: offset for block, offset in offsets.items()}
        self.scratch_pitch = round_up(max((step.scratch_bytes for step in steps), default=0), 2 * ALIGNMENT)
        self._arena_bytes, self._arena_address = self.activation_bytes + threads * self.scratch_pitch, 0
        self.arrays: list[Any] = []

    def open(self, inputs: Sequence[Tensor], arena: Arena, pools: Sequence[BufferPool]) -> None:
        """Get ready for a run. There is a recycler for each result."""
        arrays, addresses = self._fixed.copy(), self._addresses
        arena.reserve(self._arena_bytes)
        if self._arena_address != arena.address:
            addresses[list(self._offsets)] = np.array(list(self._offsets.values()), np.int64) + arena.address
            self._arena_address, self.scratch = arena.address, arena.address + self.activation_bytes
        for slot, index in self._inputs:
            # The address comes first, as asking for it makes a Table that was handed on rebuild itself.
            addresses[slot], arrays[slot] = inputs[index].address, inputs[index].storage
        for slot, index in self._fresh:
            tensor = pools[index].take(self._results[index].shape, self._results[index].dtype)
            arrays[slot], addresses[slot] = tensor.array, tensor.address
        for on_gpu in self.on_gpus.values():
            on_gpu.open(arrays, arena.on_gpus)
        self.arrays, self._arena = arrays, arena

    def results(self) -> list[Tensor]:
        arrays = (self.arrays[self.slots[buffer.block]].reshape(buffer.shape) for buffer in self._results)
        return [DeviceTensor(array) if isinstance(array, DeviceArray) else Tensor(array) for array in arrays]

    def put(self, block: Block, array: Array | DeviceArray) -> None:
        self.arrays[self.slots[block]] = array
        if isinstance(array, np.ndarray):
            self._addresses[self.slots[block]] = address_of(array)

    def on_gpu(self, block: Block) -> DeviceArray:
        assert block.gpu is not None
        return self.on_gpus[block.gpu].array(self.arrays, block)

    def view(self, buffer: Buffer) -> Array:
        """A buffer as a NumPy array. For one on a GPU that is a copy."""
        slot, gpu = self.slots[buffer.block], buffer.block.gpu
        if slot in self._offsets:
            return buffer.within(self._arena.memory, self._offsets[slot])
        return buffer.within(gpu.download(self.on_gpu(buffer.block)) if gpu else self.arrays[slot])
