"""Layers that add parameters to a model. Each parameter is named after the layer's output."""

from collections.abc import Callable, Sequence
from typing import Any

from caffe2.python._references import BlobReference, as_list
from caffe2.python.helpers.plain import concat, first
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import ExternalInitializer, Fill, Initializer, update_initializer
from caffe2.python.modeling.parameter_info import ParameterTags

WEIGHT, BIAS, COMPUTED = ParameterTags.WEIGHT, ParameterTags.BIAS, ParameterTags.COMPUTED_PARAM
_XAVIER: Fill = ("XavierFill", {})
_ZERO: Fill = ("ConstantFill", {})


def _param(model: ModelHelper, name: Any, shape: Sequence[int], initializer: Any, tag: Any) -> BlobReference:
    initializer = initializer if model.init_params else ExternalInitializer()
    return model.create_param(name, [int(size) for size in shape], initializer, tag)


def _constant(value: float) -> Initializer:
    return Initializer("ConstantFill", value=float(value))


def _weights_and_bias(
    model: ModelHelper, name: Any, shape: Sequence[int], outputs: int, options: dict[str, Any]
) -> list[BlobReference]:
    """`<name>_w` and `<name>_b`. It takes the options that describe them out of `options`."""
    weight = update_initializer(
        options.pop("WeightInitializer", None), options.pop("weight_init", None), _XAVIER
    )
    bias = update_initializer(options.pop("BiasInitializer", None), options.pop("bias_init", None), _ZERO)
    params = [_param(model, name + "_w", shape, weight, WEIGHT)]
    if not options.pop("no_bias", False):
        params.append(
            _param(model, name + "_b", [outputs], bias, [BIAS, *[COMPUTED] * ("freeze_bias" in options)])
        )
    return params


def fc(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int,
    weight_init: Fill | None = None, bias_init: Fill | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """A fully connected layer."""
    blob_out = blob_out or model.net.NextName()
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init}
    params = _weights_and_bias(model, blob_out, [dim_out, dim_in], dim_out, kwargs)
    if kwargs.pop("enable_tensor_core", False):
        kwargs["engine"] = "TENSORCORE"
    return model.net.FC([blob_in, *params], blob_out, **kwargs)


def _convolution(
    model: ModelHelper, op_type: str, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int,
    sizes: Sequence[int], *, group: int = 1, order: str = "NCHW", use_cudnn: bool = False,
    cudnn_exhaustive_search: bool = False, ws_nbytes_limit: int | None = None,
    transform_inputs: Callable[..., None] | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    blob_out = blob_out or model.net.NextName()
    filters, depth = (dim_out, dim_in // group) if op_type == "Conv" else (dim_in, dim_out // group)
    shape = [filters, depth, *sizes] if order == "NCHW" else [filters, *sizes, depth]
    inputs = [blob_in, *_weights_and_bias(model, blob_out, shape, dim_out, kwargs)]
    if transform_inputs:
        transform_inputs(model, blob_out, inputs)
    if kwargs.get("engine") is not None and (kwargs["engine"] == "CUDNN") != bool(use_cudnn):
        raise ValueError(f"engine={kwargs['engine']!r} contradicts use_cudnn={use_cudnn}")
    if use_cudnn:
        hints = {"exhaustive_search": cudnn_exhaustive_search, "ws_nbytes_limit": ws_nbytes_limit or None}
        kwargs = {"engine": "CUDNN", **hints, **kwargs}
    return getattr(model.net, op_type)(
        inputs, blob_out, order=order, group=None if group == 1 else group, **kwargs
    )


def _square_or_pair(kernel: int | Sequence[int]) -> dict[str, Any]:
    if not isinstance(kernel, Sequence):
        return {"sizes": [kernel] * 2, "kernel": kernel}
    assert len(kernel) == 2, f"kernel is one size or two, got {kernel}; brew.conv_nd takes any number"
    return {"sizes": kernel, "kernel_h": kernel[0], "kernel_w": kernel[1]}


def conv(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int, kernel: int | Sequence[int],
    weight_init: Fill | None = None, bias_init: Fill | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """A convolution over two axes."""
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init, **_square_or_pair(kernel)}
    return _convolution(model, "Conv", blob_in, blob_out, dim_in, dim_out, **kwargs)


def group_conv_deprecated(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int, kernel: int | Sequence[int],
    weight_init: Fill | None = None, bias_init: Fill | None = None, group: int = 1, **kwargs: Any,
) -> Any:  # fmt: skip
    """A grouped convolution as one Conv for each group, as the first models stored their weights."""
    if dim_in % group or dim_out % group:
        raise ValueError(f"{dim_in} and {dim_out} channels do not both divide into {group} groups")
    order, names = kwargs.get("order", "NCHW"), [f"_{blob_out}_gconv_split_{k}" for k in range(group)]
    settings = dim_in // group, dim_out // group, kernel, weight_init, bias_init
    parts = enumerate(as_list(model.net.Split(blob_in, names, order=order)))
    outputs = [conv(model, part, blob_out + f"_gconv_{k}", *settings, **kwargs) for k, part in parts]
    return concat(model, outputs, blob_out, order=order)


def conv_nd(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int, kernel: int | Sequence[int],
    weight_init: Fill | None = None, bias_init: Fill | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """A convolution over as many axes as `kernel` has sizes."""
    sizes = list(kernel) if isinstance(kernel, Sequence) else [kernel]
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init, "kernels": sizes}
    return _convolution(model, "Conv", blob_in, blob_out, dim_in, dim_out, sizes, **kwargs)


def conv_transpose(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int, kernel: int | Sequence[int],
    weight_init: Fill | None = None, bias_init: Fill | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init, **_square_or_pair(kernel)}
    return _convolution(model, "ConvTranspose", blob_in, blob_out, dim_in, dim_out, **kwargs)


def prelu(
    model: ModelHelper, blob_in: Any, blob_out: Any, num_channels: int = 1, slope_init: Fill | None = None,
    order: str = "NCHW", **_: Any,
) -> Any:  # fmt: skip
    initializer = update_initializer(None, slope_init, ("ConstantFill", {"value": 0.25}))
    slope = _param(model, blob_out + "_slope", [num_channels], initializer, None)
    return model.net.PRelu([blob_in, slope], blob_out, order=None if order == "NCHW" else order)


def _scale_and_bias(
    model: ModelHelper,
    name: Any,
    channels: int,
    scale: Any = None,
    bias: Any = None,
    suffixes: tuple[str, str] = ("_s", "_b"),
) -> list[BlobReference]:
    parts = zip(suffixes, (scale or _constant(1), bias or _constant(0)), (WEIGHT, BIAS))
    return [_param(model, name + suffix, [channels], initializer, tag) for suffix, initializer, tag in parts]


def _running_statistics(model: ModelHelper, name: Any, channels: int) -> list[BlobReference]:
    parts = (("_rm", 0), ("_riv", 1))
    return [_param(model, name + suffix, [channels], _constant(start), COMPUTED) for suffix, start in parts]


def _norm_parameters(
    model: ModelHelper, name: Any, channels: int, scale: float, bias: float, options: dict[str, Any]
) -> list[BlobReference]:
    """A scale and a bias that start as constants. It takes the initializers out of `options`."""
    for unused in ("RunningMeanInitializer", "RunningVarianceInitializer"):
        options.pop(unused, None)
    scale_fill, bias_fill = (
        update_initializer(options.pop(option, None), None, ("ConstantFill", {"value": float(value)}))
        for option, value in (("ScaleInitializer", scale), ("BiasInitializer", bias))
    )
    return _scale_and_bias(model, name, channels, scale_fill, bias_fill)


def spatial_bn(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, init_scale: float = 1.0,
    init_bias: float = 0.0, **kwargs: Any,
) -> Any:  # fmt: skip
    """Batch norm. Unless `is_test`, it updates its running mean `_rm` and variance `_riv`."""
    blob_out = blob_out or model.net.NextName()
    params = _norm_parameters(model, blob_out, dim_in, init_scale, init_bias, kwargs)
    running = _running_statistics(model, blob_out, dim_in)
    saved = [] if kwargs.get("is_test") else [*running, blob_out + "_sm", blob_out + "_siv"]
    return first(model.net.SpatialBN([blob_in, *params, *running], [blob_out, *saved], **kwargs))


def spatial_gn(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, init_scale: float = 1.0,
    init_bias: float = 0.0, **kwargs: Any,
) -> Any:  # fmt: skip
    """Group norm."""
    blob_out = blob_out or model.net.NextName()
    params = _norm_parameters(model, blob_out, dim_in, init_scale, init_bias, kwargs)
    return model.net.GroupNorm(
        [blob_in, *params], [blob_out, blob_out + "_mean", blob_out + "_std"], **kwargs
    )[0]


def instance_norm(model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, **kwargs: Any) -> Any:
    """Unless `is_test`, it keeps its statistics as `_sm` and `_siv`."""
    blob_out = blob_out or model.net.NextName()
    saved = [] if kwargs.get("is_test") else [blob_out + "_sm", blob_out + "_siv"]
    params = _scale_and_bias(model, blob_out, dim_in)
    return first(model.net.InstanceNorm([blob_in, *params], [blob_out, *saved], **kwargs))


def layer_norm(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int | Sequence[int], axis: int = 1,
    epsilon: float = 1e-4, initial_scale: float = 1.0, initial_bias: float = 0.0,
) -> Any:  # fmt: skip
    """Gives the output, the mean and the standard deviation."""
    shape = dim_in if isinstance(dim_in, Sequence) else [dim_in]
    scale = _param(model, blob_out + "_scale", shape, _constant(initial_scale), WEIGHT)
    bias = _param(model, blob_out + "_bias", shape, _constant(initial_bias), BIAS)
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.LayerNorm(
        [blob_in, scale, bias], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True
    )


def moments_with_running_stats(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, order: str = "NCHW", **_: Any
) -> Any:
    """Each channel's mean and variance. It also makes running statistics, for the caller to update."""
    _running_statistics(model, blob_out, dim_in)
    axes = [0, 2, 3] if order == "NCHW" else [0, 1, 2]
    return model.net.Moments(blob_in, [blob_out + "_sm", blob_out + "_sv"], axes=axes, keepdims=False)


def elementwise_linear(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim: int,
    weight_init: Fill | None = None, bias_init: Fill | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    blob_out = blob_out or model.net.NextName()
    scale, bias = (fill and update_initializer(None, fill, fill) for fill in (weight_init, bias_init))
    params = _scale_and_bias(model, blob_out, dim, scale, bias, suffixes=("_w", "_b"))
    return model.net.ElementwiseLinear([blob_in, *params], blob_out, **kwargs)
