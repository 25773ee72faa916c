"""Find the first layer at which a model differs from something else, or gives a NaN or an infinity.

It exits with 1 if they differ, or if an output is not finite. Inputs that are not given are seeded.

examples:
  recaffe compare init_net.pb predict_net.pb --input data=image.npy
  recaffe compare init_net.pb predict_net.pb --against other.pb predict_net.pb --input data=image.npy
  recaffe compare init_net.pb predict_net.pb --against caffe2_blobs.npz
  recaffe compare model.onnx --against onnxruntime --shape input_ids=1,128 --json
"""

import argparse
import contextlib
import math

from recaffe.runtime import loading
from recaffe.runtime.cli import common, feeds, models
from recaffe.runtime.comparison import LayerComparison, compare
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import printable, shape_text


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser, optional=True)  # after --against, its files are taken for words of that
    what = "reference (the default), cuda, onnxruntime, an .npz of saved blobs, or another model's files"
    parser.add_argument("--against", nargs="+", default=["reference"], metavar="X", help=what)
    what = "as a share of a layer's largest value; by default 1e-4, and 1e-2 after float16 or 8 bits"
    parser.add_argument("--tolerance", type=_tolerance, metavar="SHARE", help=what)
    feeds.add_shapes(parser, "an input to fill with seeded values")
    models.add_running(parser)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected something like 1e-3, got {text!r}")


def _other_side(options: argparse.Namespace) -> list[str]:
    """The words of --against, less the model's files if those came after them."""
    words: list[str] = options.against
    count = 0 if options.init else 1 if loading.is_onnx(words[-1]) else 2
    if len(words) <= count:
        options.parser.error("name the model, as INIT and PREDICT or one .onnx file")
    if count:
        words, (options.init, options.predict, *_) = words[:-count], [*words[-count:], None]
    if len(words) > 2:
        options.parser.error("--against takes one word or file, or the two files of a model")
    return words


def execute(options: argparse.Namespace) -> int:
    first, *rest = _other_side(options)
    inspection = Inspection(model := models.read_model(options))
    models.refuse_files(model, options)
    against: str | loading.ModelFiles = first
    if rest or loading.is_onnx(first):
        against = loading.read_model(first, next(iter(rest), None), options.encoding)
        models.refuse_files(against, options)
    inputs = feeds.given_specs(inspection, options.shape, feeds.read_inputs(options, inspection))
    common.use_threads(options)
    found = compare(
        model, against, inputs, tolerance=options.tolerance, device=options.device, allow_files=True
    )
    if options.json:
        common.print_json(found.to_json())
    else:
        columns = [">#", "layer", "type", "output", ">error", "result", ">not finite"]
        common.print_table(f"Errors against {found.against}", columns, map(_row, found.layers))
        print(*map(printable, found.findings), sep="\n")
    return 0 if found.agrees else 1


def _row(layer: LayerComparison) -> list[object]:
    error = "" if layer.error is None else f"{layer.error:.1e}" if layer.error else "0"
    start = [layer.label[1:], layer.name, layer.type, shape_text(layer.shape)]
    return [*start, error, layer.result, layer.not_finite or ""]
