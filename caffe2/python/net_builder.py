"""Writing plans and control flow as `with` blocks. `ops.Relu(x)` adds an operator to the current block."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from caffe2.python import core
from caffe2.python._builder import NetBuilder
from caffe2.python.control_ops_util import add_if_op, add_while_op
from caffe2.python.task import SetupNets, Task, TaskGroup

__all__ = ["NetBuilder", "Operations", "ops"]

Block = TypeVar("Block", bound=NetBuilder)


def _nested(block: Block) -> Block:
    NetBuilder.current().add(block)
    return block


class _Loop(NetBuilder):
    def __init__(self, iters: Any, name: str | None) -> None:
        super().__init__(name, _stop_blob_required=True)
        self._count = None
        if iters is not None:
            self._count, self._one = ops.Const(0, dtype="int64"), ops.Const(1, dtype="int64")
            self._iters = iters if isinstance(iters, core.BlobReference) else ops.Const(iters, dtype="int64")

    def iter(self) -> Any:
        """The blob that counts the rounds, from 0."""
        assert self._count is not None, "only a loop with a number of iterations counts them"
        return self._count

    def __enter__(self) -> Self:
        super().__enter__()
        if self._count is not None:
            self.stop_if(ops.GE([self._count, self._iters]))
        return self

    def _finish(self) -> None:
        if self._count is not None:
            ops.Add([self._count, self._one], [self._count])
        super()._finish()


class _StopGuard(NetBuilder):
    _runs_once = True

    def __init__(self, has_stopped_blob: Any, name: str | None) -> None:
        super().__init__(name)
        self._has_stopped = has_stopped_blob

    def __enter__(self) -> Self:
        super().__enter__()
        self._has_stopped = ops.Const(True, blob_out=self._has_stopped)
        return self

    def _finish(self) -> None:
        ops.Const(False, blob_out=self._has_stopped)

    def has_stopped(self) -> Any:
        """A blob that says whether the block was left early."""
        return self._has_stopped


class _Branch(NetBuilder):
    """One of a chain of steps, of which the first whose condition holds is run."""

    _runs_once = True

    def __init__(self, cond: Any, name: str | None, taken: Any = None) -> None:
        super().__init__(name)
        self._is_last, self._taken = cond is None, ops.Const(False) if taken is None else taken
        self._skip = taken if cond is None else ops.Or([self._taken, ops.Not(cond)])

    def __enter__(self) -> Self:
        super().__enter__()
        self.stop_if(self._skip)
        ops.Const(True, blob_out=self._taken)
        return self

    def Elif(self, cond: Any, name: str | None = None) -> "_Branch":
        assert not self._is_last, "nothing can follow an Else"
        return _nested(_Branch(cond, name, self._taken))

    def Else(self, name: str | None = None) -> "_Branch":
        return self.Elif(None, name)


class _Body(NetBuilder):
    """A block that becomes one net."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name, _use_control_ops=True)

    def _merged(self) -> Any:
        return self.merge_nets(self._children, self._given) or core.Net(f"{self}/empty")


class _IfNet(_Body):
    def __init__(self, cond: Any, name: str | None) -> None:
        super().__init__(name)
        self._cond, self.has_else = cond, False

    def _finish(self) -> None:
        self._then = self._merged()
        self.build(None)

    def build(self, else_net: core.Net | None) -> None:
        self._children, self.has_else = [core.Net(f"{self}/if_net")], else_net is not None
        add_if_op(self._children[0], self._cond, self._given, self._then, else_net)


class _ElseNet(_Body):
    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        last = self._outer._children[-1] if self._outer and self._outer._children else None
        assert isinstance(last, _IfNet) and not last.has_else, (
            "ops.Else must come straight after an ops.IfNet"
        )
        self._if = last

    def _finish(self) -> None:
        self._if.build(self._merged())


class _WhileNet(_Body):
    condition: core.Net | None = None

    def _finish(self) -> None:
        assert self.condition is not None, "an ops.WhileNet must start with an ops.Condition"
        body, self._children = self._merged(), [core.Net(f"{self}/while_net")]
        cond = core.BlobReference(self.condition.Proto().op[-1].output[0])
        add_while_op(self._children[0], cond, self._given, body, self.condition)


class _Condition(_Body):
    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        loop = self._outer
        assert isinstance(loop, _WhileNet) and not loop._children and loop.condition is None, (
            "ops.Condition must come first in an ops.WhileNet"
        )
        self._loop = loop

    def _finish(self) -> None:
        net = self._loop.condition = self._merged()
        assert net.Proto().op and len(net.Proto().op[-1].output) == 1, (
            "an ops.Condition must end with an operator that has one output"
        )


class _Detached(NetBuilder):
    """A block that does not run where it stands. Its step goes to `receive`."""

    def __init__(self, name: str | None, receive: Callable[[core.ExecutionStep], object]) -> None:
        super().__init__(name)
        self._receive = receive

    def _finish(self) -> None:
        super()._finish()
        self._receive(self.as_step())


def _setup(key: str, phase: str, name: str | None = None) -> NetBuilder:
    net = ops.net()
    return _Detached(name, lambda step: net.add_attribute(key, SetupNets(**{f"{phase}_nets": [step]})))


class Operations:
    """Every operator type is a method, as on a net. The others open blocks."""

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith("__") or NetBuilder.current(required=False) is None:
            raise AttributeError(f"ops.{op_type} must be inside a `with NetBuilder()` or `with Task()` block")
        return getattr(self.net(), op_type)

    def net(self, net: Any = None, name: str | None = None) -> Any:
        """The current net, or add a net or a step of one's own."""
        return NetBuilder.current().current_net(name) if net is None else NetBuilder.current().add(net)

    def task_group(self) -> TaskGroup:
        """A group of tasks that run at the same time, at this point."""
        return NetBuilder.current().add(TaskGroup())  # type: ignore[no-any-return]

    def stop(self) -> None:
        self.stop_if(self.Const(True))

    def stop_if(self, blob: Any) -> None:
        """Leave the innermost block if the blob is true."""
        NetBuilder.current().stop_if(blob)

    def loop(self, iters: Any = None, name: str | None = None) -> _Loop:
        """Repeat a number of times, or until a `stop_if`."""
        return _nested(_Loop(iters, name))

    def stop_guard(self, has_stopped_blob: Any = None, name: str | None = None) -> _StopGuard:
        """Run once. A `stop_if` inside leaves only this block."""
        return _nested(_StopGuard(has_stopped_blob, name))

    def If(self, cond: Any, name: str | None = None) -> _Branch:
        """A step that runs if the blob is true. It has the methods `Elif` and `Else`."""
        return _nested(_Branch(cond, name))

    def IfNet(self, cond: Any, name: str | None = None) -> NetBuilder:
        """An If operator. Blobs that are first written inside it are its own."""
        return _nested(_IfNet(cond, name))

    def Else(self, name: str | None = None) -> NetBuilder:
        return _ElseNet(name)

    def WhileNet(self, name: str | None = None) -> NetBuilder:
        """A While operator. It starts with a `Condition`, whose last output says whether to go on."""
        return _nested(_WhileNet(name))

    def Condition(self, name: str | None = None) -> NetBuilder:
        return _Condition(name)

    def task_init(self) -> NetBuilder:
        """Runs once, before the task."""
        return _setup(Task.TASK_SETUP, "init")

    def task_exit(self) -> NetBuilder:
        return _setup(Task.TASK_SETUP, "exit")

    def task_instance_init(self) -> NetBuilder:
        """Runs before each instance of the task."""
        return _setup(Task.TASK_INSTANCE_SETUP, "init")

    def task_instance_exit(self) -> NetBuilder:
        return _setup(Task.TASK_INSTANCE_SETUP, "exit")

    def local_init(self) -> NetBuilder:
        """Runs before any task of the group."""
        return _setup(TaskGroup.LOCAL_SETUP, "init")

    def local_exit(self, name: str | None = None) -> NetBuilder:
        return _setup(TaskGroup.LOCAL_SETUP, "exit", name)

    def task_reporter(self, interval_ms: int = 1000, name: str | None = None) -> NetBuilder:
        """Runs at intervals while the task runs, and when it ends."""
        net = self.net()

        def attach(step: core.ExecutionStep) -> None:
            step.RunEveryMillis(interval_ms)
            net.add_attribute(Task.REPORT_STEP, step)

        return _Detached(name, attach)

    def local_reporter(self, interval_ms: int = 1000, name: str | None = None) -> NetBuilder:
        """The same for all the tasks of the group."""
        return _Detached(name, lambda step: TaskGroup.current().report_step(step, interval_ms=interval_ms))


ops = Operations()
