"""Writing expressions out as the source of a kernel's functions.

The source is straight-line Python, so it runs on one index in a GPU's thread, or on all at once in NumPy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer, merged
from recaffe.operators.backend.expression import TRANSCENDENTAL, Expression, ordered, tensor
from recaffe.operators.cuda.launch import FLAG, Special
from recaffe.operators.cuda.scalars import (
    Divisor,
    Pointer,
    Real,
    device_function,
    divide,
    f32,
    larger,
    narrow,
)
from recaffe.operators.math import erf
from recaffe.operators.spec import BOOL, FLOAT32, INT32, DType, Shape
from recaffe.operators.symbolic import fingerprint, hint

Target = Buffer | Special  # FLAG is raised where its value is true
Functions = dict[str, Callable[..., Any]]

_POSITIONS = Block(0, INT32)  # stands for memory in which each element is its own offset
_OPERATORS = dict(add="+", subtract="-", multiply="*", divide="/", equal="==", not_equal="!=", less="<")
_OPERATORS |= dict(less_equal="<=", greater=">", greater_equal=">=")
_OPERATORS |= dict(bitwise_and="&", bitwise_or="|", bitwise_xor="^", negative="-", invert="~")
_WHOLE = f32(2**23)  # no float32 from here on has a fraction


def positions(shape: Shape, strides: Shape) -> Any:
    """The offset of each element of such a view, which takes no memory."""
    return tensor(Buffer(_POSITIONS, shape, strides, 0, INT32))


def take(table: Buffer, places: Expression) -> Any:
    """The values at these offsets in a dense buffer. Nothing checks them."""
    return Expression("take", table.dtype, [Expression("table", table.dtype, source=table), places])


def placeholders(dtypes: Sequence[DType]) -> list[Any]:
    """The values of a tuple that a function is given."""
    return [Expression("given", dtype, source=k) for k, dtype in enumerate(dtypes)]


def is_stored(x: Expression) -> bool:
    return x.name == "tensor" and x.source.block is not _POSITIONS and x.source.is_dense


def _rounding(to_integer: Callable[[Real], Any]) -> Callable[[Real], Real]:
    return device_function(lambda x: f32(to_integer(x)) if abs(x) < _WHOLE else x)


@device_function
def _nearest(x: Real) -> Real:
    """The addition rounds, and ties go to even. numba's `round` would go through float64."""
    return math.copysign(abs(x) + _WHOLE - _WHOLE, x)


@device_function
def _signal(flag: Pointer, is_wrong: bool) -> None:
    if is_wrong:
        flag[0] = 1


def _signal_any(flag: Pointer, is_wrong: Any) -> None:
    if np.any(is_wrong):
        flag[0] = 1


_COMMON: Functions = {"narrow": narrow, "divide": divide, "absolute": abs, "float32": f32}
_COMMON |= {
    name: getattr(np, name) for sign in ("", "u") for name in (f"{sign}int{8 << k}" for k in range(4))
}
ON_SCALARS: Functions = _COMMON | {
    **{name: getattr(math, name.removesuffix("er")) for name in (*TRANSCENDENTAL, "sqrt")},
    "floor": _rounding(math.floor),
    "ceil": _rounding(math.ceil),
    "rint": _rounding(_nearest),
    "where": device_function(lambda condition, a, b: a if condition else b),
    "maximum": larger,
    "minimum": device_function(lambda a, b: b if (b < a) | (b != b) else a),
    "signal": _signal,
}
ON_ARRAYS: Functions = {
    name: getattr(np, name, None) or getattr(erf, name, _signal_any) for name in ON_SCALARS
}
ON_ARRAYS |= _COMMON


def compiled(text: str, primitives: Functions) -> Functions:
    names: dict[str, Any] = {**primitives, "__name__": "generated"}
    exec(text, names)  # it holds none of a net's names or numbers, which are arguments
    return names


class Source:
    """Some functions, which all take the kernel's `arguments` after their own."""

    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self._functions: list[tuple[str, list[str], list[str]]] = []

    @property
    def text(self) -> str:
        shared = [f"a{k}" for k in range(len(self.arguments))]
        return "\n\n".join(
            "\n    ".join([f"def {name}({', '.join(own + shared)}):", *lines])
            for name, own, lines in self._functions
        )

    def define(
        self,
        name: str,
        shape: Shape,
        spans: Sequence[Sequence[int]],
        *,
        returns: Sequence[Expression] = (),
        stores: Sequence[tuple[Target, Expression]] = (),
        takes_tuple: bool = False,
    ) -> None:
        """Add a function of one element of `shape`. It takes an index that runs through each span of axes."""
        expressions = ordered([*returns, *(value for _, value in stores)])
        buffers = [x.source for x in expressions if x.name == "tensor"]
        body = _Body(
            self.arguments, shape, spans, [*buffers, *(y for y, _ in stores if isinstance(y, Buffer))]
        )
        for x in expressions:
            body.compute(x)
        for target, value in stores:
            body.store(target, value)
        body.lines += [f"return {', '.join(map(body.names.__getitem__, returns))},"] * bool(returns)
        own = [f"i{k}" for k in range(len(spans))] + ["given"] * takes_tuple
        self._functions.append((name, own, body.lines))


class _Body:
    def __init__(
        self, arguments: list[Any], shape: Shape, spans: Sequence[Sequence[int]], buffers: Sequence[Buffer]
    ) -> None:
        self._arguments = arguments
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}  # of expressions, and of the buffers that have been loaded
        self._keys = {id(x): (x.block, x.dtype, fingerprint((x.shape, x.strides, x.offset))) for x in buffers}
        views = {self._keys[id(x)]: x.broadcast_to(shape) for x in buffers}
        self._terms: dict[Any, list[str]] = {key: [] for key in views}  # of each one's offset
        for k, axes in enumerate(spans):
            whole, *parts = merged(
                Buffer.new(tuple(shape[axis] for axis in axes)), *(x.transpose(axes) for x in views.values())
            )
            coordinates = self._coordinates(f"i{k}", whole.shape)
            for terms, part in zip(self._terms.values(), parts):
                steps = [(f"i{k}", 1)] if part.strides == whole.strides else zip(coordinates, part.strides)
                terms += (name if n == 1 else f"{name} * {self._argument(n)}" for name, n in steps if n)

    def _argument(self, value: Any) -> str:
        self._arguments.append(value)
        return f"a{len(self._arguments) - 1}"

    def _coordinates(self, index: str, shape: Shape) -> list[str]:
        names = [index]
        for size in reversed(shape[1:]):
            rest, names[:1] = names[0], [f"{index}_{len(names)}{part}" for part in "qr"]
            self.lines.append(f"{names[0]}, {names[1]} = divide({rest}, {self._argument(Divisor.of(size))})")
        return names

    def _element(self, x: Buffer) -> str:
        terms = self._terms[self._keys[id(x)]]
        if x.block is _POSITIONS or any(stride < 0 for stride in x.strides):  # no index may be negative
            terms, x = [*terms, self._argument(x.offset)], replace(x, offset=0)
        offset = f"narrow({' + '.join(terms)})" if terms else "0"
        return offset if x.block is _POSITIONS else f"{self._argument(x)}[{offset}]"

    def store(self, target: Target, value: Expression) -> None:
        if isinstance(target, Buffer):
            self.lines.append(f"{self._element(target)} = {self.names[value]}")
        else:
            self.lines.append(f"signal({self._argument(FLAG)}, {self.names[value]})")

    def compute(self, x: Expression) -> None:
        key = self._keys[id(x.source)] if x.name == "tensor" else x
        if x.name == "table":
            self.names[key] = self._argument(x.source)
        elif key not in self.names:
            self.names[key] = f"v{len(self.lines)}"
            self.lines.append(f"{self.names[key]} = {self._formula(x)}")
        self.names[x] = self.names[key]

    def _formula(self, x: Expression) -> str:
        """numba widens as it computes, so each value is put back in its type."""
        operands, typed = [self.names[each] for each in x.operands], functools.partial(_typed, x.dtype)
        match x.name:
            case "given":
                return f"given[{x.source}]"
            case "number":
                return typed(self._argument(_as_word(x.source)))
            case "tensor":
                return typed(self._element(x.source))
            case "take":
                return typed(f"{operands[0]}[narrow({operands[1]})]")
            case "cast":
                is_cut = x.operands[0].dtype == FLOAT32 and x.dtype != BOOL
                return typed(_truncated(operands[0], x.dtype) if is_cut else operands[0])
        *first, last = operands
        text = f"{x.name}({', '.join(operands)})"
        text = " ".join([*first, _OPERATORS[x.name], last]) if x.name in _OPERATORS else text
        return text if x.dtype == BOOL else typed(text)


def _typed(dtype: DType, text: str) -> str:
    return f"{text} != 0" if dtype == BOOL else f"{dtype.name}({text})"


def _truncated(name: str, dtype: DType) -> str:
    """As on the CPU, a float that does not fit becomes the lowest int32 or int64."""
    bits = max(32, 8 * dtype.itemsize)
    limit = f"float32({2.0 ** (bits - 1)})"
    return f"int{bits}(where(absolute({name}) < {limit}, {name}, -{limit}))"


def _as_word(number: Any) -> Any:
    """The upper half of uint64 is passed as the int64 with the same bits."""
    return number - 2**64 if isinstance(hint(number), int) and hint(number) >= 2**63 else number
