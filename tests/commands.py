"""The small model that the tests of the command line use."""

import os
import subprocess
import sys

import numpy as np
from helpers import ROOT, net, normal, op

from recaffe.proto import save_net
from recaffe.runtime.graph.writing import fill_for

X, W = normal(1, 3, 6, 6), normal(4, 3, 3, 3)
MODEL = "init.pb predict.pbtxt"


def write_model():
    layers = (
        op("Conv", "data w", "conv"),
        op("SpatialBN", "conv v v v v", "bn", is_test=1),
        op("Relu", "bn", "[y]\x1b"),
    )
    save_net(net(fill_for("w", W), fill_for("v", np.ones(4, "f4"))), "init.pb")
    save_net(net(*layers), "predict.pbtxt")
    np.save("x.npy", X)


def python(code, **environment):
    """Runs code in a process of its own, which must succeed."""
    env = {**os.environ, **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, cwd=ROOT / "tests"
    )
    assert done.returncode == 0, done.stderr
    return done
