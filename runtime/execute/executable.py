"""A compiled partition. It never changes and holds no caller's memory, so threads can share it."""

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import ALIGNMENT, Block, Buffer, address_of, round_up
from recaffe.operators.backend.device import GPU_ALIGNMENT
from recaffe.operators.checks import has_memory_for, require_bytes
from recaffe.operators.symbolic import Symbol, greatest, hint, is_symbolic
from recaffe.runtime.compile.memory_plan import assign_offsets, lifetimes_of
from recaffe.runtime.compile.pipeline import Partition
from recaffe.runtime.compile.steps import Mode, Step


@dataclass(eq=False)
class Stretch:
    """Steps that run without coming back to Python: compiled ones, one GPU's, or one of another kind."""

    steps: range
    launches: range  # of compiled code
    dropped: list[int]  # the slots that nothing needs afterwards


@dataclass(frozen=True)
class Sizes:
    """Gives the number that a symbol is for the sizes that a frame has bound, and anything else as it is."""

    binding: Any
    addresses: Array  # by slot

    def __call__(self, x: Any) -> Any:
        if type(x) is Symbol:
            return type(x.value)(self.binding.registers[x.register])
        return int(x) if isinstance(x, np.integer) else x

    def length(self, block: Block) -> int:
        return int(self(block.nbytes) // block.dtype.itemsize)

    def table(self, block: Block, slot: int) -> Array:
        start = self.addresses[slot] - self.binding.address
        return np.ndarray(self.length(block), block.dtype, self.binding.memory, start)


class Executable:
    """Each block has a slot, which stands for its address in launches. Slot 0 is a thread's scratch space.

    A block is one of: an input or a result, which a run's list of values holds; a weight or a table; a piece
    of its device's arena; or an array that its step makes, and which is dropped after its last use.
    """

    def __init__(self, partition: Partition) -> None:
        lowered, self.stop, tape, self.keys, self.forms, self.assumed, self.covered = partition
        self.steps, self.inputs, self.results, self.stored, self.threads = lowered
        self._lay_out_memory()
        self.binder: Any = None
        if tape:
            from recaffe.operators.cpu.binding import Binder  # LLVM takes a while to import

            self.binder = Binder(tape)
        self._encode_launches()
        if tape:
            self._finish_binder()
        self._loops = [range(k - step.repeats, k) for k, step in enumerate(self.steps) if step.repeats]
        self.flops = self._count_flops()
        self.extent = math.prod(tape.input_values) if tape else 1
        # Whether a run can go on past a GPU's kernel that may decline, and start again if one did.
        self.is_repeatable = not any(step.work.has_effects for step in self.steps)
        every = range(len(self.steps))
        self.joined, self.one_by_one = self.stretches(()), self.stretches(every)
        self.loop_by_loop = (
            self.stretches(set(every).difference(*self._loops)) if self._loops else self.one_by_one
        )

    def _count_flops(self) -> int:
        """For the sizes that it was compiled for, from which those for others can be guessed."""
        each = [
            (step.sized(hint) if self.binder else step).work.flops if step.mode == Mode.COMPILED else 0
            for step in self.steps
        ]
        for loop in self._loops:
            for index in loop:
                each[index] *= hint(self.steps[loop.stop].trips)
        return sum(each)

    def _lay_out_memory(self) -> None:
        lifetimes, results = (
            lifetimes_of(self.steps),
            {buffer.block: None for buffer in self.results.values()},
        )
        self.slots = {block: slot for slot, block in enumerate({**lifetimes, **results}, 1)}
        self.arrays = {slot: block.array for block, slot in self.slots.items() if block.array is not None}
        self.addresses = np.zeros(1 + len(self.slots), np.int64)
        for slot, array in self.arrays.items():
            self.addresses[slot] = address_of(array) if isinstance(array, np.ndarray) else 0
        # The number of the value that has each slot's memory.
        self.holders = {
            self.slots[x.block]: number for number, x in self.inputs.items() if x.block in self.slots
        }
        given = {*self.arrays, *self.holders}
        own = {b: span for b, span in lifetimes.items() if self.slots[b] not in given and b.table is None}
        in_python = (step for step in self.steps if step.mode in (Mode.NUMPY, Mode.TRANSFER))
        made = {buffer.block for step in in_python for buffer in step.outputs}
        # Results that kernels write are allocated before a run. The others turn up during it.
        fresh = {
            y.block: number for number, y in self.results.items() if y.block in own and y.block not in made
        }
        self.fresh = {number: self.slots[block] for block, number in fresh.items()}
        self.holders |= {slot: number for number, slot in self.fresh.items()}
        self.origins = {block: self.steps[first].work.origin for block, (first, _) in own.items()}
        self._dropped: list[list[int]] = [[] for _ in self.steps]
        for block in made.difference(results):
            self._dropped[lifetimes[block][1]].append(self.slots[block])
        self.inner = {
            block: span for block, span in own.items() if block not in made and block not in results
        }
        self.offsets, scratch_start = assign_offsets({b: s for b, s in self.inner.items() if not b.gpu})
        self.gpus = {  # each one's offsets, and the size of its arena
            gpu: assign_offsets({b: s for b, s in self.inner.items() if b.gpu is gpu}, GPU_ALIGNMENT)
            for gpu in dict.fromkeys(block.gpu for block in self.slots if block.gpu)
        }
        on_host = [block for block in own if not block.gpu]
        if not has_memory_for(largest := max((hint(block.nbytes) for block in on_host), default=0)):
            with self.hungriest(on_host).error_context():  # such as a GPU's operator that falls back
                require_bytes(largest, "one of its tensors")
        # What a frame has to know of the sizes in hand: these, then the most tasks in a launch.
        self.measures: list[Any] = [
            *(size for number in self.fresh for size in self.results[number].shape),
            greatest(0, *(block.nbytes for block in on_host)),
            scratch_start,
            round_up(greatest(0, *(step.scratch_bytes for step in self.steps)), 2 * ALIGNMENT),
        ]

    def _encode_launches(self) -> None:
        """A launch is three words: the address of its table, its number of tasks and the width of a row."""
        self.owners = [
            k for k, step in enumerate(self.steps) if step.mode == Mode.COMPILED for _ in step.launches
        ]
        launches = [each for step in self.steps if step.mode == Mode.COMPILED for each in step.launches]
        self.launches, self._tables = np.zeros((len(launches), 3), np.int64), []
        tasks = [1]
        for index, launch in enumerate(launches):
            words = launch.words(lambda block: self.slots.get(block, 0))
            if any(is_symbolic(word.value) for word in words):
                tasks.append(self.binder.add_launch(index, words))
                self.launches[index, 2] = len(words)
            else:
                self._tables.append(launch.task_table(words))
                self.launches[index] = address_of(self._tables[-1]), *self._tables[-1].shape
                tasks.append(len(self._tables[-1]))
        self.measures.append(greatest(*tasks))

    def _finish_binder(self) -> None:
        for block, slot in self.slots.items():
            if block.table is not None:
                self.binder.add_table(slot, block.table, block.dtype)
        for block, offset in self.offsets.items():
            self.binder.add_place(self.slots[block], offset)
        self.binder.finish(self.measures)
        for block in self.slots:  # what they came to for the first sizes is of no more use
            block.table = None if block.table is None else True

    def stretches(self, breaks: Container[int]) -> list[Stretch]:
        """As long as they can be, but ending after each step in `breaks`.

        Where a loop takes several, Python has to jump back to its body, so one starts there.
        """
        pairs = enumerate(itertools.pairwise(self.steps))
        ends = {index for index, pair in pairs if index in breaks or not self._can_join(*pair)}
        on_gpus = [loop for loop in self._loops if self.steps[loop.stop].gpu]
        ends.update(loop.start for loop in on_gpus if _has_condition(self.steps[loop.stop]))
        split = [loop for loop in self._loops if not ends.isdisjoint(loop)]
        ends.update(loop.start for loop in split)
        ends.update(loop.stop for loop in split if loop in on_gpus)
        stretches: list[Stretch] = []
        count = 0
        for index, step in enumerate(self.steps):
            start, count = count, count + (len(step.launches) if step.mode == Mode.COMPILED else 0)
            if not index or index - 1 in ends:
                stretches.append(Stretch(range(index, index), range(start, start), []))
            last = stretches[-1]
            last.steps, last.launches = range(last.steps.start, index + 1), range(last.launches.start, count)
            last.dropped += self._dropped[index]
        return stretches

    def _can_join(self, last: Step, step: Step) -> bool:
        """The reference needs the inputs of a step that declined, and later steps reuse their memory."""
        if step.mode == last.mode == Mode.GPU:
            return step.gpu is last.gpu and (self.is_repeatable or not last.may_decline)
        return step.mode == last.mode == Mode.COMPILED

    def hungriest(self, blocks: Sequence[Block]) -> Any:
        """The origin to name if there is not the memory for these blocks."""
        return (
            self.origins[max(blocks, key=lambda block: hint(block.nbytes))]
            if blocks
            else self.steps[0].work.origin
        )


def _has_condition(ending: Step) -> bool:
    """Whether the host has to read a value after each turn of a GPU's loop."""
    return any(isinstance(getattr(launch, "until", None), Buffer) for launch in ending.launches)
