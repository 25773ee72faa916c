"""Products of matrices, at sizes that reach their blocking and their threads."""

from helpers import normal
from kernel_checks import agree, gradients_agree


def test_a_large_fully_connected_layer(threads):
    agree("FC", normal(50, 2100), normal(100, 2100), normal(100), tolerance=2e-5)


def test_its_gradients(threads):
    gradients_agree("FC", normal(70, 8, 90), normal(130, 720), normal(130))
