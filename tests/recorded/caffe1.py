"""Small Caffe 1 models. Run with a file name, it records there what OpenCV 4's dnn module makes of them."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from recaffe.proto import caffe1_pb2

SHAPE = (1, 4, 5, 4)


def layer(kind, settings="", bottoms="x", tops="y", name=None):
    ends = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{y}"' for y in tops.split()]
    word, kind = (
        ("layers", kind)
        if kind.isupper() and kind not in ("LRN", "ELU", "MVN", "BNLL")
        else ("layer", f'"{kind}"')
    )
    return f'{word} {{ name: "{name or tops.split()[0]}" type: {kind} {" ".join(ends)} {settings} }}\n'


def conv(settings, kind="Convolution", **ends):
    return layer(kind, f"convolution_param {{ {settings} }}", **ends)


def pool(settings, **ends):
    settings += " pool: MAX" * ("pool:" not in settings)  # OpenCV lacks this default
    return layer("Pooling", f"pooling_param {{ {settings} }}", **ends)


HALVES = layer("Slice", tops="a b")
# For each case: the layers, and the shapes of each layer's blobs.
CASES = {
    "conv": (conv("num_output: 2 kernel_size: 3 pad: 1 stride: 2"), {"y": [(2, 4, 3, 3), (2,)]}),
    "conv by sides": (
        conv(
            "num_output: 2 group: 2 bias_term: false "
            "kernel_h: 3 kernel_w: 1 pad_h: 1 pad_w: 0 stride_h: 1 stride_w: 2"
        ),
        {"y": [(2, 2, 3, 1)]},
    ),
    "dilated": (
        conv("num_output: 1 kernel_size: [2, 3] dilation: 2 pad: [0, 1]"),
        {"y": [(1, 4, 2, 3), (1,)]},
    ),
    "deconv": (
        conv("num_output: 2 group: 2 kernel_size: 3 stride: 2 pad: 2", "Deconvolution"),
        {"y": [(4, 1, 3, 3), (2,)]},
    ),
    "max pool": (pool("kernel_size: 2 stride: 2"), {}),
    "padded max pool": (pool("kernel_size: 2 stride: 2 pad: 1"), {}),
    "pool rounding down": (pool("kernel_size: 2 stride: 2 ceil_mode: false"), {}),
    "mean pool": (pool("pool: AVE kernel_size: 3 stride: 2"), {}),
    "padded mean pool": (pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"), {}),
    "clipped mean pool": (pool("pool: AVE kernel_size: 2 stride: 2 pad: 1"), {}),
    "dense mean pool": (pool("pool: AVE kernel_h: 3 kernel_w: 4 pad_h: 1 pad_w: 0"), {}),
    "global pool": (pool("pool: AVE global_pooling: true"), {}),
    "inner product": (
        layer("InnerProduct", "inner_product_param { num_output: 3 }")
        + layer("Softmax", bottoms="y", tops="z"),
        {"y": [(3, 80), (3,)]},
    ),
    "inner product of rows": (
        layer("InnerProduct", "inner_product_param { num_output: 3 axis: 2 bias_term: false }"),
        {"y": [(3, 20)]},
    ),
    "batch norm": (
        layer("BatchNorm", "batch_norm_param { eps: 0.1 }")
        + layer("Scale", "scale_param { bias_term: true }", "y", "y", "s"),
        {"y": [(4,), (4,), (1,)], "s": [(4,), (4,)]},
    ),
    "excitation": (
        pool("global_pooling: true", tops="p")
        + layer("Flatten", "", "p", "f")
        + layer("Scale", "scale_param { axis: 0 }", "x f"),
        {},
    ),
    "lrn": (layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"), {}),
    "lrn within channels": (
        layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
        {},
    ),
    "difference": (HALVES + layer("Eltwise", "eltwise_param { coeff: [1, -2] }", "a b"), {}),
    "product": (HALVES + layer("Eltwise", "eltwise_param { operation: PROD }", "a b a"), {}),
    "maximum": (HALVES + layer("Eltwise", "eltwise_param { operation: MAX }", "a b"), {}),
    "slice and join": (
        layer("Slice", "slice_param { axis: 2 slice_point: [1, 3] }", tops="a b c")
        + layer("Concat", "concat_param { axis: 2 }", "c a b"),
        {},
    ),
    "crop": (
        conv("num_output: 1 kernel_size: 3", tops="c")
        + layer("Crop", "crop_param { offset: [2, 1] }", "x c"),
        {"c": [(1, 4, 3, 3), (1,)]},
    ),
    "flatten": (layer("Flatten", "flatten_param { axis: 1 end_axis: 2 }"), {}),
    "reshape": (layer("Reshape", "reshape_param { shape { dim: [0, 2, -1, 0] } }"), {}),
    "reshape of an axis": (
        layer("Reshape", "reshape_param { shape { dim: [2, -1] } axis: 1 num_axes: 1 }"),
        {},
    ),
    "softmax of channels": (layer("Dropout", tops="d") + layer("Softmax", bottoms="d"), {}),
    "power": (layer("Power", "power_param { power: 2 scale: -0.5 shift: 1 }"), {}),
    "exp": (layer("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"), {}),
    "prelu": (layer("PReLU"), {"y": [(4,)]}),
    "leaky": (layer("ReLU", "relu_param { negative_slope: 0.1 }"), {}),
    "activations": (
        layer("ELU", tops="a")
        + layer("TanH", "", "a", "b")
        + layer("AbsVal", "", "b", "c")
        + layer("BNLL", "", "c", "d")
        + layer("Sigmoid", bottoms="d"),
        {},
    ),
    "mvn": (layer("MVN"), {}),
    "older spelling": (
        conv("num_output: 2 kernel_size: 2", "CONVOLUTION", tops="c")
        + layer("RELU", "", "c", "c", "r")
        + layer("INNER_PRODUCT", "blobs_lr: 1 inner_product_param { num_output: 3 }", "c"),
        {"c": [(2, 4, 2, 2), (1, 1, 1, 2)], "y": [(1, 1, 3, 24), (1, 1, 1, 3)]},
    ),
}


def sample(shape=SHAPE):
    return np.random.RandomState(0).uniform(-2, 2, shape).astype(np.float32)


def caffemodel(weights, is_old=False):
    """`weights` has arrays for each layer, or the shapes of positive ones to make up."""
    net, random = caffe1_pb2.NetParameter(), np.random.RandomState(1)
    for name, blobs in weights.items():
        stored = (net.layers if is_old else net.layer).add(name=name)
        for blob in blobs:
            array = random.uniform(0.1, 1, blob) if isinstance(blob, tuple) else np.asarray(blob)
            four = dict(zip(("num", "channels", "height", "width"), array.shape))
            stored.blobs.add(
                data=array.ravel().tolist(), **four if is_old else {"shape": {"dim": array.shape}}
            )
    if not weights:
        net.layer.add(name="unused")
    return net


def write(folder, layers, weights, shape=SHAPE):
    """The paths of a .prototxt and a .caffemodel."""
    paths = Path(folder, "deploy.prototxt"), Path(folder, "weights.caffemodel")
    paths[0].write_text('input: "x"\n' + "".join(f"input_dim: {size}\n" for size in shape) + layers)
    paths[1].write_bytes(caffemodel(weights, layers.startswith("layers")).SerializeToString())
    return list(map(str, paths))


if __name__ == "__main__":
    import cv2

    lines = []
    for label, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            net = cv2.dnn.readNetFromCaffe(*write(folder, *case))
        net.setInput(sample())
        lines.append(f"{json.dumps(label)}: {json.dumps(np.round(net.forward().astype(float), 6).tolist())}")
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
