"""Plans and their steps."""

import threading

import numpy as np
import pytest

from caffe2.python import core, workspace
from recaffe.proto import WorkspaceError


@pytest.fixture
def trace():
    return []


@pytest.fixture
def noting(trace):
    """Makes nets that note their names when they run."""

    def make(name):
        net = core.Net(name)
        net.Python(lambda inputs, outputs: trace.append(name))([], [])
        return net

    return make


def counting_to_three(comparison):
    for name, value in dict(i=0, one=1, three=3).items():
        workspace.FeedBlob(name, np.float32([value]))
    net = core.Net("count")
    net.AddExternalOutput(getattr(net, comparison)([net.Add(["i", "one"], "i"), "three"], "flag"))
    return net


def test_a_stop_blob_ends_the_step_at_once(trace, noting):
    workspace.RunPlan(
        core.execution_step("loop", [counting_to_three("GE"), noting("a")], should_stop_blob="flag")
    )
    assert trace == ["a", "a"]


def test_a_stop_blob_that_nothing_writes_is_an_error_and_not_an_endless_loop(noting):
    with pytest.raises(WorkspaceError, match="no blob 'stop'"):
        workspace.RunPlan(core.execution_step("loop", noting("a"), should_stop_blob="stop"))


def test_a_criteria_net_runs_before_each_round(trace, noting):
    plan, criteria = core.Plan(core.ExecutionStep("loop", noting("a"))), counting_to_three("LT")
    plan.AddNets([criteria])
    plan.Proto().execution_step[0].criteria_network = criteria.Name()
    workspace.RunPlan(plan)
    assert trace == ["a", "a"]


def test_a_report_net_runs_at_the_end(trace, noting):
    workspace.RunPlan(core.execution_step("loop", noting("a"), 2, noting("r"), 3600))
    assert "".join(trace) == "aar"


def test_a_report_runs_when_it_is_due_even_while_a_net_waits():
    reported, report, waiting = threading.Event(), core.Net("report"), core.Net("waiting")
    report.Python(lambda *_: reported.set())([], [])
    waiting.Python(lambda _, outputs: outputs[0].feed(np.array(reported.wait(30))))([], "seen")
    workspace.RunPlan(
        core.execution_step("both", [core.execution_step("r", report, run_every_ms=5), waiting])
    )
    assert workspace.FetchBlob("seen")


def test_periodic_and_concurrent_substeps(trace, noting):
    steps = [
        core.execution_step("r", noting("r"), run_every_ms=3_600_000),
        core.execution_step("a", noting("a"), 2),
    ]
    workspace.RunPlan(core.execution_step("all", steps, concurrent_substeps=True, num_concurrent_instances=2))
    assert "".join(trace) == "aaaar"


def test_a_step_with_its_own_workspace_changes_old_blobs_and_hides_new_ones():
    workspace.RunPlan(core.execution_step("private", counting_to_three("GE"), 2, create_workspace=True))
    assert workspace.FetchBlob("i").item() == 2
    assert not workspace.HasBlob("flag")


def test_a_plan_in_the_background_says_how_it_ended(trace, noting):
    broken = core.Net("broken")
    broken.Relu("missing", "y")
    good = workspace.RunPlanInBackground(core.execution_step("good", noting("a")))
    assert good.is_succeeded() and good.is_done() and trace == ["a"]
    bad = workspace.RunPlanInBackground(core.execution_step("bad", broken))
    assert not bad.is_succeeded() and "'missing' has no value" in str(bad.error)
