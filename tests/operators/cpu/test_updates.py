"""The optimizers' kernels."""

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, positive, workspace_on
from kernel_checks import kernels_only

DENSE = [
    op("WeightedSum", "param lr", "a"),
    op("WeightedSum", "param lr grad lr moment lr squares lr", "a"),
    op("MomentumSGD", "grad moment lr", "a b", momentum=0.9),
    op("MomentumSGDUpdate", "grad moment lr param", "a b c", momentum=0.9, nesterov=1),
    op("Adagrad", "param squares grad lr", "a b", weight_decay=0.1),
    op("Adagrad", "param squares grad lr", "a b c d", decay=0.5),
    op("Adam", "param moment squares grad lr count", "a b c d"),
    op("RmsProp", "grad squares moment lr", "a b c", momentum=0.5),
    op("SumSqrElements", "grad", "a", average=1),
]


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (301, 211)])
@pytest.mark.parametrize("update", DENSE, ids=lambda update: update.type)
def test_updates_take_any_size_and_layout(threads, update, shape):
    tensors = {"param": normal(*shape), "moment": normal(*shape, seed=1), "squares": positive(*shape)}
    feeds = {
        "turned": normal(*shape[::-1], seed=2),
        "lr": np.float32([0.25]),
        "count": np.array([3]),
        **tensors,
    }
    plain, fast = (workspace_on(engine, **feeds) for engine in ENGINES)
    # Overwritten, `turned` is no weight, so its Transpose is a view and not folded into a dense copy.
    definition = net(
        op("Negative", "turned", "turned"), op("Transpose", "turned", "grad"), update, outputs=update.output
    )
    plain.run_net_once(definition)
    with kernels_only():
        fast.run_net_once(definition)
    for name in update.output:
        assert_close(fast.fetch_blob(name), plain.fetch_blob(name))
