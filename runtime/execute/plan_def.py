"""Running a PlanDef: its steps loop over nets, or over other steps."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from recaffe.proto import WorkspaceError
from recaffe.proto.caffe2_pb2 import ExecutionStep, PlanDef
from recaffe.runtime.graph.host import truth
from recaffe.runtime.graph.tensor import UNWRITTEN

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace


class _Report:
    """Work that is due at intervals while a step runs, and once more when it ends."""

    def __init__(self, work: Callable[[], None], seconds: float) -> None:
        self.work, self._seconds, self._last = work, seconds, time.monotonic()

    def run_if_due(self) -> None:
        if time.monotonic() - self._last >= self._seconds:
            self.work()
            self._last = time.monotonic()


class PlanRunner:
    """Concurrent substeps run one after another, which is one of the orders that they could have taken.

    Reports run between nets, on the same thread.
    """

    def __init__(self, plan: PlanDef, workspace: "Workspace") -> None:
        self._plan, self._workspace = plan, workspace
        self._uncreated = {net.name: net for net in plan.network}

    def run(self) -> None:
        for step in self._plan.execution_step:
            self._create_nets(step)
        for step in self._plan.execution_step:
            self._run_step(step, [])

    def _create_nets(self, step: ExecutionStep, is_its_workspace: bool = False) -> None:
        """So that a wrong net is found before any has run. Those of a private workspace wait for that."""
        if step.network and step.substep:
            raise WorkspaceError(f"step {step.name!r} has both nets and substeps")
        if is_its_workspace or not step.create_workspace:
            for name in (*step.network, step.report_net, step.criteria_network):
                if name in self._uncreated:
                    self._workspace.create_net(self._uncreated.pop(name), overwrite=True)
            for substep in step.substep:
                self._create_nets(substep)

    def _run_step(self, step: ExecutionStep, outer: Sequence[_Report]) -> None:
        runner = self
        if step.create_workspace:
            runner = PlanRunner(self._plan, type(self._workspace)(self._workspace))
            runner._create_nets(step, is_its_workspace=True)
        reports = runner._reports(step)
        runner._loop(step, [*outer, *reports])
        for report in reports:
            report.work()

    def _reports(self, step: ExecutionStep) -> list[_Report]:
        periodic = (substep for substep in step.substep if substep.run_every_ms)
        reports = [_Report(partial(self._run_step, s, []), s.run_every_ms / 1000) for s in periodic]
        if step.report_net:
            reports.append(_Report(partial(self._workspace.run_net, step.report_net), step.report_interval))
        return reports

    def _loop(self, step: ExecutionStep, reports: Sequence[_Report]) -> None:
        substeps = [s for s in step.substep if not s.run_every_ms] * max(step.num_concurrent_instances, 1)
        parts: list[str | ExecutionStep] = [*step.network, *substeps]
        for _ in self._rounds(step) if parts else ():
            for part in parts:
                self._workspace.run_net(part) if isinstance(part, str) else self._run_step(part, reports)
                for report in reports:
                    report.run_if_due()
                if step.should_stop_blob and self._is_true(step.should_stop_blob):
                    return

    def _rounds(self, step: ExecutionStep) -> Iterable[object]:
        if step.criteria_network:
            return iter(partial(self._criterion, step.criteria_network), False)
        if step.HasField("num_iter"):
            return range(step.num_iter)
        return itertools.count() if step.should_stop_blob and not step.only_once else range(1)

    def _criterion(self, name: str) -> bool:
        outputs = [output for net in self._plan.network if net.name == name for output in net.external_output]
        if len(outputs) != 1:
            raise WorkspaceError(f"the criteria net {name!r} must be in the plan, and declare one output")
        self._workspace.run_net(name)
        return self._is_true(outputs[0])

    def _is_true(self, name: str) -> bool:
        """A blob that does not exist is an error, as a step would wait for it for ever."""
        tensor = self._workspace.blob(name).read()
        return tensor is not UNWRITTEN and truth({name: tensor}, name)
