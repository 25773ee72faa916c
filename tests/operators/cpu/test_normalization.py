"""Norms and Softmax, at sizes that reach their threads and their runs."""

import pytest
from helpers import normal, positive
from kernel_checks import agree, gradients_agree

X, VECTOR = normal(3, 37, 45, 33), normal(37)


def test_instance_norm(threads):
    agree("InstanceNorm", X, VECTOR, VECTOR)
    agree("InstanceNorm", normal(3, 45, 33, 37), VECTOR, VECTOR, order="NHWC")
    agree("InstanceNorm", normal(1, 37, 384, 320), VECTOR, VECTOR)  # too large for the cache


def test_rows_and_neighbourhoods(threads):
    agree("Softmax", X, axis=3)
    agree("LayerNorm", X, normal(45, 33), normal(45, 33, seed=1), axis=2, elementwise_affine=1, outputs=3)
    agree("LRN", X, size=5, alpha=0.1, beta=0.6)


def test_batch_norm_and_its_gradients(threads):
    x = normal(5, 37, 21, 18)
    for image, order in ((x + 30, "NCHW"), (normal(900, 37), "NCHW"), (normal(4, 9, 9, 37), "NHWC")):
        parameters = VECTOR, normal(37, seed=1), normal(37, seed=2), positive(37)
        gradients_agree("SpatialBN", image, *parameters, outputs="y mean var sm siv", order=order)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("side", [1, 7, 8, 19, 40])
def test_groups_of_any_size_far_from_zero(threads, order, side):
    """The inputs are exact, so being far from zero should cost no digits."""
    x = 1000 + normal(3, *((12, side, side) if order == "NCHW" else (side, side, 12)))
    agree("GroupNorm", x, normal(12), normal(12, seed=1), group=3, order=order, outputs=3)
