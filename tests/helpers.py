"""What the tests share."""

from pathlib import Path

import numpy as np

from recaffe.proto import NetDef
from recaffe.runtime import EnginePreferences, Workspace
from recaffe.runtime.cases.comparison import relative_error
from recaffe.runtime.graph.writing import operator_def as op

ROOT = Path(__file__).parent.parent
ENGINES = ["REFERENCE", "NUMBA"]


def normal(*shape, seed=0):
    return np.asarray(np.random.RandomState([seed, *shape]).standard_normal(shape), np.float32)


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + np.float32(0.5)


def spaced(*shape):
    """Shuffled, evenly spaced values in (-1, 1) that avoid 0, so that maxima do not tie even in float16."""
    count = int(np.prod(shape))
    values = (np.arange(count) - count // 2 + 0.5) * 2 / (count + 2)
    return np.random.RandomState(count).permutation(values).reshape(shape).astype(np.float32)


def net(*operators, name="net", outputs=()):
    return NetDef(name=name, op=operators, external_output=outputs)


def workspace_on(engine, **feeds):
    workspace = Workspace(engines=EnginePreferences({0: [engine]}))
    for name, value in feeds.items():
        workspace.feed_blob(name, value)
    return workspace


def run(kind, *inputs, outputs=1, engine="REFERENCE", **arguments):
    """One operator's output, or a list if it has several."""
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    workspace, names = workspace_on(engine, **feeds), [f"y{k}" for k in range(outputs)]
    workspace.run_operator_once(op(kind, list(feeds), names, **arguments))
    return workspace.fetch_blob("y0") if outputs == 1 else [workspace.fetch_blob(name) for name in names]


def kernels(workspace, name="net"):
    """The kernel of each operator of a created net."""
    return [layer.kernel for layer in workspace.benchmark(name, 0, 1, per_layer=False).layers]


def assert_close(got, want, tolerance=1e-5, label=""):
    """Within `tolerance` of the largest value, with NaN and infinity in the same places."""
    want = np.asarray(want)
    assert got.shape == want.shape, f"{label}: shape {got.shape}, expected {want.shape}"
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=label)
    else:
        assert relative_error(got, want) <= tolerance, f"{label}: off by {relative_error(got, want):.2g}"
