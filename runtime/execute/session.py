"""One caller's runs of a program: its frames, and which of them suits the inputs in hand."""

import time
from collections import defaultdict
from collections.abc import Collection, Container
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.proto import OperatorError
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.cache import Program
from recaffe.runtime.execute.executable import Executable
from recaffe.runtime.execute.frame import Arena, Frame, Taps
from recaffe.runtime.execute.interpreter import as_step, interpret
from recaffe.runtime.graph.buffer_pool import BufferPool


class Session:
    """A run's tensors are in one list, by their values' numbers. Only `owner`'s tables change in place."""

    def __init__(self, program: Program, arena: Arena, owner: object) -> None:
        self.program, self._arena, self._owner = program, arena, owner
        self._end = len(program.source.nodes)
        self._moving: Container[int] = range(len(program.source.numbers))
        self._bound: dict[int, Frame] = {}  # by position
        self._frames: dict[int, dict[Executable, Frame]] = defaultdict(dict)
        self._pools: dict[int, BufferPool] = {}
        self._taps: dict[Frame, tuple[Collection[int], Taps]] = {}

    def reset(self, moving: Collection[int]) -> None:
        """The inputs may be others now. From here on, only those in `moving` change without such notice."""
        self._bound, self._moving = {}, {*moving, *self.program.written}

    def run(self, values: list[Any], observe: Observer | None = None, hot: Collection[int] = ()) -> None:
        """Add the results to `values`, and what is in memory on the way to each of the `hot` values."""
        self.program.runs += 1
        position = 0
        try:
            while position < self._end:
                frame = self._bound.get(position)
                while frame is None or not frame.run(
                    values, observe, self._tapping(frame, hot) if hot else None
                ):
                    frame = self._bind(position, values, frame)
                if (position := frame.stop) < self._end:
                    self._interpret(position, values, observe)
                    position += 1
        except MemoryError:
            raise OperatorError(f"net {self.program.source.name!r} ran out of memory") from None

    def _bind(self, position: int, values: list[Any], last: Frame | None) -> Frame:
        self._bound.pop(position, None)
        if last and last.resize(values):
            self._bound[position] = last
            return last
        program, frames, tried = self.program, self._frames[position], {last.executable} if last else set()
        for attempt in range(1 << 30):
            known = program.executables.get(position, ())
            for executable in (each for each in known if each not in tried):
                tried.add(executable)
                frame = frames.get(executable) or Frame(executable, self._arena, self._pools)
                frames[executable] = frame
                if frame.bind(values, self._moving):
                    self._frames[position] = {each: frames[each] for each in known if each in frames}
                    self._bound[position], self._taps = frame, {}
                    return frame
            program.compile(position, values, tried, general=attempt < 2)
        raise AssertionError

    def _interpret(self, position: int, values: list[Any], observe: Observer | None) -> None:
        node, numbers, began = (
            self.program.source.nodes[position],
            self.program.source.numbers,
            time.perf_counter(),
        )
        inputs = [values[numbers[value]] for value in node.inputs]
        outputs = interpret(node, inputs, self._owner)[: len(node.outputs)]
        for value, tensor in zip(node.outputs, outputs):
            values[numbers[value]] = tensor
        if observe:
            seconds = time.perf_counter() - began
            observe(as_step(node, [x.spec for x in inputs], [y.spec for y in outputs]), seconds)

    def _tapping(self, frame: Frame, hot: Collection[int]) -> Taps:
        """The hot values that the frame stores anyway, and for the others the nearest that they come from."""
        if self._taps.get(frame, (None,))[0] is not hot:
            executable, program, taps = (
                frame.executable,
                self.program,
                defaultdict[int, list[tuple[int, Buffer]]](list),
            )
            waiting, seen = list(hot), {*executable.inputs, *executable.results}
            while waiting:
                if (number := waiting.pop()) in executable.stored and number not in seen:
                    step, buffer = executable.stored[number]
                    taps[step].append((number, buffer))
                elif number in executable.covered and number not in seen:
                    waiting += map(program.source.numbers.__getitem__, program.written[number].inputs)
                seen.add(number)
            self._taps[frame] = hot, dict(taps)
        return self._taps[frame][1]
