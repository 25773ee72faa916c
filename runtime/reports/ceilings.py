"""How fast this machine can multiply, and how fast it can read memory."""

from typing import NamedTuple

import numpy as np

from recaffe.operators import Array
from recaffe.proto import NetDef
from recaffe.runtime.benchmark import Layer
from recaffe.runtime.graph.writing import operator_def
from recaffe.runtime.workspace import Workspace


class Ceilings(NamedTuple):
    """A device's peak rates: GFLOP/s of arithmetic, and GB/s of reading memory."""

    gflops: float
    gbps: float

    def least_ms(self, layer: Layer) -> float:
        """The time of a layer's nominal arithmetic or of its memory traffic, whichever is longer."""
        return max(layer.flops / self.gflops, (layer.bytes_read + layer.bytes_written) / self.gbps) / 1e6


def measure_ceilings(device: str | None = None) -> Ceilings:
    """The best rates of a matrix product whose weights stay in cache, and of a sum over 256 MB."""
    product = _time("FC", device, x=np.ones((4096, 384), "f4"), w=np.ones((256, 384), "f4"))
    return Ceilings(product.gflops, _time("ReduceFrontSum", device, x=np.ones((1 << 14, 1 << 12), "f4")).gbps)


def _time(kind: str, device: str | None, **inputs: Array) -> Layer:
    workspace = Workspace(device=device)
    for name, array in inputs.items():
        workspace.feed_blob(name, array)
    workspace.create_net(NetDef(name="ceiling", op=[operator_def(kind, list(inputs), ["y"])]))
    rounds = [workspace.benchmark("ceiling", 1, 5).layers[0] for _ in range(5)]
    return min(rounds, key=lambda layer: layer.ms.median)
