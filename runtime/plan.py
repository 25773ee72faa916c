"""A plan: steps for one set of input shapes, with every decision already made."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from recaffe.operators.buffer import Buffer, address_of
from recaffe.runtime.blob import Recycler, Tensor
from recaffe.runtime.memory import Arena, Memory
from recaffe.runtime.steps import Mode, Observer, Step

# Python sees Ctrl-C only between calls into compiled code, so each call gets about this much work.
_FLOPS_PER_CALL = 2e10


class _Stretch(NamedTuple):
    """Steps that run without coming back to Python: several compiled ones, or one of another kind."""

    first: Step
    launches: range  # of compiled code
    dropped: list[int]  # the slots that nothing needs afterwards


class Plan:
    def __init__(
        self, steps: list[Step], inputs: Sequence[Buffer], results: Sequence[Buffer], threads: int
    ) -> None:
        self.steps, self.memory = steps, Memory(steps, inputs, results, threads)
        compiled = [
            (step, launch) for step in steps if step.mode == Mode.COMPILED for launch in step.launches
        ]
        self._owners = [step for step, _ in compiled]
        self._tasks = [launch.encode(lambda block: self.memory.slots.get(block, 0)) for _, launch in compiled]
        self._launches = np.array([(address_of(table), *table.shape) for table in self._tasks], np.int64)
        self._launch_table = address_of(self._launches)
        self._threads = threads if any(len(table) > 1 for table in self._tasks) else 1
        self._gpus = list(dict.fromkeys(step.gpu for step in steps if step.gpu))
        self._single, self._joined = self._stretches(0), self._stretches(_FLOPS_PER_CALL)
        self.is_compiled = bool(compiled)
        if compiled:
            from recaffe.operators.cpu.threads import pool  # numba takes a while to import

            self._pool = pool

    def _stretches(self, most_flops: float) -> list[_Stretch]:
        stretches: list[_Stretch] = []
        count = work = 0
        for step, dropped in zip(self.steps, self.memory.dropped_after):
            start, work = count, work + (step.flops if most_flops else 0)
            count += len(step.launches) if step.mode == Mode.COMPILED else 0
            if stretches and step.mode == stretches[-1].first.mode == Mode.COMPILED and work < most_flops:
                first, launches, earlier = stretches.pop()
                stretches.append(_Stretch(first, range(launches.start, count), earlier + dropped))
            else:
                stretches.append(_Stretch(step, range(start, count), dropped))
                work = 0
        return stretches

    def run(
        self,
        inputs: Sequence[Tensor],
        arena: Arena,
        recyclers: Sequence[Recycler],
        observe: Observer | None = None,
    ) -> list[Tensor]:
        memory = self.memory
        memory.open(inputs, arena, recyclers)
        try:
            for stretch in self._single if observe else self._joined:
                if observe:
                    observe(stretch.first, self._timed(stretch))
                else:
                    self._run(stretch)
                for slot in stretch.dropped:
                    memory.arrays[slot] = None
            for gpu in self._gpus:
                gpu.synchronize()
            return memory.results()
        finally:
            memory.arrays = []

    def _timed(self, stretch: _Stretch) -> float:
        if stretch.first.gpu and stretch.first.mode == Mode.GPU:
            return stretch.first.gpu.timed(partial(self._run, stretch))
        began = time.perf_counter()
        self._run(stretch)
        return time.perf_counter() - began

    def _run(self, stretch: _Stretch) -> None:
        step = stretch.first
        if step.mode == Mode.COMPILED:
            self._run_compiled(stretch.launches.start, stretch.launches.stop)
        elif step.mode == Mode.NUMPY:
            self._run_references(step)
        else:
            with step.group.anchor.origin.blamed():
                done = self._run_on_gpu(step) if step.mode == Mode.GPU else self._transfer(step)
            if not done:
                self._run_references(step)

    def _run_compiled(self, start: int, stop: int) -> None:
        memory = self.memory
        while start < stop:
            launches, scratch = self._launch_table + self._launches.strides[0] * start, memory.scratch
            start += self._pool().run(
                launches, stop - start, memory.address_table, scratch, memory.scratch_pitch, self._threads
            )
            if start < stop:  # a kernel declined its data
                step = self._owners[start]
                self._run_references(step)
                while start < stop and self._owners[start] is step:
                    start += 1

    def _run_references(self, step: Step) -> None:
        memory = self.memory
        for buffer, array in zip(step.outputs, step.by_reference([memory.view(x) for x in step.inputs])):
            if step.mode == Mode.COMPILED:
                memory.view(buffer)[...] = array
            else:
                memory.put(buffer.block, step.gpu.upload(array) if step.gpu else array)

    def _run_on_gpu(self, step: Step) -> bool:
        """False if a kernel declined its data."""
        for buffer in step.outputs:  # an empty one has no launch to allocate it
            self.memory.on_gpu(buffer.block)
        return all(launch.run(step.gpu, self.memory.on_gpu) for launch in step.launches)

    def _transfer(self, step: Step) -> bool:
        (source,), (target,), memory = step.inputs, step.outputs, self.memory
        gpu = target.block.gpu
        if gpu and source.block.gpu:
            memory.put(target.block, gpu.copy(memory.on_gpu(source.block)))
        else:
            memory.put(target.block, gpu.upload(memory.view(source)) if gpu else memory.view(source))
        return True
