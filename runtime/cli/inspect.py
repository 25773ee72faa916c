"""Say what a model takes, gives and costs, without running it. Exits with 1 if recaffe lacks an operator.

examples:
  recaffe inspect init_net.pb predict_net.pb --shape data=1,3,224,224
  recaffe inspect predict_net.pb
  recaffe inspect model.onnx --layers --json
"""

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from recaffe.operators import Spec
from recaffe.runtime.cli import common, feeds, models
from recaffe.runtime.tools.inspection import Inspection, ModelSummary, Sketch
from recaffe.runtime.tools.signature import infer_types
from recaffe.runtime.tools.text import printable, shape_text


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser, alone=True)
    feeds.add_shapes(parser, "an input's shape, from which the others follow")
    parser.add_argument("--layers", action="store_true", help="list every layer")
    common.add_json(parser)


def execute(options: argparse.Namespace) -> int:
    inspection = Inspection(models.read_model(options, partial=True))
    summary = inspection.summary(given := feeds.given_specs(inspection, options.shape))
    implied = _implied_inputs(inspection, summary, given)
    summary = replace(summary, inputs=summary.inputs | implied)
    if options.json:
        common.print_json(_as_json(summary))
    else:
        _show(summary, options.layers)
        if implied or None in summary.inputs.values():
            print(f"Shapes need {'the init net, and ' * (not inspection.model.init)}--shape for each input.")
    return 1 if summary.missing else 0


def _implied_inputs(
    inspection: Inspection, summary: ModelSummary, given: Mapping[str, Spec]
) -> dict[str, Sketch]:
    """What its first layer shows of each input that has no shape, or a dummy that is of no use."""
    names = [name for name in inspection.inputs if name not in given and name not in inspection.model.sizes]
    types = infer_types(inspection.model.predict, inspection.filled, names) if names else {}
    ranks = {name: len(x.shape) for name, x in summary.inputs.items() if x}
    return {
        name: Sketch(shape, dtype)
        for name, (dtype, shape) in types.items()
        if name in names and dtype and shape and len(shape) != ranks.get(name)
    }


def _as_json(summary: ModelSummary) -> dict[str, Any]:
    def spec(x: Spec | Sketch | None) -> Any:
        return x and {"shape": x.shape, "dtype": str(x.dtype)}

    blobs = {key: vars(summary)[key] for key in ("inputs", "outputs", "parameters")}
    return {
        **vars(summary),
        **{key: {name: spec(x) for name, x in specs.items()} for key, specs in blobs.items()},
        "layers": [vars(replace(layer, output=spec(layer.output))) for layer in summary.layers],
        "parameter_count": sum(x.size for x in summary.parameters.values() if x),
        "flops": sum(layer.flops or 0 for layer in summary.layers),
    }


def _show(summary: ModelSummary, layers: bool) -> None:
    for title, blobs in (("Inputs to feed", summary.inputs), ("Outputs", summary.outputs)):
        rows = [(name, _shape(spec), spec.dtype if spec else "?") for name, spec in blobs.items()]
        common.print_table(title, ["blob", "shape", "type"], rows)
    if layers:
        columns = [">#", "layer", "type", "output", ">parameters", ">FLOPs"]
        common.print_table("Layers", columns, (
            (x.index, x.name, x.type, _shape(x.output), _total([x.parameters]), _total([x.flops]))
            for x in summary.layers
        ))  # fmt: skip
    common.print_table("Operators", ["type", ">count", ">FLOPs"], (
        (kind, count, _total([x.flops for x in summary.layers if x.type == kind] or [None]))
        for kind, count in summary.operators.items()
    ))  # fmt: skip
    weights = summary.parameters.values()
    values = _total(x.size if x else None for x in weights)
    size = _total(x.nbytes if x else None for x in weights)
    print(f"Parameters: {values} in {len(weights)} blobs ({size} bytes)")
    print(f"Parameters that hold NaN or infinity: {_counted(summary.not_finite)}")
    flops, sizes = _total(layer.flops for layer in summary.layers), ", ".join(summary.free_sizes)
    free = f", with 1 for each free size ({printable(sizes)}); --shape gives others" * bool(sizes)
    print(f"FLOPs: {flops}{free}")
    print(f"Saved devices: {_counted(summary.devices)}")
    print(f"Operators that recaffe lacks: {_counted(summary.missing)}")


def _shape(spec: Sketch | None) -> str:
    return shape_text(spec.shape) if spec else "?"


def _total(counts: Iterable[int | None]) -> str:
    every = list(counts)
    known = sum(filter(None, every))
    return f"{known:,}" if None not in every else f"at least {known:,}" if known else "?"


def _counted(counts: Mapping[str, int]) -> str:
    return printable(", ".join(f"{name} ({count})" for name, count in counts.items())) or "none"
