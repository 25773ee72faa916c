"""Import rules for the layers of a net: matrix products, and operators on images.

They prefer the operators that have tuned kernels.
"""

from collections.abc import Sequence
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
) -> Known:
    c, rank = g.scaled(c, beta) if c and beta else None, 2 if a.sizes is None and g.opset < 29 else a.rank
    if transA and rank > 1:
        a = g("Transpose", a, axes=[*range(rank - 2), rank - 1, rank - 2])
    if rank == 2 and not transB and b.array is None:
        y = g("MatMul", a, b)
    else:
        width = b.size(0 if transB else 1)
        is_bias = c and alpha == 1 and width is not None and c.sizes in ((width,), (1, width))
        y = g(
            "FC", _unflattened(a), b if transB else g("Transpose", b), c if is_bias else None, axis=rank - 1
        )
        c = None if is_bias else c
    return g("Add", g.scaled(y, alpha), c) if c else g.scaled(y, alpha)


def _unflattened(rows: Known) -> Any:
    """FC flattens its input as it reads, in whatever layout that has."""
    source = rows.producer
    return source.inputs[0] if source and isinstance(source.op, Flatten) and source.op.axis == 1 else rows


@rule("MatMul")
def _matrix_product(g: Reader, a: Known, b: Known) -> Known:
    if b.array is not None and b.rank == 2:
        return g("FC", a, g("Transpose", b), axis=-1 if a.sizes is None else a.rank - 1)
    ranks = [x.sizes and len(x.sizes) for x in (a, b)]
    y = g("MatMul", a, b) if ranks == [2, 2] else g("BatchMatMul", a, b, broadcast=True)
    return g("Reshape", y, shape=()) if ranks == [1, 1] else y


def _ends_at(x: Known, axis: int) -> bool:
    """Whether any later axes have size 1."""
    return axis == -1 or (x.sizes is not None and set(x.sizes[canonical_axis(axis, x.rank) + 1 :]) <= {1})


@rule("Softmax")
def _softmax(g: Reader, x: Known, *, axis: int) -> Known:
    if g.opset < 13 or _ends_at(x, axis):
        return g("Softmax", x, axis=axis)
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return g("Transpose", g("Softmax", g("Transpose", x, axes=order), axis=-1), axes=order)


@rule("LogSoftmax")
def _log_softmax(g: Reader, x: Known, *, axis: int) -> Known:
    if g.opset >= 13 or _ends_at(x, axis):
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


def _sliding(x: Known, auto_pad: str, window: _Window) -> dict[str, Any]:
    """The arguments of a convolution or a pool."""
    if auto_pad == "SAME_UPPER":
        return window.arguments() | {"pads": None, "legacy_pad": 2}
    if auto_pad == "SAME_LOWER":
        sizes = [fixed_size(x, 2 + k, auto_pad) if s > 1 else 1 for k, s in enumerate(window.strides)]
        totals = [max(0, span - 1 - (n - 1) % s) for n, s, span in zip(sizes, window.strides, window.spans)]
        window = window.padded_by(totals, auto_pad)
    require(auto_pad in ("NOTSET", "VALID", "SAME_LOWER"), f"auto_pad={auto_pad!r} is not known")
    return window.arguments()


def _kernel(w: Known) -> Ints:
    return [fixed_size(w, axis, "without kernel_shape it") for axis in range(2, w.rank)]


@rule("Conv")
def _convolution(
    g: Reader, x: Known, w: Known, b: Known | None = None, *, auto_pad: str, group: int, **window: Ints
) -> Known:
    sliding = _Window.of(window.pop("kernel_shape", ()) or _kernel(w), **window)
    return g("Conv", x, w, b, group=group, **_sliding(x, auto_pad, sliding))


@rule("ConvTranspose")
def _transposed_convolution(
    g: Reader, x: Known, w: Known, b: Known | None = None, *, auto_pad: str, group: int, **settings: Ints
) -> Known:
    extra, wanted = settings.pop("output_padding", ()), settings.pop("output_shape", ())
    window = _Window.of(settings.pop("kernel_shape", ()) or _kernel(w), **settings)
    rank = len(window.kernels)
    extra = extra or [0] * rank
    if wanted or auto_pad.startswith("SAME"):
        # How much larger than size * stride the output is before padding, and how much it should be.
        excess = np.add(extra, window.spans) - window.strides
        for k, size in enumerate(wanted[-rank:]):
            excess[k] -= size - fixed_size(x, 2 + k, "output_shape") * window.strides[k]
        window = window.padded_by(excess.clip(0).tolist(), auto_pad)
        extra = (extra - excess.clip(None, 0)).tolist()
    return g("ConvTranspose", x, w, b, group=group, adjs=extra, **window.arguments())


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
    settings = _sliding(x, auto_pad, _rounded_up(_Window.of(**window), auto_pad, ceil_mode))
    source = x if x.is_float else g.cast(x, np.float32)
    y, *index = g.several("MaxPoolWithIndex" if g.wants(1) else "MaxPool", 1 + g.wants(1), source, **settings)
    places = [g("OnnxPoolIndex", each, x, storage_order=storage_order) for each in index]
    return y if x.is_float else g.cast(y, x.element), *places


@rule("LpPool")
def _lp_pool(g: Reader, x: Known, *, auto_pad: str, p: int, ceil_mode: int = 0, **window: Ints) -> Known:
    return g(
        "LpPool", x, p=p, **_sliding(x, auto_pad, _rounded_up(_Window.of(**window), auto_pad, ceil_mode))
    )


@rule("AveragePool")
def _average_pool(
    g: Reader, x: Known, *, auto_pad: str, count_include_pad: int, ceil_mode: int = 0, **settings: Ints
) -> Known:
    window = _Window.of(**settings)
    rounded = _rounded_up(window, auto_pad, ceil_mode)
    if count_include_pad and list(rounded.pads) != list(window.pads):
        # The padding that was asked for counts, but not what rounding up adds.
        rank, count_include_pad = len(window.kernels), 0
        x = _pad(g, x, ints([0, 0, *window.pads[:rank], 0, 0, *window.pads[rank:]]), mode="constant")
        rounded = rounded._replace(pads=np.subtract(rounded.pads, window.pads).tolist())
    return g("AveragePool", x, count_include_pad=count_include_pad, **_sliding(x, auto_pad, rounded))


@rule("BatchNormalization")
def _batch_norm(g: Reader, x: Known, *parameters: Known, epsilon: float, momentum: float) -> Known:
    alike = parameters if x.dtype is None else [g.cast(parameter, x.dtype) for parameter in parameters]
    return g("SpatialBN", x, *alike, epsilon=epsilon, is_test=True)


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


@rule("PRelu")
def _learned_relu(g: Reader, x: Known, slope: Known) -> Known:
    if slope.sizes is not None and x.sizes is not None:
        varying = [x.rank - slope.rank + axis for axis, size in enumerate(slope.sizes) if size != 1]
        if varying in ([], [1]):
            return g("PRelu", x, g("FlattenToVec", slope))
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
def _upsample(g: Reader, x: Known, scales: Known, *, mode: str) -> Known:
    return _resize_by(
        g, x, scales, None, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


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
    coordinates, factors = settings["coordinate_transformation_mode"], _image_factors(x, amounts, settings)
    if factors:
        scaling, whole = dict(zip(("height_scale", "width_scale"), factors)), all(f % 1 == 0 for f in factors)
        method = coordinates, settings["nearest_mode"]
        centred = "half_pixel" in method and method[1].startswith("round")
        if settings["mode"] == "nearest" and (method == ("asymmetric", "floor") or (whole and centred)):
            return g("ResizeNearest", x, **scaling)
        if settings["mode"] == "linear" and coordinates == "align_corners" and whole:
            return g("UpsampleBilinear", x, **scaling)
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
