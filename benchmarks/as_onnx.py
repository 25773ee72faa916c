"""The benchmark jobs as ONNX models, for the peers. It covers only what models.py uses."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from caffe2.python.utils import ArgsToDict


def _window(a):
    return dict(kernel_shape=[a["kernel"]] * 2, strides=[a["stride"]] * 2, pads=[a["pad"]] * 4)


def _translate(op, weights):
    """The ONNX type, inputs and attributes. An input may be an array, which becomes an initializer."""
    a, inputs = ArgsToDict(op.arg), list(op.input)
    match op.type:
        case "Conv":
            return "Conv", inputs, dict(_window(a), group=a["group"])
        case "MaxPool" | "AveragePool":
            return (
                (f"Global{op.type}", inputs, {}) if "global_pooling" in a else (op.type, inputs, _window(a))
            )
        case "FC":
            w = weights[inputs[1]]
            return "Conv", [inputs[0], w.reshape(*w.shape, 1, 1), inputs[2]], {}
        case "Concat":
            return "Concat", inputs, dict(axis=1)
        case "PadImage":
            return "Pad", [*inputs, np.int64([0, 0, 1, 1] * 2) * a["pad"]], dict(mode="reflect")
        case "ResizeNearest":
            rounding = dict(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
            return "Resize", [*inputs, "", np.float32([1, 1, 2, 2])], rounding
        case "ReduceFrontSum":
            return "ReduceSum", [*inputs, np.arange(a["num_reduce_dim"])], dict(keepdims=0)
        case "RoIAlign":
            rois, shift = weights[inputs[1]], "half_pixel" if a.pop("aligned", 0) else "output_half_pixel"
            a |= dict(output_height=a.pop("pooled_h"), output_width=a.pop("pooled_w"))
            return (
                "RoiAlign",
                [inputs[0], rois[:, 1:], np.int64(rois[:, 0])],
                dict(a, coordinate_transformation_mode=shift),
            )
    renamed = {"Sum": "Add", "SpatialBN": "BatchNormalization", "InstanceNorm": "InstanceNormalization"}
    return renamed.get(op.type, op.type), inputs, a if op.type == "LRN" else {}


def as_onnx(job):
    nodes, initializers = [], {}
    for op in job.operators:
        kind, inputs, attributes = _translate(op, job.weights)
        for position, given in enumerate(inputs):
            if not isinstance(given, str):
                inputs[position] = f"{op.output[0]}_{position}"
                initializers[inputs[position]] = given
            elif given in job.weights:
                initializers[given] = job.weights[given]
        nodes.append(helper.make_node(kind, inputs, op.output[:1], **attributes))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", job.shape), (nodes[-1].output[0], None))
    ]
    graph = helper.make_graph(
        nodes, "job", *ends, [numpy_helper.from_array(v, k) for k, v in initializers.items()]
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    ).SerializeToString()
