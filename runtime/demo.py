"""A small detector head with seeded weights, for trying recaffe with no model at hand."""

import numpy as np

from recaffe.operators import Array
from recaffe.proto import NetDef
from recaffe.runtime.graph.writing import fill_for, operator_def

_CHANNELS, _SIZE, _BOXES_PER_IMAGE, _STRIDE = 128, 48, 100, 16


def detector_head() -> tuple[NetDef, NetDef]:
    """The init net and the predict net. It reads `features` and `rois`."""
    rng = np.random.RandomState(0)
    weights = {
        "conv_w": rng.standard_normal((_CHANNELS, _CHANNELS, 3, 3)) / np.sqrt(9 * _CHANNELS),
        "conv_b": np.zeros(_CHANNELS),
        "scale": rng.uniform(0.5, 1.5, _CHANNELS),
        "bias": rng.uniform(-0.1, 0.1, _CHANNELS),
    }
    pooling = {"pooled_h": 7, "pooled_w": 7, "spatial_scale": 1 / _STRIDE, "sampling_ratio": 2, "aligned": 1}
    operators = [
        operator_def("Conv", "features conv_w conv_b", "conv", kernel=3, pad=1),
        operator_def("InstanceNorm", "conv scale bias", "normalized"),
        operator_def("Relu", "normalized", "normalized"),
        operator_def("RoIAlign", "normalized rois", "boxes", **pooling),
        operator_def("ReduceFrontSum", "boxes", "total", num_reduce_dim=1),
    ]
    init = NetDef(
        name="detector_head_init", op=[fill_for(name, w.astype(np.float32)) for name, w in weights.items()]
    )
    return init, NetDef(
        name="detector_head",
        op=operators,
        external_input=["features", "rois", *weights],
        external_output=["total"],
    )


def detector_inputs(batch: int) -> dict[str, Array]:
    rng, count = np.random.RandomState(1), batch * _BOXES_PER_IMAGE
    corners, sides = (rng.uniform(low, _SIZE * _STRIDE / 2, (count, 2)) for low in (0, 32))
    rois = np.column_stack([np.arange(count) // _BOXES_PER_IMAGE, corners, corners + sides])
    features = rng.standard_normal((batch, _CHANNELS, _SIZE, _SIZE))
    return {"features": features.astype(np.float32), "rois": rois.astype(np.float32)}
