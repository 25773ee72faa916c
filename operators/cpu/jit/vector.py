"""Vectors and raw pointers for numba code.

`Simd` emits LLVM instructions, for code that is unrolled in Python as it is generated. The functions
below it offer the same instructions to ordinary numba functions.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from llvmlite import ir

from recaffe.operators.cpu.jit.declarations import DECLARED, Declaration, VectorType
from recaffe.operators.cpu.jit.target import FREE_MASKS, LANES, SIDE_BY_SIDE

BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()

# Two registers' worth. LLVM splits it, which unrolls a loop at no cost in source.
WIDE = 2 * LANES
# Enough for a long formula to keep the processor busy.
MANY = SIDE_BY_SIDE * LANES
# A table's offset for a position in the padding. It stays negative when a real offset is added.
OUTSIDE = -(1 << 40)


# Pointers, with no length and no bounds checks. The caller of a microkernel gives a Buffer or a Pointer.
Floats = Annotated[Any, "float32 *"]
Doubles = Annotated[Any, "float64 *"]
Ints = Annotated[Any, "int64 *"]
Int32s = Annotated[Any, "int32 *"]
# An int in a record, for which the caller may give an array with a value for each task.
TaskInt = Annotated[Any, "int64"]
Vector = Any  # supports + - * with vectors and numbers, and / unless it holds integers


class Simd:
    """Emits vector instructions. Its arguments and results are LLVM values."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.builder.module
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)

    def builtin(self, name: str, *vectors: Any) -> Any:
        """One of LLVM's own functions of floats."""
        return self.call(f"llvm.{name}.{_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    def variable(self, value: Any) -> Any:
        """A place to load from and store to, which LLVM turns into a register."""
        with self.builder.goto_entry_block():
            place = self.builder.alloca(value.type)
        self.builder.store(value, place)
        return place

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """Repeat the code emitted inside, as `for index in range(start, stop, step)`."""
        b, before = self.builder, self.builder.block
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.phi(I64)
        index.add_incoming(start, before)
        b.cbranch(b.icmp_signed("<", index, stop), body, after)
        b.position_at_end(body)
        yield index
        index.add_incoming(b.add(index, I64(step), flags=["nsw"]), b.block)
        b.branch(test)
        b.position_at_end(after)

    def at(self, pointer: Any, index: Any) -> Any:
        return self.builder.gep(pointer, [I64(index) if isinstance(index, int) else index])

    def read(self, pointer: Any, index: Any) -> Any:
        return self.builder.load(self.at(pointer, index))

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        if isinstance(value, float):
            return ir.Constant(ir.VectorType(FLOAT, lanes), [value] * lanes)
        single = self.builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def shuffle(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def joined(self, vectors: Sequence[Any]) -> Any:
        """One wide vector from a power of two of them. This and `registers` cost no instructions."""
        while len(vectors) > 1:
            vectors = [
                self.shuffle(a, b, range(2 * a.type.count)) for a, b in zip(vectors[::2], vectors[1::2])
            ]
        return vectors[0]

    def registers(self, vector: Any) -> list[Any]:
        return [
            self.shuffle(vector, vector, range(at, at + LANES)) for at in range(0, vector.type.count, LANES)
        ]

    def mask(self, count: Any, lanes: int) -> Any:
        """True in the first `count` lanes."""
        b = self.builder
        count = b.trunc(b.select(b.icmp_signed("<", count, I64(lanes)), count, I64(lanes)), I32)
        return b.icmp_signed("<", ir.VectorType(I32, lanes)(list(range(lanes))), self.splat(count, lanes))

    def load(self, pointer: Any, count: Any = None, lanes: int = LANES) -> Any:
        """Read a vector, or only its first `count` lanes and leave the rest 0."""
        kind = ir.VectorType(pointer.type.pointee, lanes)
        source = self.builder.bitcast(pointer, kind.as_pointer())
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self._whole_or_part(
            count,
            lanes,
            lambda: self.builder.load(source, align=_bits(kind) // 8),
            lambda mask: self.call(name, kind, source, I32(_bits(kind) // 8), mask, kind(None)),
        )

    def store(self, pointer: Any, vector: Any, count: Any = None) -> None:
        target = self.builder.bitcast(pointer, vector.type.as_pointer())
        name, align = f"llvm.masked.store.{_suffix(vector.type)}.p0", _bits(vector.type) // 8
        self._whole_or_part(
            count,
            vector.type.count,
            lambda: self.builder.store(vector, target, align=align),
            lambda mask: self.call(name, ir.VoidType(), vector, target, I32(align), mask),
        )

    def _whole_or_part(
        self, count: Any, lanes: int, whole: Callable[[], Any], part: Callable[[Any], Any]
    ) -> Any:
        if count is None or FREE_MASKS:
            return whole() if count is None else part(self.mask(count, lanes))
        b, results = self.builder, []
        with b.if_else(b.icmp_signed(">=", count, I64(lanes)), likely=True) as branches:
            emitters: list[Callable[[], Any]] = [whole, lambda: part(self.mask(count, lanes))]
            for branch, emit in zip(branches, emitters):
                with branch:
                    results.append((emit(), b.block))
        if isinstance(results[0][0].type, ir.VoidType):
            return None
        merged = b.phi(results[0][0].type)
        for value, block in results:
            merged.add_incoming(value, block)
        return merged

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.builtin("fmuladd", a, b, c)

    def at_least(self, vector: Any, floor: Any) -> Any:
        """max(vector, floor) in one instruction. A NaN in `vector` stays."""
        return self.builder.select(self.builder.fcmp_ordered("<", vector, floor), floor, vector)

    def at_most(self, vector: Any, ceiling: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", vector, ceiling), ceiling, vector)

    def clamped(self, vector: Any, clamp: Any) -> Any:
        """Between a floor and a ceiling. Where they cross, the ceiling wins."""
        floor, ceiling = (self.splat(bound, vector.type.count) for bound in clamp)
        return self.at_most(self.at_least(vector, floor), ceiling)

    def any_nan(self, vectors: Sequence[Any]) -> Any:
        """One comparison serves for two vectors."""
        b, half = self.builder, len(vectors) // 2
        found = functools.reduce(
            b.or_, (b.fcmp_unordered("uno", *pair) for pair in zip(vectors[: half + 1], vectors[half:]))
        )
        return self.any(found)

    def any(self, conditions: Any) -> Any:
        bits = self.builder.bitcast(conditions, ir.IntType(conditions.type.count))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def prefetch(self, pointer: Any, level: int = 1) -> None:
        """Start fetching a line into the cache of the given level."""
        address = self.builder.bitcast(pointer, ir.IntType(8).as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(4 - level), I32(1))

    def transposed(self, rows: list[Any]) -> list[Any]:
        """The columns of a square of vectors, by repeated interleaving."""
        count, half = len(rows), len(rows) // 2
        low = [lane // 2 + count * (lane % 2) for lane in range(count)]
        for _ in range(count.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:])
            rows = [
                self.shuffle(a, b, [lane + shift for lane in low]) for a, b in pairs for shift in (0, half)
            ]
        return rows


def _holds_integers(kind: Any) -> bool:
    return isinstance(kind.element, ir.IntType)


def _bits(kind: Any) -> int:
    """Of each lane."""
    return int(kind.element.width) if _holds_integers(kind) else 64 if kind.element == DOUBLE else 32


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{'i' if _holds_integers(kind) else 'f'}{_bits(kind)}"


def instruction(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(simd, *values)` callable from numba code.

    Integers reach it as int64, and records as NamedTuples of LLVM values. `result` is a type, or a
    function from the arguments' types to one.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def stub(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} works only in compiled code")

        stub.__doc__, stub.__wrapped__ = emit.__doc__, functools.partial(emit, None)  # type: ignore[attr-defined]
        typer = result if callable(result) else lambda *kinds: result
        DECLARED.append(Declaration(stub, typer, lambda builder, *values: emit(Simd(builder), *values)))
        return stub

    return decorate


def like_first(*kinds: Any) -> Any:
    return kinds[0]


def _like(simd: Simd, value: Any, vector: Any) -> Any:
    """A number or vector, as a vector of the same type as `vector`."""
    b, element = simd.builder, vector.type.element
    if isinstance(value.type, ir.VectorType):
        return value
    if _holds_integers(vector.type):
        value = b.trunc(value, element)
    elif value.type != element:
        convert = (
            b.sitofp if isinstance(value.type, ir.IntType) else b.fptrunc if element == FLOAT else b.fpext
        )
        value = convert(value, element)
    return simd.splat(value, vector.type.count)


def _arithmetic(function: Any, name: str) -> None:
    def emit(builder: Any, *values: Any) -> Any:
        vector = next(value for value in values if isinstance(value.type, ir.VectorType))
        operands = (_like(Simd(builder), value, vector) for value in values)
        if _holds_integers(vector.type):
            return getattr(builder, name)(*operands)
        return getattr(builder, f"f{name}")(*operands, flags=["contract"])

    def typer(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, VectorType)), None)

    DECLARED.append(Declaration(function, typer, emit, is_operator=True))


for _name, _opcode in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _arithmetic(getattr(operator, _name), _opcode)
    _arithmetic(getattr(operator, f"i{_name}"), _opcode)


def _sized(lanes: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @instruction(lambda pointer, *_: VectorType(pointer.element, lanes))
    def load(simd: Simd, pointer: Any, index: Any, count: Any = None) -> Any:
        """The vector at `pointer[index]`. With `count`, lanes from that one on are not read, and are 0."""
        return simd.load(simd.at(pointer, index), count, lanes)

    @instruction(VectorType("float32", lanes))
    def splat(simd: Simd, value: Any) -> Any:
        """A float32 vector with `value` in every lane."""
        return _like(simd, value, simd.splat(0.0, lanes))

    return load, splat


load, splat = _sized(LANES)
load_wide, splat_wide = _sized(WIDE)
load_many, splat_many = _sized(MANY)


@instruction("void")
def store(simd: Simd, pointer: Any, index: Any, vector: Any, count: Any = None) -> None:
    """Write a vector at `pointer[index]`. With `count`, only that many lanes at most."""
    simd.store(simd.at(pointer, index), vector, count)


@instruction("void")
def stream(simd: Simd, pointer: Any, index: Any, vector: Any) -> None:
    """Store to an aligned address past the cache, which saves reading the line first. End with `fence`."""
    b = simd.builder
    written = b.store(vector, b.bitcast(simd.at(pointer, index), vector.type.as_pointer()), align=4 * LANES)
    written.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))


@instruction("void")
def fence(simd: Simd) -> None:
    simd.builder.fence("seq_cst")


@instruction(like_first)
def advance(simd: Simd, pointer: Any, count: Any) -> Any:
    """The pointer, `count` elements further on."""
    return simd.at(pointer, count)


@instruction("void")
def prefetch(simd: Simd, pointer: Any, index: Any) -> None:
    simd.prefetch(simd.at(pointer, index), 2)


@instruction(like_first)
def at_least(simd: Simd, vector: Any, floor: Any) -> Any:
    return simd.at_least(vector, _like(simd, floor, vector))


@instruction(like_first)
def clamped(simd: Simd, vector: Any, clamp: Any) -> Any:
    return simd.clamped(vector, clamp)


def _extreme(comparison: str) -> Callable[..., Any]:
    @instruction(like_first)
    def pick(simd: Simd, a: Any, b: Any) -> Any:
        """As in NumPy, a NaN on either side wins."""
        plain = simd.builder.select(simd.builder.fcmp_ordered(comparison, b, a), b, a)
        return simd.builder.select(simd.builder.fcmp_unordered("uno", b, b), b, plain)

    return pick


maximum, minimum = _extreme(">"), _extreme("<")


def _function(name: str) -> Callable[..., Any]:
    return instruction(like_first)(lambda simd, x: simd.builtin(name, x))


sqrt, magnitude = _function("sqrt"), _function("fabs")


@instruction(like_first)
def where_positive(simd: Simd, test: Any, a: Any, b: Any) -> Any:
    """a in the lanes where `test` is above 0, and b in the others."""
    positive = simd.builder.fcmp_ordered(">", test, test.type(None))
    return simd.builder.select(positive, _like(simd, a, test), _like(simd, b, test))


@instruction(like_first)
def keep(simd: Simd, vector: Any, count: Any, fill: Any) -> Any:
    """The first `count` lanes, and `fill` in the rest."""
    return simd.builder.select(simd.mask(count, vector.type.count), vector, _like(simd, fill, vector))


@instruction(lambda vector: VectorType("float64", vector.lanes))
def widen(simd: Simd, vector: Any) -> Any:
    return simd.builder.fpext(vector, ir.VectorType(DOUBLE, vector.type.count))


@instruction(lambda vector: VectorType("float32", vector.lanes))
def narrow(simd: Simd, vector: Any) -> Any:
    return simd.builder.fptrunc(vector, ir.VectorType(FLOAT, vector.type.count))


@instruction(lambda vector, index: vector.element)
def lane(simd: Simd, vector: Any, index: Any) -> Any:
    return simd.builder.extract_element(vector, index)


def _across_lanes(merge: Callable[[Simd, Any, Any], Any]) -> Callable[..., Any]:
    @instruction(lambda vector: vector.element)
    def fold(simd: Simd, vector: Any) -> Any:
        """One number from all the lanes: their sum, or the largest."""
        while (half := vector.type.count // 2) >= 1:
            vector = merge(simd, *(simd.shuffle(vector, vector, range(at, at + half)) for at in (0, half)))
        return simd.builder.extract_element(vector, I32(0))

    return fold


# The sum of the lanes, and the largest of them, which may or may not heed a NaN.
total, largest = _across_lanes(lambda simd, a, b: simd.builder.fadd(a, b)), _across_lanes(Simd.at_least)


@instruction("void")
def transpose_square(simd: Simd, x: Any, x_pitch: Any, y: Any, y_pitch: Any, rows: Any, columns: Any) -> None:
    """y[j, i] = x[i, j] for up to LANES rows and columns."""
    b = simd.builder
    last = b.sub(rows, I64(1))
    sources = [b.select(b.icmp_signed("<", I64(i), rows), I64(i), last) for i in range(LANES)]
    square = simd.transposed([simd.load(simd.at(x, b.mul(i, x_pitch)), columns) for i in sources])
    for j, vector in enumerate(square):
        with b.if_then(b.icmp_signed("<", I64(j), columns), likely=True):
            simd.store(simd.at(y, b.mul(I64(j), y_pitch)), vector, rows)
