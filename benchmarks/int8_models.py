"""The float nets of models.py, quantized as Caffe2's Int8 operators and as the same graph in ONNX.

Activations take the range that they have on one input. Weights have 7 bits, as the peers' products saturate
with more on processors without VNNI.
"""

import models
import numpy as np
from onnx import helper, numpy_helper

from caffe2.python import core
from recaffe.proto import NetDef
from recaffe.runtime import Workspace

NETS = ("squeezenet", "mobilenet_v2", "resnet50")


def float_blobs(job):
    workspace = Workspace()
    for name, value in {**job.weights, "x": job.inputs()[0]}.items():
        workspace.feed_blob(name, value)
    workspace.run_net_once(NetDef(op=job.operators))
    return workspace.fetch_blob


def layers(job):
    """Each operator, with the SpatialBN and the Relu that follow it, by type."""
    groups = []
    for op in job.operators:
        if op.type in ("SpatialBN", "Relu"):
            groups[-1][1][op.type] = op
        else:
            groups.append((op, {}))
    return groups


class Quantized(models.Job):
    """ONNX has the pairs of QuantizeLinear and DequantizeLinear that the peers fuse, and channels first."""

    # Runtimes round some values the other way, which moves an output by a few of its 255 steps.
    tolerance = 0.05

    def __init__(self, job):
        super().__init__(job.shape, [core.CreateOperator("NCHW2NHWC", "x", "pixels")])
        self.blob, self.types, self.nodes, self.constants = float_blobs(job), {}, [], []
        # Caffe2 joins only parts that are quantized alike.
        self.joined = {x: op.output[0] for op in job.operators if op.type == "Concat" for x in op.input}
        self.emit("Int8Quantize", ["pixels"], "image", "x", self.range_of("x"))
        for op, after in layers(job):
            y = self.translate(op, after)
        self.operators.append(core.CreateOperator("Int8Dequantize", y, "y"))
        self.nodes.append(helper.make_node("Identity", [y], ["y"]))

    def range_of(self, name):
        values = self.blob(self.joined.get(name, name))
        low, high = values.min(initial=0), values.max(initial=0)
        return np.float32((high - low) / 255), np.uint8(round(-255 * low / (high - low)))

    def node(self, kind, *inputs, output=None, **attributes):
        """Inputs are names or constants."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [output or f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def emit(self, kind, inputs, y, real, quantization, **arguments):
        """`real` is ONNX's value before it is rounded."""
        self.types[y] = scale, zero = quantization
        arguments |= {"Y_scale": float(scale), "Y_zero_point": int(zero), "order": "NHWC"}
        self.operators.append(core.CreateOperator(kind, inputs, y, **arguments))
        self.node("DequantizeLinear", self.node("QuantizeLinear", real, scale, zero), scale, zero, output=y)

    def parameters(self, op, norm, x_scale):
        """Fill in the weights and the bias, with a SpatialBN folded in."""
        w, b = map(self.blob, op.input[1:])
        if norm:
            gain, shift, mean, variance = map(self.blob, norm.input[1:])
            gain = gain / np.sqrt(variance + 1e-5)
            w, b = w * gain[:, None, None, None], (b - mean) * gain + shift
        scale = np.float32(np.abs(w).max() / 63)
        w, b = np.int8(np.rint(w / scale)), np.int32(np.rint(b / (scale * x_scale)))
        stored = np.moveaxis(w, 1, -1).view("u1") ^ 128
        for name, kind, values, shape, own_scale, zero in (
            (op.input[1], "Int8GivenTensorFill", stored.tobytes(), stored.shape, scale, 128),
            (op.input[2], "Int8GivenIntTensorFill", b.tolist(), b.shape, scale * x_scale, 0),
        ):
            arguments = dict(values=values, shape=shape, Y_scale=float(own_scale), Y_zero_point=zero)
            self.fills.append(core.CreateOperator(kind, [], name, **arguments))
        self.node("DequantizeLinear", w, scale, np.int8(0), output=op.input[1])
        self.node("DequantizeLinear", b, scale * x_scale, np.int32(0), output=op.input[2])

    def translate(self, op, after):
        inputs = ["image" if name == "x" else name for name in op.input]
        y, arguments = [op, *after.values()][-1].output[0], {argument.name: argument.i for argument in op.arg}
        if op.type in ("Conv", "FC"):
            self.parameters(op, after.get("SpatialBN"), self.types[inputs[0]][0])
        real, relu = self.real(op.type, inputs, **arguments), "Relu" * ("Relu" in after)
        quantization = self.types[inputs[0]] if op.type == "MaxPool" else self.range_of(y)
        real = self.node("Relu", real) if relu else real
        self.emit(f"Int8{op.type}{relu}", inputs, y, real, quantization, **arguments)
        return y

    def real(self, kind, inputs, kernel=0, stride=1, pad=0, global_pooling=0, **attributes):
        if kind == "FC":
            flat = self.node("QuantizeLinear", self.node("Flatten", inputs[0]), *self.types[inputs[0]])
            return self.node(
                "Gemm", self.node("DequantizeLinear", flat, *self.types[inputs[0]]), *inputs[1:], transB=1
            )
        if kernel:
            attributes |= {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        attributes |= {"axis": 1} if kind == "Concat" else {}
        return self.node("Global" * global_pooling + {"Sum": "Add"}.get(kind, kind), *inputs, **attributes)

    def onnx(self):
        x, y = helper.make_tensor_value_info("x", 1, self.shape), helper.make_tensor_value_info("y", 1, None)
        graph = helper.make_graph(self.nodes, "job", [x], [y], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        return model.SerializeToString()


def jobs(batch):
    return {name: Quantized(models.NETS[name](batch)) for name in NETS}
