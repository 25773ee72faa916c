from functools import partial

import numpy as np
from helpers import normal, positive

from samples import sample

step = partial(sample, differentiable=False)


def samples(n):
    param, grad, moment, squares = normal(n, 4), normal(n, 4, seed=1), normal(n, 4, seed=2), positive(n, 4)
    lr, count = positive(1), np.array([7])
    yield sample("WeightedSum", param, lr, grad, normal(1, seed=1), grad_on_w=1)
    yield sample("WeightedSum", param, lr, grad_on_w=1)
    yield step("WeightedSum", param, lr, grad, normal(1), moment, normal(1, seed=1))
    yield step("ClipTensorByScaling", grad, lr + 1, positive(1, seed=1), threshold=0.1)
    for nesterov in (0, 1):
        yield step("MomentumSGD", grad, moment, lr, outputs=2, momentum=0.9, nesterov=nesterov)
        yield step("MomentumSGDUpdate", grad, moment, lr, param, outputs=3, momentum=0.9, nesterov=nesterov)
    yield step("Adagrad", param, squares, grad, lr, outputs=4, decay=0.9, weight_decay=0.1)
    yield step("Adam", param, moment, squares, grad, lr, count, outputs=4)
    yield step("RmsProp", grad, squares, moment, lr, outputs=3, momentum=0.5)

    rows, per_row = np.arange(n) // 2, positive(n)
    yield step("SparseMomentumSGDUpdate", grad, moment, lr, param, rows, outputs=3, momentum=0.9)
    yield step("SparseAdagrad", param, squares, rows, grad, lr, outputs=2)
    yield step("RowWiseSparseAdagrad", param, per_row, rows, grad, lr, outputs=2)
    yield step("SparseAdam", param, moment, squares, rows, grad, lr, count, outputs=4)
    yield step("RowWiseSparseAdam", param, moment, per_row, rows, grad, lr, count, outputs=3)
    yield step("SmartDecaySparseAdam", param, moment, squares, np.arange(n), rows, grad, lr, count, outputs=4)
