"""Lowering a Scan: its body's steps go among the others, between one that starts it and one that repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.backend.loop import Window
from recaffe.operators.tensor.shapes import Copy
from recaffe.runtime.compile.fusion import Group
from recaffe.runtime.compile.lowering import Lowerer, placed
from recaffe.runtime.compile.steps import Mode, Step, Work
from recaffe.runtime.graph.ir import Node, Value, specs
from recaffe.runtime.graph.passes import prepare_for_kernels
from recaffe.runtime.graph.passes.loops import fuse_lstm_step
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.scan import Role, Scan


@dataclass
class _Loop:
    """One that is being lowered."""

    before: LoweringContext  # what is done once, before its first step
    shared: set[Block]
    stacked: list[Value]
    windows: list[Window] = field(default_factory=list)
    rows: dict[Value, Buffer] = field(
        default_factory=dict
    )  # where values are kept, in the order of the steps
    views: dict[Value, Buffer] = field(default_factory=dict)  # their rows in the step in hand


class LoopLowerer(Lowerer):
    _loop: _Loop | None = None

    def before_loop(self, ctx: LoweringContext, x: Buffer) -> LoweringContext:
        return self._loop.before if self._loop and x.block in self._loop.shared else ctx

    def _add(self, group: Group) -> None:
        node = group.anchor
        if isinstance(node.op, Scan) and self._can_compile(node, node.op):
            outer = self._loop
            self._add_loop(node, node.op)
            self._loop = outer
        else:
            super()._add(group)

    def _can_compile(self, node: Node, scan: Scan) -> bool:
        """Compiled code tests the condition after each step, and only moves numbers about."""
        ends = specs([*node.inputs, *node.outputs, *scan.following])
        is_plain = all(spec.size > 0 and spec.dtype.kind in "fiub" for spec in ends)
        is_entered = scan.is_entered or not scan.condition
        return bool(
            self._selector.engine(node.origin.gpu)
            and node.origin.engine != REFERENCE
            and is_plain
            and is_entered
        )

    def _add_loop(self, node: Node, scan: Scan) -> None:
        self._origin, self._gpu = node.origin, (gpu := node.origin.gpu)
        given = dict(zip(scan.body.inputs, (self._buffer(value, gpu) for value in node.inputs)))
        shared = {given[value].block for value in scan.inputs_of(Role.SHARED)}
        stacked = [value for role, value in scan.writes if role is Role.STACK]
        loop = self._loop = _Loop(self._bare_context(), shared, stacked)
        self._enter(loop, node, scan, given)
        start = len(self._steps)
        self._steps.append(self._control_step(node, loop.before))
        scan.body.set_results([*scan.following.values(), *(value for _, value in scan.writes)])
        prepare_for_kernels(scan.body)
        scan.body.sweep(fuse_lstm_step)
        self._add_nodes(scan.body)
        self._origin, self._gpu, ending = node.origin, gpu, self._bare_context()
        self._keep(loop, ending, self._steps[start + 1 :], {buffer.block for buffer in given.values()})
        steps = 1 if scan.condition else given[scan.body.inputs[0]].shape[0]
        until = loop.views[scan.following[scan.condition]] if scan.condition else steps
        self._repeat(loop, ending, until, self._steps[start + 1 :])
        self._steps[start].scratch_bytes = loop.before.scratch_bytes
        outputs = [self._output(loop, ending, scan, role, value) for role, value in scan.writes]
        last = replace(self._control_step(node, ending), outputs=outputs, trips=steps)
        self._steps.append(placed(replace(last, repeats=len(self._steps) - start)))
        placed(self._steps[start])
        for value, buffer in zip(node.outputs, outputs):
            self._buffers[value], self._stored[value] = {gpu: buffer}, (len(self._steps) - 1, buffer)

    def _repeat(self, loop: _Loop, ending: LoweringContext, until: Any, body: Sequence[Step]) -> None:
        """Add what points the windows at the first step's rows, and what moves them on and jumps back."""
        if self._gpu:
            from recaffe.operators.cuda.launch import Loop

            for ctx in (loop.before, ending):
                ctx.launches.append(Loop(tuple(loop.windows), until))
        else:
            from recaffe.operators.cpu.scan import begin, repeat  # LLVM takes a while to import

            counter = begin(loop.before, loop.windows)
            launches = sum(len(step.launches) for step in body if step.mode == Mode.COMPILED)
            repeat(ending, counter, loop.windows, until, 1 + launches + len(ending.launches))

    def _enter(self, loop: _Loop, node: Node, scan: Scan, given: dict[Value, Buffer]) -> None:
        """Give the body its inputs, and make room for what it hands on."""
        steps = None if scan.condition else given[scan.body.inputs[0]].shape[0]
        stacked = loop.stacked
        for value in dict.fromkeys([*stacked, *scan.following.values()]):
            (spec,) = specs([value])
            rows = Buffer.new((steps if value in stacked else 2, *spec.shape), spec.dtype)  # type: ignore[arg-type]
            loop.rows[value] = _in_order(rows, scan.reverse and value in stacked)
        for (inner, buffer), outer, role in zip(given.items(), node.inputs, scan.reads):
            if role is Role.SHARED:
                inner.constant = outer.constant
            elif role is Role.SLICE:
                loop.windows.append(Window(_window(buffer), _in_order(buffer, scan.reverse)))
            else:
                after, first = scan.following[inner], buffer
                first = (
                    first
                    if first.is_dense
                    else self._copy(loop.before, first, Buffer.new(first.shape, first.dtype))
                )
                view = _window(loop.rows[after], first.block)
                loop.windows.append(Window(view, loop.rows[after], after not in stacked, first))
            self._buffers[inner] = {self._gpu: buffer if role is Role.SHARED else loop.windows[-1].view}

    def _keep(self, loop: _Loop, ctx: LoweringContext, body: Sequence[Step], outer: set[Block]) -> None:
        """Have each value that outlives its step written straight to its row, or else copied there."""
        made = {y.block for step in body if step.mode == self._mode and step.launches for y in step.outputs}
        made -= {*outer, *(y.block for step in body if step.mode != self._mode for y in step.outputs)}
        for value, rows in loop.rows.items():
            buffer = self._buffer(value, self._gpu)
            block = buffer.block
            is_whole = (
                block in made and not block.windows and buffer.is_dense and buffer.spec.nbytes == block.nbytes
            )
            if is_whole and block.array is None and block.table is None and not self.is_constant(buffer):
                block.nbytes, block.windows, view = 0, (rows.block,), buffer
            else:
                view = self._copy(ctx, buffer, _window(rows))
            loop.views[value] = view
            loop.windows.append(Window(view, rows, value not in loop.stacked))

    def _output(self, loop: _Loop, ctx: LoweringContext, scan: Scan, role: Role, value: Value) -> Buffer:
        if role is Role.STACK:
            return _in_order(loop.rows[value], scan.reverse)
        last = loop.views.get(scan.following.get(value, value)) or self._buffer(value, self._gpu)
        return self._copy(ctx, last, Buffer.new(last.shape, last.dtype))

    def _copy(self, ctx: LoweringContext, x: Buffer, y: Buffer) -> Buffer:
        engine = self._selector.engine(self._gpu)
        assert engine and engine.copy
        engine.copy(ctx, x, y)
        return y

    def _bare_context(self) -> LoweringContext:
        no_output: Any = None
        return LoweringContext(self, [], [], [], no_output)

    def _control_step(self, node: Node, ctx: LoweringContext) -> Step:
        work, label = (
            Work.of(Group(replace(node, op=_Looping(), bodies={}))),
            "CUDA loop" if self._gpu else "NUMBA loop",
        )
        return Step(work, [], [], self._mode, label, ctx.launches, ctx.scratch_bytes, self._gpu)


class _Looping(Copy):
    """Stands for a Scan in the steps around its body, which do none of its arithmetic."""

    type_name = "Scan"


def _window(rows: Buffer, *others: Block) -> Buffer:
    """A row of `rows`, or something laid out like one in any of the other blocks."""
    return Buffer(
        Block(0, rows.dtype, windows=(rows.block, *others)), rows.shape[1:], rows.strides[1:], 0, rows.dtype
    )


def _in_order(rows: Buffer, reverse: bool) -> Buffer:
    if not reverse:
        return rows
    return rows.view(rows.shape, (-rows.strides[0], *rows.strides[1:]), (rows.shape[0] - 1) * rows.strides[0])
