"""Running tasks, and fetching their outputs."""

import weakref
from typing import Any, Self

from caffe2.python import core, workspace
from caffe2.python.task import Task, TaskGroup, TaskOutput, WorkspaceType

__all__ = ["CompiledRunnable", "LocalSession", "Session"]

# Setup nets go to the first plan that asks for them, so a task must always run as that plan.
_compiled: "weakref.WeakKeyDictionary[Any, CompiledRunnable]" = weakref.WeakKeyDictionary()


class CompiledRunnable:
    def __init__(self, obj: Any, session_class: type) -> None:
        self.obj, self.session_class = obj, session_class


class Session:
    """A subclass defines `_run_compiled`, and may define `_compile_task_group`."""

    def __init__(self) -> None:
        self._is_open = True

    @classmethod
    def compile(
        cls, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None
    ) -> CompiledRunnable:
        """A group, task, plan, step or net. By default only a group keeps its blobs private."""
        if isinstance(runnable, CompiledRunnable):
            return runnable
        is_task = isinstance(runnable, Task | TaskGroup)
        if is_task and runnable in _compiled and _compiled[runnable].session_class is cls:
            return _compiled[runnable]
        group = TaskGroup(
            workspace_type or (None if isinstance(runnable, TaskGroup) else WorkspaceType.GLOBAL)
        )
        if isinstance(runnable, TaskGroup):
            group = runnable
            for task in group.tasks():
                task._workspace_type = task.workspace_type() or workspace_type
        elif isinstance(runnable, Task):
            group.add(runnable)
        else:
            Task(runnable.Steps() if isinstance(runnable, core.Plan) else runnable, group=group)
        compiled = CompiledRunnable(cls._compile_task_group(group, setup_net_list), cls)
        if is_task:
            _compiled[runnable] = compiled
        return compiled

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> Any:
        return task_group

    def _run_compiled(self, compiled: Any) -> None:
        raise NotImplementedError

    def run(self, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None) -> None:
        assert self.is_open(), "the session is closed"
        self._run_compiled(self.compile(runnable, workspace_type, setup_net_list).obj)

    def fetch_output(self, output: TaskOutput) -> Any:
        return output.fetch()

    def is_open(self) -> bool:
        return self._is_open

    def close(self) -> None:
        self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, ex_type: Any, value: Any, traceback: Any) -> None:
        self.close()


class LocalSession(Session):
    """Runs every node's tasks in this process, in `ws` or the current workspace."""

    def __init__(self, ws: Any = None) -> None:
        super().__init__()
        self._ws = ws or workspace.C.current()

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> Any:
        task = task_group.to_task()
        is_private = task.workspace_type() == WorkspaceType.PRIVATE
        step = core.execution_step(
            "session", [*(setup_net_list or ()), task.get_step()], create_workspace=is_private
        )
        return core.Plan(step), task.output_list()

    def _run_compiled(self, compiled: Any) -> None:
        plan, outputs = compiled
        blobs = list(map(core.BlobReference, outputs.names()))
        for blob in blobs:
            self._ws.create_blob(blob)  # so that a private workspace writes to this one's
        outputs.set_values(blobs, self._ws.fetch_blob)
        self._ws.run(plan)
