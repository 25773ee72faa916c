"""Scalar expressions, from which element-wise kernels are generated.

An `Expression` stands in for an array. An operator's NumPy reference, run on expressions, computes nothing
and gives its own formula, so that is written only once. Floats are float32 throughout.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.base import Operator, as_tuple
from recaffe.operators.spec import BOOL, FLOAT32, INT64, DType, Shape, Spec, broadcast_shapes
from recaffe.operators.symbolic import Symbol, hint

# What a back end has to generate, besides "where" and "cast". Most go by NumPy's names.
_ARITHMETIC = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum"}
_OF_FLOATS = {"divide", "sqrt", "floor", "ceil", "rint"}
TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "power"}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}

_serial_numbers = itertools.count()


class NotElementwise(TypeError):
    """No kernel can be generated for this."""


class Sum(NamedTuple):
    """What has to be written to `total` before a view of that is read."""

    terms: "Expression"
    axes: Shape
    total: Buffer


def _method(name: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: call(name, *(operands[::-1] if swapped else operands))


class Expression:
    """A "tensor" or a "number", which is its `source`, or else a primitive of other expressions."""

    __slots__ = ("dtype", "name", "operands", "serial_number", "shape", "source", "summed")

    def __init__(
        self, name: str, dtype: DType, operands: Sequence["Expression"] = (), source: Any = None
    ) -> None:
        self.name, self.dtype, self.operands, self.source = name, dtype, tuple(operands), source
        self.shape: Shape = source.shape if name == "tensor" else ()
        for x in operands:
            if x.shape and x.shape != self.shape:
                self.shape = broadcast_shapes(self.shape, x.shape) if self.shape else x.shape
        self.serial_number = next(_serial_numbers)
        self.summed: Sum | None = None

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("multiply")
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __pow__, __rpow__ = _method("power"), _method("power", True)
    __neg__, __abs__, __invert__ = _method("negative"), _method("absolute"), _method("invert")
    __and__, __or__, __xor__ = _method("bitwise_and"), _method("bitwise_or"), _method("bitwise_xor")
    __lt__, __le__, __eq__ = _method("less"), _method("less_equal"), _method("equal")
    __gt__, __ge__, __ne__ = _method("greater"), _method("greater_equal"), _method("not_equal")
    __hash__ = object.__hash__
    clip = _method("clip")

    def __bool__(self) -> bool:
        raise NotElementwise("an expression cannot be branched on; use np.where")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NotElementwise("an expression cannot be made an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return NotImplemented if options or method != "__call__" else call(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        is_known = function in (np.where, np.clip) and len(operands) == 3 and not options
        return call(function.__name__, *operands) if is_known else NotImplemented

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def astype(self, dtype: Any, copy: bool = False) -> "Expression":
        dtype = FLOAT32 if np.dtype(dtype).kind == "f" else np.dtype(dtype)
        if self.dtype == FLOAT32 and dtype.kind == "u" and dtype.itemsize >= 4:
            raise NotElementwise("processors differ on negative values")
        return self if dtype == self.dtype else Expression("cast", dtype, [self])

    def reshape(self, *shape: Any) -> "Expression":
        sizes = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        sizes = tuple(self.size // -math.prod(sizes) if hint(n) == -1 else n for n in sizes)
        return self if sizes == self.shape else self.viewed(lambda x: x.reshape(sizes))

    def ravel(self) -> "Expression":
        return self.reshape(self.size)

    def transpose(self, axes: Sequence[int], /) -> "Expression":
        return self.viewed(lambda x: x.transpose(axes))

    def viewed(self, view: Callable[[Buffer], Buffer | None]) -> "Expression":
        """The same formula on another view of each tensor."""

        def rule(x: Expression) -> Expression:
            if x.name != "tensor":
                return x
            if (buffer := view(x.source.broadcast_to(self.shape))) is None:
                raise NotElementwise("that view would take a copy")
            viewed: Expression = tensor(buffer)
            viewed.summed = x.summed
            return viewed

        return rewritten([self], rule)[0]

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> "Expression":
        if self.dtype != FLOAT32:
            raise NotElementwise("only floats are summed")
        axes = tuple(range(self.ndim)) if axis is None else tuple(k % self.ndim for k in as_tuple(axis))
        total = Buffer.new(Spec(self.shape).without(axes).shape)
        result: Expression = tensor(total.reshaped(*Spec(self.shape).without(axes, keepdims).shape))
        result.summed = Sum(self, axes, total)
        return result

    @property
    def order(self) -> Shape:
        """The order of axes in memory that suits it: that of the first tensor which is not broadcast."""
        whole = (x.source for x in tensors_of([self]) if x.shape == self.shape)
        return next((x.order for x in whole if not x.is_broadcast), tuple(range(self.ndim)))


def tensor(buffer: Buffer) -> Any:
    """Its type is left open, as that of whatever NumPy's functions take."""
    return Expression("tensor", buffer.dtype, source=buffer)


def number(value: Any, dtype: DType = FLOAT32) -> Expression:
    """Numbers are arguments of a kernel, so that one kernel serves for all their values."""
    if not isinstance(value, Symbol):
        value = float(value) if dtype == FLOAT32 else int(value)
    return Expression("number", dtype, source=value)


def call(name: str, *given: Any) -> Any:
    """NumPy's function of that name, or erf or erfc, of expressions and numbers."""
    operands = [x.item() if isinstance(x, np.generic | np.ndarray) and not x.ndim else x for x in given]
    if name in _REWRITES and (simpler := _REWRITES[name](*operands)) is not None:
        return simpler
    conditions = [operands.pop(0).astype(BOOL)] if name == "where" else []
    dtype = _common_type(operands)
    if not _is_defined(name, dtype):
        raise NotElementwise(f"there is no {name} of {dtype}")
    values = [x.astype(dtype) if isinstance(x, Expression) else number(x, dtype) for x in operands]
    return Expression(name, BOOL if name in _COMPARISONS else dtype, [*conditions, *values])


def _common_type(operands: Sequence[Any]) -> DType:
    """As in NumPy 2, a number takes the type of the tensor beside it."""
    dtypes = {x.dtype for x in operands if isinstance(x, Expression)}
    numbers = [hint(x) for x in operands if not isinstance(x, Expression)]
    if not all(isinstance(x, int | float) for x in numbers):
        raise NotElementwise("an array cannot be part of an expression")
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(BOOL, *dtypes)
    if any(isinstance(x, float) for x in numbers) and dtype != FLOAT32:
        return FLOAT32 if dtype == BOOL else np.dtype(float)
    return INT64 if dtype == BOOL and not all(isinstance(x, bool) for x in numbers) else dtype


def _is_defined(name: str, dtype: DType) -> bool:
    if dtype == FLOAT32:
        return name == "where" or any(
            name in names for names in (_ARITHMETIC, _OF_FLOATS, TRANSCENDENTAL, _COMPARISONS)
        )
    is_logic = name == "where" or name in _COMPARISONS or name in _BITWISE
    return dtype.kind in "iub" and (is_logic or (name in _ARITHMETIC and dtype != BOOL))


def _is(x: Any, *values: float) -> bool:
    return isinstance(x, int | float) and x in values


def _power(x: Any, exponent: Any) -> Any:
    if _is(exponent, 1, 2, 3, 4):
        return functools.reduce(np.multiply, [x] * int(exponent))
    if _is(exponent, -0.5, -1, -2, -3):
        return 1 / x**-exponent
    return np.sqrt(x) if _is(exponent, 0.5) else None


def _bound(a: Any, b: Any) -> Any:
    """Back ends may then take it that a bound which is a number is not NaN."""
    return a + b if any(isinstance(x, float) and math.isnan(x) for x in (a, b)) else None


def _logical(name: str) -> Callable[..., Any]:
    return lambda *operands: call(name, *(x.astype(BOOL) for x in operands))


# Functions in terms of others. None leaves one as it is.
_REWRITES: dict[str, Callable[..., Any]] = {
    "multiply": lambda a, b: a if _is(b, 1) and a.dtype != BOOL else None,
    "power": _power,
    "maximum": _bound,
    "minimum": _bound,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "isnan": lambda x: x != x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    "logaddexp": lambda a, b: np.maximum(a, 0) + np.log1p(np.exp(-abs(a))) if _is(b, 0) else None,
    "logical_not": _logical("invert"),
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in ("and", "or", "xor")},
}


def ordered(roots: Iterable[Expression]) -> list[Expression]:
    """Every expression under these, each after its operands."""
    waiting, found = list(roots), set()
    while waiting:
        if (x := waiting.pop()) not in found:
            found.add(x)
            waiting += x.operands
    return sorted(found, key=lambda x: x.serial_number)


def tensors_of(roots: Iterable[Expression]) -> list[Expression]:
    return [x for x in ordered(roots) if x.name == "tensor"]


def rewritten(roots: Sequence[Expression], rule: Callable[[Expression], Expression]) -> list[Expression]:
    """With `rule` applied to each expression, after its operands."""
    new: dict[Expression, Expression] = {}
    for x in ordered(roots):
        is_same = all(new[operand] is operand for operand in x.operands)
        new[x] = rule(x if is_same else Expression(x.name, x.dtype, [new[each] for each in x.operands]))
    return [new[root] for root in roots]


def shortened(
    values: Sequence[Expression], most: int, store: Callable[[Expression], Buffer]
) -> list[Expression]:
    """With each part that reads `most` tensors stored, so that any number of inputs takes short loops."""
    reads: dict[Expression, set[Expression]] = {}

    def rule(x: Expression) -> Expression:
        own = {x} if x.name == "tensor" else set().union(*(reads[each] for each in x.operands))
        if len(own) >= most:
            own = {x := tensor(store(x))}
        reads[x] = own
        return x

    return rewritten(values, rule)


def formulas(op: Operator, inputs: Sequence[Expression], outputs: Sequence[Spec]) -> list[Expression]:
    """An element-wise operator's outputs. Each has the right size, but as in NumPy perhaps not the shape."""
    try:
        results = as_tuple(op.reference(*inputs))
    except Exception as cause:  # code for arrays may stumble on an expression in any way
        raise NotElementwise(str(cause)) from cause
    if not all(isinstance(y, Expression) and y.size == spec.size for y, spec in zip(results, outputs)):
        raise NotElementwise("its outputs do not follow from its inputs")
    return [y.astype(spec.dtype) for y, spec in zip(results, outputs)]


def fusible_inputs(op: Operator, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> set[int] | None:
    """The inputs of which each output reads only its own element. None if there is no formula at all."""
    is_plain = (x.dtype == FLOAT32 or x.dtype.kind in "iub" for x in (*inputs, *outputs))
    if not op.elementwise or op.random or not all(is_plain) or any(y.data is not None for y in outputs):
        return None
    given = [tensor(Buffer.new(x.shape, x.dtype)) for x in inputs]
    try:
        results = formulas(op, given, outputs)
    except NotElementwise:
        return None
    read, shape = tensors_of(results), outputs[0].shape
    if any(x.summed for x in read) or any(
        y.shape != shape or spec.shape != shape for y, spec in zip(results, outputs)
    ):
        return set()
    viewed = {x.source.block for x in set(read).difference(given)}
    return {k for k, x in enumerate(given) if x.shape == shape and x.source.block not in viewed}
