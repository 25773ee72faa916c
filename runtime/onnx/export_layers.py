"""Export rules for the layers of a net: matrix products, and operators on images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import require
from recaffe.operators.layout import Ordered, Window, per_axis
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.writer import Writer, constant, element_type, ints, number, rule, spec


def _first(g: Writer, op: Ordered, x: Value) -> Value:
    """x with its channels first, which is the only order that ONNX has."""
    if op.order == "NCHW":
        return x
    rank = spec(x).ndim
    return g.transposed(x, (0, rank - 1, *range(1, rank - 1)))


def _back(g: Writer, op: Ordered, y: Value) -> Value:
    return y if op.order == "NCHW" else g.transposed(y, (0, *range(2, spec(g.outputs[0]).ndim), 1))


def _vectors(g: Writer, values: Sequence[Value]) -> list[Value]:
    """Caffe2 takes a parameter in any shape that has the right size."""
    return [x if spec(x).ndim == 1 else g.reshaped(x, [-1]) for x in values]


def _per_channel(g: Writer, op: Ordered, values: Value, x: Value) -> Value:
    size = spec(values).size
    return g.reshaped(values, (1,) if size == 1 else op.channel_shape(size, spec(x).ndim))


@rule("FC", "FCTransposed")
def _fully_connected(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    rows, weights = g.matrix(x, op.axis), g.matrix(w, op.axis_w)
    y = g("Gemm", rows, weights, *_vectors(g, bias), transB=int(op.type_name == "FC"))
    *leading, width = spec(g.outputs[0]).shape
    if len(leading) == 1:
        return y
    return g("Reshape", y, g("Concat", g("Shape", x, end=len(leading)), ints([width]), axis=0), allowzero=1)


@rule("MatMul")
def _matrix_product(g: Writer, op: Any, a: Value, b: Value, like: Value | None = None) -> Value:
    y = g("Gemm", g.matrix(a, op.axis_a), g.matrix(b, op.axis_b), transA=op.trans_a, transB=op.trans_b)
    return g.shaped_as(y, like) if like else y


@rule("BatchMatMul")
def _batch_product(g: Writer, op: Any, a: Value, b: Value) -> Value:
    def factor(x: Value, turned: bool) -> Value:
        axes = list(range(spec(x).ndim))
        return g.transposed(x, axes[:-2] + axes[-2:][::-1]) if turned else x

    y = g("MatMul", factor(a, op.trans_a), factor(b, op.trans_b))
    return g.reshaped(y, [1]) if spec(a).ndim == spec(b).ndim == 1 else y


@rule("Softmax")
def _softmax(g: Writer, op: Any, x: Value) -> Value:
    axis = op.axis % spec(x).ndim
    if all(size == 1 for size in g.sizes[x][axis + 1 :]):
        return g("Softmax", x, axis=axis)
    return g.shaped_as(g("Softmax", g.matrix(x, axis)), x)


def _sliding(window: Window, after: Sequence[int]) -> dict[str, Any]:
    dilations = window.dilation if max(window.dilation) > 1 else None
    return dict(
        kernel_shape=window.kernel, strides=window.stride, pads=[*window.before, *after], dilations=dilations
    )


def _padding_after(op: Any, window: Window) -> Sequence[int]:
    """Legacy padding becomes the explicit padding that it comes to at this size."""
    if not op.legacy_pad:
        return list(op.padding(len(window.size))[1])
    return [max(0, reach - before - n) for reach, before, n in zip(window.reach, window.before, window.size)]


@rule("Conv")
def _convolution(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    window = op.check_weights(spec(x), spec(w), None)
    settings = _sliding(window, _padding_after(op, window))
    return _back(
        g, op, g("Conv", _first(g, op, x), _first(g, op, w), *_vectors(g, bias), group=op.group, **settings)
    )


@rule("ConvTranspose")
def _transposed_convolution(g: Writer, op: Any, x: Value, w: Value, *bias: Value) -> Value:
    window = op.check_weights(spec(x), spec(w), None)
    after = [0] * len(window.size) if op.legacy_pad else op.padding(len(window.size))[1]
    extra = per_axis("adj", len(window.size), op.adjs, op.adj, (op.adj_h, op.adj_w), 0)
    inputs = _first(g, op, x), _first(g, op, w), *_vectors(g, bias)
    return _back(
        g, op, g("ConvTranspose", *inputs, group=op.group, output_padding=extra, **_sliding(window, after))
    )


@rule("MaxPool", "AveragePool", "LpPool")
def _pool(g: Writer, op: Any, x: Value) -> Value:
    settings = {}
    if op.type_name == "LpPool":
        require(op.p == int(op.p), f"ONNX needs a whole number for p, not {op.p}")
        settings["p"] = int(op.p)
    if op.global_pooling:
        return _back(g, op, g(f"Global{op.type_name}", _first(g, op, x), **settings))
    if op.type_name == "AveragePool":
        settings["count_include_pad"] = int(op.count_include_pad)
    window = op.geometry(op.split(spec(x))[2])
    after = _padding_after(op, window)
    inside = all((window.positions(axis) >= 0).any(1).all() for axis in range(len(after)))
    require(inside, "a window lies wholly in the padding")
    return _back(g, op, g(op.type_name, _first(g, op, x), **settings, **_sliding(window, after)))


@rule("LRN")
def _local_response(g: Writer, op: Any, x: Value) -> Value:
    return _back(g, op, g("LRN", _first(g, op, x), size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias))


@rule("SpatialBN")
def _batch_norm(g: Writer, op: Any, x: Value, *parameters: Value) -> Value:
    require(op.is_test, "it is training; export a net built with is_test=1")
    return _back(
        g, op, g("BatchNormalization", _first(g, op, x), *_vectors(g, parameters), epsilon=op.epsilon)
    )


@rule("InstanceNorm")
def _instance_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Value:
    require(spec(x).ndim > 2, "x needs a spatial axis")
    return _back(
        g, op, g("InstanceNormalization", _first(g, op, x), *_vectors(g, affine), epsilon=op.epsilon)
    )


@rule("GroupNorm")
def _group_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Value:
    inputs = _first(g, op, x), *_vectors(g, affine)
    return _back(g, op, g("GroupNormalization", *inputs, num_groups=op.group, epsilon=op.epsilon))


@rule("LayerNorm")
def _layer_norm(g: Writer, op: Any, x: Value, *affine: Value) -> Value:
    shape = spec(x).shape[op.axis :]
    require(None not in g.sizes[x][op.axis :], "it normalizes across the batch")
    scaling = [g.reshaped(part, shape) for part in affine] or [constant(np.ones(shape, spec(x).dtype))]
    return g("LayerNormalization", x, *scaling, axis=op.axis, epsilon=op.epsilon)


@rule("AffineChannel")
def _affine_channel(g: Writer, op: Any, x: Value, scale: Value, bias: Value) -> Value:
    return g("Add", g("Mul", x, _per_channel(g, op, scale, x)), _per_channel(g, op, bias, x))


@rule("PRelu")
def _learned_relu(g: Writer, op: Any, x: Value, slope: Value) -> Value:
    return g("PRelu", x, _per_channel(g, op, slope, x))


@rule("ChannelShuffle")
def _shuffle(g: Writer, op: Any, x: Value) -> Value:
    _, channels, size = op.split(spec(x))
    grouped = g.reshaped(_first(g, op, x), [-1, op.group, channels // op.group, math.prod(size)])
    return _back(g, op, g.reshaped(g.transposed(grouped, (0, 2, 1, 3)), [-1, channels, *size]))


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
    return _back(
        g, op, g("Resize", _first(g, op, x), None, constant(np.array([1, 1, *factors], "f4")), **method)
    )


def _boxes(g: Writer, op: Any, rois: Value, images: Value | None) -> tuple[Value, Value]:
    """The (x1, y1, x2, y2) of each region, and the number of its image."""
    require(spec(rois).ndim == 2, "rois must be a matrix")
    first = spec(rois).shape[1] - 4
    columns = np.array([0, 1, 2, 3] if op.box_order == "xyxy" else [1, 0, 3, 2]) + first
    if images is None:
        images = (
            g("Gather", rois, ints(0), axis=1) if first else g("ConstantOfShape", g("Shape", rois, end=1))
        )
    else:
        (images,) = _vectors(g, [images])
    return g("Gather", rois, ints(columns), axis=1), g("Cast", images, to=element_type(np.int64))


@rule("RoIAlign", "RoiAlign")
def _roi_align(g: Writer, op: Any, x: Value, rois: Value, images: Value | None = None) -> Value:
    require(op.mode != "max", "ONNX's max mode is another function, which is max_corner here")
    require(len(set(op.ratios)) == 1, "ONNX has one sampling ratio for both axes")
    y = g(
        "RoiAlign",
        _first(g, op, x),
        *_boxes(g, op, rois, images),
        output_height=op.pooled_h,
        output_width=op.pooled_w,
        spatial_scale=op.spatial_scale,
        sampling_ratio=op.ratios[0],
        mode="avg" if op.mode == "avg" else "max",
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
    )
    return _back(g, op, y)


@rule("RoIPool")
def _roi_pool(g: Writer, op: Any, x: Value, rois: Value, images: Value | None = None) -> Value:
    plain = not {"mode", "rounding", "inclusive", "empty", "box_order"} & op.arguments().keys()
    require(plain and not images and spec(rois).shape[1:] == (5,), "ONNX has only Caffe2's own convention")
    bins = op.pooled_h, op.pooled_w
    return _back(
        g, op, g("MaxRoiPool", _first(g, op, x), rois, pooled_shape=bins, spatial_scale=op.spatial_scale)
    )
