import numpy as np
from helpers import net, normal, op

from samples import sample


def samples(n):
    bound = {"net": net(op("Relu", "a", "b")), "inner_blobs": ["a", "b"], "outer_blobs_idx": [0, 1]}
    do = sample("Do", normal(n, 3), np.zeros(0, bool), differentiable=False, **bound)
    do.definition.output.append("x1")  # the scope is its last input and its last output
    yield do
