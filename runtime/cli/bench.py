"""Time a model, layer by layer. With no model, time a built-in detector head on a full and an empty batch.

examples:
  recaffe bench
  recaffe bench init_net.pb predict_net.pb --shape data=1,3,224,224
  recaffe bench init_net.pb predict_net.pb --input data=image.npy --runs 200 --json > old.json
  recaffe bench model.onnx --html report.html --compare old.json
"""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.proto.files import write_file
from recaffe.runtime import reports
from recaffe.runtime.benchmark import BenchmarkReport, Layer
from recaffe.runtime.cli import common, feeds, models, outputs
from recaffe.runtime.demo import detector_head, detector_inputs
from recaffe.runtime.loading import ModelFiles
from recaffe.runtime.predictor import Predictor
from recaffe.runtime.tools.text import printable, shape_text, shapes_text

_COLUMNS = [">#", "layer", "type", "kernel", "output", ">ms", ">spread", ">share", ">GFLOP/s", ">GB/s"]


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser, optional=True)
    feeds.add_shapes(parser, "an input to fill: floats and bytes at random, other integers with 0")
    models.add_running(parser)
    parser.add_argument("--warmup", type=int, default=5, metavar="N", help="untimed runs first (default 5)")
    parser.add_argument(
        "--runs", type=common.positive, default=50, metavar="N", help="timed runs (default 50)"
    )
    parser.add_argument("--html", metavar="FILE", help="write a page with a sortable table and charts")
    parser.add_argument("--csv", metavar="FILE", help="write a row for each layer")
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace, for ui.perfetto.dev")
    parser.add_argument(
        "--compare", metavar="OLD.json", help="show what has changed since that --json report"
    )
    outputs.add_force(parser)


def execute(options: argparse.Namespace) -> int:
    reads = [options.compare, *feeds.input_files(options)]
    outputs.check_targets(options, [options.html, options.csv, options.trace], reads)
    old = reports.read_report(options.compare, options.encoding) if options.compare else None
    if options.init:
        report = _measure_model(options)
        shown, data = {report.net: report}, report.to_json()
    else:
        shown, data = _measure_demo(options)
    report = next(iter(shown.values()))
    _save(report, options)
    if options.json:
        common.print_json(data)
    for title, each in () if options.json else shown.items():
        _show(each, title)
    if old:
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            _show_changes(old, report)
    return 0


def _measure_model(options: argparse.Namespace) -> BenchmarkReport:
    return _measure(*models.load_with_inputs(options), options)


def _measure_demo(options: argparse.Namespace) -> tuple[dict[str, BenchmarkReport], Any]:
    if options.shape or options.input:
        options.parser.error("--shape and --input need a model")
    predictor = models.load_predictor(ModelFiles(*detector_head()), options)
    full, empty = (_measure(predictor, detector_inputs(batch), options) for batch in (2, 0))
    shown = {f"{full.net}, batch of 2": full, f"{full.net}, empty batch": empty}
    return shown, [full.to_json() | {"batch": 2}, empty.to_json() | {"batch": 0}]


def _save(report: BenchmarkReport, options: argparse.Namespace) -> None:
    if options.html:
        gpu = options.device or (None if report.device == "cpu" else "cuda")
        write_file(options.html, reports.as_html(report, reports.measure_ceilings(gpu)).encode())
    if options.csv:
        write_file(options.csv, reports.as_csv(report).encode())
    if options.trace:
        write_file(options.trace, reports.as_trace(report).encode())


def _show_changes(old: BenchmarkReport, new: BenchmarkReport) -> None:
    def side(layer: Layer | None) -> list[str]:
        return [f"{layer.ms.median:.3f}", layer.kernel] if layer else ["", "absent"]

    for what, was, now in (
        ("on", old.processor, new.processor),
        ("with", shapes_text(old.input_shapes), shapes_text(new.input_shapes)),
    ):
        if was and was != now:
            warnings.warn(
                f"the earlier report was made {what} {was}, and this one {what} {now}", stacklevel=1
            )
    changes = [change for change in reports.compare(old, new) if change.stands_out]
    rows = [[c.name, c.type, *side(c.old), *side(c.new), f"{c.ms:+.3f}"] for c in changes]
    title = f"Was {old.ms.median:.3f} ms on {old.where}; is {new.ms.median:.3f} ms on {new.where}"
    columns = ["layer", "type", ">old ms", "old kernel", ">new ms", "new kernel", ">change"]
    common.print_table(f"{title}. Layers that changed by more than their spread: {len(rows)}", columns, rows)


def _measure(
    predictor: Predictor, inputs: Mapping[str, Array], options: argparse.Namespace
) -> BenchmarkReport:
    models.run_once(predictor, inputs, "--shape {}=1,3,224,224")
    report = predictor.workspace.benchmark(predictor.net.name, options.warmup, options.runs)
    names = filter(predictor.workspace.has_blob, [*predictor.inputs, *inputs])
    fed = {
        name: np.shape(inputs[name] if name in inputs else predictor.workspace.fetch_blob(name))
        for name in names
    }
    return replace(report, input_shapes=fed)


def _show(report: BenchmarkReport, title: str) -> None:
    timing = f"{report.ms.median:.3f} ms (spread {report.ms.spread:.3f}, median of {report.runs} runs)"
    print(printable(f"{title}: {timing} on {report.where}"))
    tail = f"p95 {report.p95_ms:.3f} ms, p99 {report.p99_ms:.3f} ms"
    setting = (
        f"Inputs: {shapes_text(report.input_shapes) or 'none'}. {report.processor}, recaffe {report.version}"
    )
    common.print_table(f"{tail}. {setting}", _COLUMNS, map(_row, report.rows))
    counts, shares = report.by_type(lambda layer: 1), report.by_type(lambda layer: layer.share)
    rows = [
        (kind, f"{counts[kind]:.0f}", f"{ms:.3f}", f"{shares[kind]:.1%}")
        for kind, ms in report.by_type().items()
    ]
    common.print_table("By operator type", ["type", ">count", ">ms", ">share"], rows)


def _row(layer: Layer) -> list[object]:
    start = [layer.label[1:], layer.name, layer.type]
    if not layer.output_shapes:
        return [*start, layer.kernel if layer.fused_into is None else f"fused into #{layer.fused_into}"]
    figures = (
        f"{layer.ms.median:.3f}",
        f"{layer.ms.spread:.3f}",
        f"{layer.share:.1%}",
        f"{layer.gflops:.1f}",
        f"{layer.gbps:.1f}",
    )
    return [
        *start,
        layer.kernel + " (on the CPU)" * layer.fell_back,
        shape_text(layer.output_shapes[0]),
        *figures,
    ]
