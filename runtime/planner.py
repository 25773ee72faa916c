"""Making a plan: choosing each step's kernel, and the buffers between steps."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from recaffe.operators import Array, Operator
from recaffe.operators.buffer import ALIGNMENT, Block, Buffer, address_of, aligned_empty
from recaffe.operators.kernel import Kernel, Part, Site
from recaffe.operators.shapes import Concat, Copy
from recaffe.operators.spec import FLOAT32, DType
from recaffe.operators.unary import Cast
from recaffe.proto.tensors import data_type
from recaffe.runtime.constants import Constant, Derived, array_of, sources
from recaffe.runtime.fusion import Group, concat_pieces, fuse
from recaffe.runtime.graph import Graph, Node, Origin, Value
from recaffe.runtime.passes import prepare_for_kernels, remove_dead_operators
from recaffe.runtime.placement import NUMBA
from recaffe.runtime.plan import Plan, Step, specs

# Packed and folded weights by description. An entry lasts for as long as some plan uses it.
WeightCache = weakref.WeakValueDictionary[Hashable, Array]

# What calling one operator from Python costs, in the units of `Operator.flops`.
_CALL_WORK = 2_000


class Planner:
    """Plans a graph whose shapes are known. Kernels see it as their `Planning`."""

    def __init__(self, graph: Graph, cache: WeightCache) -> None:
        self.threads, self.weight_bytes = 1, 0
        self._graph, self._cache = graph, cache
        self._buffers: dict[Value, Buffer] = {}
        self._homes: dict[Value, Buffer] = {}  # handed out before the value's step was made
        self._constants: dict[Block, Constant] = {}
        self._tables: dict[Hashable, Buffer] = {}
        self._kernels: dict[Node, Kernel] = {}
        self._pieces: dict[Value, Node] = {}
        self._steps: list[Step] = []
        self._origin: Origin

    def plan(self, least_work: float) -> Plan:
        """Operators with no engine of their own are compiled if all together have `least_work` to do."""
        graph = self._graph
        remove_dead_operators(graph)
        nodes = [node for node in graph.nodes if node.inputs and node.origin.engine is None]
        work = sum(_CALL_WORK + node.op.flops(specs(node.inputs), specs(node.outputs)) for node in nodes)
        engines = (NUMBA, None) if work >= least_work else (NUMBA,)
        if any(node.origin.engine in engines for node in graph.nodes):
            self._choose_kernels(engines)
        inputs = [self._buffer(value) for value in graph.inputs]
        groups = fuse(graph, self._kernels)
        self._pieces = concat_pieces(groups, self._kernels)
        for group in groups:
            self._add(group)
        taken = {buffer.block for buffer in inputs}
        results = [self._result(value, taken) for value in graph.results]
        for block in {block for step in self._steps for block in step.blocks()}:
            if isinstance(constant := self._constants.get(block), Derived):
                block.array = self._cached(constant, constant, partial(array_of, constant))
        return Plan(self._steps, inputs, results, self.threads)

    def is_steady(self, buffer: Buffer) -> bool:
        return buffer.block in self._constants

    def prepared(self, function: Callable[..., Array], weights: Buffer, *settings: Hashable) -> Buffer:
        constant = self._constants[weights.block]
        key = (constant, weights.shape, weights.strides, weights.offset, function, settings)
        whole = partial(np.asarray, order="C")
        return Buffer.holding(
            self._cached(
                key, constant, lambda: function(weights.within(whole(array_of(constant))), *settings)
            )
        )

    def table(self, function: Callable[..., Array], *settings: Hashable) -> Buffer:
        if (function, settings) not in self._tables:
            self._tables[function, settings] = Buffer.holding(function(*settings))
        return self._tables[function, settings]

    def converted(self, buffer: Buffer, dtype: DType) -> Buffer:
        return self._helper_step(Cast(to=data_type(dtype)), buffer, dtype, self._origin)

    def _choose_kernels(self, engines: Sequence[str | None]) -> None:
        from recaffe.operators import cpu  # numba takes a while to import

        prepare_for_kernels(self._graph)
        self.threads = cpu.thread_count()
        weights = {x for node in self._graph.nodes for x in node.inputs if x.constant is not None}
        self.weight_bytes = sum(spec.nbytes for spec in specs(list(weights)))
        for node in self._graph.nodes:
            kernel = cpu.NUMBA.kernels.get(type(node.op))
            if kernel and node.origin.engine in engines and _suits_a_kernel(node):
                self._kernels[node] = kernel

    def _cached(self, key: Hashable, constant: Constant, make: Callable[[], Array]) -> Array:
        self._graph.assumed.update(sources(constant))
        array = self._cache.get(key)
        if array is None:
            array = make()
            if not array.flags.c_contiguous or address_of(array) % ALIGNMENT:
                array, loose = aligned_empty(array.shape, array.dtype), array
                array[...] = loose
            array = self._cache[key] = array.view()  # its own object, so that only plans keep the entry alive
        return array

    def _buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            (spec,) = specs([value])
            known = value.constant is None and spec.data is not None  # a side output, such as Concat's sizes
            self._buffers[value] = (
                Buffer.holding(np.asarray(spec.data)) if known else Buffer.new(spec.shape, spec.dtype)
            )
            if value.constant is not None:
                self._constants[self._buffers[value].block] = value.constant
        return self._buffers[value]

    def _home(self, value: Value, order: Sequence[int]) -> Buffer:
        """Where a kernel should write a value: in its piece of a Concat's output, if the layouts agree."""
        chain = [value]
        while chain[-1] in self._pieces and chain[-1] not in self._homes:
            chain.append(self._pieces[chain[-1]].outputs[0])
        for link in reversed(chain):
            (spec,) = specs([link])
            piece = self._piece(link) if link in self._pieces and link not in self._homes else None
            suits = piece is not None and piece.runs_along(order[-1])
            self._homes.setdefault(link, piece if piece and suits else Buffer.new(spec.shape, order=order))
        return self._homes[value]

    def _piece(self, value: Value) -> Buffer:
        concat = self._pieces[value]
        assert isinstance(concat.op, Concat)
        pieces: list[Buffer] = concat.op.pieces(self._homes[concat.outputs[0]], specs(concat.inputs))
        return pieces[concat.inputs.index(value)]

    def _add(self, group: Group) -> None:
        self._origin, inputs = group.anchor.origin, [self._buffer(value) for value in group.inputs]
        with self._origin.blamed():
            step = self._lower(group, inputs) if group.anchor in self._kernels else None
        if step is None and len(group.nodes) > 1:
            for node in group.nodes:
                self._add(Group(node))
            return
        step = step or Step(
            group, inputs, [Buffer.new(spec.shape, spec.dtype) for spec in specs(group.outputs)]
        )
        self._buffers.update(zip(group.outputs, step.outputs))
        self._steps.append(step)

    def _lower(self, group: Group, inputs: list[Buffer]) -> Step | None:
        anchor, given = group.anchor, dict(zip(group.inputs, inputs))

        def part(node: Node, through: Value) -> Part:
            return Part(
                node.op, [given[value] for value in node.inputs if value is not through], specs([through])[0]
            )

        site = Site(
            plan=self,
            inputs=[inputs[0], *(given[value] for value in anchor.inputs[1:])],
            outputs=[*specs(group.outputs), *anchor.inferred[len(anchor.outputs) :]],
            wanted=[value.is_needed and specs([value])[0].data is None for value in group.outputs],
            output=partial(self._home, group.outputs[0]),
            before=[part(node, node.inputs[0]) for node in group.before],
            after=[part(node, last.outputs[0]) for last, node in zip([anchor, *group.after], group.after)],
        )
        buffers = self._kernels[anchor].lower(anchor.op, site)
        if buffers is None:
            return None
        label = site.label or ("vector" if site.launches else "view")
        return Step(
            group,
            inputs,
            list(buffers[: len(group.outputs)]),
            f"{NUMBA} {label}",
            site.launches,
            site.scratch_bytes,
        )

    def _result(self, value: Value, taken: set[Block]) -> Buffer:
        """A result outlives the run, so it needs a dense block to itself."""
        buffer, block = self._buffer(value), self._buffer(value).block
        whole = buffer.is_dense and buffer.spec.nbytes == block.nbytes
        if not whole or block in taken or block in self._constants or block.array is not None:
            assert value.producer is not None
            buffer = self._helper_step(Copy(), buffer, buffer.dtype, value.producer.origin)
        taken.add(buffer.block)
        return buffer

    def _helper_step(self, op: Operator, source: Buffer, dtype: DType, origin: Origin) -> Buffer:
        """Add a step that makes a dense copy, and charge it to `origin`."""
        target = Buffer.new(source.shape, dtype)
        node = Node(op, [Value("", spec=source.spec)], [Value("", spec=target.spec)], origin, is_edited=True)
        step = Step(Group(node), [source], [target], is_helper=True)
        if self._kernels and _suits_a_kernel(node):
            from recaffe.operators.cpu.elementwise import copy

            site = Site(self, [source], [target.spec], [True], lambda order: target)
            copy(site, source, target)
            step.kernel, step.launches = f"{NUMBA} copy", site.launches
        self._steps.append(step)
        return target


def _suits_a_kernel(node: Node) -> bool:
    inputs, outputs = specs(node.inputs), specs(node.outputs)
    plain = all(
        spec.size and (spec.dtype == FLOAT32 or spec.dtype.kind in "iub") for spec in inputs + outputs
    )
    return plain and bool(inputs) and inputs[0].dtype == outputs[0].dtype == FLOAT32
