"""A net as its parts: segments, and between them the operators that the runtime performs itself.

Each part writes its blobs when it ends, so the next sees the workspace as Caffe2 would show it. A journal
undoes those writes if the run fails, back to the last commit point.
"""

import functools
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recaffe.operators import Spec, require
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.runtime.blob import Journal, store_all
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.steps import Mode, Observer, Step
from recaffe.runtime.execute.atomics import atomically, early_ones_first, runs_alone
from recaffe.runtime.execute.cache import require_fed
from recaffe.runtime.execute.gpu_updates import GpuUpdate
from recaffe.runtime.execute.interpreter import as_step, interpret
from recaffe.runtime.execute.segment import Context, Segment, SegmentCode
from recaffe.runtime.execute.tracing import Traced
from recaffe.runtime.graph.host import ControlFlow, HostCall, HostOperator, Resource, truth
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import overwritten_inputs
from recaffe.runtime.graph.repeat import Repeat, as_repeat
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor, holding, placed
from recaffe.runtime.graph.waiting import check_cancelled
from recaffe.runtime.store import BlobStore, InnerStore

_VERDICTS_KEPT = 256


class NodeCode(NamedTuple):
    node: Node
    bodies: dict[str, "list[SegmentCode | NodeCode]"]
    settings: Settings
    repeat: "_RepeatCode | None" = None


class _RepeatCode:
    """A While as one segment, for the inputs with which all its steps have the same shapes."""

    def __init__(self, node: Node, wanted: Collection[str], settings: Settings) -> None:
        assert isinstance(node.op, Repeat)
        self.op = op = node.op
        results = [value for value in node.outputs if value.name in wanted or value.name in op.reads]
        self.segment = SegmentCode(node.origin.net, [node], results, settings)
        self.suits = functools.lru_cache(_VERDICTS_KEPT)(lambda keys: op.suits([Spec(*k[:2]) for k in keys]))


@dataclass(eq=False)
class _Scope(Resource):
    """What a run of a Do has kept, for its gradient or for a later run, on top of the scope as it was."""

    description = "a scope"

    below: Tensor
    blobs: dict[str, Tensor]


def split_up(graph: Graph, wanted: Collection[Value], settings: Settings) -> list[SegmentCode | NodeCode]:
    """The parts of a graph that must compute the `wanted` values, and its own state."""
    wanted, parts = {*wanted, *overwritten_inputs(graph)}, list[SegmentCode | NodeCode]()
    for is_host, nodes in itertools.groupby(early_ones_first(graph.nodes), runs_alone):
        if is_host:
            parts += [_node_code(node, wanted, settings) for node in nodes]
        else:
            parts.append(SegmentCode(graph.name, list(nodes), wanted, settings))
    return parts


def _node_code(node: Node, wanted: Collection[Value], settings: Settings) -> NodeCode:
    if not isinstance(node.op, ControlFlow):
        return NodeCode(node, {}, settings)
    names = {y.name for y in node.outputs if y.uses or y in wanted} | {x.name for x in node.inputs}
    bodies = {}
    for key, body in node.bodies.items():
        own = {*node.op.saved_blobs, *(x for x, y in body.shared(body.written).items() if y in names)}
        bodies[key] = split_up(body, [y for name, y in body.written.items() if name in own], settings)
    repeat = as_repeat(node)
    return NodeCode(node, bodies, settings, _RepeatCode(repeat, names, settings) if repeat else None)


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
                yield from filter(None, [part.repeat])
                yield from (segment for body in part.bodies.values() for segment in body.segments())


class _HostPart:
    """No lock is held while it runs, as it may wait, or run other nets."""

    def __init__(self, code: NodeCode, store: BlobStore, context: Context) -> None:
        self._node, self._store, self._runs = code.node, store, itertools.count()
        self._state: dict[str, Any] = {}
        self._code, self._trace = code, None
        # An If is traced as the layers that it runs, and any other operator as one.
        if context.trace is not None and code.node.op.type_name != "If":
            self._trace, context = context.trace, Context(context.defers)
        is_gpu_update = isinstance(code.node.op, RowUpdate) and code.node.origin.gpu
        self._on_gpu, self._used_gpu = GpuUpdate(code.node, code.settings) if is_gpu_update else None, False
        self.repeat = Segment(code.repeat.segment, store, context) if code.repeat else None
        self.bodies: dict[str, Parts] = {}
        for key, codes in code.bodies.items():
            bindings = code.node.bodies[key].bindings
            self.bodies[key] = Parts(
                codes, store if bindings is None else InnerStore(store, bindings), context
            )

    def run(self, journal: Journal, observe: Observer | None) -> None:
        node, op = self._node, self._node.op
        before = [] if self._trace is None else [self._read(x.name) for x in node.inputs]
        if observe:
            inputs, began = [self._read(name).spec for name in node.origin.inputs], time.perf_counter()
            inner: list[tuple[Step, float]] = []
        try:
            if isinstance(op, ControlFlow):
                self._execute(op, journal, observe and (lambda *timed: inner.append(timed)))
            elif isinstance(op, HostOperator):
                self._perform(op, journal)
        except Exception as cause:
            node.origin.fail(cause)
        if isinstance(op, RowUpdate):
            atomically(self._update_rows, self._store, journal)
        if self._trace is not None:
            self._trace.append(Traced(node, before, [self._read(y.name) for y in node.outputs]))
        if observe:
            seconds = time.perf_counter() - began - sum(seconds for _, seconds in inner)
            for timed in inner:
                observe(*timed)
            blobs = map(self._store.create, node.origin.outputs)
            step = as_step(node, inputs, [blob.spec() for blob in blobs])
            if self._used_gpu:
                step.mode, step.kernel, step.gpu = Mode.GPU, "CUDA rows in place", node.origin.gpu
            observe(step, seconds)

    def _read(self, name: str) -> Tensor:
        return blob.read() if (blob := self._store.find(name)) else UNWRITTEN

    def _execute(self, op: ControlFlow, journal: Journal, observe: Observer | None) -> None:
        name, code = self._node.origin.inputs[0], self._code.repeat

        def condition() -> bool:
            return truth({name: self._read(name)}, name)

        def run(key: str) -> None:
            check_cancelled()
            self._run_body(op, key, journal, observe)

        if code is None or self.repeat is None:
            op.execute(condition, run)
            return
        run("cond_net")
        if not condition():
            return
        if code.suits(tuple(self._read(each).key for each in code.op.reads)):
            self.repeat.run(journal, observe)
            return
        while True:
            run("loop_net")
            run("cond_net")
            if not condition():
                return

    def _run_body(self, op: ControlFlow, key: str, journal: Journal, observe: Observer | None) -> None:
        if (body := self.bodies.get(key)) is None:
            return
        if body.store is self._store:
            body.run(journal, observe)
            return
        try:
            scope = self._open_scope(op, body.store, journal) if op.scope_effect else None
            body.run(journal, observe)
            if scope:
                blobs = {name: blob.read() for name in op.saved_blobs if (blob := body.store.find(name))}
                self._set_scope(Tensor(holding(_Scope(scope.below, scope.blobs | blobs))), journal)
        finally:
            own = list(body.store.own.values())
            store_all(own, [UNWRITTEN] * len(own))

    def _open_scope(self, op: ControlFlow, inner: BlobStore, journal: Journal) -> _Scope | None:
        """Give a body the blobs that it starts with. Gives the scope that it will add to, if any."""
        name = self._node.origin.inputs[-1]
        top = (scope := self._read(name)).held
        if op.scope_effect == "push" or not isinstance(top, _Scope):
            require(op.scope_effect != "pop", f"the scope {name!r} is empty; run the forward operators first")
            return _Scope(scope, {})
        shared = self._node.bodies["net"].shared(top.blobs)
        names = op.saved_blobs if op.scope_effect == "pop" else [n for n in top.blobs if n not in shared]
        store_all(list(map(inner.create, names)), [top.blobs.get(name, UNWRITTEN) for name in names])
        if op.scope_effect == "reuse":
            return top
        self._set_scope(top.below, journal)
        return None

    def _set_scope(self, scope: Tensor, journal: Journal) -> None:
        store_all([self._store.create(self._node.origin.outputs[-1])], [scope], journal)

    def _update_rows(self) -> Mapping[str, Tensor]:
        """A table belongs to its blob, so workspaces that share that change it in place."""
        node, names = self._node, self._node.origin.outputs
        inputs = list(map(self._read, node.origin.inputs))
        require_fed(dict(zip(node.inputs, inputs)), [node])
        owner, gpu = self._store.create(names[0]), node.origin.gpu
        self._used_gpu = bool(self._on_gpu and self._on_gpu.takes(inputs))
        if self._on_gpu and self._used_gpu:
            return dict(zip(names, self._on_gpu(inputs, owner)))
        outputs = interpret(node, inputs, owner)
        return {name: placed(tensor.array, gpu) if gpu else tensor for name, tensor in zip(names, outputs)}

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
