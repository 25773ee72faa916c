"""Writing Caffe2 models as ONNX."""

from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators import Spec
from recaffe.proto import NetDef, NetSource, load_net
from recaffe.runtime.graph.parsing import read_first
from recaffe.runtime.onnx import to_onnx  # before onnx, to say how to install that

from onnx import GraphProto, ModelProto, helper  # isort: skip

__all__ = ["Caffe2Frontend", "caffe2_net_to_onnx_graph", "caffe2_net_to_onnx_model"]

# Each input's ONNX element type and shape, by name. Those of other blobs are worked out anew.
ValueInfo = Mapping[str, tuple[int, Sequence[int]]]


class Caffe2Frontend:
    @classmethod
    def caffe2_net_to_onnx_model(
        cls, predict_net: NetSource, init_net: NetSource | None = None, value_info: ValueInfo | None = None
    ) -> ModelProto:
        net = load_net(predict_net)
        computed = {name for op in net.op for name in op.output} - set(read_first(net.op))
        inputs = {
            str(name): Spec(tuple(shape), np.dtype(helper.tensor_dtype_to_np_dtype(element)))
            for name, (element, shape) in (value_info or {}).items()
            if str(name) not in computed
        }
        return to_onnx(NetDef() if init_net is None else init_net, net, inputs)

    @classmethod
    def caffe2_net_to_onnx_graph(
        cls, predict_net: NetSource, init_net: NetSource | None = None, value_info: ValueInfo | None = None
    ) -> GraphProto:
        return cls.caffe2_net_to_onnx_model(predict_net, init_net, value_info).graph


caffe2_net_to_onnx_model = Caffe2Frontend.caffe2_net_to_onnx_model
caffe2_net_to_onnx_graph = Caffe2Frontend.caffe2_net_to_onnx_graph
