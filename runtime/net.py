"""A created net."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from recaffe.operators.spec import Shape
from recaffe.proto import NetDef, WorkspaceError
from recaffe.runtime.blob import Blob, Journal, store_all
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.cache import data_inputs
from recaffe.runtime.execute.control import Parts, split_up
from recaffe.runtime.execute.segment import Context, Segment
from recaffe.runtime.execute.tracing import Traced
from recaffe.runtime.graph.parsing import Parser, declared_outputs, unread_outputs
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.waiting import cancelled_by
from recaffe.runtime.store import BlobStore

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


class _Uncommitted(Journal):
    def commit(self) -> None:
        pass


class NetCode:
    """A net's graph and all that is compiled for it. Nets in several workspaces and threads can share one."""

    def __init__(self, definition: NetDef, parser: Parser, settings: Settings) -> None:
        if definition.type not in _NET_TYPES:
            raise WorkspaceError(f"net {definition.name!r} has the unknown type {definition.type!r}")
        self.name, self.type = definition.name, definition.type
        self.graph = graph = parser.parse(definition)
        unread = unread_outputs(graph) if settings.inputs is None else []
        self.parts = split_up(graph, [*declared_outputs(definition, graph), *unread], settings)
        names = (
            name for node in graph.nodes for name in (*node.origin.outputs, *(y.name for y in node.outputs))
        )
        self.written = list(dict.fromkeys(names))
        self._settings = settings
        # Fills hold weights, which should not have to wait for the collector of cycles.
        weakref.finalize(settings, graph.dissolve).atexit = False


class Net:
    """A net that is bound to a workspace's blobs. Without `defers` it stores only its results."""

    def __init__(
        self, code: NetCode, store: BlobStore, defers: bool = True, trace: list[Traced] | None = None
    ) -> None:
        self.code, self.name, self.type, self.graph = code, code.name, code.type, code.graph
        self._store, self._context = store, Context(defers, trace)
        self._parts = Parts(code.parts, store, self._context)
        first = self._parts.each[0] if len(self._parts.each) == 1 else None
        self._only = first if isinstance(first, Segment) else None
        self._cancelled = threading.Event()
        self.bind()

    def run(self, observe: Observer | None = None, keep: bool = True) -> None:
        """Run once. If it fails, or without `keep`, blobs go back to the last commit point."""
        if self._only and keep:
            self._only.run(None, observe)
            return
        journal, cancelled = Journal(), self._cancelled
        try:
            cancelled_by(cancelled).run(self._parts.run, journal, observe)
            if keep:
                journal.commit()
        finally:
            journal.roll_back()
            if cancelled.is_set():
                self._cancelled = threading.Event()

    def cancel(self) -> None:
        """From another thread: the run that is under way, or else the next, fails where it would wait."""
        self._cancelled.set()

    @contextmanager
    def trial(self, blobs: Sequence[Blob], tensors: Sequence[Tensor]) -> Iterator[Journal]:
        """Run with these tensors fed. Afterwards, all that was fed or written is as it was before."""
        journal = _Uncommitted()
        try:
            store_all(blobs, tensors, journal)
            self._parts.run(journal)
            yield journal
        finally:
            journal.roll_back()

    def bind(self) -> None:
        """Create the blobs that the net writes."""
        for name in self.code.written:
            self._store.create(name)

    def data_shapes(self) -> dict[str, Shape]:
        """Those of the inputs that are data, not weights or state, as far as the graph shows that."""
        data = data_inputs(self.graph.nodes, unread_outputs(self.graph))
        data = {x for x in data if x.name not in self.graph.written}
        blobs = filter(None, (self._store.find(x.name) for x in self.graph.inputs if x in data))
        return {blob.name: blob.spec().shape for blob in blobs}

    def forget_reads(self) -> None:
        """Go back to computing only the results, whatever has been fetched lately."""
        for segment in self._parts.segments():
            segment.forget_reads()
