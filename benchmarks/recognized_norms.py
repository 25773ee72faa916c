"""Time a normalization that is spelled out in primitives beside the operator itself."""

import time

import numpy as np

from recaffe.proto import NetDef
from recaffe.runtime import Workspace
from recaffe.runtime.graph.writing import operator_def as op

SHAPE = (8, 32, 32, 64)


def spelled_out(axes):
    return [
        op("ReduceMean", "x", "mean", axes=axes),
        op("Sub", "x mean", "centred"),
        op("Pow", "centred", "squares", exponent=2.0),
        op("ReduceMean", "squares", "variance", axes=axes),
        op("Add", "variance epsilon", "padded"),
        op("Sqrt", "padded", "std"),
        op("Div", "centred std", "unit"),
        op("Mul", "unit scale", "scaled"),
        op("Add", "scaled bias", "y"),
    ]


for whole, axes, shape in (
    (op("InstanceNorm", "x scale bias", "y"), [2, 3], (32, 1, 1)),
    (op("LayerNorm", "x scale bias", "y", axis=-1, elementwise_affine=1), [-1], (64,)),
):
    workspace, rng = Workspace(), np.random.RandomState(0)
    for name, size in {"x": SHAPE, "scale": shape, "bias": shape}.items():
        workspace.feed_blob(name, rng.standard_normal(size).astype("f4"))
    workspace.feed_blob("epsilon", np.float32([1e-5]))
    nets = [workspace.create_net(NetDef(name=str(len(ops)), op=ops)) for ops in ([whole], spelled_out(axes))]
    times = [[], []]
    for turn in range(4000):  # in alternating runs of 20, so that both meet the same noise
        began = time.perf_counter()
        nets[turn // 20 % 2].run()
        times[turn // 20 % 2].append(1e3 * (time.perf_counter() - began))
    fused, recognized = map(np.median, times)
    print(f"{whole.type}: {fused:.3f} ms, spelled out {recognized:.3f} ms, ratio {recognized / fused:.2f}")
