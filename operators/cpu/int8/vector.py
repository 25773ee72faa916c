"""Vector instructions for quantized tensors.

A microkernel takes their memory as `Raw` pointers, and gives those a type with `as_bytes` or `as_shorts`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir

from recaffe.operators.cpu.jit.declarations import PointerType, VectorType, inline
from recaffe.operators.cpu.jit.target import (
    BYTE_PRODUCTS,
    FREE_MASKS,
    IS_ARM,
    LANES,
    PAIR_PRODUCTS,
    SATURATING_PRODUCTS,
)
from recaffe.operators.cpu.jit.vector import FLOAT, I32, I64, WIDE, Int32s, Simd, instruction, like_first

Raw = Int32s
I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES = 4 * LANES  # in a register
# The sums that are turned into bytes at once.
STEP = min(WIDE, 16)


def cast(simd: Simd, pointer: Any, element: Any) -> Any:
    return simd.builder.bitcast(pointer, element.as_pointer())


@instruction(PointerType("uint8"))
def as_bytes(simd: Simd, pointer: Any) -> Any:
    return cast(simd, pointer, I8)


@instruction(PointerType("int16"))
def as_shorts(simd: Simd, pointer: Any) -> Any:
    return cast(simd, pointer, I16)


def cases(simd: Simd, value: Any, numbers: Iterable[int]) -> Iterator[int]:
    """Emit a jump by `value`. The caller emits the code for each number in turn."""
    b = simd.builder
    done = b.append_basic_block()
    choice = b.switch(value, done)
    for number in numbers:
        b.position_at_end(b.append_basic_block())
        choice.add_case(I64(number), b.block)
        yield number
        b.branch(done)
    b.position_at_end(done)


def of(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def spread(simd: Simd, number: Any, like: Any) -> Any:
    """An integer in every lane, which is no wider than it."""
    return simd.splat(simd.builder.trunc(number, like.type.element), like.type.count)


def extreme(simd: Simd, name: str, a: Any, b: Any) -> Any:
    """`name` is smax, smin or umax."""
    return simd.call(f"llvm.{name}.v{a.type.count}i{a.type.element.width}", a.type, a, b)


def joined(simd: Simd, vectors: list[Any]) -> Any:
    """A power of two of them, end to end."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [simd.shuffle(a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


@contextlib.contextmanager
def rolled_loop(simd: Simd, stop: Any, step: int = 1) -> Iterator[Any]:
    """A loop that is too short to gain by unrolling, which would only slow the compiler."""
    module = simd.builder.module
    with simd.loop(I64(0), stop, step) as index:
        yield index
        last = simd.builder.block
    node = module.add_metadata([module.add_metadata(["llvm.loop.unroll.disable"]), str(len(module.metadata))])
    node.operands = node, node.operands[0]  # LLVM wants it to name itself
    last.terminator.set_metadata("llvm.loop", node)


def get_bytes(simd: Simd, pointer: Any, readable: Any, lanes: int) -> Any:
    """It is quickest if a whole vector is `readable`, whether or not all of it is wanted."""
    b, values = simd.builder, simd.variable(ir.VectorType(I8, lanes)(None))
    with b.if_else(b.icmp_signed(">=", readable, I64(lanes)), likely=True) as branches:
        for branch, count in zip(branches, (None, readable)):
            with branch:
                b.store(simd.load(pointer, count, lanes), values)
    return b.load(values)


def put_bytes(simd: Simd, pointer: Any, values: Any, count: Any) -> None:
    """Store the first `count` lanes."""
    b = simd.builder
    with b.if_else(b.icmp_signed(">=", count, I64(values.type.count)), likely=True) as (whole, part):
        with whole:
            simd.store(pointer, values)
        with part:
            (Simd.store if FREE_MASKS else _put_by_halves)(simd, pointer, values, count)


def _put_by_halves(simd: Simd, pointer: Any, values: Any, count: Any) -> None:
    """For processors that cannot mask bytes."""
    b, lanes = simd.builder, values.type.count
    while lanes := lanes // 2:
        taken = b.and_(count, I64(lanes))
        is_taken = b.icmp_signed("!=", taken, I64(0))
        low, high = (simd.shuffle(values, values, range(at, at + lanes)) for at in (0, lanes))
        with b.if_then(is_taken):
            simd.store(pointer, low)
        pointer, values = simd.at(pointer, taken), b.select(is_taken, high, low)


def saturated(simd: Simd, integers: Any, least: Any) -> Any:
    """As bytes, from `least` to 255."""
    b, top = simd.builder, integers.type(255)
    if FREE_MASKS:  # where narrowing is quickest if it sees no sign
        within = extreme(simd, "smax", integers, spread(simd, least, integers))
        return b.trunc(extreme(simd, "umin", within, top), of(I8, within))
    within = extreme(simd, "smin", extreme(simd, "smax", integers, integers.type(0)), top)
    narrow = b.trunc(within, of(I8, within))
    return extreme(simd, "umax", narrow, spread(simd, least, narrow))


def _widening(name: str, element: Any, lanes: int) -> Callable[..., Any]:
    @instruction(VectorType(name, lanes))
    def load(simd: Simd, pointer: Any, index: Any, readable: Any) -> Any:
        values = get_bytes(simd, simd.at(cast(simd, pointer, I8), index), readable, lanes)
        return values if element == I8 else simd.builder.zext(values, of(element, values))

    return load


load_bytes = _widening("uint8", I8, BYTES)
load_as_shorts = _widening("int16", I16, WIDE)
load_as_ints = _widening("int32", I32, STEP)


@instruction("void")
def store_bytes(simd: Simd, pointer: Any, index: Any, values: Any, count: Any) -> None:
    put_bytes(simd, simd.at(cast(simd, pointer, I8), index), values, count)


def _splat(name: str, element: Any, lanes: int) -> Callable[..., Any]:
    return instruction(VectorType(name, lanes))(
        lambda simd, n: simd.splat(simd.builder.trunc(n, element), lanes)
    )


splat_bytes = _splat("uint8", I8, BYTES)
splat_shorts = _splat("int16", I16, WIDE)
splat_ints = _splat("int32", I32, STEP)


@inline
def even_step(total: int, most: int) -> int:
    """The step that cuts `total` into the fewest pieces, and those most nearly equal."""
    return (total - 1) // ((total - 1) // most + 1) + 1


@instruction(like_first)
def larger_bytes(simd: Simd, a: Any, b: Any) -> Any:
    return extreme(simd, "umax", a, b)


@instruction(like_first)
def shifted_right(simd: Simd, integers: Any, bits: Any) -> Any:
    return simd.builder.ashr(integers, spread(simd, bits, integers))


@instruction(like_first)
def advance_bytes(simd: Simd, pointer: Any, count: Any) -> Any:
    return simd.builder.bitcast(simd.at(cast(simd, pointer, I8), count), pointer.type)


@instruction(lambda integers: VectorType("float32", integers.lanes))
def as_floats(simd: Simd, integers: Any) -> Any:
    return simd.builder.sitofp(integers, of(FLOAT, integers))


def add_pair_products(simd: Simd, sums: Any, x: Any, w: Any) -> Any:
    """Each int32 lane of x and w holds two int16 values. Multiply those, and add both products."""
    b, whole = simd.builder, sums.type
    pairs = [b.bitcast(vector, ir.VectorType(I16, WIDE)) for vector in (x, w)]
    if PAIR_PRODUCTS:
        return b.add(sums, simd.call(PAIR_PRODUCTS, whole, *pairs))
    products = b.mul(*(b.sext(vector, of(I32, vector)) for vector in pairs))
    return b.add(sums, b.add(*(simd.shuffle(products, products, range(side, WIDE, 2)) for side in (0, 1))))


def add_byte_products(simd: Simd, sums: Any, x: Any, w: Any) -> Any:
    """The same for four bytes to a lane. Without `BYTE_PRODUCTS`, the sum of each two must fit in int16."""
    if IS_ARM or not BYTE_PRODUCTS:
        x, w = (simd.builder.bitcast(vector, ir.VectorType(I8, BYTES)) for vector in (x, w))
    if BYTE_PRODUCTS:
        return simd.call(BYTE_PRODUCTS, sums.type, sums, x, w)
    assert SATURATING_PRODUCTS
    pairs = simd.call(SATURATING_PRODUCTS, ir.VectorType(I16, WIDE), x, w)
    return add_pair_products(simd, sums, pairs, pairs.type(1))
