"""Builders of plans and their steps. Scripts reach them through `core`."""

from collections.abc import Iterable
from typing import Any

from caffe2.python._handles import as_message
from caffe2.python._nets import Net
from caffe2.python._references import ScopedName
from recaffe.proto import caffe2_pb2


class ExecutionStep:
    """Runs nets, or else other steps, a number of times or until a blob says to stop."""

    def __init__(self, name: str, nets: Any = None, num_iter: int | None = None) -> None:
        self._step = caffe2_pb2.ExecutionStep(name=name, num_iter=num_iter)
        self._nets: dict[str, Any] = {}
        self._substeps: list[ExecutionStep] = []
        for net in [nets] if isinstance(nets, Net) else nets or ():
            self.AddNet(net)

    def __str__(self) -> str:
        return self.Name()

    def Name(self) -> str:
        return self._step.name

    def Proto(self) -> caffe2_pb2.ExecutionStep:
        return self._step

    def Nets(self) -> list[Any]:
        """All the nets that it runs, through its substeps too."""
        return list(self._nets.values())

    def Substeps(self) -> list["ExecutionStep"]:
        return self._substeps

    def HasNets(self) -> bool:
        return bool(self._step.network)

    def HasSubsteps(self) -> bool:
        return bool(self._step.substep)

    def get_net(self, name: str) -> Any:
        return self._nets[name]

    def get_all_attributes(self, name: str) -> list[Any]:
        return _attributes(self._nets.values(), name)

    def AddNet(self, net: Any) -> "ExecutionStep":
        assert not self._step.substep, "a step has nets or substeps, not both"
        self._nets[as_message(net).name] = net
        self._step.network.append(as_message(net).name)
        return self

    def AddSubstep(self, substep: "ExecutionStep") -> "ExecutionStep":
        assert not self._step.network, "a step has nets or substeps, not both"
        self._nets |= substep._nets
        self._substeps.append(substep)
        self._step.substep.append(substep.Proto())
        return self

    def SetIter(self, num_iter: int) -> None:
        self._step.num_iter = num_iter

    def SetShouldStopBlob(self, should_stop_blob: Any) -> None:
        self._step.should_stop_blob = str(should_stop_blob)

    def SetOnlyOnce(self, only_once: bool) -> None:
        self._step.only_once = only_once

    def SetConcurrentSubsteps(self, concurrent_substeps: bool) -> None:
        self._step.concurrent_substeps = concurrent_substeps

    def SetNumConcurrentInstances(self, num_concurrent_instances: int) -> None:
        self._step.num_concurrent_instances = num_concurrent_instances

    def SetCreateWorkspace(self, create_workspace: bool) -> None:
        """Keep the blobs that the step creates in a child workspace, which goes when the step ends."""
        self._step.create_workspace = create_workspace

    def RunEveryMillis(self, interval: int) -> None:
        """Run at intervals while the step that holds this one runs, and when that ends."""
        self._step.run_every_ms = interval

    def SetReportNet(self, report_net: Any, report_interval: int) -> None:
        """Run a net every so many seconds while this step runs, and when it ends."""
        self._nets[as_message(report_net).name] = report_net
        self._step.report_net, self._step.report_interval = as_message(report_net).name, report_interval

    @classmethod
    def create_from_proto(
        cls,
        step_proto: caffe2_pb2.ExecutionStep,
        net_obj_dict: dict[str, Any],
        net_proto_dict: dict[str, Any],
    ) -> "ExecutionStep":
        """Its nets are made from `net_proto_dict`, and kept in `net_obj_dict` under their stored names."""

        def net(name: str) -> Any:
            net_obj_dict[name] = net_obj_dict.get(name) or Net(net_proto_dict[name])
            return net_obj_dict[name]

        step = cls(step_proto.name)
        step._step.CopyFrom(step_proto)
        del step._step.network[:], step._step.substep[:]
        for name in step_proto.network:
            step.AddNet(net(name))
        for substep in step_proto.substep:
            step.AddSubstep(cls.create_from_proto(substep, net_obj_dict, net_proto_dict))
        if step_proto.report_net:
            step.SetReportNet(net(step_proto.report_net), step_proto.report_interval)
        return step

    def as_plan(self) -> "Plan":
        return Plan(self)


class Plan:
    """Steps to run in order, and their nets."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        self._plan = caffe2_pb2.PlanDef(name=str(name_or_step))
        self._nets: dict[str, Any] = {}
        self._steps: list[ExecutionStep] = []
        if isinstance(name_or_step, ExecutionStep):
            self.AddStep(name_or_step)

    def __str__(self) -> str:
        return self._plan.name

    def Proto(self) -> caffe2_pb2.PlanDef:
        return self._plan

    def Nets(self) -> list[Any]:
        return list(self._nets.values())

    def Steps(self) -> list[ExecutionStep]:
        return self._steps

    def get_all_attributes(self, name: str) -> list[Any]:
        return _attributes(self._nets.values(), name)

    def AddNets(self, nets: Any) -> None:
        for net in nets:
            if as_message(net).name not in self._nets:
                self._nets[as_message(net).name] = net
                self._plan.network.append(as_message(net))

    def AddStep(self, step: ExecutionStep) -> None:
        self.AddNets(step.Nets())
        self._steps.append(step)
        self._plan.execution_step.append(step.Proto())

    @classmethod
    def create_from_proto(cls, plan_proto: caffe2_pb2.PlanDef) -> "Plan":
        plan, stored = cls(plan_proto.name), {net.name: net for net in plan_proto.network}
        nets = {name: Net(net) for name, net in stored.items()}
        plan.AddNets(nets.values())
        for step in plan_proto.execution_step:
            plan.AddStep(ExecutionStep.create_from_proto(step, nets, stored))
        return plan


def _attributes(nets: Iterable[Any], name: str) -> list[Any]:
    return [value for net in nets if isinstance(net, Net) for value in net.get_attributes(name)]


def execution_step(
    default_name: str,
    steps_or_nets: Any,
    num_iter: int | None = None,
    report_net: Any = None,
    report_interval: int | None = None,
    concurrent_substeps: bool | None = None,
    should_stop_blob: Any = None,
    only_once: bool | None = None,
    num_concurrent_instances: int | None = None,
    create_workspace: bool = False,
    run_every_ms: int | None = None,
) -> ExecutionStep:
    """A step made of a net, a step, or a list of either."""
    step = ExecutionStep(
        default_name, num_iter=1 if num_iter is None and should_stop_blob is None else num_iter
    )
    stop = None if should_stop_blob is None else str(should_stop_blob)
    step.Proto().MergeFrom(
        caffe2_pb2.ExecutionStep(
            concurrent_substeps=concurrent_substeps,
            should_stop_blob=stop,
            only_once=only_once,
            num_concurrent_instances=num_concurrent_instances,
            create_workspace=create_workspace or None,
            run_every_ms=run_every_ms,
        )
    )
    if report_net is not None:
        assert report_interval is not None, "a report net needs a report_interval"
        step.SetReportNet(report_net, report_interval)
    parts = list(steps_or_nets) if isinstance(steps_or_nets, list | tuple) else [steps_or_nets]
    only_nets = all(isinstance(part, Net) for part in parts)
    for part in parts:
        if only_nets:
            step.AddNet(part)
        else:
            step.AddSubstep(to_execution_step(part))
    return step


def scoped_execution_step(name: str, *args: Any, **kwargs: Any) -> ExecutionStep:
    """`execution_step`, named within the current scope."""
    return execution_step(ScopedName(name), *args, **kwargs)


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    """A step as it is, a NetBuilder's, or nets as a step that runs them once."""
    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    if hasattr(type(step_or_nets), "as_step"):
        return step_or_nets.as_step(default_name)  # type: ignore[no-any-return]
    name = "step" if isinstance(step_or_nets, list | tuple) else str(step_or_nets)
    return execution_step(default_name or name, step_or_nets)
