"""Rewrite a model with graph passes, and say what changed.

examples:
  recaffe optimize init_net.pb predict_net.pb --output optimized
  recaffe optimize init_net.pb predict_net.pb --output plain --passes decompose --keep fc7
  recaffe optimize init_net.pb predict_net.pb --output on_cpu --set-device none
"""

import argparse
from collections import Counter
from pathlib import Path

from recaffe.proto import NetDef, save_net
from recaffe.proto.atomic_write import file_errors
from recaffe.runtime.cli import common, feeds, models, outputs
from recaffe.runtime.graph.devices import parse_device
from recaffe.runtime.optimization import DEFAULT_PASSES, PASSES, USER_PASSES, optimize_model, set_device
from recaffe.runtime.tools.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="where to write init_net.pb and predict_net.pb",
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
    outputs.add_force(parser)
    common.add_json(parser)
    feeds.add_shapes(parser, "an input's shape and type; the result may hold only for those")


def execute(options: argparse.Namespace) -> int:
    targets = [options.output / name for name in ("init_net.pb", "predict_net.pb")]
    if options.output.is_dir():
        outputs.check_targets(options, targets)
    model = models.read_model(options)
    init, net = model.init or NetDef(), model.predict
    if options.set_device:
        device = None if options.set_device == "none" else parse_device(options.set_device)
        init, net = set_device(init, device), set_device(net, device)
    passes = (
        [*DEFAULT_PASSES, *USER_PASSES]
        if options.passes is None
        else options.passes.replace(",", " ").split()
    )
    specs = models.input_specs(model, options.shape) if options.shape else {}
    result = optimize_model(init, net, passes, options.keep, inputs=specs, lossy=options.lossy)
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
    print(f"Wrote {targets[0]} and {targets[1]}")
    return 0
