"""Reductions, at sizes that reach each way of sharing them out."""

import pytest
from helpers import normal
from kernel_checks import agree


@pytest.mark.parametrize("shape", [(3001, 12), (37, 5003), (5, 7, 1031), (4099, 1), (2, 300, 17), (70, 3, 3)])
@pytest.mark.parametrize("kind", ["Sum", "Max", "L2"])
def test_reductions_over_every_axis(threads, kind, shape):
    for axes in ([0], [1], [-1], [0, -1], []):
        agree(f"Reduce{kind}", normal(*shape), axes=axes, tolerance=2e-5)
