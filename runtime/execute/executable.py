"""A plan: steps for one set of input shapes, with every decision already made."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from recaffe.operators.backend.buffer import Buffer, address_of
from recaffe.runtime.compile.steps import Mode, Observer, Step
from recaffe.runtime.execute.buffer_pool import BufferPool
from recaffe.runtime.execute.frame import Arena, Frame
from recaffe.runtime.graph.tensor import Tensor

if TYPE_CHECKING:
    from recaffe.operators.cuda.queue import Queue

# Python sees Ctrl-C only between calls into compiled code, so each call gets about this much work.
_FLOPS_PER_CALL = 2e10


@dataclass(eq=False)
class _Stretch:
    """Steps that run without coming back to Python: compiled ones, one GPU's, or one of another kind."""

    steps: list[Step]
    launches: range  # of compiled code
    dropped: list[int]  # the slots that nothing needs afterwards

    def can_take(self, step: Step) -> bool:
        """A GPU's stretch ends with a step that may decline, since later ones reuse its inputs' memory."""
        last = self.steps[-1]
        if step.mode == last.mode == Mode.GPU:
            return step.gpu is last.gpu and not any(launch.may_decline for launch in last.launches)
        return step.mode == last.mode == Mode.COMPILED


class Executable:
    def __init__(
        self, steps: list[Step], inputs: Sequence[Buffer], results: Sequence[Buffer], threads: int
    ) -> None:
        self.steps, self.memory = steps, Frame(steps, inputs, results, threads)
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
            start = count
            if step.mode == Mode.COMPILED:
                count, work = count + len(step.launches), work + (step.flops if most_flops else 0)
            if stretches and work < most_flops and (last := stretches[-1]).can_take(step):
                last.steps.append(step)
                last.launches = range(last.launches.start, count)
                last.dropped += dropped
            else:
                stretches.append(_Stretch([step], range(start, count), list(dropped)))
                work = 0
        return stretches

    def run(
        self,
        inputs: Sequence[Tensor],
        arena: Arena,
        pools: Sequence[BufferPool],
        observe: Observer | None = None,
    ) -> list[Tensor]:
        memory = self.memory
        memory.open(inputs, arena, pools)
        try:
            for stretch in self._single if observe else self._joined:
                if observe:
                    observe(stretch.steps[0], self._timed(stretch))
                else:
                    self._run(stretch)
                for slot in stretch.dropped:
                    memory.arrays[slot] = None
            results = memory.results()
            for gpu in self._gpus:
                gpu.synchronize()
            return results
        finally:
            memory.arrays = []

    def _timed(self, stretch: _Stretch) -> float:
        if gpu := stretch.steps[0].gpu:
            self._queue(stretch)  # so that compiling is not timed
            return gpu.timed(partial(self._run, stretch))
        began = time.perf_counter()
        self._run(stretch)
        return time.perf_counter() - began

    def _run(self, stretch: _Stretch) -> None:
        step = stretch.steps[-1]
        if step.mode == Mode.COMPILED:
            self._run_compiled(stretch.launches.start, stretch.launches.stop)
        elif step.mode == Mode.TRANSFER:
            with step.group.anchor.origin.error_context():
                self._transfer(step)
        elif step.mode == Mode.NUMPY or not self._run_on_gpu(stretch):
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
            elif step.gpu:
                step.gpu.overwrite(memory.on_gpu(buffer.block), array)
            else:
                memory.put(buffer.block, array)

    def _run_on_gpu(self, stretch: _Stretch) -> bool:
        """False if a kernel of the last step declined its data."""
        queue = self._queue(stretch)
        try:
            return queue.run(self.memory.arrays)
        except Exception as cause:
            stretch.steps[0].group.anchor.origin.fail(cause)

    def _queue(self, stretch: _Stretch) -> "Queue":
        assert stretch.steps[0].gpu is not None
        return self.memory.on_gpus[stretch.steps[0].gpu].queue(self.memory.arrays, stretch, stretch.steps)

    def _transfer(self, step: Step) -> None:
        (source,), (target,), memory = step.inputs, step.outputs, self.memory
        gpu = target.block.gpu
        if gpu and source.block.gpu:
            memory.put(target.block, gpu.copy(memory.on_gpu(source.block)))
        else:
            memory.put(target.block, gpu.upload(memory.view(source)) if gpu else memory.view(source))
