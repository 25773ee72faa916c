"""One caller's use of an executable: binding it to the sizes in hand, and running it."""

import bisect
import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import Block, Buffer, address_of, aligned_empty
from recaffe.operators.backend.device import Device, DeviceArray
from recaffe.operators.checks import has_memory_for, require_bytes
from recaffe.runtime.compile.steps import Mode, Observer, Step
from recaffe.runtime.execute.executable import Executable, Sizes, Stretch
from recaffe.runtime.execute.interpreter import by_reference
from recaffe.runtime.graph.buffer_pool import BufferPool
from recaffe.runtime.graph.tables import DeviceTable
from recaffe.runtime.graph.tensor import DeviceTensor, Key, Tensor

if TYPE_CHECKING:
    from recaffe.runtime.execute.gpu_frame import GpuArena, GpuFrame

# Python sees Ctrl-C only between calls into compiled code, so more work than this goes a step at a time.
_FLOPS_PER_CALL = int(2e10)
_SMALL_ARENA = 64 << 20

# By step, the values to copy out after it: each one's number and buffer.
Taps = Mapping[int, Sequence[tuple[int, Buffer]]]


class Arena:
    """The memory for values between compiled steps. A caller's frames share it, so it fits the largest."""

    def __init__(self) -> None:
        self.memory, self.on_gpus = np.empty(0, np.uint8), dict[Device, "GpuArena"]()
        self.address, self.word = 0, np.zeros(1, np.int64).data  # the same, for compiled code

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.memory.size:
            require_bytes(nbytes - self.memory.size, "the memory for values between operators")
            # Pages cost nothing until they are used, and growing again would lose those that have been.
            spare = nbytes if self.memory.size and nbytes < _SMALL_ARENA else 0
            memory = aligned_empty((nbytes + spare,), self.memory.dtype)
            self.memory, self.address = memory, address_of(memory)
        self.word[0] = self.address


class _Arrays(dict[int, Any]):
    """By slot, the arrays of one run. It holds those that steps make, and looks the others up."""

    def __init__(self, executable: Executable, values: list[Any]) -> None:
        self.executable, self.tensors = executable, values

    def __missing__(self, slot: int) -> Any:
        number = self.executable.holders.get(slot)
        return self.executable.arrays.get(slot) if number is None else self.tensors[number].storage


class Frame:
    def __init__(self, executable: Executable, arena: Arena, pools: dict[int, BufferPool]) -> None:
        self.executable, self.stop, self._arena = executable, executable.stop, arena
        words, self._launches = np.insert(executable.addresses, 0, 0), executable.launches.copy()
        self._table = words[1:]
        words[0] = address_of(self._table)  # for loops, which write to it
        self._addresses: Any = self._table.data  # which is quicker to write one word of
        self._binding = executable.binder and executable.binder.binding(
            self._table, self._launches, np.asarray(arena.word)
        )
        self._measures = [] if self._binding else list(map(int, executable.measures))
        self._size_of = Sizes(self._binding, self._table)
        self._launcher: Any = None
        if executable.owners:
            from recaffe.operators.cpu.threads import Launcher  # LLVM takes a while to import

            self._launcher = Launcher(self._launches, self._table, executable.threads)
        self._on_gpus: dict[Device, GpuFrame] = {}
        for gpu in executable.gpus:
            from recaffe.runtime.execute import gpu_frame

            self._on_gpus[gpu] = gpu_frame.GpuFrame(executable, gpu, arena.on_gpus, self._size_of)
        self._late = [number for number in executable.results if number not in executable.fresh]
        self._is_plain = not (self._late or self._on_gpus) and all(
            s.mode == Mode.COMPILED for s in executable.steps
        )
        self._slots = {number: slot for slot, number in executable.holders.items()}
        self._allocators, stop = [], 0
        for number, slot in executable.fresh.items():
            y, allocate = executable.results[number], self._allocator(number, pools)
            sizes = slice(stop, stop := stop + y.ndim)  # where its shape is among the measures
            self._allocators.append((number, slot, allocate, sizes, y.dtype, y.block.gpu))
        self._arena_address = -1  # while it is not bound
        self._moving: list[tuple[int, Key, int]] = []
        # With the sizes that are bound: steps by index, and values' buffers by number.
        self._sized: dict[int, Step] = {}
        self._buffers: dict[int, Buffer] = {}
        self._tapped: tuple[Taps, list[Stretch]] = {}, []

    def bind(self, values: list[Any], moving: Container[int]) -> bool:
        """Get ready for inputs like these, or give False. Only those in `moving` may change between runs."""
        executable = self.executable
        self._assumed = list(executable.assumed.items())
        self._inputs = [(number, self._slots.get(number, 0)) for number in executable.inputs]
        self._keys = [(k, executable.keys[k]) for k in executable.inputs if k in executable.keys]
        if not self.resize(values):
            return False
        self._assumed = [pair for pair in self._assumed if pair[0] in moving]
        self._inputs = [pair for pair in self._inputs if pair[0] in moving]
        self._keys = [pair for pair in self._keys if pair[0] in moving]
        self._moving = [entry for entry in self._moving if entry[0] in moving]
        for on_gpu in self._on_gpus.values():
            on_gpu.bind(values, moving)
        return True

    def resize(self, values: list[Any]) -> bool:
        """The same for a frame that was bound, so that only the moving inputs can be others."""
        executable, self._arena_address = self.executable, -1
        if (sizes := self._sizes(values)) is None:
            return False
        measures = self._binding.bind(sizes) if self._binding else self._measures
        if measures is None or not has_memory_for(measures[-4]):
            return False  # compiling for these sizes says what is too large
        self._place_in_arena(sizes, *measures[-3:])
        for on_gpu in self._on_gpus.values():
            on_gpu.resize(sizes)
        self._sized, self._buffers = {}, {}
        self._moving, self._fresh = [], []
        for number, slot in self._inputs:
            self._addresses[slot] = values[number].address
            self._moving.append((number, values[number].key, slot))
        for number, slot, allocate, shape, dtype, gpu in self._allocators:
            self._fresh.append((number, slot, allocate, (tuple(measures[shape]), dtype, gpu)))
        is_short = executable.flops * math.prod(sizes) <= _FLOPS_PER_CALL * executable.extent
        self._stretches = executable.joined if is_short else executable.loop_by_loop
        self._is_one_call = self._is_plain and is_short
        self._arena_address = self._arena.address
        return True

    def _sizes(self, values: list[Any]) -> list[int] | None:
        """The tape's inputs, if all else about the tensors is as it was compiled for."""
        sizes: list[int] = []
        for number, form in self.executable.forms.items():
            shape, dtype, gpu = values[number].key
            if (len(shape), dtype, gpu) != form:
                return None
            sizes += shape
        for number, key in self._keys:
            if values[number].key != key:
                return None
        for number, tensor in self._assumed:
            if values[number] is not tensor:
                return None
        return sizes

    def _place_in_arena(self, sizes: list[int], start: int, pitch: int, tasks: int) -> None:
        """The threads' scratch spaces follow the values, from `start` on."""
        executable, arena = self.executable, self._arena
        nbytes = start + executable.threads * pitch
        if nbytes > arena.memory.size or arena.word[0] != arena.address:
            with executable.hungriest(list(executable.offsets)).error_context():
                arena.reserve(nbytes)
            if self._binding:
                self._binding.bind(sizes)
        for block, offset in () if self._binding else executable.offsets.items():
            self._addresses[executable.slots[block]] = arena.address + offset
        if self._launcher:
            self._launcher.prepare(arena.address + start, pitch, tasks)

    def _allocator(self, number: int, pools: dict[int, BufferPool]) -> Callable[[Key], Tensor]:
        block = self.executable.results[number].block
        if block.gpu:
            return partial(self._on_gpus[block.gpu].allocate, block)
        return pools.setdefault(number, BufferPool()).take

    def run(self, values: list[Any], observe: Observer | None, taps: Taps | None) -> bool:
        """Add its results to `values`. False, with nothing done, if it has to be bound again first."""
        if self._arena_address != self._arena.address:
            return False
        addresses = self._addresses
        for number, key, slot in self._moving:
            tensor = values[number]
            if tensor.key != key:
                return False
            addresses[slot] = tensor.address
        for number, tensor in self._assumed:
            if values[number] is not tensor:
                return False
        for number, slot, allocate, key in self._fresh:
            values[number] = tensor = allocate(key)
            addresses[slot] = tensor.address
        if not self._is_one_call or observe or taps:
            if not self._run_stretches(values, observe, taps or {}):
                self._run_stretches(values, observe, taps or {}, singly=True)
        elif self._launcher and (done := self._launcher.run_all()) < len(self._launches):
            self._resume(_Arrays(self.executable, values), range(len(self._launches)), done)
        return True

    def _run_stretches(
        self, values: list[Any], observe: Observer | None, taps: Taps, singly: bool = False
    ) -> bool:
        """False if a GPU's kernel declined and later steps ran all the same. `singly` waits for each such."""
        executable, gpus, singly = self.executable, self._on_gpus.values(), singly or observe is not None
        arrays, waits = _Arrays(executable, values), singly or not executable.is_repeatable
        stretches = executable.one_by_one if singly else self._stretches
        if taps and stretches is executable.joined:
            self._tapped = self._tapped if self._tapped[0] is taps else (taps, executable.stretches(taps))
            stretches = self._tapped[1]
        for on_gpu in gpus:
            on_gpu.begin()
        position = 0
        while position < len(stretches):
            stretch, position = stretches[position], position + 1
            back_to = self._timed(arrays, stretch, observe) if observe else self._run_stretch(arrays, stretch)
            if gpu := executable.steps[stretch.steps[-1]].gpu:
                back_to = self._after_queue(arrays, stretch, self._on_gpus[gpu], waits)
            if gpus and any(on_gpu.has_declined for on_gpu in gpus):  # before the host works on what it read
                return False
            if back_to is not None:
                position = bisect.bisect_left(stretches, back_to, key=lambda each: each.steps.start)
                continue
            for number, buffer in taps.get(stretch.steps[-1], ()):
                values[number] = self._tensor(arrays, number, buffer, copy=True)
            for slot in stretch.dropped:
                arrays.pop(slot, None)
        for number in self._late:
            values[number] = self._tensor(arrays, number, executable.results[number], copy=False)
        return all(on_gpu.end() for on_gpu in gpus)

    def _timed(self, arrays: _Arrays, stretch: Stretch, observe: Observer) -> int | None:
        back_to, step = None, self._step(stretch.steps[0])
        if step.gpu:
            self._on_gpus[step.gpu].queue(stretch)  # so that compiling is not timed
            seconds = step.gpu.timed(partial(self._run_stretch, arrays, stretch))
        else:
            began = time.perf_counter()
            back_to = self._run_stretch(arrays, stretch)
            seconds = time.perf_counter() - began
        observe(step, seconds)
        return back_to

    def _run_stretch(self, arrays: _Arrays, stretch: Stretch) -> int | None:
        """Gives the step to go back to, if it ends a step of a loop that began in an earlier stretch."""
        step, launches = self.executable.steps[index := stretch.steps[-1]], stretch.launches
        if step.mode == Mode.COMPILED:
            start, stop = launches.start, launches.stop
            return self._resume(arrays, launches, self._launcher.run(start, stop)) if launches else None
        if step.mode == Mode.TRANSFER:
            with step.work.origin.error_context():
                self._transfer(arrays, self._step(index))
        elif step.gpu:
            self._on_gpus[step.gpu].run(arrays, stretch)
        else:
            self._run_references(arrays, self._step(index))
        return None

    def _after_queue(self, arrays: _Arrays, stretch: Stretch, on_gpu: "GpuFrame", waits: bool) -> int | None:
        if waits and self.executable.steps[stretch.steps[-1]].may_decline and on_gpu.take_flag():
            self._run_references(arrays, self._step(stretch.steps[-1]))
        return on_gpu.next_step(arrays, stretch)

    def _resume(self, arrays: _Arrays, launches: range, result: int) -> int | None:
        """Finish launches that have stopped with this result."""
        while result < launches.stop:
            if result >= 0:
                first = self._take_over(arrays, result)
            elif (first := launches.stop + result + 1) <= launches.start:
                return self.executable.owners[first - 1] + 1
            result = self._launcher.run(launches.start, launches.stop, first)
        return None

    def _take_over(self, arrays: _Arrays, launch: int) -> int:
        """Run the references of the step whose launch declined its data, and give the next step's first."""
        owners = self.executable.owners
        self._run_references(arrays, self._step(owners[launch]))
        return next((k for k in range(launch, len(owners)) if owners[k] != owners[launch]), len(owners))

    def _run_references(self, arrays: _Arrays, step: Step) -> None:
        outputs = by_reference(step.work, [self._view(arrays, x) for x in step.inputs])
        for buffer, array in zip(step.outputs, outputs):
            if step.mode == Mode.COMPILED:
                self._view(arrays, buffer)[...] = array
            elif step.gpu:
                step.gpu.overwrite(self._on_gpus[step.gpu].array(arrays, buffer), array)
            else:
                self._put(arrays, buffer, array)

    def _transfer(self, arrays: _Arrays, step: Step) -> None:
        (source,), (target,) = step.inputs, step.outputs
        gpu, old = target.block.gpu, source.block.gpu
        if gpu and old:
            self._put(arrays, target, gpu.copy(self._on_gpus[old].array(arrays, source)))
        else:
            array = self._view(arrays, source)
            self._put(arrays, target, gpu.upload(array) if gpu else array)

    def _put(self, arrays: _Arrays, buffer: Buffer, array: Array | DeviceArray) -> None:
        arrays[slot := self.executable.slots[buffer.block]] = array
        if self._launcher and isinstance(array, np.ndarray):
            self._addresses[slot] = address_of(array)

    def _step(self, index: int) -> Step:
        if index not in self._sized:
            step = self.executable.steps[index]
            self._sized[index] = step.sized(self._size_of) if self._binding else step
        return self._sized[index]

    def _view(self, arrays: _Arrays, buffer: Buffer) -> Array:
        """A buffer as a NumPy array. For one on a GPU that is a copy."""
        block, slot = buffer.block, self.executable.slots[buffer.block]
        if block.gpu:
            return block.gpu.download(self._on_gpus[block.gpu].array(arrays, buffer))
        if block.windows:
            memory, start = self._memory_at(arrays, block, self._addresses[slot])
            return buffer.within(memory, self._addresses[slot] - start)
        if (array := arrays[slot]) is not None:
            return buffer.within(array)
        holder = self._arena if block.table is None else self._binding
        return buffer.within(holder.memory, self._addresses[slot] - holder.address)

    def _memory_at(self, arrays: _Arrays, block: Block, address: int) -> tuple[Array, int]:
        """The array that holds a block, and where that starts. For a window, the one that it is now in."""
        if block.windows:
            found = (self._memory_at(arrays, each, address) for each in block.windows)
            return min(found, key=lambda pair: not 0 <= address - pair[1] < pair[0].nbytes)
        if (array := arrays[slot := self.executable.slots[block]]) is not None:
            return array, self._addresses[slot]
        holder = self._arena if block.table is None else self._binding
        return holder.memory, holder.address

    def _tensor(self, arrays: _Arrays, number: int, buffer: Buffer, copy: bool) -> Tensor:
        if number not in self._buffers:
            self._buffers[number] = buffer.sized(self._size_of)
        if gpu := (buffer := self._buffers[number]).block.gpu:
            array = self._on_gpus[gpu].array(arrays, buffer)
            holder = self.executable.holders.get(self.executable.slots[buffer.block])
            will_change = holder is not None and isinstance(arrays.tensors[holder], DeviceTable)
            return DeviceTensor(gpu.copy(array) if copy or will_change else array)
        if copy:
            return Tensor(self._view(arrays, buffer).copy())
        return Tensor(arrays[self.executable.slots[buffer.block]].reshape(buffer.shape))
