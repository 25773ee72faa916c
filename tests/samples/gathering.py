import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    table, batch, picks = normal(5, 4), normal(n, 5, 2), np.int32([4, 0, 4])[:n]
    own_picks = np.int64([[4, 4], [0, 1], [3, 2]])[:n]
    yield sample("Gather", table, picks)
    yield sample("Gather", table, own_picks)
    yield sample("Gather", table, picks, dense_gradient=1)
    yield sample("Gather", batch, np.int32([[1, 0, 1]]), axis=-1)
    yield sample("Gather", np.array([b"a", b"b"], object), picks % 2 - 1, differentiable=False)
    yield sample("BatchGather", batch, np.int32([3, 3, 0]))
    yield sample("BatchGather", batch, own_picks, match_outer=1)
    yield sample("SparseToDense", picks, normal(n, 4))
    yield sample("SparseToDense", picks, normal(n), output_first_dim=6)
    yield sample("SparseToDense", own_picks, normal(n, 2, 3), table)
    yield sample("EnsureDense", batch)
    yield sample("Unique", picks, outputs=2, differentiable=False)

    x, half = normal(2 * n, 2), np.float32([0.5])
    yield sample("ScatterAssign", x, picks, normal(n, 2), differentiable=False)
    yield sample("ScatterWeightedSum", x, half, picks, normal(n, 2), -half, differentiable=False)

    yield sample("FloatToFused8BitRowwiseQuantized", batch, differentiable=False)
    packed = np.hstack([np.arange(15, dtype=np.uint8).reshape(5, 3), normal(5, 2).view(np.uint8)])
    yield sample("Fused8BitRowwiseQuantizedToFloat", packed[:n], differentiable=False)
    yield sample("GatherFused8BitRowwise", packed, picks, differentiable=False)
    lengths = np.int32([2, 0, 1])[:n]
    for kind, weights in (("Sum", []), ("Mean", []), ("WeightedSum", [normal(n)])):
        name = f"SparseLengths{kind}Fused8BitRowwise"
        yield sample(name, packed, *weights, picks, lengths, differentiable=False)
