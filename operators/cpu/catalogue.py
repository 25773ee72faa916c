"""Every microkernel, for compiling ahead of time."""

import itertools
import sys

from recaffe.operators.cpu import (
    counting,
    elementwise,
    gemm,
    image,
    quantized_embeddings,
    reductions,
    softmax,
)
from recaffe.operators.cpu.conv import depthwise, transforms
from recaffe.operators.cpu.conv.toom_cook import Method
from recaffe.operators.cpu.int8 import depthwise as int8_depthwise
from recaffe.operators.cpu.int8 import elementwise as int8_elementwise
from recaffe.operators.cpu.int8 import product, staging, weights
from recaffe.operators.cpu.int8 import winograd as int8_winograd
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.roi import sampling
from recaffe.operators.spec import FLOAT32, INT64


def all_microkernels() -> list[Microkernel]:
    """Windows are compiled for each geometry, so only the usual ones are here. Generated loops are not."""
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]
    microkernels = [
        value for module in modules for value in vars(module).values() if isinstance(value, Microkernel)
    ]
    microkernels += map(gemm.gemm_microkernel, (False, True))
    microkernels += map(counting.running_microkernel, (FLOAT32, INT64))
    microkernels += map(softmax.softmax_microkernel, (False, True))
    microkernels += map(image.gather_microkernel, (0, *range(2, elementwise.NARROW + 1)))
    narrow = itertools.product(range(2, elementwise.NARROW + 1), (False, True))
    microkernels += itertools.starmap(elementwise.interleaving, narrow)
    microkernels += map(sampling.largest_sample, ("max", "max_corner"))
    microkernels += map(product.product_microkernel, weights.OPERANDS)
    microkernels += map(staging.band_microkernel, (False, True))
    microkernels += itertools.starmap(int8_depthwise.window_microkernel, int8_depthwise.GEOMETRIES)
    microkernels += map(int8_winograd.input_microkernel, int8_winograd.TILES)
    microkernels += map(int8_elementwise.quantize_microkernel, int8_elementwise.PLANES)
    microkernels += map(quantized_embeddings.sums_microkernel, quantized_embeddings.BITS)
    for make in (reductions.down_columns, reductions.along_rows, reductions.merge_totals):
        microkernels += map(make, reductions.REDUCERS)
    for method in (
        Method(*each) for each in ((2, 3), (3, 3), (4, 3), (2, 5), (4, 5), (2, 3, 2), (3, 3, 2), (4, 3, 2))
    ):
        makers = transforms.transform_input, transforms.transform_gradient, transforms.transform_output
        microkernels += (make(method, method) for make in makers)
    geometries = itertools.product(("depthwise", "max", "mean"), range(1, 8), (1, 2, 3), [1], [1])
    return list(dict.fromkeys([*microkernels, *itertools.starmap(depthwise.window_microkernel, geometries)]))
