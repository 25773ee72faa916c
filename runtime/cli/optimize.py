"""Rewrite a model with graph passes, and say what changed.

examples:
  recaffe optimize init_net.pb predict_net.pb --output optimized
  recaffe optimize init_net.pb predict_net.pb --output plain --passes decompose --keep fc7
  recaffe optimize init_net.pb predict_net.pb --output on_cpu --set-device none
  recaffe optimize model.onnx --output optimized.onnx
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from recaffe.operators import Spec
from recaffe.proto import NetDef, save_net
from recaffe.proto.atomic_write import file_errors
from recaffe.runtime.cli import common, export, feeds, models, outputs
from recaffe.runtime.graph.devices import parse_device
from recaffe.runtime.loading import ModelFiles, is_onnx
from recaffe.runtime.optimization import DEFAULT_PASSES, PASSES, USER_PASSES, optimize_model, set_device
from recaffe.runtime.tools.inputs import example_specs
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="DIR|FILE.onnx",
        help="a folder for init_net.pb and predict_net.pb, or an ONNX file",
    )
    parser.add_argument(
        "--passes",
        metavar="A,B",
        help=f"from {', '.join(PASSES)} and a plugin's; by default all but decompose",
    )
    parser.add_argument(
        "--keep", action="append", default=[], metavar="BLOB", help="a blob that must keep its name and value"
    )
    parser.add_argument(
        "--lossy", action="store_true", help="also remove a cast to a narrower float and back"
    )
    parser.add_argument(
        "--set-device",
        metavar="none|cpu|cuda[:ID]",
        help="replace all device options",
    )
    models.add_allow_files(parser)
    outputs.add_force(parser)
    common.add_json(parser)
    feeds.add_shapes(parser, "an input's shape and type; the result may hold only for those")


def execute(options: argparse.Namespace) -> int:
    to_onnx = is_onnx(options.output)
    targets = [options.output] if to_onnx else [options.output / f"{n}_net.pb" for n in ("init", "predict")]
    if to_onnx or options.output.is_dir():
        outputs.check_targets(options, targets)
    model = models.read_model(options)
    init, net = model.init or NetDef(), model.predict
    if options.set_device:
        device = None if options.set_device == "none" else parse_device(options.set_device)
        init, net = set_device(init, device), set_device(net, device)
    usual = [*DEFAULT_PASSES, *USER_PASSES]
    passes = usual if options.passes is None else options.passes.replace(",", " ").split()
    # An ONNX file keeps free sizes, so for one the passes must not build the shapes in.
    specs = models.input_specs(model, options.shape) if options.shape and not to_onnx else {}
    fed = _onnx_inputs(options, model) if to_onnx else {}
    result = optimize_model(init, net, passes, [*options.keep, *fed], inputs=specs, lossy=options.lossy)
    if to_onnx:
        optimized = replace(model, init=result.init_net, predict=result.predict_net)
        export.write_onnx(options.output, optimized, fed)
    else:
        with file_errors("make the folder", options.output):
            options.output.mkdir(parents=True, exist_ok=True)
        for target, written in zip(targets, (result.init_net, result.predict_net)):
            save_net(written, target)
    before, after = (Counter(op.type for op in version.op) for version in (net, result.predict_net))
    if options.json:
        common.print_json(
            {"changes": result.changes, "folded": result.folded, "before": before, "after": after}
        )
        return 0
    common.print_table("Passes", ["pass", ">changes"], result.changes.items())
    rows = [(kind, before[kind], after[kind]) for kind in before | after if before[kind] != after[kind]]
    common.print_table(
        "Operators", ["type", ">before", ">after"], [*rows, ("all", before.total(), after.total())]
    )
    if result.folded:
        names = printable(", ".join(result.folded[:12]) + ", ..." * (len(result.folded) > 12))
        print(f"Built in {len(result.folded)} blobs of the init net; --keep any that you feed: {names}")
    print(f"Wrote {' and '.join(map(str, targets))}")
    return 0


def _onnx_inputs(options: argparse.Namespace, model: ModelFiles) -> dict[str, Spec]:
    models.refuse_files(model, options)
    inputs = example_specs(inspection := Inspection(model), models.input_specs(model, options.shape))
    return inputs | export.unfed_image_infos(inspection, inputs)
