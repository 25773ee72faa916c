"""Time a model, layer by layer. With no model, time a built-in detector head on a full and an empty batch.

examples:
  recaffe bench
  recaffe bench init_net.pb predict_net.pb --shape data=1,3,224,224
  recaffe bench init_net.pb predict_net.pb --input data=image.npy --runs 200 --json
"""

import argparse
from collections.abc import Mapping

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.runtime.benchmark import BenchmarkReport, Layer
from recaffe.runtime.cli import common
from recaffe.runtime.demo import detector_head, detector_inputs
from recaffe.runtime.predictor import Predictor

_COLUMNS = [">#", "layer", "type", "kernel", "output", ">ms", ">spread", ">share", ">GFLOP/s", ">GB/s"]


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, optional=True)
    common.add_shapes(parser, "an input to fill: floats at random, integers with 0")
    common.add_running(parser)
    parser.add_argument("--warmup", type=int, default=5, metavar="N", help="untimed runs first (default 5)")
    parser.add_argument(
        "--runs", type=common.positive, default=50, metavar="N", help="timed runs (default 50)"
    )


def execute(options: argparse.Namespace) -> int:
    if options.predict:
        inputs = [*((name, _made_up(spec)) for name, spec in options.shape), *common.read_inputs(options)]
        predictor = common.load_model(options)
        report = _measure(predictor, common.by_name(predictor, inputs), options)
        common.print_json(report.to_json()) if options.json else _show(report, report.net)
        return 0
    if options.init or options.shape or options.input:
        options.parser.error("a model is two files, INIT and PREDICT")
    common.use_threads(options)
    predictor = Predictor(*detector_head(), device=options.device)
    reports = {batch: _measure(predictor, detector_inputs(batch), options) for batch in (2, 0)}
    if options.json:
        common.print_json([report.to_json() | {"batch": batch} for batch, report in reports.items()])
        return 0
    for batch, report in reports.items():
        _show(report, f"{report.net}, {f'batch of {batch}' if batch else 'empty batch'}")
    return 0


def _made_up(spec: Spec) -> Array:
    """Integers are often indices, and 0 is the only one that is sure to be valid."""
    values = (
        np.random.RandomState(0).random_sample(spec.shape) if spec.dtype.kind == "f" else np.zeros(spec.shape)
    )
    return np.asarray(values, spec.dtype)


def _measure(
    predictor: Predictor, inputs: Mapping[str, Array], options: argparse.Namespace
) -> BenchmarkReport:
    predictor.run(inputs)
    return predictor.workspace.benchmark(predictor.net.name, options.warmup, options.runs)


def _show(report: BenchmarkReport, title: str) -> None:
    timing = f"{report.ms.median:.3f} ms (spread {report.ms.spread:.3f}, median of {report.runs} runs)"
    common.print_table(f"{title}: {timing} on {report.where}", _COLUMNS, map(_row, report.layers))
    counts, shares = report.by_type(lambda layer: 1), report.by_type(lambda layer: layer.share)
    rows = [
        (kind, f"{counts[kind]:.0f}", f"{ms:.3f}", f"{shares[kind]:.1%}")
        for kind, ms in report.by_type().items()
    ]
    common.print_table("By operator type", ["type", ">count", ">ms", ">share"], rows)


def _row(layer: Layer) -> list[object]:
    start = [layer.index, layer.name, layer.type]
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
        common.shape_text(layer.output_shapes[0]),
        *figures,
    ]
