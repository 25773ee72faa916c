import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    def plain(kind, *inputs, **arguments):
        return sample(kind, *inputs, differentiable=False, **arguments)

    x, whole = normal(n, 5), np.int32(4 * normal(n, 5))
    for kind in ("EQ", "NE", "LT", "LE", "GT", "GE", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield plain(kind, whole, np.int32([0, 1, 2, -1, 3]))
    for kind in ("And", "Or", "Xor"):
        yield plain(kind, x > 0, normal(n) > 0, broadcast=1, axis=0)
    yield plain("Not", x > 0)
    yield plain("Mod", whole, divisor=3)
    yield plain("IsMemberOf", whole, value=[0, 2])
    yield plain("IsNaN", np.where(x > 0, x, np.nan))
    yield plain("ReplaceNaN", np.where(x > 0, x, np.nan), value=2.0)
    yield sample("NanCheck", x, whole)
    yield sample("Where", x > 0, x, -x)
    yield sample("Where", normal(n) > 0, x, -x, broadcast_on_rows=1)
