"""Lowering each group of nodes to a step, and choosing the buffers between steps."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators import Array, Operator, Spec
from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import Device
from recaffe.operators.backend.expression import Expression, NotElementwise, formulas, tensor
from recaffe.operators.backend.kernel import KernelDef, LoweringContext, Part
from recaffe.operators.math.casts import Cast
from recaffe.operators.spec import FLOAT32, INT64, MOST_AXES, DType
from recaffe.operators.symbolic import pinned
from recaffe.operators.tensor.shapes import Concat, Copy
from recaffe.proto.tensors import data_type
from recaffe.runtime.compile.fusion import Group, concat_pieces, fuse
from recaffe.runtime.compile.selection import Selector
from recaffe.runtime.compile.steps import Lowered, Mode, Step, Work
from recaffe.runtime.compile.weight_cache import Constants, WeightCache
from recaffe.runtime.graph.ir import Graph, Node, Origin, Value, specs
from recaffe.runtime.graph.placement import NUMBA


class Lowerer:
    """Lowers a graph whose shapes are known. Kernels see it as their `Compiler`."""

    def __init__(self, graph: Graph, selector: Selector, cache: WeightCache) -> None:
        self._graph, self._selector = graph, selector
        self._weights = Constants(cache, graph.assumed)
        self.threads = self._selector.threads
        constants = {x for node in graph.nodes for x in node.inputs if x.constant is not None}
        self.weight_bytes = sum(spec.nbytes for spec in specs(list(constants)))
        self._buffers: dict[Value, dict[Device | None, Buffer]] = {}  # a value may be on several devices
        self._homes: dict[Value, Buffer] = {}  # handed out before the value's step was made
        self._pieces: dict[Value, Node] = {}
        self._cut: dict[Node, dict[Value, Buffer]] = {}  # each Concat's output, by input
        self._on_boxes = _on_boxes(graph)
        self._steps: list[Step] = []
        self._leaders: dict[Value, Origin] = {}  # what the step that gives each value is charged to
        self._stored: dict[Value, tuple[int, Buffer]] = {}
        # Those of the step in hand.
        self._origin: Origin
        self._gpu: Device | None = None

    def lower(self, places: Sequence[Device | None], numbers: Mapping[Value, int]) -> Lowered:
        """`places` says where each input is."""
        graph = self._graph
        inputs = [self._first_buffer(value, gpu) for value, gpu in zip(graph.inputs, places)]
        self._add_nodes(graph)
        taken = {buffer.block for buffer in inputs}
        results = [self._result(value, taken) for value in graph.results]
        used = {block for step in self._steps for block in step.blocks()} | {b.block for b in results}
        self._weights.fill(used.difference(buffer.block for buffer in inputs))
        sides = (
            dict(zip(map(numbers.__getitem__, x), y))
            for x, y in ((graph.inputs, inputs), (graph.results, results))
        )
        stored = {numbers[value]: place for value, place in self._stored.items() if value in numbers}
        return Lowered(self._steps, next(sides), next(sides), stored, self.threads)

    def _add_nodes(self, graph: Graph) -> None:
        kernels = {node: found[0] for node in graph.nodes if (found := self._selector.candidates(node))}
        groups = fuse(graph, kernels, self._selector.fusible(kernels))
        self._pieces |= concat_pieces(groups, kernels)
        for group in groups:
            self._add(group)

    def before_loop(self, ctx: LoweringContext, x: Buffer) -> LoweringContext:
        return ctx

    def is_constant(self, buffer: Buffer) -> bool:
        return buffer.block in self._weights.constants

    def prepared(self, function: Callable[..., Array], weights: Buffer, *settings: Hashable) -> Buffer:
        return self._weights.prepared(function, weights, *settings)

    def table(self, function: Callable[..., Array], *settings: Hashable) -> Buffer:
        return self._weights.table(self._gpu, function, *settings)

    def converted(self, buffer: Buffer, dtype: DType) -> Buffer:
        return self._helper(Cast(to=data_type(dtype)), buffer, dtype).outputs[0]

    def _first_buffer(self, value: Value, gpu: Device | None) -> Buffer:
        """For a value that no step makes: an input, a constant, or one that follows from shapes."""
        (spec,) = specs([value])
        is_known = spec.data is not None and value.constant is None
        buffer = Buffer.holding(_table_of(spec)) if is_known else Buffer.new(spec.shape, spec.dtype)
        buffer.block.gpu = gpu
        if value.constant is not None:
            self._weights.constants[buffer.block] = value.constant
        self._buffers.setdefault(value, {})[gpu] = buffer
        return buffer

    def _buffer(self, value: Value, gpu: Device | None) -> Buffer:
        """A value on the given device, copied there if need be."""
        copies = self._buffers.get(value, {})
        if gpu not in copies:
            if not copies or value.constant is not None:
                return self._first_buffer(value, gpu)
            step = self._helper(Copy(), next(iter(copies.values())))
            step.mode, step.kernel, step.outputs[0].block.gpu = Mode.TRANSFER, "transfer", gpu
            copies[gpu] = step.outputs[0]
        return copies[gpu]

    def _home(self, value: Value, order: Sequence[int]) -> Buffer:
        """Where a kernel should write a value: in its piece of a Concat's output, if the layouts agree."""
        chain = [value]
        while chain[-1] in self._pieces and chain[-1] not in self._homes:
            chain.append(self._pieces[chain[-1]].outputs[0])
        for link in reversed(chain):
            (spec,) = specs([link])
            piece = self._piece(link) if link in self._pieces and link not in self._homes else None
            suits = piece is not None and piece.runs_along(order[-1])
            self._homes.setdefault(
                link, piece if piece and suits else Buffer.new(spec.shape, spec.dtype, order)
            )
        return self._homes[value]

    def _piece(self, value: Value) -> Buffer:
        concat = self._pieces[value]
        assert isinstance(concat.op, Concat)
        if concat not in self._cut:
            pieces = concat.op.pieces(self._homes[concat.outputs[0]], specs(concat.inputs))
            self._cut[concat] = dict(zip(reversed(concat.inputs), reversed(pieces)))
        return self._cut[concat][value]

    def _add(self, group: Group) -> None:
        self._origin, step = group.anchor.origin, None
        for kernel in self._selector.candidates(group.anchor)[: 1 if len(group.nodes) > 1 else None]:
            with self._origin.error_context():
                step = step or self._lower(group, kernel)
        if step is None and len(group.nodes) > 1:
            for node in group.nodes:
                self._add(Group(node))
            return
        step = step or self._without_kernel(group)
        self._buffers |= {value: {step.gpu: buffer} for value, buffer in zip(group.outputs, step.outputs)}
        for value, buffer in zip(group.outputs, step.outputs):
            if value.is_needed and specs([value])[0].data is None:
                self._stored[value] = len(self._steps), buffer
        self._leaders |= dict.fromkeys(group.outputs, step.work.origin)
        self._steps.append(step)

    def _without_kernel(self, group: Group) -> Step:
        pinned(list(vars(group.anchor.op).values()))  # a pass may have put sizes in its arguments
        outputs, gpu = [Buffer.new(spec.shape, spec.dtype) for spec in specs(group.outputs)], self._origin.gpu
        if gpu and group.anchor.is_pure and not any(y.size or y.dtype.hasobject for y in outputs):
            return placed(Step(Work.of(group), [], outputs, Mode.GPU, "CUDA nothing to do", gpu=gpu))
        return Step(Work.of(group), [self._buffer(value, None) for value in group.inputs], outputs)

    def _lower(self, group: Group, kernel: KernelDef) -> Step | None:
        anchor, self._gpu = group.anchor, None if kernel.engine.name == NUMBA else self._origin.gpu
        inputs = [self._buffer(value, self._gpu) for value in group.inputs]
        try:
            ctx = self._context(group, dict(zip(group.inputs, inputs)), [])
            buffers = kernel.lower(anchor.op, ctx)
        except NotElementwise:  # a fused operator views a tensor in a way that its layout does not allow
            return None
        if buffers is None:
            return None
        label = f"{kernel.engine.name} {ctx.label or ('kernel' if ctx.launches else 'view')}"
        outputs, mode = list(buffers[: len(group.outputs)]), self._mode
        return placed(
            Step(Work.of(group), inputs, outputs, mode, label, ctx.launches, ctx.scratch_bytes, self._gpu)
        )

    def _context(self, group: Group, given: dict[Value, Buffer], launches: list[Any]) -> LoweringContext:
        anchor, producer = group.anchor, group.producer

        fused, inputs = _expressions(group.prologue, given, {}), dict(given)
        operands = [group.source, *anchor.inputs[1:]] if anchor.inputs else []
        for value, spec in zip(operands, specs(operands)):
            if value not in inputs:  # it is left to this kernel to work out
                inputs[value] = Buffer.new(
                    spec.shape, spec.dtype, fused[value].order if value in fused else None
                )

        def epilogue(y: Expression) -> Expression:
            return _expressions(group.epilogue, given, {anchor.outputs[0]: y})[group.outputs[0]]

        def part(node: Node, through: Value) -> Part:
            return Part(node.op, [given[value] for value in node.inputs if value is not through])

        return LoweringContext(
            compiler=self,
            inputs=[inputs[value] for value in operands],
            outputs=[*specs(group.outputs), *anchor.inferred[len(anchor.outputs) :]],
            wanted=[value.is_needed and specs([value])[0].data is None for value in group.outputs],
            output=partial(self._home, group.outputs[0]),
            before=[part(node, node.inputs[0]) for node in group.before],
            after=[part(node, last.outputs[0]) for last, node in zip([anchor, *group.after], group.after)],
            prologues={inputs[x].block: fused[x] for x in operands if x in fused and x not in given},
            setting=lambda index: self._with_values(anchor.inputs[index]),
            epilogue=epilogue if group.epilogue else None,
            gives_result=any(value.is_result for value in group.outputs),
            fused_producer=(producer.anchor.op, self._context(producer, given, launches))
            if producer
            else None,
            rng=anchor.origin.rng,
            on_boxes=anchor.outputs[0] in self._on_boxes,
            launches=launches,
        )

    def _with_values(self, value: Value) -> Spec:
        (spec,) = specs([value])
        is_small = spec.data is None and value.constant is not None and spec.size <= 2 * MOST_AXES
        return Spec.of(self._graph.read(value.constant)) if is_small and value.constant else spec

    def _result(self, value: Value, taken: set[Block]) -> Buffer:
        """A result lives on its operator's device.

        It outlives the run, so on the CPU it needs its own block.
        """
        assert value.producer is not None
        self._origin = self._leaders.get(value, value.producer.origin)
        buffer = self._buffer(value, None if specs([value])[0].dtype.hasobject else self._origin.gpu)
        block, whole = buffer.block, buffer.is_dense and buffer.spec.nbytes == buffer.block.nbytes
        is_fixed = self.is_constant(buffer) or block.array is not None or block.table is not None
        if not whole or (not block.gpu and (block in taken or is_fixed)):
            buffer = self._dense_copy(buffer)
        taken.add(buffer.block)
        return buffer

    def _dense_copy(self, source: Buffer) -> Buffer:
        step, self._gpu = self._helper(Copy(), source), source.block.gpu
        (target,), engine = step.outputs, self._selector.engine(self._gpu)
        if engine and engine.copy and (self._gpu or (source.size and source.dtype == FLOAT32)):
            ctx = LoweringContext(self, [source], [target.spec], [True], lambda order: target)
            engine.copy(ctx, source, target)
            step.mode, step.kernel, step.launches = self._mode, f"{engine.name} copy", ctx.launches
            step.gpu = target.block.gpu = self._gpu
        return target

    @property
    def _mode(self) -> Mode:
        return Mode.GPU if self._gpu else Mode.COMPILED

    def _helper(self, op: Operator, source: Buffer, dtype: DType | None = None) -> Step:
        """Add a step that makes a dense copy, and charge it to the operator in hand."""
        target = Buffer.new(source.shape, source.dtype if dtype is None else dtype)
        node = Node(
            op, [Value("", spec=source.spec)], [Value("", spec=target.spec)], self._origin, is_helper=True
        )
        self._steps.append(Step(Work.of(Group(node)), [source], [target]))
        return self._steps[-1]


def _expressions(
    chain: Sequence[Node], given: Mapping[Value, Buffer], known: dict[Value, Expression]
) -> dict[Value, Expression]:
    """`known`, with the values that element-wise nodes read and write."""
    for node in chain:
        known |= {x: tensor(given[x]) for x in node.inputs if x not in known}
        (known[node.outputs[0]],) = formulas(node.op, [known[x] for x in node.inputs], specs(node.outputs))
    return known


def _table_of(spec: Spec) -> Array:
    """The values that a spec carries. Where those are symbols, so is the array."""
    if not spec.is_symbolic:
        return spec.array()
    table: Any = sum(size * (np.arange(spec.size) == k).astype(INT64) for k, size in enumerate(spec.values()))
    return table.reshape(spec.shape).astype(spec.dtype)  # type: ignore[no-any-return]


def _on_boxes(graph: Graph) -> set[Value]:
    """The values that follow from pooling regions."""
    values: set[Value] = set()
    for node in graph.nodes:
        if node.op.rows_are_boxes or not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def placed(step: Step) -> Step:
    """Everything that a GPU's kernel touches is on that GPU."""
    for block in step.blocks() if step.gpu else ():
        block.gpu = step.gpu
    return step
