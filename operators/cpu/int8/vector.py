"""Vector instructions for quantized tensors.

A microkernel takes their memory as `Bytes`, which only `load_bytes` and `store_bytes` may index.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.cpu.jit.declarations import VectorType, inline
from recaffe.operators.cpu.jit.target import PAIR_PRODUCTS
from recaffe.operators.cpu.jit.vector import (
    DOUBLE,
    FLOAT,
    I32,
    WIDE,
    Doubles,
    Int32s,
    Simd,
    Vector,
    instruction,
    like_first,
    where_positive,
)
from recaffe.operators.quantized import Rescale

Bytes = Int32s
_I8, _I16 = ir.IntType(8), ir.IntType(16)


def _at(simd: Simd, pointer: Any, element: Any, index: Any) -> Any:
    return simd.at(simd.builder.bitcast(pointer, element.as_pointer()), index)


def _of(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


@instruction(VectorType("int32", WIDE))
def load_bytes(simd: Simd, pointer: Any, index: Any, count: Any) -> Any:
    """Up to WIDE unsigned bytes, as int32."""
    values = simd.load(_at(simd, pointer, _I8, index), count, WIDE)
    return simd.builder.zext(values, _of(I32, values))


@instruction("void")
def store_bytes(simd: Simd, pointer: Any, index: Any, floats: Any, least: Any, count: Any) -> None:
    """Round down, keeping between `least` and 255. NaN gives `least`."""
    b, low, high = simd.builder, simd.splat(least, floats.type.count), floats.type(255.0)
    floats = b.select(b.fcmp_ordered(">", floats, low), floats, low)
    floats = b.select(b.fcmp_ordered("<", floats, high), floats, high)
    whole = b.fptosi(floats, _of(I32, floats))
    simd.store(_at(simd, pointer, _I8, index), b.trunc(whole, _of(_I8, whole)), count)


@instruction("void")
def store_shorts(simd: Simd, pointer: Any, index: Any, integers: Any) -> None:
    """A whole vector, as int16, which is also the unit of `index`."""
    simd.store(_at(simd, pointer, _I16, index), simd.builder.trunc(integers, _of(_I16, integers)))


@instruction(lambda integers: VectorType("float32", integers.lanes))
def as_floats(simd: Simd, integers: Any) -> Any:
    return simd.builder.sitofp(integers, _of(FLOAT, integers))


@instruction(lambda integers: VectorType("float64", integers.lanes))
def _as_doubles(simd: Simd, integers: Any) -> Any:
    return simd.builder.sitofp(integers, _of(DOUBLE, integers))


@instruction(like_first)
def integer_max(simd: Simd, a: Any, b: Any) -> Any:
    return simd.builder.select(simd.builder.icmp_signed(">", a, b), a, b)


@instruction(VectorType("int32", WIDE))
def zeros(simd: Simd) -> Any:
    return ir.VectorType(I32, WIDE)(None)


def pair_products(simd: Simd, a: Any, b: Any) -> Any:
    """Each int32 lane of a and b holds two int16 values. Multiply those, and add the two products."""
    builder, whole = simd.builder, a.type
    pairs = [builder.bitcast(vector, ir.VectorType(_I16, 2 * whole.count)) for vector in (a, b)]
    if PAIR_PRODUCTS:
        return simd.call(PAIR_PRODUCTS, whole, *pairs)
    sides = (range(side, 2 * whole.count, 2) for side in (0, 1))
    return builder.add(
        *(builder.mul(*(builder.sext(simd.shuffle(v, v, lanes), whole) for v in pairs)) for lanes in sides)
    )


@inline
def overlap_tail(start: int, count: int, lanes: int) -> int:
    """Move a row's last vector back to overlap the one before, as few processors can mask bytes."""
    return max(0, min(start, count - lanes))


def rescale_table(rescale: Rescale) -> Buffer:
    return Buffer.holding(np.array(rescale, np.float64))


@inline
def read_rescale(table: Doubles) -> tuple[float, float, float, float]:
    """Into registers, as any store of bytes would otherwise make the table be read again."""
    return table[0], table[1], table[2], table[3]


@inline
def store_rescaled(y: Bytes, index: int, sums: Vector, rescale: Any, count: int) -> None:
    """`Rescale.apply`."""
    (factor, offset, negative_offset, least), exact = rescale, _as_doubles(sums)
    store_bytes(y, index, exact * factor + where_positive(exact, offset, negative_offset), least, count)
