"""Loops that are generated from expressions. They go straight to LLVM, which takes milliseconds."""

import enum
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir

from recaffe.operators.backend.code_cache import cached_code
from recaffe.operators.backend.expression import TRANSCENDENTAL
from recaffe.operators.cpu.jit import target
from recaffe.operators.cpu.jit.compiler import Routine, kernel_folder
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import BIT, FLOAT, I32, I64, OUTSIDE, Floats, Ints, Simd
from recaffe.operators.cpu.jit.vector_math import VectorMath
from recaffe.operators.spec import BOOL, FLOAT32, DType

_MOST_FILES = 2048  # of a few kilobytes each
_COMPARISONS = dict(equal="==", not_equal="!=", less="<", less_equal="<=", greater=">", greater_equal=">=")
_OF_FLOATS = dict(add="fadd", subtract="fsub", multiply="fmul", divide="fdiv", negative="fneg")
_OF_INTEGERS = dict(add="add", subtract="sub", multiply="mul", negative="neg", invert="not_")
_OF_INTEGERS |= dict(bitwise_and="and_", bitwise_or="or_", bitwise_xor="xor")


class Access(enum.Enum):
    """How a tensor varies along a row."""

    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    PER_ROW = enum.auto()
    UNIFORM = enum.auto()  # it is the same in every row too


class Instruction(NamedTuple):
    name: str  # a primitive, or "tensor" or "number" for the next of those
    dtype: DType
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @property
    def is_heavy(self) -> bool:
        return any(each.name in TRANSCENDENTAL for each in self.instructions)

    def types(self, name: str) -> list[DType]:
        return [each.dtype for each in self.instructions if each.name == name]


class GeneratedLoop(Routine):
    """Takes a count of rows and their width; then for each result and each tensor its data, its rows'
    offsets and its step; then the numbers; and last, if it `skips`, a spare row for those that are OUTSIDE.
    """

    def __init__(self, formula: Formula, accesses: tuple[Access, ...], skips: bool) -> None:
        self._key = formula, accesses, skips
        self.name = f"loop_{hashlib.sha256(repr(self._key).encode()).hexdigest()[:24]}"
        numbers = [float if dtype == FLOAT32 else int for dtype in formula.types("number")]
        buffers = len(formula.results) + len(accesses)
        self.word_kinds = [int, int, *[Floats, Ints, int] * buffers, *numbers, *[Floats] * skips]

    def _object_code(self) -> bytes:
        return cached_code(kernel_folder() / "loops" / f"{self.name}.o", self._compiled, _MOST_FILES)

    def module(self) -> Any:
        builder, words = self._begin_entry()
        _Emitter(Simd(builder), *self._key, words).emit()
        builder.ret(I64(0))
        builder.module.triple = target.TRIPLE
        return llvm.parse_assembly(str(builder.module))


generated_loop = functools.cache(GeneratedLoop)


def _stored_type(dtype: DType) -> Any:
    return FLOAT if dtype == FLOAT32 else ir.IntType(8 * dtype.itemsize)


class _Emitter:
    def __init__(
        self, simd: Simd, formula: Formula, accesses: Sequence[Access], skips: bool, words: list[Any]
    ) -> None:
        self.simd, self.b, self.formula = simd, simd.builder, formula
        self.rows, self.width, *rest = words
        self.accesses = [Access.CONTIGUOUS] * len(formula.results) + list(accesses)
        types = [formula.instructions[k].dtype for k in formula.results] + formula.types("tensor")
        self.data = [self.b.bitcast(x, _stored_type(t).as_pointer()) for x, t in zip(rest[::3], types)]
        self.offsets, self.steps, self.numbers = rest[1::3], rest[2::3], rest[3 * len(types) :]
        self.spare = rest[-1] if skips else None
        self.uniforms = {k: self.b.load(x) for k, x in enumerate(self.data) if self._is(k, Access.UNIFORM)}

    def _is(self, index: int, access: Access) -> bool:
        return self.accesses[index] is access

    def emit(self) -> None:
        """A long formula is a chain of waits, so several vectors go through it side by side: neighbours
        in a row, or at the rows' ends one from each row.
        """
        b, loop = self.b, self.simd.loop
        together = target.SIDE_BY_SIDE if self.formula.is_heavy else 1
        unrolled = max(together, 2)
        whole = b.and_(self.width, I64(-unrolled * LANES))
        with loop(I64(0), self.rows, together) as first:
            with loop(first, self._least(b.add(first, I64(together)), self.rows)) as row:
                starts = self._starts(row)
                with loop(I64(0), whole, unrolled * LANES) as i:
                    self._body([(starts, b.add(i, I64(k * LANES))) for k in range(unrolled)], None)
            # Past the end, the last row is done again. That is harmless, as all loads come before any store.
            last = b.sub(self.rows, I64(1))
            group = [self._starts(self._least(b.add(first, I64(k)), last)) for k in range(together)]
            with loop(whole, self.width, LANES) as i:
                self._body([(starts, i) for starts in group], b.sub(self.width, i))

    def _least(self, a: Any, b: Any) -> Any:
        return self.b.select(self.b.icmp_signed("<", a, b), a, b)

    def _starts(self, row: Any) -> list[Any]:
        """For each buffer, where the row starts, or its value if it has only one."""
        b, starts = self.b, []
        for k, data in enumerate(self.data):
            if k in self.uniforms:
                starts.append(self.uniforms[k])
                continue
            offset = self.simd.read(self.offsets[k], row)
            start = self.simd.at(data, offset)
            if self.spare:
                stand_in = data if self._is(k, Access.STRIDED) else b.bitcast(self.spare, data.type)
                start = b.select(b.icmp_signed("<", offset, I64(OUTSIDE // 2)), stand_in, start)
            starts.append(b.load(start) if self._is(k, Access.PER_ROW) else start)
        return starts

    def _load(self, k: int, start: Any, i: Any, count: Any) -> Any:
        b, simd = self.b, self.simd
        if not self._is(k, Access.STRIDED):
            return (
                simd.load(simd.at(start, i), count) if self._is(k, Access.CONTIGUOUS) else simd.splat(start)
            )
        vector, last = ir.VectorType(start.type.pointee, LANES)(None), b.sub(self.width, I64(1))
        for lane in range(LANES):
            index = b.mul(self._least(b.add(i, I64(lane)), last), self.steps[k])
            vector = b.insert_element(vector, simd.read(start, index), I32(lane))
        return vector

    def _body(self, places: Sequence[tuple[list[Any], Any]], count: Any) -> None:
        b, simd, lanes, (instructions, results) = self.b, self.simd, len(places) * LANES, self.formula
        tensors, numbers = iter(range(len(results), len(self.data))), iter(self.numbers)
        values: list[Any] = []
        for name, dtype, operands in instructions:
            if name == "tensor":
                k = next(tensors)
                value = simd.joined([self._load(k, starts[k], i, count) for starts, i in places])
            elif name == "number":
                word = next(numbers)
                value = simd.splat(word if dtype == FLOAT32 else b.trunc(word, _stored_type(dtype)), lanes)
            else:
                given = [(values[k], instructions[k]) for k in operands]
                value = _Primitives(simd, lanes).emit(name, dtype, given)
            is_byte = dtype == BOOL and value.type.element != BIT
            values.append(b.icmp_unsigned("!=", value, value.type(None)) if is_byte else value)
        for k, value in enumerate(values[result] for result in results):
            value = b.zext(value, ir.VectorType(ir.IntType(8), lanes)) if value.type.element == BIT else value
            for (starts, i), part in zip(places, simd.registers(value)):
                simd.store(simd.at(starts[k], i), part, count)


class _Primitives(VectorMath):
    """No product is contracted with a sum, so arithmetic gives NumPy's bits, fused or not."""

    def emit(self, name: str, result: DType, given: Sequence[tuple[Any, Instruction]]) -> Any:
        if name in ("maximum", "minimum"):
            given = sorted(given, key=lambda pair: pair[1].name == "number")
        values, dtype = [value for value, _ in given], given[-1][1].dtype
        if name == "where":
            return self.b.select(*values)
        if name == "cast":
            return self._cast(values[0], dtype, result)
        if name in _COMPARISONS:
            return self._comparison(_COMPARISONS[name], dtype, *values)
        if name in ("maximum", "minimum"):
            x, bound = values
            is_beaten = self._comparison("<" if name == "maximum" else ">", dtype, x, bound)
            if dtype == FLOAT32 and given[1][1].name != "number":
                is_beaten = self.b.or_(is_beaten, self.b.fcmp_unordered("uno", bound, bound))
            return self.b.select(is_beaten, bound, x)
        return self._of_floats(name, values) if dtype == FLOAT32 else self._of_integers(name, dtype, values)

    def _of_floats(self, name: str, values: Sequence[Any]) -> Any:
        if name in TRANSCENDENTAL:
            return getattr(self, name)(*values)
        if name in _OF_FLOATS:
            return getattr(self.b, _OF_FLOATS[name])(*values)
        return self.simd.builtin("fabs" if name == "absolute" else name, *values)

    def _of_integers(self, name: str, dtype: DType, values: Sequence[Any]) -> Any:
        if name != "absolute":
            return getattr(self.b, _OF_INTEGERS[name])(*values)
        (x,) = values
        return self.b.select(self._comparison("<", dtype, x, x.type(None)), self.b.neg(x), x)

    def _comparison(self, symbol: str, dtype: DType, x: Any, y: Any) -> Any:
        if dtype == FLOAT32:
            return (self.b.fcmp_unordered if symbol == "!=" else self.b.fcmp_ordered)(symbol, x, y)
        return (self.b.icmp_signed if dtype.kind == "i" else self.b.icmp_unsigned)(symbol, x, y)

    def _cast(self, x: Any, source: DType, result: DType) -> Any:
        b, kind = self.b, ir.VectorType(_stored_type(result), self.lanes)
        if result == BOOL:
            return self._comparison("!=", source, x, x.type(None))
        if result == FLOAT32:
            return (b.sitofp if source.kind == "i" else b.uitofp)(x, kind)
        if source == FLOAT32:  # as on x86, what does not fit becomes the lowest int32 or int64
            bits = max(32, kind.element.width)
            whole = ir.VectorType(ir.IntType(bits), self.lanes)
            fits = self._compare("<", self.simd.builtin("fabs", x), 2.0 ** (bits - 1))
            x = b.select(fits, b.fptosi(x, whole), whole(-(2 ** (bits - 1))))
        if x.type.element.width >= kind.element.width:
            return b.trunc(x, kind)
        return (b.sext if source.kind == "i" else b.zext)(x, kind)
