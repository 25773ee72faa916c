"""The test kit passes right operators, and each of its checks fails on a deliberately wrong one."""

import numpy as np
import pytest
from helpers import normal
from hypothesis import given

from caffe2.python import core, gradient_checker
from caffe2.python import hypothesis_test_util as hu
from recaffe.operators import Operator, operator
from recaffe.operators.backend.expression import tensor
from recaffe.operators.cpu import NUMBA
from recaffe.operators.cpu.elementwise import evaluate
from recaffe.operators.math.unary import Scale, Sqr


@operator("x -> y", gradient="x dy -> dx")
class FlawedSquare(Operator):
    """x squared, with a mistake in the part that `flaw` names."""

    flaw: str = ""

    def off(self, part):
        return 1.1 if self.flaw == part else 1.0

    def infer(self, x):
        return x.like()

    def reference(self, x):
        return x * x * self.off("reference")

    def backward(self, x, dy):
        return 2 * x * dy * self.off("gradient")

    def second(self, v, given):
        return {"dy": 2 * given["x"] * v["x"], "x": 2 * given["dy"] * v["x"] * self.off("second")}

    def decompose(self, g, x):
        return [g(Scale(scale=self.off("rule")), g(Sqr(), x))]


@NUMBA.kernel("FlawedSquare")
def square(op, ctx):
    (x,) = ctx.inputs
    return [evaluate(ctx, ctx.output(x.order), (np.abs if op.flaw == "kernel" else np.square)(tensor(x)))]


X, CASE, DO = normal(3, 4), hu.HypothesisTestCase(), hu.cpu_do


def net_gradient(op):
    net = core.Net("checked")
    net.extend_ops([op])
    gradient_checker.NetGradientChecker.Check(net, ["y"], {"x": X}, "x", threshold=1e-3)


CHECKS = [
    ("reference", lambda op: CASE.assertReferenceChecks(DO, op, [X], lambda x: [x * x])),
    (
        "reference",
        lambda op: CASE.assertValidationChecks(
            DO, op, [X], lambda x, y: np.testing.assert_allclose(y, x * x)
        ),
    ),
    ("gradient", lambda op: CASE.assertGradientChecks(DO, op, [X], 0, [0], stepsize=0.01)),
    (
        "gradient",
        lambda op: CASE.assertReferenceChecks(
            DO,
            op,
            [X],
            lambda x: [x * x],
            output_to_grad="y",
            grad_reference=lambda dy, ys, xs: [2 * xs[0] * dy],
        ),
    ),
    ("gradient", net_gradient),
    ("gradient", lambda op: CASE.assertDecompositionChecks(op, [X])),
    ("second", lambda op: CASE.assertSecondGradientChecks(op, [X])),
    ("kernel", lambda op: CASE.assertDeviceChecks(hu.device_options, op, [X], [0])),
    ("rule", lambda op: CASE.assertDecompositionChecks(op, [X])),
]


@pytest.mark.parametrize(("flaw", "check"), CHECKS)
def test_each_check_finds_its_flaw(flaw, check):
    check(core.CreateOperator("FlawedSquare", "x", "y"))
    with pytest.raises(AssertionError):
        check(core.CreateOperator("FlawedSquare", "x", "y", flaw=flaw))


def test_the_check_for_errors_fails_when_there_is_none():
    CASE.assertRunOpRaises(DO, core.CreateOperator("Softmax", "x", "y", axis=5), [X], regexp="out of range")
    with pytest.raises(AssertionError):
        CASE.assertRunOpRaises(DO, core.CreateOperator("Softmax", "x", "y"), [X])


class TestAsUsersWriteThem(hu.HypothesisTestCase):
    @given(x=hu.tensor(min_dim=2, max_value=3), **hu.gcs)
    def test_reduce_front_sum(self, x, gc, dc):
        op = core.CreateOperator("ReduceFrontSum", ["X"], ["Y"], num_reduce_dim=2)
        self.assertReferenceChecks(gc, op, [x], lambda x: [x.sum((0, 1))])
        self.assertDeviceChecks(dc, op, [x], [0])
        self.assertGradientChecks(gc, op, [x], 0, [0])

    @given(parts=hu.tensors1d(2, max_len=6), lengths=hu.lengths(9, max_segments=4))
    def test_strategies(self, parts, lengths):
        assert parts[0].shape == parts[1].shape and parts[0].dtype == np.float32
        assert lengths.sum() == 9 and len(lengths) <= 4
