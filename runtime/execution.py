"""Running a PlanDef: its steps loop over nets, or over other steps."""

import itertools
from collections.abc import Callable

from recaffe.proto import WorkspaceError
from recaffe.proto.caffe2_pb2 import ExecutionStep
from recaffe.runtime.blob import UNWRITTEN
from recaffe.runtime.control import truth
from recaffe.runtime.net import Blobs


def run_step(step: ExecutionStep, blobs: Blobs, run_net: Callable[[str], None]) -> None:
    """Concurrent substeps run one after another, which is one of the orders that they could have taken."""
    if step.network and step.substep:
        raise WorkspaceError(f"step {step.name!r} has both nets and substeps")

    def should_stop() -> bool:
        blob = blobs.find_blob(step.should_stop_blob) if step.should_stop_blob else None
        return (
            blob is not None and blob.read() is not UNWRITTEN and truth({blob.name: blob.read()}, blob.name)
        )

    endless = step.should_stop_blob and not step.only_once and not step.HasField("num_iter")
    for _ in itertools.count() if endless else range(step.num_iter if step.HasField("num_iter") else 1):
        parts: list[str | ExecutionStep] = [*step.network, *step.substep]
        for part in parts:
            if isinstance(part, str):
                run_net(part)
            else:
                run_step(part, blobs, run_net)
            if should_stop():
                return
        if not parts:
            return
