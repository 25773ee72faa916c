"""Loops in compiled code.

A body's launches refer to *windows*: blocks with no memory of their own. A launch before the body, and one
after it, point each window at this step's row of a sequence, and the second jumps back while steps are left.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.backend.loop import Window
from recaffe.operators.base import Operator
from recaffe.operators.cpu.elementwise import copy
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import I64, Floats, Int32s, Ints, Simd, instruction
from recaffe.operators.cpu.launch import NUMBA, AddressOf, launch
from recaffe.operators.sequence.stepping import (
    CheckedLengths,
    EndToEnd,
    InitialState,
    Timesteps,
    Trips,
    Windows,
)
from recaffe.operators.spec import FLOAT32, INT32, INT64, Array, DType
from recaffe.operators.symbolic import arange

_BYTES = ir.IntType(8).as_pointer()
_STEP, _GOES_ON = range(2)  # the words of a loop's counter


@instruction("int64")
def _address(simd: Simd, pointer: Any) -> Any:
    return simd.builder.ptrtoint(pointer, I64)


@instruction("int64")
def _first_byte(simd: Simd, pointer: Any) -> Any:
    return simd.builder.zext(simd.builder.load(simd.builder.bitcast(pointer, _BYTES)), I64)


@Microkernel
def _start(counter: Ints) -> None:
    counter[_STEP] = 0


@Microkernel
def _count(counter: Ints, steps: int, condition: Floats, has_condition: bool) -> None:
    goes_on = _first_byte(condition) != 0 if has_condition else counter[_STEP] + 1 < steps
    counter[_GOES_ON] = goes_on
    counter[_STEP] += goes_on


@Microkernel
def _move(address: Ints, counter: Ints, rows: Floats, pitch: int, mask: int, lag: int, first: Floats) -> None:
    row = counter[_STEP] - lag
    address[0] = _address(first) if row < 0 else _address(rows) + (row & mask) * pitch


@Microkernel
def _jump(counter: Ints, distance: int) -> int:
    return -distance if counter[_GOES_ON] else 0


def _moved(window: Window, counter: Buffer) -> Invocation:
    view, rows, is_ring, first = window
    pitch = rows.strides[0] * rows.dtype.itemsize
    return _move(AddressOf(view), counter, rows, pitch, 1 if is_ring else -1, int(bool(first)), first or rows)


def begin(ctx: LoweringContext, windows: Sequence[Window]) -> Buffer:
    """Add the launch that comes just before a body, and give the loop's counter."""
    counter = Buffer.new((2,), INT64)
    launch(ctx, _start(counter), *(_moved(window, counter) for window in windows))
    return counter


def repeat(
    ctx: LoweringContext, counter: Buffer, windows: Sequence[Window], until: Buffer | int, distance: int
) -> None:
    """Add the launch that ends a step, `distance` after `begin`'s. `until` is a condition or a count."""
    ending = (0, until, True) if isinstance(until, Buffer) else (until, counter, False)
    moves = (_moved(window, counter) for window in windows)
    launch(ctx, _count(counter, *ending), *moves, _jump(counter, distance))


class WholeNumbers(NamedTuple):
    data: Int32s
    is_wide: bool  # they are int64

    @classmethod
    def of(cls, buffer: Buffer) -> "WholeNumbers | None":
        return (
            cls(buffer, buffer.dtype == INT64) if buffer.dtype in (INT32, INT64) and buffer.is_dense else None
        )


@inline
def number_at(numbers: WholeNumbers, index: int) -> Any:
    if numbers.is_wide:
        return (numbers.data[2 * index] & 0xFFFFFFFF) + numbers.data[2 * index + 1] * (1 << 32)
    return numbers.data[index] + 0


def _numbered(count: int, dtype: DType) -> Array:
    return arange(count).astype(dtype)  # type: ignore[no-any-return]


@NUMBA.kernel(Timesteps, Trips, any_type=True)
def timesteps(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    (spec,) = ctx.outputs
    return [ctx.compiler.table(_numbered, spec.shape[0], spec.dtype).reshaped(*spec.shape)]


@NUMBA.kernel(InitialState, any_type=True)
def initial_state(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    state, shape = ctx.inputs[0], ctx.outputs[0].shape
    if state.ndim > 1:
        return [state.reshaped(*shape)]
    return [copy(ctx, state.broadcast_to(shape), Buffer.new(shape, state.dtype))]


@NUMBA.kernel(Windows, any_type=True)
def windows(op: Windows, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x = ctx.inputs[0]
    if x.dtype != FLOAT32 and (op.size > 1 or op.offset):  # other kernels take indices to be dense
        return None
    return [x.view(ctx.outputs[0].shape, (x.strides[0], *x.strides), op.offset * x.strides[0])]


@NUMBA.kernel(EndToEnd, any_type=True)
def end_to_end(op: Operator, ctx: LoweringContext) -> Sequence[Buffer] | None:
    y = ctx.inputs[0].reshape(ctx.outputs[0].shape)
    return [y] if y else None


@Microkernel
def _check_lengths(count: int, lengths: WholeNumbers, steps: int) -> bool:
    wrong = 0
    for index in range(count):
        wrong += not 0 <= number_at(lengths, index) <= steps
    return wrong > 0


@NUMBA.kernel(CheckedLengths, any_type=True)
def checked_lengths(op: Operator, ctx: LoweringContext) -> Sequence[Buffer] | None:
    lengths, steps = ctx.inputs
    if (numbers := WholeNumbers.of(lengths)) is None:
        return None
    launch(ctx, _check_lengths(lengths.size, numbers, steps.shape[0]))
    return [lengths]
