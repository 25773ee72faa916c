"""What must not depend on how threads share out the tasks."""

import numpy as np
import pytest
from helpers import normal
from kernel_checks import tuned


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("ReduceFrontSumGradient", [normal(50, 70), normal(40, 50, 70)], {}),
        (
            "InstanceNormGradient",
            [normal(4, 9, 60, 60), normal(9), normal(9), normal(4, 9, 60, 60, seed=1)],
            {"outputs": 3},
        ),
        (
            "RoIAlignGradient",
            [normal(1, 40, 50, 50), np.tile(np.float32([3, 4, 40, 45]), (60, 1)), normal(60, 40, 7, 7)],
            {"pooled_h": 7, "pooled_w": 7},
        ),
    ],
)
def test_gradients_that_threads_share_give_the_same_bits_on_every_run(kind, inputs, arguments):
    def bits():
        return b"".join(y.tobytes() for y in tuned(kind, *inputs, **arguments))

    assert len({bits() for _ in range(20)}) == 1
