"""Passes that do work on weights once, so that no run has to."""

from typing import NamedTuple

import numpy as np

from recaffe.operators import Array, Operator, Spec
from recaffe.operators.layout import Ordered
from recaffe.operators.math.binary import Add, Binary, Mul, Sub
from recaffe.operators.math.matrix import FC
from recaffe.operators.nn.convolution import Conv, ConvTranspose
from recaffe.operators.nn.normalization import AffineChannel, SpatialBN
from recaffe.operators.spec import FLOAT32, Shape, as_matrix, wide
from recaffe.operators.tensor.fills import Fill
from recaffe.operators.tensor.permutations import ChannelShuffle
from recaffe.runtime.graph.constants import Constant, Derived, array_of, sources
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.writing import can_be_filled

_MOST_SOURCES = 64


def fold_constant(graph: Graph, node: Node) -> bool:
    """Replace an operator whose inputs are all constants by fills. A fill stays as it is, being smaller."""
    is_fill = isinstance(node.op, Fill) and not node.inputs
    if not node.is_pure or node.bodies or is_fill or any(y.is_result or y.is_bound for y in node.outputs):
        return False
    inputs = [constant for value in node.inputs if (constant := graph.constant(value)) is not None]
    if len(inputs) < len(node.inputs):
        return False
    with node.origin.error_context():
        arrays = node.op(*map(array_of, inputs))
    if not all(can_be_filled(array) for value, array in zip(node.outputs, arrays) if value.uses):
        return False
    for value, array in zip(node.outputs, arrays):
        value.constant, value.producer = Tensor(np.array(array, order="C")), None
    fills = [value.producer for value in node.inputs]
    graph.remove(node)
    for source in fills:
        if source and not source.inputs and not any(value.is_needed for value in source.outputs):
            graph.remove(source)
    return True


def drop_known(graph: Graph, node: Node) -> bool:
    """Remove an operator if all that is needed of it is constant, or follows from shapes."""
    needed = [value for value in node.outputs if value.is_needed]
    known = [v for v in needed if v.constant is not None or (v.spec and v.spec.data is not None)]
    if not needed or known != needed or not node.is_pure or any(value.is_result for value in needed):
        return False
    for value in node.outputs:
        value.producer = None
    graph.remove(node)
    return True


def find_weights(graph: Graph, node: Node) -> bool:
    """Note which of a layer's parameters are constants, reshaped or scaled on the way or not."""
    for value in () if node.op.foldable else node.inputs[1:]:
        graph.constant(value)
    return False


class Affine(NamedTuple):
    """x * scale + bias along one axis of x, with constant vectors. Either may be missing."""

    x: Value
    scale: Constant | None
    bias: Constant | None


def _as_affine(graph: Graph, node: Node, rank: int, axis: int, channels: int) -> Affine | None:
    """What `node` does, if that is to scale and shift `axis` of a first input that has `rank` axes."""
    op = node.op
    if not isinstance(op, SpatialBN | AffineChannel | Mul | Add | Sub) or (
        isinstance(op, SpatialBN) and not op.is_test
    ):
        return None
    x, *parameters = node.inputs
    constants = [graph.constant(value) for value in parameters]
    specs = [spec for spec in map(graph.spec_of, parameters) if spec is not None]
    if None in constants or any(spec.dtype != FLOAT32 for spec in specs):
        return None
    if isinstance(op, Binary):
        if not (op.is_scalar(specs[0].shape, rank) or op.spread(specs[0].shape, rank) == {axis: channels}):
            return None
        vector = Derived(_vector, (constants[0], channels, -1 if isinstance(op, Sub) else 1))
        return Affine(x, vector, None) if isinstance(op, Mul) else Affine(x, None, vector)
    if axis != (1 if op.order == "NCHW" else rank - 1) or any(spec.size != channels for spec in specs):
        return None
    if isinstance(op, SpatialBN):
        return Affine(x, Derived(_batch_norm, (op, 0, *constants)), Derived(_batch_norm, (op, 1, *constants)))
    return Affine(x, *(Derived(_vector, (constant, channels, 1)) for constant in constants))


def _vector(values: Array, channels: int, sign: int) -> Array:
    return np.asarray(np.broadcast_to(values.ravel(), (channels,)) * values.dtype.type(sign))


def _batch_norm(op: SpatialBN, part: int, *parameters: Array) -> Array:
    return op.as_affine(*parameters)[part]


def _multiply_add(x: Array, scale: Array | None, bias: Array | None) -> Array:
    scaled = wide(x).ravel() * (1 if scale is None else scale)
    return np.asarray(scaled + (0 if bias is None else bias)).astype(x.dtype)


def _scaled_weights(op: Operator, w: Array, scale: Array) -> Array:
    """w, with the weights of each output channel multiplied by its scale."""
    if not isinstance(op, ConvTranspose):
        return np.asarray(w.reshape(len(scale), -1) * scale[:, None]).reshape(w.shape)
    grouped = op.to_nchw(w).reshape(op.group, len(w) // op.group, len(scale) // op.group, -1)
    return op.from_nchw((grouped * scale.reshape(op.group, 1, -1, 1)).reshape(op.to_nchw(w).shape))


def _shallow(graph: Graph, constant: Constant) -> Constant:
    """Work a constant out if it is deeply nested, as a long chain of folds would make it."""
    return Tensor(graph.read(constant)) if len(list(sources(constant))) > _MOST_SOURCES else constant


def _output_axis(op: Operator, w: Spec) -> tuple[int, int, int] | None:
    """The rank of a layer's output, its channel axis, and the number of channels."""
    if isinstance(op, Conv | ConvTranspose) and w.ndim > 2:
        return w.ndim, 1 if op.order == "NCHW" else w.ndim - 1, op.output_channels(w)
    if isinstance(op, FC) and op.axis >= 0 and abs(op.axis_w) <= w.ndim:
        return op.axis + 1, op.axis, as_matrix(w.shape, op.axis_w)[0]
    return None


def fold_into_layer(graph: Graph, node: Node) -> bool:
    """Fold a per-channel scale or shift into the weights of the Conv, ConvTranspose or FC before it."""
    layer = node.inputs[0].producer if node.inputs else None
    if (
        layer is None
        or not isinstance(layer.op, Conv | ConvTranspose | FC)
        or layer.outputs[0].sole_reader is not node
    ):
        return False
    x, w, *bias = layer.inputs
    if any(graph.constant(value) is None for value in layer.inputs[1:]) or not node.runs_with(layer):
        return False
    spec = graph.spec_of(w)
    axes = _output_axis(layer.op, spec) if spec and spec.size else None
    affine = _as_affine(graph, node, *axes) if axes else None
    if not (spec and axes and affine) or not graph.can_write_early(node.outputs[0]):
        return False
    if any(value.spec and value.spec.dtype != spec.dtype for value in node.inputs[1:]):
        return False

    def weight(suffix: str, shape: Shape, constant: Constant) -> Value:
        constant = _shallow(graph, constant)
        return Value(node.outputs[0].name + suffix, spec=spec.like(shape), constant=constant)

    if affine.scale is not None:
        w = weight("_w", spec.shape, Derived(_scaled_weights, (layer.op, w.constant, affine.scale)))
    shift = Derived(_multiply_add, (bias[0].constant, affine.scale, affine.bias)) if bias else affine.bias
    bias = [] if shift is None else [weight("_b", axes[2:], shift)]
    graph.set_inputs(layer, [x, w, *bias])
    graph.take_over(affine.x, node.outputs[0])
    graph.remove(node, layer)
    return True


def _reordered(w: Array, axis: int, grid: Shape) -> Array:
    """With the positions along `axis` set out in a grid, and read down its columns."""
    return w.take(np.arange(w.shape[axis]).reshape(grid).T.ravel(), axis)


def fold_shuffle(graph: Graph, node: Node) -> bool:
    """Leave a ChannelShuffle to the weights of an ungrouped Conv that reads it, or else that feeds it."""
    if not isinstance(op := node.op, ChannelShuffle):
        return False
    x, y = node.inputs[0], node.outputs[0]
    for layer in filter(None, (y.sole_reader, x.producer if x.sole_reader else None)):
        reads, parameters = layer is y.sole_reader, layer.inputs[1:]
        fits = isinstance(layer.op, Conv) and layer.op.group == 1 and layer.op.order == op.order
        if not (fits and node.runs_with(layer) and all(graph.constant(value) for value in parameters)):
            continue
        axis, grid = (1 if op.order == "NCHW" else -1, (-1, op.group)) if reads else (0, (op.group, -1))
        for k, value in enumerate(parameters[: 1 if reads else None]):
            constant = Derived(_reordered, (value.constant, axis, grid))
            parameters[k] = Value(f"{value.name}_shuffled", spec=graph.spec_of(value), constant=constant)
        graph.set_inputs(layer, [x if reads else layer.inputs[0], *parameters])
        if not reads:
            graph.take_over(x, y)
        graph.remove(node, layer)
        return True
    return False


def merge_affine(graph: Graph, node: Node) -> bool:
    """Turn test-mode SpatialBN, and any per-channel scales and shifts after it, into one AffineChannel."""
    spec, earlier = (node.inputs[0].spec, node.inputs[0].producer) if node.inputs else (None, None)
    follows = earlier and isinstance(earlier.op, AffineChannel) and earlier.outputs[0].sole_reader is node
    if earlier is None or not follows or not node.runs_with(earlier):
        earlier = None
    leader = (earlier or node).op
    if spec is None or not isinstance(leader, Ordered) or not (earlier or isinstance(leader, SpatialBN)):
        return False
    axes = spec.ndim, 1 if leader.order == "NCHW" else spec.ndim - 1, leader.split(spec)[1]
    affine, first = _as_affine(graph, node, *axes), earlier and _as_affine(graph, earlier, *axes)
    if affine is None or (earlier and not first) or not node.runs_with(node):
        return False
    if first:
        scale, bias = (first.scale, affine.scale, None), (first.bias, affine.scale, affine.bias)
        affine = Affine(first.x, *(_shallow(graph, Derived(_multiply_add, part)) for part in (scale, bias)))
    parameters = [Value("", spec=spec.like(axes[2:]), constant=constant) for constant in affine[1:]]
    merged = graph.add(
        AffineChannel(order=leader.order), [affine.x, *parameters], node.outputs, (earlier or node).origin
    )
    for old in filter(None, (earlier, node)):
        graph.remove(old, merged)
    return True
