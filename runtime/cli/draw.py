"""Draw a model's graph. It needs recaffe[draw], and Graphviz for anything but a .dot file.

examples:
  recaffe draw predict_net.pb --output net.svg
  recaffe draw init_net.pb predict_net.pb --shape data=1,3,224,224 --output net.png
"""

import argparse
from pathlib import Path

from recaffe.proto.files import write_file
from recaffe.runtime.cli import feeds, models, outputs
from recaffe.runtime.tools.drawing import draw, render
from recaffe.runtime.tools.inspection import Inspection

_KINDS = ("dot", "svg", "png", "pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser, alone=True)
    feeds.add_shapes(parser, "an input's shape, to label the edges")
    parser.add_argument("--output", required=True, type=Path, metavar=f"FILE.{'|'.join(_KINDS)}")
    parser.add_argument("--weights", action="store_true", help="draw the parameters too")
    parser.add_argument("--direction", default="TB", choices=["TB", "LR"], help="top down, or left to right")
    outputs.add_force(parser)


def execute(options: argparse.Namespace) -> int:
    kind = options.output.suffix[1:].lower()
    if kind not in _KINDS:
        options.parser.error(f"--output should end in one of .{', .'.join(_KINDS)}")
    outputs.check_targets(options, [options.output])
    inspection = Inspection(models.read_model(options, partial=True))
    hidden = () if options.weights else [value.name for value in inspection.weights]
    specs = feeds.given_specs(inspection, options.shape)
    picture = draw(inspection, specs, hidden=hidden, direction=options.direction)
    write_file(options.output, render(picture, kind))
    print(f"Wrote {options.output}")
    return 0
