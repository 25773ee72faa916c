"""Arguments, types, and a user's own operator."""

import numpy as np
import pytest
from helpers import normal, op, run

from caffe2.python.gradient_checker import check_gradients
from recaffe.operators import Operator, UnknownArgumentWarning, operator

X, W = normal(1, 3, 5, 5), normal(4, 3, 3, 3)


def test_an_argument_of_another_kind_is_converted():
    assert (run("Scale", X, scale=2) == 2 * X).all()
    assert run("MaxPool", X, kernel=2.0, strides=[2.0, 2.0], pad=[1]).shape == (1, 3, 3, 3)
    assert run("GivenTensorFill", shape=2, values=[1, 2]).tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "cause"),
    [
        ("MaxPool", [X], {"kernel": 2.5}, "'kernel' should be int, got 2.5"),
        ("MaxPool", [X], {"kernels": ["a"]}, "'kernels' should be a list of ints"),
        ("MaxPool", [X], {"kernel": 2, "order": "CHWN"}, "'NCHW' or 'NHWC', got 'CHWN'"),
        ("MaxPool", [X], {"kernel": 9}, "does not fit"),
        ("Conv", [X, W], {"stride": 0}, "stride must be at least 1"),
        ("Conv", [X, W], {"kernel": 2}, r"kernel is \(2, 2\) but the weights have \(3, 3\)"),
        ("Conv", [X[0], W], {}, "is the batch axis missing"),
        ("Conv", [X[:, :2], W], {}, "x has 2 channels as NCHW, but w expects 3"),
        ("Conv", [X], {}, r"has 1 inputs, but takes \(x, w, b\?\)"),
        ("Conv", [X.astype("u1"), W], {}, "blob 'x0' has the wrong type: expected float32"),
        ("Conv", [X, W.astype("f8")], {}, "blob 'x1' has the wrong type: w is float64 but x is float32"),
        ("AffineChannel", [X, normal(2), normal(3)], {}, "scale needs a value for each of 3 channels, got 2"),
        ("Div", [np.int32([1]), np.int32([0])], {}, "division by zero"),
        ("Add", [normal(2, 3), normal(2)], {}, "cannot be broadcast"),
        ("ConstantFill", [], {"shape": [-2, -3]}, r"shape \(-2, -3\)"),
        ("Reshape", [X], {"shape": [2, -1]}, "cannot reshape"),
        ("RoiAling", [X], {}, "no operator 'RoiAling' \\(did you mean 'Ro[iI]Align'"),
    ],
)
@pytest.mark.parametrize("engine", ["REFERENCE", "NUMBA"])
def test_a_fault_names_the_operator_and_the_cause(kind, inputs, arguments, cause, engine):
    with pytest.raises(RuntimeError, match=f"operator #0 {kind} .*{cause}"):
        run(kind, *inputs, engine=engine, **arguments)


def test_an_unknown_argument_warns_and_a_helpers_does_not():
    with pytest.warns(UnknownArgumentWarning, match="'alpah' \\(did you mean 'alpha'") as caught:
        run("LeakyRelu", X, alpah=0.1, use_cudnn=1, order="NCHW", ws_nbytes_limit=1)
    assert len(caught) == 1


@operator("x -> y", gradient="x dy -> dx")
class Cubed(Operator):
    gain: float = 1.0

    def infer(self, x):
        return x.like()

    def reference(self, x):
        return self.gain * x**3

    def backward(self, x, dy):
        return 3 * self.gain * x * x * dy


def test_a_users_operator_runs_and_has_a_gradient():
    assert run("Cubed", np.float16([2]), gain=0.5, engine="NUMBA").tobytes() == np.float16(4).tobytes()
    assert check_gradients([op("Cubed", "x", "y", gain=0.5)], {"x": X}, ["y"]) == ["x"]
