"""A report for other programs: spreadsheets, and trace viewers such as Perfetto."""

import csv
import io
import json
from typing import Any

from recaffe.runtime.benchmark import BenchmarkReport, Layer
from recaffe.runtime.tools.text import printable, shape_text


def _figures(layer: Layer) -> dict[str, Any]:
    return {
        "index": layer.index,
        "name": layer.name,
        "type": layer.type,
        "kernel": layer.kernel,
        "fused_into": layer.fused_into,
        "device": layer.device,
        "output": " ".join(map(shape_text, layer.output_shapes)),
        "ms": layer.ms.median,
        "spread_ms": layer.ms.spread,
        "share": layer.share,
        "flops": layer.flops,
        "bytes": layer.bytes_read + layer.bytes_written,
        "gflops": layer.gflops,
        "gbps": layer.gbps,
        "within": layer.within,
    }


def as_csv(report: BenchmarkReport) -> str:
    """A row for each layer."""
    text = io.StringIO()
    rows = ([_as_text(cell) for cell in _figures(layer).values()] for layer in report.rows)
    csv.writer(text).writerows([list(_figures(Layer(0, "", ""))), *rows])
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name such as =cmd() as a formula, unless an apostrophe leads it."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def as_trace(report: BenchmarkReport) -> str:
    """Chrome's trace format. It shows a typical run: each layer's median time, end to end."""
    title = {"name": f"{report.net} on {report.where}"}
    events, starts = [{"name": "process_name", "ph": "M", "pid": 1, "args": title}], {"": 0.0}
    for layer in (layer for layer in report.rows if layer.ms.median):
        holder = layer.within.rpartition(" ")[0]  # a body's layers lie inside its operator's span
        starts[layer.label] = start = starts.get(holder, 0.0)
        span = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": 1e3 * layer.ms.median}
        events.append({"name": layer.name, "cat": layer.type, "args": _figures(layer), **span})
        starts[holder] = start + 1e3 * layer.ms.median
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
