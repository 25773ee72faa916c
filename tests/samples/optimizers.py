from functools import partial

import numpy as np
from helpers import normal, positive

from samples import sample

step = partial(sample, differentiable=False)


def samples(n):
    param, grad, moment, squares = normal(n, 4), normal(n, 4, seed=1), normal(n, 4, seed=2), positive(n, 4)
    lr, total, count, rows = positive(1), positive(1, seed=1), np.array([7]), np.arange(n) // 2
    state = positive(n, 4, 2)
    yield step("Adadelta", param, squares, squares, grad, lr, outputs=3)
    yield step("SparseAdadelta", param, squares, squares, rows, grad, lr, outputs=3)
    yield step("DecayAdagrad", param, moment, squares, grad, lr, count, outputs=3)
    yield step("Ftrl", param, state, grad, outputs=2)
    yield step("GFtrl", param, state, grad, lr, outputs=2)
    yield step("SparseFtrl", param, state, rows, grad, lr, outputs=2)
    yield step("Storm", param, moment, total, grad, lr, outputs=3)
    yield step("SparseStorm", param, moment, total, grad, rows, lr, outputs=3)
    yield step("Wngrad", param, total, grad, lr, outputs=4)
    yield step("SparseWngrad", param, total, rows, grad, lr, outputs=2)
    yield step("Lars", param, grad, lr, total, lr * n, lr_min=0.0)
    yield step("LearningRateAdaption", lr * n, grad, moment)
    tuning = lr, total / 4, normal(20), moment / 99, squares, positive(5) / 99
    yield step("YellowFin", param, moment, *tuning, grad, count, outputs=8)
    yield step("SparseNormalize", param, rows)
    yield step("SparseLpRegularizer", param, rows, p=1.0, reg_lambda=0.1)
    yield step("EnsureClipped", param, max=0.5)
    yield step("EnsureClipped", param, rows, grad, min=0.0)
    yield step("WeightScale", param, count, stepsize=4, scale=0.5)
    yield step("RowWiseCounter", np.arange(n), np.ones(n), rows, count, outputs=2, counter_halflife=2)
