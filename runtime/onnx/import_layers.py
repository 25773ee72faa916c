"""Import rules for the layers of a net: matrix products, and operators on images.

They prefer the operators that have tuned kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import require
from recaffe.operators.spec import canonical_axis
from recaffe.operators.tensor.shapes import Flatten
from recaffe.runtime.onnx.reader import RULES, Known, Reader, constant, fixed_size, ints, listed, rule

Ints = Sequence[int]

RULES |= {
    "GlobalAveragePool": lambda g, x: g("AveragePool", x, global_pooling=True),
    "GlobalMaxPool": lambda g, x: g("MaxPool", x, global_pooling=True),
    "GlobalLpPool": lambda g, x, *, p: g("LpPool", x, global_pooling=True, p=p),
    "InstanceNormalization": lambda g, *inputs, epsilon: g("InstanceNorm", *inputs, epsilon=epsilon),
    "LRN": lambda g, x, **settings: g("LRN", x, **settings),
}


@rule("Gemm")
def _gemm(
    g: Reader,
    a: Known,
    b: Known,
    c: Known | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,  # up to opset 6; c fits either way
) -> Known:
    is_float, rank = a.is_float, 2 if g.opset < 7 or (a.sizes is None and g.opset < 29) else a.rank
    if transA and rank > 1:
        a = g("Transpose", a, axes=[*range(rank - 2), rank - 1, rank - 2])
    if not is_float:
        return _integer_gemm(g, a, g("Transpose", b) if transB else b, c, alpha, beta, b.element)
    c = g.scaled(c, beta) if c and beta else None
    if rank == 2 and not transB and not b.is_weight:
        y = g("MatMul", a, b)
    else:
        width = b.size(0 if transB else 1)
        is_bias = c and alpha == 1 and width is not None and c.sizes in ((width,), (1, width))
        y = g(
            "FC", _unflattened(a), b if transB else g("Transpose", b), c if is_bias else None, axis=rank - 1
        )
        c = None if is_bias else c
    return g("Add", g.scaled(y, alpha), c) if c else g.scaled(y, alpha)


def _integer_gemm(
    g: Reader, a: Known, b: Known, c: Known | None, alpha: float, beta: float, to: Any
) -> Known:
    terms = [(g("OnnxMatMul", a, b), alpha), *([(c, beta)] if c else [])]
    is_whole = alpha % 1 == beta % 1 == 0
    dtype = to if is_whole else np.float64
    y, *bias = (g("Mul", g.cast(x, dtype), constant(np.array(k).astype(dtype))) for x, k in terms)
    return g.cast(g("Add", y, *bias) if bias else y, to)


def _unflattened(rows: Known) -> Any:
    """FC flattens its input as it reads, in whatever layout that has."""
    source = rows.producer
    return source.inputs[0] if source and isinstance(source.op, Flatten) and source.op.axis == 1 else rows


@rule("MatMul")
def _matrix_product(g: Reader, a: Known, b: Known) -> Known:
    if not (a.is_float and b.is_float):
        return g("OnnxMatMul", a, b)
    if b.is_weight and b.rank == 2:
        return g("FC", a, g("Transpose", b), axis=a.rank - 1 if a.sizes and a.has_certain_rank else -1)
    ranks = [x.sizes and len(x.sizes) for x in (a, b)]
    if ranks in ([1, 1], [2, 2]):
        a, b = g.checked(a), g.checked(b)
    y = g("MatMul", a, b) if ranks == [2, 2] else g("BatchMatMul", a, b, broadcast=True)
    return g("Reshape", y, shape=()) if ranks == [1, 1] else y


def _ending_at(g: Reader, x: Known, axis: int) -> Known | None:
    """x, if any later axes have size 1."""
    if axis == -1 or x.sizes is None:
        return x if axis == -1 else None
    later = range(canonical_axis(axis, x.rank) + 1, x.rank)
    return g.checked(x, later) if all(x.size(k) == 1 for k in later) else None


@rule("Softmax")
def _softmax(g: Reader, x: Known, *, axis: int) -> Known:
    if rows := x if g.opset < 13 else _ending_at(g, x, axis):
        return g("Softmax", rows, axis=axis)
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return g("Transpose", g("Softmax", g("Transpose", x, axes=order), axis=-1), axes=order)


@rule("LogSoftmax")
def _log_softmax(g: Reader, x: Known, *, axis: int) -> Known:
    if g.opset >= 13 or axis == -1:
        return g("OnnxLogSoftmax", x, axis=axis)
    return g("ResizeLike", g("OnnxLogSoftmax", g("Flatten", x, axis=axis)), x)


class _Window(NamedTuple):
    kernels: Ints
    strides: Ints
    dilations: Ints
    pads: Ints

    @classmethod
    def of(cls, kernel_shape: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = ()) -> "_Window":
        ones = [1] * len(kernel_shape)
        return cls(kernel_shape, strides or ones, dilations or ones, pads or [0] * 2 * len(ones))

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernels, self.dilations)]

    def padded_by(self, totals: Ints, auto_pad: str) -> "_Window":
        """With the padding along each axis shared between its ends."""
        before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
        return self._replace(pads=[*before, *(total - b for total, b in zip(totals, before))])

    def arguments(self) -> dict[str, Ints]:
        return {name: v for name, v in self._asdict().items() if name != "dilations" or max(v) > 1}


def _sized(y: Known, x: Known, size: Callable[[int, int], int]) -> Known:
    """y, told the size that each fixed spatial axis of x comes to, as onnx's inference can be wrong."""
    if x.sizes is not None and y.array is None:
        y.sizes = (
            None,
            None,
            *(size(k, n) if isinstance(n, int) else None for k, n in enumerate(x.sizes[2:])),
        )
    return y


def _slid(y: Known, x: Known, auto_pad: str, window: _Window) -> Known:
    def size(k: int, n: int) -> int:
        padded = n + sum(window.pads[k :: len(window.kernels)])
        return (n - 1 if auto_pad.startswith("SAME") else padded - window.spans[k]) // window.strides[k] + 1

    return _sized(y, x, size)


def _sliding(g: Reader, x: Known, auto_pad: str, window: _Window) -> tuple[Known, dict[str, Any]]:
    """The input and the arguments of a convolution or a pool."""
    if auto_pad == "SAME_UPPER":
        return x, window.arguments() | {"pads": None, "legacy_pad": 2}
    if auto_pad == "SAME_LOWER":
        sizes = [fixed_size(x, 2 + k, auto_pad) if s > 1 else 1 for k, s in enumerate(window.strides)]
        totals = [max(0, span - 1 - (n - 1) % s) for n, s, span in zip(sizes, window.strides, window.spans)]
        strided = [2 + k for k, s in enumerate(window.strides) if s > 1]
        x, window = g.checked(x, strided) if strided else x, window.padded_by(totals, auto_pad)
    require(auto_pad in ("NOTSET", "VALID", "SAME_LOWER"), f"auto_pad={auto_pad!r} is not known")
    return x, window.arguments()


def _kernel(w: Known) -> Ints:
    return [fixed_size(w, axis, "without kernel_shape it") for axis in range(2, w.rank)]


def sliding_arguments(
    g: Reader, x: Known, w: Known, *, auto_pad: str, group: int, **window: Ints
) -> tuple[Known, dict[str, Any]]:
    """The input and the arguments of a convolution."""
    x, settings = _sliding(g, x, auto_pad, _Window.of(window.pop("kernel_shape", ()) or _kernel(w), **window))
    return x, settings | {"group": group}


@rule("Conv")
def _convolution(g: Reader, x: Known, w: Known, b: Known | None = None, **window: Any) -> Known:
    x, settings = sliding_arguments(g, x, w, **window)
    return g("Conv", x, w, b, **settings)


@rule("ConvTranspose")
def _transposed_convolution(
    g: Reader, x: Known, w: Known, b: Known | None = None, *, auto_pad: str, group: int, **settings: Ints
) -> Known:
    extra, wanted = settings.pop("output_padding", ()), settings.pop("output_shape", ())
    window = _Window.of(settings.pop("kernel_shape", ()) or _kernel(w), **settings)
    rank = len(window.kernels)
    extra = extra or [0] * rank
    is_fitted = wanted or auto_pad.startswith("SAME")
    if is_fitted:
        # How much larger than size * stride the output is before padding, and how much it should be.
        excess = np.add(extra, window.spans) - window.strides
        for k, size in enumerate(wanted[-rank:]):
            excess[k] -= size - fixed_size(x, 2 + k, "output_shape") * window.strides[k]
        window = window.padded_by(excess.clip(0).tolist(), auto_pad)
        extra = (extra - excess.clip(None, 0)).tolist()
    source = g.checked(x, range(2, 2 + rank)) if wanted else x
    y = g("ConvTranspose", source, w, b, group=group, adjs=extra, **window.arguments())
    return (
        _sized(y, x, lambda k, n: wanted[k - rank] if wanted else n * window.strides[k]) if is_fitted else y
    )


def _rounded_up(window: _Window, auto_pad: str, ceil_mode: int) -> _Window:
    """Rounding up is padding more behind, short of a window that would start in the padding."""
    if not ceil_mode or auto_pad.startswith("SAME"):
        return window
    rank = len(window.kernels)
    axes = zip(window.pads[rank:], window.strides, window.spans)
    return window._replace(pads=[*window.pads[:rank], *(min(a + s - 1, span - 1) for a, s, span in axes)])


@rule("MaxPool")
def _max_pool(
    g: Reader, x: Known, *, auto_pad: str, ceil_mode: int = 0, storage_order: int = 0, **window: Ints
) -> Sequence[Known]:
    rounded = _rounded_up(_Window.of(**window), auto_pad, ceil_mode)
    x, settings = _sliding(g, x, auto_pad, rounded)
    source = x if x.is_float else g.cast(x, np.float32)
    y, *index = g.several("MaxPoolWithIndex" if g.wants(1) else "MaxPool", 1 + g.wants(1), source, **settings)
    places = [g("OnnxPoolIndex", each, x, storage_order=storage_order) for each in index]
    return [
        _slid(each, x, auto_pad, rounded) for each in (y if x.is_float else g.cast(y, x.element), *places)
    ]


@rule("LpPool")
def _lp_pool(g: Reader, x: Known, *, auto_pad: str, p: int, ceil_mode: int = 0, **window: Ints) -> Known:
    rounded = _rounded_up(_Window.of(**window), auto_pad, ceil_mode)
    x, settings = _sliding(g, x, auto_pad, rounded)
    return _slid(g("LpPool", x, p=p, **settings), x, auto_pad, rounded)


@rule("AveragePool")
def _average_pool(
    g: Reader, x: Known, *, auto_pad: str, count_include_pad: int = 0, ceil_mode: int = 0, **settings: Ints
) -> Known:
    window = _Window.of(**settings)
    rounded = _rounded_up(window, auto_pad, ceil_mode)
    source, sliding = x, rounded
    if count_include_pad and list(rounded.pads) != list(window.pads):
        # The padding that was asked for counts, but not what rounding up adds.
        rank, count_include_pad = len(window.kernels), 0
        source = _pad(g, x, ints([0, 0, *window.pads[:rank], 0, 0, *window.pads[rank:]]), mode="constant")
        sliding = rounded._replace(pads=np.subtract(rounded.pads, window.pads).tolist())
    source, arguments = _sliding(g, source, auto_pad, sliding)
    y = g("AveragePool", source, count_include_pad=count_include_pad, **arguments)
    return _slid(y, x, auto_pad, rounded)


@rule("BatchNormalization")
def _batch_norm(
    g: Reader,
    x: Known,
    *parameters: Known,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    is_test: int = 1,
) -> Known:
    require(is_test, "training mode is not translated")
    alike = parameters if x.dtype is None else [g.cast(parameter, x.dtype) for parameter in parameters]
    # Some exporters write spatial=0 with a value for each channel, and not for each activation.
    if spatial or all(each.sizes and each.rank == 1 for each in parameters):
        return g("SpatialBN", x, *alike, epsilon=epsilon, is_test=True)
    scale, bias, mean, variance = alike
    gain = g("Div", scale, g("Sqrt", g("Scale", variance, bias=epsilon)))
    return g("Add", g("Mul", g("Sub", x, mean), gain), bias)


@rule("GroupNormalization")
def _group_norm(g: Reader, *inputs: Known, epsilon: float, num_groups: int) -> Known:
    require(g.opset >= 21, "before opset 21 it scales by group, which ONNX has withdrawn")
    return g("GroupNorm", *inputs, group=num_groups, epsilon=epsilon)


@rule("LayerNormalization")
def _layer_norm(
    g: Reader, x: Known, scale: Known, bias: Known | None = None, *, axis: int, epsilon: float
) -> Sequence[Known]:
    whole = bool(
        bias and x.sizes and scale.sizes == bias.sizes == x.sizes[axis:] and None not in x.sizes[axis:]
    )
    x = g.checked(x) if g.wants(1) or g.wants(2) else x
    count, affine = 3 if g.wants(1) or g.wants(2) else 1, (scale, bias) if whole else ()
    y, *moments = g.several(
        "LayerNorm", count, x, *affine, axis=axis, epsilon=epsilon, elementwise_affine=whole
    )
    if not whole:
        y = g("Add", g("Mul", y, scale), bias) if bias else g("Mul", y, scale)
    if not moments:
        return [y]
    dims = list(range(axis % x.rank + 1, x.rank))
    mean, std = (g.cast(g("ExpandDims", moment, dims=dims), np.float32) for moment in moments)
    return y, mean, g("Reciprocal", std)


@rule("LpNormalization")
def _unit_norm(g: Reader, x: Known, *, axis: int, p: int) -> Known:
    require(p in (1, 2), f"p must be 1 or 2, got {p}")
    norms = g(f"ReduceL{p}", x, axes=[axis])
    return g("Div", x, g("Add", norms, g.cast(g("EQ", norms, constant(0, x.element)), x.element)))


@rule("PRelu")
def _learned_relu(g: Reader, x: Known, slope: Known) -> Known:
    if not x.is_float:
        return g("Where", g("LT", x, constant(0, x.element)), g("Mul", x, slope), x)
    is_flat = slope.sizes is not None and slope.rank == 1
    if g.opset < 7 and is_flat and (x.sizes is None or x.rank > 1):
        return g("PRelu", x, slope)  # it belongs to the channels, as in Caffe2
    if slope.sizes is not None and x.sizes is not None:
        varying = [x.rank - slope.rank + axis for axis, size in enumerate(slope.sizes) if size != 1]
        if varying in ([], [1]):
            ones = [axis for axis, size in enumerate(slope.sizes) if size == 1]
            return g("PRelu", g.checked(x) if varying else x, g("FlattenToVec", g.checked(slope, ones)))
    return g("Sub", g("Relu", x), g("Mul", g("Relu", g("Negative", x)), slope))


def _pad(
    g: Reader, x: Known, pads: Known, value: Known | None = None, axes: Known | None = None, *, mode: str
) -> Known:
    amounts, filling = pads.values(), listed(value)
    if amounts is not None and not any(amounts):
        return x
    on_images = amounts and len(amounts) == 8 and not axes and not any(amounts[:2] + amounts[4:6])
    if amounts and on_images and min(amounts) >= 0 and filling is not None and mode != "wrap" and x.is_float:
        return g("PadImage", x, pads=amounts[2:4] + amounts[6:], mode=mode, value=filling or None)
    return g("OnnxPad", x, pads, g.cast(value or constant(0), x.element), axes, mode=mode)


RULES["Pad"] = _pad


@rule("Upsample")
def _upsample(
    g: Reader,
    x: Known,
    scales: Known | None = None,
    *,
    mode: str,
    height_scale: float = 1,
    width_scale: float = 1,
) -> Known:
    """Up to opset 6 it has two scales, and calls its linear mode bilinear."""
    scales = scales or constant([1, 1, height_scale, width_scale], np.float32)
    rounding = "floor" if min(scales.values() or [0]) >= 1 else "simple"
    method = dict(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return _resize_by(g, x, scales, None, mode=mode.removeprefix("bi"), **method)


@rule("Resize")
def _resize(g: Reader, x: Known, *inputs: Known | None, **settings: Any) -> Known:
    if g.opset == 10:
        return _upsample(g, x, *inputs, **settings)  # type: ignore[return-value]
    roi, scales, sizes = (
        None if v is None or v.sizes == (0,) else v for v in (*inputs, None, None, None)[:3]
    )
    require(scales or sizes, "it has neither scales nor sizes")
    return _resize_by(g, x, sizes or scales, roi, **settings)


def _resize_by(g: Reader, x: Known, amounts: Any, roi: Known | None, **settings: Any) -> Known:
    y, scales = _resizing(g, x, amounts, roi, settings), amounts.values()
    y.dtype = x.dtype  # which onnx does not infer for the first Upsample
    if not (scales and amounts.is_float) or "axes" in settings:
        return y
    return _sized(y, x, lambda k, n: int(np.float32(n) * np.float32(scales[2 + k])))


def _resizing(g: Reader, x: Known, amounts: Known, roi: Known | None, settings: dict[str, Any]) -> Known:
    coordinates, factors = settings["coordinate_transformation_mode"], _image_factors(x, amounts, settings)
    if factors:
        scaling, whole = dict(zip(("height_scale", "width_scale"), factors)), all(f % 1 == 0 for f in factors)
        method = coordinates, settings["nearest_mode"]
        centred = "half_pixel" in method and method[1].startswith("round")
        may_keep_shape = not whole and min(factors) >= 1 and max(factors) < 2  # which makes it a copy
        floors = method == ("asymmetric", "floor") and not may_keep_shape
        repeats = settings["mode"] == "nearest" and (floors or (whole and centred))
        if repeats or (settings["mode"] == "linear" and coordinates == "align_corners" and whole):
            source = x if amounts.is_float else g.checked(x, range(4))
            return g("ResizeNearest" if repeats else "UpsampleBilinear", source, **scaling)
    return g("OnnxResize", x, amounts, roi if coordinates == "tf_crop_and_resize" else None, **settings)


def _image_factors(x: Known, amounts: Known, settings: dict[str, Any]) -> list[float] | None:
    """The factors for the height and the width, if those are known and nothing else changes."""
    given = amounts.values()
    plain = "axes" not in settings and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (given and len(given) == 4 and plain and x.is_float and min(given) > 0):
        return None
    if not amounts.is_float:
        sizes = [x.size(axis) or 0 for axis in range(4)]
        if not all(size and wanted % size == 0 for wanted, size in zip(given, sizes)):
            return None
        given = [wanted / size for wanted, size in zip(given, sizes)]
    return given[2:] if given[:2] == [1, 1] else None


@rule("RoiAlign")
def _roi_align(
    g: Reader,
    *inputs: Known,
    mode: str,
    output_height: int,
    output_width: int,
    coordinate_transformation_mode: str = "output_half_pixel",  # what it was before opset 16
    **sampling: Any,
) -> Known:
    return g(
        "RoIAlign",
        *inputs,
        pooled_h=output_height,
        pooled_w=output_width,
        aligned=coordinate_transformation_mode == "half_pixel",
        mode="max_corner" if mode == "max" else mode,
        **sampling,
    )


@rule("MaxRoiPool")
def _roi_pool(g: Reader, x: Known, rois: Known, *, pooled_shape: Ints, spatial_scale: float) -> Known:
    height, width = pooled_shape
    return g("RoIPool", x, rois, pooled_h=height, pooled_w=width, spatial_scale=spatial_scale)
