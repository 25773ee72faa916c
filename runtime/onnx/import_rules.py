"""Import rules for arithmetic, and for operators that move values about."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array, require
from recaffe.operators.math.reductions import REDUCERS
from recaffe.operators.onnx.arithmetic import FUNCTIONS
from recaffe.operators.onnx.forms import REDUCER_NAMES, distinct_axes
from recaffe.runtime.onnx.files import numpy_type
from recaffe.runtime.onnx.reader import RULES, Known, Reader, Rule, constant, fixed_size, ints, listed, rule

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_FAR = 2**31 - 1  # exporters write this, or more, for the end of an axis


def _renamed(kind: str) -> Rule:
    return lambda g, *inputs: g(kind, *inputs)


def _with_alpha(kind: str) -> Rule:
    return lambda g, x, *, alpha: g(kind, x, alpha=alpha)


def _commuting(kind: str) -> Rule:
    """The compiler looks for weights among the later inputs."""
    return lambda g, a, b: g(kind, a, b) if a.array is None else g(kind, b, a)


_SAME = """
    Acos And Asin Atan BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Erf Exp Expand Floor Log Log1p Mish
    Not Or Reciprocal Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Sub Tan Tanh Xor
"""
_COMPARISONS = dict(Equal="EQ", Less="LT", LessOrEqual="LE", Greater="GT", GreaterOrEqual="GE")

RULES |= {name: _renamed(name) for name in _SAME.split()}
RULES |= {name: _renamed(kind) for name, kind in _COMPARISONS.items()}
RULES |= {name: _renamed(f"Onnx{name}") for name in FUNCTIONS}
RULES |= {name: _with_alpha(name) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")}
RULES |= {
    "Abs": lambda g, x: g("Abs", x) if x.is_float else g("Mul", x, g("Sign", x)),
    "Add": _commuting("Add"),
    "BitShift": lambda g, a, b, *, direction: g("OnnxBitShift", a, b, direction=direction),
    "BitwiseNot": lambda g, x: g("BitwiseXor", x, constant(~np.zeros((), x.element))),
    "Cast": lambda g, x, *, to, saturate=1: g.cast(x, numpy_type(to)),
    "Concat": lambda g, *parts, axis: g("Concat", *parts, axis=axis),
    "CumProd": lambda g, x, axis, **form: g("OnnxCumulative", x, axis, reducer="Prod", **form),
    "CumSum": lambda g, x, axis, **form: g("OnnxCumulative", x, axis, **form),
    "Flatten": lambda g, x, *, axis: g("Flatten", x, axis=axis),
    "Gather": lambda g, x, indices, *, axis: g("Gather", x, indices, axis=axis, wrap_indices=True),
    "Gelu": lambda g, x, *, approximate: g("Gelu", x, fast_gelu=approximate == "tanh"),
    "HardSigmoid": lambda g, x, *, alpha, beta: g("HardSigmoid", x, alpha=alpha, beta=beta),
    "Identity": lambda g, x: x,
    "IsNaN": lambda g, x: g("NE", x, x),
    "Mean": lambda g, *terms: g.scaled(RULES["Sum"](g, *terms), 1 / len(terms)),
    "Mod": lambda g, a, b, *, fmod: g("OnnxMod", a, b, fmod=fmod),
    "Mul": _commuting("Mul"),
    "Neg": _renamed("Negative"),
    "Relu": lambda g, x: g("Relu", x) if x.is_float else _extreme("Max", g, x, constant(0, x.element)),
    "Selu": lambda g, x, *, alpha, gamma: g("Selu", x, alpha=alpha, scale=gamma),
    "Sum": lambda g, *terms: functools.reduce(functools.partial(g, "Add"), terms),
    "Tile": _renamed("NumpyTile"),
    "Transpose": lambda g, x, *, perm=(): g("Transpose", x, axes=perm),
    "Where": Reader.where,
}


def _aligning(kind: str, plain: Rule) -> Rule:
    """Up to opset 6, b may be matched to a's axes from `axis` on, as in Caffe2."""

    def translate(g: Reader, a: Known, b: Known, *, broadcast: int = 0, axis: int | None = None) -> Any:
        return g(kind, a, b, broadcast=True, axis=axis) if broadcast and axis is not None else plain(g, a, b)

    return translate


@rule("Constant")
def _constant(g: Reader, **given: Any) -> Known:
    ((name, value),) = given.items()
    types = dict(value=None, value_float="f4", value_floats="f4", value_int="i8", value_ints="i8")
    require(name in types, f"{name} is not translated")
    return constant(value, types[name])


@rule("ConstantOfShape")
def _constant_of_shape(g: Reader, shape: Known, *, value: Array | None = None) -> Known:
    return g("Expand", constant(np.float32(0) if value is None else value.reshape(())), shape)


@rule("IsInf")
def _is_infinite(g: Reader, x: Known, *, detect_negative: int, detect_positive: int) -> Known:
    if not (detect_negative or detect_positive):
        return g.full(x, False, bool)
    signed = g("Abs", x) if detect_negative and detect_positive else x
    return g("EQ", signed, constant(np.inf if detect_positive else -np.inf, x.element))


@rule("Range")
def _range(g: Reader, start: Known, stop: Known, step: Known) -> Known:
    """Floats up to a size are counted in integers, so that the size stays a symbol."""
    cast, settings = stop.producer, [_scalar(start), _scalar(step)]
    is_size = cast and cast.op.type_name == "Cast" and cast.inputs[0].dtype == np.int64
    if cast and is_size and all(n is not None and n % 1 == 0 and abs(n) < _FAR for n in settings):
        return g.cast(g("Range", ints(settings[0]), cast.inputs[0], ints(settings[1])), start.element)  # type: ignore[arg-type]
    return g("Range", start, stop, step)


def _scalar(x: Known | None) -> float | None:
    """The value of a constant scalar that an argument can hold exactly."""
    if x is None or x.array is None or x.array.ndim or x.array.dtype.kind != "f":
        return None
    return float(x.array) if x.array.dtype.itemsize <= 4 or x.array == np.float32(x.array) else None


def _extreme(kind: str, g: Reader, *terms: Known) -> Known:
    if len(terms) == 2 and (bound := _scalar(terms[1])) is not None:
        low, high = (bound, np.inf) if kind == "Max" else (-np.inf, bound)
        return g("Clip", terms[0], min=low, max=high)
    return g(kind, *g.broadcast(*terms))


RULES |= {kind: functools.partial(_extreme, kind) for kind in ("Max", "Min")}


@rule("Clip")
def _clip(g: Reader, x: Known, min: Known | None = None, max: Known | None = None) -> Known:
    bounds = {name: bound for name, bound in (("Max", min), ("Min", max)) if bound}
    if bounds and all(_scalar(bound) is not None for bound in bounds.values()):
        return g("Clip", x, min=_scalar(min), max=_scalar(max))
    for kind, bound in bounds.items():
        x = _extreme(kind, g, x, bound)
    return x


@rule("Pow")
def _pow(g: Reader, a: Known, b: Known) -> Known:
    b = g.cast(b, a.element) if b.array is not None and a.is_float else b
    if a.is_float and (exponent := _scalar(b)) is not None:
        return g("Pow", a, exponent=exponent)
    if a.is_float and a.element == b.element:
        return g("Pow", a, b)
    return g.cast(g("Pow", g.cast(a, np.float64), g.cast(b, np.float64)), a.element)


_BINARY = "Add Sub Mul Div Pow And Or Xor Equal Less Greater"
RULES |= {name: _aligning(_COMPARISONS.get(name, name), RULES[name]) for name in _BINARY.split()}


@rule("Dropout")
def _dropout(
    g: Reader,
    x: Known,
    ratio: Known | None = None,
    training: Known | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> Sequence[Known]:
    require(is_test and listed(training) in ([], [False]), "training mode is not translated")
    y = g("Dropout", x, is_test=True)
    if not g.wants(1):
        return [y]
    return y, g("Expand", constant(1, x.element if g.opset < 10 else bool), g("Shape", x))


def _reduce(
    kind: str, g: Reader, x: Known, axes: Known | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Known:
    chosen = listed(axes)
    # Caffe2's largest and smallest of nothing are 0.
    is_filled = x.sizes is not None and all(map(x.size, chosen or range(x.rank)))
    same = kind in REDUCERS and x.is_float and (is_filled or kind not in ("Max", "Min"))
    if same and chosen is not None and (chosen or not noop_with_empty_axes):
        return g(f"Reduce{kind}", x, axes=chosen, keepdims=keepdims)
    return g(
        "OnnxReduce", x, axes, reducer=kind, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes
    )


RULES |= {f"Reduce{kind}": functools.partial(_reduce, kind) for kind in REDUCER_NAMES}


def _arg_extreme(
    kind: str, g: Reader, x: Known, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Known:
    if not select_last_index:
        return g(kind, x, axis=axis, keepdims=keepdims)
    backwards = g("OnnxSlice", x, *map(ints, ([-1], [_FIRST], [axis], [-1])))
    last = g("Sub", g.size(x, axis), ints(1))
    return g("Sub", last, g(kind, backwards, axis=axis, keepdims=keepdims))


RULES |= {kind: functools.partial(_arg_extreme, kind) for kind in ("ArgMax", "ArgMin")}


@rule("TopK")
def _top_k(g: Reader, x: Known, k: Known, *, axis: int, largest: int = 1, sorted: int = 1) -> Sequence[Known]:
    if largest:
        return g.several("TopK", 2, x, k, axis=axis)
    signed = g.cast(x, np.int64) if x.element.kind == "u" else x
    values, indices = g.several("TopK", 2, g("Negative", signed), k, axis=axis)
    values = g("Negative", values)
    return values if signed is x else g.cast(values, x.element), indices


@rule("Shape")
def _shape(g: Reader, x: Known, *, start: int = 0, end: int = _LAST) -> Known:
    shape = g("Shape", x)
    return shape if (start, end) == (0, _LAST) else g("OnnxSlice", shape, *map(ints, ([start], [end], [0])))


@rule("Reshape")
def _reshape(g: Reader, x: Known, shape: Known, *, allowzero: int = 0) -> Known:
    if (sizes := shape.values()) is not None:
        return g("Reshape", x, shape=sizes, allowzero=allowzero if 0 in sizes else None)
    y, rank = g("Reshape", x, shape, allowzero=allowzero), shape.size(0)
    y.sizes = None if rank is None else (None,) * rank  # which onnx does not work out for older opsets
    return y


def _indexed(g: Reader, x: Known, axes: list[int]) -> Known:
    """x, for a rule that will count `axes` from the front."""
    return g.checked(x) if min(axes) < 0 else x


@rule("Squeeze")
def _squeeze(g: Reader, x: Known, axes: Known | None = None) -> Known:
    if (dims := listed(axes)) and x.sizes is not None:
        return g("Squeeze", _indexed(g, x, dims), dims=distinct_axes(dims, x.rank))
    return g("OnnxSqueeze", x, axes)


@rule("Unsqueeze")
def _unsqueeze(g: Reader, x: Known, axes: Known) -> Known:
    if (dims := axes.values()) and x.sizes is not None:
        return g("ExpandDims", _indexed(g, x, dims), dims=distinct_axes(dims, x.rank + len(dims)))
    return g("OnnxUnsqueeze", x, axes)


@rule("Split")
def _split(
    g: Reader, x: Known, split: Known | None = None, *, axis: int, num_outputs: int = 0
) -> list[Known]:
    count, size = len(g.outputs), x.size(axis)
    if num_outputs and (size is None or size % count):  # the last part may be shorter; else Split checks
        whole = g("Gather", g("Shape", x), ints([axis]))
        each = g("Div", g("Add", whole, ints(count - 1)), ints(count))
        last = g("Sub", whole, g("Mul", each, ints(count - 1)))
        split = g("Concat", *[each] * (count - 1), last, axis=0)
    sizes = listed(split)
    return g.several("Split", count, x, split if sizes is None else None, axis=axis, split=sizes)


@rule("Slice")
def _slice(
    g: Reader, x: Known, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Known:
    axes = axes or ints(range(fixed_size(starts, 0, "without axes it")))
    if bounds := _plain_bounds(x, *map(listed, (starts, ends, axes, steps))):
        return g("Slice", _indexed(g, x, listed(axes) or []), starts=bounds[0], ends=bounds[1])
    return g("OnnxSlice", x, starts, ends, axes, steps)


def _plain_bounds(x: Known, *settings: list[int] | None) -> tuple[list[int], list[int]] | None:
    """The starts and ends for Caffe2's Slice, where it is certain to give the same."""
    starts, ends, axes, steps = settings
    if x.sizes is None or not (starts and ends and axes) or steps is None or set(steps) - {1}:
        return None
    first, last = [0] * x.rank, [-1] * x.rank
    for axis, start, end in zip(distinct_axes(axes, x.rank), starts, ends, strict=True):
        if not 0 <= start <= end:  # Caffe2 refuses what ONNX would clamp
            return None
        first[axis], last[axis] = start, -1 if end >= _FAR else end
    return first, last


def _rearranged(g: Reader, x: Known, split: Known, order: Sequence[int], joined: Known) -> Known:
    return g("Reshape", g("Transpose", g("Reshape", x, split), axes=order), joined)


def _resized(
    g: Reader, x: Known, axes: Sequence[int | None], times: Sequence[int], over: Sequence[int]
) -> Known:
    """A shape with the sizes of x's `axes`, or 1 for None, each multiplied and divided."""
    sizes = g("Concat", g("Shape", x), ints([1]), axis=0)
    picked = g("Gather", sizes, ints([-1 if axis is None else axis for axis in axes]))
    return g("Div", g("Mul", picked, ints(times)), ints(over))


@rule("DepthToSpace")
def _depth_to_space(g: Reader, x: Known, *, blocksize: int, mode: str = "DCR") -> Known:
    b, joined = blocksize, _resized(g, x, range(4), [1, 1, blocksize, blocksize], [1, blocksize**2, 1, 1])
    if mode == "DCR":
        split = _resized(g, x, [0, None, None, 1, 2, 3], [1, b, b, 1, 1, 1], [1, 1, 1, b * b, 1, 1])
        return _rearranged(g, x, split, (0, 3, 4, 1, 5, 2), joined)
    split = _resized(g, x, [0, 1, None, None, 2, 3], [1, 1, b, b, 1, 1], [1, b * b, 1, 1, 1, 1])
    return _rearranged(g, x, split, (0, 1, 4, 2, 5, 3), joined)


@rule("SpaceToDepth")
def _space_to_depth(g: Reader, x: Known, *, blocksize: int, mode: str = "DCR") -> Known:
    b, order = blocksize, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    split = _resized(g, x, [0, 1, 2, None, 3, None], [1, 1, 1, b, 1, b], [1, 1, b, 1, b, 1])
    return _rearranged(g, x, split, order, _resized(g, x, range(4), [1, b * b, 1, 1], [1, 1, b, b]))
