"""Blobs that a run does not keep. Each is worked out from that run's own values when someone reads it."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from recaffe.operators import Spec
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.execute.cache import Program, lru_get
from recaffe.runtime.execute.frame import Arena
from recaffe.runtime.execute.session import Session
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.tensor import Tensor

_SESSIONS_KEPT = 8
# Someone who needs more blobs than this worked out, all of them far from what is known, is after all of them.
_SEPARATE_NODES = 2


class Recovery:
    """Computes one caller's deferred blobs, and notes which are read so that later runs can keep them."""

    def __init__(self, program: Program, deferred: Mapping[str, Value], settings: Settings) -> None:
        self._program, self._deferred, self._settings = program, deferred, settings
        self._numbers = program.source.numbers
        self._positions: dict[Node, int] = {}
        self._sessions: OrderedDict[Hashable, Session] = OrderedDict()
        self._arena, self._lock = Arena(), threading.RLock()
        self.hot: frozenset[int] = frozenset()
        # By number: the last run after which it was read, and the run until which it is hot.
        self._reads: dict[int, tuple[int, int]] = {}
        self._runs, self._misses = 0, 0
        self.is_watching = False

    def next_run(self) -> frozenset[int]:
        """The values that the coming run should keep if it can."""
        self._runs, self._misses = self._runs + 1, 0
        self._reads = {k: read for k, read in self._reads.copy().items() if self._runs - read[1] < 1000}
        hot = frozenset(number for number, (_, until) in self._reads.items() if until >= self._runs)
        self.hot, self.is_watching = self.hot if hot == self.hot else hot, bool(self._reads)
        return self.hot

    def forget_reads(self) -> None:
        self._reads = {}

    def tensor(self, values: list[Any], name: str) -> Tensor:
        value = self._deferred[name]
        number, now = self._numbers[value], self._runs
        last, until = self._reads.get(number, (now, now + 1))
        # Someone who reads it every tenth run will want it again within twenty.
        self._reads[number], self.is_watching = (now, max(until, now + 2 * (now - last))), True
        if values[number] is None:
            with self._lock:
                self._misses += number not in self.hot or len(self.hot) > 8
                self.compute(values, self._deferred.values() if self._misses > _SEPARATE_NODES else [value])
        return values[number]  # type: ignore[no-any-return]

    def spec(self, values: list[Any], name: str) -> Spec | None:
        """Its shape and type, where that takes no computing. The last of `values` remembers them all."""
        if (tensor := values[self._numbers[self._deferred[name]]]) is not None:
            return tensor.spec  # type: ignore[no-any-return]
        if values[-1] is None:
            missing = [value for value in self._deferred.values() if values[self._numbers[value]] is None]
            nodes, known = self._ancestors(values, missing)
            graph = Graph("").copy(known, nodes, missing)
            for value, twin in zip(known, graph.inputs):
                twin.spec = values[self._numbers[value]].spec
            infer_what_is_known(graph)
            values[-1] = {value.name: value.spec for value in graph.results}
        return values[-1].get(name)  # type: ignore[no-any-return]

    def compute(self, values: list[Any], wanted: Collection[Value]) -> None:
        """Add those that `values` lacks."""
        if not (wanted := [value for value in wanted if values[self._numbers[value]] is None]):
            return
        nodes, known = self._ancestors(values, wanted)

        def start() -> Session:
            program = Program(self._program.source.name, nodes, self._numbers, wanted, self._settings)
            program.let_vary(self._program.varying)
            return Session(program, self._arena, owner=self._arena)  # which has no tables to change

        session, computed = (
            lru_get(self._sessions, (*wanted, None, *known), start, _SESSIONS_KEPT),
            values.copy(),
        )
        session.reset(())
        session.run(computed)
        for number in map(self._numbers.__getitem__, wanted):
            values[number] = computed[number]
        if len(wanted) > 1:  # its results would hold as much memory as all the blobs
            del self._sessions[*wanted, None, *known]

    def _ancestors(self, values: list[Any], wanted: Sequence[Value]) -> tuple[list[Node], list[Value]]:
        """The nodes that lead to `wanted` from what is known, and which known values they read."""
        self._positions = self._positions or {node: k for k, node in enumerate(self._program.source.nodes)}
        nodes, known, waiting = set[Node](), dict[Value, None](), list(wanted)
        while waiting:
            value = waiting.pop()
            if values[self._numbers[value]] is not None:
                known[value] = None
            elif (node := self._program.written[self._numbers[value]]) not in nodes:
                nodes.add(node)
                waiting += node.inputs
        return sorted(nodes, key=self._positions.__getitem__), [x for x in known if x.producer not in nodes]


class LastRun:
    """What all the deferred blobs of a segment hold, so that one store moves them all on to the next run."""

    __slots__ = ("_recovery", "content")
    is_watched = False

    def __init__(self, recovery: Recovery, values: Any = None) -> None:
        self._recovery, self.content = recovery, values

    def resolve(self, name: str) -> Tensor:
        return self._recovery.tensor(self.content, name)

    def spec(self, name: str) -> Spec:
        return self._recovery.spec(self.content, name) or self.resolve(name).spec

    def snapshot(self) -> "LastRun":
        return LastRun(self._recovery, self.content)
