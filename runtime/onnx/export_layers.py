"""Export rules for the layers of a net: matrix products, and operators on images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import require
from recaffe.operators.layout import SAME, VALID, Ordered, per_axis
from recaffe.operators.nn.rescaling import LEAST_LENGTH
from recaffe.operators.spec import FLOAT32, INT32, INT64, Shape
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.writer import Operand, Writer, constant, dtype_of, ints, number, rule, spec


def _first(g: Writer, op: Ordered, x: Value) -> Value:
    """x with its channels first, which is the only order that ONNX has."""
    if op.order == "NCHW":
        return x
    rank = spec(x).ndim
    return g.transposed(x, (0, rank - 1, *range(1, rank - 1)))


def _layer(g: Writer, op: Ordered, kind: str, x: Value, *others: Operand, **attributes: Any) -> Value:
    """A node on x's channels, with its result in the operator's order."""
    return _back(g, op, g(kind, _first(g, op, x), *others, **attributes), x)


def _back(g: Writer, op: Ordered, y: Value, x: Value) -> Value:
    return y if op.order == "NCHW" else g.transposed(y, (0, *range(2, spec(x).ndim), 1))


def _vectors(g: Writer, values: Sequence[Value]) -> list[Value]:
    """Caffe2 takes a parameter in any shape that has the right size."""
    return [x if spec(x).ndim == 1 else g.reshaped(x, [-1]) for x in values]


def _per_channel(g: Writer, op: Ordered, values: Value, x: Value) -> Value:
    is_shared = all(size == 1 for size in g.sizes[values])
    return g.reshaped(values, (1,) if is_shared else op.channel_shape(-1, spec(x).ndim))


@rule("FC", "FCTransposed")
def _fully_connected(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    weights, is_turned = g.matrix(w, op.axis_w), op.type_name == "FC"
    axis = op.axis % x.spec.ndim if x.spec and op.axis < 0 else op.axis
    if axis != 1 and axis == (x.spec.ndim - 1 if x.spec else -1) and weights.constant is not None:
        y = g("MatMul", x, g.transposed(weights, (1, 0)) if is_turned else weights)
        return g("Add", y, *_vectors(g, bias)) if bias else y
    y = g("Gemm", g.matrix(x, op.axis), weights, *_vectors(g, bias), transB=int(is_turned))
    if axis == 1:
        return y
    width = [known.shape[-1]] if (known := g.outputs[0].spec) else g("Shape", y, start=1)
    return g.reshaped_to(y, g("Shape", x, end=op.axis), width)


@rule("ElementwiseLinear")
def _elementwise_linear(g: Writer, op: Any, x: Value, w: Value, b: Value) -> Value:
    return g.shaped_as(g("Add", g("Mul", g.matrix(x, op.axis), w), b), x)


@rule("MatMul")
def _matrix_product(g: Writer, op: Any, a: Value, b: Value, like: Value | None = None) -> Value:
    y = g("Gemm", g.matrix(a, op.axis_a), g.matrix(b, op.axis_b), transA=op.trans_a, transB=op.trans_b)
    return g.shaped_as(y, like) if like else y


@rule("BatchMatMul")
def _batch_product(g: Writer, op: Any, a: Value, b: Value) -> Value:
    def factor(x: Value, turned: bool) -> Value:
        axes = list(range(spec(x).ndim if turned else 0))
        return g.transposed(x, axes[:-2] + axes[-2:][::-1])

    y = g("MatMul", factor(a, op.trans_a), factor(b, op.trans_b))
    return g.reshaped(y, [1]) if all(x.spec and x.spec.ndim == 1 for x in (a, b)) else y


@rule("Softmax")
def _softmax(g: Writer, op: Any, x: Value) -> Value:
    axis = op.axis % spec(x).ndim if x.spec else op.axis
    if op.axis == -1 or (x.spec and all(size == 1 for size in g.sizes[x][axis + 1 :])):
        return g("Softmax", x, axis=axis)
    return g.shaped_as(g("Softmax", g.matrix(x, axis)), x)


def _sliding(kernel: Shape, stride: Shape, dilation: Shape) -> dict[str, Any]:
    return dict(kernel_shape=kernel, strides=stride, dilations=dilation if max(dilation) > 1 else None)


def _window(g: Writer, op: Any, x: Value, rank: int, weights: Shape | None = None) -> dict[str, Any]:
    """The attributes of a convolution or a pool."""
    steps = op.steps(rank, weights)
    if not op.legacy_pad:
        return _sliding(*steps) | {"pads": [n for side in op.padding(rank) for n in side]}
    first = 2 if op.order == "NCHW" else 1
    if None in g.sizes[x][first : first + rank] and (padding := _padding_for_any_size(op, *steps)):
        return _sliding(*steps) | padding
    # Legacy padding becomes the explicit padding that it comes to at this size.
    window = op.window(op.split(spec(x))[2], weights)
    after = [max(0, reach - before - n) for reach, before, n in zip(window.reach, window.before, window.size)]
    inside = weights or all((window.positions(axis) >= 0).any(1).all() for axis in range(rank))
    require(inside, "a window lies wholly in the padding")
    return _sliding(*steps) | {"pads": [*window.before, *after]}


def _padding_for_any_size(op: Any, kernel: Shape, stride: Shape, dilation: Shape) -> dict[str, Any] | None:
    spans, before = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)], op.padding(len(kernel))[0]
    if op.legacy_pad == VALID:
        return {"auto_pad": "VALID"}
    if any(step > span for step, span in zip(stride, spans)):
        return None
    if op.legacy_pad == SAME:  # which runtimes do not combine with dilation
        return {"auto_pad": "SAME_UPPER"} if max(dilation) == 1 and max(stride) > 1 else None
    # Rounding up is padding more behind, short of a window that would start in the padding.
    return {"pads": [*before, *(min(b + step, span) - 1 for b, step, span in zip(before, stride, spans))]}


def _kernel(op: Any, w: Value) -> Shape:
    return op.split(spec(w))[2]  # type: ignore[no-any-return]


@rule("Conv")
def _convolution(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    settings = _window(g, op, x, spec(w).ndim - 2, _kernel(op, w))
    return _layer(g, op, "Conv", x, _first(g, op, w), *_vectors(g, bias), group=op.group, **settings)


@rule("OnnxConvInteger")
def _integer_convolution(g: Writer, op: Any, x: Value, w: Value, *zeros: Value) -> Value:
    settings = _window(g, op, x, spec(w).ndim - 2, _kernel(op, w))
    return g("ConvInteger", x, w, *map(g.single, zeros), group=op.group, **settings)


@rule("ConvTranspose")
def _transposed_convolution(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    rank = spec(w).ndim - 2
    settings = _sliding(*op.steps(rank, _kernel(op, w))) | dict(
        pads=[0] * 2 * rank if op.legacy_pad else [n for side in op.padding(rank) for n in side],
        output_padding=per_axis("adj", rank, op.adjs, op.adj, (op.adj_h, op.adj_w), 0),
    )
    return _layer(g, op, "ConvTranspose", x, _first(g, op, w), *_vectors(g, bias), group=op.group, **settings)


@rule("MaxPool", "AveragePool", "LpPool")
def _pool(g: Writer, op: Any, x: Value) -> Value:
    settings = {}
    if op.type_name == "LpPool":
        require(op.p == int(op.p), f"ONNX needs a whole number for p, not {op.p}")
        settings["p"] = int(op.p)
    if op.global_pooling:
        return _layer(g, op, f"Global{op.type_name}", x, **settings)
    if op.type_name == "AveragePool":
        settings["count_include_pad"] = int(op.count_include_pad)
    return _layer(g, op, op.type_name, x, **settings, **_window(g, op, x, spec(x).ndim - 2))


@rule("MaxPoolWithIndex")
def _pool_with_index(g: Writer, op: Any, x: Value) -> Sequence[Value]:
    require(not op.global_pooling, "ONNX's global pools give no indices")
    planes = _first(g, op, x)
    y, index = g.several("MaxPool", 2, planes, **_window(g, op, x, spec(x).ndim - 2))
    index = g("Mod", index, g("ReduceProd", g("Shape", planes, start=2)))  # ONNX counts through all of x
    return _back(g, op, y, x), _back(g, op, g.cast(index, INT32), x)


@rule("LRN")
def _local_response(g: Writer, op: Any, x: Value) -> Value:
    return _layer(g, op, "LRN", x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)


@rule("SpatialBN")
def _batch_norm(g: Writer, op: Any, x: Value, *parameters: Value) -> Value:
    require(op.is_test, "it is training; export a net built with is_test=1")
    return _layer(g, op, "BatchNormalization", x, *_vectors(g, parameters), epsilon=op.epsilon)


@rule("InstanceNorm")
def _instance_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Value:
    require(spec(x).ndim > 2, "x needs a spatial axis")
    return _layer(g, op, "InstanceNormalization", x, *_vectors(g, affine), epsilon=op.epsilon)


@rule("GroupNorm")
def _group_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Value:
    return _layer(
        g, op, "GroupNormalization", x, *_vectors(g, affine), num_groups=op.group, epsilon=op.epsilon
    )


@rule("LayerNorm")
def _layer_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Sequence[Value]:
    if x.spec and None not in g.sizes[x][op.axis :]:
        shape = x.spec.shape[op.axis :]
        scaling = [g.reshaped(part, shape) for part in affine] or [constant(np.ones(shape, x.spec.dtype))]
    elif affine and op.axis == -1:
        scaling = _vectors(g, affine)
    else:
        tail = g("Shape", x, start=op.axis)
        scaling = [g("Reshape", part, tail) for part in affine] or [g("Expand", number(1, x), tail)]
    count = 3 if any(y.is_needed for y in g.outputs[1:]) else 1
    y, *moments = g.several("LayerNormalization", count, x, *scaling, axis=op.axis, epsilon=op.epsilon)
    moments[1:] = [g("Reciprocal", inverse) for inverse in moments[1:]]
    return y, *(g.cast(g.reshaped_to(m, g("Shape", x, end=op.axis), [1]), dtype_of(x)) for m in moments)


@rule("AffineChannel")
def _affine_channel(g: Writer, op: Any, x: Value, scale: Value, bias: Value) -> Value:
    return g("Add", g("Mul", x, _per_channel(g, op, scale, x)), _per_channel(g, op, bias, x))


@rule("NormalizePlanarYUV")
def _standardize(g: Writer, op: Any, x: Value, mean: Value, std: Value) -> Value:
    return g("Div", g("Sub", x, _per_channel(g, op, mean, x)), _per_channel(g, op, std, x))


@rule("Normalize")
def _unit_length(g: Writer, op: Any, x: Value) -> Value:
    return g("Div", x, g("Max", g("ReduceL2", x, [op.axis]), number(LEAST_LENGTH, x)))


@rule("PackedInt8BGRANHWCToNCHWCStylizerPreprocess")
def _unpack_pixels(g: Writer, op: Any, x: Value, mean: Value) -> Value:
    planes = g.cast(g.transposed(g("Slice", x, [0], [3], [3]), (0, 3, 1, 2)), FLOAT32)
    y = g("Sub", planes, g.reshaped(g.cast(mean, FLOAT32), (3, 1, 1)))
    if not op.noise_std:
        return y
    shape = g("Shape", y, start=1)
    places = g("Mod", g("Range", 0, g("ReduceProd", shape, keepdims=0), 1), op.noise_size)
    return g("Add", y, g.reshaped_to(g("Gather", constant(op.noise(op.noise_size)), places), shape))


@rule("BRGNCHWCToPackedInt8BGRAStylizerDeprocess")
def _pack_pixels(g: Writer, op: Any, x: Value, mean: Value) -> Value:
    colours = g(
        "Clip", g("Add", x, g.reshaped(g.cast(mean, dtype_of(x)), (3, 1, 1))), number(0, x), number(255, x)
    )
    return g.cast(g.transposed(g("Pad", colours, [0, 1], number(255, x), [1]), (0, 2, 3, 1)), np.uint8)


@rule("PRelu")
def _learned_relu(g: Writer, op: Any, x: Value, slope: Value) -> Value:
    return g("PRelu", x, _per_channel(g, op, slope, x))


@rule("ChannelShuffle")
def _shuffle(g: Writer, op: Any, x: Value) -> Value:
    (_, channels, size), planes = op.split(spec(x)), _first(g, op, x)
    groups = [op.group, channels // op.group]
    if None in g.sizes[x][1:]:
        grouped = g.reshaped_to(planes, g("Shape", x, end=1), groups, g("Shape", planes, start=2))
        y = g.shaped_as(g.transposed(grouped, (0, 2, 1, *range(3, spec(x).ndim + 1))), planes)
    else:
        grouped = g.reshaped(planes, [-1, *groups, math.prod(size)])
        y = g.reshaped(g.transposed(grouped, (0, 2, 1, 3)), [-1, channels, *size])
    return _back(g, op, y, x)


@rule("PadImage")
def _pad(g: Writer, op: Any, x: Value) -> Value:
    pads = [n for side in op.padding(2) for n in op.join(0, 0, side)]
    return g("Pad", x, ints(pads), *([number(op.value, x)] if op.value else []), mode=op.mode)


@rule("ResizeNearest", "UpsampleNearest", "UpsampleBilinear")
def _resize(g: Writer, op: Any, x: Value, scales: Value | None = None) -> Value:
    require(scales is None or scales.constant is not None, "its scales must be constants")
    factors = [op.scale] * 2 if op.type_name == "UpsampleNearest" else op.factors(scales and spec(scales))
    method = dict(mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if op.type_name == "UpsampleBilinear":
        method = dict(mode="linear", coordinate_transformation_mode="align_corners")
    return _layer(g, op, "Resize", x, None, constant(np.array([1, 1, *factors], "f4")), **method)


def _boxes(g: Writer, op: Any, rois: Value, images: Value | None) -> tuple[Value, Value]:
    """The (x1, y1, x2, y2) of each region, and the number of its image."""
    require(spec(rois).ndim == 2, "rois must be a matrix")
    first = g.size(rois, 1) - 4 if images is None else 0
    columns = np.array([0, 1, 2, 3] if op.box_order == "xyxy" else [1, 0, 3, 2]) + first
    if images is None:
        images = (
            g("Gather", rois, ints(0), axis=1) if first else g("ConstantOfShape", g("Shape", rois, end=1))
        )
    else:
        (images,) = _vectors(g, [images])
    return g("Gather", rois, ints(columns), axis=1), g.cast(images, INT64)


@rule("RoIAlign", "RoiAlign")
def _roi_align(g: Writer, op: Any, x: Value, rois: Value, images: Value | None = None) -> Value:
    require(op.mode != "max", "ONNX's max mode is another function, which is max_corner here")
    require(len(set(op.ratios)) == 1, "ONNX has one sampling ratio for both axes")
    return _layer(
        g,
        op,
        "RoiAlign",
        x,
        *_boxes(g, op, rois, images),
        output_height=op.pooled_h,
        output_width=op.pooled_w,
        spatial_scale=op.spatial_scale,
        sampling_ratio=op.ratios[0],
        mode="avg" if op.mode == "avg" else "max",
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
    )


@rule("RoIPool")
def _roi_pool(g: Writer, op: Any, x: Value, rois: Value, images: Value | None = None) -> Value:
    plain = not {"mode", "rounding", "inclusive", "empty", "box_order"} & op.arguments().keys()
    require(plain and not images and spec(rois).shape[1:] == (5,), "ONNX has only Caffe2's own convention")
    bins = op.pooled_h, op.pooled_w
    return _layer(g, op, "MaxRoiPool", x, rois, pooled_shape=bins, spatial_scale=op.spatial_scale)
