"""A segment: a run of ordinary operators, which reads its blobs at the start and writes them at the end."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from recaffe.runtime.blob import CHANGES, Blob, Journal, store_all
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.cache import Program
from recaffe.runtime.execute.deferred import LastRun, Recovery
from recaffe.runtime.execute.frame import Arena
from recaffe.runtime.execute.session import Session
from recaffe.runtime.execute.tracing import Traced, TracedSession
from recaffe.runtime.graph.ir import Node, Value
from recaffe.runtime.graph.tensor import DeviceTensor, Tensor
from recaffe.runtime.store import BlobStore

# Watching a blob costs a run nothing, but each write to it then costs a look at all the blobs.
_CHANGES_WHILE_WATCHED = 2


class SegmentCode:
    """What all callers share. Of the values in `wanted`, those that it writes are among its results."""

    def __init__(
        self, name: str, nodes: Sequence[Node], wanted: Collection[Value], settings: Settings
    ) -> None:
        own, outputs = set(nodes), [value for node in nodes for value in node.outputs]
        results = {y: None for y in outputs if y in wanted or not own.issuperset(y.uses)}
        live = set(results)
        for node in reversed(nodes):
            # What is random cannot be computed again, and a choice might come out otherwise.
            if not node.is_pure or not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                results |= dict.fromkeys(node.outputs if not node.is_pure or node.op.chooses else ())
        every = dict.fromkeys([*(value for node in nodes for value in node.inputs), *outputs])
        self.numbers, self.settings = {value: number for number, value in enumerate(every)}, settings
        self.program = Program(name, nodes, self.numbers, results, settings)
        state = {value.name for value in wanted}  # a later part may overwrite a weight on every run
        self.program.let_vary([k for k, value in self.program.inputs.items() if value.name in state])
        last = {value.name: value for value in outputs}
        self.results = {name: self.numbers[value] for name, value in last.items() if value in results}
        self.deferred = {name: value for name, value in last.items() if value not in results}


class Context:
    """What the parts of one net share. Without `defers`, only results are stored. Runs add to `trace`."""

    def __init__(self, defers: bool, trace: list[Traced] | None = None) -> None:
        self.defers, self.trace, self.arena, self.lock = defers, trace, Arena(), threading.RLock()


class Segment:
    """A run looks only at the blobs that keep changing. The others are watched for writes."""

    def __init__(self, code: SegmentCode, store: BlobStore, context: Context) -> None:
        self._code, self._store, self._lock = code, store, context.lock
        self._session = (
            Session(code.program, context.arena, store)
            if context.trace is None
            else TracedSession(code.program, context.arena, store, code.settings, context.trace)
        )
        self._deferred = code.deferred if context.defers else {}
        self._recovery = Recovery(code.program, self._deferred, code.settings)
        self._last_run = LastRun(self._recovery)
        self._results = list(code.results.values())
        self._steady: list[Any] = []  # a run's values, but for the moving inputs and all that it writes
        self._changes: Counter[int | str] = Counter()  # of inputs by number, and of deferred blobs by name
        self._token: object = None

    def run(self, journal: Journal | None = None, observe: Observer | None = None) -> None:
        with self._lock:
            if self._token is not CHANGES.token:
                self._look_at_blobs()
            values = self._steady.copy()
            for number, blob in self._moving:
                content = blob.content
                values[number] = content if type(content) is Tensor else blob.read()
            self._session.run(
                values, observe, self._recovery.next_run() if self._recovery.is_watching else ()
            )
            contents = [*self._displaced, values if self._deferred else None]
            for number in self._results:
                contents.append(values[number])
            store_all(self._targets, contents, journal)

    def forget_reads(self) -> None:
        self._recovery.forget_reads()

    def _look_at_blobs(self) -> None:
        self._token = None
        targets = list(map(self._store.create, self._code.results))
        deferred = {name: self._store.create(name) for name in self._deferred}
        token, displaced = CHANGES.token, []
        for name, blob in deferred.items():
            self._changes[name] += blob.content is not self._last_run
            is_contended = self._changes[name] > _CHANGES_WHILE_WATCHED
            blob.is_watched |= not is_contended
            displaced += [blob] * (is_contended or blob.content is not self._last_run)
        self._targets: list[Any] = [*displaced, self._last_run, *targets]
        self._displaced = [self._last_run] * len(displaced)
        self._look_at_inputs()
        self._token = token

    def _look_at_inputs(self) -> None:
        program, moving = self._code.program, list[tuple[int, Blob]]()
        steady: list[Any] = [None] * (len(self._code.numbers) + 1)
        for number, value in program.inputs.items():
            blob = self._store.find(value.name) or Blob(value.name)
            if self._steady and self._steady[number] is not None and self._steady[number] is not blob.content:
                self._changes[number] += 1
            keeps_changing = number in program.varying or self._changes[number] >= _CHANGES_WHILE_WATCHED
            blob.is_watched |= not keeps_changing
            # Any other content can change without a write.
            if keeps_changing or type(content := blob.content) not in (Tensor, DeviceTensor):
                moving.append((number, blob))
            else:
                steady[number] = content
        if steady != self._steady:
            self._session.reset([number for number, _ in moving])
        self._steady, self._moving = steady, moving
