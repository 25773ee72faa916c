"""Export rules for arithmetic, and for operators that move values about."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from recaffe.operators import require
from recaffe.operators.math.reductions import REDUCTIONS
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.writer import RULES, Rule, Writer, constant, element_type, ints, number, rule, spec

_LAST = np.iinfo(np.int64).max


def _renamed(kind: str, **arguments: str) -> Rule:
    """The same operator under another name. `arguments` maps ONNX's attributes to Caffe2's."""
    return lambda g, op, *inputs: g(kind, *inputs, **{k: getattr(op, v) for k, v in arguments.items()})


def _binary(kind: str) -> Rule:
    return lambda g, op, a, b: g(kind, a, _aligned(g, op, a, b))


def _aligned(g: Writer, op: Any, a: Value, b: Value) -> Value:
    """b in a shape under which ONNX broadcasts it as the operator would."""
    if not op.broadcast:
        return b
    if spec(b).size == 1:
        return g.reshaped(b, ()) if spec(b).ndim else b
    rank = spec(b).ndim
    missing = spec(a).ndim - op.first_axis(spec(a).ndim, rank) - rank
    if b.constant is not None or not missing:
        return g.reshaped(b, spec(b).shape + (1,) * missing) if missing else b
    return g("Unsqueeze", b, ints(range(rank, rank + missing)))


_SAME = """
    Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Max Mean Min Mish Not Reciprocal Relu Sigmoid Sign
    Sin Sinh Size Softplus Softsign Sqrt Tan Tanh
"""
_COPIES = ("Alias", "Copy", "NegateGradient", "OnnxCheckShape", "StopGradient")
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
    "NE": lambda g, op, a, b: g("Not", g("Equal", a, _aligned(g, op, a, b))),
    "Negative": _renamed("Neg"),
    "NumpyTile": lambda g, op, x, repeats: g("Tile", x, _as_int64(g, repeats)),
    "ReluN": lambda g, op, x: g("Clip", x, number(0, x), number(op.n, x)),
    "ResizeLike": lambda g, op, x, like: g.shaped_as(x, like),
    "Rsqrt": lambda g, op, x: g("Reciprocal", g("Sqrt", x)),
    "Selu": _renamed("Selu", alpha="alpha", gamma="scale"),
    "Sqr": lambda g, op, x: g("Mul", x, x),
    "Squeeze": lambda g, op, x: g("Squeeze", x, ints(sorted(set(op.dims)))) if op.dims else x,
    "Sum": lambda g, op, *terms: functools.reduce(functools.partial(g, "Add"), terms),
    "Swish": lambda g, op, x: g("Mul", x, g("Sigmoid", x)),
}


def _as_int64(g: Writer, x: Value) -> Value:
    if x.constant is not None:
        return ints(spec(x).data)
    return x if spec(x).dtype == np.int64 else g("Cast", x, to=element_type(np.int64))


@rule("Cast", "FloatToHalf", "HalfToFloat")
def _cast(g: Writer, op: Any, x: Value) -> Value:
    require(op.target.kind != "O", "ONNX writes numbers as other strings")
    return g("Cast", x, to=element_type(op.target))


@rule("Clip")
def _clip(g: Writer, op: Any, x: Value) -> Value:
    return g("Clip", x, *(None if bound is None else number(bound, x) for bound in (op.min, op.max)))


@rule("Pow")
def _pow(g: Writer, op: Any, a: Value, b: Value | None = None) -> Value:
    return g("Pow", a, number(op.exponent, a) if b is None else _aligned(g, op, a, b))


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
    missing = range(spec(condition).ndim, spec(a).ndim)
    return g("Where", g("Unsqueeze", condition, ints(missing)) if missing else condition, a, b)


@rule(*REDUCTIONS)
def _reduce(g: Writer, op: Any, x: Value, lengths: Value | None = None) -> Value:
    require(lengths is None, "ONNX's reductions take no lengths")
    axes = op.reduced_axes(spec(x).ndim)
    return g(f"Reduce{op.kind}", x, ints(axes), keepdims=int(getattr(op, "keepdims", 0))) if axes else x


@rule("ArgMax", "ArgMin")
def _arg_extreme(g: Writer, op: Any, x: Value) -> Value:
    return g(op.type_name, x, axis=op.axis, keepdims=int(op.keepdims))


@rule("TopK")
def _top_k(g: Writer, op: Any, x: Value, k: Value | None = None) -> Sequence[Value]:
    count = spec(g.outputs[0]).shape[op.axis]
    require(k is None or k.constant is not None, "k must be a constant")
    require(count <= spec(x).shape[op.axis], "k is larger than the axis")
    return g.several("TopK", 2, x, ints([count]), axis=op.axis)


@rule("Shape")
def _shape(g: Writer, op: Any, x: Value) -> Value:
    return g("Gather", g("Shape", x), ints(op.axes)) if op.axes else g("Shape", x)


@rule("Reshape")
def _reshape(g: Writer, op: Any, x: Value, shape: Value | None = None) -> Sequence[Value]:
    if op.allowzero or (op.allowzero is None and 0 in g.sizes.get(x, ())):  # a 0 is a size
        literal = (
            _as_int64(g, shape) if shape else ints(op.shape if op.allowzero else spec(g.outputs[0]).shape)
        )
        return g("Reshape", x, literal, allowzero=1), g("Shape", x)
    if shape is not None:
        return g("Reshape", x, _as_int64(g, shape)), g("Shape", x)
    # Next to a 0, spelling out what -1 stands for lets an empty batch through.
    sizes = zip(op.shape, g.sizes.get(g.outputs[0], op.shape))
    wanted = [size or -1 if n == -1 and 0 in op.shape else n for n, size in sizes]
    return g("Reshape", x, ints(wanted)), g("Shape", x)


@rule("Transpose", "NCHW2NHWC", "NHWC2NCHW")
def _transpose(g: Writer, op: Any, x: Value) -> Value:
    return g.transposed(x, op.permutation(spec(x).ndim))


@rule("Concat")
def _concat(g: Writer, op: Any, *parts: Value) -> Value:
    axis = op.joint_axis(spec(parts[0]).ndim + op.add_axis)
    return g("Concat", *(g("Unsqueeze", x, ints([axis])) if op.add_axis else x for x in parts), axis=axis)


@rule("Split")
def _split(g: Writer, op: Any, x: Value, sizes: Value | None = None) -> Sequence[Value]:
    axis = op.joint_axis(spec(x).ndim)
    cuts = _as_int64(g, sizes) if sizes else ints(op.split) if op.split else None
    equal = None if cuts else op.parts
    parts = g.several("Split", op.parts, x, *filter(None, [cuts]), axis=axis, num_outputs=equal)
    return [g("Squeeze", part, ints([axis])) for part in parts] if op.add_axis else parts


@rule("Slice")
def _slice(g: Writer, op: Any, x: Value, *bounds: Value) -> Value:
    # Caffe2 counts back from one past the end.
    if any(side.constant is None for side in bounds):
        axes = ints(range(spec(bounds[0]).size))
        past = g("Add", g("Gather", g("Shape", x), axes), ints([1]))
        sides = (_as_int64(g, side) for side in bounds)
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
    return g("Gather", x, _as_int64(g, indices), axis=op.axis)


@rule("Expand")
def _expand(g: Writer, op: Any, x: Value, shape: Value) -> Value:
    return g("Expand", x, g("Abs", _as_int64(g, shape)))  # -1 keeps a size, as 1 does


@rule("Tile")
def _tile(g: Writer, op: Any, x: Value, *settings: Value) -> Value:
    require(all(value.constant is not None for value in settings), "tiles and axis must be constants")
    sizes = zip(spec(g.outputs[0]).shape, spec(x).shape)
    return g("Tile", x, ints([tiled // n if n else 1 for tiled, n in sizes]))


@rule("ConstantFill", "ZerosLike")
def _fill(g: Writer, op: Any, like: Value, value: Value | None = None) -> Value:
    dtype = spec(g.outputs[0]).dtype
    require(value is None and dtype.kind != "O", "its value must be a number, given as an argument")
    shape = _as_int64(g, like) if getattr(op, "input_as_shape", False) else g("Shape", like)
    if getattr(op, "extra_shape", ()):
        shape = g("Concat", shape, ints(op.extra_shape), axis=0)
    filling = np.array([getattr(op, "value", 0) or 0]).astype(dtype)
    return g("ConstantOfShape", shape, value=numpy_helper.from_array(filling))
