"""Broadcasting and copying, at sizes that reach their threads."""

from helpers import normal
from kernel_checks import agree

X = normal(3, 37, 45, 33)


def test_a_transposing_copy(threads):
    agree("Transpose", X, axes=[2, 0, 3, 1], tolerance=0)


def test_broadcasting(threads):
    agree("Mul", X, normal(45, 1), tolerance=0)
