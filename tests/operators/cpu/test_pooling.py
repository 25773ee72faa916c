"""Pools and their gradients, at sizes that reach their threads."""

import numpy as np
from helpers import normal
from kernel_checks import agree, gradients_agree


def test_a_large_pool(threads):
    agree("MaxPool", normal(3, 37, 45, 33), kernel=3, stride=2, legacy_pad=3, tolerance=0)


def test_gradients(threads):
    x = normal(5, 37, 21, 18)
    gradients_agree("MaxPool", x.round(), kernel=3, stride=2, legacy_pad=3)  # with ties
    gradients_agree("MaxPool", x[:1], global_pooling=1)
    gradients_agree("AveragePool", x, kernel=3, pad=1)
    gradients_agree("AveragePool", x, global_pooling=1)


def test_a_nan_in_a_window_gets_no_gradient():
    x = normal(2, 3, 8, 8)
    x[1, 2, 3, 3] = np.nan
    gradients_agree("MaxPool", x, kernel=2, stride=2, declines=True)
