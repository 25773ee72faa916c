"""Recording what each operator of a run reads and writes, without changing how the net is compiled."""

from collections.abc import Collection
from typing import Any, NamedTuple

from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.cache import Program
from recaffe.runtime.execute.deferred import Recovery
from recaffe.runtime.execute.frame import Arena
from recaffe.runtime.execute.session import Session
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.tensor import Tensor


class Traced(NamedTuple):
    """An operator that ran. An optional output that nothing wanted is None."""

    node: Node
    inputs: list[Tensor]
    outputs: list[Tensor | None]


class TracedSession(Session):
    """It copies values out as the run passes them, and from the nearest computes those that were fused."""

    def __init__(
        self, program: Program, arena: Arena, owner: object, settings: Settings, trace: list[Traced]
    ) -> None:
        super().__init__(program, arena, owner)
        self._recovery, self._trace = Recovery(program, {}, settings), trace
        self._wanted = [
            y
            for node in program.source.nodes
            for k, y in enumerate(node.outputs)
            if y.uses or node.op.signature.is_main_output(k)
        ]

    def run(self, values: list[Any], observe: Observer | None = None, hot: Collection[int] = ()) -> None:
        numbers = self.program.source.numbers
        super().run(values, observe, {numbers[value] for value in self._wanted})
        self._recovery.compute(values, self._wanted)
        for node in self.program.source.nodes:
            inputs, outputs = ([values[numbers[x]] for x in side] for side in (node.inputs, node.outputs))
            self._trace.append(Traced(node, inputs, outputs))
