"""Check operator cases from JSON files, and time them.

examples:
  recaffe cases cases/*.json --preset smoke
  recaffe cases cases/roi_align.json --bench --json
"""

import argparse
import math
import statistics
from typing import Any

from recaffe.proto import FormatError
from recaffe.runtime.cases import Outcome, read_cases, run_case
from recaffe.runtime.cases.reading import PRESETS
from recaffe.runtime.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+")
    parser.add_argument("--preset", choices=PRESETS, help="run only the cases of this preset")
    parser.add_argument("--bench", action="store_true", help="time each case that passes")
    common.add_encoding(parser)
    common.add_threads_and_json(parser)


def execute(options: argparse.Namespace) -> int:
    cases = [
        case
        for path in options.files
        for case in read_cases(path, options.encoding)
        if options.preset in (None, case.preset)
    ]
    if not cases:
        raise FormatError(f"found no {options.preset + ' ' if options.preset else ''}cases in those files")
    common.use_threads(options)
    outcomes = [run_case(case, options.bench) for case in cases]
    failed = sum(outcome.fault is not None for outcome in outcomes)
    primary = {
        outcome.name: outcome.report.ms.median for outcome in outcomes if outcome.primary and outcome.report
    }
    mean = statistics.geometric_mean(primary.values()) if primary else None
    if options.json:
        summary = {
            "passed": len(outcomes) - failed,
            "failed": failed,
            "primary_ms": primary,
            "primary_geometric_mean_ms": mean,
        }
        common.print_json({"format": 1, "cases": list(map(_as_json, outcomes)), "summary": summary})
        return int(bool(failed))
    reports = [outcome.report for outcome in outcomes if outcome.report]
    columns = ["case", "operator", "result", *["kernel", ">ms", "nominal work"] * bool(reports)]
    where = max(reports, key=lambda report: report.threads).where if reports else "cpu"
    common.print_table(f"Cases on {where}", columns, map(_row, outcomes))
    if mean is not None:
        print(f"Primary cases (*): {len(primary)}, geometric mean {mean:.3f} ms")
    print(f"{len(outcomes) - failed} of {len(outcomes)} cases pass")
    return int(bool(failed))


def _row(outcome: Outcome) -> list[str]:
    result = (
        f"FAILED: {outcome.fault}"
        if outcome.fault
        else f"ok, within {outcome.error:.1g} of {outcome.checked_against}"
    )
    row = [outcome.name + " *" * outcome.primary, outcome.operator, result]
    if outcome.report:
        rates = "; ".join(f"{rate:.1f} {unit} ({name})" for name, rate, unit in outcome.rates)
        row += [outcome.report.layers[0].kernel, f"{outcome.report.ms.median:.3f}", rates]
    return row


def _as_json(outcome: Outcome) -> dict[str, Any]:
    fields = {
        name: getattr(outcome, name) for name in ("name", "operator", "primary", "fault", "checked_against")
    }
    fields |= {
        "passed": outcome.fault is None,
        "error": outcome.error if math.isfinite(outcome.error) else None,
    }
    if report := outcome.report:
        fields |= {"device": report.device, "threads": report.threads, "kernel": report.layers[0].kernel}
        fields |= {"ms": report.ms.median, "spread_ms": report.ms.spread}
        fields["nominal"] = [{"name": name, "rate": rate, "unit": unit} for name, rate, unit in outcome.rates]
    return fields
