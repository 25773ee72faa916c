"""Plans and control flow written as blocks."""

import threading

import pytest

from caffe2.python import context, core, workspace
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.task import Task, TaskGroup, final_output


def fetch(builder, *blobs):
    workspace.RunPlan(core.to_execution_step(builder))
    return [workspace.FetchBlob(blob).tolist() for blob in blobs]


def test_a_context_is_current_for_its_bases_and_only_in_its_thread():
    class Base(context.Managed):
        pass

    class Derived(Base):
        pass

    seen = []
    with Derived() as inner:
        other = threading.Thread(target=lambda: seen.append(Base.current(required=False)))
        other.start()
        other.join()
        assert Base.current() is inner and seen == [None]
    with pytest.raises(AssertionError, match="with Base"):
        Base.current()


def test_loops_and_branches_start_afresh_each_time_that_they_are_reached():
    with NetBuilder() as builder:
        digits = ops.Const(0)
        with ops.loop(4) as outer, ops.loop(outer.iter()):
            ops.Mul([digits, ops.Const(10)], digits)
            with ops.If(ops.EQ([outer.iter(), ops.Const(1)])) as first:
                ops.Add([digits, ops.Const(7)], digits)
            with first.Elif(ops.LE([outer.iter(), ops.Const(2)])) as second:
                ops.Add([digits, ops.Const(8)], digits)
            with second.Else():
                ops.Add([digits, ops.Const(9)], digits)
        with ops.stop_guard() as guard:
            ops.stop_if(ops.Const(True))
            ops.Const(0, blob_out=digits)
    assert fetch(builder, digits, guard.has_stopped()) == [788999, True]


@pytest.mark.parametrize("as_one_net", [False, True])
def test_if_and_while_operators_share_only_the_outer_blobs(as_one_net):
    with NetBuilder(_use_control_ops=as_one_net) as builder:
        x, odd = ops.Const(1, "x"), ops.Const(0, "odd")
        with ops.WhileNet():
            with ops.Condition():
                ops.LT([x, ops.Const(20)])
            ops.Add([x, ops.Copy(x, "own")], x)
            with ops.IfNet(ops.GT([x, ops.Const(4)])):
                ops.Add([odd, ops.Const(1)], odd)
            with ops.Else():
                ops.Add([odd, ops.Const(100)], odd)
    assert fetch(builder, x, odd) == [32, 203] and not workspace.HasBlob("own")
    assert (len(builder.get()) == 1) == as_one_net


def test_a_loop_that_could_not_end_is_refused():
    with pytest.raises(AssertionError, match="never end"), NetBuilder(), ops.loop():
        ops.Const(1)
    assert NetBuilder.current(required=False) is None


def test_setup_blocks_run_around_their_task_wherever_they_stand():
    order = []

    def note(word):
        ops.Python(lambda *_: order.append(word))([], [])

    with TaskGroup() as group, Task():
        for block in ("local_exit", "task_exit", "task_instance_exit"):
            with getattr(ops, block)():
                note(block)
        note("body")
        for block in ("task_instance_init", "task_init", "local_init"):
            with getattr(ops, block)():
                note(block)
        output = final_output(ops.Const(3))
    workspace.RunPlan(core.to_execution_step(group))
    inits = ["local_init", "task_init", "task_instance_init"]
    assert order == [*inits, "body", *(name.replace("init", "exit") for name in reversed(inits))]
    assert group.to_task().outputs() == [output]
