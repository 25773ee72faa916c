"""Running a PlanDef: its steps loop over nets, or over other steps, which may run at the same time."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from recaffe.proto import NetDef, WorkspaceError
from recaffe.proto.caffe2_pb2 import ExecutionStep, PlanDef
from recaffe.runtime.graph.host import truth
from recaffe.runtime.graph.tensor import UNWRITTEN
from recaffe.runtime.graph.waiting import cancelled_by, check_cancelled

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace

Work = Callable[[], None]

_SHORTEST_INTERVAL = 0.001  # between reports, in seconds


def run_plan(plan: PlanDef, workspace: "Workspace") -> None:
    """The first error in any thread stops them all, between nets or where they wait, and is raised here."""
    threads = _Threads()
    runner = _Runner({net.name: net for net in plan.network}, workspace, threads)
    for step in plan.execution_step:
        runner.create_nets(step)
    context = cancelled_by(threads.failed)
    with threads.noting_errors():
        for step in plan.execution_step:
            context.run(runner.run_step, step)
    if threads.errors:
        raise threads.errors[0]


class _Threads:
    def __init__(self) -> None:
        self.failed, self.errors = threading.Event(), list[BaseException]()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.errors.append(error)
            self.failed.set()

    @contextmanager
    def running(self, works: Iterable[Work], stop: Work = lambda: None) -> Iterator[None]:
        """Run each on a thread while the block runs. Then call `stop`, and wait for them."""
        ends: list[threading.Event] = []
        with self.noting_errors():
            for work in works:
                end, context = threading.Event(), contextvars.copy_context()
                threading.Thread(target=context.run, args=(self._run, work, end), daemon=True).start()
                ends.append(end)
            yield
        stop()
        with self.noting_errors():
            all(end.wait() for end in ends)
        all(end.wait() for end in ends)  # after Ctrl-C, until they have stopped or it comes again
        check_cancelled()

    def _run(self, work: Work, end: threading.Event) -> None:
        with self.noting_errors():
            work()
        end.set()


class _Runner:
    """Runs steps in one workspace."""

    def __init__(self, nets: dict[str, NetDef], workspace: "Workspace", threads: _Threads) -> None:
        self._nets, self._workspace, self._threads = nets, workspace, threads
        self._created: set[str] = set()

    def create_nets(self, step: ExecutionStep, is_its_workspace: bool = False) -> None:
        """So that a wrong net is found before any has run. Those of a private workspace wait for that."""
        if step.network and step.substep:
            raise WorkspaceError(f"step {step.name!r} has both nets and substeps")
        if is_its_workspace or not step.create_workspace:
            for name in (*step.network, *filter(None, [step.report_net, step.criteria_network])):
                if name in self._nets and name not in self._created:
                    self._workspace.create_net(self._nets[name], overwrite=True)
                    self._created.add(name)
            for substep in step.substep:
                self.create_nets(substep)

    def run_step(self, step: ExecutionStep) -> None:
        runner = self
        if step.create_workspace:
            runner = _Runner(self._nets, type(self._workspace)(self._workspace), self._threads)
            runner.create_nets(step, is_its_workspace=True)
        reports = [
            (partial(runner.run_step, s), s.run_every_ms / 1000) for s in step.substep if s.run_every_ms
        ]
        if step.report_net:
            reports.append((partial(runner._workspace.run_net, step.report_net), step.report_interval))
        if reports:
            done = threading.Event()
            with self._threads.running((partial(_report, *each, done) for each in reports), done.set):
                runner._loop(step)
        else:
            runner._loop(step)

    def _loop(self, step: ExecutionStep) -> None:
        instances = max(step.num_concurrent_instances, 1)
        substeps = [s for s in step.substep if not s.run_every_ms] * instances
        parts: list[Work] = [partial(self.run_step, s) for s in substeps]
        if len(parts) > 1 and (step.concurrent_substeps or instances > 1):
            parts = [partial(self._run_together, parts)]
        parts += [partial(self._workspace.run_net, name) for name in step.network]
        for _ in self._rounds(step) if parts else ():
            for part in parts:
                check_cancelled()
                part()
                if step.should_stop_blob and self._is_true(step.should_stop_blob):
                    return

    def _run_together(self, parts: Sequence[Work]) -> None:
        with self._threads.running(parts):
            pass

    def _rounds(self, step: ExecutionStep) -> Iterable[object]:
        if step.criteria_network:
            return iter(partial(self._criterion, step.criteria_network), False)
        if step.HasField("num_iter"):
            return range(step.num_iter)
        return itertools.count() if step.should_stop_blob and not step.only_once else range(1)

    def _criterion(self, name: str) -> bool:
        if len(self._nets.get(name, NetDef()).external_output) != 1:
            raise WorkspaceError(f"the criteria net {name!r} must be in the plan, and declare one output")
        self._workspace.run_net(name)
        return self._is_true(self._nets[name].external_output[0])

    def _is_true(self, name: str) -> bool:
        """A blob that does not exist is an error, as a step would wait for it for ever."""
        tensor = self._workspace.blob(name).read()
        return tensor is not UNWRITTEN and truth({name: tensor}, name)


def _report(work: Work, seconds: float, done: threading.Event) -> None:
    """At intervals, and once more at the end."""
    while not done.wait(max(seconds, _SHORTEST_INTERVAL)):
        work()
    check_cancelled()
    work()
