"""A base class and small helpers for tests of nets."""

import unittest
from typing import Any

import numpy as np

from caffe2.python import workspace
from recaffe.operators import Array

__all__ = ["TestCase", "numOps", "randBlob", "randBlobFloat32", "randBlobsFloat32", "rand_array"]


def rand_array(*dims: int) -> Array:
    """float32 values in [-0.5, 0.5)."""
    return np.asarray(np.random.random_sample(dims) - 0.5, np.float32)


def randBlob(name: str, type: Any, *dims: int, offset: float = 0.0) -> None:
    """Feed a blob with uniform values from `offset` to `offset + 1`."""
    workspace.FeedBlob(name, np.asarray(np.random.random_sample(dims) + offset, type))


def randBlobFloat32(name: str, *dims: int, **kwargs: Any) -> None:
    randBlob(name, np.float32, *dims, **kwargs)


def randBlobsFloat32(names: list[str], *dims: int, **kwargs: Any) -> None:
    for name in names:
        randBlobFloat32(name, *dims, **kwargs)


def numOps(net: Any) -> int:
    return len(net.Proto().op)


class TestCase(unittest.TestCase):
    """Each test starts with an empty current workspace, another in `self.ws`, and a seeded NumPy."""

    def setUp(self) -> None:
        np.random.seed(1701)
        self.ws = workspace.C.Workspace()
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()
