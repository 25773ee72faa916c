from functools import partial

import numpy as np
from helpers import normal

from samples import sample

plain = partial(sample, differentiable=False)


def table(rows, size, bits=8):
    """Fused rows with `size` bytes of values."""
    levels = np.random.RandomState(size).randint(0, 256, (rows, size), np.uint8)
    return np.hstack([levels, (normal(rows, 2) / 2**bits).astype("f4" if bits == 8 else "f2").view("u1")])


def samples(n):
    x, lengths, indices = normal(n, 8), np.int32([4, 0, 2])[:n], np.int64([4, 0, 4, 1, 2, 4])[: 2 * n]
    for name in ("4Bit", "2Bit", "4BitFake", "2BitFake"):
        yield plain(f"FloatToFused{name}RowwiseQuantized", x, greedy=name == "2Bit")
    yield plain("FloatToFused8BitRowwiseQuantizedHalfScaleBias", x)
    yield plain("FloatToRowwiseQuantized8Bits", x, outputs=2)
    yield plain("Rowwise8BitQuantizedToFloat", table(n, 3), normal(n, 2))
    yield plain("Fused8BitRowwiseQuantizedToHalfFloat", table(n, 3))
    for result in ("Float", "Half"):
        yield plain(f"Fused4BitRowwiseQuantizedTo{result}", table(n, 3, 4))
        yield plain(f"Fused2BitRowwiseQuantizedTo{result}", table(n, 3, 2))
    for result in ("Float", "HalfFloat"):
        yield plain(f"Fused8BitRowwiseQuantizedHalfScaleBiasTo{result}", table(n, 3, 4))
    for kind in ("Sum", "Mean", "WeightedSum", "WeightedMean"):
        lookups = *[normal(2 * n)] * ("Weighted" in kind), indices, lengths
        yield plain(f"SparseLengths{kind}8BitsRowwise", table(5, 3), *lookups, normal(5, 2))
        for bits in (4, 2) * (kind != "WeightedMean"):
            yield plain(f"SparseLengths{kind}Fused{bits}BitRowwise", table(5, 3, bits), *lookups)
