"""Export rules for arithmetic, and for operators that move values about."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from recaffe.operators import Spec, require
from recaffe.operators.math.reductions import REDUCTIONS
from recaffe.operators.spec import FLOAT32, INT32, INT64
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.writer import (
    RULES,
    Rule,
    Writer,
    constant,
    dtype_of,
    element_type,
    ints,
    number,
    rule,
    spec,
)

_LAST = np.iinfo(np.int64).max


def _renamed(kind: str, **arguments: str) -> Rule:
    """The same operator under another name. `arguments` maps ONNX's attributes to Caffe2's."""
    return lambda g, op, *inputs: g(kind, *inputs, **{k: getattr(op, v) for k, v in arguments.items()})


def _binary(kind: str) -> Rule:
    return lambda g, op, a, b: g(kind, a, aligned(g, op, a, b))


def aligned(g: Writer, op: Any, a: Value, b: Value) -> Value:
    """b in a shape under which ONNX broadcasts it as the operator would."""
    if not op.broadcast:
        return b
    if all(size == 1 for size in g.sizes[b]):
        return g.reshaped(b, ()) if spec(b).ndim else b
    rank = spec(b).ndim
    missing = spec(a).ndim - op.first_axis(spec(a).ndim, rank) - rank
    if b.constant is not None or not missing:
        return g.reshaped(b, spec(b).shape + (1,) * missing) if missing else b
    return g("Unsqueeze", b, ints(range(rank, rank + missing)))


_SAME = """
    Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Max Mean Min Mish Not Reciprocal Relu Sigmoid
    Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh
"""
_COPIES = ("Alias", "AliasWithName", "Copy", "NegateGradient", "OnnxCheckShape", "StopGradient")
_COMPARISONS = dict(EQ="Equal", LT="Less", LE="LessOrEqual", GT="Greater", GE="GreaterOrEqual")

RULES |= {name: _renamed(name) for name in _SAME.split()}
RULES |= {name: _renamed(name, alpha="alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu")}
RULES |= {name: _binary(name) for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")}
RULES |= {name: _binary(kind) for name, kind in _COMPARISONS.items()}
RULES |= {name: lambda g, op, x, *_: x for name in _COPIES}
RULES |= {
    "Cube": lambda g, op, x: g("Mul", g("Mul", x, x), x),
    "ExpandDims": lambda g, op, x: g("Unsqueeze", x, ints(sorted(set(op.dims)))) if op.dims else x,
    "Flatten": _renamed("Flatten", axis="axis"),
    "FlattenToVec": lambda g, op, x: g.reshaped(x, [-1]),
    "Gelu": lambda g, op, x: g("Gelu", x, approximate="tanh" if op.fast_gelu else "none"),
    "HardSigmoid": _renamed("HardSigmoid", alpha="alpha", beta="beta"),
    "IsEmpty": lambda g, op, x: g("Equal", g("Size", x), ints(0)),
    "IsNaN": lambda g, op, x: g.cast(g("IsNaN", x), np.uint8),
    "NE": lambda g, op, a, b: g("Not", g("Equal", a, aligned(g, op, a, b))),
    "Negative": _renamed("Neg"),
    "NumpyTile": lambda g, op, x, repeats: g("Tile", x, g.cast(repeats, INT64)),
    "ReluN": lambda g, op, x: g("Clip", x, number(0, x), number(op.n, x)),
    "ResizeLike": lambda g, op, x, like: g.shaped_as(x, like),
    "Rsqrt": lambda g, op, x: g("Reciprocal", g("Sqrt", x)),
    "Selu": _renamed("Selu", alpha="alpha", gamma="scale"),
    "Sqr": lambda g, op, x: g("Mul", x, x),
    "Squeeze": lambda g, op, x: g("Squeeze", x, ints(sorted(set(op.dims)))) if op.dims else x,
    "Sum": lambda g, op, *terms: functools.reduce(functools.partial(g, "Add"), terms),
    "Swish": lambda g, op, x: g("Mul", x, g("Sigmoid", x)),
}


@rule("Cast", "FloatToHalf", "HalfToFloat")
def _cast(g: Writer, op: Any, x: Value) -> Value:
    require(op.target.kind != "O", "ONNX writes numbers as other strings")
    return g("Cast", x, to=element_type(op.target))


@rule("HasElements")
def _has_elements(g: Writer, op: Any, *tensors: Value) -> Value:
    return g("Greater", g("Max", *(g("Size", x) for x in tensors)), 0)


@rule("Clip")
def _clip(g: Writer, op: Any, x: Value) -> Value:
    return g("Clip", x, *(None if bound is None else number(bound, x) for bound in (op.min, op.max)))


@rule("Pow")
def _pow(g: Writer, op: Any, a: Value, b: Value | None = None) -> Value:
    return g("Pow", a, number(op.exponent, a) if b is None else aligned(g, op, a, b))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(g: Writer, op: Any, a: Value, b: Value) -> Value:
    kind = op.type_name.removeprefix("Bitwise") if dtype_of(a).kind == "b" else op.type_name
    return g(kind, a, aligned(g, op, a, b))


@rule("Log1p")
def _log1p(g: Writer, op: Any, x: Value) -> Value:
    """The logarithm of the rounded sum, scaled by how far rounding moved x."""
    total = g("Add", x, number(1, x))
    rounded = g("Sub", total, number(1, x))
    ratio = g("Where", g("Equal", rounded, x), number(1, x), g("Div", x, rounded))
    return g("Where", g("Equal", rounded, number(0, x)), x, g("Mul", g("Log", total), ratio))


@rule("OnnxMod")
def _remainder(g: Writer, op: Any, a: Value, b: Value) -> Value:
    b = aligned(g, op, a, b)
    if op.fmod or dtype_of(a).kind != "f":
        return g("Mod", a, b, fmod=int(op.fmod))
    # In this opset, that of floats can only have a's sign.
    rest = g("Mod", a, b, fmod=1)
    is_opposite = g("Less", g("Mul", g("Sign", rest), g("Sign", b)), number(0, a))
    return g("Where", is_opposite, g("Add", rest, b), rest)


@rule("Scale")
def _scale(g: Writer, op: Any, x: Value) -> Value:
    y = g("Mul", x, number(op.scale, x))
    return g("Add", y, number(op.shift, x)) if op.shift else y


@rule("Dropout")
def _dropout(g: Writer, op: Any, x: Value) -> Value:
    require(op.is_test, "it is training; export a net built with is_test=1")
    return g("Dropout", x, constant(np.float32(op.ratio)))


@rule("Where")
def _where(g: Writer, op: Any, condition: Value, a: Value, b: Value) -> Value:
    missing = range(1, spec(a).ndim) if op.broadcast_on_rows else ()
    return g("Where", g("Unsqueeze", condition, ints(missing)) if missing else condition, a, b)


@rule(*REDUCTIONS)
def _reduce(g: Writer, op: Any, x: Value, lengths: Value | None = None) -> Value:
    require(lengths is None, "ONNX's reductions take no lengths")
    axes = op.reduced_axes(spec(x).ndim) if x.spec or not getattr(op, "axes", ()) else op.axes
    return g(f"Reduce{op.kind}", x, ints(axes), keepdims=int(getattr(op, "keepdims", 0))) if axes else x


@rule("ArgMax", "ArgMin")
def _arg_extreme(g: Writer, op: Any, x: Value) -> Value:
    return g(op.type_name, x, axis=op.axis, keepdims=int(op.keepdims))


@rule("TopK")
def _top_k(g: Writer, op: Any, x: Value, k: Value | None = None) -> Sequence[Value]:
    count, size = g.reshaped(g.cast(k or ints(op.k), INT64), [1]), g.sizes[x][op.axis]
    if count.constant is not None and size is not None and spec(count).values()[0] <= size:
        return g.several("TopK", 2, x, count, axis=op.axis)
    # Past the end of the axis, Caffe2 pads.
    found = g("Min", count, g("Gather", g("Shape", x), [op.axis]))
    pads, sizes = g("Concat", [0], g("Sub", count, found), axis=0), list(g.sizes[x])
    sizes[op.axis] = None
    results = zip(g.several("TopK", 2, x, found, axis=op.axis), (number(0, x), ints(-1)))
    return [g.described(g("Pad", y, pads, fill, [op.axis]), dtype_of(fill), sizes) for y, fill in results]


@rule("Range")
def _range(g: Writer, op: Any, *bounds: Value) -> Value:
    given = [number(0, bounds[0])] * (len(bounds) == 1) + [*bounds, number(1, bounds[0])]
    dtype = dtype_of(bounds[0])
    wide = dtype if dtype.itemsize >= 4 else FLOAT32 if dtype.kind == "f" else INT32  # ONNX counts in no less
    y = g("Range", *(g.cast(x if g.sizes.get(x) == () else g.reshaped(x, ()), wide) for x in given[:3]))
    return y if wide == dtype else g.cast(y, dtype)


@rule("Shape")
def _shape(g: Writer, op: Any, x: Value) -> Value:
    return g("Gather", g("Shape", x), ints(op.axes)) if op.axes else g("Shape", x)


@rule("Reshape")
def _reshape(g: Writer, op: Any, x: Value, shape: Value | None = None) -> Sequence[Value]:
    if op.allowzero or (op.allowzero is None and 0 in g.sizes.get(x, ())):  # a 0 is a size
        literal = (
            g.cast(shape, INT64) if shape else ints(op.shape if op.allowzero else spec(g.outputs[0]).shape)
        )
        return g("Reshape", x, literal, allowzero=1), g("Shape", x)
    if shape is not None:
        return g("Reshape", x, g.cast(shape, INT64)), g("Shape", x)
    # Next to a 0, spelling out what -1 stands for lets an empty batch through.
    sizes = zip(op.shape, g.sizes.get(g.outputs[0], op.shape))
    wanted = [size or -1 if n == -1 and 0 in op.shape else n for n, size in sizes]
    return g("Reshape", x, ints(wanted)), g("Shape", x)


@rule("Transpose", "NCHW2NHWC", "NHWC2NCHW")
def _transpose(g: Writer, op: Any, x: Value) -> Value:
    return g.transposed(x, getattr(op, "axes", ()) or op.permutation(spec(x).ndim))


@rule("Concat")
def _concat(g: Writer, op: Any, *parts: Value) -> Value:
    axis = op.joint_axis(spec(parts[0]).ndim + op.add_axis) if op.axis is None or parts[0].spec else op.axis
    return g("Concat", *(g("Unsqueeze", x, ints([axis])) if op.add_axis else x for x in parts), axis=axis)


@rule("Split")
def _split(g: Writer, op: Any, x: Value, sizes: Value | None = None) -> Sequence[Value]:
    axis = op.joint_axis(spec(x).ndim) if op.axis is None or x.spec else op.axis
    cuts = g.cast(sizes, INT64) if sizes else ints(op.split) if op.split else None
    equal = None if cuts else op.parts
    parts = g.several("Split", op.parts, x, *filter(None, [cuts]), axis=axis, num_outputs=equal)
    if op.add_axis:
        return [g("Squeeze", part, [axis]) for part in parts]
    for part in parts if x.spec else ():
        g.described(part, dtype_of(x), [None if k == axis else n for k, n in enumerate(g.sizes[x])])
    return parts


@rule("Slice")
def _slice(g: Writer, op: Any, x: Value, *bounds: Value) -> Value:
    # Caffe2 counts back from one past the end.
    if any(side.constant is None for side in bounds):
        axes = ints(range(spec(bounds[0]).size))
        past = g("Add", g("Gather", g("Shape", x), axes), ints([1]))
        sides = (g.cast(side, INT64) for side in bounds)
        return g(
            "Slice", x, *(g("Where", g("Less", n, ints([0])), g("Add", n, past), n) for n in sides), axes
        )
    starts, ends = (
        [_LAST if n == -1 else n + (n < 0) for n in side]
        for side in [spec(side).values() for side in bounds] or (op.starts, op.ends)
    )
    return g("Slice", x, ints(starts), ints(ends), ints(range(len(starts)))) if starts else x


@rule("Gather", "BatchGather")
def _gather(g: Writer, op: Any, x: Value, indices: Value) -> Value:
    require(not op.match_outer, "ONNX's Gather has no match_outer")
    return g("Gather", x, g.cast(indices, INT64), axis=op.axis)


@rule("Expand")
def _expand(g: Writer, op: Any, x: Value, shape: Value) -> Value:
    return g("Expand", x, g("Abs", g.cast(shape, INT64)))  # -1 keeps a size, as 1 does


@rule("Tile")
def _tile(g: Writer, op: Any, x: Value, *settings: Value) -> Value:
    require(all(value.constant is not None for value in settings), "tiles and axis must be constants")
    return g("Tile", x, ints(op.counts(spec(x).ndim, *map(spec, settings))))


def _filled_shape(g: Writer, op: Any, like: Value | None) -> Value:
    if like is None:
        return ints(op.shape)
    shape = g.cast(like, INT64) if op.input_as_shape else g("Shape", like)
    return g("Concat", shape, ints(op.extra_shape), axis=0) if op.extra_shape else shape


def _with_filled_rank(g: Writer, op: Any, y: Value, like: Value | None) -> Value:
    if like and op.input_as_shape and (rank := g.sizes.get(like, [None])[0]) is not None:
        g.described(y, op.element, [*[None] * rank, *op.extra_shape])
    return y


def _full(g: Writer, shape: Value, value: Any, dtype: Any) -> Value:
    require(dtype.kind != "O", "ONNX cannot fill with strings")
    return g("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([value]).astype(dtype)))


RULES["ZerosLike"] = lambda g, op, like: _full(g, g("Shape", like), 0, dtype_of(like))


@rule("ConstantFill")
def _fill(g: Writer, op: Any, like: Value, value: Value | None = None) -> Value:
    dtype = op.element if op.input_as_shape else op.infer(Spec((), dtype_of(like))).dtype
    require(value is None, "its value must be given as an argument")
    return _with_filled_rank(g, op, _full(g, _filled_shape(g, op, like), op.value or 0, dtype), like)


@rule("UniformFill", "GaussianFill")
def _random(g: Writer, op: Any, like: Value | None = None, *bounds: Value) -> Value:
    require(not bounds, "its bounds must be given as arguments")
    zeros, seed = _full(g, _filled_shape(g, op, like), 0, FLOAT32), _seed(g.outputs[0])
    if op.type_name == "UniformFill":
        y = g("RandomUniformLike", zeros, low=float(op.min), high=float(op.max), seed=seed)
    else:
        y = g("RandomNormalLike", zeros, mean=float(op.mean), scale=float(op.std), seed=seed)
    return _with_filled_rank(g, op, y if op.element == FLOAT32 else g.cast(y, op.element), like)


def _seed(y: Value) -> float | None:
    """An imported seed is the bits of a float, which as a rule is a whole number."""
    if not y.producer or not (device := y.producer.origin.device).HasField("random_seed"):
        return None
    imported = float(np.uint32(device.random_seed).view(np.float32))
    return imported if imported.is_integer() and abs(imported) < 2**32 else float(device.random_seed)
