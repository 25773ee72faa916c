"""Finding a normalization that an exporter spelled out in primitives, and putting the operator back.

One rule finds (x - mean) / sqrt(variance + epsilon), and a second the scale and shift that follow.
The primitives that nothing else reads are left for the removal of dead operators.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import Operator, Spec
from recaffe.operators.math.binary import Binary
from recaffe.operators.nn.normalization import GroupNorm, InstanceNorm, LayerNorm
from recaffe.operators.spec import Shape
from recaffe.operators.tensor.shapes import Reshape, View
from recaffe.runtime.graph.constants import Derived
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.passes.decomposition import GraphEmitter


class _Made(NamedTuple):
    op: Any
    inputs: list[Value]


class _Mean(NamedTuple):
    of: Value
    axes: Shape  # counted from the end, where that can be told
    kept: bool  # the reduced axes are still there, with size 1


def _made_by(value: Value, *types: str) -> _Made | None:
    node = value.producer
    while node and node.op.type_name == "StopGradient":
        node = (value := node.inputs[0]).producer
    matches = node and node.op.type_name in types and node.outputs[0] is value
    return _Made(node.op, node.inputs) if node and matches else None


def _either_way(made: _Made | None) -> Iterator[tuple[Value, Value]]:
    """The two operands, and the same swapped unless the old broadcasting rule fixes their order."""
    if made and len(made.inputs) == 2:
        yield made.inputs[0], made.inputs[1]
        if not getattr(made.op, "broadcast", False):
            yield made.inputs[1], made.inputs[0]


def _mean(value: Value) -> _Mean | None:
    made = _made_by(value, "ReduceMean", "ReduceBackMean")
    if made is None or len(made.inputs) > 1:
        return None
    op, (x,) = made
    if op.type_name == "ReduceBackMean":
        return _Mean(x, tuple(range(-op.num_reduce_dim, 0)), False)
    axes = [axis - x.spec.ndim for axis in op.reduced_axes(x.spec.ndim)] if x.spec else sorted(set(op.axes))
    return _Mean(x, tuple(axes), op.keepdims)


def _lines_up(op: Binary, mean: _Mean) -> bool:
    """Whether `op` broadcasts a statistic back along the axes that it was taken over."""
    from_first = op.broadcast and op.axis == 0 and not op.axis_str
    if mean.kept:
        return not op.broadcast or from_first or (op.axis == -1 and not op.axis_str)
    return from_first and _is_trailing(mean.axes)


def _is_trailing(axes: Shape) -> bool:
    return bool(axes) and axes == tuple(range(-len(axes), 0))


def _centring(value: Value) -> _Mean | None:
    """The mean, if `value` is x less its own."""
    made = _made_by(value, "Sub")
    mean = _mean(made.inputs[1]) if made else None
    return mean if made and mean and mean.of is made.inputs[0] and _lines_up(made.op, mean) else None


def _power_base(value: Value, exponent: float, name: str) -> Value | None:
    """x, if `value` is x to that power, by Pow or by the operator called `name`."""
    made = _made_by(value, "Pow", name)
    return made.inputs[0] if made and getattr(made.op, "exponent", exponent) == exponent else None


def _squared(value: Value) -> Value | None:
    made = _made_by(value, "Mul")
    return made.inputs[0] if made and made.inputs[0] is made.inputs[1] else _power_base(value, 2, "Sqr")


def _is_variance(value: Value, mean: _Mean) -> bool:
    """As the mean squared distance from the mean, or as the mean square less the squared mean."""
    difference = _made_by(value, "Sub")
    outer = _mean(difference.inputs[0] if difference else value)
    base = _squared(outer.of) if outer and outer[1:] == mean[1:] else None
    if difference and base:
        root = _squared(difference.inputs[1])
        return base is mean.of and root is not None and _mean(root) == mean
    return base is not None and _centring(base) == mean


def scalar_constant(graph: Graph, value: Value, beside: Value) -> float | None:
    """The one number that `value` holds, if adding it leaves the shape of `beside` as it is."""
    fill, scaled = _made_by(value, "ConstantFill"), _made_by(value, "Scale")
    if fill and fill.inputs == [beside] and not fill.op.extra_shape and not fill.op.input_as_shape:
        return float(fill.op.value or 0)
    ones = _made_by(scaled.inputs[0], "Pow") if scaled and not scaled.op.bias else None
    if scaled and ones and ones.op.exponent == 0:
        stopped = ones.inputs[0].producer
        return (
            float(scaled.op.scale)
            if stopped and isinstance(stopped.op, View) and stopped.inputs == [beside]
            else None
        )
    constant, spec = graph.constant(value), graph.spec_of(value)
    single = spec is not None and spec.size == 1 and spec.ndim <= (beside.spec.ndim if beside.spec else 1)
    return float(graph.read(constant).item()) if constant is not None and single else None


def _epsilon(graph: Graph, value: Value, mean: _Mean) -> float | None:
    """What was added to the variance to give `value`."""
    if _is_variance(value, mean):
        return 0.0
    scaled = _made_by(value, "Scale")
    if scaled and scaled.op.scale == 1 and _is_variance(scaled.inputs[0], mean):
        return float(scaled.op.bias)
    for variance, other in _either_way(_made_by(value, "Add", "Sum")):
        if _is_variance(variance, mean):
            return scalar_constant(graph, other, variance)
    return None


def _under_the_root(node: Node, factor: Value) -> Value | None:
    """v, if the node divides by sqrt(v) when its other operand is `factor`."""
    if node.op.type_name == "Div":
        return _power_base(factor, 0.5, "Sqrt") if factor is node.inputs[1] else None
    root = _power_base(factor, -1, "Reciprocal")
    return _power_base(root, 0.5, "Sqrt") if root else _power_base(factor, -0.5, "Rsqrt")


def recognize_standardizing(graph: Graph, node: Node) -> bool:
    """Replace (x - mean) / sqrt(variance + epsilon) by a LayerNorm, or by an InstanceNorm if channels
    are last.
    """
    if node.op.type_name not in ("Mul", "Div") or not isinstance(node.op, Binary) or not node.runs_with(node):
        return False
    for centred, factor in _either_way(_Made(node.op, node.inputs)):
        mean, inner = _centring(centred), _under_the_root(node, factor)
        epsilon = _epsilon(graph, inner, mean) if mean and inner and _lines_up(node.op, mean) else None
        if mean is None or epsilon is None or epsilon < 0 or not graph.can_write_early(mean.of):
            continue
        g, x = GraphEmitter(graph, node), mean.of
        if _is_trailing(mean.axes):
            g.replace(g.emit(LayerNorm(axis=mean.axes[0], epsilon=epsilon), x, outputs=3))
            return True
        if x.spec and x.spec.ndim > 2 and mean.axes == tuple(range(1 - x.spec.ndim, -1)):
            vector = x.spec.like(x.spec.shape[-1:])
            unit = [
                Value("", spec=vector, constant=Derived(make, (vector.shape, vector.dtype)))
                for make in (np.ones, np.zeros)
            ]
            g.replace(g.emit(InstanceNorm(order="NHWC", epsilon=epsilon), x, *unit))
            return True
    return False


def _is_plain(norm: Node) -> bool:
    """Whether it is a normalization that neither scales nor shifts, and whose statistics nobody reads."""
    makers = [x.constant.function if isinstance(x.constant, Derived) else None for x in norm.inputs[1:]]
    plain = isinstance(norm.op, LayerNorm | InstanceNorm) and makers in ([], [np.ones, np.zeros])
    return plain and not any(value.is_needed for value in norm.outputs[1:])


def _groups(norm: Node, view: Node | None) -> int | None:
    """G, if the norm is over the last axis of Reshape(x, [0, G, -1]), which `view` undoes.

    G is 0 for each channel.
    """
    there = norm.inputs[0].producer
    if not (view and there and isinstance(there.op, Reshape) and isinstance(view.op, Reshape)):
        return None
    shape, undone = there.op.shape or (), len(view.inputs) == 2 and view.inputs[1:] == there.outputs[1:]
    fits = (
        isinstance(norm.op, LayerNorm)
        and norm.op.axis in (-1, 2)
        and len(shape) == 3
        and shape[::2] == (0, -1)
    )
    return shape[1] if undone and fits and shape[1] >= 0 else None


def _with_affine(norm: Node, y: Spec, spread: dict[int, int]) -> Operator | None:
    """The operator that does `norm` on a tensor like y, then scales and shifts along the axes in `spread`."""
    op, x = norm.op, norm.inputs[0].spec
    if isinstance(op, InstanceNorm):
        return op if x == y and op.order == "NHWC" and spread == {y.ndim - 1: y.shape[-1]} else None
    assert isinstance(op, LayerNorm)
    width = math.prod(x.shape[op.axis :]) if x else -1
    if y.ndim > 2 and spread == {1: y.shape[1]} and math.prod(y.shape[2:]) == width:
        return InstanceNorm(epsilon=op.epsilon)
    axis = min(spread, default=0)
    if (
        spread == {k: n for k, n in enumerate(y.shape) if k >= axis and n != 1}
        and math.prod(spread.values()) == width
    ):
        return op.replace(axis=axis - y.ndim, elementwise_affine=True)
    return None


def absorb_norm_affine(graph: Graph, node: Node) -> bool:
    """Take the Mul and Add after a plain normalization into it. A reshape between them moves in front."""
    add = _Made(node.op, node.inputs) if node.op.type_name == "Add" and node.runs_with(node) else None
    for scaled, bias in _either_way(add):
        mul = _made_by(scaled, "Mul") if scaled.sole_reader else None
        for unit, scale in _either_way(mul):
            view = (
                unit.producer
                if unit.producer and type(unit.producer.op).__name__ in ("Reshape", "Flatten")
                else None
            )
            source = view.inputs[0] if view else unit
            norm = source.producer
            plain = norm and _is_plain(norm) and unit.sole_reader and source.sole_reader
            if (
                add
                and mul
                and norm
                and plain
                and _fuse(graph, node, norm, view, [(mul.op, scale), (add.op, bias)])
            ):
                return True
    return False


def _fuse(graph: Graph, last: Node, norm: Node, view: Node | None, steps: list[tuple[Binary, Value]]) -> bool:
    g, x, groups = GraphEmitter(graph, last), norm.inputs[0], _groups(norm, view)
    y, specs = (view or norm).outputs[0].spec, [graph.spec_of(value) for _, value in steps]
    assert isinstance(norm.op, LayerNorm | InstanceNorm)
    spreads = [op.spread(spec.shape, y.ndim) if y and spec else None for (op, _), spec in zip(steps, specs)]
    # With no shapes to go by, only the old broadcasting rule says that a vector is per channel.
    sizes = {
        spec.size if spec and spec.ndim == 1 and op.broadcast and op.axis == 1 else 0
        for (op, _), spec in zip(steps, specs)
    }
    channels = (
        y.shape[1]
        if y and y.ndim > 1 and spreads == [{1: y.shape[1]}] * 2
        else max(sizes) * (not y and len(sizes) == 1)
    )
    op: Operator | None = None
    if groups is not None and x.producer and channels > 1 and channels % (groups or 1) == 0:
        x, view = x.producer.inputs[0], None
        op = (
            GroupNorm(group=groups, epsilon=norm.op.epsilon)
            if groups
            else InstanceNorm(epsilon=norm.op.epsilon)
        )
    elif y and spreads[0] and spreads[0] == spreads[1]:
        op = _with_affine(norm, y, spreads[0])
    if op is None or not graph.can_write_early(x):
        return False
    if view:
        x = g.emit(view.op, x, *view.inputs[1:], outputs=len(view.outputs))[0]
    vectors = [
        value if not spec or spec.ndim == 1 else g.emit(Reshape(shape=(-1,)), value, outputs=2)[0]
        for (_, value), spec in zip(steps, specs)
    ]
    g.replace(g.emit(op, x, *vectors, outputs=3 if isinstance(op, LayerNorm) else 1))
    return True
