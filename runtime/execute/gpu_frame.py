"""Where a frame's blocks live on one GPU, and the launches that are bound to those places."""

import weakref
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import Address, Device, DeviceArray
from recaffe.operators.cuda.launch import Launch, Loop, Product, sized
from recaffe.operators.cuda.queue import Queue
from recaffe.proto import DeviceError
from recaffe.runtime.compile.steps import Step
from recaffe.runtime.execute.cache import lru_get
from recaffe.runtime.execute.executable import Executable, Sizes, Stretch
from recaffe.runtime.graph.tensor import DeviceTensor, Key

_BINDINGS_KEPT = 32


class GpuArena:
    """One caller's frames share it, so it grows to the largest."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._memory: DeviceArray | None = None
        self._tenants: weakref.WeakSet[GpuFrame] = weakref.WeakSet()

    def reserve(self, nbytes: int, tenant: "GpuFrame") -> DeviceArray:
        if self._memory is None or nbytes > self._memory.nbytes:
            for other in self._tenants:  # so that the old memory is freed first
                other.unbind()
            self._memory = None
            self._memory = self._gpu.empty((nbytes,), np.dtype(np.uint8))
        self._tenants.add(tenant)
        return self._memory


@dataclass
class _Bound:
    """What holds for one set of sizes."""

    pieces: dict[Block, DeviceArray] = field(default_factory=dict)  # of the arena
    tables: dict[Block, DeviceArray] = field(default_factory=dict)
    queues: dict[Hashable, Queue] = field(default_factory=dict)


class GpuFrame:
    """Launches are packed with the addresses of the arena's pieces, and of the inputs that stay the same.

    A loop that lies within a stretch is unrolled as it is packed.
    """

    def __init__(
        self, executable: Executable, gpu: Device, arenas: dict[Device, GpuArena], sizes: Sizes
    ) -> None:
        self._executable, self._gpu, self._sizes = executable, gpu, sizes
        self._arena, (self._offsets, self._nbytes) = (
            arenas.setdefault(gpu, GpuArena(gpu)),
            executable.gpus[gpu],
        )
        self._flag, self._raised = gpu.new_flag()
        self._raised[0], self._is_running = 0, False
        self._bindings: OrderedDict[Hashable, _Bound] = OrderedDict()
        self._bound = _Bound()
        self._steady: dict[Block, weakref.ref[DeviceArray]] = {}
        # By the step that starts each: the loops, and for those that are under way the turn in hand.
        self._loops = {
            k - step.repeats: _loop_of(step) for k, step in enumerate(executable.steps) if _ends_loop(step)
        }
        self._turns: dict[int, int] = {}
        self._windows = {
            w.view.block: (start, w) for start, loop in self._loops.items() for w in loop.windows
        }

    def bind(self, values: list[Any], moving: Container[int]) -> None:
        inputs = ((k, x.block) for k, x in self._executable.inputs.items() if x.block.gpu is self._gpu)
        steady = {
            block: weakref.ref(values[number].storage) for number, block in inputs if number not in moving
        }
        if steady != self._steady:
            self._steady = steady
            for bound in self._bindings.values():
                bound.queues = {}

    def resize(self, sizes: Sequence[int]) -> None:
        self._bound = lru_get(self._bindings, tuple(sizes), _Bound, _BINDINGS_KEPT)

    def unbind(self) -> None:
        for bound in self._bindings.values():
            bound.pieces, bound.queues = {}, {}

    def allocate(self, block: Block, key: Key) -> DeviceTensor:
        try:
            return DeviceTensor(self._gpu.empty(key[0], key[1]))
        except DeviceError as cause:
            self._executable.origins[block].fail(cause)

    def begin(self) -> None:
        if self._is_running:  # the last run was cut short, and its kernels may yet raise the flag
            self.take_flag()
        self._is_running, self._turns = True, {}
        if self._offsets and not self._bound.pieces:
            self._enter_arena()

    def _enter_arena(self) -> None:
        with self._executable.hungriest(list(self._offsets)).error_context():
            memory = self._arena.reserve(self._sizes(self._nbytes), self)
        self._bound.pieces = {
            block: self._gpu.piece(memory, self._sizes(start), (self._sizes.length(block),), block.dtype)
            for block, start in self._offsets.items()
        }

    def end(self) -> bool:
        """Wait for the run's kernels. False if one declined."""
        declined, self._is_running = self.take_flag(), False
        return not declined

    @property
    def has_declined(self) -> bool:
        """Whether a kernel that has finished met data that it cannot use. This does not wait."""
        return bool(self._raised[0])

    def take_flag(self) -> bool:
        """Wait for the kernels so far, and say whether one declined."""
        self._gpu.synchronize()
        declined, self._raised[0] = self.has_declined, 0
        return declined

    def array(self, arrays: Any, buffer: Buffer) -> DeviceArray:
        """The memory of a buffer, which is dense as all values on a GPU are."""
        array, offset = self._place(buffer)
        whole = arrays[array] if isinstance(array, int) else array
        return self._gpu.piece(whole, offset * buffer.dtype.itemsize, buffer.shape, buffer.dtype)

    def run(self, arrays: Any, stretch: Stretch) -> None:
        queue = self.queue(stretch)
        try:
            queue.submit(arrays)
        except Exception as cause:
            self._executable.steps[stretch.steps[0]].work.origin.fail(cause)

    def next_step(self, arrays: Any, stretch: Stretch) -> int | None:
        """The step to go back to, if the stretch ends a turn of a loop that began in an earlier one."""
        last = stretch.steps[-1]
        start = last - self._executable.steps[last].repeats
        if last in self._loops:
            self._turns[last] = 0
        elif start in self._turns:
            until, turn = sized(self._loops[start].until, self._sizes), self._turns[start]
            if (
                self._gpu.download(self.array(arrays, until))
                if isinstance(until, Buffer)
                else turn + 1 < until
            ):
                # A loop with a condition has only rings, so two turns stand for all the later ones.
                self._turns[start] = turn % 2 + 1 if isinstance(until, Buffer) else turn + 1
                return start + 1
            del self._turns[start]
        return None

    def queue(self, stretch: Stretch) -> Queue:
        queues, turns = self._bound.queues, self._turns
        if (key := (stretch.steps, *turns.values())) not in queues:
            queue, self._turns = Queue(self._gpu, self._flag), dict(turns)
            for step, launch in self._unrolled(stretch.steps):
                with step.work.origin.error_context():
                    queue.add(launch, self._address)
            queues[key], self._turns = queue, turns
        return queues[key]

    def _unrolled(self, steps: range) -> Iterator[tuple[Step, Launch | Product]]:
        """The launches in the order in which they run, with `_turns` kept in step."""
        launches = {
            k: list(map(partial(sized, sizes=self._sizes), self._executable.steps[k].launches)) for k in steps
        }
        following = steps.start
        while (index := following) in steps:
            step, following = self._executable.steps[index], index + 1
            start = index - step.repeats
            for launch in launches[index]:
                if not isinstance(launch, Loop):
                    yield step, launch
                elif not step.repeats:
                    self._turns[start] = 0
                elif start in steps and self._turns[start] + 1 < launch.until:
                    self._turns[start], following = self._turns[start] + 1, start + 1
                    break

    def _address(self, buffer: Buffer) -> Address:
        return Address(*self._place(buffer), buffer.dtype)

    def _place(self, buffer: Buffer) -> tuple[DeviceArray | int, int]:
        """Its block's array if that is the same in every run, or else its slot; and its offset there."""
        block, slot, bound = buffer.block, self._executable.slots[buffer.block], self._bound
        if block.windows:
            start, window = self._windows[block]
            array, offset = self._place(sized(window, self._sizes).at(self._turns[start]))
            return array, offset + buffer.offset
        if block in self._steady:  # a frame that is not in use must not keep old weights alive
            return weakref.proxy(self._steady[block]()), buffer.offset
        if block.table is not None and block not in bound.tables:
            bound.tables[block] = self._gpu.upload(self._sizes.table(block, slot))
        fixed: Any = bound.pieces.get(block) or bound.tables.get(block) or block.array
        return fixed or slot, buffer.offset


def _ends_loop(step: Step) -> bool:
    return bool(step.repeats and step.gpu)


def _loop_of(step: Step) -> Loop:
    return next(launch for launch in step.launches if isinstance(launch, Loop))
