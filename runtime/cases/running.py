"""Running one case on the tuned kernels, and comparing it with what it should give."""

from dataclasses import dataclass, field

import numpy as np

from recaffe.operators import Spec
from recaffe.proto import NetDef, RecaffeError
from recaffe.runtime.benchmark import BenchmarkReport
from recaffe.runtime.cases.comparison import output_error
from recaffe.runtime.cases.reading import Case
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.graph.parsing import parse_operator
from recaffe.runtime.graph.placement import CPU, NUMBA, EnginePreferences
from recaffe.runtime.workspace import Workspace

# Of the largest expected value, by the size of a float.
_TOLERANCES = {2: 2e-3, 4: 1e-4, 8: 1e-9}
_BENCH_MS = 300


@dataclass
class Outcome:
    """How a case went. `fault` is None if it passed, and `report` is None unless it was timed."""

    name: str
    operator: str
    primary: bool
    fault: str | None = None
    checked_against: str = "reference"
    error: float = 0.0  # the largest difference, as a share of the largest expected value or of its terms
    report: BenchmarkReport | None = None
    rates: list[tuple[str, float, str]] = field(default_factory=list)  # name, nominal rate and unit


def run_case(case: Case, bench: bool = False) -> Outcome:
    """Check a case against its stored values or the reference. With `bench`, time it if it passes."""
    outcome = Outcome(case.name, case.operator.type, case.primary)
    try:
        workspace = _check(case, outcome)
    except RecaffeError as error:
        outcome.fault = str(error)
    if bench and outcome.fault is None:
        trial = workspace.benchmark(case.name, 1, 3, per_layer=False).ms.median
        runs = int(np.clip(_BENCH_MS / trial, 5, 2000))
        outcome.report = report = workspace.benchmark(case.name, 1, runs, per_layer=False)
        outcome.rates = [
            (metric.name, metric.work / report.ms.median / 1e6, metric.unit) for metric in case.metrics
        ]
    return outcome


def _check(case: Case, outcome: Outcome) -> Workspace:
    workspace, definition = Workspace(engines=EnginePreferences({CPU: [NUMBA]})), case.operator
    net = NetDef(name=case.name, op=[definition], external_output=definition.output)
    require_no_files(net, "no case may do that")
    inputs = {name: tensor.make() for name, tensor in case.inputs.items() if tensor.make}
    for name, array in inputs.items():
        workspace.feed_blob(name, array)
    workspace.create_net(net).run()
    stored = {name: tensor.make() for name, tensor in case.outputs.items() if tensor.make}
    op, arrays = parse_operator(definition), [inputs[name] for name in definition.input]
    if len(stored) == len(case.outputs):
        outcome.checked_against = "stored values"
    else:
        stored = dict(zip(definition.output, op(*arrays))) | stored
    for name, (declared, _) in case.outputs.items():
        got = workspace.fetch_blob(name)
        spec = Spec.of(got) if isinstance(got, np.ndarray) else "unwritten"
        if spec != declared:
            raise RecaffeError(f"output {name!r} is {spec}, but the case declares {declared}")
        allowed = _TOLERANCES[got.itemsize] if got.dtype.kind == "f" else 0
        allowed = allowed if case.tolerance is None else case.tolerance
        error = output_error(op, arrays, list(definition.output).index(name), got, stored[name], allowed)
        outcome.error = max(outcome.error, error)
        if error > allowed:
            raise RecaffeError(f"output {name!r} is off by {error:.2g} of its size; {allowed:g} is allowed")
    return workspace
