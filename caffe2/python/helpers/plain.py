"""Layers that have no parameters."""

from collections.abc import Callable, Sequence
from typing import Any

from caffe2.python import control_ops_util, scope
from caffe2.python.model_helper import ModelHelper
from recaffe.proto import DeviceOption, TensorProto, caffe2_pb2


def first(made: Any) -> Any:
    """An operator's main output."""
    return made[0] if isinstance(made, tuple) else made


def _layer(
    op_type: str, side_output: tuple[str, str] | None = None, cudnn: bool = False
) -> Callable[..., Any]:
    """A layer of one operator. With `cudnn`, use_cudnn becomes the operator's engine.

    `side_output` is what goes before and after the output's name, to name a second output.
    """

    def layer(model: ModelHelper, blob_in: Any, blob_out: Any = None, **kwargs: Any) -> Any:
        if cudnn and kwargs.pop("use_cudnn", False):
            kwargs["engine"] = "CUDNN"
        if kwargs.pop("enable_tensor_core", False):
            kwargs["engine"] = "TENSORCORE"
        if side_output:
            main = blob_out or model.net.NextName()
            blob_out = [main, side_output[0] + main + side_output[1]]
        return first(getattr(model.net, op_type)(blob_in, blob_out, **kwargs))

    layer.__doc__ = f"Add a {op_type} operator."
    return layer


ONE_OPERATOR = {
    "arg_min": _layer("ArgMin"),
    "average_pool": _layer("AveragePool", cudnn=True),
    "batch_mat_mul": _layer("BatchMatMul"),
    "dropout": _layer("Dropout", ("_", "_mask"), cudnn=True),
    "fused_8bit_rowwise_quantized_to_float": _layer("Fused8BitRowwiseQuantizedToFloat"),
    "lrn": _layer("LRN", ("_", "_scale")),
    "mat_mul": _layer("MatMul"),
    "max_pool": _layer("MaxPool", cudnn=True),
    "max_pool_with_index": _layer("MaxPoolWithIndex", ("", "_index")),
    "reduce_sum": _layer("ReduceSum"),
    "relu": _layer("Relu", cudnn=True),
    "softmax": _layer("Softmax", cudnn=True),
    "sub": _layer("Sub"),
    "sum": _layer("Sum"),
    "tanh": _layer("Tanh", cudnn=True),
    "transpose": _layer("Transpose", cudnn=True),
}
for _name, _function in ONE_OPERATOR.items():
    _function.__name__ = _name  # which `arg_scope` goes by


def concat(model: ModelHelper, blobs_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)
    return model.net.Concat(blobs_in, [blob_out, "_" + blob_out + "_concat_dims"], **kwargs)[0]


def counter(model: ModelHelper, blob_out: Any, **kwargs: Any) -> Any:
    """`brew.iter`: a count of the runs so far. It stays on the CPU."""
    kwargs["device_option"] = DeviceOption(device_type=caffe2_pb2.PROTO_CPU)
    model.param_init_net.ConstantFill([], blob_out, shape=[1], value=0, dtype=TensorProto.INT64, **kwargs)
    return model.net.Iter(blob_out, blob_out, **kwargs)


def accuracy(
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    top_k: int | None = None,
    device_option: DeviceOption | None = None,
    **_: Any,
) -> Any:
    return model.net.Accuracy(blob_in, blob_out, top_k=top_k, device_option=device_option)


def image_input(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    order: str = "NCHW",
    use_gpu_transform: bool = False,
    **kwargs: Any,
) -> Any:
    """Images in `order`, their labels and any further outputs of ImageInput."""
    assert "is_test" in kwargs, "image_input needs is_test, which says whether to crop and mirror at random"
    if order != "NCHW" or use_gpu_transform:
        return model.net.ImageInput(blob_in, blob_out, use_gpu_transform=order == "NCHW" or None, **kwargs)
    images, *others = model.net.ImageInput(blob_in, [blob_out[0] + "_nhwc", *blob_out[1:]], **kwargs)
    return model.net.NHWC2NCHW(images, blob_out[0]), *others


def db_input(model: ModelHelper, blobs_out: Any, batch_size: int, db: str, db_type: str) -> Any:
    """Read a batch from a database on each run."""
    return model.TensorProtosDBInput([], blobs_out, batch_size, db, db_type)


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay` times each weight in the current scope to its gradient. Biases are left alone."""
    if weight_decay <= 0:
        return
    decay = model.param_init_net.ConstantFill([], "wd", shape=[1], value=float(weight_decay))
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    for weight in model.weights:
        if str(weight).startswith(scope.CurrentNameScope()):
            grad = model.param_to_grad[weight]
            model.net.WeightedSum([grad, one, weight, decay], grad)


def cond(
    model: ModelHelper,
    cond_blob: Any,
    external_blobs: Sequence[Any],
    then_model: ModelHelper,
    else_model: ModelHelper | None = None,
) -> None:
    """Run one model or the other. Of the blobs that they write, only `external_blobs` are seen outside."""
    control_ops_util.add_if_op(
        model.net, cond_blob, external_blobs, then_model.net, else_model.net if else_model else None
    )


def loop(
    model: ModelHelper,
    cond_blob: Any,
    external_blobs: Sequence[Any],
    loop_model: ModelHelper,
    cond_model: ModelHelper | None = None,
) -> None:
    """Run `loop_model` while `cond_blob` is true. `cond_model` runs before each test."""
    control_ops_util.add_while_op(
        model.net, cond_blob, external_blobs, loop_model.net, cond_model.net if cond_model else None
    )
