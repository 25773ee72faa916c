"""Tasks: steps with outputs, and with nets that set them up. The tasks of a group run at the same time."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from caffe2.python import context, core
from caffe2.python._builder import NetBuilder
from caffe2.python._nets import unique_name
from caffe2.python._references import as_list

__all__ = [
    "Cluster",
    "Node",
    "SetupNets",
    "Task",
    "TaskGroup",
    "TaskOutput",
    "TaskOutputList",
    "WorkspaceType",
    "add_setup_steps",
    "final_output",
    "get_setup_nets",
]


class Cluster(context.DefaultManaged):
    """Notes the nodes that are named inside its block."""

    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, Any]] = {}

    def add_node(self, node: "Node") -> None:
        self._nodes.setdefault(str(node), {}).update(node.kwargs())

    def nodes(self) -> list[str]:
        return list(self._nodes)

    def node_kwargs(self) -> dict[str, dict[str, Any]]:
        return self._nodes

    def __repr__(self) -> str:
        return f"Cluster(nodes={self.nodes()}, node_kwargs={self._nodes})"


class Node(context.DefaultManaged):
    """Labels the tasks made inside its block. A LocalSession runs all nodes in this process."""

    def __init__(self, node: Any = "local", **kwargs: Any) -> None:
        self._name, self._kwargs = str(node), kwargs
        Cluster.current().add_node(self)

    def kwargs(self) -> dict[str, Any]:
        return self._kwargs

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Node(name={self._name}, kwargs={self._kwargs})"


class WorkspaceType:
    """Whether the blobs that a task creates go when it ends, or stay in the session's workspace."""

    PRIVATE, GLOBAL = "private", "global"


class SetupNets:
    """An attribute for a net, which names the nets to run before and after its task or group."""

    def __init__(self, init_nets: Any = None, exit_nets: Any = None) -> None:
        self.init_nets, self.exit_nets = init_nets, exit_nets

    def setup(self, init_net: core.Net) -> Any:
        return self.init_nets

    def exit(self, exit_net: core.Net) -> Any:
        return self.exit_nets

    def __repr__(self) -> str:
        return f"SetupNets(init_nets={self.init_nets}, exit_nets={self.exit_nets})"


def get_setup_nets(key: str, steps_or_nets: Iterable[Any], target: Any) -> tuple[list[Any], list[Any]]:
    """What to run before and after, from the `setup` and `exit` methods of the nets' attributes `key`.

    Such a method adds to the net that it is given, or returns nets or steps. Only one target gets each.
    """
    found = [x for each in steps_or_nets for x in core.to_execution_step(each).get_all_attributes(key)]
    phases: dict[str, list[Any]] = {"setup": [], "exit": []}
    for owner in found:
        if getattr(owner, "_setup_used", False) or getattr(owner, "_setup_target", target) is not target:
            continue
        owner._setup_used = True
        for method, parts in phases.items():
            net = core.Net(f"{key}/{method}")
            made = getattr(owner, method)(net) if hasattr(owner, method) else None
            parts += [net] if net.Proto().op else []
            parts += made if isinstance(made, list | tuple) else [] if made is None else [made]
    return phases["setup"], phases["exit"]


def add_setup_steps(step: Any, init_nets: list[Any], exit_nets: list[Any], name: str) -> Any:
    return core.execution_step(name, [*init_nets, step, *exit_nets]) if init_nets or exit_nets else step


class TaskOutput:
    """A blob, a list of blobs or a record, which can be fetched once a session has run its task."""

    def __init__(self, names: Any) -> None:
        self._record = names if hasattr(type(names), "field_blobs") else None
        self._is_one = isinstance(names, str | core.BlobReference)
        self.names = as_list(names if self._record is None else names.field_blobs())
        self._values: list[Any] | None = None
        self._fetch: Callable[[Any], Any] | None = None

    def set(self, values: list[Any], _fetch_func: Callable[[Any], Any] | None = None) -> None:
        assert len(values) == len(self.names), f"expected {len(self.names)} values, got {len(values)}"
        self._values, self._fetch = values, _fetch_func

    def get(self) -> Any:
        assert self._values is not None, "the output has no value yet; run its task first"
        return self._shaped(self._values)

    def fetch(self) -> Any:
        assert self._values is not None and self._fetch, "the output has no value yet; run its task first"
        return self._shaped(list(map(self._fetch, self._values)))

    def _shaped(self, values: list[Any]) -> Any:
        if self._record is not None:
            return self._record._holding(values)
        return values[0] if self._is_one else values

    def __repr__(self) -> str:
        return f"TaskOutput(names={self.names}, values={self._values})"


class TaskOutputList:
    def __init__(self, outputs: list[TaskOutput] | None = None) -> None:
        self.outputs = outputs or []

    def names(self) -> list[Any]:
        return [name for output in self.outputs for name in output.names]

    def set_values(self, values: list[Any], _fetch_func: Callable[[Any], Any] | None = None) -> None:
        assert len(values) == len(self.names()), f"expected {len(self.names())} values, got {len(values)}"
        rest = iter(values)
        for output in self.outputs:
            output.set([next(rest) for _ in output.names], _fetch_func)

    def __repr__(self) -> str:
        return f"TaskOutputList(outputs={self.outputs})"


class Task(context.Managed):
    """A step to run in a session. As a `with` block, it takes the step that `ops` builds there.

    With `num_instances`, that many copies run at the same time, each with its own blobs.
    """

    TASK_SETUP, TASK_INSTANCE_SETUP, REPORT_STEP = "task_setup", "task_instance_setup", "report_step"

    def __init__(
        self,
        step: Any = None,
        outputs: Any = None,
        workspace_type: str | None = None,
        group: "TaskGroup | None" = None,
        node: Any = None,
        name: str | None = None,
        num_instances: int | None = None,
    ) -> None:
        self.node, self.group = str(node or Node.current()), TaskGroup.current(group, required=False)
        taken = {task.name for task in self.group.tasks()} if self.group else set()
        name = name or (step.Name() if isinstance(step, core.ExecutionStep) else "task")
        self.name = unique_name(f"{self.node}/{name}", taken.__contains__, "{}:{}")
        self._workspace_type, self._num_instances = workspace_type, num_instances
        self._outputs: list[TaskOutput] = []
        self._step = core.to_execution_step([] if step is None else step, self.name)
        self._whole: core.ExecutionStep | None = None
        if outputs is not None:
            self.add_outputs(outputs)
        if self.group:
            self.group.add(self)

    def __enter__(self) -> Self:
        self._builder = NetBuilder(_fullname=self.name).__enter__()
        return super().__enter__()

    def __exit__(self, *args: Any) -> None:
        super().__exit__(*args)
        self._builder.__exit__(*args)
        if args[0] is None:
            self.set_step(self._builder)

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def set_step(self, step: Any) -> None:
        assert self._whole is None, f"task {self.name!r} has been used, and can no longer change"
        self._step = core.to_execution_step(step)

    def add_output(self, output: Any) -> TaskOutput:
        self._outputs.append(output if isinstance(output, TaskOutput) else TaskOutput(output))
        return self._outputs[-1]

    def add_outputs(self, outputs: Any) -> Any:
        if isinstance(outputs, list | tuple):
            return list(map(self.add_output, outputs))
        return self.add_output(outputs)

    def outputs(self) -> list[TaskOutput]:
        return self._outputs

    def output_list(self) -> TaskOutputList:
        return TaskOutputList(self._outputs)

    def get_step(self) -> core.ExecutionStep:
        """The step with its reporters, inside the nets that set up each instance and the whole task."""
        if self._whole is None:
            reporters = self._step.get_all_attributes(self.REPORT_STEP)
            step = core.execution_step(f"{self.name}:body", [*map(_periodic, reporters), self._step])
            step = self._set_up(step, self.TASK_INSTANCE_SETUP)
            if (self._num_instances or 1) > 1:
                instance = core.execution_step(f"{self.name}:instance", [step], create_workspace=True)
                step = core.execution_step(
                    self.name, [instance], num_concurrent_instances=self._num_instances
                )
            self._whole = self._set_up(step, self.TASK_SETUP)
        return self._whole

    def _set_up(self, step: core.ExecutionStep, key: str) -> Any:
        return add_setup_steps(step, *get_setup_nets(key, [step], self), self.name)

    def __repr__(self) -> str:
        return f"Task(name={self.name}, node={self.node}, outputs={self._outputs})"


def _periodic(step: Any, interval_ms: int = 1000) -> core.ExecutionStep:
    made = core.to_execution_step(step)
    made.RunEveryMillis(made.Proto().run_every_ms or interval_ms)
    return made


def final_output(blob_or_record: Any) -> TaskOutput:
    """Make it an output of the current task."""
    task: Task = Task.current(required=False) or Task()
    return task.add_output(blob_or_record)


class TaskGroup(context.Managed):
    """Collects the tasks made inside its block, which run at the same time."""

    LOCAL_SETUP = "local_setup"

    def __init__(self, workspace_type: str | None = None) -> None:
        self._workspace_type = workspace_type
        self._tasks: list[Task] = []
        self._remote_nets: list[Any] = []
        self._reporters: list[tuple[str, Any, int]] = []
        self._report_nets: dict[str, core.Net] = {}
        self._by_node: TaskGroup | None = None

    @property
    def _already_used(self) -> bool:
        return self._by_node is not None

    def add(self, task: Task) -> None:
        assert not self._already_used, "the group has been used, and can take no more tasks"
        task._workspace_type = task.workspace_type() or self._workspace_type
        self._tasks += [task] * (task not in self._tasks)

    def tasks(self) -> list[Task]:
        return self._tasks

    def num_registered_tasks(self) -> int:
        return len(self._tasks)

    def used_nodes(self) -> list[str]:
        return list(dict.fromkeys(task.node for task in self._tasks))

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def add_remote_net(self, net: Any) -> None:
        self._remote_nets.append(net)

    def remote_nets(self) -> list[Any]:
        return self._remote_nets

    def report_step(self, step: Any = None, node: Any = None, interval_ms: int = 1000) -> None:
        """Run a step at intervals while the node's tasks run, and when they end."""
        self._reporters.append((str(node or Node.current()), step, interval_ms))

    def report_net(self, net: Any = None, node: Any = None, report_interval: float = 5) -> core.Net:
        """The node's net that runs every so many seconds."""
        name = str(node or Node.current())
        assert net is None or name not in self._report_nets, f"node {name!r} has a report net already"
        if name not in self._report_nets:
            self._report_nets[name] = net or core.Net(f"{name}/reporter")
            self.report_step(self._report_nets[name], name, int(report_interval * 1000))
        return self._report_nets[name]

    def tasks_by_node(self, node_remap: Callable[[str], str] | None = None) -> "TaskGroup":
        """A group with one task for each node. It is worked out once."""
        if self._by_node is None:
            merged, place = TaskGroup(), node_remap or str
            for node in dict.fromkeys(map(place, self.used_nodes())):
                reporters = [_periodic(step, ms) for at, step, ms in self._reporters if place(at) == node]
                self._merge(
                    [task for task in self._tasks if place(task.node) == node], reporters, node, merged
                )
            self._by_node = merged
        return self._by_node

    def _merge(self, tasks: list[Task], reporters: list[Any], node: str, group: "TaskGroup") -> None:
        shared = [task.workspace_type() == WorkspaceType.GLOBAL for task in tasks]
        steps = [
            core.execution_step(task.name, [task.get_step()], create_workspace=not is_shared)
            for task, is_shared in zip(tasks, shared)
        ]
        body = core.execution_step(f"{node}:body", [*reporters, *steps], concurrent_substeps=True)
        step = add_setup_steps(body, *get_setup_nets(self.LOCAL_SETUP, [body], self), node)
        outputs = [output for task in tasks for output in task.outputs()]
        kind = WorkspaceType.GLOBAL if any(shared) else WorkspaceType.PRIVATE
        Task(step, outputs, kind, group, node, "grouped_by_node")

    def to_task(self, node: Any = None) -> Task:
        """All the tasks as one."""
        tasks = self.tasks_by_node(lambda _: str(node or Node.current())).tasks()
        assert len(tasks) <= 1, "the group has been divided among several nodes already"
        return tasks[0] if tasks else Task(group=TaskGroup())

    def as_step(self, name: str | None = None) -> core.ExecutionStep:
        return self.to_task().get_step()

    def __repr__(self) -> str:
        kind, nets = self._workspace_type, self._remote_nets
        return f"TaskGroup(tasks={self._tasks}, workspace_type={kind}, remote_nets={nets})"
