"""What each layer adds to a model. Run under Caffe2 with a file name, it records that there."""

import json
import sys

from caffe2.python import brew, cnn, core, model_helper, utils
from caffe2.python.modeling.initializers import Initializer, PseudoFP16Initializer
from caffe2.python.modeling.parameter_sharing import ParameterSharing

GAUSSIAN = ("GaussianFill", {"std": 0.5})
# Arguments that change nothing: the default order, and switches for cuDNN.
IDLE = [("order", "NCHW")] + [
    (name, on) for name in ("use_cudnn", "cudnn_exhaustive_search") for on in (0, 1)
]


def scoped(model):
    with core.NameScope("tower"), brew.arg_scope([brew.conv], pad=1, weight_init=GAUSSIAN):
        x = brew.conv(model, "x", "a", 2, 4, 3)
        brew.spatial_bn(model, brew.conv(model, x, "b", 4, 4, 3, pad=2), "bn", 4, is_test=False)
    return brew.conv(model, x, "c", 4, 4, 3)


def shared(model):
    with ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with core.NameScope(side):
                brew.fc(model, "x", "y", 2, 3)


def decayed(model):
    y = model.FC(model.Conv("x", "conv", 1, 2, 3, weight_init=model.MSRAInit), "fc", 8, 1)
    model.AddGradientOperators({y: "fc_grad"})
    del model.Proto().op[:]  # the backward pass has tests of its own
    model.AddWeightDecay(0.25)


BREW = {
    "fc": lambda m: brew.fc(m, "x", "y", 2, 3, bias_init=GAUSSIAN, axis=2),
    "fc in float16": lambda m: brew.fc(m, "x", "y", 2, 3, WeightInitializer=PseudoFP16Initializer),
    "conv": lambda m: brew.conv(m, "x", "y", 2, 4, 3, stride=2, pad=1),
    "conv of two sizes": lambda m: brew.conv(m, "x", "y", 2, 4, [1, 3], no_bias=True, use_cudnn=False),
    "group_conv": lambda m: brew.group_conv(m, "x", "y", 4, 6, 3, group=2, order="NHWC"),
    "conv_nd": lambda m: brew.conv_nd(m, "x", "y", 2, 4, [1, 2, 3]),
    "conv_transpose": lambda m: brew.conv_transpose(m, "x", "y", 2, 4, 3, stride=2),
    "spatial_bn": lambda m: brew.spatial_bn(m, "x", "y", 3, init_scale=0.5, is_test=False),
    "spatial_bn for testing": lambda m: brew.spatial_bn(m, "x", "y", 3, is_test=True),
    "spatial_gn": lambda m: brew.spatial_gn(m, "x", "y", 4, group=2),
    "instance_norm": lambda m: brew.instance_norm(m, "x", "y", 3),
    "layer_norm": lambda m: brew.layer_norm(m, "x", "y", [3], epsilon=0.5)[0],
    "prelu": lambda m: brew.prelu(m, "x", "y", 3),
    "elementwise_linear": lambda m: brew.elementwise_linear(m, "x", "y", 3),
    "max_pool": lambda m: brew.max_pool(m, "x", "y", kernel=2),
    "average_pool": lambda m: brew.average_pool(m, "x", "y", global_pooling=True),
    "dropout": lambda m: brew.dropout(m, "x", "y", ratio=0.25, is_test=False),
    "lrn": lambda m: brew.lrn(m, "x", "y", size=3),
    "activations": lambda m: brew.softmax(m, brew.tanh(m, brew.relu(m, "x", "x"), "t"), "y"),
    "concat": lambda m: brew.concat(m, ["a", "b"], "y", axis=2),
    "accuracy": lambda m: brew.accuracy(m, ["x", "label"], "y") and None,
    "iter": lambda m: brew.iter(m, "count"),
    "db_input": lambda m: brew.db_input(m, ["x", "label"], 8, "train.db", "minidb")[0],
    "create_param": lambda m: m.create_param("p", [2], Initializer("UniformFill", max=2.0), "WEIGHT"),
    "scoped": scoped,
    "shared": shared,
}
CNN = {
    "Conv": lambda m: m.Conv("x", "y", 2, 4, 3, weight_init=m.ConstantInit(0.5), bias_init=m.XavierInit),
    "SpatialBN": lambda m: m.Relu(m.SpatialBN("x", "y", 3, is_test=False), "y"),
    "MaxPool": lambda m: m.MaxPool("x", "y", kernel=3),
    "DepthConcat": lambda m: m.DepthConcat(["a", "b"], "y"),
    "AddWeightDecay": decayed,
}
CASES = {
    **{label: (model_helper.ModelHelper, build) for label, build in BREW.items()},
    **{f"cnn {label}": (lambda: cnn.CNNModelHelper("NHWC"), build) for label, build in CNN.items()},
    "without init_params": (lambda: model_helper.ModelHelper(init_params=False), scoped),
}


def describe(op):
    arguments = []
    for name, value in sorted(utils.ArgsToDict(op.arg).items()):
        value = value.decode() if isinstance(value, bytes) else value
        if (name, value) not in IDLE:
            arguments.append(f"{name}={value}")
    return " ".join([op.type, *op.input, "->", *op.output, *arguments, op.engine]).strip()


def record(label):
    make, build = CASES[label]
    model = make()
    given = build(model)
    lists = model.params, model.weights, model.biases, model.GetComputedParams()
    return {
        "gives": str(given),
        "operators": [describe(op) for op in (*model.InitProto().op, *model.Proto().op)],
        "params, weights, biases, computed": [" ".join(map(str, blobs)) for blobs in lists],
    }


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(record(k))}" for k in CASES) + "\n}\n")
