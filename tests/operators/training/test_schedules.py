"""Iteration counters and learning rates."""

import json

import numpy as np
import pytest
from helpers import ROOT, net, op, run, workspace_on

from recaffe.proto import OperatorError
from recaffe.runtime.graph.parsing import parse_operator

# What Caffe2 gives for base_lr=-0.5 at each of these counts. Its composite policy is undefined at 0.
COUNTS = (0, 1, 2, 3, 4, 5, 6, 8, 9, 13, 21)
RECORDED = json.loads((ROOT / "tests/recorded/learning_rates.json").read_text())


@pytest.mark.parametrize(("arguments", "rates"), RECORDED, ids=[each["policy"] for each, _ in RECORDED])
def test_each_policy_gives_the_recorded_rates(arguments, rates):
    parsed = parse_operator(op("LearningRate", ["count"], ["lr"], base_lr=-0.5, **arguments))
    written_again = type(parsed).from_arguments(parsed.arguments())
    for count, rate in zip(COUNTS, rates, strict=True):
        if rate is not None:
            for schedule in (parsed, written_again):
                np.testing.assert_allclose(schedule(np.array([count]))[0], rate, rtol=1e-5)


def test_counters_and_the_rate_move_on_with_each_run():
    workspace = workspace_on("REFERENCE", plain=np.array([0]), atomic=np.array([5]))
    workspace.run_operator_once(op("CreateMutex", [], ["mutex"]))
    steps = net(
        op("Iter", ["plain"], ["plain"]),
        op("AtomicIter", ["mutex", "atomic"], ["atomic"]),
        op("LearningRate", ["plain"], ["lr"], base_lr=8.0, policy="exp", gamma=0.5),
    )
    workspace.create_net(steps)
    for count in (1, 2, 3):
        workspace.run_net("net")
        got = [workspace.fetch_blob(name).tolist() for name in ("plain", "atomic", "lr")]
        assert got == [[count], [count + 5], 8 / 2**count]


@pytest.mark.parametrize(
    ("count", "arguments", "fault"),
    [
        ([1], {"policy": "fixed"}, "needs the argument base_lr"),
        ([1], {"base_lr": 1, "policy": "steps"}, "no policy 'steps'.*'step'"),
        ([1], {"base_lr": 1, "policy": "step"}, "needs a positive stepsize, got 0"),
        ([1], {"base_lr": 1, "policy": "alter"}, "needs active_period and inactive_period"),
        ([1], {"base_lr": 1, "policy": "composite", "sub_policy_num_iters": [3]}, "sub_policy_0_policy"),
        ([-1], {"base_lr": 1, "policy": "fixed"}, "should not be negative, got -1"),
        ([1, 2], {"base_lr": 1, "policy": "fixed"}, "should be one value"),
    ],
)
def test_a_bad_schedule_is_refused(count, arguments, fault):
    with pytest.raises(OperatorError, match=fault):
        run("LearningRate", np.array(count), **arguments)
