"""A plan: steps for one set of input shapes, with every decision already made."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.operators.buffer import ALIGNMENT, Block, Buffer, address_of, aligned_empty, round_up
from recaffe.proto import RecaffeError
from recaffe.runtime.blob import Recycler, Tensor
from recaffe.runtime.fusion import Group
from recaffe.runtime.graph import Node, Value
from recaffe.runtime.placement import REFERENCE

# Python sees Ctrl-C only between calls into compiled code, so each call gets about this much work.
_FLOPS_PER_CALL = 2e10


@dataclass(eq=False)
class Step:
    """A group of operators. With launches it runs compiled code, and otherwise their references."""

    group: Group
    inputs: list[Buffer]  # for group.inputs
    outputs: list[Buffer]  # for as many of group.outputs
    kernel: str = REFERENCE
    launches: list[Any] = field(default_factory=list)
    scratch_bytes: int = 0
    is_helper: bool = False  # a copy that the planner added for the sake of its origin

    def blocks(self) -> set[Block]:
        used = {block for launch in self.launches for block in launch.blocks()}
        return used | {buffer.block for buffer in (*self.inputs, *self.outputs)}

    @property
    def flops(self) -> int:
        return sum(node.op.flops(specs(node.inputs), specs(node.outputs)) for node in self.group.nodes)


# Told of each step and the seconds that it took.
Observer = Callable[[Step, float], None]


def specs(values: Sequence[Value]) -> list[Spec]:
    known = [value.spec for value in values if value.spec is not None]
    assert len(known) == len(values)
    return known


def run_reference(
    node: Node, inputs: Sequence[Array], outputs: Sequence[Spec] | None = None
) -> tuple[Array, ...]:
    """Run one node in NumPy. Without the specs of its outputs, it checks its inputs first."""
    try:
        if outputs is None:
            return node.op(*inputs, rng=node.origin.rng)
        return node.op.compute(inputs, outputs, node.origin.rng)
    except Exception as cause:
        raise node.origin.error(cause) from (None if isinstance(cause, RecaffeError) else cause)


def owned(array: Array, inputs: Sequence[Array]) -> Array:
    """An operator's output, contiguous and sharing no memory with its inputs."""
    shared = any(np.may_share_memory(array, other) for other in inputs)
    return array.copy() if shared or not array.flags.c_contiguous else array


class Arena:
    """The memory for values between steps. A net's plans share it, so it grows to the largest only."""

    def __init__(self) -> None:
        self.memory = aligned_empty((0,), np.dtype(np.uint8))
        self.address = address_of(self.memory)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.memory.size:
            self.memory = aligned_empty((nbytes,), self.memory.dtype)
            self.address = address_of(self.memory)


def assign_offsets(lifetimes: dict[Block, tuple[int, int]]) -> tuple[dict[Block, int], int]:
    """Give each block the lowest place that is free from its first step to its last, and say how much
    is used.
    """
    offsets: dict[Block, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last step, by start
    size = 0
    for block, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        live, start, length = (
            [span for span in live if span[2] >= first],
            0,
            round_up(block.nbytes, ALIGNMENT),
        )
        for begin, end, _ in live:
            if begin - start >= length:
                break
            start = end
        live = sorted([*live, (start, start + length, last)])
        offsets[block], size = start, max(size, start + length)
    return offsets, size


class Plan:
    """Every block has a slot, which holds its address for compiled code and its array for NumPy."""

    def __init__(
        self, steps: list[Step], inputs: Sequence[Buffer], results: Sequence[Buffer], threads: int
    ) -> None:
        self.steps, self.threads, self._results = steps, threads, results
        lifetimes: dict[Block, tuple[int, int]] = {}
        for index, step in enumerate(steps):
            lifetimes |= {
                b: (lifetimes.get(b, (index,))[0], index) for b in step.blocks() if not b.per_thread
            }
        # Slot 0 stands for each thread's scratch space.
        self._slots = {
            block: slot for slot, block in enumerate({**lifetimes, **{r.block: None for r in results}}, 1)
        }
        self._inputs = [
            (self._slots[b.block], index) for index, b in enumerate(inputs) if b.block in self._slots
        ]
        self._fixed = [None, *(block.array for block in self._slots)]
        self._addresses = np.array(
            [0 if array is None else address_of(array) for array in self._fixed], np.int64
        )
        self._table = address_of(self._addresses)

        made_by_numpy = {b.block for step in steps if step.kernel == REFERENCE for b in step.outputs}
        kept = {buffer.block for buffer in results}
        self._fresh = [
            (self._slots[b.block], k, b) for k, b in enumerate(results) if b.block not in made_by_numpy
        ]
        outside = made_by_numpy | kept | {buffer.block for buffer in inputs}
        offsets, self.activation_bytes = assign_offsets(
            {block: span for block, span in lifetimes.items() if block not in outside and block.array is None}
        )
        self._offsets = {self._slots[block]: offset for block, offset in offsets.items()}
        self._pitch = round_up(max((step.scratch_bytes for step in steps), default=0), 2 * ALIGNMENT)
        self._arena_address = 0
        self._releases: dict[Step, list[int]] = {}
        for block in made_by_numpy - kept:
            self._releases.setdefault(steps[lifetimes[block][1]], []).append(self._slots[block])
        self._encode()

    def _encode(self) -> None:
        """Lay out all launches for compiled code, and find the stretches that one call can run."""
        launches = [(step, launch) for step in self.steps for launch in step.launches]
        self._tasks = [launch.encode(lambda block: self._slots.get(block, 0)) for _, launch in launches]
        self._launches = np.array([(address_of(table), *table.shape) for table in self._tasks], np.int64)
        self._owners, self._first_launch = [step for step, _ in launches], address_of(self._launches)
        self._wakes = any(len(table) > 1 for table in self._tasks)
        # Each stretch is steps, and the range of their launches.
        self._single: list[tuple[list[Step], int, int]] = []
        self._joined: list[tuple[list[Step], int, int]] = []
        count, work = 0, 0
        for step in self.steps:
            start, count, work = count, count + len(step.launches), work + step.flops
            self._single.append(([step], start, count))
            if (
                self._joined
                and REFERENCE not in (step.kernel, self._joined[-1][0][0].kernel)
                and work < _FLOPS_PER_CALL
            ):
                steps, start, _ = self._joined.pop()
                steps.append(step)
                self._joined.append((steps, start, count))
            else:
                self._joined.append(([step], start, count))
                work = 0
        self._frees = {
            steps[0]: [s for step in steps for s in self._releases.get(step, ())]
            for steps, _, _ in self._joined
        }
        if launches:
            from recaffe.operators.cpu.threads import pool  # numba takes a while to import

            self._pool = pool

    def run(
        self,
        inputs: Sequence[Tensor],
        arena: Arena,
        recyclers: Sequence[Recycler],
        observe: Observer | None = None,
    ) -> list[Tensor]:
        arrays: list[Any] = self._fixed.copy()
        addresses, results = self._addresses, {}
        arena.reserve(self.activation_bytes + self.threads * self._pitch)
        if self._arena_address != arena.address:
            addresses[list(self._offsets)] = np.array(list(self._offsets.values()), np.int64) + arena.address
            self._arena_address = arena.address
        for slot, index in self._inputs:
            arrays[slot], addresses[slot] = inputs[index].array, inputs[index].address
        for slot, index, buffer in self._fresh:
            results[index] = tensor = recyclers[index].take(buffer.shape, buffer.dtype)
            arrays[slot], addresses[slot] = tensor.array, tensor.address
        for steps, start, stop in self._single if observe else self._joined:
            began = time.perf_counter()
            if start < stop:
                self._run_compiled(start, stop, arrays, arena)
            elif steps[0].kernel == REFERENCE:
                self._run_in_numpy(steps[0], arrays, arena)
            for slot in (self._releases if observe else self._frees).get(steps[0], ()):
                arrays[slot] = None
            if observe:
                observe(steps[0], time.perf_counter() - began)
        return [
            results.get(index) or Tensor(arrays[self._slots[buffer.block]].reshape(buffer.shape))
            for index, buffer in enumerate(self._results)
        ]

    def _run_compiled(self, start: int, stop: int, arrays: list[Any], arena: Arena) -> None:
        scratch, threads = arena.address + self.activation_bytes, self.threads if self._wakes else 1
        while start < stop:
            start += self._pool().run(
                self._first_launch + 24 * start, stop - start, self._table, scratch, self._pitch, threads
            )
            if start < stop:  # a kernel declined its data
                step = self._owners[start]
                for buffer, array in zip(step.outputs, self._references(step, arrays, arena)[1]):
                    self._view(buffer, arrays, arena)[...] = array
                while start < stop and self._owners[start] is step:
                    start += 1

    def _run_in_numpy(self, step: Step, arrays: list[Any], arena: Arena) -> None:
        inputs, outputs = self._references(step, arrays, arena)
        for buffer, array in zip(step.outputs, outputs):
            slot = self._slots[buffer.block]
            arrays[slot] = owned(array, inputs)
            if self._tasks:
                self._addresses[slot] = address_of(arrays[slot])

    def _references(self, step: Step, arrays: list[Any], arena: Arena) -> tuple[list[Array], list[Array]]:
        """A step's inputs, and its outputs by the references."""
        inputs = [self._view(buffer, arrays, arena) for buffer in step.inputs]
        known = dict(zip(step.group.inputs, inputs))
        for node in step.group.nodes:
            known.update(
                zip(node.outputs, run_reference(node, [known[x] for x in node.inputs], specs(node.outputs)))
            )
        return inputs, [known[value] for value in step.group.outputs]

    def _view(self, buffer: Buffer, arrays: list[Any], arena: Arena) -> Array:
        slot = self._slots[buffer.block]
        return (
            buffer.within(arena.memory, self._offsets[slot])
            if slot in self._offsets
            else buffer.within(arrays[slot])
        )
