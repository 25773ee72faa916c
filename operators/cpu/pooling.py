"""MaxPool and AveragePool."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.buffer import Buffer
from recaffe.operators.cpu.convolution import can_feed, fed_source
from recaffe.operators.cpu.gemm import Epilogue
from recaffe.operators.cpu.image import from_pixels, output_pixels
from recaffe.operators.cpu.launch import NUMBA, filled
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.cpu.windows import Slide
from recaffe.operators.kernel import Site
from recaffe.operators.pooling import AveragePool, Pool


@NUMBA.kernel("MaxPool", "AveragePool", fed_by=can_feed)
def pool(op: Pool, site: Site) -> Sequence[Buffer] | None:
    source, producer = fed_source(op, site)
    window = op.geometry(source.size)
    if op.is_whole_image(window) and not producer:
        kind = "Mean" if isinstance(op, AveragePool) else "Max"
        return [
            reduce_axes(site, kind, source.x, range(1, source.x.ndim - 1)).reshaped(*site.outputs[0].shape)
        ]
    y = output_pixels(op, site)
    if isinstance(op, AveragePool):
        factors = Buffer.holding(np.broadcast_to(1 / op.counts(window), y.shape[:-1]).astype(np.float32))
        slide = Slide("mean", window, factors, filled(site, 0, source.channels), Epilogue(y))
    else:
        lowest = filled(site, -np.inf, source.channels)
        slide = Slide("max", window, lowest, lowest, Epilogue(y))
    slide.run(site, source.plain(site), producer)
    return [from_pixels(op, y)]
