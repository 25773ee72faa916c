"""CNNModelHelper, the older way to call `brew`: its layers are the model's methods."""

from collections.abc import Callable
from typing import Any

from caffe2.python import brew, muji
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import Fill
from recaffe.proto import DeviceOption

__all__ = ["CNNModelHelper"]


def _method(layer: str) -> Callable[..., Any]:
    def add(self: "CNNModelHelper", *args: Any, **kwargs: Any) -> Any:
        # Scripts change these attributes after the model is made.
        settings = ("order", "use_cudnn", "cudnn_exhaustive_search")
        self.arg_scope.update({name: getattr(self, name) for name in settings})
        return getattr(brew, layer)(self, *args, **kwargs)

    return add


class CNNModelHelper(ModelHelper):
    """A ModelHelper that gives its `order` and cuDNN settings to every layer."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise ValueError(f"order should be 'NCHW' or 'NHWC', got {order!r}")
        arguments = {
            "order": order,
            "use_cudnn": use_cudnn,
            "cudnn_exhaustive_search": cudnn_exhaustive_search,
        }
        if ws_nbytes_limit:
            arguments["ws_nbytes_limit"] = ws_nbytes_limit
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model, arguments)
        self.order, self.use_cudnn = order, use_cudnn
        self.cudnn_exhaustive_search, self.ws_nbytes_limit = cudnn_exhaustive_search, ws_nbytes_limit

    Accuracy = _method("accuracy")
    AddWeightDecay = _method("add_weight_decay")
    AveragePool = _method("average_pool")
    Concat = DepthConcat = _method("concat")
    Conv = GroupConv = _method("conv")
    ConvNd = _method("conv_nd")
    ConvTranspose = _method("conv_transpose")
    Dropout = _method("dropout")
    FC = PackedFC = _method("fc")
    ImageInput = _method("image_input")
    InstanceNorm = _method("instance_norm")
    Iter = _method("iter")
    LRN = _method("lrn")
    MaxPool = _method("max_pool")
    MaxPoolWithIndex = _method("max_pool_with_index")
    PRelu = _method("prelu")
    Relu = _method("relu")
    Softmax = _method("softmax")
    SpatialBN = _method("spatial_bn")
    SpatialGN = _method("spatial_gn")
    Sum = _method("sum")
    Transpose = _method("transpose")

    @property
    def XavierInit(self) -> Fill:
        return "XavierFill", {}

    @property
    def MSRAInit(self) -> Fill:
        return "MSRAFill", {}

    @property
    def ZeroInit(self) -> Fill:
        return "ConstantFill", {}

    def ConstantInit(self, value: float) -> Fill:
        return "ConstantFill", {"value": value}

    @property
    def CPU(self) -> DeviceOption:
        return muji.OnCPU()

    @property
    def GPU(self) -> DeviceOption:
        return muji.OnGPU(0)
