"""Sizes that stand for any value, so that shape rules and lowerings run once for all of them.

A `Symbol` is a number, and a `SymbolicArray` a table, that also records on a `Tape` how it follows from the
inputs' sizes. Code that was written for plain numbers stays right: a branch records a *guard*, and whatever
needs a real integer *pins* it, which is a guard on its exact value. Other sizes can reuse the result if they
pass every guard. So the only cost of a needless guard is another compilation, and the functions at the end
of this module avoid them. They take plain numbers too.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Op(enum.IntEnum):
    """What an instruction does. Those from ADD to SELECT work element by element."""

    INPUT, CONSTANT, GUARD = range(3)
    ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, MINIMUM, MAXIMUM = range(3, 10)
    LESS, LESS_EQUAL, EQUAL, GCD, ROUND_TO_POWER, SELECT = range(10, 16)
    ARANGE, TAKE, OUTER_SUM, LEAST, GREATEST = range(16, 21)


def _round_to_power(n: Any, _: Any) -> int:
    return 1 << (max(int(n), 1) - 1).bit_length()


# How to work an instruction out: for numbers, and for flat arrays.
_RULES: dict[Op, tuple[Callable[..., Any], Callable[..., Any]]] = {
    Op.ADD: (operator.add, np.add),
    Op.SUBTRACT: (operator.sub, np.subtract),
    Op.MULTIPLY: (operator.mul, np.multiply),
    Op.DIVIDE: (operator.truediv, np.divide),
    Op.FLOOR_DIVIDE: (lambda a, b: int(a // b), np.floor_divide),
    Op.MINIMUM: (min, np.minimum),
    Op.MAXIMUM: (max, np.maximum),
    Op.LESS: (operator.lt, np.less),
    Op.LESS_EQUAL: (operator.le, np.less_equal),
    Op.EQUAL: (operator.eq, np.equal),
    Op.GCD: (math.gcd, np.gcd),
    Op.ROUND_TO_POWER: (_round_to_power, _round_to_power),
    Op.SELECT: (lambda condition, a, b: a if condition else b, np.where),
    Op.ARANGE: (np.arange, np.arange),
    Op.TAKE: (np.take, np.take),
    Op.OUTER_SUM: (np.add.outer, lambda a, b: np.add.outer(a, b).ravel()),
    Op.LEAST: (np.min, np.min),
    Op.GREATEST: (np.max, np.max),
}
# The second operand that leaves the first as it is.
_NEUTRAL = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1}


class Instruction(NamedTuple):
    """Its result goes to the register with its own number. A guard holds if its two operands are equal."""

    op: Op
    operands: tuple[int, ...]


class Tape:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}  # by register
        self.inputs: list[int] = []  # their registers
        self.input_values: list[int] = []
        self._seen: dict[Hashable, Any] = {}
        self._symbols: dict[int, Symbol] = {}
        self._is_sealed = False

    def input(self, value: int) -> Any:
        self.inputs.append(self._append(Op.INPUT))
        self.input_values.append(value)
        return self._symbol(self.inputs[-1], value)

    def seal(self) -> None:
        """From now on a symbol has to be looked up for the sizes in hand, and any other use is an error."""
        self._is_sealed, self._seen, self._symbols = True, {}, {}

    def register(self, operand: Any) -> int:
        if isinstance(operand, Traced):
            return operand.register
        key: Any = (
            (operand.dtype, operand.tobytes())
            if isinstance(operand, np.ndarray)
            else (type(operand), operand)
        )
        if key not in self._seen:
            self._seen[key] = self._append(Op.CONSTANT)
            self.constants[self._seen[key]] = operand
        return self._seen[key]  # type: ignore[no-any-return]

    def apply(self, op: Op, *operands: Any) -> Any:
        """A symbol, or a flat array's register and value. Nothing is recorded twice."""
        key = op, *map(self.register, operands)
        if key not in self._seen:
            values = [x.value if isinstance(x, Traced) else x for x in operands]
            if np.ndarray in map(type, values):
                value = _RULES[op][1](*(x.ravel() if isinstance(x, np.ndarray) else x for x in values))
            else:
                value = _RULES[op][0](*values)
            register = self._append(op, *key[1:])
            is_array = isinstance(value, np.ndarray)
            self._seen[key] = (register, value) if is_array else self._symbol(register, simplified(value))
        return simplified(self._seen[key])

    def guard(self, symbol: "Symbol") -> None:
        """Require that a symbol keeps its value, which makes it a plain number from here on."""
        if not symbol.is_pinned:
            self._append(Op.GUARD, symbol.register, self.register(symbol.value))
            symbol.is_pinned = True
            op, operands = self.instructions[symbol.register]
            if op == Op.EQUAL and symbol.value and operands[1] in self.constants:
                self._symbols[operands[0]].is_pinned = True

    def pin_sources(self, register: int) -> None:
        """Pin the numbers that an array was made from."""
        waiting, seen = [register], set()
        while waiting:
            if (register := waiting.pop()) in self._symbols:
                self._symbols[register].pin()
            elif register not in seen:
                seen.add(register)
                waiting += self.instructions[register].operands
        assert not self._is_sealed, "a symbolic array was used after compiling"

    def _symbol(self, register: int, value: Any) -> "Symbol":
        return self._symbols.setdefault(register, Symbol(self, register, value))

    def _append(self, op: Op, *operands: int) -> int:
        assert not self._is_sealed, "a symbol was used after compiling"
        self.instructions.append(Instruction(op, operands))
        return len(self.instructions) - 1


def _operator(op: Op, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return _elementwise(op, other, self) if swapped else _elementwise(op, self, other)

    return method


class Traced:
    """The arithmetic of both kinds. `value` is what it is for the sizes that are being compiled for."""

    __slots__ = ("register", "tape", "value")
    tape: Tape
    register: int
    value: Any

    __add__ = __radd__ = _operator(Op.ADD)
    __mul__ = __rmul__ = _operator(Op.MULTIPLY)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOOR_DIVIDE), _operator(Op.FLOOR_DIVIDE, True)
    __lt__, __gt__ = _operator(Op.LESS), _operator(Op.LESS, True)
    __le__, __ge__ = _operator(Op.LESS_EQUAL), _operator(Op.LESS_EQUAL, True)
    __eq__ = _operator(Op.EQUAL)
    # For conditions only.
    __and__ = __rand__ = _operator(Op.MINIMUM)
    __or__ = __ror__ = _operator(Op.MAXIMUM)

    def __ne__(self, other: object) -> Any:
        return _elementwise(Op.EQUAL, self == other, 0) if isinstance(other, _OPERANDS) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return greatest(self, -self)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)

    def pin(self) -> Any:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        is_plain = not options and not any(getattr(x, "dtype", None) == np.dtype(object) for x in operands)
        if is_plain and method == "__call__" and ufunc in _UFUNCS:
            return _UFUNCS[ufunc](*operands)
        if is_plain and method == "outer" and ufunc in _UFUNCS:
            return _outer(ufunc, *operands)
        return getattr(ufunc, method)(*pinned(operands), **options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function is np.where and len(operands) == 3:
            return select(*operands)
        return function(*pinned(operands), **{name: pinned(value) for name, value in options.items()})


class Symbol(Traced):
    __slots__ = ("is_pinned",)

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value, self.is_pinned = tape, register, value, False

    def pin(self) -> Any:
        self.tape.guard(self)
        return self.value

    def __bool__(self) -> bool:
        if isinstance(self.value, bool):
            self.tape.guard(self)
            return self.value
        return not self == 0  # noqa: SIM201 (one instruction fewer)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __floor__(self) -> Any:
        return self // 1

    def __ceil__(self) -> Any:
        return -(-self // 1)


class SymbolicArray(Traced):
    """The parts of ndarray's interface that offset tables need. Anything else pins it."""

    __slots__ = ("shape",)

    def __init__(self, tape: Tape, result: tuple[int, Any], shape: Sequence[Any]) -> None:
        self.tape, self.register, self.shape = tape, result[0], tuple(shape)
        self.value = result[1].reshape(hint(self.shape))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def pin(self) -> Any:
        self.tape.pin_sources(self.register)
        pinned(self.shape)
        return self.value

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.pin(), dtype)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        yield from self.pin()

    def __bool__(self) -> bool:
        return bool(self.pin())

    def __getattr__(self, name: str) -> Any:
        return getattr(super() if name.startswith("_") else self.pin(), name)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if all(item is None or (isinstance(item, slice) and item == slice(None)) for item in items):
            sizes = iter(self.shape)
            return self.reshape(*[1 if item is None else next(sizes) for item in items], *sizes)
        if self.ndim == 1 and isinstance(index, _OPERANDS) and np.asarray(hint(index)).dtype.kind == "i":
            return take(self, index + self.size if isinstance(index, int) and index < 0 else index)
        return self.pin()[pinned(index)]

    def reshape(self, *shape: Any) -> "SymbolicArray":
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
        known = math.prod(n for n in sizes if not _is(n, -1))
        return SymbolicArray(
            self.tape, (self.register, self.value), [self.size // known if _is(n, -1) else n for n in sizes]
        )

    def ravel(self) -> "SymbolicArray":
        return self.reshape(self.size)

    def astype(self, dtype: Any) -> Any:
        """Registers hold doubles, so this must come last, and lose no fraction."""
        exact = np.dtype(dtype) == np.float32 or (np.dtype(dtype).kind == "i" and self.dtype.kind != "f")
        value = self.value.astype(dtype)
        return (
            SymbolicArray(self.tape, (self.register, value), self.shape)
            if exact
            else self.pin().astype(dtype)
        )

    def min(self) -> Any:
        return self.tape.apply(Op.LEAST, self)

    def max(self) -> Any:
        return self.tape.apply(Op.GREATEST, self)

    def any(self) -> Any:
        return (self != 0).max()

    def all(self) -> Any:
        return (self != 0).min()

    def clip(self, low: Any, high: Any = None) -> Any:
        return greatest(self, low) if high is None else least(greatest(self, low), high)


_OPERANDS = (Traced, int, float, np.ndarray, np.number, np.bool_)
_ARRAYS, _NUMPY = (SymbolicArray, np.ndarray), (np.generic, np.ndarray)


def simplified(x: Any) -> Any:
    """A Python number where that is all there is to it."""
    if type(x) is Symbol:
        return x.value if x.is_pinned else x
    return x.item() if type(x) is not int and isinstance(x, _NUMPY) and not x.ndim else x


def _is(x: Any, number: int) -> bool:
    """Whether it is this number whatever the sizes."""
    return type(x := simplified(x)) is int and x == number


def _tape_of(operands: Sequence[Any]) -> Tape | None:
    for x in operands:
        if isinstance(x, Traced):
            return x.tape
    return None


def _elementwise(op: Op, *given: Any) -> Any:
    operands = list(map(simplified, given))
    shapes = [x.shape for x in operands if isinstance(x, _ARRAYS)]
    if (tape := _tape_of(operands)) is None:
        return _RULES[op][bool(shapes)](*operands)
    a, b = operands[:2]
    if op in _NEUTRAL and _is(b, _NEUTRAL[op]) and a.value is not True and a.value is not False:
        return a
    if not shapes:
        if a is b and op in (Op.SUBTRACT, Op.MINIMUM, Op.MAXIMUM, Op.LESS, Op.LESS_EQUAL, Op.EQUAL):
            return a if op in (Op.MINIMUM, Op.MAXIMUM) else _RULES[op][0](0, 0)
        return 0 if op == Op.MULTIPLY and _is(b, 0) else tape.apply(op, *operands)
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    shape = [greatest(*[n for n in sizes if not _is(n, 1)] or [1]) for sizes in columns]
    return SymbolicArray(tape, tape.apply(op, *(_spread(x, shape) for x in operands)), shape)


def _spread(x: Any, shape: Sequence[Any]) -> Any:
    """An operand with all of `shape`'s elements, or with only one."""
    if not isinstance(x, _ARRAYS):
        return x
    own = (1,) * (len(shape) - x.ndim) + x.shape
    if _is(x.size, 1) or all(_is(n, 1) or not _is(m, 1) for m, n in zip(own, shape)):
        return x
    return take(x, offsets(shape, [0 if _is(n, 1) else math.prod(own[k + 1 :]) for k, n in enumerate(own)]))


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b, tape = *(x if isinstance(x, Traced) else np.asarray(x) for x in (a, b)), _tape_of((a, b))
    if ufunc is not np.add or tape is None or isinstance(a, Symbol) or isinstance(b, Symbol):
        return ufunc(a if isinstance(a, Symbol) else a.reshape(*a.shape, *[1] * np.ndim(hint(b))), b)
    return SymbolicArray(tape, tape.apply(Op.OUTER_SUM, a, b), (*a.shape, *b.shape))


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{
        rules[1]: functools.partial(_elementwise, op)
        for op, rules in _RULES.items()
        if isinstance(rules[1], np.ufunc)
    },
    np.greater: lambda a, b: _elementwise(Op.LESS, b, a),
    np.greater_equal: lambda a, b: _elementwise(Op.LESS_EQUAL, b, a),
    np.bitwise_and: functools.partial(_elementwise, Op.MINIMUM),
    np.bitwise_or: functools.partial(_elementwise, Op.MAXIMUM),
    np.remainder: lambda a, b: a - a // b * b,
}


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, Traced):
        return function(x)
    return type(x)(_mapped(function, each) for each in x) if type(x) in (tuple, list) else x


def hint(x: Any) -> Any:
    """Its value for the sizes in hand, with no guard. For choices that are right whichever way they go."""
    return _mapped(lambda traced: traced.value, x)


def pinned(x: Any) -> Any:
    return _mapped(lambda traced: traced.pin(), x)


def fingerprint(x: Any) -> Any:
    """A key that is the same for the same expression, and pins nothing."""
    return _mapped(
        lambda traced: (Traced, traced.register) if isinstance(simplified(traced), Traced) else traced.value,
        x,
    )


def is_symbolic(x: Any) -> bool:
    return isinstance(simplified(x), Traced)


def _extreme(op: Op, values: Sequence[Any]) -> Any:
    numbers = [x for x in values if type(x) is int or type(x) is float]
    others = [x for x in values if type(x) is not int and type(x) is not float]
    if not others:
        return _RULES[op][0](numbers)
    return functools.reduce(
        functools.partial(_elementwise, op), [*others, _RULES[op][0](numbers)] if numbers else others
    )


def least(*values: Any) -> Any:
    return _extreme(Op.MINIMUM, values)


def greatest(*values: Any) -> Any:
    return _extreme(Op.MAXIMUM, values)


def select(condition: Any, a: Any, b: Any) -> Any:
    condition, is_array = simplified(condition), isinstance(a, _ARRAYS) or isinstance(b, _ARRAYS)
    if not isinstance(condition, Traced | np.ndarray) and not is_array:
        return a if condition else b
    return _elementwise(Op.SELECT, condition, a, b)


def gcd(a: Any, b: Any) -> Any:
    return _elementwise(Op.GCD, a, b)


def power_of_two(n: Any) -> Any:
    """The least that is not below n."""
    return _elementwise(Op.ROUND_TO_POWER, n, 0)


def typical(size: Any) -> Any:
    """One size for all that round up to the same power of two, so that cost models seldom change their mind.

    It is 7, 14, 28 and so on, which is what the usual 224 pixels come down to.
    """
    return select(size <= 4, size, power_of_two(size) // 8 * 7)


def cheapest(costs: dict[Any, Any]) -> Any:
    """The first key with the least cost. It guards on the choice, and not on how the costs compare."""
    lowest, choice = least(*costs.values()), 0
    for index, cost in reversed(list(enumerate(costs.values()))):
        choice = select(cost == lowest, index, choice)
    return next(key for index, key in enumerate(costs) if choice == index)


def arange(count: Any) -> Any:
    if isinstance(count := simplified(count), Symbol):
        return SymbolicArray(count.tape, count.tape.apply(Op.ARANGE, count), [count])
    return np.arange(count, dtype=np.int64)


def take(values: Any, indices: Any) -> Any:
    """`values.ravel()[indices]`, for indices that are not negative."""
    indices = simplified(indices)
    if (tape := _tape_of((values, indices))) is None:
        return np.take(values, indices)
    found = tape.apply(Op.TAKE, values, indices)
    return SymbolicArray(tape, found, indices.shape) if isinstance(found, tuple) else found


def offsets(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The offset of each element of a view, in C order."""
    axes = [arange(size) * stride for size, stride in zip(shape, strides) if not _is(size, 1)]
    return functools.reduce(np.add.outer, axes or [arange(1)]).ravel()
