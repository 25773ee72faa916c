"""A test harness for graph passes: draw programs, and compare them before and after. It needs hypothesis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.proto import NetDef, OperatorDef
from recaffe.runtime.graph.placement import CPU, REFERENCE, EnginePreferences
from recaffe.runtime.graph.writing import fill_for, operator_def
from recaffe.runtime.optimization import Pass, optimize_model
from recaffe.runtime.workspace import Workspace

try:
    import hypothesis
except ImportError:
    raise ImportError("scanning passes needs hypothesis: install recaffe[testing]") from None

__all__ = ["Program", "scan_pass"]


@dataclass
class Program:
    """A net to scan. `left`, if given, is the operator types that the passes should leave, in order."""

    inputs: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    operators: list[OperatorDef] = field(default_factory=list)
    outputs: Sequence[str] = ()
    left: Sequence[str] | None = None

    def add(
        self, kind: str, inputs: str | Sequence[str], outputs: str | Sequence[str], **arguments: Any
    ) -> "Program":
        """Append an operator. Several blob names may be given in one string, with spaces between."""
        self.operators.append(operator_def(kind, inputs, outputs, **arguments))
        return self

    def nets(self) -> tuple[NetDef, NetDef]:
        """The init net and the predict net."""
        init = NetDef(name="init", op=[fill_for(name, array) for name, array in self.weights.items()])
        names = [*self.inputs, *self.weights]
        return init, NetDef(
            name="scanned", op=self.operators, external_input=names, external_output=self.outputs
        )


def scan_pass(
    programs: Any,
    passes: Sequence[str | Pass],
    *,
    examples: int = 25,
    tolerance: float = 1e-5,
    with_shapes: bool = True,
    lossy: bool = False,
) -> None:
    """Check passes on a hypothesis strategy of `Program`s. The examples are the same on every run.

    It raises AssertionError if an output changes, if other operators are left than a program expects,
    if a second application changes anything, or if a pass never fires.
    """
    fired: dict[str, int] = {}

    def check(program: Program) -> None:
        init, net = program.nets()
        options: dict[str, Any] = {"inputs": program.inputs if with_shapes else None, "lossy": lossy}
        result = optimize_model(init, net, passes, **options)
        fired.update({name: fired.get(name, 0) + count for name, count in result.changes.items()})
        left = [op.type for op in result.predict_net.op]
        assert program.left is None or left == list(program.left), f"left {left}, expected {program.left}"
        after = _outputs(result.init_net, result.predict_net, program)
        for name, want, got in zip(program.outputs, _outputs(init, net, program), after):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{name} changed its shape or type"
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=f"{name} changed")
        again = optimize_model(result.init_net, result.predict_net, passes, **options)
        assert again.predict_net == result.predict_net, "applying the passes again changed the net"

    settings = hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    for_each: Any = hypothesis.given(programs)
    settings(for_each(check))()
    idle = [name for name, count in fired.items() if not count]
    assert not idle, f"{', '.join(idle)} never fired"


def _outputs(init: NetDef, net: NetDef, program: Program) -> list[Any]:
    """By the reference, so that the compiler's passes play no part."""
    workspace = Workspace(device="cpu", engines=EnginePreferences({CPU: [REFERENCE]}))
    workspace.run_net_once(init)
    for name, array in program.inputs.items():
        workspace.feed_blob(name, array)
    workspace.run_net_once(net)
    return [workspace.fetch_blob(name) for name in program.outputs]
