"""A created net: which blobs a run computes, and how the others stay fetchable."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Protocol

from recaffe.proto import NetDef, WorkspaceError
from recaffe.runtime.blob import Blob
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.partition import Resources, lru_get
from recaffe.runtime.execute.program import Program
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.graph.parsing import Parser, declared_outputs, overwritten_inputs, unread_outputs
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor

# Operators run in order whatever the type says, which gives the answers that any of them would.
_NET_TYPES = (
    "",
    "simple",
    "simple_refcount",
    "dag",
    "prof_dag",
    "async_scheduling",
    "async_dag",
    "async_simple",
)
_PROGRAMS_KEPT = 4


class Blobs(Protocol):
    """The part of a workspace that a net uses."""

    @property
    def version(self) -> int: ...
    def find_blob(self, name: str) -> Blob | None: ...
    def create_blob(self, name: str) -> Blob: ...


class _Run:
    """What a deferred blob holds: enough of one run to compute the value that it would have had."""

    __slots__ = ("computed", "known", "net", "read")

    def __init__(self, net: "Net", known: list[Tensor], computed: dict[str, Tensor]) -> None:
        self.net, self.known, self.computed = net, known, computed
        self.read: set[str] = set()

    def resolve(self, name: str) -> Tensor:
        return self.net.recover(self, name)


class Net:
    """A net that is bound to a workspace's blobs."""

    def __init__(self, definition: NetDef, blobs: Blobs, parser: Parser, resources: Resources) -> None:
        if definition.type not in _NET_TYPES:
            raise WorkspaceError(f"net {definition.name!r} has the unknown type {definition.type!r}")
        self.name, self.type = definition.name, definition.type
        self.graph = graph = parser.parse(definition)
        self._blobs, self._resources, self._version = blobs, resources, -1
        # What cannot be computed again is kept with each run.
        self._unrepeatable = [value for node in graph.nodes if not node.is_pure for value in node.outputs]
        results = [
            *self._unrepeatable,
            *declared_outputs(definition, graph),
            *overwritten_inputs(graph),
            *unread_outputs(graph),
        ]
        self._results = list(dict.fromkeys(results))
        computed = set(results)
        self._deferred = [name for name, value in graph.written.items() if value not in computed]
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._program = self._make_program(self._results)
        # The deferred blobs that were read after each of the last two runs.
        self._reads: tuple[set[str], set[str]] = set(), set()
        self._lock = threading.RLock()

    def run(self, observe: Observer | None = None, keep: bool = True) -> None:
        """Run once. Blobs change only when the whole run has succeeded, and not at all without `keep`."""
        if self._version != self._blobs.version:
            self.bind()
        tensors = [
            content if type(content := blob.content) is Tensor else blob.read() for blob in self._inputs
        ]
        with self._lock:
            # A blob that is read after run upon run is cheaper to keep than to recover.
            hot = sorted(self._reads[0] & self._reads[1])
            program = self._keeping(hot) if hot else self._program
            results = program.run(tensors, observe)
            if not keep:
                return
            while program.unnamed:
                name, tensor = program.unnamed.popitem()
                self._blobs.create_blob(name).content = tensor
            for index, blob in self._outputs:
                if results[index] is not UNWRITTEN:
                    blob.content = results[index]
            if self._deferred:
                run = _Run(
                    self,
                    tensors + results[: len(self._unrepeatable)],
                    dict(zip(hot, results[len(self._results) :])),
                )
                self._reads = self._reads[1], run.read
                skipped = program.left_alone(self.graph)
                for blob in self._deferred_blobs:
                    if blob.name not in skipped:
                        blob.content = run

    def bind(self) -> None:
        """Create the blobs that the net writes, and look up those that it reads."""
        blobs, written = self._blobs, self.graph.written
        for name in (
            name
            for node in self.graph.nodes
            for name in (*node.origin.outputs, *(v.name for v in node.outputs))
        ):
            blobs.create_blob(name)
        self._outputs = [
            (k, blobs.create_blob(v.name)) for k, v in enumerate(self._results) if written[v.name] is v
        ]
        self._deferred_blobs = [blobs.create_blob(name) for name in self._deferred]
        self._inputs = [blobs.find_blob(value.name) or Blob(value.name) for value in self.graph.inputs]
        self._version = blobs.version

    def forget_reads(self) -> None:
        """Go back to computing only the results, whatever has been fetched lately."""
        self._reads = set(), set()

    def recover(self, run: _Run, name: str) -> Tensor:
        """A deferred blob's value. Someone who asks for a third is probably after all of them."""
        with self._lock:
            if name not in run.computed:
                few = len(run.read) < 2
                names = [name] if few else [other for other in self._deferred if other not in run.computed]
                program = (
                    self._recovering(names)
                    if not few
                    else lru_get(self._programs, name, lambda: self._recovering(names), _PROGRAMS_KEPT)
                )
                run.computed.update(zip(names, program.run(run.known)))
            run.read.add(name)
            return run.computed[name]

    def _make_program(self, results: Sequence[Value]) -> Program:
        return Program(self.graph.copy(self.graph.inputs, self.graph.nodes, results), self._resources)

    def _keeping(self, names: list[str]) -> Program:
        results = [*self._results, *(self.graph.written[name] for name in names)]
        return lru_get(self._programs, tuple(names), lambda: self._make_program(results), _PROGRAMS_KEPT)

    def _recovering(self, names: list[str]) -> Program:
        graph = self.graph
        known, values = [*graph.inputs, *self._unrepeatable], [graph.written[name] for name in names]
        return Program(graph.copy(known, graph.ancestors(values, known), values), self._resources)
