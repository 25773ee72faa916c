"""Sample inputs for every operator, by batch size. The generic tests take each one through everything."""

from typing import NamedTuple

import numpy as np
from helpers import net, normal, op, positive, spaced

from caffe2.python import core
from recaffe.operators.gradient import Gradient
from recaffe.runtime.parsing import parse_operator


class Sample(NamedTuple):
    definition: object
    feeds: dict
    differentiable: bool


def sample(kind, *inputs, outputs=1, differentiable=True, **arguments):
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    return Sample(
        op(kind, list(feeds), [f"y{k}" for k in range(outputs)], **arguments), feeds, differentiable
    )


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def elementwise(n):
    for kind in ("Relu", "Sigmoid", "Tanh", "Abs", "Exp", "Sqr", "Negative", "LeakyRelu"):
        yield sample(kind, spaced(n, 3, 7))
    for kind in ("Log", "Sqrt", "Rsqrt", "Reciprocal"):
        yield sample(kind, positive(n, 3, 7))
    yield sample("Pow", positive(n, 5), exponent=2.5)
    yield sample("Scale", normal(n, 5), scale=2.0, bias=0.5)
    yield sample("Scale", normal(n, 5), scale=2.0, bias=0.5, bias_after_scale=0)
    yield sample("PRelu", spaced(n, 3, 2, 2), normal(3))
    yield sample("PRelu", spaced(n, 2, 2, 3), normal(3), order="NHWC")
    yield sample("PRelu", spaced(n, 5), normal(1))
    for kind in ("Add", "Sub", "Mul", "Div"):
        yield sample(kind, normal(n, 3, 5), positive(n, 3, 5, seed=1))
        yield sample(kind, normal(n, 1, 5), positive(3, 1))
        yield sample(kind, normal(n, 3, 5), positive(3), broadcast=1, axis=1)
        yield sample(kind, normal(n, 3, 5), positive(1), broadcast=1)
    yield sample("Sum", *(normal(n, 19, seed=k) for k in range(3)))
    yield sample("Cast", normal(n, 3), to=2, differentiable=False)
    yield sample("FloatToHalf", normal(n, 3), differentiable=False)
    yield sample("HalfToFloat", normal(n, 3).astype("f2"), differentiable=False)
    yield sample("Dropout", normal(n, 9), is_test=1)
    yield sample("Dropout", normal(n, 9), outputs=2, ratio=0.3)


def shapes(n):
    x = normal(n, 4, 1, 3)
    for kind in ("Copy", "Alias", "Flatten", "FlattenToVec", "Transpose", "NCHW2NHWC", "NHWC2NCHW"):
        yield sample(kind, x)
    for kind in ("StopGradient", "Shape", "ZerosLike"):
        yield sample(kind, x, differentiable=False)
    yield sample("Transpose", normal(n, 18, 21), axes=[2, 0, 1])
    yield sample("Reshape", x, outputs=2, shape=[0, -1, 2])
    yield sample("Reshape", x, np.int64([-1, 6]), outputs=2)
    yield sample("ResizeLike", x, normal(n, 12))
    yield sample("ExpandDims", x, dims=[1, 5])
    yield sample("Squeeze", x, dims=[2])
    yield sample("ChannelShuffle", normal(n, 6, 2, 3), group=2)
    yield sample("ChannelShuffle", normal(n, 2, 3, 6), group=3, order="NHWC")
    yield sample("Concat", x, normal(n, 2, 1, 3), outputs=2)
    yield sample("Concat", x, x + 1, outputs=2, axis=-1, add_axis=1)
    yield sample("Split", x, outputs=2, split=[1, 3])
    yield sample("Split", x, outputs=3, axis=3, add_axis=1)


def fills(n):
    def fill(kind, *inputs, **arguments):
        return sample(kind, *inputs, differentiable=False, **arguments)

    for kind in (
        "ConstantFill",
        "RangeFill",
        "UniformFill",
        "UniformIntFill",
        "GaussianFill",
        "XavierFill",
        "MSRAFill",
    ):
        yield fill(kind, shape=[n, 3, 2])
        yield fill(kind, normal(n, 2), extra_shape=[3])
    yield fill("ConstantFill", np.int64([n, 2]), input_as_shape=1, value=3)
    for kind in ("", "Double", "Int", "Int16", "Int64", "Bool"):
        yield fill(f"GivenTensor{kind}Fill", shape=[n, 2], values=[1, 0] * n)
    yield fill("GivenTensorStringFill", shape=[n], values=["a"] * n)


def layers(n):
    def conv(kind, x, w, outputs=None, **arguments):
        bias = [] if outputs is None else [normal(outputs)]
        yield sample(kind, normal(n, *x), normal(*w), *bias, **arguments)
        yield sample(kind, last(normal(n, *x)), last(normal(*w)), *bias, order="NHWC", **arguments)

    yield from conv("Conv", (3, 6, 7), (19, 3, 3, 3), 19, kernel=3, pad=1, stride=2)
    yield from conv(
        "Conv", (4, 6, 7), (6, 2, 2, 3), kernel_h=2, kernel_w=3, group=2, dilation=2, pads=[1, 0, 2, 1]
    )
    yield from conv("Conv", (5, 6, 7), (5, 1, 3, 3), 5, kernel=3, group=5, legacy_pad=2)
    yield from conv("Conv", (5, 6, 7), (2, 5, 3, 3), 2, kernel=3, pad=1)
    yield from conv("Conv", (3, 9), (4, 3, 3), 4, kernels=[3], strides=[2], pads=[1, 2])
    yield from conv("Conv", (2, 4, 5, 4), (9, 2, 2, 3, 2), 9, kernels=[2, 3, 2], pads=[1, 0, 1, 0, 1, 1])
    yield from conv("ConvTranspose", (4, 3, 4), (4, 3, 3, 3), 6, kernel=3, stride=2, pad=1, adj=1, group=2)
    yield from conv("ConvTranspose", (3, 3, 4), (3, 2, 1, 2), kernels=[1, 2], strides=[2, 3])
    yield from conv("ConvTranspose", (3, 5), (3, 2, 4), 2, kernels=[4], strides=[2], dilations=[3])
    yield sample("FC", normal(n, 3, 4), normal(70, 12), normal(70))
    yield sample("FC", normal(n, 3, 4), normal(1, 5, 4), normal(5), axis=2, axis_w=2)
    yield sample("MatMul", normal(n, 3, 2), normal(6, 5))
    yield sample("MatMul", normal(4, n), normal(5, 2, 2), trans_a=1, trans_b=1)
    yield sample("MatMul", normal(n, 3), normal(n, 4), trans_a=1)


def normalization(n):
    vectors = [normal(6), normal(6, seed=1), normal(6, seed=2), positive(6)]
    for x in (normal(n, 6), normal(n, 6, 5), normal(n, 6, 3, 4), normal(n, 6, 2, 3, 2)):
        yield sample("InstanceNorm", x, *vectors[:2], outputs=3, epsilon=0.01)
        yield sample("InstanceNorm", last(x), *vectors[:2], order="NHWC", epsilon=0.01)
    for order, x in (("NCHW", normal(n, 6, 3, 4)), ("NHWC", normal(n, 3, 4, 6))):
        yield sample("GroupNorm", x, *vectors[:2], outputs=3, group=2, order=order)
        yield sample("SpatialBN", x, *vectors, is_test=1, order=order)
        yield sample("SpatialBN", x, *vectors, outputs=5, is_test=0, order=order)
        yield sample("AffineChannel", x, *vectors[:2], is_learnable=1, order=order)
        yield sample("LRN", x, size=3, alpha=0.5, beta=0.75, order=order)
        yield sample("LRN", x, size=4, alpha=0.5, beta=0.4, bias=2.0, order=order)
    yield sample("AffineChannel", normal(n, 6, 2), *vectors[:2])
    yield sample("LayerNorm", normal(n, 3, 4), outputs=3)
    yield sample("LayerNorm", normal(n, 3, 6), *vectors[:2], outputs=3, axis=-1, elementwise_affine=1)
    yield sample("Softmax", normal(n, 3, 7))
    yield sample("Softmax", normal(n, 3, 7), axis=2)


def reductions(n):
    x = spaced(n, 3, 4)
    for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2"):
        yield sample(f"Reduce{kind}", x)
        yield sample(f"Reduce{kind}", x, axes=[0, -1], keepdims=0)
        yield sample(f"Reduce{kind}", x, axes=[1])
    for kind in ("Sum", "Mean", "Max"):
        for count in (0, 2):
            yield sample(f"ReduceFront{kind}", x, num_reduce_dim=count)
            yield sample(f"ReduceBack{kind}", x, num_reduce_dim=count)
        yield sample(f"ReduceFront{kind}", x, np.int32([0, 1, 2, 3]) * n, num_reduce_dim=2)
        yield sample(f"ReduceBack{kind}", x, np.int32([7, 12, 1])[:n], num_reduce_dim=2)


def pooling(n):
    for kind in ("MaxPool", "AveragePool", "LpPool", "MaxPoolWithIndex"):
        yield sample(kind, spaced(n, 3, 7), kernels=[3], strides=[2], pads=[1, 1])
        yield sample(kind, spaced(n, 3, 5, 6), kernel=3, stride=2, legacy_pad=3)
        yield sample(kind, spaced(n, 5, 6, 3), kernel=2, pad=1, order="NHWC")
        yield sample(kind, spaced(n, 2, 3, 4, 3), kernels=[2, 2, 2], strides=[1, 2, 1])
        yield sample(kind, spaced(n, 3, 4, 3), global_pooling=1)
    yield sample("AveragePool", spaced(n, 3, 5, 6), kernel=3, pad=1, count_include_pad=1)
    yield sample("LpPool", spaced(n, 3, 5, 6), kernel=2, p=3.0)
    index = np.tile(np.int32([[1, 2], [12, 11]]), (n, 3, 1, 1))
    yield sample("MaxUnpool", normal(n, 3, 2, 2), index, kernel=2, stride=2)
    yield sample("MaxUnpool", normal(n, 3, 2, 2), index, normal(n, 3, 5, 4))
    yield sample("SpatialPyramidPool", spaced(n, 2, 9, 8), pyramid_height=2)
    for order in ("NCHW", "NHWC"):
        x = normal(n, 5, 4, 6)
        for mode in ("constant", "reflect", "edge"):
            yield sample("PadImage", x, pads=[1, 2, -1, 3], mode=mode, value=0.5, order=order)
        for kind in ("ResizeNearest", "UpsampleBilinear"):
            yield sample(kind, x, height_scale=1.7, width_scale=2.0, order=order)
        yield sample("UpsampleNearest", x, scale=3, order=order)


def regions(n):
    x, images = spaced(n, 3, 12, 8), np.int32([0, 2, 1, 0, 2])[: 5 * bool(n)]
    corners = [(1, 1, 6, 6), (6, 2, 7, 11), (3, 1, 5, 10), (3, 3, 3, 3), (1.1, 2.2, 3.3, 4.4)]
    boxes = np.float32(corners)[: len(images)]
    rois, bins = (
        np.column_stack([images, boxes]).astype("f4"),
        dict(pooled_h=5, pooled_w=7, spatial_scale=0.6),
    )
    yield sample("RoIAlign", x, rois, **bins)
    yield sample("RoIAlign", x, boxes, aligned=1, sampling_ratio=2, **bins)
    yield sample("RoIAlign", last(x), rois, order="NHWC", **bins)
    yield sample(
        "RoIAlign", x, boxes, images, box_order="yxyx", sampling_ratio_h=1, sampling_ratio_w=2, **bins
    )
    yield sample("RoIAlign", x, boxes, images, mode="max", sampling_ratio=2, **bins)
    for mode in ("avg", "max"):
        yield sample("RoiAlign", x, boxes, images.astype("u4"), output_height=5, output_width=7, mode=mode)
        yield sample("RoIPool", x, boxes, images, mode=mode, rounding="half_even", inclusive=0, **bins)
    yield sample("RoIPool", x, rois, outputs=2, **bins)
    yield sample("RoIPool", last(x), rois, outputs=2, order="NHWC", **bins)
    turned = np.column_stack([rois, 40 * np.arange(len(rois))]).astype("f4")
    yield sample("RoIAlignRotated", x, turned, **bins)
    yield sample("RoIAlignRotated", last(x), turned, aligned=1, sampling_ratio=2, order="NHWC", **bins)


def training(n):
    x = positive(n, 4) / 4
    yield sample("LabelCrossEntropy", x, np.int32([3, 0, 1])[:n])
    yield sample("AveragedLoss", x)
    yield sample("WeightedSum", x, normal(1), normal(n, 4), normal(1, seed=1), differentiable=False)
    for nesterov in (0, 1):
        inputs = x, normal(n, 4), positive(1), normal(n, 4, seed=1)
        yield sample(
            "MomentumSGDUpdate", *inputs, outputs=3, momentum=0.9, nesterov=nesterov, differentiable=False
        )


def control(n):
    body = net(op("Relu", "x1", "y0"))
    yield sample("If", np.array(True), normal(n, 3), then_net=body, differentiable=False)
    yield sample("While", np.array(False), normal(n, 3), loop_net=body, cond_net=body, differentiable=False)


def samples(batch):
    families = (
        elementwise,
        shapes,
        fills,
        layers,
        normalization,
        reductions,
        pooling,
        regions,
        training,
        control,
    )
    return [each for family in families for each in family(batch)]


def with_gradients(sample):
    """The operator, its gradient operators, and those of the gradients where it has them."""
    built = core.Net(net(sample.definition))
    if sample.differentiable:
        built.Sqr("y0", "dy")  # y itself would make a normalization's gradient vanish
        grads = built.AddGradientOperators({"y0": "dy"})
        if has_second_gradient(built.Proto().op[2:], sample):
            firsts = [grads[name] for name in sample.feeds if name in grads]
            built.AddGradientOperators(dict(zip(firsts, firsts)))
    built.Proto().name = "net"
    return built.Proto()


def has_second_gradient(gradient_ops, sample):
    parsed = [parse_operator(definition) for definition in gradient_ops]
    training = sample.definition.type == "SpatialBN" and len(sample.definition.output) > 1
    derived = all(op.gradient_type for op in parsed if isinstance(op, Gradient))
    return derived and not training and sample.definition.type != "MatMul"
