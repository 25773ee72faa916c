"""A net as its parts: segments, and between them the operators that the runtime performs itself.

Each part writes its blobs when it ends, so the next sees the workspace as Caffe2 would show it. A journal
undoes those writes if the run fails, back to the last commit point.
"""

import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recaffe.operators import require
from recaffe.runtime.blob import Journal, store_all
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.steps import Observer
from recaffe.runtime.execute.atomics import atomically, early_ones_first
from recaffe.runtime.execute.interpreter import as_step
from recaffe.runtime.execute.segment import Context, Segment, SegmentCode
from recaffe.runtime.graph.host import ControlFlow, HostCall, HostOperator, truth
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import overwritten_inputs
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor
from recaffe.runtime.store import BlobStore, InnerStore


class NodeCode(NamedTuple):
    node: Node
    bodies: dict[str, "list[SegmentCode | NodeCode]"]


def split_up(graph: Graph, wanted: Collection[Value], settings: Settings) -> list[SegmentCode | NodeCode]:
    """The parts of a graph that must compute the `wanted` values, and its own state."""
    wanted, parts = {*wanted, *overwritten_inputs(graph)}, list[SegmentCode | NodeCode]()
    for is_host, nodes in itertools.groupby(
        early_ones_first(graph.nodes), lambda n: isinstance(n.op, HostOperator | ControlFlow)
    ):
        if not is_host:
            parts.append(SegmentCode(graph.name, list(nodes), wanted, settings))
        for node in nodes if is_host else ():
            names = {y.name for y in node.outputs if y.uses or y in wanted} | {x.name for x in node.inputs}
            bodies = {
                key: split_up(
                    body,
                    [body.written[x] for x, y in body.shared(body.written).items() if y in names],
                    settings,
                )
                for key, body in node.bodies.items()
            }
            parts.append(NodeCode(node, bodies))
    return parts


class Parts:
    """Parts that run in turn, on one caller's blobs."""

    def __init__(self, codes: Sequence[SegmentCode | NodeCode], store: BlobStore, context: Context) -> None:
        self.store = store
        self.each = [(Segment if isinstance(x, SegmentCode) else _HostPart)(x, store, context) for x in codes]  # type: ignore[arg-type]

    def run(self, journal: Journal, observe: Observer | None = None) -> None:
        for part in self.each:
            part.run(journal, observe)

    def segments(self) -> Iterator[Segment]:
        for part in self.each:
            if isinstance(part, Segment):
                yield part
            else:
                yield from (segment for body in part.bodies.values() for segment in body.segments())


class _HostPart:
    """No lock is held while it runs, as it may wait, or run other nets."""

    def __init__(self, code: NodeCode, store: BlobStore, context: Context) -> None:
        self._node, self._store, self._runs = code.node, store, itertools.count()
        self._state: dict[str, Any] = {}
        self.bodies: dict[str, Parts] = {}
        for key, codes in code.bodies.items():
            bindings = code.node.bodies[key].bindings
            self.bodies[key] = Parts(
                codes, store if bindings is None else InnerStore(store, bindings), context
            )

    def run(self, journal: Journal, observe: Observer | None) -> None:
        node, op, began = self._node, self._node.op, time.perf_counter()
        inputs = [self._read(name).spec for name in node.origin.inputs] if observe else []
        with node.origin.error_context():
            if isinstance(op, ControlFlow):
                name = node.origin.inputs[0]
                op.execute(
                    lambda: truth({name: self._read(name)}, name), lambda key: self._run_body(key, journal)
                )
            elif isinstance(op, HostOperator):
                self._perform(op, journal)
        if observe:
            seconds, blobs = time.perf_counter() - began, map(self._store.create, node.origin.outputs)
            observe(as_step(node, inputs, [blob.spec() for blob in blobs]), seconds)

    def _read(self, name: str) -> Tensor:
        return blob.read() if (blob := self._store.find(name)) else UNWRITTEN

    def _run_body(self, key: str, journal: Journal) -> None:
        if (body := self.bodies.get(key)) is not None:
            try:
                body.run(journal)
            finally:
                own = list(body.store.own.values()) if body.store is not self._store else []
                store_all(own, [UNWRITTEN] * len(own))

    def _perform(self, op: HostOperator, journal: Journal) -> None:
        def perform() -> Mapping[str, Tensor]:
            inputs = list(map(self._read, self._node.origin.inputs))
            for name, tensor in list(zip(self._node.origin.inputs, inputs))[op.may_be_unwritten :]:
                require(tensor is not UNWRITTEN, f"blob {name!r} has no value")
            if op.is_commit_point:
                journal.commit()
            return op.perform(HostCall(self._node.origin, inputs, next(self._runs), self._store, self._state))

        if op.is_atomic:
            atomically(perform, self._store, journal)
        else:
            written = perform()
            store_all(list(map(self._store.create, written)), list(written.values()), journal)
        if op.is_commit_point:
            journal.commit()
