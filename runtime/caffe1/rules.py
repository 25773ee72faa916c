"""The rule for each type of Caffe 1 layer. It adds operators, and gives the blob that becomes the top."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import require
from recaffe.operators.layout import CAFFE_POOLING
from recaffe.proto import TensorProto
from recaffe.runtime.caffe1.layer import Layer
from recaffe.runtime.graph.parsing import foreign_type

Function = Callable[[Layer], str | None]


class Rule(NamedTuple):
    function: Function
    bottoms: range
    tops: range
    has_weights: bool


RULES: dict[str, Rule] = {}
_MANY = range(1, 2**31)


def rule(
    *types: str, bottoms: int | range = 1, tops: int | range = 1, has_weights: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        counts = (range(n, n + 1) if isinstance(n, int) else n for n in (bottoms, tops))
        RULES.update(dict.fromkeys(types, Rule(function, next(counts), next(counts), has_weights)))
        return function

    return register


def stand_in(kind: str) -> Rule:
    """For a type that has no rule: an operator that can be shown, with its weights, but cannot run."""

    def add(layer: Layer) -> None:
        weights = [layer.weight(f"_blob{k}", array) for k, array in enumerate(layer.blobs)]
        layer.emit(foreign_type(kind, "caffe"), [*layer.bottoms, *weights], layer.tops or [layer.y], {})

    return Rule(add, range(_MANY.stop), range(_MANY.stop), has_weights=True)


# Data


@rule(
    "Input", "DummyData", "MemoryData", "Data", "ImageData", "HDF5Data", "WindowData", bottoms=0, tops=_MANY
)
def data(layer: Layer) -> None:
    """Whatever a layer would have read, the caller feeds."""
    dummy, memory = layer.settings("dummy_data"), layer.settings("memory_data")
    shapes: list[Any] = [list(shape.dim) for shape in (*layer.settings("input").shape, *dummy.shape)]
    if memory.batch_size:
        shapes = [[memory.batch_size, memory.channels, memory.height, memory.width], [memory.batch_size]]
    require(len(shapes) < 2 or len(shapes) >= len(layer.tops), "it needs one shape, or one for each top")
    for index, top in enumerate(layer.tops):
        layer.net.add_input(top, shapes[index % len(shapes)] if shapes else None)


@rule("Split", tops=_MANY)
def split(layer: Layer) -> None:
    for top in layer.tops:
        layer.add("Copy", [layer.x], top)


rule("Silence", bottoms=_MANY, tops=0)(lambda layer: None)


# Activations

for _type, _operator in dict(AbsVal="Abs", BNLL="Softplus", Sigmoid="Sigmoid", TanH="Tanh").items():
    rule(_type)(functools.partial(lambda name, layer: layer.add(name, [layer.x]), _operator))


@rule("ReLU")
def relu(layer: Layer) -> str:
    slope = layer.settings("relu").negative_slope
    return layer.add("LeakyRelu", [layer.x], alpha=slope) if slope else layer.add("Relu", [layer.x])


@rule("PReLU", has_weights=True)
def prelu(layer: Layer) -> str:
    layer.expect_blobs(1)
    slope = layer.fitted(0, [1] if layer.settings("prelu").channel_shared else layer.sizes(1, 2))
    return layer.add("PRelu", [layer.x, layer.weight("_Slope", slope, 0)])


@rule("ELU")
def elu(layer: Layer) -> str:
    return layer.add("Elu", [layer.x], alpha=layer.settings("elu").alpha)


@rule("Swish")
def swish(layer: Layer) -> str:
    gate = layer.add("Sigmoid", [layer.affine(layer.x, layer.settings("swish").beta, 0)])
    return layer.add("Mul", [layer.x, gate])


@rule("Clip")
def clip(layer: Layer) -> str:
    return layer.add("Clip", [layer.x], min=layer.settings("clip").min, max=layer.settings("clip").max)


@rule("Threshold")
def threshold(layer: Layer) -> str:
    above = layer.add("GT", [layer.x, layer.constant(layer.settings("threshold").threshold)], broadcast=1)
    return layer.add("Cast", [above], to=TensorProto.FLOAT)


@rule("Power")
def power(layer: Layer) -> str:
    p = layer.settings("power")
    base = layer.affine(layer.x, p.scale, p.shift)
    return base if p.power == 1 else layer.add("Pow", [base], exponent=p.power)


def _log_of_base(base: float) -> float:
    require(base == -1 or base > 0, f"base must be positive, or -1 for e, got {base}")
    return 1 if base == -1 else math.log(base)


@rule("Exp")
def exp(layer: Layer) -> str:
    p = layer.settings("exp")
    factor = _log_of_base(p.base)
    return layer.add("Exp", [layer.affine(layer.x, p.scale * factor, p.shift * factor)])


@rule("Log")
def log(layer: Layer) -> str:
    p = layer.settings("log")
    require(p.base != 1, "base cannot be 1")
    return layer.affine(
        layer.add("Log", [layer.affine(layer.x, p.scale, p.shift)]), 1 / _log_of_base(p.base), 0
    )


@rule("Dropout")
def dropout(layer: Layer) -> None:
    arguments = {"ratio": layer.settings("dropout").dropout_ratio, "is_test": layer.net.is_test}
    layer.emit("Dropout", [layer.x], [layer.y, layer.temporary("mask")], arguments)


@rule("Softmax")
def softmax(layer: Layer) -> str:
    """Caffe's is over one axis, and Caffe2's over all from there on."""
    axis, last = layer.axis(layer.settings("softmax").axis), layer.rank - 1
    if axis == last:
        return layer.add("Softmax", [layer.x], axis=axis)
    order = [*range(axis), *range(axis + 1, layer.rank), axis]
    shares = layer.add("Softmax", [layer.add("Transpose", [layer.x], axes=order)], axis=last)
    return layer.add("Transpose", [shares], axes=np.argsort(order))


# Windows


def _per_axis(p: Any, name: str, rank: int, default: int) -> list[int]:
    """A setting that is given once, for each axis, or as NAME_h and NAME_w."""
    stem, given = name.removesuffix("_size"), getattr(p, name, [])
    if name != "dilation" and (p.HasField(f"{stem}_h") or p.HasField(f"{stem}_w")):
        values = [getattr(p, f"{stem}_{side}") for side in "hw"]
    else:
        values = ([given] * p.HasField(name) if isinstance(given, int) else list(given)) or [default]
    require(len(values) in (1, rank), f"{name} needs 1 or {rank} values, got {values}")
    return values * (rank // len(values))


def _window(rank: int, **settings: list[int]) -> dict[str, Any]:
    """Each as an operator's argument: one number if that will do."""
    settings["pad"] *= 2 * rank // len(settings["pad"])
    return {
        name + "s" * (listed := rank != 2 or len(set(values)) > 1): values if listed else values[0]
        for name, values in settings.items()
    }


def _convolution(layer: Layer, op_type: str, group: int | None = None) -> str:
    p, rank = layer.settings("convolution"), layer.rank - 2
    layer.expect_blobs(1 + p.bias_term)
    rank = rank if layer.shape else layer.blobs[0].ndim - 2
    require(rank >= 1 and layer.axis(getattr(p, "axis", 1)) == 1, "it needs images whose channels are axis 1")
    kernel, group, (channels,) = _per_axis(p, "kernel_size", rank, 0), group or p.group, layer.sizes(1, 2)
    require(group and not p.num_output % group, f"{p.num_output} outputs do not divide into {group} groups")
    filters = (
        [p.num_output, channels and channels // group]
        if op_type == "Conv"
        else [channels, p.num_output // group]
    )
    inputs = [layer.x, layer.weight("_w", layer.fitted(0, [*filters, *kernel]), 0)]
    inputs += [layer.weight("_b", layer.fitted(1, [p.num_output]), 1)] if p.bias_term else []
    steps = {name: _per_axis(p, name, rank, int(name != "pad")) for name in ("stride", "pad", "dilation")}
    if set(steps["dilation"]) == {1}:
        del steps["dilation"]
    layer.rank = rank + 2
    return layer.add(
        op_type, inputs, group=None if group == 1 else group, **_window(rank, kernel=kernel, **steps)
    )


def _on_each_bottom(op_type: str, layer: Layer) -> None:
    """A convolution may apply its filters to several blobs."""
    require(len(layer.bottoms) == len(layer.tops), "it needs a top for each bottom")
    layer.finish(_convolution(layer, op_type))
    first = layer.operators[-1]
    for bottom, top in zip(layer.bottoms[1:], layer.tops[1:]):
        layer.emit(op_type, [bottom, *first.input[1:]], [top], {})
        layer.operators[-1].arg.extend(first.arg)


for _type, _operator in dict(Convolution="Conv", Deconvolution="ConvTranspose").items():
    rule(_type, bottoms=_MANY, tops=_MANY, has_weights=True)(functools.partial(_on_each_bottom, _operator))


@rule("ConvolutionDepthwise", "DepthwiseConvolution", has_weights=True)
def depthwise(layer: Layer) -> str:
    """The forks' layer for MobileNets, where `group` may go unsaid."""
    p = layer.settings("convolution")
    return _convolution(layer, "Conv", p.group if p.HasField("group") else p.num_output)


@rule("Pooling")
def pooling(layer: Layer) -> str:
    p = layer.settings("pooling")
    require(p.pool != p.STOCHASTIC, "stochastic pooling is not supported")
    op_type = "MaxPool" if p.pool == p.MAX else "AveragePool"
    if getattr(p, "global_pooling", False):
        return layer.add(op_type, [layer.x], global_pooling=1)
    kernel, stride, pad = (
        _per_axis(p, *each) for each in (("kernel_size", 2, 0), ("stride", 2, 1), ("pad", 2, 0))
    )
    require(min(kernel + stride) > 0, f"kernel and stride must be at least 1, got {kernel} and {stride}")
    counts_padding = op_type == "AveragePool" and any(pad)
    if max(stride) == 1 or getattr(p, "round_mode", False) or not getattr(p, "ceil_mode", True):
        window = _window(2, kernel=kernel, stride=stride, pad=pad)
        return layer.add(op_type, [layer.x], count_include_pad=counts_padding or None, **window)
    pool = functools.partial(_pool_rounding_up, layer, op_type, kernel, stride)
    if not counts_padding:
        return pool(layer.x, pad, [0, 0])
    # Caffe's mean counts the padding, but not the part of a window that hangs over it.
    means = pool(layer.add("PadImage", [layer.x], pads=pad * 2), [0, 0], pad)
    if all(before + step <= size for before, step, size in zip(pad, stride, kernel)):
        return means
    # The last window may then start in the padding, and Caffe drops such a one.
    return _cropped(layer, means, pool(layer.x, pad, [0, 0]), 2, [0, 0])


def _pool_rounding_up(
    layer: Layer, op_type: str, kernel: list[int], stride: list[int], x: str, pad: list[int], added: list[int]
) -> str:
    """`added` is the padding that x has already, beyond the layer's bottom."""
    if not layer.net.fixed_sizes:
        window = _window(2, kernel=kernel, stride=stride, pad=pad)
        return layer.add(op_type, [x], legacy_pad=CAFFE_POOLING, **window)
    require(layer.shape, "removing its legacy padding needs the input's shape")
    after = []
    for size, extra, span, step, before in zip((layer.shape or ())[2:], added, kernel, stride, pad):
        end = size + 2 * extra + before
        last = -((span - end - before) // step) * step  # where the last window starts
        after.append(max(0, last - step * (before > 0 and last >= end) + span - end))
    return layer.add(op_type, [x], **_window(2, kernel=kernel, stride=stride, pad=pad + after))


@rule("ROIPooling", bottoms=2)
def roi_pooling(layer: Layer) -> None:
    p, is_test = layer.settings("roi_pooling"), layer.net.is_test
    arguments = {name: getattr(p, name) for name in ("pooled_h", "pooled_w", "spatial_scale")}
    outputs = [layer.y] if is_test else [layer.y, layer.temporary("argmaxes")]
    rois = layer.add("Flatten", layer.bottoms[1:])
    layer.emit("RoIPool", [layer.x, rois], outputs, arguments | {"is_test": is_test})


# Products and normalization


@rule("InnerProduct", has_weights=True)
def inner_product(layer: Layer) -> str:
    p = layer.settings("inner_product")
    layer.expect_blobs(1 + p.bias_term)
    axis = layer.axis(getattr(p, "axis", 1))
    shape = [p.num_output, math.prod(layer.shape[axis:]) if layer.shape else None]
    w = layer.fitted(0, shape[::-1]).T if getattr(p, "transpose", False) else layer.fitted(0, shape)
    b = layer.fitted(1, shape[:1]) if p.bias_term else np.zeros(p.num_output, np.float32)
    layer.rank = axis + 1
    return layer.add("FC", [layer.x, layer.weight("_w", w, 0), layer.weight("_b", b, 1)], axis=axis)


@rule("Embed", has_weights=True)
def embed(layer: Layer) -> str:
    p = layer.settings("embed")
    layer.expect_blobs(1 + p.bias_term)
    table = layer.weight("_w", layer.fitted(0, [p.input_dim, p.num_output]), 0)
    rows = layer.add("Gather", [table, layer.add("Cast", [layer.x], to=TensorProto.INT32)])
    layer.rank += 1
    if not p.bias_term:
        return rows
    return layer.add("Add", [rows, layer.weight("_b", layer.fitted(1, [p.num_output]), 1)], broadcast=1)


@rule("BatchNorm", has_weights=True)
def batch_norm(layer: Layer) -> None:
    """Caffe stores weighted sums of the mean and variance, and then the sum of the weights."""
    p = layer.settings("batch_norm")
    layer.expect_blobs(3)
    mean, (total,) = layer.fitted(0, layer.sizes(1, 2)), layer.fitted(2, [1])
    factor = np.float32(1 / total if total else 0)
    arrays = dict(_scale=np.ones_like(mean), _bias=np.zeros_like(mean), _mean=mean * factor)
    arrays["_var"] = layer.fitted(1, mean.shape) * factor
    weights = [layer.weight(*item) for item in arrays.items()]
    is_test = p.use_global_stats if p.HasField("use_global_stats") else layer.net.is_test
    saved = [] if is_test else [*weights[2:], layer.temporary("saved_mean"), layer.temporary("saved_var")]
    momentum = None if is_test else p.moving_average_fraction
    layer.emit(
        "SpatialBN",
        [layer.x, *weights],
        [layer.y, *saved],
        dict(is_test=is_test, epsilon=p.eps, momentum=momentum),
    )


def _operand(layer: Layer, p: Any, suffix: str) -> tuple[str, dict[str, int], Sequence[int | None]]:
    """The second bottom or else the first blob, with how it broadcasts and its shape."""
    is_fed = len(layer.bottoms) == 2
    count = layer.net.ranks[layer.bottoms[1]] if is_fed else p.num_axes
    axis = layer.axis(p.axis) if count else 0
    shape = layer.sizes(axis, axis + count if count >= 0 else layer.rank)
    operand = layer.bottoms[1] if is_fed else layer.weight(suffix, layer.fitted(0, shape), 0)
    return operand, {"broadcast": 1, "axis": axis}, shape


@rule("Scale", bottoms=range(1, 3), has_weights=True)
def scale(layer: Layer) -> str:
    p, stored = layer.settings("scale"), 2 - len(layer.bottoms)
    layer.expect_blobs(stored + p.bias_term)
    factor, broadcast, shape = _operand(layer, p, "scale_w")
    scaled = layer.add("Mul", [layer.x, factor], "", **broadcast)
    if not p.bias_term:
        return scaled
    return layer.add(
        "Add", [scaled, layer.weight("scale_b", layer.fitted(stored, shape), stored)], "", **broadcast
    )


@rule("Bias", bottoms=range(1, 3), has_weights=True)
def bias(layer: Layer) -> str:
    layer.expect_blobs(2 - len(layer.bottoms))
    shift, broadcast, _ = _operand(layer, layer.settings("bias"), "_b")
    return layer.add("Add", [layer.x, shift], "", **broadcast)


@rule("InstanceNorm", has_weights=True)
def instance_norm(layer: Layer) -> str:
    layer.expect_blobs(2)
    weights = (
        layer.weight(name, layer.fitted(k, layer.sizes(1, 2)), k) for k, name in enumerate(("_w", "_b"))
    )
    return layer.add("InstanceNorm", [layer.x, *weights])


@rule("LRN")
def lrn(layer: Layer) -> str:
    p = layer.settings("lrn")
    require(p.local_size % 2, f"local_size must be odd, got {p.local_size}")
    if p.norm_region == p.ACROSS_CHANNELS:
        return layer.add("LRN", [layer.x], size=p.local_size, alpha=p.alpha, beta=p.beta, bias=p.k)
    window = dict(kernel=p.local_size, pad=p.local_size // 2, count_include_pad=1)
    means = layer.add("AveragePool", [layer.add("Sqr", [layer.x])], "", **window)
    return layer.add("Mul", [layer.x, layer.add("Pow", [layer.affine(means, p.alpha, 1)], exponent=-p.beta)])


@rule("MVN")
def mvn(layer: Layer) -> str:
    p = layer.settings("mvn")
    axes = range(1 if p.across_channels else 2, layer.rank)
    require(axes, "it needs more axes to normalize over")
    centred = layer.add("Sub", [layer.x, layer.add("ReduceMean", [layer.x], axes=axes)])
    if not p.normalize_variance:
        return centred
    deviation = layer.add("Sqrt", [layer.add("ReduceMean", [layer.add("Sqr", [centred])], axes=axes)])
    return layer.add("Div", [centred, layer.affine(deviation, 1, p.eps)])


@rule("Eltwise", bottoms=_MANY)
def eltwise(layer: Layer) -> str:
    p = layer.settings("eltwise")
    require(len(p.coeff) in (0, len(layer.bottoms)), "it needs a coeff for each bottom, or none")
    shapes = {layer.net.specs[name].shape for name in layer.bottoms if name in layer.net.specs}
    require(
        len(shapes) < 2, f"its bottoms should have one shape, got {' and '.join(map(str, sorted(shapes)))}"
    )
    if p.operation == p.PROD:
        return functools.reduce(lambda a, b: layer.add("Mul", [a, b]), layer.bottoms)
    if p.operation == p.MAX:
        return layer.add("Max", layer.bottoms)
    return layer.add("Sum", [layer.affine(x, c, 0) for x, c in zip(layer.bottoms, p.coeff)] or layer.bottoms)


@rule("Reduction")
def reduction(layer: Layer) -> str:
    p = layer.settings("reduction")
    axis, before = layer.axis(p.axis), {p.ASUM: "Abs", p.SUMSQ: "Sqr"}.get(p.operation)
    terms = layer.add(before, [layer.x]) if before else layer.x
    op_type = "ReduceMean" if p.operation == p.MEAN else "ReduceSum"
    total = layer.add(op_type, [terms], axes=range(axis, layer.rank), keepdims=0)
    layer.rank = axis
    return layer.affine(total, p.coeff, 0)


@rule("ArgMax")
def arg_max(layer: Layer) -> str:
    p = layer.settings("argmax")
    has_axis = hasattr(p, "axis") and p.HasField("axis")
    x, axis = (layer.x, layer.axis(p.axis)) if has_axis else (layer.add("Flatten", [layer.x]), 1)
    values, places = layer.temporary("values"), layer.temporary("places")
    layer.emit("TopK", [x], [values, places], {"k": p.top_k, "axis": axis})
    if has_axis and p.out_max_val:
        return layer.add("Copy", [values])
    places = layer.add("Cast", [places], to=TensorProto.FLOAT)
    if has_axis:
        return places
    rows, layer.rank = [places, values] if p.out_max_val else [places], max(layer.rank, 3)
    shape = [-1, len(rows), p.top_k] + [1] * (layer.rank - 3)
    return layer.add("Reshape", [layer.add("Concat", rows, axis=1)], shape=shape)


# Shapes


def _old_or_new_axis(layer: Layer, p: Any, old_name: str) -> int:
    return layer.axis(getattr(p, old_name) if p.HasField(old_name) else getattr(p, "axis", 1))


@rule("Concat", bottoms=_MANY)
def concat(layer: Layer) -> str:
    return layer.add(
        "Concat", layer.bottoms, axis=_old_or_new_axis(layer, layer.settings("concat"), "concat_dim")
    )


@rule("Slice", tops=_MANY)
def slice_(layer: Layer) -> None:
    p = layer.settings("slice")
    axis, points = _old_or_new_axis(layer, p, "slice_dim"), [0, *p.slice_point]
    if not p.slice_point:
        layer.emit("Split", [layer.x], layer.tops, {"axis": axis})
        return
    (size,) = layer.sizes(axis, axis + 1)
    require(len(points) == len(layer.tops), f"{len(layer.tops)} tops need {len(layer.tops) - 1} slice points")
    fits = points == sorted(set(points)) and points[-1] < (size or math.inf)
    require(fits, f"the slice points {points[1:]} should rise, and lie inside axis {axis}")
    # A top with the bottom's name is written last.
    for top, start, end in sorted(
        zip(layer.tops, points, [*points[1:], -1]), key=lambda part: part[0] == layer.x
    ):
        later = layer.rank - axis - 1
        layer.add(
            "Slice",
            [layer.x],
            top,
            starts=[0] * axis + [start] + [0] * later,
            ends=[-1] * axis + [end] + [-1] * later,
        )


@rule("Crop", bottoms=2)
def crop(layer: Layer) -> str:
    p = layer.settings("crop")
    axis = layer.axis(p.axis)
    count = layer.rank - axis
    require(len(p.offset) in (0, 1, count), f"it needs 1 or {count} offsets, got {len(p.offset)}")
    return _cropped(layer, layer.x, layer.bottoms[1], axis, (list(p.offset or [0]) * count)[:count])


def _cropped(layer: Layer, x: str, like: str, axis: int, offsets: list[int]) -> str:
    """It reads the sizes of `like` as it runs, since these nets take images of any size."""
    wanted = layer.add("Shape", [like], axes=range(axis, layer.rank))
    sizes = layer.add("Concat", [layer.constant([0] * axis, np.int64), wanted], axis=0)
    ends = layer.add("Add", [sizes, layer.constant([-1] * axis + offsets, np.int64)])
    part = layer.add("Slice", [x, layer.constant([0] * axis + offsets, np.int64), ends])
    return layer.add("Reshape", [part, sizes])  # fails if the part reached past the edge


def _replace_axes(layer: Layer, start: int, stop: int, sizes: list[int]) -> str:
    require(0 <= start <= stop <= layer.rank, f"a blob of {layer.rank} axes has none from {start} to {stop}")
    head, tail = [0] * start + sizes, range(stop, layer.rank)
    layer.rank = len(head) + len(tail)
    if not tail:
        return layer.add("Reshape", [layer.x], shape=head)
    parts = [layer.constant(head, np.int64), layer.add("Shape", [layer.x], axes=tail)]
    return layer.add("Reshape", [layer.x, layer.add("Concat", parts, axis=0)])


@rule("Flatten")
def flatten(layer: Layer) -> str:
    p = layer.settings("flatten")
    return _replace_axes(layer, layer.axis(p.axis), layer.axis(p.end_axis) + 1, [-1])


@rule("Reshape")
def reshape(layer: Layer) -> str:
    p = layer.settings("reshape")
    start = p.axis if p.axis >= 0 else layer.rank + p.axis + 1
    return _replace_axes(
        layer, start, layer.rank if p.num_axes == -1 else start + p.num_axes, list(p.shape.dim)
    )


@rule("Tile")
def tile(layer: Layer) -> str:
    p = layer.settings("tile")
    return layer.add("Tile", [layer.x], axis=layer.axis(p.axis), tiles=p.tiles)


# Losses of classifiers and regressors. Caffe's labels are floats.


def _scores_and_labels(layer: Layer, p: Any) -> list[str]:
    changed = sorted(field.name for field, _ in p.ListFields() if field.name != "top_k")
    require(not changed, f"{' and '.join(changed)} cannot be translated")
    labels = layer.add("Cast", [layer.add("FlattenToVec", layer.bottoms[1:])], to=TensorProto.INT32)
    layer.rank = 0
    return [layer.add("Flatten", [layer.x]), labels]


@rule("SoftmaxWithLoss", bottoms=2, tops=range(2))
def softmax_with_loss(layer: Layer) -> None:
    inputs = _scores_and_labels(layer, layer.settings("loss"))
    layer.emit("SoftmaxWithLoss", inputs, [layer.temporary("softmax"), layer.y], {})


@rule("Accuracy", bottoms=2)
def accuracy(layer: Layer) -> str:
    p = layer.settings("accuracy")
    return layer.add("Accuracy", _scores_and_labels(layer, p), top_k=p.top_k)


@rule("EuclideanLoss", bottoms=2, tops=range(2))
def euclidean_loss(layer: Layer) -> str:
    rows, layer.rank = [layer.add("Flatten", [x]) for x in layer.bottoms], 0
    return layer.add("AveragedLoss", [layer.add("SquaredL2Distance", rows)])
